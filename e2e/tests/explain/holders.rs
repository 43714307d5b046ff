//! The disk is on another node.

use diskmoor_api::keys;
use diskmoor_core::names;
use diskmoor_emulator::{ArmError, Fault};
use diskmoor_sandbox::objects;
use k8s_openapi::api::apps::v1::Deployment;
use kube::{Api, api::DeleteParams};
use serde_json::{from_value, json};

use super::{ExplainRig, list};
use crate::rig::{Disk, Node, create, patch};

impl ExplainRig {
    fn deployments(&self) -> Api<Deployment> {
        Api::namespaced(self.rig.client.clone(), &self.rig.id)
    }

    /// Deployment `web`, whose pods keep to a node each. Returns when its one pod runs on node a.
    async fn deploy(&self, disk: &Disk) {
        let labels = json!({"app": "web"});
        let mut spec = json!(objects::pod(&self.rig.id, "", &[&disk.name], None).spec);
        spec["nodeSelector"] = json!({"test": self.rig.id});
        let apart = json!({"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"});
        spec["affinity"] = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}});
        let spec =
            json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}});
        create(&self.deployments(), from_value(json!({"metadata": {"name": "web"}, "spec": spec})).unwrap()).await;
        self.rig
            .until("the Deployment's pod to run", async || {
                let status = self.deployments().get("web").await.unwrap().status;
                status.as_ref().and_then(|status| status.ready_replicas).ok_or(status)
            })
            .await;
    }

    /// Leaves the disk mounted on `node`, which has no kubelet to unmount it, with no pod there.
    async fn leave_mounted(&self, disk: &Disk, node: &Node) -> String {
        let attachment = names::volume_attachment(&self.rig.driver, &disk.handle, &node.name);
        self.pod("gone", disk, node).await;
        self.rig.usable(&disk.on(node), diskmoor_api::Role::Primary).await;
        self.rig.va_attached(&attachment).await;
        self.rig.set_in_use(node, &[disk]).await;
        self.rig.pods().delete("gone", &DeleteParams::default().grace_period(0)).await.unwrap();
        attachment
    }
}

#[tokio::test]
async fn a_pod_whose_disk_another_pod_has_is_followed_to_the_cloud_from_every_end() {
    let scene = ExplainRig::set().await;
    let (disk, _kubelet, b) = scene.contest().await;
    let said = scene.explained("pod/stuck", "Stuck", "InUseElsewhere").await;
    said.blames("Pod", "holder").says(&[&disk.name, &scene.a.name]);
    let chain = list(&said.0["chain"]);
    let kinds: Vec<_> = chain.iter().map(|link| link["object"]["kind"].as_str().unwrap()).collect();
    let expected = "Pod Pod PersistentVolumeClaim PersistentVolume VolumeAttachment AzVolumeAttachment Disk";
    assert_eq!(kinds.join(" "), expected);
    assert_eq!((&chain[0]["ready"], &chain[6]["object"]["name"]), (&json!(false), &json!(disk.handle)));
    let lun = scene.rig.azure.holders(&disk)[0].lun;
    assert_eq!(chain[5]["state"], format!("Primary on {}, LUN {lun}", scene.a.name));

    scene.rig.event_saying("stuck", "FailedAttachVolume", &disk.name).await;
    let timeline = scene.json("explain pod/stuck").await["timeline"].take();
    let place = |reason| list(&timeline).iter().position(|entry| entry["reason"] == reason).expect(reason);
    assert!(place("Attached") < place("FailedAttachVolume"), "{timeline}");

    for object in [format!("pvc/{}", disk.name), format!("pv/{}", disk.name), format!("node/{}", b.name)] {
        scene.explained(&object, "Stuck", "InUseElsewhere").await.blames("Pod", "holder");
    }
    scene.explained("pod/holder", "Healthy", "Healthy").await;
    scene.explained(&format!("node/{}", scene.a.name), "Healthy", "Healthy").await.says(&["1 disk"]);
    scene.follow(&said).await;
    scene.recovers("stuck").await;
}

#[tokio::test]
async fn a_rolling_deployment_with_one_disk_is_freed_by_the_suggested_patch() {
    let scene = ExplainRig::set().await;
    scene.deploy(&scene.disk("d").await).await;
    let _b = scene.rig.live_node("b", None).await;
    let restart = json!({"spec": {"template": {"metadata": {"annotations": {"example.com/round": "2"}}}}});
    patch(&scene.deployments(), "web", restart).await;
    let new = scene.pending_pod().await;
    let said = scene.explained(&format!("pod/{new}"), "Stuck", "RollingUpdate").await;
    scene.follow(said.says(&["Deployment web", "Recreate"])).await;
    scene.recovers(&new).await;
    scene.deployments().delete("web", &Default::default()).await.unwrap();
}

