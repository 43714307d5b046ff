//! Where a pod's successor could run, and which of those nodes gets its replica.

use std::{collections::BTreeSet, sync::Arc};

use diskmoor_api::keys::REPLICAS;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Taint;
use serde_json::json;

use super::{FilterReason::*, *};
use crate::{
    objects::Pod,
    scale_down,
    testing::cluster::{HOST, disk, node, nodes, requesting, run, term},
    view::{DiskObjects, NodeInfos, SetMember, Sibling, options},
};

fn reasons(pod: &Pod, nodes: &NodeInfos) -> Vec<Option<FilterReason>> {
    let filter = NodeFilter::new(Some(pod), [].into_iter(), nodes, Neighbours::Stay);
    nodes.iter().filter(|(name, _)| **name != pod.node).map(|(name, info)| filter.check(name, info)).collect()
}

#[test]
fn anti_affinity_counts_both_ways_by_host_and_by_zone() {
    let mut all = nodes(&["a1", "a2", "b1", "b2"]);
    let own = run(&mut all, "db-0", "a1", &term("podAntiAffinity", "db", HOST));
    run(&mut all, "db-1", "a2", &json!({}));
    run(&mut all, "batch-0", "b1", &term("podAntiAffinity", "db", HOST));
    run(&mut all, "cache-0", "b2", &term("podAntiAffinity", "web", "zone"));
    assert_eq!(reasons(&own, &all), [Some(PodAffinity), Some(OthersAntiAffinity), None]);

    let web = run(&mut all, "web-0", "a1", &term("podAntiAffinity", "web", "zone"));
    assert_eq!(reasons(&web, &all), [None, Some(OthersAntiAffinity), Some(OthersAntiAffinity)]);
    let near = run(&mut all, "near-0", "b1", &term("podAffinity", "batch", "zone"));
    assert_eq!(reasons(&near, &all), [Some(PodAffinity), Some(PodAffinity), None]);
}

#[test]
fn a_node_needs_room_beside_the_pods_that_cannot_be_preempted() {
    let mut all = nodes(&["a1", "a2", "a3", "a4"]);
    let own = run(&mut all, "db-0", "a1", &requesting("1500m"));
    run(&mut all, "big-0", "a2", &requesting("2501m"));
    run(&mut all, "big-1", "a3", &requesting("2.5"));
    let mut filler = requesting("4");
    filler["priority"] = json!(-1);
    run(&mut all, "filler-0", "a4", &filler);
    assert_eq!(reasons(&own, &all), [Some(NoRoom), None, None]);
}

#[test]
fn topology_spread_counts_the_domain_that_the_pod_leaves_as_emptied() {
    let spread = |when| {
        let selector = json!({"matchLabels": {"app": "db"}});
        json!({"topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": when, "labelSelector": selector}]})
    };
    for (when, in_b) in [("DoNotSchedule", Some(Spread)), ("ScheduleAnyway", None)] {
        let mut all = nodes(&["a1", "a2", "b1", "c1"]);
        let own = run(&mut all, "db-0", "a1", &spread(when));
        run(&mut all, "db-1", "b1", &spread(when));
        assert_eq!(reasons(&own, &all), [None, in_b, None]);
    }
}

/// The node for the disk's one replica.
fn choice(disk: &DiskObjects, pod: &Pod) -> String {
    let request = options::replicas(disk).unwrap().unwrap();
    let placer = Placer::new(disk, &request, &pod.node, Some(pod), Timestamp::UNIX_EPOCH);
    let kept = Vec::from_iter(disk.records.iter().skip(1).map(AsRef::as_ref));
    let free = disk
        .node_infos
        .iter()
        .filter(|(name, info)| disk.record_on(name).is_none() && placer.filter_new(name, info).is_none());
    placer.choose(1, &kept, &free.map(|(name, _)| name.as_str()).collect(), vec![&pod.node]).concat()
}

fn member(name: &str, node: &str, replicas: &[&str]) -> SetMember {
    SetMember {
        name: format!("ns/{name}"),
        node: node.into(),
        replica_nodes: replicas.iter().map(|it| (*it).into()).collect(),
    }
}

