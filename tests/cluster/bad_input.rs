//! Mistakes that only the cluster or a kernel can reveal.

use serde_json::json;

use crate::support::*;

#[test]
fn a_missing_pool_a_wrong_key_and_silent_monitors_read_differently() {
    let site = Site::new();
    let plugin = site.controller();
    site.configure(|cluster| cluster["rbd"]["pools"] = json!(["ssd"]));
    refused(
        plugin.create("db"),
        Code::InvalidArgument,
        &["pool \"ssd\" does not exist", &site.pool, "ceph osd pool create ssd"],
    );

    let mostly_down = json!([MONITOR, "192.0.2.1:7", "192.0.2.1:9"]);
    let only_v1 = json!([format!("{MONITOR}:6789")]);
    let cases = [("nobody", json!([MONITOR])), ("csi", json!([MONITOR])), ("csi", only_v1), ("csi", mostly_down)];
    for (user, monitors) in cases {
        site.configure(|cluster| cluster["monitors"] = monitors);
        let secrets = strings(&[("userID", user), ("userKey", UNKNOWN_KEY)]);
        let answer = plugin.create_with("db", |request| request.secrets = secrets);
        refused(answer, Code::Unauthenticated, &[&format!("rejected the key of client.{user}"), "ceph auth get-key"]);
    }

    site.configure(|cluster| cluster["monitors"] = json!("192.0.2.1:9"));
    refused(plugin.create("db"), Code::Unavailable, &["192.0.2.1:9", "do not answer", "config.json"]);
    site.assert_empty();
}

#[test]
fn a_missing_rados_namespace_is_named_and_works_once_made() {
    let site = Site::new();
    site.configure(|cluster| cluster["rbd"]["radosNamespace"] = json!("team"));
    let (plugin, node) = (site.controller(), site.node(NODE1));
    let command = format!("rbd namespace create {}/team", site.pool);
    refused(plugin.create("db"), Code::FailedPrecondition, &[&command]);
    sh(&command);
    let volume = plugin.create("db").unwrap();
    node.fill(&volume, "in a namespace");
    assert_eq!(node.contents(&plugin.copy("clone", &volume).unwrap()), "in a namespace");
    site.assert_empty();
}

#[test]
fn an_fsid_or_an_invented_name_points_to_volume_create() {
    let site = Site::new();
    let (plugin, node) = (site.controller(), site.node(NODE1));
    let fsid = sh("ceph fsid");
    for (id, expected) in
        [(fsid.as_str(), "cluster's own ID"), ("vol-0123456789", "there is no image"), ("my volume", "not a volume ID")]
    {
        let volume = Volume::registered(id);
        refused(plugin.validate(&volume, &[]), Code::NotFound, &[expected, "nomad volume create", "pool/image"]);
        refused(node.stage(&volume), Code::NotFound, &[expected, "nomad volume create"]);
        node.unmount(&volume);
    }
    site.assert_empty();
}

#[test]
fn a_pool_that_only_parameters_name_is_caught_at_registration() {
    let site = Site::new();
    let other = site.add_pool("-b");
    site.configure(|cluster| cluster["rbd"]["pools"] = json!([site.pool, other]));
    sh(&format!("rbd create -s 64 {other}/db"));
    let (plugin, volume) = (site.controller(), Volume::registered("db"));
    refused(
        plugin.validate(&volume, &[("pool", &other)]),
        Code::InvalidArgument,
        &[&format!("external_id = \"lab:{other}/db\""), "context block"],
    );
    plugin.validate(&volume.with_context(&[("pool", &other)]), &[]).unwrap();
}

#[test]
fn a_key_too_new_for_the_kernel_says_how_to_get_another() {
    let site = Site::new();
    let (volume, node) = (site.controller().create("db").unwrap(), site.node(NODE1));
    let secrets = strings(&[("userID", "csi"), ("userKey", AES256K_KEY)]);
    let answer = node.stage(&volume.with_secrets(&secrets));
    match node.sh("uname -r | cut -d. -f1").parse::<u32>().unwrap() {
        ..7 => refused(answer, Code::FailedPrecondition, &["aes256k", "kernel cannot use", "--key-type aes"]),
        // This kernel takes the key, so it gets as far as the monitors.
        _ => refused(answer, Code::Unauthenticated, &["client.csi"]),
    };
    node.assert_untouched(&volume);
}

#[test]
fn what_the_kernel_refuses_is_named_and_leaves_nothing() {
    let site = Site::new();
    let (volume, node) = (site.controller().create("db").unwrap(), site.node(NODE2));
    refused(
        node.stage(&volume.with_context(&[("mapOptions", "queue_depth=0")])),
        Code::InvalidArgument,
        &["queue_depth=0", "dmesg"],
    );
    refused(
        node.stage(&volume.with_context(&[("mkfsOptions", "-b 3")])),
        Code::FailedPrecondition,
        &["mkfs.ext4 failed", "mkfsOptions"],
    );
    refused(
        node.stage(&volume.used_as(filesystem("", Mode::SingleNodeWriter, &["inode64"]))),
        Code::InvalidArgument,
        &["inode64"],
    );
    refused(
        node.stage(&volume.used_as(filesystem("xfs", Mode::SingleNodeWriter, &[]))),
        Code::FailedPrecondition,
        &["holds ext4", "fs_type"],
    );
    sh(&format!("rbd feature enable {} journaling", volume.image()));
    refused(
        node.stage(&volume),
        Code::FailedPrecondition,
        &[&format!("rbd feature disable {} journaling", volume.image())],
    );
    node.assert_untouched(&volume);
    assert!(site.holders(&volume).is_empty());
}

#[test]
fn a_plugin_that_cannot_map_safely_names_the_job_setting() {
    let site = Site::new();
    let volume = site.controller().create("db").unwrap();
    let node = site.node_with(NODE1, "unshare --net", "");
    refused(node.stage(&volume), Code::FailedPrecondition, &["private network namespace", "network_mode = \"host\""]);
    node.restart_with("unshare --mount sh -c 'mount -o remount,bind,ro /sys; exec \"$@\"' -");
    refused(node.stage(&volume), Code::FailedPrecondition, &["/sys is read-only", "privileged = true"]);
    node.restart_with("unshare --mount sh -c 'mount -t tmpfs none /dev; mknod /dev/null c 1 3; exec \"$@\"' -");
    refused(node.stage(&volume), Code::FailedPrecondition, &["host's /dev"]);
    node.assert_untouched(&volume);
}
