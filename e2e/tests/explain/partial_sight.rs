//! Objects that cannot be decoded, and kinds that the caller may not read.

use std::fs;

use k8s_openapi::api::{
    core::v1::Event,
    rbac::v1::{Role, RoleBinding},
};
use kube::{
    Api, Resource,
    api::{ApiResource, DynamicObject, Patch},
};
use serde_json::{Value, from_value, json};

use super::{ExplainRig, fails, list};
use crate::rig::create;

impl ExplainRig {
    fn untyped<K: Resource<DynamicType = ()>>(&self) -> Api<DynamicObject> {
        Api::namespaced_with(self.rig.client.clone(), &self.rig.id, &ApiResource::erase::<K>(&()))
    }
}

fn notes(said: &Value) -> String {
    said["notes"].to_string()
}

#[tokio::test]
async fn the_last_second_of_9999_and_a_malformed_record_stop_no_command() {
    let mut scene = ExplainRig::set().await;
    let (disk, _kubelet, _b) = scene.contest().await;
    let event = json!({
        "apiVersion": "v1", "kind": "Event", "metadata": {"name": "never"},
        "involvedObject": {"kind": "Pod", "namespace": scene.rig.id, "name": "stuck"},
        "type": "Warning", "reason": "Never", "lastTimestamp": "9999-12-31T23:59:59Z",
        "message": "\u{1b}[2Jwiped\u{9b}31m\u{202e}\nsecond line",
    });
    create(&scene.untyped::<Event>(), from_value(event).unwrap()).await;
    let said = scene.explained("pod/stuck", "Stuck", "InUseElsewhere").await.0;
    assert_eq!((&list(&said["timeline"]).last().unwrap()["reason"], notes(&said)), (&json!("Never"), "[]".into()));
    for words in ["explain pod/stuck", "explain pod/stuck -o json"] {
        let text = scene.text(words).await;
        assert!(text.contains("wiped") && !text.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{text:?}");
    }

    // The schema allows a number that the type cannot hold. The controller would mend it.
    scene.rig.kill().await;
    let (records, record) = (scene.untyped::<diskmoor_api::AzVolumeAttachment>(), disk.on(&scene.a));
    let set = async |retry| {
        records
            .patch_status(&record, &Default::default(), &Patch::Merge(json!({"status": {"retry": retry}})))
            .await
            .unwrap();
    };
    set(json!({"failures": 1_u64 << 40, "notBefore": "2030-01-01T00:00:00.000000Z"})).await;
    for words in ["explain pod/stuck".into(), format!("status -n {}", scene.rig.id)] {
        let said = scene.json(&words).await;
        assert!(notes(&said).contains(&format!("{record} is malformed")), "{said}");
        assert!(said.to_string().contains("InUseElsewhere"), "{said}");
    }
    let said = scene.json(&format!("status -n {}", scene.rig.id)).await;
    assert_eq!((&said["disks"][0]["primaries"], &said["disks"][0]["verdict"]), (&json!([]), &json!("Stuck")));
    set(Value::Null).await;
}

#[tokio::test]
async fn a_user_of_one_namespace_gets_what_it_shows_and_is_told_what_is_missing() {
    let scene = ExplainRig::set().await;
    let (disk, _kubelet, _b) = scene.contest().await;
    let (client, id) = (&scene.rig.client, &scene.rig.id);
    let rule =
        json!({"apiGroups": [""], "resources": ["pods", "persistentvolumeclaims", "events"], "verbs": ["get", "list"]});
    let role = json!({"metadata": {"name": "tenant"}, "rules": [rule]});
    create::<Role>(&Api::namespaced(client.clone(), id), from_value(role).unwrap()).await;
    let binding = json!({
        "metadata": {"name": "tenant"},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "tenant"},
        "subjects": [{"kind": "User", "name": id}],
    });
    create::<RoleBinding>(&Api::namespaced(client.clone(), id), from_value(binding).unwrap()).await;
    let admin = fs::read_to_string(&scene.kubeconfig).unwrap();
    fs::write(&scene.kubeconfig, admin.replace("{token:", &format!("{{as: {id}, token:"))).unwrap();
    let allowed = async || scene.diskmoor("explain pod/stuck").output().await.unwrap().status.success();
    scene.rig.until("the role to apply", async || allowed().await.then_some(()).ok_or(())).await;

    let said = scene.explained("pod/stuck", "Stuck", "InUseElsewhere").await;
    assert!(notes(&said.blames("Pod", "holder").0).contains("You may not get persistentvolumes"), "{}", said.0);
    // What cannot be read is not said to be missing.
    scene.rig.pods().delete("stuck", &Default::default()).await.unwrap();
    scene
        .explained(&format!("pvc/{}", disk.name), "Unknown", "Unreadable")
        .await
        .blames("PersistentVolume", &disk.name);
    scene.explained("pod/holder", "Unknown", "Unreadable").await.blames("PersistentVolume", &disk.name);
    let screen = scene.text("status").await;
    assert!(screen.contains("You may not list nodes") && !screen.contains("Nothing is stuck"), "{screen}");
    assert!(fails(scene.diskmoor(&format!("explain node/{}", scene.a.name))).await.contains("you may not get nodes"));
}
