//! The API server goes away, and etcd is restored, while controllers run.

use diskmoor_api::Role::*;
use diskmoor_emulator::Options;
use diskmoor_sandbox::Signal;
use k8s_openapi::api::core::v1::Namespace;
use serde_json::json;

use crate::rig::{Disk, Node, Rig, patch};

/// The flag with which only an audit that something else starts can fall within a test.
const NO_AUDIT: &str = "--audit-interval=1h";
const NOTICED: &str = "the caches show the restored objects";

/// Takes a backup, and changes the cluster. After the backup one disk is detached and another attached, and the
/// versions run far ahead of the backup's.
async fn diverge_from_a_backup(rig: &Rig) -> (Node, Disk, Disk) {
    let (node, before, after) = (rig.node("a").await, rig.volume("before").await, rig.volume("after").await);
    // The audit lists VMs only where there are several.
    rig.node("b").await;
    let record = rig.attach(&before, &node, Primary).await;
    rig.plane().back_up_etcd().unwrap();
    for count in 0..200 {
        patch(&rig.all::<Namespace>(), &rig.id, json!({"metadata": {"labels": {"count": count.to_string()}}})).await;
    }
    rig.delete(&record).await;
    rig.record_gone(&record).await;
    rig.attach(&after, &node, Primary).await;
    (node, before, after)
}

async fn cloud_follows_the_backup(rig: &Rig, (node, before, after): &(Node, Disk, Disk)) {
    let agrees = || rig.azure.is_attached(node, before) && !rig.azure.is_attached(node, after);
    rig.eventually("the cloud to have what the restored records say", agrees).await;
    rig.usable(&before.on(node), Primary).await;
}

#[tokio::test]
async fn after_a_restore_of_etcd_leader_and_standby_list_again_and_the_audit_runs_at_once() {
    let rig = Rig::on_own_plane(Options::default()).await;
    // No test would outlast this Lease, so it is not renewed either, and only the objects show the restore.
    let flags = [NO_AUDIT, "--leader-election-lease-duration=1h"];
    let leader = rig.spawn(&flags, &[]);
    rig.logged(&leader, "leading").await;
    let standby = rig.spawn(&flags, &[]);
    rig.logged(&standby, "standing by").await;
    let scene = diverge_from_a_backup(&rig).await;

    rig.plane().stop_api_server().unwrap();
    rig.plane().restore_etcd().unwrap();
    rig.plane().restart_api_server().await.unwrap();
    cloud_follows_the_backup(&rig, &scene).await;
    // The audit's record for the detach has the name of the one that is made below.
    rig.record_gone(&scene.2.on(&scene.0)).await;

    leader.signal(Signal::TERM).unwrap();
    rig.logged(&standby, ": leading").await;
    let record = rig.attach(&scene.2, &scene.0, Primary).await;
    rig.delete(&record).await;
    rig.record_gone(&record).await;
}

#[tokio::test]
async fn a_restore_under_a_running_api_server_is_noticed_and_a_lone_leader_outlasts_the_restart() {
    let mut rig = Rig::on_own_plane(Options::default()).await;
    rig.restart(&[NO_AUDIT, "--leader-election-lease-duration=6s"]).await;
    let (scene, leader) = (diverge_from_a_backup(&rig).await, rig.controller.as_ref().unwrap());

    rig.plane().restore_etcd().unwrap();
    rig.logged(leader, NOTICED).await;
    rig.plane().stop_api_server().unwrap();
    // The term may also have run out during the restore, and may or may not have begun again since.
    let count = |text| leader.log().matches(text).count();
    let has_lapsed = || count("could not be renewed in time") > count("the Leases are still ours");
    rig.eventually("the leader's term to run out", has_lapsed).await;
    rig.plane().restart_api_server().await.unwrap();
    cloud_follows_the_backup(&rig, &scene).await;
    leader.check().unwrap();
}
