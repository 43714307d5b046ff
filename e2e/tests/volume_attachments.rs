//! The external-attacher's contract.

use diskmoor_api::{AzDriverNode, Role::*, State::*};
use diskmoor_core::names;
use diskmoor_emulator::{ArmError, Fault, Options, VmSpec};
use diskmoor_sandbox::{NodeSpec, SimulatedNode, objects};
use k8s_openapi::api::{
    core::v1::{PersistentVolume, Pod},
    storage::v1::VolumeAttachment,
};
use kube::{Api, ResourceExt, api::Patch};
use serde_json::{from_value, json};

use crate::rig::{Disk, Node, Rig, create, patch};

/// A VolumeAttachment as the upstream attacher leaves it.
pub async fn inherited(rig: &Rig, disk: &Disk, node: &Node, lun: u32) -> String {
    let mut va = rig.va_object(disk, node);
    va.finalizers_mut().push(names::attacher_finalizer(&rig.driver));
    va.annotations_mut().insert(names::NODE_ID_ANNOTATION.into(), node.name.clone());
    let name = create(&rig.all(), va).await.name_any();
    let status = json!({"status": {"attached": true, "attachmentMetadata": {"LUN": lun.to_string()}}});
    rig.all::<VolumeAttachment>().patch_status(&name, &Default::default(), &Patch::Merge(status)).await.unwrap();
    name
}

#[tokio::test]
async fn finalizers_node_id_and_metadata_are_as_the_sidecar_writes_them() {
    let rig = Rig::start().await;
    let (node, disk) = (rig.node("a").await, rig.volume("d").await);
    rig.azure.attach(&node, rig.disk("first")).unwrap();
    let name = rig.publish(&disk, &node).await;
    let finalizer = format!("external-attacher/{}-diskmoor-test", rig.id);
    let va = rig.all::<VolumeAttachment>().get(&name).await.unwrap();
    assert_eq!(va.finalizers(), std::slice::from_ref(&finalizer));
    assert_eq!(va.annotations()["csi.alpha.kubernetes.io/node-id"], node.name);
    let metadata = va.status.unwrap().attachment_metadata.unwrap();
    assert_eq!([&metadata["LUN"], &metadata["skuname"]], ["1", "Premium_LRS"]);

    let pvs = rig.all::<PersistentVolume>();
    pvs.delete(&disk.name, &Default::default()).await.unwrap();
    let late = rig.va(&disk, &rig.node("b").await).await;
    rig.attach_error(&late, "marked for deletion").await;
    rig.delete_va(&late).await;
    rig.va_gone(&late).await;
    assert!(pvs.get(&disk.name).await.unwrap().finalizers().contains(&finalizer));

    rig.delete_va(&name).await;
    rig.va_gone(&name).await;
    assert_eq!(rig.azure.holders(&disk), []);
    rig.gone(&pvs, &disk.name).await;
    rig.record_gone(&disk.on(&node)).await;
}

#[tokio::test]
async fn a_first_attach_takes_at_most_eight_writes_and_a_restart_takes_none() {
    let mut rig = Rig::start().await;
    let (node, disk) = (rig.node("a").await, rig.volume("d").await);
    // The audit lists VMs, which is how its rounds are counted, only if there are several.
    rig.node("b").await;
    // The controller-manager's own first write would cost us a retry.
    rig.until("the volume to be Available", async || {
        let pv = rig.all::<PersistentVolume>().get(&disk.name).await.unwrap();
        pv.status.and_then(|status| status.phase).filter(|phase| phase == "Available").ok_or(())
    })
    .await;
    let mut va = rig.va_object(&disk, &node);
    va.metadata.name = Some(rig.name("va"));
    rig.va_attached(&create(&rig.all(), va).await.name_any()).await;
    rig.eventually("the last write to be logged", || rig.writes().contains(&"patch volumeattachments/status".into()))
        .await;
    let writes = rig.writes();
    assert!(writes.len() <= 8, "{writes:#?}");

    rig.azure.drain_journal();
    rig.restart(&["--audit-interval=1s"]).await;
    rig.audited().await;
    assert_eq!(rig.writes(), writes);
    assert!(rig.azure.journal().iter().all(|call| !call.is_write() && !call.path.ends_with(&disk.name)));
}

#[tokio::test]
async fn errors_are_shown_with_a_code_and_cleared_by_success() {
    let rig = Rig::start().await;
    let (node, disk) = (rig.node("a").await, rig.volume("d").await);
    let refusal = rig.azure.inject(Fault::reject(ArmError::linked_forbidden(&disk.handle)));
    let va = rig.va(&disk, &node).await;
    let error = rig.attach_error(&va, "LinkedAuthorizationFailed").await;
    assert!(error.time.is_some());
    // The API server keeps the code only where its feature gate is on.
    assert!(matches!(error.error_code, Some(7) | None), "{error:?}");
    refusal.release();
    rig.va_attached(&va).await;

    let refusal = rig.azure.inject(Fault::reject(ArmError::linked_forbidden(&disk.handle)));
    rig.delete_va(&va).await;
    rig.detach_error(&va, "LinkedAuthorizationFailed").await;
    refusal.release();
    rig.va_gone(&va).await;
}

