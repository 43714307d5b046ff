//! `status`.

use std::process::Stdio;

use diskmoor_api::keys;
use diskmoor_emulator::LOCATION;
use futures::future::join_all;
use kube::ResourceExt;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{ExplainRig, list, problem};

#[tokio::test]
async fn status_shows_roles_slots_and_what_is_stuck_first_however_many_disks_there_are() {
    let scene = ExplainRig::set().await;
    let (rig, a) = (&scene.rig, &scene.a);
    let (contested, _kubelet, b) = scene.contest().await;
    let shared = rig.claimed_disk("shared", 2, json!({keys::REPLICAS: "1"})).await;
    scene.pod("db", &shared, a).await;
    join_all((0..10).map(async |index| scene.disk(&format!("a{index}")).await)).await;
    rig.running("db").await;
    rig.shown_replicas(&shared, |replicas| replicas.ready == 1).await;

    let status = format!("status -n {}", rig.id);
    let said = scene.json(&status).await;
    let controller = &said["controllers"][0];
    assert_eq!((&controller["driver"], &controller["state"]), (&json!(rig.driver), &json!("Running")), "{said}");
    let disks = list(&said["disks"]);
    assert_eq!(disks.len(), 12);
    assert_eq!((&disks[0]["handle"], &disks[0]["reason"]), (&json!(contested.handle), &json!("InUseElsewhere")));
    assert_eq!((&disks[1]["primaries"], &disks[1]["replicas"]), (&json!([a.name]), &json!([b.name])));
    for (row, node) in list(&said["nodes"]).iter().zip([a, &b]) {
        let in_cloud = json!([node.name, rig.azure.disks_on(node).len(), node.vm.slots]);
        assert_eq!(json!([row["name"], row["slotsUsed"], row["slots"]]), in_cloud);
    }
    let [problem] = list(&said["problems"]) else { panic!("{said}") };
    assert_eq!(problem["explain"], format!("diskmoor explain pod/stuck -n {}", rig.id));

    let screen = scene.text(&status).await;
    for words in ["Disks: 12, of which 2 with a Primary; 1 replica", "and 4 more", "Problems: 1 stuck"] {
        assert!(screen.contains(words), "no {words:?} in:\n{screen}");
    }
    assert!(screen.lines().count() < 36, "{screen}");
    assert_eq!(scene.text(&format!("{status} --all")).await.matches(" Idle").count(), 10);
    for words in ["status", "status -n default -A"] {
        assert!(list(&scene.json(words).await["problems"]).contains(problem));
    }
    assert!(!scene.text("status -n default --all").await.contains(&contested.name));
}

#[tokio::test]
async fn a_watch_prints_each_change_and_ends_when_its_reader_does() {
    let scene = ExplainRig::set().await;
    let (_disk, _kubelet, b) = scene.contest().await;
    let mut watch = scene.diskmoor(&format!("status -w -n {}", scene.rig.id)).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut read_to = async |words: &str| {
        let search = async { while !lines.next_line().await.unwrap().expect("the watch ended").contains(words) {} };
        tokio::time::timeout(std::time::Duration::from_secs(90), search).await.expect(words);
    };
    read_to("pod/stuck").await;
    scene.rig.pods().delete("holder", &Default::default()).await.unwrap();
    // Another test's malformed record changes the rest of that line.
    read_to("Nothing ").await;

    drop(lines);
    scene.pod("late", &scene.disk("late").await, &b).await;
    let ended = scene.rig.until("the watch to end", async || watch.try_wait().unwrap().ok_or(())).await;
    assert!(ended.success());
}

#[tokio::test]
async fn status_counts_other_drivers_disks_names_every_problem_and_gives_skus_sizes_and_zones() {
    let scene = ExplainRig::set().await;
    let (rig, status) = (&scene.rig, format!("status -n {}", scene.rig.id));
    let (foreign, driver) = (rig.disk("foreign"), rig.name("upstream.example.com"));
    rig.pv(&foreign, json!({"csi": {"driver": driver, "volumeHandle": foreign.handle}})).await;
    rig.claim_for(&foreign, json!({})).await;
    let screen = scene.text(&status).await;
    for words in
        ["Disks: 1, all of other drivers", &format!("{driver} has 1 disk, 0 attached"), "Nothing of diskmoor's"]
    {
        assert!(screen.contains(words), "no {words:?} in:\n{screen}");
    }

    let (_kubelet, zonal) = rig.live_node("zonal", Some(2)).await;
    rig.edit_node(&scene.a, json!({"spec": {"unschedulable": true}})).await;
    let class = json!({"volumeBindingMode": "WaitForFirstConsumer", "parameters": {"skuName": "Premium_LRS"}});
    rig.claim("data", &rig.class("c", class).await, json!({"resources": {"requests": {"storage": "3Gi"}}})).await;
    rig.schedule("db", &[&rig.name("data")]).await;
    assert_eq!(rig.running("db").await, zonal.name);
    let (said, zone) = (scene.status().await, format!("{LOCATION}-2"));
    let disk = &said["disks"][0];
    assert_eq!(json!([disk["sku"], disk["sizeBytes"], disk["zones"]]), json!(["Premium_LRS", 3_u64 << 30, [zone]]));
    assert_eq!(json!([said["nodes"][0]["zone"], said["otherDrivers"][0]["disks"]]), json!([zone, 1]));

    join_all((0..12).map(async |index| rig.schedule(&format!("typo-{index}"), &[&format!("c{index}")]).await)).await;
    let screen = scene.text(&status).await;
    assert!((0..12).all(|index| screen.contains(&format!("pod/typo-{index} in"))), "{screen}");
}

#[tokio::test]
async fn a_handback_names_claims_and_status_then_says_that_it_is_done() {
    let mut scene = ExplainRig::set().await;
    let claim = scene.rig.claim("data", &scene.rig.class("c", json!({})).await, json!({})).await.name_any();
    scene.rig.schedule("db", &[&claim]).await;
    scene.rig.running("db").await;
    let _leaving = scene.rig.controller.take();

    let (rig, key) = (&scene.rig, format!("{}/{claim}", scene.rig.id));
    let plan = rig.operate("handback --dry-run -o json").await.json();
    assert_eq!(Vec::from_iter(list(&plan["steps"]).iter().map(|step| &step["claim"])), [&json!(key); 2]);
    let run = rig.operate("handback").await;
    assert!(run.code == 0 && run.out.contains(&format!("claim {key}: Disk {claim} stays")), "{run:?}");

    let screen = scene.text(&format!("status -n {}", rig.id)).await;
    assert!(
        screen.contains(&format!("{}: handed back", rig.driver)) && !screen.contains("no controller is running"),
        "{screen}"
    );
    let said = scene.status().await;
    assert_eq!(said["controllers"][0]["handback"], "released");
    assert!(problem(&said, "HandedBack")["next"][0]["advice"].as_str().unwrap().starts_with("Uninstall"), "{said}");
}
