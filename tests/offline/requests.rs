//! Requests that are refused before the cluster is asked. Had it been, the answer would be UNAVAILABLE.

use crate::{common::*, silent_cluster};

fn plugin() -> (Plugin, std::net::TcpListener) {
    let (config, monitor) = silent_cluster();
    (Plugin::serve(&config, &[], &[]), monitor)
}

#[test]
fn a_wrong_parameter_is_named_with_its_cure() {
    let (plugin, _monitor) = plugin();
    for (key, value, expected) in [
        ("clusterID", "staging", "which has \"prod\""),
        ("clusterId", "prod", "did you mean \"clusterID\"?"),
        ("pools", "ssd", "did you mean \"pool\"?"),
        ("image_features", "layering", "did you mean \"imageFeatures\"?"),
        ("imageFeatures", "layering,exclusive_lock", "did you mean \"exclusive-lock\"?"),
        ("imageFeatures", "object-map", "needs exclusive-lock"),
        ("colour", "red", "choose from clusterID, pool"),
        ("pool", "", "is empty"),
        ("pool", "ssd secret=x", "may not contain ' '"),
        ("userKey", UNKNOWN_KEY, "belongs in the secrets block"),
        ("monitors", "192.0.2.1", "only from config.json"),
        ("fsType", "xfs", "mount_options"),
        ("objectSize", "5000", "power of two"),
        ("stripeUnit", "65536", "give both"),
        ("volumeNamePrefix", "csi-snap-", "for a snapshot's"),
        ("snapshotNamePrefix", "csi-vol-", "for a volume's"),
        ("mode", "rwx", "octal"),
        ("mounter", "rbd-nbd", "not supported"),
        ("encrypted", "yes", "neither true nor false"),
        ("encryptionType", "file", "fscrypt"),
        ("integrityMode", "hmac-sha256", "not supported"),
        ("encryptionPassphrase", PASSPHRASE, "belongs in the secrets block"),
        ("maxReadIops", "10k", "whole number"),
        ("maxWriteBps", "1", "from 2 up"),
        ("maxReadIOPS", "100", "did you mean \"maxReadIops\"?"),
        ("maxIops", "100", "nothing would enforce it"),
        ("baseReadIops", "100", "nothing would enforce it"),
        ("topologyConstrainedPools", r#"[{"pool": "a"}]"#, "poolName"),
        ("mapOptions", "share", "the driver's to set"),
        ("mkfsOptions", "-d /secrets", "may not pass \"-d\""),
        ("mountOptions", "suid", "only config.json"),
    ] {
        let message = refused(plugin.create_using("db", &[(key, value)]), Code::InvalidArgument, &[expected]);
        assert_eq!(find_key(&message), None);
    }
}

#[test]
fn a_wrong_capability_or_size_is_refused() {
    let (plugin, _monitor) = plugin();
    let with = |capability| plugin.create_with("db", |request| request.volume_capabilities = vec![capability]);
    refused(with(filesystem("btrfs", Mode::SingleNodeWriter, &[])), Code::InvalidArgument, &["ext4 or xfs"]);
    refused(
        with(filesystem("", Mode::MultiNodeMultiWriter, &[])),
        Code::InvalidArgument,
        &["corrupt", "single-node-writer"],
    );
    refused(with(filesystem("", Mode::Unknown, &[])), Code::InvalidArgument, &["access_mode"]);
    refused(with(filesystem("", Mode::SingleNodeWriter, &["errors=panic"])), Code::InvalidArgument, &["\"errors\""]);
    refused(
        with(filesystem("", Mode::SingleNodeWriter, &["noatim"])),
        Code::InvalidArgument,
        &["did you mean \"noatime\""],
    );
    refused(with(filesystem("xfs", Mode::SingleNodeWriter, &[])), Code::OutOfRange, &["300 MiB"]);
    refused(
        plugin.create_with("db", |request| request.volume_capabilities.clear()),
        Code::InvalidArgument,
        &["capability block"],
    );
    refused(
        plugin.create_with("db", |request| request.capacity_range = bytes(-1)),
        Code::InvalidArgument,
        &["negative"],
    );
    refused(plugin.create(""), Code::InvalidArgument, &["no name"]);

    let shared = Volume::registered("ssd/db").used_as(filesystem("", Mode::MultiNodeMultiWriter, &[]));
    refused(plugin.stage_at(&shared, "/tmp"), Code::FailedPrecondition, &["corrupt"]);
}

#[test]
fn requests_past_the_limits_are_refused() {
    let (plugin, _monitor) = plugin();
    refused(plugin.create(&"n".repeat(513)), Code::InvalidArgument, &["limit is 512"]);
    refused(plugin.delete(&Volume::registered(&"i".repeat(241))), Code::InvalidArgument, &["limit is 240"]);
    refused(plugin.create_using("db", &[("pool", &"p".repeat(70_000))]), Code::InvalidArgument, &["limit is 65536"]);
    refused(plugin.create_using("db", &[("pool", &"p".repeat(1 << 20))]), Code::OutOfRange, &["1048576"]);
    assert!(plugin.is_up());
}

#[test]
fn with_no_key_both_cures_are_named() {
    let plugin = Plugin::serve(r#"{"clusterID": "prod", "monitors": "127.0.0.1:1"}"#, &[], &[]);
    refused(
        plugin.create("db"),
        Code::Unauthenticated,
        &["\"credentials\"", "config.json", "userID and userKey", "secrets block"],
    );
    refused(plugin.volume_ids(), Code::Unauthenticated, &["plugin's own Ceph key"]);
    refused(Plugin::serve("[]", &[], &[]).create("db"), Code::FailedPrecondition, &["--config or RBD_CSI_CONFIG"]);
}

#[test]
fn a_key_too_new_for_librados_says_how_to_get_another() {
    let (plugin, _monitor) = plugin();
    let secrets = strings(&[("userID", "csi"), ("userKey", AES256K_KEY)]);
    let answer = plugin.create_with("db", |request| request.secrets = secrets);
    // Ceph's own tool says whether this release knows the type. If it does, the call gets as far as the monitor.
    let mut tool = std::process::Command::new("ceph-authtool");
    if tool.arg("--help").output().is_ok_and(|help| String::from_utf8_lossy(&help.stdout).contains("--key-type")) {
        refused(answer, Code::Unavailable, &["do not answer"]);
    } else {
        refused(answer, Code::FailedPrecondition, &["aes256k", "librados cannot use", "--key-type aes"]);
    }
}

#[test]
fn ids_that_were_never_ours_act_as_absent() {
    let (plugin, _monitor) = plugin();
    for id in ["fake-vol-id", "a/b/c/d", "0001-ffff-x"] {
        let volume = Volume::registered(id);
        plugin.delete(&volume).unwrap();
        plugin.drop_snapshot(id).unwrap();
        plugin.detach(&volume, "node").unwrap();
        refused(plugin.copy("db", &volume), Code::NotFound, &["External ID"]);
        refused(plugin.restore("db", id), Code::NotFound, &["no snapshot"]);
        refused(plugin.stats_at(&volume, "some/path"), Code::NotFound, &["not mounted"]);
        refused(plugin.expand_at(&volume, "some/path", GIB), Code::NotFound, &["not mounted"]);
        let filter = wire::ListSnapshotsRequest { snapshot_id: id.into(), ..Default::default() };
        assert!(plugin.list_snapshots(filter).unwrap().entries.is_empty());
    }
    let page = wire::ListVolumesRequest { starting_token: "invalid-token".into(), max_entries: 0 };
    refused(plugin.list_volumes(page), Code::Aborted, &["from the start"]);
    refused(
        plugin.attach(&Volume::registered("ssd/db"), "node-of-ceph-csi"),
        Code::NotFound,
        &["still runs another driver"],
    );
}

#[test]
fn a_volume_of_an_unknown_cluster_is_never_reported_deleted() {
    let (plugin, _monitor) = plugin();
    let volume = Volume::registered("0001-0004-gone-0000000000000005-1d186650-ea71-49b8-b98e-e68a22cb9f94");
    refused(plugin.delete(&volume), Code::InvalidArgument, &["\"gone\"", "which has \"prod\""]);
}

#[test]
fn registration_reads_both_blocks() {
    let (plugin, _monitor) = plugin();
    let lun = [("targetPortal", "192.0.2.9:3260"), ("iqn", "iqn.2003-01.com.example:a"), ("lun", "4")];
    let volume = Volume::registered("lun4").used_as(block(Mode::SingleNodeWriter));
    refused(
        plugin.validate(&volume, &lun),
        Code::InvalidArgument,
        &["in the parameters block", "in the context block"],
    );
    let (whole, secret) = (volume.with_context(&lun), [("node.session.auth.username", "me")]);
    assert!(plugin.validate(&whole, &[]).unwrap().confirmed.is_some());
    plugin.attach(&whole, "a;v1;krbd=none").unwrap();
    refused(plugin.validate(&whole, &secret), Code::InvalidArgument, &["in the secrets block"]);
    refused(
        plugin.validate(&volume.with_secrets(&strings(&lun)), &[]),
        Code::InvalidArgument,
        &["in the context block"],
    );
    refused(
        plugin.validate(&volume.with_context(&[lun[0], lun[1], ("LUN", "4")]), &[]),
        Code::InvalidArgument,
        &["no lun", "\"LUN\""],
    );
    refused(plugin.validate(&volume, &[("mapOptions", "notrim")]), Code::InvalidArgument, &["context block"]);
    refused(
        plugin.validate(&volume.with_context(&[("Pool", "ssd")]), &[]),
        Code::InvalidArgument,
        &["did you mean \"pool\""],
    );
}

#[test]
fn a_wrong_path_is_refused() {
    let (plugin, _monitor) = plugin();
    let volume = Volume::registered("ssd/db");
    refused(
        plugin.stage_at(&volume, "/local/csi/staging/nowhere"),
        Code::FailedPrecondition,
        &["stage_publish_base_dir"],
    );
    for path in ["relative", "/", "/tmp/../etc", ""] {
        refused(plugin.unpublish_at(&volume, path), Code::InvalidArgument, &["target_path"]);
    }
}