#[tokio::test]
async fn a_missing_volume_or_plugin_is_named_and_the_attach_goes_on_when_it_appears() {
    let rig = Rig::start().await;
    let vm = rig.azure.add_vm(VmSpec::standalone(rig.name("a")));
    let (node, disk) = (Node { name: vm.computer_name.clone(), vm }, rig.disk("d"));
    let va = rig.va(&disk, &node).await;
    rig.attach_error(&va, &format!("PersistentVolume {} does not exist", disk.name)).await;
    rig.pv(&disk, json!({})).await;
    rig.attach_error(&va, "no Node").await;
    // With no provider id either, so that the VM has to be found by its name.
    create(&rig.all(), objects::node(&NodeSpec::new(&node.name, ""))).await;
    rig.attach_error(&va, "node plugin").await;
    assert!(rig.all::<VolumeAttachment>().get(&va).await.unwrap().finalizers().is_empty());
    create(&rig.all(), objects::csi_node(&rig.spec(&node))).await;
    rig.va_attached(&va).await;
    assert!(rig.azure.is_attached(&node, &disk));
}

#[tokio::test]
async fn an_inline_spec_and_a_volume_share_one_record_which_the_last_releases() {
    let rig = Rig::with(Options::default(), &["--allow-inline-volumes"]).await;
    let (node, disk) = (rig.node("a").await, rig.volume("d").await);
    let mut inline = rig.va_object(&disk, &node);
    inline.metadata.name = Some(rig.name("inline"));
    let csi = json!({"driver": rig.driver, "volumeHandle": disk.handle.to_lowercase()});
    inline.spec.source =
        from_value(json!({"inlineVolumeSpec": {"accessModes": ["ReadWriteOnce"], "csi": csi}})).unwrap();
    let inline = create(&rig.all(), inline).await.name_any();
    rig.va_attached(&inline).await;
    let second = rig.publish(&disk, &node).await;

    rig.delete_va(&inline).await;
    rig.va_gone(&inline).await;
    assert!(rig.azure.is_attached(&node, &disk));
    rig.delete_va(&second).await;
    rig.went_through(&disk.on(&node), &[Attaching, Attached, Detaching, Detached]).await;
    assert_eq!(rig.updates().len(), 2);
}

#[tokio::test]
async fn existing_attachments_are_adopted_each_on_its_own_without_a_cloud_write() {
    let mut rig = Rig::idle(Options::default()).await;
    let node = rig.join(rig.azure.add_vm(VmSpec::uniform(rig.name("pool"), 49))).await;
    let (kept, orphan) = (rig.volume("kept").await, rig.disk("no-pv"));
    rig.azure.attach_at(&node, &kept, 5).unwrap();
    rig.azure.attach_at(&node, &orphan, 6).unwrap();
    let (va, orphan_va) = (inherited(&rig, &kept, &node, 5).await, inherited(&rig, &orphan, &node, 6).await);

    rig.restart(&[]).await;
    assert_eq!(rig.usable(&kept.on(&node), Primary).await.detail.unwrap().publish_context["LUN"], "5");
    assert_eq!((rig.va_attached(&va).await, rig.va_attached(&orphan_va).await), (5, 6));
    assert!(rig.updates().is_empty());

    rig.delete_va(&orphan_va).await;
    rig.detach_error(&orphan_va, "does not exist").await;
    rig.pv(&orphan, json!({})).await;
    rig.va_gone(&orphan_va).await;
    assert_eq!(rig.azure.disks_on(&node).len(), 1);
}

#[tokio::test]
async fn an_inherited_attachment_that_the_cloud_does_not_have_is_withdrawn_and_made_real() {
    let mut rig = Rig::idle(Options::default()).await;
    let (node, disk) = (rig.node("a").await, rig.volume("d").await);
    let va = inherited(&rig, &disk, &node, 9).await;
    let held = rig.azure.inject(Fault::hold_operation());
    rig.restart(&[]).await;
    rig.va_where(&va, |status| (!status.attached).then_some(())).await;
    held.release();
    assert_eq!(rig.va_attached(&va).await, 0);
}

#[tokio::test]
async fn a_deleted_volume_attachment_is_detached_even_with_no_record_and_no_node() {
    let mut rig = Rig::idle(Options::default()).await;
    let node = rig.join(rig.azure.add_vm(VmSpec::uniform(rig.name("pool"), 2))).await;
    let disk = rig.volume("d").await;
    let va = inherited(&rig, &disk, &node, rig.azure.attach(&node, &disk).unwrap()).await;
    let finalizers = [names::attacher_finalizer(&rig.driver), "example.com/other".into()];
    patch(&rig.all::<VolumeAttachment>(), &va, json!({"metadata": {"finalizers": finalizers}})).await;
    rig.remove_node(&node).await;
    rig.delete_va(&va).await;

    rig.restart(&[]).await;
    rig.va_where(&va, |status| (!status.attached && status.attachment_metadata.is_none()).then_some(())).await;
    assert_eq!(rig.azure.holders(&disk), []);
    assert_eq!(rig.all::<VolumeAttachment>().get(&va).await.unwrap().finalizers(), ["example.com/other"]);
}