#[tokio::test]
async fn two_replicas_of_a_deployment_with_one_disk_are_not_taken_for_a_rolling_update() {
    let scene = ExplainRig::set().await;
    scene.deploy(&scene.disk("d").await).await;
    let _b = scene.rig.live_node("b", None).await;
    patch(&scene.deployments(), "web", json!({"spec": {"replicas": 2}})).await;
    let second = scene.pending_pod().await;
    let said = scene.explained(&format!("pod/{second}"), "Stuck", "SharedByReplicas").await;
    scene.follow(said.says(&["StatefulSet"])).await;
    scene.rig.gone(&scene.rig.pods(), &second).await;
    scene.deployments().delete("web", &Default::default()).await.unwrap();
}

#[tokio::test]
async fn a_busy_mount_is_laid_at_its_node_and_no_force_is_offered() {
    let scene = ExplainRig::set().await;
    let (disk, busy) = (scene.disk("d").await, scene.rig.node("busy").await);
    let attachment = scene.leave_mounted(&disk, &busy).await;
    scene.pod("next", &disk, &scene.a).await;
    scene.explained("pod/next", "Waiting", "StillMounted").await.blames("Node", &busy.name);

    // Kubernetes does this after six minutes if the node is unwell, and an impatient operator sooner.
    scene.rig.delete_va(&attachment).await;
    assert!(scene.rig.blocked(&disk.on(&busy), "Claimed").await.contains(keys::FORCE_DETACH));
    for object in ["pod/next".into(), format!("node/{}", busy.name)] {
        scene.explained(&object, "Stuck", "StillMounted").await.blames("Node", &busy.name).says(&["fuser"]);
    }
    scene.rig.set_in_use(&busy, &[]).await;
    scene.recovers("next").await;
}

#[tokio::test]
async fn a_pod_that_is_slow_to_stop_is_waited_for() {
    let scene = ExplainRig::set().await;
    let (disk, slow) = (scene.disk("d").await, scene.rig.node("slow").await);
    scene.pod("old", &disk, &slow).await;
    scene.rig.usable(&disk.on(&slow), diskmoor_api::Role::Primary).await;
    scene.rig.set_in_use(&slow, &[&disk]).await;
    scene.rig.pods().delete("old", &DeleteParams::default().grace_period(600)).await.unwrap();
    scene.pod("new", &disk, &scene.a).await;
    scene.explained("pod/new", "Waiting", "PodStopping").await.blames("Pod", "old");
}

#[tokio::test]
async fn a_dead_node_with_the_disk_has_to_be_stopped_or_fenced_and_its_pod_is_not_to_be_deleted() {
    let mut scene = ExplainRig::set().await;
    let (disk, _kubelet, _b) = scene.contest().await;
    scene.kubelet = None;
    scene.rig.set_not_ready(&scene.a).await;
    for object in ["pod/stuck".into(), format!("node/{}", scene.a.name)] {
        let said = scene.explained(&object, "Stuck", "NodeDown").await;
        said.blames("Node", &scene.a.name).says(&["may still be writing", "stop its VM"]);
        assert!(!said.0["findings"].to_string().contains("kubectl delete"));
    }

    // It is offered only once the node is silent, as no other is ever fenced.
    let offer = scene.explained_where("pod/stuck", |said| said["findings"].to_string().contains(keys::FAILOVER)).await;
    scene.follow(&offer).await;
    let claim = scene.rig.claims().get(&disk.name).await.unwrap();
    assert_eq!(claim.metadata.annotations.unwrap()[keys::FAILOVER], "true");
    scene.explained("pod/stuck", "Waiting", "NodeDown").await.says(&["failover fences it"]);
}

#[tokio::test]
async fn a_detach_that_the_cloud_refuses_is_named_to_the_pod_that_waits_for_it() {
    let scene = ExplainRig::set().await;
    let (disk, _kubelet, _b) = scene.contest().await;
    let refusal = scene.rig.azure.inject(Fault::reject(ArmError::internal()).detaches());
    scene.rig.pods().delete("holder", &Default::default()).await.unwrap();
    let said = scene.explained("pod/stuck", "Stuck", "DetachFailed").await;
    said.blames("AzVolumeAttachment", &disk.on(&scene.a)).says(&["The detach on node", &scene.a.name]);
    refusal.release();
    scene.recovers("stuck").await;
}
