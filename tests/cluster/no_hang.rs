//! Slow work, missing rights and a full pool. The client gives every call 45 s.

use std::{net::TcpListener, thread, time::Duration};

use serde_json::json;

use crate::support::*;

#[test]
fn a_slow_mkfs_outlives_its_caller_runs_once_and_is_named_to_those_who_wait() {
    let site = Site::new();
    let (controller, node) = (site.controller(), site.node(NODE2));
    let (volume, other) = (controller.create("db").unwrap(), controller.create("other").unwrap());
    let (other, staging) = (other.used_as(block(Mode::SingleNodeWriter)), node.staging(&volume));
    node.sh(&format!("mkfifo {}/go", node.directory));
    node.replace_program("mkfs.ext4", "echo started >>runs; read line <go; $real \"$@\" && echo finished >>runs");
    let runs = || node.sh(&format!("cat {}/runs 2>/dev/null || true", node.directory));

    assert!(node.with_timeout(Duration::from_secs(3)).stage_at(&volume, &staging).is_err());
    eventually("mkfs has started", || runs() == "started");
    thread::scope(|scope| {
        let waiting = scope.spawn(|| node.stage_at(&volume, &staging));
        node.stage(&other).unwrap();
        refused(
            waiting.join().unwrap(),
            Code::Aborted,
            &["earlier NodeStageVolume", "formatting /dev/rbd", "as ext4 for "],
        );
    });
    node.sh(&format!("echo >{}/go", node.directory));
    node.fill(&volume, "data");
    assert_eq!(runs(), "started\nfinished");
    contains(&node.log(), &["INFO NodeStageVolume ended late"]);
    node.unstage(&other).unwrap();
}

#[test]
fn a_silent_cluster_holds_up_no_other_and_new_monitors_serve_the_next_call() {
    let site = Site::new();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let configure = |monitor: String| {
        let mut entry = site.cluster_entry();
        (entry["clusterID"], entry["monitors"]) = (json!("far"), json!(monitor));
        site.write("config.json", &json!([entry, site.cluster_entry()]).to_string());
    };
    configure(silent.local_addr().unwrap().to_string());
    let controller = site.controller();
    controller.create_using("first", &[("clusterID", "lab")]).unwrap();
    thread::scope(|scope| {
        let stuck =
            scope.spawn(|| at_once(40, |index| controller.create_using(&index.to_string(), &[("clusterID", "far")])));
        let _never_answered = silent.accept().unwrap();
        controller.create_using("first", &[("clusterID", "lab")]).unwrap();
        assert!(controller.is_up() && !stuck.is_finished());
        for answer in stuck.join().unwrap() {
            refused(answer, Code::Unavailable, &["\"far\"", "do not answer"]);
        }
    });
    configure(MONITOR.into());
    controller.create_using("0", &[("clusterID", "far")]).unwrap();
}

#[test]
fn the_line_in_a_refusal_cures_a_missing_cap_for_the_next_call() {
    let site = Site::new();
    let (controller, node) = (site.controller(), site.node(NODE1));
    let secrets = site.add_user("tenant", "another-pool");
    let user = format!("client.{}", secrets["userID"]);
    let create = || controller.create_with("db", |request| request.secrets = secrets.clone());
    let cure = |answer: Answer<()>| sh(advice(&refused(answer, Code::PermissionDenied, &[&user]), "ceph auth caps"));
    cure(create().map(drop));
    let volume = create().unwrap();

    sh(&format!("ceph auth caps {user} mon 'profile rbd' osd 'profile rbd-read-only'"));
    cure(node.stage(&volume));
    node.mount(&volume);

    // Fencing is the one thing that needs more of the monitors than reading.
    controller.detach(&volume, &node.node_id()).unwrap();
    sh(&format!("ceph auth caps {user} mon 'allow r' osd 'profile rbd'"));
    let successor = site.node(NODE2);
    cure(successor.stage(&volume));
    successor.fill(&volume, "cured");
    node.unmount(&volume);
}

