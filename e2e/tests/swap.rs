//! Swapping diskmoor and the upstream driver under running pods, with `diskmoor handback`.
//!
//! The upstream driver is played by the test, which writes what its attacher writes.

use diskmoor_api::{AzDriverNode, AzVolumeAttachment, Role::*, keys};
use diskmoor_core::{names, objects::HandbackStage};
use diskmoor_emulator::{Fault, Options};
use diskmoor_sandbox::{Signal, objects};
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{self as core, PersistentVolume},
    storage::v1::VolumeAttachment,
};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, Patch, PatchParams},
};
use serde_json::{Value, from_value, json};

use crate::{
    doctor,
    rig::{Disk, Node, Rig, create, operator::Run, patch},
};

const ELECTED: &str = "--leader-election";
const SHORT: &str = "--leader-election-lease-duration=6s";

struct Upstream<'a>(&'a Rig);

impl Upstream<'_> {
    /// Gives the attacher's Lease to `holder`, or with `None` frees it.
    async fn lead(&self, holder: Option<&str>) {
        let name = format!("external-attacher-leader-{}", names::sanitized_driver(&self.0.driver));
        let spec = json!({"holderIdentity": holder.unwrap_or_default(), "leaseDurationSeconds": 3600});
        let lease = Patch::Apply(
            json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": name}, "spec": spec}),
        );
        self.0.own::<Lease>().patch(&name, &PatchParams::apply("upstream").force(), &lease).await.unwrap();
    }

    /// Attaches the disk as upstream would, once Kubernetes asks for it.
    async fn attach(&self, disk: &Disk, node: &Node, lun: u32) {
        let (rig, finalizer) = (self.0, names::attacher_finalizer(&self.0.driver));
        let (api, name) =
            (rig.all::<VolumeAttachment>(), names::volume_attachment(&rig.driver, &disk.handle, &node.name));
        rig.until("the VolumeAttachment", async || api.get(&name).await).await;
        let protect = Patch::Strategic(json!({"metadata": {"finalizers": [finalizer]}}));
        rig.all::<PersistentVolume>().patch(&disk.name, &Default::default(), &protect).await.unwrap();
        let metadata = json!({"finalizers": [finalizer], "annotations": {names::NODE_ID_ANNOTATION: node.name}});
        patch(&api, &name, json!({"metadata": metadata})).await;
        rig.azure.attach_at(node, disk, lun).unwrap();
        let status =
            json!({"attached": true, "attachmentMetadata": {"LUN": lun.to_string(), "skuname": "Premium_LRS"}});
        api.patch_status(&name, &Default::default(), &Patch::Merge(json!({"status": status}))).await.unwrap();
    }

    /// Stops the pod, and starts it again on `to`.
    async fn move_pod(&self, disk: &Disk, from: &Node, to: &Node, lun: u32) {
        let rig = self.0;
        let (api, name) =
            (rig.all::<VolumeAttachment>(), names::volume_attachment(&rig.driver, &disk.handle, &from.name));
        rig.pods().delete(&disk.name, &Default::default()).await.unwrap();
        rig.until("the detach request", async || api.get(&name).await.unwrap().metadata.deletion_timestamp.ok_or(()))
            .await;
        rig.azure.detach(from, disk).unwrap();
        let release = json!({"$deleteFromPrimitiveList/finalizers": [names::attacher_finalizer(&rig.driver)]});
        api.patch(&name, &Default::default(), &Patch::Strategic(json!({"metadata": release}))).await.unwrap();
        rig.gone(&rig.pods(), &disk.name).await;
        create(&rig.pods(), objects::pod(&rig.id, &disk.name, &[&disk.name], Some(&to.name))).await;
        self.attach(disk, to, lun).await;
        rig.runs_on(&disk.name, to).await;
    }
}

/// Each record and AzVolume, as stored.
async fn ours(rig: &Rig) -> Vec<Value> {
    let records = rig.records.list(&Default::default()).await.unwrap().into_iter().map(|it| json!(it));
    records.chain(rig.volumes.list(&Default::default()).await.unwrap().into_iter().map(|it| json!(it))).collect()
}

