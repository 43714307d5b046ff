//! Objects as an earlier release stored them, with replicas, in flight and in the middle of a failover.
//!
//! `upgrade/format-1.json` is what the controller of commit a9a6f94 left for [`StoredCluster`] when it was killed. Each name
//! begins with `ID`, each VM's unique id is `UNIQUE-` and its node, and the pod's uid is `POD`.

use std::collections::BTreeSet;

use diskmoor_api::{
    Role::{Primary, Replica},
    keys::{FAILOVER, FENCED_TAINT, REPLICA_NODES},
};
use diskmoor_emulator::Options;
use diskmoor_sandbox::objects;
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
};
use serde_json::{Value, from_str, from_value, json};

use crate::rig::{Disk, Node, Rig, create, patch};

const FORMAT_1: &str = include_str!("upgrade/format-1.json");

struct StoredCluster {
    nodes: [Node; 3],
    /// Moved from its replica on b to a.
    warm: Disk,
    /// The disk that is being attached to b.
    arriving: Disk,
    /// Being detached from a.
    leaving: Disk,
    /// Being fenced on c, with a replica on b.
    fenced: Disk,
    pod_uid: String,
}

impl StoredCluster {
    /// All but diskmoor's own objects and the VolumeAttachments.
    async fn set(rig: &Rig) -> Self {
        let nodes = [rig.node("a").await, rig.node("b").await, rig.node("c").await];
        let [a, b, c] = nodes.each_ref().map(|node| &node.name);
        let warm = rig.claimed_disk("warm", 2, json!({REPLICA_NODES: format!("{a},{b}")})).await;
        let fenced = rig.claimed_disk("fenced", 2, json!({REPLICA_NODES: format!("{b},{c}"), FAILOVER: "true"})).await;
        let (arriving, leaving) = (rig.volume("arriving").await, rig.volume("leaving").await);
        // The scheduler has yet to place it, so Kubernetes makes no VolumeAttachment before the stored one is there.
        let mut pod = objects::pod(&rig.id, &fenced.name, &[&fenced.name], None);
        pod.spec.as_mut().unwrap().scheduler_name = Some("none".into());
        let pod_uid = create(&rig.pods(), pod).await.uid().unwrap();
        Self { nodes, warm, arriving, leaving, fenced, pod_uid }
    }

    async fn bind_pod(&self, rig: &Rig) {
        let (name, node) = (&self.fenced.name, &self.nodes[2].name);
        let binding =
            json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}, "target": {"name": node}});
        let _: Value = rig.pods().create_subresource("binding", name, &Default::default(), &binding).await.unwrap();
    }

    /// The text in the stored file for each value that differs from run to run.
    fn placeholders(&self, rig: &Rig) -> Vec<(String, String)> {
        let of_vms = ["a", "b", "c"].iter().zip(&self.nodes);
        let of_vms = of_vms.map(|(short, node)| (format!("UNIQUE-{short}"), rig.azure.vm_model(node).unwrap().vm_id));
        of_vms.chain([("POD".into(), self.pod_uid.clone()), ("ID-".into(), format!("{}-", rig.id))]).collect()
    }
}

fn api_of(rig: &Rig, object: &Value) -> Api<DynamicObject> {
    let (group, version) = object["apiVersion"].as_str().unwrap().split_once('/').unwrap();
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, object["kind"].as_str().unwrap()));
    match group {
        "storage.k8s.io" => Api::all_with(rig.client.clone(), &resource),
        _ => Api::namespaced_with(rig.client.clone(), &rig.id, &resource),
    }
}

