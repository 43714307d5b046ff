//! Placing, moving between, replacing and releasing warm replicas.

use diskmoor_api::{
    AzDriverNode,
    Role::{Primary, Replica},
    State,
    keys::{self, REPLICA_NODE_SELECTOR, REPLICA_NODES, REPLICAS},
};
use diskmoor_emulator::{ArmError, DiskSku, DiskSpec, Fault, Options, VmSpec};
use diskmoor_sandbox::objects;
use k8s_openapi::api::{core::v1::PersistentVolume, storage::v1::CSINode};
use kube::{Api, ResourceExt, api::Patch};
use serde_json::{from_value, json};

use crate::rig::{Disk, Node, Rig, create, patch};

async fn nodes<const N: usize>(rig: &Rig) -> [Node; N] {
    let mut nodes = Vec::new();
    for short in ["a", "b", "c", "d", "e"].into_iter().take(N) {
        nodes.push(rig.node(short).await);
    }
    nodes.try_into().ok().unwrap()
}

#[tokio::test]
async fn replicas_follow_the_annotations_and_their_edits_and_then_stay_still() {
    let mut rig = Rig::start().await;
    let [a, b, c, d] = nodes(&rig).await;
    let disk = rig.claimed_disk("d1", 3, json!({REPLICAS: " 2 "})).await;
    rig.publish(&disk, &a).await;
    assert!(!rig.replicas_of(&disk, 2).await.contains(&a.name));
    rig.shown_replicas(&disk, |shown| (shown.wanted, shown.ready) == (2, 2)).await;

    let (writes, updates) = (rig.writes().len(), rig.updates().len());
    rig.restart(&["--audit-interval=1s"]).await;
    rig.audited().await;
    assert_eq!((rig.writes().len(), rig.updates().len()), (writes, updates));

    rig.option(&disk, json!({REPLICAS: null, REPLICA_NODES: format!(" {} ,{}", b.name.to_uppercase(), d.name)})).await;
    rig.replicas_on(&disk, &[&b, &d]).await;
    rig.edit_node(&c, json!({"metadata": {"labels": {"Pool": "DB"}}})).await;
    rig.option(&disk, json!({REPLICA_NODES: null, REPLICA_NODE_SELECTOR: "pool = db"})).await;
    rig.replicas_on(&disk, &[&c]).await;

    // The claim outranks the PersistentVolume.
    patch(&rig.all::<PersistentVolume>(), &disk.name, json!({"metadata": {"annotations": {REPLICAS: "2"}}})).await;
    rig.option(&disk, json!({REPLICA_NODE_SELECTOR: null})).await;
    assert!(rig.replicas_of(&disk, 2).await.contains(&c.name));
    rig.option(&disk, json!({REPLICAS: "0"})).await;
    rig.replicas_on(&disk, &[]).await;
    assert_eq!(rig.azure.holders(&disk).len(), 1);
}

#[tokio::test]
async fn a_move_is_a_demotion_and_a_promotion_and_needs_proof() {
    let rig = Rig::start().await;
    let [a, b] = nodes(&rig).await;
    let disk = rig.shared_disk("d", 2);
    let csi =
        json!({"driver": rig.driver, "volumeHandle": disk.handle, "volumeAttributes": {"MaxMountReplicaCount": "1"}});
    rig.pv(&disk, json!({"csi": csi})).await;
    let mut va = rig.publish(&disk, &a).await;
    rig.replicas_on(&disk, &[&b]).await;
    for (from, to) in [(&a, &b), (&b, &a)] {
        rig.stage(&disk, from).await;
        rig.delete_va(&va).await;
        rig.blocked(&disk.on(from), "Claimed").await;
        rig.unstage(&disk, from).await;
        rig.va_gone(&va).await;
        va = rig.publish(&disk, to).await;
        rig.replicas_on(&disk, &[from]).await;
    }
    assert_eq!(rig.updates().len(), 2);

    // Nothing shows that the node mounted it and stopped.
    rig.delete_va(&va).await;
    rig.va_gone(&va).await;
    assert!(!rig.azure.is_attached(&a, &disk));
}