async fn protected(rig: &Rig) -> usize {
    ours(rig).await.iter().filter(|object| !object["metadata"]["finalizers"].is_null()).count()
}

async fn attachment(rig: &Rig, disk: &Disk, node: &Node) -> VolumeAttachment {
    rig.all().get(&names::volume_attachment(&rig.driver, &disk.handle, &node.name)).await.unwrap()
}

async fn stage(rig: &Rig) -> Option<HandbackStage> {
    HandbackStage::of(&rig.own().get(&names::own_lease(&rig.driver)).await.unwrap())
}

/// Each write to the cloud since the last call, as its VM and the disks that it attaches and detaches.
fn cloud_writes(rig: &Rig) -> Value {
    let writes = rig.azure.drain_journal().into_iter().filter(|call| call.is_write());
    writes.map(|call| json!([call.vm, call.attached, call.detached])).collect()
}

fn objects_to(action: &str, plan: &Run) -> Vec<String> {
    let steps: Vec<Value> = from_value(plan.json()["steps"].take()).unwrap();
    steps.iter().filter(|step| step["action"] == action).map(|step| step["object"].as_str().unwrap().into()).collect()
}

#[track_caller]
fn assert_says(run: &Run, succeeds: bool, text: &str) {
    let said = Vec::from_iter(run.out.split_whitespace().chain(run.err.split_whitespace())).join(" ");
    assert!((run.code == 0) == succeeds && said.contains(text), "{run:?}");
}

#[tokio::test]
async fn running_pods_keep_their_disks_from_upstream_to_diskmoor_and_back_and_to_diskmoor_again() {
    let rig = Rig::idle(Options::default()).await;
    let (upstream, (_a, a)) = (Upstream(&rig), rig.live_node("a", None).await);
    let db = rig.claimed_disk("db", 2, json!({keys::REPLICAS: "1"})).await;
    let (log, tmp) = (rig.claimed_disk("log", 1, json!({})).await, rig.claimed_disk("tmp", 1, json!({})).await);
    upstream.lead(Some("upstream")).await;
    for (lun, disk) in [(3, &db), (4, &log), (5, &tmp)] {
        rig.schedule(&disk.name, &[&disk.name]).await;
        upstream.attach(disk, &a, lun).await;
        rig.runs_on(&disk.name, &a).await;
    }
    let (by_upstream, stored) = (rig.azure.history(), attachment(&rig, &db, &a).await);

    let leader = rig.spawn(&[ELECTED], &[]);
    rig.logged(&leader, "is held by upstream").await;
    upstream.lead(None).await;
    for disk in [&db, &log, &tmp] {
        rig.usable(&disk.on(&a), Primary).await;
    }
    assert_eq!((cloud_writes(&rig), rig.azure.history()), (json!([]), by_upstream));
    let (_b, b) = rig.live_node("b", None).await;
    rig.replicas_on(&db, &[&b]).await;
    rig.shown_replicas(&db, |replicas| replicas.ready == 1).await;
    assert_eq!(cloud_writes(&rig), json!([[b.vm.id, [db.handle], []]]));

    let plan = rig.operate("handback --dry-run -o json").await;
    assert_eq!(objects_to("detach", &plan), [format!("azvolumeattachment/{}", db.on(&b))]);
    assert_eq!((objects_to("release", &plan).len(), plan.code), (6, 0));
    assert_eq!((stage(&rig).await, protected(&rig).await), (None, 7));

    let on_a = rig.azure.disks_on(&a);
    assert_says(&rig.operate("handback").await, true, "Handed back");
    assert!(leader.wait().await.unwrap().success());
    assert_eq!((cloud_writes(&rig), rig.azure.attachments()), (json!([[b.vm.id, [], [db.handle]]]), on_a));
    assert_eq!(protected(&rig).await, 0);
    let left = attachment(&rig, &db, &a).await;
    assert_eq!((left.uid(), left.finalizers(), &left.status), (stored.uid(), stored.finalizers(), &stored.status));
    let pv = rig.all::<PersistentVolume>().get(&db.name).await.unwrap();
    let expected = [names::attacher_finalizer(&rig.driver), "kubernetes.io/pv-protection".into()];
    assert!(pv.finalizers().len() == 2 && expected.iter().all(|it| pv.finalizers().contains(it)), "{pv:?}");

    // As the Deployment would.
    let restarted = rig.spawn(&[ELECTED], &[]);
    rig.logged(&restarted, "the volumes have been handed back").await;
    let leases = rig.own::<Lease>().list(&Default::default()).await.unwrap();
    assert!(leases.iter().all(|lease| json!(lease.spec)["holderIdentity"].is_null()), "{leases:?}");
    doctor::finds(&rig, "leader", "fail", "handback --undo").await;
    let at_rest = ours(&rig).await;
    assert_says(&rig.operate("handback").await, true, "Handed back");

    upstream.lead(Some("upstream")).await;
    tokio::join!(upstream.move_pod(&log, &a, &b, 0), upstream.move_pod(&tmp, &a, &a, 7));
    assert_eq!((ours(&rig).await, cloud_writes(&rig)), (at_rest, json!([])));

    let plan = rig.operate("handback --undo -o json").await;
    assert_eq!((objects_to("delete", &plan), plan.code), (vec![format!("azvolumeattachment/{}", log.on(&a))], 0));
    rig.logged(&restarted, "is held by upstream").await;
    upstream.lead(None).await;
    for (disk, node, lun) in [(&db, &a, "3"), (&log, &b, "0"), (&tmp, &a, "7")] {
        assert_eq!(rig.usable(&disk.on(node), Primary).await.detail.unwrap().publish_context[keys::LUN], lun);
        assert_eq!(json!(attachment(&rig, disk, node).await.status)["attachmentMetadata"]["LUN"], lun);
    }
    rig.replicas_on(&db, &[&b]).await;
    assert_eq!((cloud_writes(&rig), protected(&rig).await), (json!([[b.vm.id, [db.handle], []]]), 7));
    assert!(!restarted.log().contains("OtherPrimary"), "{}", restarted.log());
    rig.pods().delete(&log.name, &Default::default()).await.unwrap();
    rig.record_gone(&log.on(&b)).await;
    assert_eq!(rig.azure.holders(&log), []);
}

