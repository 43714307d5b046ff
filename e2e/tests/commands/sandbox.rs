//! A sandbox's faults, zones, classes, resizes and snapshots.

use std::{collections::BTreeSet, fs, time::Duration};

use diskmoor_api::{
    AzVolumeAttachment, Role, State,
    keys::{DEFAULT_NAMESPACE, FENCED_TAINT},
};
use diskmoor_sandbox::{PROBE_PORT, connect, objects};
use k8s_openapi::api::{
    apps::v1::StatefulSet,
    coordination::v1::Lease,
    core::v1::{Node, PersistentVolumeClaim, Pod},
};
use kube::{Api, Client, ResourceExt, api::Patch};
use serde_json::{from_value, json};
use tokio::{net::TcpStream, time::timeout};

use super::{WorkDir, text, until};
use crate::rig::{create, helm::documents, patch, snapshots::Snapshots};

async fn running_on(client: &Client, pod: &str) -> Option<String> {
    let pod = Api::<Pod>::default_namespaced(client.clone()).get_opt(pod).await.unwrap()?;
    pod.spec?.node_name.filter(|_| pod.status.is_some_and(|status| status.phase.as_deref() == Some("Running")))
}

/// Applies the example of the class `failover`, and gives the nodes of its pod and of its replica.
pub(super) async fn start_with_replica(work_dir: &WorkDir, client: &Client) -> [String; 2] {
    create::<StatefulSet>(&Api::default_namespaced(client.clone()), work_dir.example("failover.yaml")).await;
    let records = Api::<AzVolumeAttachment>::namespaced(client.clone(), DEFAULT_NAMESPACE);
    let nodes = async || {
        let mut all = records.list(&Default::default()).await.unwrap().into_iter();
        let replica = all.find(|it| it.status.as_ref().and_then(|status| status.usable_as()) == Some(Role::Replica))?;
        Some([running_on(client, "pg-0").await?, replica.spec.node_name])
    };
    until("the pod runs and has a replica", async || nodes().await.is_some()).await;
    nodes().await.unwrap()
}

/// Grows `claim`, which is of the default class and has a pod. Then applies the example of a snapshot, and deletes that.
pub(super) async fn grow_and_restore(work_dir: &WorkDir, client: &Client, claim: &str) {
    let claims = Api::<PersistentVolumeClaim>::default_namespaced(client.clone());
    until("the claim's pod runs", async || running_on(client, claim).await.is_some()).await;
    patch(&claims, claim, json!({"spec": {"resources": {"requests": {"storage": "20Gi"}}}})).await;
    until("the claim has grown", async || {
        let status = json!(claims.get(claim).await.unwrap().status);
        status["capacity"]["storage"] == "20Gi" && !status.to_string().contains("Resiz")
    })
    .await;

    let example = documents(&fs::read_to_string(work_dir.file("snapshot.yaml")).unwrap());
    let snapshots = Snapshots::new(client, "default", "");
    let mut lost = example[0].clone();
    (lost["metadata"]["name"], lost["spec"]["volumeSnapshotClassName"]) = (json!("lost"), json!("missing"));
    for snapshot in [example[0].clone(), lost] {
        create(&snapshots.requests, from_value(snapshot).unwrap()).await;
    }
    create(&claims, from_value(example[1].clone()).unwrap()).await;
    create::<Pod>(&Api::default_namespaced(client.clone()), from_value(example[2].clone()).unwrap()).await;
    until("the restored claim's pod runs", async || running_on(client, "restored").await.is_some()).await;
    let status = async |name| snapshots.requests.get(name).await.unwrap().data["status"].clone();
    until("the snapshot is ready", async || status("backup").await["readyToUse"] == true).await;
    assert_eq!(status("backup").await["restoreSize"], "10Gi");
    let names_the_class = async || status("lost").await.to_string().contains("has no VolumeSnapshotClass missing");
    until("the other snapshot says what it lacks", names_the_class).await;

    snapshots.requests.delete_collection(&Default::default(), &Default::default()).await.unwrap();
    for api in [&snapshots.requests, &snapshots.contents] {
        until("the snapshots are gone", async || api.list(&Default::default()).await.unwrap().items.is_empty()).await;
    }
}

/// Whether the node answers a probe.
async fn answers(node: &Node) -> bool {
    let address = node.status.clone().unwrap().addresses.unwrap().remove(0).address;
    timeout(Duration::from_millis(500), TcpStream::connect((address, PROBE_PORT))).await.is_ok()
}

