//! Existing LUNs on a target that has nothing to do with Ceph.

use crate::support::{iscsi::*, *};

/// A node plugin with no cluster at all.
fn node(site: &Site, arguments: &str) -> NodePlugin {
    site.write("config.json", "[]");
    site.node_with(NODE4, "", arguments)
}

#[test]
fn detaching_one_lun_under_load_spares_its_neighbour() {
    let site = Site::new();
    let (target, node) = (PlainTarget::start(&site), node(&site, ""));
    let (kept, raw) = (target.volume(4), target.volume(5).used_as(block(Mode::SingleNodeWriter)));
    [("kept", 4), ("raw", 5), ("unasked", 6)].iter().for_each(|(disk, lun)| target.show(disk, *lun));
    node.mount(&kept);
    node.under_load(&kept, || {
        let device = node.mount(&raw);
        node.sh(&format!("echo raw data | dd of={device} conv=fsync status=none"));
        assert_eq!(sessions(&target.name).concat().len(), 2);
        node.unmount(&raw);
        assert_eq!(sessions(&target.name).concat().len(), 1);
    });
    assert_eq!(NODE2.sh(&format!("head -c 8 {}", target.file("raw"))), "raw data");
    refused(node.stage(&target.volume(5)), Code::FailedPrecondition, &["holds data", "not formatted"]);
    refused(node.stage(&target.volume(7)), Code::NotFound, &["no disk as LUN 7", "lab:node4"]);
    let twin = Volume { id: "twin".into(), ..kept.clone() };
    refused(node.stage(&twin), Code::FailedPrecondition, &["already attached", &kept.id]);
    node.write(&kept, "still here");
    node.unmount(&kept);
    assert_no_trace_of(&target.name);
}

#[test]
fn a_reused_lun_number_is_never_taken_for_the_old_disk() {
    let site = Site::new();
    let (target, node) = (PlainTarget::start(&site), node(&site, ""));
    let old = target.volume_with_two_paths(1);
    let new = Volume { id: "new".into(), ..old.clone() };
    target.show("old", 1);
    contains(&node.sh(&format!("df {}", node.mount(&old))), &["/dev/dm-"]);
    node.write(&old, "old data");

    // Nothing can stop a write that comes before the plugin next looks, and ext4 makes some unasked.
    node.sh(&format!("fsfreeze --freeze '{}'", node.target(&old)));
    target.show("new", 1);
    refused(node.stage(&new), Code::FailedPrecondition, &["left from another disk", "switched off"]);
    let _ = NODE4.try_sh(&format!("fsfreeze --unfreeze '{}'", node.target(&old)));
    assert!(node.try_write(&old, "stray").is_err());
    contains(&node.complaint(&old).unwrap(), &["has taken"]);
    node.unmount(&old);
    assert_eq!(NODE2.sh(&format!("tr -d '\\0' <{} | wc -c", target.file("new"))), "0");
    node.fill(&new, "new data");
    target.show("old", 1);
    assert_eq!(node.contents(&old), "old data");
    assert_no_trace_of(&target.name);
}

#[test]
fn the_administrators_session_stays_and_its_stale_device_goes() {
    let site = Site::new();
    let (target, node) = (PlainTarget::start(&site), node(&site, ""));
    let record = format!("iscsiadm -m node -T {} -p {}", target.name, target.portals[0]);
    // It exits with 6 if another test changes any record while it reads them. It may have done its work
    // all the same, and a repeat then finds the session there (15) or the record gone (21).
    let by_hand = |action: &str| {
        node.sh(&format!(
            "for try in {{1..20}}; do
                {record} {action} && exit
                case $try:$? in *:6) sleep 0.3 ;; 1:*) break ;; *:15 | *:21) exit 0 ;; *) break ;; esac
            done; false"
        ))
    };
    target.show("theirs", 0);
    target.show("gone", 1);
    by_hand("-o new");
    by_hand("--login");
    eventually("the login has found both", || sessions(&target.name).concat().len() == 2);
    let theirs = sessions(&target.name).concat().remove(0);
    node.sh(&format!("mkfs.ext4 -q /dev/{theirs}; cd {}; mkdir theirs; mount /dev/{theirs} theirs", node.directory));
    let die_while_staging = || {
        node.restart_with("RBD_CSI_KILL_BEFORE='noting the WWID'");
        node.stage(&target.volume(0)).unwrap_err();
        node.restart();
    };
    die_while_staging();
    node.unstage(&target.volume(0)).unwrap();
    refused(node.stage(&target.volume(0)), Code::FailedPrecondition, &["already in use on this host"]);
    node.unstage(&target.volume(0)).unwrap();
    node.sh(&format!("cd {}; echo theirs | dd of=theirs/file conv=fsync status=none; umount theirs", node.directory));
    die_while_staging();
    node.fill(&target.volume(0), "borrowed");
    assert_eq!(node.log().matches("failpoint").count(), 2);

    target.show("fresh", 1);
    node.fill(&target.volume(1), "fresh data");
    assert_eq!(NODE2.sh(&format!("grep -c 'fresh data' {} || true", target.file("fresh"))), "1");
    assert_eq!(sessions(&target.name), [[theirs]]);
    by_hand("--logout");
    by_hand("-o delete");
}

