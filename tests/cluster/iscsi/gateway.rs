//! The controller and a gateway that is slow, down or behind a bad proxy. No node takes part.

use std::time::Duration;

use serde_json::json;

use crate::support::{iscsi::*, *};

fn node_id(site: &Site, name: &str) -> String {
    format!("{name};v1;krbd=none,iqn={}", site.initiator_name(name))
}

#[test]
fn a_slow_gateway_and_a_bad_proxy_cause_no_duplicate_and_no_loss() {
    let (site, proxy) = (Site::with_gateway(), Proxy::start());
    let (tls, controller, node) = (TlsRelay::start(&site, &proxy.address), site.controller(), node_id(&site, "a"));
    let volume = controller.create("data").unwrap();
    sh(&format!("rbd bench --io-type write --io-total 4K --io-size 4K {}", volume.image()));
    let checksum = || sh(&format!("rbd export --no-progress {} - | md5sum", volume.image()));
    let (before, attach, detach) =
        (checksum(), || controller.attach(&volume, &node).map(drop), || controller.detach(&volume, &node));

    let down = format!("http://{MONITOR}:{}", free_port());
    site.use_gateway_at(&down, |_| {});
    refused(in_turn(attach), Code::Unavailable, &["no answer from the gateway", "rbd-target-api"]);
    site.use_gateway_at(&tls.url, |_| {});
    refused(in_turn(attach), Code::Unavailable, &["certificate", "iscsi.caFile"]);
    site.write("wrong", "lab-secret-wrong");
    site.use_gateway_at(&format!("http://{API}"), |entry| entry["iscsi"]["apiPasswordFile"] = "wrong".into());
    refused(in_turn(attach), Code::Unauthenticated, &["apiPasswordFile"]);
    site.use_gateway_at(&down, |entry| {
        (entry["iscsi"]["gateways"], entry["iscsi"]["caFile"]) = (json!([down, tls.url]), "ca.pem".into());
    });

    // A call that waits long for its turn can meet the fault after its deadline. A repeat would then succeed.
    let meets = |request, fault, call: &dyn Fn() -> Answer<()>, words: &[&str]| {
        proxy.once(request, fault);
        let answer = in_turn(|| {
            let (seen, answer) = (controller.log().len(), call());
            if !answer.as_ref().is_err_and(|status| status.message().contains("The work goes on")) {
                return answer;
            }
            let ending = || controller.log()[seen..].lines().find(|line| line.contains("ended late")).map(String::from);
            eventually("the work has ended", || ending().is_some());
            if proxy.has_struck() { Err(tonic::Status::unavailable(ending().unwrap())) } else { answer }
        });
        refused(answer, Code::Unavailable, words);
    };
    meets("PUT /api/disk/", Fault::Swallows, &attach, &["said that it would register", "but did not"]);
    site.assert_not_exported(&volume);
    meets("PUT /api/disk/", Fault::GivesUp(Duration::from_secs(8)), &attach, &["504"]);
    proxy.once("PUT /api/clientlun/", Fault::Delays(Duration::from_secs(60)));
    refused(attach(), Code::FailedPrecondition, &["gateway"]);
    in_turn(attach).unwrap();
    assert_eq!(["disk", "targetlun", "clientlun"].map(|call| proxy.count(&format!("PUT /api/{call}/"))), [1; 3]);
    assert_eq!(viewers(&volume), [site.initiator_name("a")]);

    meets("DELETE /api/disk/", Fault::DropsBody, &detach, &["image is whole", "body of a DELETE"]);
    assert_eq!(checksum(), before);
    controller.attach(&volume, "near;v1;krbd=0xffff").unwrap();
    contains(&site.exits(3, &["audit"]), &["stale-export", "no node has it"]);
    site.rados(&format!("rmxattr {} rbd-csi.attachment", Site::header(&volume.image())));
    contains(&site.exits(3, &["audit"]), &["stale-export", "its record does not say so"]);
    eventually("the fix has had its turn", || site.cli(&["audit", "--fix"]).0 == 0);
    site.assert_not_exported(&volume);
    controller.delete(&volume).unwrap();
    site.assert_empty();
}