#[tokio::test]
async fn a_sandbox_grows_and_restores_volumes_and_its_nodes_zones_and_cloud_break_and_heal() {
    let work_dir = WorkDir::new();
    let run = |words: &str| work_dir.succeeds(&format!("sandbox {words} --dir box"));
    let refuses = |words: &str, remedy: &str| {
        let output = work_dir.diskmoor(&format!("sandbox {words} --dir box")).output().unwrap();
        assert!(!output.status.success() && text(&output).contains(remedy), "{words}: {}", text(&output));
    };
    refuses("heal", "start one with `diskmoor sandbox up`");
    assert!(run("up").contains("node-c (zone westeurope-2)"));
    refuses("fault stop node/nope", "node/node-c, zone/westeurope-1, zone/westeurope-2");
    refuses("fault silence", "needs a node or a zone");
    refuses("fault hang node/node-a", "name no node or zone");
    assert_eq!(run("fault"), "No fault is in force.\n");

    let client = connect(&work_dir.file("kubeconfig")).await.unwrap();
    let nodes = Api::<Node>::all(client.clone());
    let node = async |name: &str| nodes.get(name).await.unwrap();
    let [old, replica] = start_with_replica(&work_dir, &client).await;
    let mut claim = objects::claim("default", "new", "");
    claim.spec.as_mut().unwrap().storage_class_name = None;
    create(&Api::default_namespaced(client.clone()), claim).await;
    create(&Api::default_namespaced(client.clone()), objects::pod("default", "new", &["new"], None)).await;
    grow_and_restore(&work_dir, &client, "new").await;

    assert!(run(&format!("fault silence node/{old}")).contains("is silent"));
    assert!(answers(&node(&old).await).await);
    assert!(run(&format!("fault cut-off node/{old}")).contains("is cut off"));
    assert!(!answers(&node(&old).await).await);
    until("the pod is failed over", async || running_on(&client, "pg-0").await.as_ref() == Some(&replica)).await;
    let is_fenced = async || json!(node(&old).await.spec).to_string().contains(FENCED_TAINT);
    assert!(is_fenced().await);
    run(&format!("heal node/{old}"));
    until("the node is taken back", async || !is_fenced().await).await;

    let boots = async || -> BTreeSet<_> {
        let all = nodes.list(&Default::default()).await.unwrap();
        all.into_iter().map(|node| (node.name_any(), node.status.unwrap().node_info.unwrap().boot_id)).collect()
    };
    let (before, pods) = (boots().await, Api::<Pod>::default_namespaced(client.clone()));
    create(&pods, objects::pod("default", "idle", &[], Some("node-b"))).await;
    until("the idle pod runs", async || running_on(&client, "idle").await.is_some()).await;
    assert_eq!(run("fault stop zone/westeurope-1").matches("is stopped").count(), 2);
    assert_eq!([answers(&node("node-b").await).await, answers(&node("node-c").await).await], [false, true]);
    // As Kubernetes would after 50 s.
    let unready = Patch::Merge(json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}}));
    pods.patch_status("idle", &Default::default(), &unready).await.unwrap();
    assert_eq!(run("heal"), "node/node-a is healed.\nnode/node-b is healed.\nNo fault is in force.\n");
    let is_ready = async || !json!(pods.get("idle").await.unwrap().status).to_string().contains("False");
    until("the idle pod is ready again", is_ready).await;
    assert_eq!(Vec::from_iter(boots().await.difference(&before).map(|(name, _)| name.clone())), ["node-a", "node-b"]);

    let records = Api::<AzVolumeAttachment>::namespaced(client.clone(), DEFAULT_NAMESPACE);
    run("fault refuse");
    let record = create(&records, work_dir.example("attachment.yaml")).await.name_any();
    let status = async || records.get(&record).await.unwrap().status.unwrap_or_default();
    until("the attach is refused", async || json!(status().await).to_string().contains("AuthorizationFailed")).await;
    run("fault hang cloud");
    until("the attach begins", async || status().await.state() == Some(State::Attaching)).await;
    // The cloud is instant, so the attach would have ended while a node is probed in vain.
    run("fault cut-off node/node-c");
    assert!(!answers(&node("node-c").await).await);
    assert_eq!(
        run("heal node/node-c"),
        "node/node-c is healed.\nThe cloud hangs: it accepts writes, and finishes none.\n"
    );
    assert_eq!(status().await.state(), Some(State::Attaching));
    run("heal cloud");
    until("the attach ends", async || status().await.usable_as() == Some(Role::Primary)).await;

    run("fault throttle");
    records.delete(&record, &Default::default()).await.unwrap();
    let leases = Api::<Lease>::namespaced(client.clone(), "kube-system");
    leases.get("snapshot-controller-leader").await.unwrap();
    let is_paused =
        async || json!(leases.list(&Default::default()).await.unwrap().items).to_string().contains("pausedUntil");
    until("the controller is throttled", is_paused).await;
    run("down");
    work_dir.assert_bare();
}
