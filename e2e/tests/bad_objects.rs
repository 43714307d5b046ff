//! Objects that the API server stores although they are huge or make no sense.

use diskmoor_api::Role::Primary;
use diskmoor_emulator::{Options, Vm};
use diskmoor_sandbox::objects;
use k8s_openapi::api::core::v1::{PersistentVolume, Pod, ServiceAccount};
use kube::{Api, Resource, api::Patch, core::Request};
use serde_json::{Value, json};

use crate::rig::{Disk, Rig, create, patch};

/// Our own client could not decode the reply, so it is left as text.
async fn patch_raw(rig: &Rig, path: String, name: &str, change: Value) -> String {
    let request = Request::new(path).patch(name, &Default::default(), &Patch::Merge(change));
    rig.client.request_text(request.unwrap()).await.unwrap()
}

fn managed(time: &str, fields: Value) -> Value {
    let entry = json!({"manager": "odd", "operation": "Update", "apiVersion": "v1", "fieldsType": "FieldsV1"});
    let mut change = json!({"metadata": {"managedFields": [entry]}});
    change["metadata"]["managedFields"][0]["time"] = time.into();
    change["metadata"]["managedFields"][0]["fieldsV1"] = fields;
    change
}

/// This test has a control plane of its own, since other tests' clients cannot list these objects.
#[tokio::test]
async fn a_malformed_or_huge_object_affects_only_itself() {
    let mut rig = Rig::on_own_plane(Options::default()).await;
    rig.restart(&[]).await;
    let (node, held, huge) = (rig.node("a").await, rig.volume("held").await, "é".repeat(100_000));
    let attachment = rig.publish(&held, &node).await;

    let account = serde_json::from_value(json!({"metadata": {"name": "default"}})).unwrap();
    let accounts = Api::<ServiceAccount>::namespaced(rig.client.clone(), &rig.id);
    create(&accounts, account).await;
    create(&rig.pods(), objects::pod(&rig.id, "deep", &["none"], None)).await;
    let deep = (0..150).fold(json!({}), |inner, _| json!({"f:x": inner}));
    let stored =
        patch_raw(&rig, Pod::url_path(&(), Some(&rig.id)), "deep", managed("2026-01-01T00:00:00Z", deep)).await;
    assert!(serde_json::from_str::<Pod>(&stored).is_err());
    let late = managed("9999-12-31T23:59:59Z", json!({"f:spec": {"f:x": {}}}));
    let stored = patch_raw(&rig, PersistentVolume::url_path(&(), None), &held.name, late).await;
    assert!(serde_json::from_str::<PersistentVolume>(&stored).is_err());

    let vm =
        Vm { computer_name: rig.name("nowhere"), provider_id: format!("azure:///../%00?{huge}"), ..node.vm.clone() };
    let nowhere = rig.join(vm).await;
    let lost = rig.request(&rig.disk("lost"), &nowhere, Primary).await;

    let endless = Disk { name: rig.name("endless"), handle: format!("{}{huge}", held.handle) };
    rig.pv(&endless, json!({})).await;
    let refused = rig.va(&endless, &node).await;

    let heavy = rig.disk("heavy");
    let mut record = rig.record(&heavy, &node, Primary);
    record.spec.volume_context = Some([("note".into(), huge.repeat(5))].into());
    create(&rig.records, record).await;
    patch(&rig.records, &heavy.on(&node), json!({"metadata": {"annotations": {"diskmoor.io/replicas": huge}}})).await;

    // First they come by watch, then in a list.
    for round in ["watched", "listed"] {
        let disk = rig.volume(round).await;
        rig.publish(&disk, &node).await;
        rig.usable(&heavy.on(&node), Primary).await;
        assert!(rig.blocked(&lost, "VmNotFound").await.len() < 2000);
        assert!(rig.attach_error(&refused, "").await.message.unwrap().len() < 2000);
        assert!(!rig.controller.as_ref().unwrap().log().contains("cannot watch"));
        if round == "watched" {
            rig.restart(&[]).await;
        }
    }
    // An odd object is not read as absent: its disk stayed, and can still be let go.
    assert!(rig.azure.is_attached(&node, &held));
    rig.delete_va(&attachment).await;
    rig.va_gone(&attachment).await;
    assert_eq!(rig.azure.holders(&held), []);
}