#[test]
fn chap_passes_in_either_drivers_form_and_shows_on_no_command_line() {
    let site = Site::new();
    let (target, node) = (PlainTarget::start(&site), node(&site, ""));
    target.show("data", 0);
    target.sh("echo 1 >attrib/authentication; cd auth; printf me >userid; printf lab-secret-me >password
        printf san >userid_mutual; printf lab-secret-san >password_mutual");
    // Every third run fails as it does when another changes a record.
    node.replace_program(
        "iscsiadm",
        r#"echo "$@" >>arguments; [ $(($(wc -l <arguments) % 3)) != 1 ] || exit 6; exec $real "$@""#,
    );
    let chap = |prefix: &str, password_in: &str| -> Strings {
        let pairs =
            [("username", "me"), ("password", "lab-secret-me"), ("username_in", "san"), ("password_in", password_in)];
        pairs.iter().map(|(key, value)| (format!("{prefix}node.session.auth.{key}"), value.to_string())).collect()
    };
    let volume = target.volume(0);
    refused(node.stage(&volume), Code::Unauthenticated, &["node.session.auth.password"]);
    contains(node.stage(&volume.with_secrets(&chap("", "lab-secret-no"))).unwrap_err().message(), &["CHAP"]);
    node.fill(&volume.with_secrets(&chap("node-db.", "lab-secret-san")), "let in");

    let mut in_context = volume.clone();
    in_context.context.insert("secret".into(), serde_json::json!(chap("", "lab-secret-san")).to_string());
    node.mount(&in_context);
    assert_eq!(node.read(&volume), "let in");
    let holders = format!("stat -c '%a %n' $(grep -rls lab-secret-me /etc/iscsi /var/lib/rbd-csi {})", node.directory);
    assert_eq!(
        node.sh(&holders),
        format!("600 /etc/iscsi/nodes/{}/{},1/default", target.name, target.portals[0].replace(':', ","))
    );
    node.unmount(&volume);
    contains(&node.sh(&format!("cat {}/arguments", node.directory)), &["--login"]);
    assert_no_trace_of(&target.name);
}

#[test]
fn a_plugin_in_a_container_uses_the_hosts_initiator_within_the_allowed_portals() {
    let site = Site::new();
    let target = PlainTarget::start(&site);
    target.show("data", 0);
    site.write("config.json", "[]");
    site.write(
        "container",
        "mkdir -p /host; mount --make-shared /run; mount --rbind / /host; mount --make-rprivate /etc/iscsi 2>/dev/null
        for hidden in /etc/iscsi /var/lib; do mount -t tmpfs none $hidden; done
        mount --bind /bin/false /usr/sbin/iscsiadm; exec \"$@\"",
    );
    let container = format!("unshare --mount sh /lab/{}/container", site.pool);
    let node = site.node_with(NODE4, &container, "--allowed-portals=192.0.2.12/32");
    let mut volume = target.volume(0).with_secrets(&strings(&[("encryptionPassphrase", PASSPHRASE)]));
    volume.context.insert("encrypted".into(), "true".into());
    node.mount(&volume);
    assert!(node.stats_at(&volume, &node.target(&volume)).unwrap().usage[0].total < 16 * MIB);
    assert_eq!(NODE2.sh(&format!("head -c 4 {}", target.file("data"))), "LUKS");
    node.unmount(&volume);
    assert_no_trace_of(&target.name);
    for (portal, why) in [(NODE3.address, "allowedPortals"), ("localhost", "loopback")] {
        volume.context.insert("targetPortal".into(), portal.into());
        refused(node.stage(&volume), Code::PermissionDenied, &[why]);
    }
}

#[test]
fn an_unstage_leaves_nothing_of_a_stage_or_an_unstage_that_was_killed_at_any_step() {
    let site = Site::new();
    let (target, node) = (PlainTarget::start(&site), node(&site, ""));
    let volume = target.volume(0).used_as(block(Mode::SingleNodeWriter));
    target.show("data", 0);
    for step in 1.. {
        node.restart_with(&format!("RBD_CSI_KILL_AT_STEP={step}"));
        if node.stage(&volume).and_then(|()| node.unstage(&volume)).is_ok() {
            assert!(step > 10);
            break;
        }
        assert_eq!(node.log().matches("failpoint").count(), step);
        node.restart();
        if step % 2 == 0 {
            node.stage(&volume).unwrap();
        }
        node.unstage(&volume).unwrap();
        assert_no_trace_of(&target.name);
    }
}