#[test]
fn a_controller_that_dies_after_any_change_at_the_gateway_is_followed_by_another() {
    let site = Site::with_gateway();
    let (healthy, node) = (site.controller(), node_id(&site, "a"));
    let volume = healthy.create("data").unwrap();
    let die_before = |step: &str, call: &dyn Fn(&Plugin) -> Answer<()>| {
        let doomed = site.controller_with(&[], &[("RBD_CSI_KILL_BEFORE", step)]);
        assert!(in_turn(|| call(&doomed)).is_err());
        contains(&doomed.log(), &["failpoint"]);
    };
    for step in ["was asked to register", "was asked to add p", "was asked to show", "recording the LUN"] {
        die_before(step, &|doomed| doomed.attach(&volume, &node).map(drop));
    }
    let first = ticket(&in_turn(|| healthy.attach(&volume, &node)).unwrap());
    assert_eq!(
        first["lun"],
        gateway_state()["targets"][TARGET]["clients"][site.initiator_name("a")]["luns"][volume.image()]["lun_id"]
    );

    die_before("recording the size", &|doomed| doomed.expand(&volume, 96 * MIB).map(drop));
    assert_eq!(in_turn(|| healthy.expand(&volume, 96 * MIB)).unwrap(), 96 * MIB);
    let store = format!("/sys/kernel/config/target/core/user_*/{}", volume.image().replace('/', "."));
    assert_eq!(NODE3.sh(&format!("cat {store}/attrib/dev_size")), (96 * MIB).to_string());

    for step in ["was asked to hide", "was asked to take", "asking the gateway to forget", "was asked to forget"] {
        die_before(step, &|doomed| doomed.detach(&volume, &node));
    }
    in_turn(|| healthy.detach(&volume, &node)).unwrap();
    site.assert_not_exported(&volume);
}

#[test]
fn an_image_that_cannot_be_exported_gets_its_cure() {
    let site = Site::with_gateway();
    let (controller, node) = (site.controller(), node_id(&site, "a"));
    let refusal =
        |volume: &Volume, parts: &[&str]| refused(controller.attach(volume, &node), Code::InvalidArgument, parts);
    let plain = controller.create_using("plain", &[("imageFeatures", "layering")]).unwrap();
    sh(advice(&refusal(&plain, &["no rbd module", "cannot export"]), "rbd feature enable"));
    contains(&sh(&format!("rbd info {}", plain.image())), &["exclusive-lock"]);
    refusal(&plain.used_as(block(Mode::MultiNodeMultiWriter)), &["one writer", "node with krbd"]);
    sh(&format!("rbd create -s 8 {0}/old; rbd namespace create {0}/inner; rbd create -s 8 {0}/inner/old", site.pool));
    refusal(&Volume::registered("old"), &[&format!("external_id = \"{}/old\"", site.pool)]);
    refusal(&Volume::registered(&format!("{}/inner/old", site.pool)), &["RADOS namespace"]);

    site.use_gateway_at(&format!("http://{API}"), |entry| {
        entry["rbd"]["defaults"] = json!({"imageFeatures": "layering"})
    });
    let features = |volume: Volume| sh_json(&format!("rbd info {}", volume.image()))["features"].clone();
    assert_eq!(features(controller.create("usual").unwrap()), json!(["layering", "exclusive-lock"]));
    assert_eq!(features(controller.create_using("near", &[("transport", "krbd")]).unwrap()), json!(["layering"]));

    site.configure(|_| {});
    let far = site.node(NODE4);
    let attached = controller.attach(&plain, &far.node_id()).unwrap();
    refused(far.stage(&attached), Code::FailedPrecondition, &["modprobe rbd", "no iscsi section"]);
    refused(
        far.stage(&plain.with_context(&[("transport", "iscsi")])),
        Code::FailedPrecondition,
        &["no controller has exported"],
    );
}
