//! Whether anything grows with the number of volumes, calls or keys.

use std::{ops::Range, thread, time::Duration};

use crate::{
    contender::{Contender, Driver, QUIET},
    node::Placed,
    report::{Report, Samples, rounded},
    support::*,
};

const MANY: usize = 10_000;
const CALLERS: usize = 16;
const KEYS: usize = 1000;

fn fill(driver: &Driver, numbers: Range<usize>) {
    at_once(CALLERS, |caller| {
        numbers.clone().skip(caller).step_by(CALLERS).for_each(|number| drop(driver.create(&format!("v{number}"))))
    });
}

fn note_resources(report: &mut Report, when: &str, plugin: &Plugin) {
    // An idle worker thread ends after 10 s.
    thread::sleep(Duration::from_secs(11));
    let memory = format!("{} MiB", rounded(f64::from(plugin.status("VmRSS")) / 1024.0));
    report.add_row(when, [memory, plugin.status("Threads").to_string(), plugin.descriptors().to_string()]);
}

pub fn measure(site: &Site, report: &mut Report) {
    let pools = ["few", "many"].map(|suffix| site.add_pool_with(suffix, 8));
    site.configure(|cluster| cluster["rbd"]["pools"] = serde_json::json!(pools));
    let drivers = pools.each_ref().map(|pool| Driver::ours(site, pool));
    report.begin_table(&["The controller, after", "Memory", "Threads", "Descriptors"]);
    fill(&drivers[0], 0..10);
    fill(&drivers[1], 0..MANY / 10);
    note_resources(report, "1,000 creates", &drivers[1].plugin);
    fill(&drivers[1], MANY / 10..MANY);
    note_resources(report, "10,000 creates", &drivers[1].plugin);
    keys(site, report);
    calls(site, &drivers, report);
    site.configure(|cluster| cluster["rbd"]["pools"] = serde_json::json!([pools[1]]));
    lists(site, &drivers[1].plugin, report);
}

fn keys(site: &Site, report: &mut Report) {
    let users = site.add_users(KEYS);
    let plugin = site.controller_with(&[QUIET], &[]);
    let volume = plugin.create("keys").unwrap();
    for (when, users) in [("100 keys", &users[..KEYS / 10]), ("1,000 keys", &users[KEYS / 10..])] {
        users.iter().for_each(|user| drop(plugin.validate(&volume.with_secrets(user), &[]).unwrap()));
        note_resources(report, when, &plugin);
    }
    plugin.delete(&volume).unwrap();
}

/// The two pools take turns, so that whatever else changes over time changes for both.
fn calls(site: &Site, drivers: &[Driver; 2], report: &mut Report) {
    let node = site.node_with(NODE1, "", QUIET);
    let mut results: [[Samples; 3]; 2] = Default::default();
    for round in 0..100 {
        for (driver, [create, delete, stage]) in drivers.iter().zip(&mut results) {
            let volume = create.time(|| driver.create("timed"));
            delete.time(|| driver.delete(&volume));
            if round % 10 == 0 {
                let placed = Placed::new(&node, driver.create("staged"));
                stage.time(|| placed.mount());
                placed.unmount();
                driver.delete(&placed.volume);
            }
        }
    }
    report.begin_table(&["Median", "10 volumes", "10,000 volumes", "Ratio"]);
    for (index, name) in ["Create", "Delete", "Stage, format and publish (guest)"].iter().enumerate() {
        let [few, many] = results.each_ref().map(|samples| samples[index].median());
        report.add_row(name, [rounded(few) + " ms", rounded(many) + " ms", format!("{:.2}", many / few)]);
    }
}

fn lists(site: &Site, plugin: &Plugin, report: &mut Report) {
    let (mut pages, mut starting_token, mut count) = (Samples::default(), String::new(), 0);
    while count == 0 || !starting_token.is_empty() {
        let page =
            pages.time(|| plugin.list_volumes(wire::ListVolumesRequest { max_entries: 100, starting_token })).unwrap();
        (starting_token, count) = (page.next_token, count + page.entries.len());
    }
    assert_eq!(count, MANY);
    let [mut snapshots, mut command]: [Samples; 2] = Default::default();
    for _ in 0..5 {
        snapshots.time(|| plugin.list_snapshots(Default::default())).unwrap();
        assert_eq!(command.time(|| site.run(&["volume", "list", "--wide"])).lines().count(), MANY + 1);
    }
    report.begin_table(&["Among 10,000 volumes", "Median", "99th percentile"]);
    for (name, samples) in [
        ("A page of 100 from ListVolumes", pages),
        ("An empty ListSnapshots", snapshots),
        ("`rbd-csi volume list`", command),
    ] {
        report.add_row(name, [50, 99].map(|percent| rounded(samples.percentile(percent)) + " ms"));
    }
}
