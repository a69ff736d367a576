//! Many calls at once. They must fit their deadlines, so no other test may slow the guest down.

use std::{
    fmt::Debug,
    sync::OnceLock,
    thread,
    time::{Duration, Instant},
};

use crate::support::*;

#[track_caller]
fn twenty<T: Send + PartialEq + Debug>(call: impl Fn() -> Answer<T> + Sync) -> T {
    let mut answers: Vec<T> = at_once(20, |_| call()).into_iter().map(Result::unwrap).collect();
    answers.dedup();
    assert_eq!(answers.len(), 1, "{answers:?}");
    answers.remove(0)
}

#[test]
fn twenty_equal_calls_all_succeed_and_leave_one_result() {
    let site = Site::alone();
    let (controller, node) = (site.controller(), site.node(NODE1));
    let volume = twenty(|| controller.create("db"));
    assert_eq!(site.images().len(), 1);
    let snapshot = twenty(|| controller.snapshot("s", &volume)).snapshot_id;
    let clone = twenty(|| controller.copy("clone", &volume));
    twenty(|| controller.expand(&volume, 128 * MIB));

    let (staging, target, node_id) = (node.staging(&volume), node.target(&volume), node.node_id());
    twenty(|| controller.attach(&volume, &node_id));
    twenty(|| node.stage_at(&volume, &staging));
    twenty(|| node.publish_at(&volume, &staging, &target, false));
    let [device] = node.devices(&volume).try_into().unwrap();
    assert_eq!(node.sh(&format!("grep -c '^/dev/rbd{device} ' /proc/mounts")), "2");
    twenty(|| node.unpublish_at(&volume, &target));
    twenty(|| node.unstage_at(&volume, &staging));
    node.assert_untouched(&volume);

    twenty(|| controller.detach(&volume, &node_id));
    twenty(|| controller.drop_snapshot(&snapshot));
    twenty(|| controller.delete(&clone));
    twenty(|| controller.delete(&volume));
    site.assert_empty();
}

#[test]
fn fifty_stages_are_all_under_way_at_once() {
    let site = Site::alone();
    let (controller, node) = (site.controller(), site.node(NODE1));
    let volumes = at_once(50, |index| controller.create(&index.to_string()).unwrap());
    // No format goes on until the last has begun.
    node.sh(&format!("mkfifo {}/go", node.directory));
    node.replace_program("mkfs.ext4", "exec 3<>go; echo >>begun; read line <&3; exec $real \"$@\"");
    let stagings: Vec<String> = volumes.iter().map(|volume| node.staging(volume)).collect();
    // Fifty at once leave one emulated CPU no time to send even the answers that are due.
    let (client, started) = (node.with_timeout(Duration::from_secs(180)), Instant::now());
    let (stage, have_all_begun) = (|index: usize| client.stage_at(&volumes[index], &stagings[index]), OnceLock::new());
    let is_done = |index| loop {
        match stage(index) {
            Err(status) if !matches!(status.code(), Code::Aborted | Code::DeadlineExceeded) => panic!("{status}"),
            Err(_) if have_all_begun.get().is_none() && started.elapsed() < Duration::from_secs(300) => {}
            answer => return answer.is_ok(),
        }
    };
    let done = thread::scope(|scope| {
        let callers = scope.spawn(|| at_once(50, is_done));
        let begun = format!("cd {}; touch begun; wc -l <begun", node.directory);
        eventually("every format has begun", || node.sh(&begun) == "50");
        have_all_begun.set(()).unwrap();
        node.sh(&format!("cd {}; cat begun >go", node.directory));
        callers.join().unwrap()
    });
    // A repeat checks the whole stage again, so fifty at once could miss their deadlines round after round.
    (0..50).filter(|index| !done[*index]).for_each(|index| patiently(|| stage(index)).unwrap());
    assert_eq!(node.sh(&format!("grep -c ' {}/staging/' /proc/mounts", node.directory)), "50");
    at_once(50, |index| patiently(|| client.unstage_at(&volumes[index], &stagings[index])).unwrap());
    assert_eq!(node.sh(&format!("grep -ls {} /sys/bus/rbd/devices/*/pool || true", site.pool)), "");
}
