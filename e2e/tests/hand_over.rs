//! What counts as evidence that a node has let go of a disk, and whose disk it is.

use diskmoor_api::{
    Role::{Primary, Replica},
    keys::{FORCE_DETACH, REPLICAS},
};
use diskmoor_emulator::Options;
use diskmoor_sandbox::{SimulatedNode, objects};
use kube::{ResourceExt, api::DeleteParams};
use serde_json::{from_value, json};

use crate::rig::{Disk, Node, Rig, create};

const AUDIT: &str = "--audit-interval=1s";

/// A disk that is staged on node a and has a replica on b, and the name of its VolumeAttachment.
async fn staged_with_replica(rig: &Rig) -> (Node, Node, Disk, String) {
    let (a, b) = (rig.node("a").await, rig.node("b").await);
    let disk = rig.claimed_disk("d", 2, json!({REPLICAS: "1"})).await;
    let va = rig.publish(&disk, &a).await;
    rig.replicas_on(&disk, &[&b]).await;
    rig.set_in_use(&a, &[&disk]).await;
    rig.plugin_reports_disk(&a, &disk, json!({"stagedEpoch": 1})).await;
    (a, b, disk, va)
}

fn detaches(rig: &Rig) -> usize {
    rig.updates().iter().map(|call| call.detached.len()).sum()
}

#[tokio::test]
async fn pods_move_between_plugins_and_restart_in_place_with_no_cloud_write_and_a_new_epoch_each_time() {
    let rig = Rig::start().await;
    let ((_a, a), disk) = (rig.node_with_plugin("a").await, rig.claimed_disk("d", 2, json!({REPLICAS: "1"})).await);
    let pod = rig.database("db", &[&disk], json!({})).await;
    rig.runs_on(&pod, &a).await;
    let (_b, b) = rig.node_with_plugin("b").await;
    rig.replicas_on(&disk, &[&b]).await;
    let mut epoch = rig.epoch(&disk, &a).await;
    for (to, away) in [(&b, &a), (&b, &a), (&a, &b)] {
        let choose = |chosen: bool| json!({"spec": {"unschedulable": !chosen}});
        tokio::join!(rig.edit_node(to, choose(true)), rig.edit_node(away, choose(false)));
        rig.pods().delete(&pod, &DeleteParams::default()).await.unwrap();
        rig.status_where(&disk.on(to), |status| status.epoch > Some(epoch)).await;
        rig.edit_node(away, choose(true)).await;
        rig.runs_on(&pod, to).await;
        epoch = rig.epoch(&disk, to).await;
    }
    assert_eq!(rig.updates().len(), 2);
}

#[tokio::test]
async fn a_mount_that_the_kubelet_forgot_is_released_on_request_before_the_demotion() {
    let rig = Rig::start().await;
    let (a, b, disk, va) = staged_with_replica(&rig).await;
    rig.delete_va(&va).await;
    rig.blocked(&disk.on(&a), "Claimed").await;
    rig.set_in_use(&a, &[]).await;
    let request = rig.release_request(&a).await;
    let reply = json!({"requestTime": request.time, "outcome": "Released"});
    rig.plugin_reports_disk(&a, &disk, json!({"releasedEpoch": request.epoch, "reply": reply})).await;
    rig.publish(&disk, &b).await;
    rig.usable(&disk.on(&a), Replica).await;
    assert_eq!((request.epoch, detaches(&rig)), (1, 0));
}

#[tokio::test]
async fn a_mount_that_the_kubelet_forgot_and_the_plugin_does_not_release_is_detached_before_another_node_writes() {
    let rig = Rig::start().await;
    let (a, b, disk, va) = staged_with_replica(&rig).await;
    rig.delete_va(&va).await;
    rig.blocked(&disk.on(&a), "Claimed").await;
    rig.set_in_use(&a, &[]).await;
    rig.publish(&disk, &b).await;
    assert!(!rig.azure.is_attached(&a, &disk) && rig.is_tainted(&a).await);
}

#[tokio::test]
async fn a_release_that_was_reported_before_the_plugin_was_rolled_back_is_no_evidence() {
    let rig = Rig::start().await;
    let (a, b, disk, va) = staged_with_replica(&rig).await;
    rig.plugin_reports_disk(&a, &disk, json!({"releasedEpoch": 1})).await;
    rig.plugin_reports(&a, json!({"lastHeartbeatTime": "2026-02-02T00:00:00Z"})).await;
    rig.delete_va(&va).await;
    rig.blocked(&disk.on(&a), "Claimed").await;
    rig.set_in_use(&a, &[]).await;
    rig.publish(&disk, &b).await;
    assert_eq!(detaches(&rig), 1);
}

