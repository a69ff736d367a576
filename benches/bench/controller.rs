//! The controller's calls, turn by turn.

use std::{thread, time::Duration};

use crate::{
    bare::Bare,
    contender::{Contender, Driver, POOL, drivers},
    report::{BARE, Figure, Report},
    support::*,
};

const ROUNDS: usize = 6;
const CALLS_PER_TURN: usize = 20;
const BURSTS: usize = 5;
const SNAPSHOTS: usize = 21;

/// Each round begins with another contender.
fn turns<'a>(drivers: &'a [Driver], bare: &'a Bare, rounds: usize) -> Vec<(usize, &'a dyn Contender)> {
    let all: Vec<&dyn Contender> = drivers.iter().map(|driver| driver as _).chain([bare as _]).collect();
    let round = |round: usize| all.iter().cycle().skip(round).take(all.len()).map(move |one| (round, *one));
    (0..rounds).flat_map(round).collect()
}

/// A driver may leave its deletes to Ceph's manager, whose work would slow the next turn.
fn settle() {
    eventually("the trash is empty", || sh(&format!("rbd trash ls {POOL}")).is_empty());
}

pub fn calls(site: &Site, report: &mut Report) {
    let (drivers, bare) = (drivers(site, report.other.as_deref()), Bare::connect(site));
    let [mut create, mut expand, mut delete, mut creates, mut deletes] =
        [("Create", 0.5), ("Expand", 0.5), ("Delete", 0.4), ("100 creates at once", 0.6), ("100 deletes at once", 0.5)]
            .map(|(name, limit)| Figure::new(name, "ms", Some(limit)));
    let [mut create_floor, mut creates_floor] =
        ["A create with four small writes", "100 of those at once"].map(|name| Figure::new(name, "ms", None));
    drivers.iter().for_each(|driver| driver.delete(&driver.create("first")));
    for (round, contender) in turns(&drivers, &bare, ROUNDS) {
        settle();
        let name = contender.name();
        let volumes: Vec<Volume> =
            (0..CALLS_PER_TURN).map(|index| create.of(name).time(|| contender.create(&format!("v{index}")))).collect();
        volumes.iter().for_each(|volume| expand.of(name).time(|| contender.expand(volume)));
        volumes.iter().for_each(|volume| delete.of(name).time(|| contender.delete(volume)));
        if name == BARE {
            let floor = |index| create_floor.of(BARE).time(|| bare.create_with_writes(&format!("v{round}-{index}")));
            (0..CALLS_PER_TURN).map(floor).collect::<Vec<_>>().iter().for_each(|volume| bare.delete(volume));
        }
    }
    for (round, contender) in turns(&drivers, &bare, BURSTS) {
        settle();
        let volumes =
            creates.of(contender.name()).time(|| at_once(100, |index| contender.create(&format!("v{index}"))));
        deletes.of(contender.name()).time(|| at_once(100, |index| contender.delete(&volumes[index])));
        if contender.name() == BARE {
            let floor = || at_once(100, |index| bare.create_with_writes(&format!("burst{round}-{index}")));
            let volumes = creates_floor.of(BARE).time(floor);
            at_once(100, |index| bare.delete(&volumes[index]));
        }
    }
    settle();
    let mut memory = Figure::new("Peak memory after those", "MiB", Some(0.5));
    for driver in &drivers {
        memory.of(driver.name()).0.push(f64::from(driver.plugin.status("VmHWM")) / 1024.0);
    }
    report.figures.extend([create, expand, delete, creates, deletes, memory, create_floor, creates_floor]);
}

pub fn snapshots(site: &Site, report: &mut Report) {
    let (drivers, bare, mut random) = (drivers(site, report.other.as_deref()), Bare::connect(site), random());
    let [mut snapshot, mut restore, mut clone] =
        [("Snapshot", 0.5), ("Restore", 0.4), ("Clone", 0.6)].map(|(name, limit)| Figure::new(name, "ms", Some(limit)));
    // A snapshot waits for the monitors' next commit, and they commit once a second at most.
    let mut random_phase = || thread::sleep(Duration::from_millis(random.u64(..1000)));
    for (round, contender) in turns(&drivers, &bare, SNAPSHOTS) {
        let (name, source) = (contender.name(), contender.create(&format!("source{round}")));
        random_phase();
        let id = snapshot.of(name).time(|| contender.snapshot(&format!("snapshot{round}"), &source));
        restore.of(name).time(|| contender.restore(&format!("restored{round}"), &source, &id));
        random_phase();
        clone.of(name).time(|| contender.copy(&format!("clone{round}"), &source));
    }
    report.figures.extend([snapshot, restore, clone]);
}