#[tokio::test]
async fn replicas_go_only_where_the_pod_could_run_and_its_disks_go_together() {
    let rig = Rig::start().await;
    let (_a, a) = rig.live_node("a", None).await;
    let mut disks = Vec::new();
    for short in ["d1", "d2", "d3"] {
        disks.push(rig.claimed_disk(short, 3, json!({})).await);
    }
    let apart = json!([{"labelSelector": {"matchLabels": {"role": "rival"}}, "topologyKey": "kubernetes.io/hostname"}]);
    let not_spot = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "spot", "operator": "DoesNotExist"}]}]});
    let required = "requiredDuringSchedulingIgnoredDuringExecution";
    let spec = json!({
        "tolerations": [{"key": "db", "operator": "Exists"}],
        "affinity": {"podAntiAffinity": {required: apart}, "nodeAffinity": {required: not_spot}},
    });
    let pod = rig.database("db", &Vec::from_iter(&disks), spec).await;
    rig.runs_on(&pod, &a).await;

    let taint = |key| json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}});
    let unfit = [
        json!({"metadata": {"labels": {"test": "another"}}}),
        json!({"metadata": {"labels": {"spot": "yes"}}}),
        json!({"spec": {"unschedulable": true}}),
        taint("gpu"),
        json!({}),
    ];
    let mut kubelets = Vec::new();
    for (index, change) in unfit.into_iter().enumerate() {
        kubelets.push(rig.live_node(&format!("unfit{index}"), None).await);
        rig.edit_node(&kubelets[index].1, change).await;
    }
    let mut rival = objects::pod(&rig.id, "rival", &[], Some(&kubelets[4].1.name));
    rival.labels_mut().insert("role".into(), "rival".into());
    create(&rig.pods(), rival).await;
    for disk in &disks {
        rig.option(disk, json!({REPLICAS: "1"})).await;
    }
    let shortfall = rig.event(&disks[0].name, "ReplicaShortfall").await;
    for cause in ["cordoned", "tainted", "outside the pod's node selector", "ruled out by the pod's affinity"] {
        assert!(shortfall.contains(cause), "{shortfall}");
    }
    assert_eq!(rig.azure.attachments().len(), 3);

    let fit = [rig.live_node("f1", None).await, rig.live_node("f2", None).await, rig.live_node("f3", None).await];
    for (_, node) in &fit {
        rig.edit_node(node, taint("db")).await;
    }
    let chosen = rig.replicas_of(&disks[0], 1).await;
    let (_, first) = fit.iter().find(|(_, node)| chosen.contains(&node.name)).unwrap();
    rig.event(&pod, "ReplicaAttachmentSucceeded").await;

    rig.edit_node(first, json!({"spec": {"unschedulable": true}})).await;
    let moved = rig.replicas_where(&disks[0], |nodes| nodes.len() == 1 && *nodes != chosen).await;
    assert!(fit.iter().any(|(_, node)| moved.contains(&node.name)));
    for disk in &disks {
        rig.replicas_where(disk, |nodes| *nodes == moved).await;
    }
}