#[tokio::test]
async fn a_forced_detach_taints_the_node_and_keeps_the_lun_until_the_plugin_reports_it_clean() {
    let rig = Rig::start().await;
    let (node, disk) = (rig.node("a").await, rig.volume("d").await);
    let _heartbeats = SimulatedNode::start_idle(rig.client.clone(), rig.live_spec(&node)).await.unwrap();
    let record = rig.attach(&disk, &node, Primary).await;
    let uid = rig.records.get(&record).await.unwrap().uid();
    rig.set_in_use(&node, &[&disk]).await;
    rig.annotate(&record, FORCE_DETACH, "true").await;
    rig.record_gone(&record).await;
    rig.set_in_use(&node, &[]).await;
    // Deleting the list does not end it.
    rig.driver_nodes().delete(&node.name, &Default::default()).await.unwrap();
    assert_eq!(rig.va_attached(&rig.va(&rig.volume("next").await, &node).await).await, 1);
    rig.event(&node.name, "AwaitingCleanup").await;
    assert!(rig.is_tainted(&node).await);

    rig.plugin_reports(&node, json!({"cleaned": [uid]})).await;
    rig.until("the taint to go", async || (!rig.is_tainted(&node).await).then_some(()).ok_or(())).await;
    assert_eq!(rig.va_attached(&rig.va(&rig.volume("last").await, &node).await).await, 0);
}

#[tokio::test]
async fn a_disk_that_the_plugin_finds_open_is_not_detached_as_dangling_until_it_is_closed() {
    let rig = Rig::with(Options::default(), &[AUDIT]).await;
    let (node, _other, disk) = (rig.node("a").await, rig.node("b").await, rig.volume("d").await);
    rig.plugin_starts(&node, json!([])).await;
    rig.azure.attach(&node, &disk).unwrap();
    let answer = async |outcome: &str| {
        let reply =
            json!({"requestTime": rig.release_request(&node).await.time, "outcome": outcome, "message": "fsck"});
        rig.plugin_reports_disk(&node, &disk, json!({"reply": reply})).await;
    };
    answer("Held").await;
    rig.event_saying(&node.name, "HeldOpen", "fsck").await;
    rig.audited().await;
    assert_eq!(detaches(&rig), 0);
    rig.until("the detach", async || {
        answer("Released").await;
        (!rig.azure.is_attached(&node, &disk)).then_some(()).ok_or(())
    })
    .await;
}

#[tokio::test]
async fn a_stale_node_that_names_a_running_vm_takes_nothing_from_it() {
    let rig = Rig::with(Options::default(), &[AUDIT]).await;
    let (node, _other, disk) = (rig.node("a").await, rig.node("b").await, rig.volume("d").await);
    rig.publish(&disk, &node).await;
    rig.set_in_use(&node, &[&disk]).await;
    let stale = Node { name: rig.name("stale"), vm: node.vm.clone() };
    create(&rig.all(), objects::node(&rig.spec(&stale))).await;
    rig.set_not_ready(&stale).await;
    rig.audited().await;
    rig.audited().await;
    assert_eq!(detaches(&rig), 0);
    rig.event_saying(&node.name, "DuplicateNode", &stale.name).await;
    rig.event_saying(&stale.name, "DuplicateNode", &node.name).await;
}

#[tokio::test]
async fn an_inline_volume_is_refused_and_where_allowed_takes_no_disk_from_another_node() {
    let mut rig = Rig::with(Options::default(), &[AUDIT]).await;
    let (owner, tenant, disk) = (rig.node("a").await, rig.node("b").await, rig.disk("etcd"));
    rig.azure.attach(&owner, &disk).unwrap();
    let mut inline = rig.va_object(&disk, &tenant);
    let spec = json!({"accessModes": ["ReadWriteOnce"], "csi": {"driver": rig.driver, "volumeHandle": disk.handle}});
    inline.spec.source = from_value(json!({"inlineVolumeSpec": spec})).unwrap();
    let inline = create(&rig.all(), inline).await.name_any();
    rig.attach_error(&inline, "--allow-inline-volumes").await;

    rig.restart(&[AUDIT, "--allow-inline-volumes"]).await;
    rig.attach_error(&inline, &owner.name).await;
    rig.delete_va(&inline).await;
    rig.va_gone(&inline).await;
    rig.audited().await;
    assert_eq!((rig.updates().len(), rig.azure.is_attached(&owner, &disk)), (0, true));
}

#[tokio::test]
async fn a_replica_whose_node_has_the_mount_as_after_a_restore_of_etcd_keeps_the_primary_from_mounting() {
    let rig = Rig::start().await;
    let (a, b, disk, _) = staged_with_replica(&rig).await;
    rig.plugin_reports_disk(&a, &disk, json!({"releasedEpoch": 1, "needsEpoch": true})).await;
    rig.plugin_reports_disk(&b, &disk, json!({"stagedEpoch": 2})).await;
    rig.set_in_use(&b, &[&disk]).await;
    assert!(rig.blocked(&disk.on(&a), "Contended").await.contains(&b.name));
    assert_eq!(rig.status_where(&disk.on(&a), |_| true).await.usable_as(), None);

    rig.plugin_reports_disk(&b, &disk, json!({"releasedEpoch": 1000})).await;
    rig.set_in_use(&b, &[]).await;
    rig.usable(&disk.on(&a), Primary).await;
    assert_eq!(detaches(&rig), 0);
}