#[tokio::test]
async fn an_attachment_outlives_the_forced_removal_of_its_persistent_volume() {
    let rig = Rig::with(Options::default(), &["--audit-interval=1s"]).await;
    let (node, disk) = (rig.node("a").await, rig.volume("d").await);
    let va = rig.publish(&disk, &node).await;
    let pvs = rig.all::<PersistentVolume>();
    pvs.delete(&disk.name, &Default::default()).await.unwrap();
    patch(&pvs, &disk.name, json!({"metadata": {"finalizers": []}})).await;
    rig.audited().await;
    assert!(rig.azure.is_attached(&node, &disk));
    rig.delete_va(&va).await;
    rig.va_gone(&va).await;
    assert_eq!(rig.azure.holders(&disk), []);
}

#[tokio::test]
async fn kubernetes_moves_a_pods_five_disks_with_one_update_for_each_vm() {
    let mut rig = Rig::idle(Options::default()).await;
    let mut nodes = Vec::new();
    for short in ["a", "b"] {
        let vm = rig.azure.add_vm(VmSpec::standalone(rig.name(short)));
        let node = Node { name: vm.computer_name.clone(), vm };
        nodes.push((SimulatedNode::start(rig.client.clone(), rig.spec(&node)).await.unwrap(), node));
    }
    let mut claims = Vec::new();
    for index in 0..5 {
        let disk = rig.volume(&format!("d{index}")).await;
        create(&Api::namespaced(rig.client.clone(), &rig.id), objects::claim(&rig.id, &disk.name, &disk.name)).await;
        claims.push(disk.name);
    }
    let claims: Vec<&str> = claims.iter().map(String::as_str).collect();
    let pods = Api::<Pod>::namespaced(rig.client.clone(), &rig.id);
    for (_, node) in &nodes {
        let pod = objects::pod(&rig.id, "db", &claims, Some(&node.name));
        rig.until("the pod to be admitted", async || pods.create(&Default::default(), &pod).await).await;
        resume_at_five(&mut rig, false).await;
        rig.until("the pod to run", async || {
            let phase = pods.get("db").await.unwrap().status.and_then(|status| status.phase);
            phase.filter(|phase| phase == "Running").ok_or(())
        })
        .await;
        assert_eq!(rig.azure.disks_on(node).len(), 5);

        rig.kill().await;
        pods.delete("db", &Default::default()).await.unwrap();
        resume_at_five(&mut rig, true).await;
        rig.until("the detaches", async || made_by_kubernetes(&rig).await.is_empty().then_some(()).ok_or(())).await;
        rig.kill().await;
    }
    let sizes: Vec<_> = rig.updates().iter().map(|call| (call.attached.len(), call.detached.len())).collect();
    assert_eq!(sizes, [(5, 0), (0, 5), (5, 0), (0, 5)]);
}

async fn made_by_kubernetes(rig: &Rig) -> Vec<VolumeAttachment> {
    let all = rig.all::<VolumeAttachment>().list(&Default::default()).await.unwrap();
    all.into_iter().filter(|va| va.spec.attacher == rig.driver).collect()
}

/// Starts the controller again. On a busy machine Kubernetes can take seconds between one VolumeAttachment and the
/// next, so the controller stays down until it has dealt with all five.
async fn resume_at_five(rig: &mut Rig, deleted: bool) {
    rig.until("five VolumeAttachments", async || {
        let vas = made_by_kubernetes(rig).await;
        let count = vas.iter().filter(|va| va.metadata.deletion_timestamp.is_some() == deleted).count();
        if count == 5 { Ok(()) } else { Err(count) }
    })
    .await;
    rig.restart(&[]).await;
}

#[tokio::test]
async fn a_disk_with_two_persistent_volumes_knows_the_pods_of_both_claims() {
    let rig = Rig::start().await;
    let (node, first) = (rig.node("a").await, rig.claimed_disk("first", 1, json!({})).await);
    let second = Disk { name: rig.name("second"), handle: first.handle.clone() };
    rig.pv(&second, json!({})).await;
    rig.claim_for(&second, json!({})).await;
    let record = rig.attach(&first, &node, Primary).await;
    for disk in [&first, &second] {
        create(&rig.pods(), objects::pod(&rig.id, &disk.name, &[&disk.name], Some(&node.name))).await;
    }

    let (reports, uid) = (rig.own::<AzDriverNode>(), rig.records.get(&record).await.unwrap().uid());
    let report = json!({"metadata": {"name": node.name}, "spec": {"nodeName": node.name}});
    create(&reports, from_value(report).unwrap()).await;
    let fault = Patch::Merge(json!({"status": {"faults": [{"uid": uid, "message": "Input/output error"}]}}));
    reports.patch_status(&node.name, &Default::default(), &fault).await.unwrap();
    for disk in [&first, &second] {
        rig.event(&disk.name, "IoFault").await;
    }
}