#[tokio::test]
async fn without_a_controller_it_stops_at_a_replica_and_finishes_once_there_is_none() {
    let mut rig = Rig::with(Options::default(), &[SHORT]).await;
    let ((_a, a), (_b, b)) = (rig.live_node("a", None).await, rig.live_node("b", None).await);
    let disk = rig.claimed_disk("d", 2, json!({})).await;
    rig.publish(&disk, &a).await;
    let replica = rig.attach(&disk, &b, Replica).await;
    let controller = rig.controller.take().unwrap();
    controller.signal(Signal::TERM).unwrap();
    controller.wait().await.unwrap();
    assert_says(&rig.operate("handback --timeout 1s").await, false, "No controller is running");
    assert_eq!((stage(&rig).await, protected(&rig).await), (Some(HandbackStage::Draining), 3));

    rig.restart(&[SHORT]).await;
    rig.record_gone(&replica).await;
    rig.kill().await;
    assert_says(&rig.operate("handback").await, true, "its Lease to run out");
    assert_eq!((stage(&rig).await, protected(&rig).await), (Some(HandbackStage::Released), 0));
    assert_eq!(rig.azure.attachments(), rig.azure.disks_on(&a));
    assert!(rig.azure.is_attached(&a, &disk));
}

#[tokio::test]
async fn a_handback_that_fails_or_is_killed_in_the_pause_leaves_a_controller_that_works() {
    let rig = Rig::with(Options::default(), &[SHORT]).await;
    let ((_a, a), first, second) =
        (rig.live_node("a", None).await, rig.volume("first").await, rig.volume("second").await);
    rig.publish(&first, &a).await;
    rig.refuse_updates("disk.csi.azure.com", "azvolumes", "!has(object.metadata.finalizers)").await;
    let (unprotect, dry_run) =
        (Patch::Merge(json!({"metadata": {"finalizers": null}})), PatchParams::default().dry_run());
    let refused = async || rig.volumes.patch(&first.name, &dry_run, &unprotect).await.err().ok_or(());
    rig.until("the policy to apply", refused).await;
    assert_says(&rig.operate("handback").await, false, "refused by the test");
    assert_eq!(stage(&rig).await, Some(HandbackStage::Draining));
    rig.usable(&first.on(&a), Primary).await;
    assert_eq!(protected(&rig).await, 2);
    rig.allow_updates().await;

    // What the command leaves if it is killed at the worst moment.
    let asked = json!({"metadata": {"annotations": {diskmoor_core::objects::HandbackStage::ANNOTATION: HandbackStage::Pausing.name()}}});
    patch(&rig.own::<Lease>(), &names::own_lease(&rig.driver), asked).await;
    rig.until("the pause", async || (stage(&rig).await == Some(HandbackStage::Paused)).then_some(()).ok_or(())).await;
    rig.publish(&second, &a).await;
    assert_eq!(stage(&rig).await, Some(HandbackStage::Draining), "it attached a disk during the pause");
    doctor::finds(&rig, "leader", "warn", "volumes get no replicas").await;
    assert_says(&rig.operate("handback --undo").await, true, "needs a change");
    assert_eq!(stage(&rig).await, None);
}

