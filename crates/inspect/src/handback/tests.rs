use diskmoor_api::keys::{self, AZURE_DRIVER};
use diskmoor_core::{
    names,
    objects::{AzAttachment, AzVolume, DriverNode, SnapshotContent, VolumeAttachment},
};
use jiff::Timestamp;
use serde_json::{Value, from_value, json};

use super::{
    cluster_state::{ClusterState, NodeFacts},
    plan::{
        Action::{self, *},
        Plan,
    },
};

const THEN: &str = "2020-01-01T00:00:00Z";

fn empty() -> ClusterState {
    ClusterState { driver: AZURE_DRIVER.into(), ..ClusterState::default() }
}

/// A Primary that a pod uses, with `more` in its status.
fn attached(more: Value, attachment_deleted: bool) -> ClusterState {
    let mut record = json!({
        "metadata": {"name": "r", "finalizers": [keys::ATTACHMENT_FINALIZER]},
        "spec": {"volumeName": "d", "volume_id": "disk", "nodeName": "a", "role": "Primary"},
        "status": more,
    });
    record["status"]["state"] = json!("Attached");
    record["status"]["detail"] = json!({"role": "Primary"});
    record["status"]["annotation"] = json!({keys::VOLUME_ATTACHMENT: "va"});
    let attachment = json!({
        "metadata": {
            "name": "va",
            "finalizers": [names::attacher_finalizer(AZURE_DRIVER)],
            "deletionTimestamp": attachment_deleted.then_some(THEN),
        },
        "spec": {"attacher": AZURE_DRIVER, "nodeName": "a", "source": {"persistentVolumeName": "d"}},
    });
    let attachments = Vec::from_iter(VolumeAttachment::trim(from_value(attachment).unwrap(), AZURE_DRIVER));
    let records = Vec::from_iter(AzAttachment::trim(from_value(record).unwrap(), AZURE_DRIVER));
    ClusterState { records, attachments: [("a".into(), attachments)].into(), ..empty() }
}

fn volume(finalizer: &str, status: Value) -> ClusterState {
    let spec = json!({"volumeName": "d", "maxMountReplicaCount": 0, "volumeCapability": []});
    let volume = json!({"metadata": {"name": "d", "finalizers": [finalizer]}, "spec": spec, "status": status});
    ClusterState { volumes: Vec::from_iter(AzVolume::trim(from_value(volume).unwrap(), AZURE_DRIVER)), ..empty() }
}

fn actions(cluster_state: &ClusterState) -> Vec<Action> {
    Plan::handing_back(cluster_state, Timestamp::UNIX_EPOCH).steps.iter().map(|step| step.action).collect()
}

#[test]
fn a_primary_is_released_only_while_its_attachment_is_wanted_and_nothing_blocks_it() {
    assert_eq!(actions(&attached(json!({}), false)), [Release]);
    assert_eq!(actions(&attached(json!({}), true)), [Wait]);
    let blocked = json!({
        "type": keys::BLOCKED_CONDITION, "status": "True", "reason": "VmReplaced", "message": "",
        "lastTransitionTime": THEN,
    });
    assert_eq!(actions(&attached(json!({"conditions": [blocked]}), false)), [Wait]);
}

#[test]
fn a_failover_or_a_running_v2_refuses_it() {
    assert_eq!(actions(&attached(json!({"fence": {"since": THEN, "step": "Revoked"}}), false)), [Refuse]);
    assert_eq!(
        actions(&ClusterState { v2_leader: Some("v2".into()), ..attached(json!({}), false) }),
        [Refuse, Release]
    );
}

#[test]
fn it_waits_for_a_new_disk_a_resize_and_a_snapshot() {
    assert_eq!(actions(&volume(keys::VOLUME_FINALIZER, json!({"state": "Created"}))), [Release]);
    assert_eq!(actions(&volume(names::PROVISIONING_FINALIZER, json!({"state": "Created"}))), [Wait]);
    let mut withdrawn = volume(keys::VOLUME_FINALIZER, json!({"state": "Deleted"}));
    withdrawn.volumes[0].meta.finalizers.push(names::PROVISIONING_FINALIZER.into());
    assert_eq!(actions(&withdrawn), [Release]);
    for (field, work) in [
        ("unsettledUntil", json!(THEN)),
        ("copying", json!(true)),
        ("resize", json!({"target": "1", "phase": "Running"})),
    ] {
        assert_eq!(
            actions(&volume(keys::VOLUME_FINALIZER, json!({"state": "Created", field: work}))),
            [Wait],
            "{field}"
        );
    }
    let content = json!({
        "metadata": {"name": "s", "annotations": {names::BEING_CREATED: "yes"}},
        "spec": {
            "driver": AZURE_DRIVER, "deletionPolicy": "Delete", "source": {"volumeHandle": "disk"},
            "volumeSnapshotRef": {},
        },
    });
    let snapshots = Vec::from_iter(SnapshotContent::trim(from_value(content).unwrap(), AZURE_DRIVER));
    assert_eq!(actions(&ClusterState { snapshots, ..empty() }), [Wait]);
}

#[test]
fn a_reservation_that_no_node_can_release_refuses_it() {
    let status = |held| json!({"state": "Created", "detail": {"volume_id": "disk", "capacity_bytes": 0, "node_expansion_required": false}, "reservation": {"armed": false, "mayBeHeld": held}});
    assert_eq!(actions(&volume(keys::VOLUME_FINALIZER, status(true))), [Refuse]);
    assert_eq!(actions(&volume(keys::VOLUME_FINALIZER, status(false))), [Release]);
}

#[test]
fn a_fenced_disk_refuses_it_until_its_node_has_booted_and_is_then_taken_off_the_list() {
    for (fenced_in, action) in [("now", Refuse), ("", Refuse), ("earlier", Release)] {
        let spec = json!({"nodeName": "a", "fenced": [{"uid": "r", "volumeId": "disk", "bootId": fenced_in}]});
        let reports = vec![DriverNode::trim(from_value(json!({"metadata": {"name": "a"}, "spec": spec})).unwrap())];
        let host = NodeFacts { meta: Default::default(), boot_id: "now".into(), taints: Vec::new(), in_use: [].into() };
        assert_eq!(
            actions(&ClusterState { reports, hosts: [("a".into(), host)].into(), ..empty() }),
            [action],
            "{fenced_in}"
        );
    }
}

#[test]
fn a_disk_that_was_shared_in_place_is_refused_if_upstream_would_attach_it_with_a_host_cache() {
    let refusals = |shares: u32, cached: &[&str]| {
        let detail = json!({"volume_id": "Disk", "capacity_bytes": 1, "node_expansion_required": false});
        let status = json!({"state": "Created", "detail": detail, "maxShares": shares});
        let cluster_state = ClusterState {
            claims: [("disk".into(), "db/data".into())].into(),
            cached: cached.iter().map(|disk| disk.to_string()).collect(),
            ..volume(keys::VOLUME_FINALIZER, status)
        };
        let plan = Plan::handing_back(&cluster_state, Timestamp::UNIX_EPOCH);
        Vec::from_iter(plan.with(Action::Refuse).map(ToString::to_string))
    };
    assert!(refusals(2, &["disk"])[0].contains("claim db/data is shared"));
    assert_eq!([refusals(1, &["disk"]).len(), refusals(2, &[]).len()], [0, 0]);
}