/// Creates the objects in their order. Each gets a new uid, which takes the old one's place in those after it.
async fn load(rig: &Rig, stored: &str, mut renamed: Vec<(String, String)>) -> Vec<Value> {
    let mut loaded = Vec::new();
    for object in from_str::<Vec<Value>>(stored).unwrap() {
        let text = renamed.iter().fold(object.to_string(), |text, (old, new)| text.replace(old, new));
        let mut object: Value = from_str(&text).unwrap();
        let (api, status) = (api_of(rig, &object), object["status"].take());
        let [uid, generation, deleted] =
            ["uid", "generation", "deletionTimestamp"].map(|key| object["metadata"][key].take());
        // A record's generation counts the edits of its role, and its grant names that generation.
        let edits = if object["kind"] == "AzVolumeAttachment" { generation.as_u64().unwrap() - 1 } else { 0 };
        let other_role = |role: &Value| json!(if *role == "Primary" { "Replica" } else { "Primary" });
        if edits % 2 == 1 {
            object["spec"]["role"] = other_role(&object["spec"]["role"]);
        }
        let created = create(&api, from_value(object.clone()).unwrap()).await;
        let name = created.name_any();
        for _ in 0..edits {
            object["spec"]["role"] = other_role(&object["spec"]["role"]);
            patch(&api, &name, json!({"spec": {"role": object["spec"]["role"]}})).await;
        }
        // The state table allows only some states as a record's first.
        let first = if status["state"] == "Attached" { json!({"state": "Attaching"}) } else { Value::Null };
        for status in [first, status].into_iter().filter(|status| !status.is_null()) {
            api.patch_status(&name, &Default::default(), &Patch::Merge(json!({"status": status}))).await.unwrap();
        }
        if !deleted.is_null() {
            api.delete(&name, &Default::default()).await.unwrap();
        }
        renamed.push((uid.as_str().unwrap().into(), created.uid().unwrap()));
        loaded.push(json!(api.get(&name).await.unwrap()));
    }
    loaded
}

#[tokio::test]
async fn format_1_opens_with_only_the_cloud_writes_that_were_under_way_and_its_plugin_gets_a_real_detach() {
    let mut rig = Rig::idle(Options::default()).await;
    let scene = StoredCluster::set(&rig).await;
    let StoredCluster { nodes: [a, b, c], warm, arriving, leaving, fenced, .. } = &scene;
    for (node, disk) in [(b, warm), (a, warm), (a, leaving), (c, fenced), (b, fenced), (b, arriving)] {
        rig.azure.attach(node, disk).unwrap();
    }
    let mut renamed = scene.placeholders(&rig);
    renamed.push(("ID.".into(), format!("{}.", rig.id)));
    for (node, disk) in [(a, warm), (a, leaving), (b, arriving), (c, fenced)] {
        let short = |name: &str| name[rig.id.len()..].to_owned();
        renamed.push((format!("VA{}{}", short(&disk.name), short(&node.name)), rig.va_object(disk, node).name_any()));
    }
    let loaded = load(&rig, FORMAT_1, renamed).await;
    scene.bind_pod(&rig).await;
    rig.set_in_use(a, &[warm]).await;
    rig.set_in_use(c, &[fenced]).await;
    let taint = json!({"key": FENCED_TAINT, "value": rig.driver, "effect": "NoSchedule"});
    rig.edit_node(c, json!({"spec": {"taints": [taint]}})).await;
    // The plugin of that release, which reports on no disk.
    rig.plugin_reports(a, json!({"readyForVolumeAllocation": true})).await;

    rig.restart(&["--audit-interval=1s"]).await;
    rig.usable(&arriving.on(b), Primary).await;
    rig.record_gone(&leaving.on(a)).await;
    rig.event(&fenced.name, "FailedOver").await;
    rig.audited().await;
    let names =
        |disks: Vec<String>| BTreeSet::from_iter(disks.iter().map(|id| id.rsplit('/').next().unwrap().to_owned()));
    let all =
        |pick: fn(diskmoor_emulator::Call) -> Vec<String>| names(rig.updates().into_iter().flat_map(pick).collect());
    assert_eq!((all(|call| call.attached), all(|call| call.forced)), ([].into(), [fenced.name.clone()].into()));
    assert_eq!(all(|call| call.detached), [fenced.name.clone(), leaving.name.clone()].into());
    for (node, role) in [(a, Primary), (b, Replica)] {
        let stored = loaded.iter().find(|object| object["metadata"]["name"] == warm.on(node)).unwrap();
        assert_eq!(json!(rig.usable(&warm.on(node), role).await), stored["status"]);
    }

    rig.delete_va(&rig.va_object(warm, a).name_any()).await;
    rig.blocked(&warm.on(a), "Claimed").await;
    rig.set_in_use(a, &[]).await;
    rig.publish(warm, b).await;
    assert!(all(|call| call.detached).contains(&warm.name), "a plugin that gave no word was trusted");
}