#[tokio::test]
async fn it_waits_for_an_attach_and_refuses_what_upstream_could_give_a_second_writer() {
    let mut rig = Rig::with(Options::default(), &[ELECTED]).await;
    let ((_a, a), (_b, b)) = (rig.live_node("a", None).await, rig.live_node("b", None).await);
    let (known, unknown, slow) = (rig.volume("known").await, rig.disk("unknown"), rig.volume("slow").await);
    let (by_hand, kept) = (rig.attach(&known, &a, Primary).await, rig.attach(&unknown, &a, Primary).await);
    assert_says(&rig.operate("handback").await, false, "without a VolumeAttachment, so upstream could give");
    assert_eq!((stage(&rig).await, protected(&rig).await), (None, 4));
    rig.delete(&by_hand).await;
    rig.record_gone(&by_hand).await;

    let held = rig.azure.inject(Fault::hold_operation().once());
    let va = rig.va(&slow, &a).await;
    held.reached().await;
    assert_says(&rig.operate("handback --timeout 1s").await, false, &format!("Disk {} is Attaching", slow.name));
    held.release();
    rig.va_attached(&va).await;

    // A running controller would take the taint off by itself.
    let controller = rig.controller.take().unwrap();
    controller.signal(Signal::TERM).unwrap();
    controller.wait().await.unwrap();
    let taint = |value: &str, effect: &str| json!({"key": keys::FENCED_TAINT, "value": value, "effect": effect});
    let others = taint("other.driver", "PreferNoSchedule");
    rig.edit_node(&b, json!({"spec": {"taints": [taint(&rig.driver, "NoSchedule"), others]}})).await;
    let node = async || json!(rig.all::<core::Node>().get(&b.name).await.unwrap());
    let fenced = json!({"uid": "u", "volumeId": known.handle, "bootId": node().await["status"]["nodeInfo"]["bootID"]});
    let report = json!({"metadata": {"name": b.name}, "spec": {"nodeName": b.name, "fenced": [fenced]}});
    create(&rig.own::<AzDriverNode>(), from_value(report).unwrap()).await;
    assert_says(&rig.operate("handback").await, false, "may still have that mounted");
    assert_eq!(node().await["spec"]["taints"].as_array().unwrap().len(), 2);

    let (cleaned, blank) = (json!({"status": {"cleaned": ["u"]}}), json!({"status": {"content": "Blank"}}));
    rig.own::<AzDriverNode>().patch_status(&b.name, &Default::default(), &Patch::Merge(cleaned)).await.unwrap();
    rig.volumes.patch_status(&slow.name, &Default::default(), &Patch::Merge(blank)).await.unwrap();
    let failures = async |retry: Value| {
        let api = Api::<DynamicObject>::namespaced_with(
            rig.client.clone(),
            &rig.id,
            &ApiResource::erase::<AzVolumeAttachment>(&()),
        );
        api.patch_status(&kept, &Default::default(), &Patch::Merge(json!({"status": {"retry": retry}}))).await.unwrap();
    };
    failures(json!({"failures": 1_u64 << 40, "notBefore": "2020-01-01T00:00:00.000000Z"})).await;
    assert_says(&rig.operate("handback").await, false, "is malformed");
    failures(Value::Null).await;
    rig.class("v2", json!({"parameters": {"maxMountReplicaCount": "1"}})).await;
    assert_says(&rig.operate("handback").await, true, "Make it again without maxMountReplicaCount");
    assert_eq!(node().await["spec"]["taints"], json!([others]));
    assert_eq!(rig.volumes.get(&slow.name).await.unwrap().status.unwrap().content, None, "upstream may write to it");
    assert_eq!(rig.records.get(&kept).await.unwrap().finalizers(), [keys::ATTACHMENT_FINALIZER]);
    assert_eq!((protected(&rig).await, rig.azure.disks_on(&a).len()), (2, 2));
}

