//! Primaries and Replicas.

use diskmoor_api::{Role::*, keys};
use diskmoor_emulator::{CallKind, Fault, Options};
use kube::ResourceExt;
use serde_json::json;

use crate::rig::{Rig, patch};

#[tokio::test]
async fn a_promotion_waits_for_the_demotion_and_neither_calls_the_cloud() {
    let rig = Rig::start().await;
    let (a, b, disk) = (rig.node("a").await, rig.node("b").await, rig.shared_disk("d", 2));
    let (first, second) = (rig.attach(&disk, &a, Primary).await, rig.attach(&disk, &b, Replica).await);
    rig.azure.drain_journal();

    rig.set_role(&second, Primary).await;
    assert!(rig.blocked(&second, "OtherPrimary").await.contains(&a.name));
    rig.usable(&second, Replica).await;
    rig.set_role(&first, Replica).await;
    assert_eq!(rig.usable(&second, Primary).await.detail.unwrap().previous_role, Some(Replica));
    assert_eq!(rig.usable(&first, Replica).await.detail.unwrap().previous_role, Some(Primary));

    let labels = rig.records.get(&second).await.unwrap().labels().clone();
    assert_eq!([&labels[keys::ROLE_LABEL], &labels[keys::ROLE_CHANGE_LABEL]], ["Primary", "promoted"]);
    let writers = rig.volumes.get(&disk.name).await.unwrap().status.unwrap().writers;
    assert_eq!(writers.iter().map(|writer| &writer.node_name).collect::<Vec<_>>(), [&b.name]);
    // The first audit also reads the VMs of other tests' nodes.
    let calls: Vec<_> = rig.azure.journal().into_iter().filter(|call| call.path.contains(&rig.id)).collect();
    assert!(calls.is_empty(), "{calls:?}");
}

#[tokio::test]
async fn a_replica_that_a_pod_used_is_demoted_in_place_once_the_plugin_has_released_it() {
    let rig = Rig::start().await;
    let (a, b, disk) = (rig.node("a").await, rig.node("b").await, rig.shared_disk("d", 2));
    rig.pv(&disk, json!({})).await;
    let (first, second) = (rig.attach(&disk, &a, Replica).await, rig.attach(&disk, &b, Replica).await);
    rig.set_in_use(&a, &[&disk]).await;
    let va = rig.publish(&disk, &a).await;
    rig.usable(&first, Primary).await;

    rig.delete_va(&va).await;
    rig.blocked(&first, "Claimed").await;
    let next = rig.va(&disk, &b).await;
    rig.attach_error(&next, &a.name).await;
    rig.unstage(&disk, &a).await;
    rig.va_gone(&va).await;
    rig.va_attached(&next).await;
    rig.usable(&first, Replica).await;
    rig.usable(&second, Primary).await;
    assert_eq!(rig.updates().len(), 2);
}

#[tokio::test]
async fn a_multi_node_block_volume_has_a_primary_for_each_share() {
    let rig = Rig::start().await;
    let (a, b, c) = (rig.node("a").await, rig.node("b").await, rig.node("c").await);
    let disk = rig.shared_disk("d", 2);
    rig.pv(&disk, json!({"accessModes": ["ReadWriteMany"], "volumeMode": "Block"})).await;
    rig.allow_primaries(&disk);
    let (first, second) = (rig.va(&disk, &a).await, rig.va(&disk, &b).await);
    rig.va_attached(&first).await;
    rig.va_attached(&second).await;

    let third = rig.va(&disk, &c).await;
    rig.attach_error(&third, "maxShares 2").await;
    rig.delete_va(&first).await;
    rig.va_attached(&third).await;
    assert!(rig.azure.is_attached(&b, &disk) && rig.azure.is_attached(&c, &disk));
    assert!(rig.updates().iter().all(|call| call.error_code.is_none()));
}

#[tokio::test]
async fn operations_on_one_disk_run_one_at_a_time_with_the_primary_first() {
    let mut rig = Rig::idle(Options::default()).await;
    let (a, b, c) = (rig.node("a").await, rig.node("b").await, rig.node("c").await);
    let disk = rig.shared_disk("d", 3);
    let replicas = [rig.request(&disk, &a, Replica).await, rig.request(&disk, &b, Replica).await];
    rig.request(&disk, &c, Primary).await;
    let held = rig.azure.inject(Fault::hold_operation().once());
    rig.restart(&[]).await;
    held.reached().await;
    for replica in &replicas {
        assert!(rig.blocked(replica, "DiskBusy").await.contains(&c.name));
    }
    held.release();
    for replica in &replicas {
        rig.usable(replica, Replica).await;
    }
    let writes: Vec<_> = rig.azure.journal().into_iter().filter(|call| call.kind == CallKind::VmUpdate).collect();
    assert_eq!((writes.len(), writes[0].vm.as_ref()), (3, Some(&c.vm.id)));
}

#[tokio::test]
async fn a_primary_whose_finalizer_was_removed_by_hand_is_really_detached_before_the_next() {
    let rig = Rig::start().await;
    let (a, b, disk) = (rig.node("a").await, rig.node("b").await, rig.shared_disk("d", 2));
    let (first, second) = (rig.attach(&disk, &a, Primary).await, rig.attach(&disk, &b, Replica).await);
    rig.set_in_use(&a, &[&disk]).await;
    rig.delete(&first).await;
    rig.blocked(&first, "Claimed").await;
    patch(&rig.records, &first, json!({"metadata": {"finalizers": []}})).await;
    rig.set_role(&second, Primary).await;
    rig.blocked(&second, "OtherPrimary").await;

    rig.set_in_use(&a, &[]).await;
    rig.usable(&second, Primary).await;
    assert!(!rig.azure.is_attached(&a, &disk));
}

#[tokio::test]
async fn two_controllers_that_both_believe_they_lead_never_make_two_primaries() {
    let rig = Rig::start().await;
    let rival = rig.spawn(&[], &[]);
    rig.logged(&rival, "leading").await;
    let nodes = [rig.node("a").await, rig.node("b").await, rig.node("c").await];
    let disk = rig.shared_disk("d", 3);
    let mut records = Vec::new();
    for node in &nodes {
        records.push(rig.attach(&disk, node, Replica).await);
    }
    for round in 0..12 {
        futures::future::join_all(records.iter().map(|record| rig.set_role(record, Primary))).await;
        let (winner, losers) = (&records[round % 3], records.iter().filter(|record| **record != records[round % 3]));
        futures::future::join_all(losers.map(|record| rig.set_role(record, Replica))).await;
        rig.usable(winner, Primary).await;
        rig.set_role(winner, Replica).await;
    }
    rival.check().unwrap();
}