#[test]
fn a_key_is_rotated_through_two_users_under_load() {
    let site = Site::new();
    let switch_to = |user: &Strings| {
        site.write(&user["userID"], &user["userKey"]);
        site.configure(|cluster| cluster["credentials"] = json!({"userID": user["userID"], "keyFile": user["userID"]}));
    };
    let (old, new) = (site.add_user("old", &site.pool), site.add_user("new", &site.pool));
    switch_to(&old);
    let (controller, node) = (site.controller(), site.node(NODE2));
    let (busy, fresh) = (controller.create("busy").unwrap(), controller.create("fresh").unwrap());
    let user_of = |volume: &Volume| site.holders(volume)[0]["user"].as_str().unwrap().to_owned();
    node.mount(&busy);
    node.under_load(&busy, || {
        switch_to(&new);
        node.mount(&fresh);
        controller.snapshot("s", &busy).unwrap();
        controller.expand(&busy, 128 * MIB).unwrap();
        node.expand_at(&busy, &node.target(&busy), 128 * MIB).unwrap();
    });
    assert_eq!([&user_of(&busy), &user_of(&fresh)], [&old["userID"], &new["userID"]]);

    node.under_load(&fresh, || {
        node.unmount(&busy);
        node.mount(&busy);
        sh(&format!("ceph auth rm client.{}", old["userID"]));
        node.write(&busy, "rotated");
    });
    assert_eq!(user_of(&busy), new["userID"]);
    [&busy, &fresh].iter().for_each(|volume| node.unmount(volume));

    // The same user, with a new key in the same file.
    sh(&format!("ceph auth rm client.{}", new["userID"]));
    let (renewed, restarted) = (site.add_user("new", &site.pool), site.controller());
    refused(restarted.create("next"), Code::Unauthenticated, &[&new["userID"]]);
    site.write(&new["userID"], &renewed["userKey"]);
    restarted.create("next").unwrap();
}

#[test]
fn a_full_pool_is_named_and_delete_frees_it() {
    let site = Site::new();
    let (controller, node, pool) = (site.controller(), site.node(NODE1), &site.pool);
    let [kept, ballast, blank] = ["kept", "ballast", "blank"].map(|name| controller.create(name).unwrap());
    node.fill(&kept, "kept");
    // Nothing has been snapshotted or deleted yet, so the pool lacks the objects that index those.
    let clone = controller.copy("clone", &kept).unwrap();
    let [held, growing] =
        ["held", "growing"].map(|name| controller.create(name).unwrap().used_as(block(Mode::SingleNodeWriter)));
    [&held, &growing].iter().for_each(|volume| node.stage(volume).unwrap());
    sh(&format!("rbd bench --io-type write --io-size 4M --io-total 64M {}", ballast.image()));
    sh(&format!("ceph osd pool set-quota {pool} max_bytes {}", 48 * MIB));
    let is_full = || sh(&format!("ceph osd pool ls detail | grep \"'{pool}'\"")).contains("full_quota");
    eventually("the pool is full", is_full);

    let calls: [&(dyn Fn() -> Answer<()> + Sync); 6] = [
        &|| controller.create("new").map(drop),
        &|| controller.snapshot("new", &kept).map(drop),
        &|| controller.copy("copy", &kept).map(drop),
        &|| node.stage_once(&blank),
        // The kernel gives up its lock and its watch by writing.
        &|| node.unstage(&held),
        &|| controller.expand(&growing, GIB).map(drop),
    ];
    for answer in at_once(calls.len(), |index| calls[index]()) {
        contains(answer.unwrap_err().message(), &["full", "set-quota"]);
    }
    controller.detach(&held, &node.node_id()).unwrap();
    assert_eq!(site.cli(&["volume", "fence", &held.id, "--yes"]).0, 0);
    for volume in [&held, &clone, &ballast] {
        controller.delete(volume).unwrap();
    }
    assert_eq!(site.images().len(), 3);
    eventually("the pool has room", || !is_full());
    calls.iter().for_each(|call| patiently(call).unwrap());
    assert_eq!(node.contents(&kept), "kept");
    [blank, growing].iter().for_each(|volume| node.unstage(volume).unwrap());
}