#[test]
fn the_members_of_a_set_that_choose_at_once_get_different_nodes() {
    let names = ["a1", "a2", "a3", "a4"];
    let mut all = nodes(&names);
    let chosen = names.map(|on| {
        let pod = run(&mut all, &format!("db-{on}"), on, &json!({}));
        let set_members = names.iter().filter(|it| **it != on).map(|it| member(&format!("db-{it}"), it, &[])).collect();
        choice(&DiskObjects { set_members, ..disk(&all, "data", &[(REPLICAS, "1")], &[on]) }, &pod)
    });
    assert_eq!(chosen, ["a2", "a3", "a4", "a1"]);
}

#[test]
fn of_two_members_whose_replicas_share_a_node_only_the_last_moves() {
    let mut all = nodes(&["a1", "a2", "a3"]);
    let pod = run(&mut all, "db-1", "a1", &json!({}));
    let beside = |other| DiskObjects {
        set_members: vec![member(other, "a1", &["a2"])],
        ..disk(&all, "data", &[(REPLICAS, "1")], &["a1", "a2"])
    };
    assert_eq!([choice(&beside("db-0"), &pod), choice(&beside("db-2"), &pod)], ["a3", "a2"]);
}

#[test]
fn a_replica_leaves_a_node_to_which_the_pods_other_disk_cannot_follow() {
    let mut all = nodes(&["a1", "a2", "a3"]);
    let pod = run(&mut all, "db-0", "a1", &json!({}));
    let with = |all: &NodeInfos, avoided: &[&str]| {
        let avoided = avoided.iter().map(|node| ((*node).into(), Timestamp::MAX.into())).collect();
        let wal = Sibling {
            claim: "ns/wal".into(),
            pvs: Vec::new(),
            wanted: 1,
            nodes: ["a1".into(), "a3".into()].into(),
            avoided,
        };
        choice(&DiskObjects { siblings: vec![wal], ..disk(all, "data", &[(REPLICAS, "1")], &["a1", "a2"]) }, &pod)
    };
    assert_eq!([with(&all, &[]), with(&all, &["a2"])], ["a2", "a3"]);
    node(&mut all, "a2").free_slots = Some(0);
    assert_eq!(with(&all, &[]), "a3");
}

#[test]
fn a_replica_on_its_way_to_the_pods_other_disk_is_kept_over_an_attached_one_elsewhere() {
    let mut all = nodes(&["a1", "a2", "a3"]);
    let pod = run(&mut all, "db-0", "a1", &json!({}));
    let (nodes, avoided) = (["a1".into(), "a3".into()].into(), [("a2".into(), Timestamp::MAX.into())].into());
    let wal = Sibling { claim: "ns/wal".into(), pvs: Vec::new(), wanted: 1, nodes, avoided };
    let mut data = DiskObjects { siblings: vec![wal], ..disk(&all, "data", &[(REPLICAS, "1")], &["a1", "a2", "a3"]) };
    Arc::make_mut(&mut data.records[2]).status = Default::default();
    assert_eq!(choice(&data, &pod), "a3");
}

#[test]
fn a_node_is_needed_unless_one_that_stays_could_take_its_replica() {
    let is_needed = |change: &dyn Fn(&mut NodeInfos), kept: &[&str]| {
        let mut all = nodes(&["a1", "a2", "a3"]);
        let pod = run(&mut all, "db-0", "a1", &requesting("2"));
        change(&mut all);
        let disk = DiskObjects { pods: vec![pod.into()], ..disk(&all, "db-0", &[(REPLICAS, "1")], &["a1", "a2"]) };
        scale_down::is_needed(
            "a2",
            &[disk],
            &BTreeSet::from_iter(kept.iter().map(|it| (*it).into())),
            Timestamp::UNIX_EPOCH,
        )
    };
    let key = "DeletionCandidateOfClusterAutoscaler".to_owned();
    let taint = Taint { key, effect: "PreferNoSchedule".into(), ..Taint::default() };
    let candidate =
        |all: &mut NodeInfos| Arc::get_mut(&mut node(all, "a3").scheduling).unwrap().taints.push(taint.clone());
    let of_karpenter = |all: &mut NodeInfos| {
        Arc::get_mut(&mut node(all, "a3").scheduling)
            .unwrap()
            .labels
            .insert("karpenter.sh/nodepool".into(), "pool".into());
    };
    assert!(!is_needed(&|_| {}, &[]) && !is_needed(&candidate, &["a3"]));
    assert!(is_needed(&candidate, &[]) && is_needed(&of_karpenter, &[]));
    assert!(is_needed(&|all| drop(run(all, "big-0", "a3", &requesting("3"))), &[]));
}