#[tokio::test]
async fn replicas_spread_over_the_zones_that_the_disk_reaches() {
    let rig = Rig::start().await;
    let mut all = Vec::new();
    for (index, zone) in [1, 1, 1, 2, 2, 2, 3].into_iter().enumerate() {
        all.push(rig.live_node(&format!("n{index}"), Some(zone)).await);
    }
    let zones_of = |nodes: std::collections::BTreeSet<String>| -> Vec<String> {
        let chosen = all.iter().filter(|(_, node)| nodes.contains(&node.name));
        chosen.map(|(_, node)| node.vm.zone.clone().unwrap()).collect()
    };
    let zrs = DiskSpec::new(rig.name("zrs")).sku(DiskSku::PremiumZrs).max_shares(3);
    let zonal = DiskSpec::new(rig.name("zonal")).zone("1").max_shares(3);
    let one = json!({"key": objects::ZONE_KEY, "operator": "In", "values": ["westeurope-1"]});
    let affinity = json!({"nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [one]}]}}});
    for (spec, changes, expected) in [(zrs, json!({}), ["2", "3"]), (zonal, affinity, ["1", "1"])] {
        let disk = Disk { name: spec.name.clone(), handle: rig.azure.add_disk(spec) };
        rig.pv(&disk, changes).await;
        rig.claim_for(&disk, json!({REPLICAS: "2"})).await;
        rig.publish(&disk, &all[0].1).await;
        assert_eq!(zones_of(rig.replicas_of(&disk, 2).await), expected);
    }
    assert!(rig.updates().iter().all(|call| call.error_code.is_none()));
}

#[tokio::test]
async fn a_request_that_cannot_be_met_is_explained_on_the_claim_and_never_hinders_the_primary() {
    let rig = Rig::start().await;
    let [a, b] = nodes(&rig).await;
    let cases = [
        (2, json!({REPLICAS: "two"}), "whole number"),
        (1, json!({REPLICAS: "1"}), "maxShares 1"),
        (2, json!({REPLICA_NODES: "nowhere"}), "no Node \"nowhere\""),
        (2, json!({REPLICA_NODE_SELECTOR: "pool: db"}), "label selector"),
    ];
    for (index, (shares, annotations, cause)) in cases.into_iter().enumerate() {
        let disk = rig.claimed_disk(&format!("d{index}"), shares, annotations).await;
        rig.publish(&disk, &a).await;
        rig.event_saying(&disk.name, "InvalidReplicaRequest", cause).await;
    }
    let cached = rig.shared_disk("cached", 2);
    let csi =
        json!({"driver": rig.driver, "volumeHandle": cached.handle, "volumeAttributes": {"cachingMode": "ReadOnly"}});
    rig.pv(&cached, json!({"csi": csi})).await;
    rig.claim_for(&cached, json!({REPLICAS: "1"})).await;
    rig.publish(&cached, &a).await;
    rig.event_saying(&cached.name, "InvalidReplicaRequest", "cachingMode").await;
    assert_eq!(rig.azure.disks_on(&b), []);

    let disk = rig.claimed_disk("good", 2, json!({REPLICAS: "5"})).await;
    rig.publish(&disk, &a).await;
    rig.replicas_on(&disk, &[&b]).await;
    rig.option(&disk, json!({REPLICAS: "on", keys::FAILOVER: "yes"})).await;
    rig.event_saying(&disk.name, "InvalidReplicaRequest", "stay as they are").await;
    rig.event(&disk.name, "InvalidFailoverRequest").await;
    assert_eq!(rig.states(&disk.on(&b)), [State::Attaching, State::Attached]);
}

#[tokio::test]
async fn a_replica_that_fails_or_whose_node_goes_is_replaced() {
    let rig = Rig::start().await;
    let (_a, a) = rig.live_node("a", None).await;
    let disk = rig.claimed_disk("d", 2, json!({REPLICAS: "1"})).await;
    let pod = rig.database("db", &[&disk], json!({})).await;
    rig.runs_on(&pod, &a).await;
    let bad = rig.azure.add_vm(VmSpec::standalone(rig.name("bad")));
    rig.azure.inject(Fault::reject(ArmError::wrong_network_spine(&disk.handle)).vm(&bad.id).attaches());
    let bad = rig.join(bad).await;
    rig.edit_node(&bad, json!({"metadata": {"labels": {"test": rig.id}}})).await;
    rig.event_saying(&pod, "ReplicaAttachmentFailed", "network spine").await;

    let (kubelet, b) = rig.live_node("b", None).await;
    rig.replicas_on(&disk, &[&b]).await;
    let (_c, c) = rig.live_node("c", None).await;
    drop(kubelet);
    rig.remove_node(&b).await;
    rig.replicas_on(&disk, &[&c]).await;
    assert!(!rig.azure.is_attached(&b, &disk));
}

#[tokio::test]
async fn a_replica_stays_through_a_restart_of_its_nodes_plugin_and_leaves_one_that_stays_away() {
    let rig = Rig::start().await;
    let [a, b] = nodes(&rig).await;
    let disk = rig.claimed_disk("d", 2, json!({REPLICAS: "1"})).await;
    rig.publish(&disk, &a).await;
    rig.replicas_on(&disk, &[&b]).await;
    let (c, updates) = (rig.node("c").await, rig.updates().len());
    let unregister = async || {
        rig.all::<CSINode>().delete(&b.name, &Default::default()).await.unwrap();
        rig.shown_replicas(&disk, |shown| shown.plugin_deadline.is_some()).await;
    };

    unregister().await;
    create(&rig.all(), objects::csi_node(&rig.spec(&b))).await;
    rig.shown_replicas(&disk, |shown| shown.plugin_deadline.is_none()).await;
    rig.replicas_on(&disk, &[&b]).await;
    assert_eq!(rig.updates().len(), updates);

    unregister().await;
    let past = Patch::Merge(json!({"status": {"replicas": {"pluginDeadline": "2020-01-01T00:00:00Z"}}}));
    rig.volumes.patch_status(&disk.name, &Default::default(), &past).await.unwrap();
    rig.replicas_on(&disk, &[&c]).await;
}

#[tokio::test]
async fn a_replica_is_evicted_for_a_primary_on_a_full_node_and_the_loss_is_reported() {
    let rig = Rig::start().await;
    let small = |short| rig.azure.add_vm(VmSpec::standalone(rig.name(short)).custom_size("Standard_X8", 8));
    let (a, b) = (rig.join(small("a")).await, rig.join(small("b")).await);
    let mut disks = Vec::new();
    for index in 0..8 {
        disks.push(rig.claimed_disk(&format!("d{index}"), 2, json!({REPLICAS: "1"})).await);
    }
    futures::future::join_all(disks.iter().map(|disk| rig.publish(disk, &a))).await;
    for disk in &disks {
        rig.replicas_on(disk, &[&b]).await;
    }
    rig.publish(&rig.volume("ninth").await, &b).await;

    let evicted: Vec<&Disk> = disks.iter().filter(|disk| !rig.azure.is_attached(&b, disk)).collect();
    assert_eq!(evicted.len(), 1);
    rig.event_saying(&evicted[0].name, "ReplicaEvicted", &b.name).await;
    rig.event(&evicted[0].name, "ReplicaShortfall").await;
    rig.shown_replicas(evicted[0], |shown| (shown.wanted, shown.ready) == (1, 0)).await;
}

#[tokio::test]
async fn a_replica_gives_its_share_to_a_primary_and_one_made_by_hand_is_never_collected() {
    let rig = Rig::start().await;
    let [a, b, c, d] = nodes(&rig).await;
    let disk = rig.claimed_disk("d", 3, json!({REPLICA_NODES: format!("{},{},{}", a.name, b.name, c.name)})).await;
    let by_hand = rig.attach(&disk, &c, Replica).await;
    let va = rig.publish(&disk, &a).await;
    rig.replicas_on(&disk, &[&b, &c]).await;
    rig.set_in_use(&a, &[&disk]).await;
    rig.delete_va(&va).await;
    rig.blocked(&disk.on(&a), "Claimed").await;
    rig.unstage(&disk, &a).await;
    rig.replicas_on(&disk, &[&a, &b, &c]).await;

    let va = rig.publish(&disk, &d).await;
    rig.replicas_on(&disk, &[&b, &c]).await;
    rig.event_saying(&disk.name, "ReplicaEvicted", &a.name).await;

    rig.delete_va(&va).await;
    let deadline = rig.shown_replicas(&disk, |shown| shown.idle_deadline.is_some()).await.idle_deadline.unwrap();
    assert!((200..=300).contains(&jiff::Timestamp::now().duration_until(deadline.0).as_secs()));
    let past = Patch::Merge(json!({"status": {"replicas": {"idleDeadline": "2020-01-01T00:00:00Z"}}}));
    rig.volumes.patch_status(&disk.name, &Default::default(), &past).await.unwrap();
    rig.replicas_on(&disk, &[&c]).await;
    rig.option(&disk, json!({REPLICA_NODES: null, REPLICAS: "0"})).await;
    rig.shown_replicas(&disk, |shown| shown.wanted == 0).await;
    assert_eq!(rig.states(&by_hand), [State::Attaching, State::Attached]);
}

#[tokio::test]
async fn a_disks_attaches_go_one_at_a_time_primary_first_and_its_replicas_go_before_it_does() {
    let rig = Rig::with(Options::default(), &[]).await;
    let [a, b, c] = nodes(&rig).await;
    let class = rig.class("class", json!({"parameters": {"maxShares": "3", "maxMountReplicaCount": "2"}})).await;
    let claim = rig.claim("data", &class, json!({})).await;
    let (_, disk) = rig.bound(&claim).await;
    let busy = ArmError::new(409, "OperationNotAllowed", "The disk is being used by another operation.");
    rig.azure.inject(Fault::reject(busy).vm(&b).once());
    let held = rig.azure.inject(Fault::hold_operation().vm(&b).once());
    let va = rig.publish(&disk, &a).await;
    held.reached().await;
    let waiting =
        rig.status_where(&disk.on(&c), |status| status.state().is_some_and(|it| it != State::Attaching)).await;
    assert!(waiting.state() == Some(State::Attached) || !rig.azure.is_attached(&c, &disk));
    held.release();
    rig.replicas_on(&disk, &[&b, &c]).await;
    assert_eq!(rig.updates()[0].vm.as_deref().map(str::to_lowercase), Some(a.vm.id.to_lowercase()));

    rig.delete_va(&va).await;
    rig.delete_claim(&claim).await;
    rig.gone(&rig.all::<PersistentVolume>(), &disk.name).await;
    assert!(!rig.azure.disk_exists(&disk));
}

#[tokio::test]
async fn a_nodes_io_fault_is_reported_on_the_record_and_the_pod_and_it_gets_no_new_replicas() {
    let rig = Rig::start().await;
    let (_a, a) = rig.live_node("a", None).await;
    let disk = rig.claimed_disk("d", 1, json!({keys::FAILOVER: "true"})).await;
    let pod = rig.database("db", &[&disk], json!({})).await;
    rig.runs_on(&pod, &a).await;
    let reports = Api::<AzDriverNode>::namespaced(rig.client.clone(), &rig.id);
    create(&reports, from_value(json!({"metadata": {"name": a.name}, "spec": {"nodeName": a.name}})).unwrap()).await;
    let report = async |faults| {
        reports
            .patch_status(&a.name, &Default::default(), &Patch::Merge(json!({"status": {"faults": faults}})))
            .await
            .unwrap();
    };
    report(json!([{"uid": rig.records.get(&disk.on(&a)).await.unwrap().uid(), "message": "Input/output error"}])).await;
    let status = rig.status_where(&disk.on(&a), |status| status.condition(keys::IO_FAULT_CONDITION).is_some()).await;
    assert_eq!(status.usable_as(), Some(Primary));
    rig.event_saying(&pod, "IoFault", "Input/output error").await;

    let other = rig.claimed_disk("other", 2, json!({REPLICAS: "1"})).await;
    rig.publish(&other, &rig.node("b").await).await;
    rig.event_saying(&other.name, "ReplicaShortfall", "with I/O faults").await;
    report(json!([])).await;
    rig.replicas_on(&other, &[&a]).await;
    rig.status_where(&disk.on(&a), |status| status.condition(keys::IO_FAULT_CONDITION).is_none()).await;
}

#[tokio::test]
async fn a_pod_with_thousands_of_anti_affinity_terms_gets_an_event_and_no_replica() {
    let rig = Rig::start().await;
    let ((_a, a), disk) = (rig.live_node("a", None).await, rig.claimed_disk("d", 2, json!({REPLICAS: "1"})).await);
    let term = json!({"labelSelector": {}, "namespaceSelector": {}, "topologyKey": "absent"});
    let apart = json!({"requiredDuringSchedulingIgnoredDuringExecution": vec![term; 2000]});
    rig.database("db", &[&disk], json!({"nodeName": a.name, "affinity": {"podAntiAffinity": apart}})).await;
    let _b = rig.live_node("b", None).await;
    rig.event_saying(&disk.name, "InvalidReplicaRequest", "has more than 8 terms").await;
    rig.usable(&disk.on(&a), Primary).await;
    assert_eq!(rig.azure.holders(&disk).len(), 1);
}