#[tokio::test]
async fn it_refuses_while_a_second_installation_or_upstreams_v2_may_act() {
    let mut rig = Rig::on_own_plane(Options::default()).await;
    // Only this driver has a V2.
    rig.driver = keys::AZURE_DRIVER.into();
    rig.restart(&[ELECTED]).await;
    let dry_run = async || rig.operate("handback --dry-run").await;
    // Our own leader holds V2's Lease too.
    rig.until("a plan", async || Some(dry_run().await).filter(|run| run.code == 0).ok_or(())).await;

    let (elsewhere, name) = (Api::<Lease>::namespaced(rig.client.clone(), "default"), names::own_lease(&rig.driver));
    create(&elsewhere, from_value(json!({"metadata": {"name": name}})).unwrap()).await;
    assert_says(&rig.operate("handback").await, false, "stop the others and delete their Lease");
    elsewhere.delete(&name, &Default::default()).await.unwrap();

    rig.kill().await;
    let held_since = async |time: jiff::Timestamp| {
        let spec = json!({"holderIdentity": "v2-0", "leaseDurationSeconds": 3600, "renewTime": format!("{time:.6}")});
        patch(&rig.own::<Lease>(), names::V2_LEASE, json!({"spec": spec})).await;
    };
    held_since(jiff::Timestamp::now()).await;
    assert_says(&rig.operate("handback").await, false, "It is held by v2-0");
    assert_eq!(stage(&rig).await, None);
    held_since(jiff::Timestamp::UNIX_EPOCH).await;
    assert_eq!(rig.operate("handback --dry-run").await.code, 0);
}

#[tokio::test]
async fn a_handback_is_refused_while_an_upstream_controller_from_before_our_term_runs() {
    let rig = Rig::with(Options::default(), &[ELECTED]).await;
    let driver =
        json!({"name": "azuredisk", "image": "oss/azuredisk-csi:v1", "args": [format!("--drivername={}", rig.driver)]});
    let spec =
        json!({"nodeSelector": {"no": "node"}, "containers": [{"name": "a", "image": "oss/csi-attacher:v4"}, driver]});
    create(&rig.pods(), from_value(json!({"metadata": {"name": "upstream"}, "spec": spec})).unwrap()).await;
    let starts = async |time: &str| {
        let mut status = json!({"name": "azuredisk", "image": "", "imageID": "", "ready": true, "restartCount": 0});
        status["state"] = json!({"running": {"startedAt": time}});
        let patch = Patch::Merge(json!({"status": {"containerStatuses": [status]}}));
        rig.pods().patch_status("upstream", &Default::default(), &patch).await.unwrap();
    };
    starts("2020-01-01T00:00:00Z").await;
    assert_says(&rig.operate("handback").await, false, "Refused");
    assert_eq!(objects_to("refuse", &rig.operate("handback --dry-run -o json").await), ["pod/upstream"]);
    starts("2999-01-01T00:00:00Z").await;
    assert_says(&rig.operate("handback").await, true, "Handed back");
}
