//! `status`.

use std::process::Stdio;

use diskmoor_api::keys;
use futures::future::join_all;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{ExplainRig, list};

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
