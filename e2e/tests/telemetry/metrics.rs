//! `/metrics`. `failover` checks those of a failover.

use std::{collections::BTreeSet, fs};

use diskmoor_api::{
    Role::Primary,
    keys::{FENCED_TAINT, REPLICAS},
};
use diskmoor_emulator::{ArmError, CallKind, Fault, Options};
use serde_json::json;

use crate::rig::{
    Rig,
    endpoint::{self, ENDPOINT},
    helm::REPOSITORY,
};

#[tokio::test]
async fn the_metrics_follow_the_objects_and_the_calls_and_gain_no_series_by_them() {
    let rig = Rig::with(Options::default(), &[ENDPOINT]).await;
    let before = rig.measures(&[("leader", 1), ("attachments state=Attached", 0)]).await;
    let (a, b, disk) = (rig.node("a").await, rig.node("b").await, rig.volume("d").await);

    rig.azure.inject(Fault::reject(ArmError::throttled("UpdateVMResource", 1)).on(CallKind::VmUpdate).once());
    let held = rig.azure.inject(Fault::hold_operation().once());
    let va = rig.va(&disk, &a).await;
    held.reached().await;
    let waiting = [("attachments state=Attaching", 1), ("volume_attachments state=Attaching", 1)];
    let during = rig.measures(&[&waiting[..], &[("cloud_requests_total result=throttled", 1)]].concat()).await;
    assert!((1.0..600.0).contains(&during[&rig.series("attach_wait_seconds")]), "the throttle alone took a second");
    assert!(during[&rig.series("cloud_budget_left_ratio budget=resource")] < 1.0);
    held.release();
    let second = rig.request(&disk, &b, Primary).await;
    let attached = rig
        .measures(&[
            ("attachments state=Attaching", 0),
            ("attachments state=Attached", 1),
            ("volume_attachments state=Attached", 1),
            ("attach_wait_seconds", 0),
            ("blocked reason=OtherPrimary", 1),
            ("transitions_total from=Attaching to=Attached", 1),
            ("cloud_operations_total operation=update_vm result=ok", 1),
            ("attachment_duration_seconds_count operation=attach kind=VolumeAttachment", 1),
        ])
        .await;
    assert!(attached[&rig.series("attachment_duration_seconds_sum operation=attach kind=VolumeAttachment")] >= 1.0);

    rig.delete(&second).await;
    rig.record_gone(&second).await;
    rig.delete_va(&va).await;
    // A disk with one share can have no replica.
    let lone = rig.claimed_disk("lone", 1, json!({REPLICAS: "1"})).await;
    rig.publish(&lone, &b).await;
    let after = rig
        .measures(&[
            ("attachments state=Attached", 1),
            ("attachments state=Detaching", 0),
            ("blocked reason=OtherPrimary", 0),
            ("blocked_seconds reason=OtherPrimary", 0),
            ("attachment_duration_seconds_count operation=detach kind=VolumeAttachment", 1),
            ("replicas_wanted", 1),
            ("replicas_missing", 1),
        ])
        .await;
    let gained = after.keys().filter(|series| !before.contains_key(*series));
    assert_eq!(Vec::from_iter(gained.filter(|series| !series.starts_with("diskmoor_events_total"))), [""; 0]);
    assert!(after.len() < 600, "{}", after.len());
}

#[tokio::test]
async fn a_standby_is_ready_and_serves_every_metric_that_the_manual_lists_and_no_other() {
    let rig = Rig::with(Options::default(), &["--leader-election=true"]).await;
    rig.publish(&rig.volume("d").await, &rig.node("a").await).await;
    let foreign = json!({"key": FENCED_TAINT, "value": "another.driver", "effect": "NoSchedule"});
    rig.edit_node(&rig.node("b").await, json!({"spec": {"taints": [foreign]}})).await;
    let standby = rig.spawn(&[ENDPOINT, "--leader-election=true"], &[]);
    rig.logged(&standby, "standing by").await;
    assert_eq!((endpoint::probe(&standby, "/healthz").await, endpoint::probe(&standby, "/readyz").await), (200, 200));
    let page = endpoint::page(&standby).await;
    let series = endpoint::series(&page);
    assert_eq!(
        ["leader", "attachments state=Attached", "fenced_nodes"].map(|name| series[&rig.series(name)]),
        [0.0, 1.0, 0.0]
    );

    let kinds = page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
    let served = kinds.map(|(name, kind)| format!("{name}{}", if kind == "counter" { "_total" } else { "" }));
    let manual = fs::read_to_string(format!("{REPOSITORY}/docs/reference/monitoring.md")).unwrap();
    let quoted = manual.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    let listed = quoted.filter(|name| name.starts_with("diskmoor_") || name.starts_with("process_"));
    assert_eq!(BTreeSet::from_iter(served), listed.map(String::from).collect());
}
