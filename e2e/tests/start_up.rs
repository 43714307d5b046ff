//! Configuration, CRDs, permissions and probes.

use std::fs;

use diskmoor_api::{AzVolumeAttachment, keys};
use diskmoor_emulator::Options;
use diskmoor_sandbox::{Binaries, ControlPlane, ControlPlaneOptions, ControllerProcess, NodeSpec, apply_crds, objects};
use k8s_openapi::{
    api::{core::v1::Secret, storage::v1::CSINode},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, Patch, PatchParams},
};
use serde_json::{Value, from_value, json};

use crate::{
    doctor,
    rig::{
        Node, Rig, create,
        endpoint::probe,
        helm::Helm,
        secrecy::assert_absent,
        snapshots::{self, Snapshots},
    },
};

#[tokio::test]
async fn a_bad_cloud_configuration_is_refused_by_its_key_and_shows_no_secret() {
    let rig = Rig::idle(Options::default()).await;
    let mut config: Value = serde_json::from_slice(&fs::read(&rig.config.azure_json).unwrap()).unwrap();
    config["useManagedIdentityExtension"] = json!([rig.azure.client_secret()]);
    let path = rig.dir.join("bad.json");
    fs::write(&path, config.to_string()).unwrap();
    for (file, cause) in [(path, "useManagedIdentityExtension"), (rig.dir.join("absent.json"), "--cloud-config")] {
        let controller = rig.spawn(&["--cloud-config", file.to_str().unwrap()], &[]);
        assert_eq!(controller.wait().await.unwrap().code(), Some(1));
        let log = controller.log();
        assert!(log.contains(cause) && log.contains(file.to_str().unwrap()), "{log}");
        assert!(!log.contains(&rig.azure.client_secret()), "{log}");
    }
}

/// This needs a cluster of its own, since it changes what every controller on it would read.
#[tokio::test]
async fn the_chart_takes_over_an_upstream_cluster_with_its_secret_and_stored_v1beta1_and_leaves_the_records_behind() {
    let rig = Rig::idle(Options::default()).await;
    let binaries = Binaries::find(|_| {}).await.unwrap();
    let options = ControlPlaneOptions { controller_manager: false, scheduler: false, audit_log: false };
    let plane = ControlPlane::start(&binaries, rig.dir.join("plane"), options).await.unwrap();
    let client = plane.client().await.unwrap();
    let kubectl = |args: &[&str]| {
        let mut command = std::process::Command::new(binaries.kubectl.as_ref().expect("kubectl is needed on PATH"));
        command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).arg("--cache-dir").arg(&rig.dir);
        let output = command.arg("--kubeconfig").arg(plane.kubeconfig()).args(args).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    let helm = Helm::on(plane.kubeconfig(), &rig.dir).await;
    let permissions = rig.dir.join("permissions.yaml");
    let template = "template diskmoor deploy/chart -n kube-system --show-only templates/controller-rbac.yaml";
    fs::write(&permissions, helm.run(template).await.unwrap()).unwrap();
    kubectl(&["apply", "-f", permissions.to_str().unwrap()]);
    kubectl(&["create", "namespace", keys::DEFAULT_NAMESPACE]);

    // YAML, with a byte-order mark, CRLF and keys in another case. The file that the environment names is unusable.
    let config: serde_json::Map<String, Value> =
        serde_json::from_slice(&fs::read(&rig.config.azure_json).unwrap()).unwrap();
    let lines: String = config.iter().map(|(key, value)| format!("{}: {value}\r\n", key.to_uppercase())).collect();
    let secret = json!({"metadata": {"name": "azure-cloud-provider"}, "stringData": {"cloud-config": format!("\u{feff}{lines}")}});
    create::<Secret>(&Api::namespaced(client.clone(), "kube-system"), from_value(secret).unwrap()).await;
    fs::write(&rig.config.azure_json, "not: [valid").unwrap();

    let mut kubeconfig: Value = serde_saphyr::from_str(&fs::read_to_string(plane.kubeconfig()).unwrap()).unwrap();
    kubeconfig["users"][0]["user"] =
        json!({"token": kubectl(&["-n", "kube-system", "create", "token", "diskmoor-controller"]).trim()});
    let path = rig.dir.join("kubeconfig");
    fs::write(&path, kubeconfig.to_string()).unwrap();
    let (binary, flags) = (env!("CARGO_BIN_EXE_diskmoor"), ["--http-endpoint", "127.0.0.1:0"]);
    let env = rig.config.env().into_iter().chain([("RUST_LOG", "trace".into())]);
    let controller = ControllerProcess::start(binary, &path, env, &flags, rig.dir.join("controller.log")).unwrap();
    rig.logged(&controller, "is not installed; run `diskmoor crds").await;
    assert_eq!((probe(&controller, "/healthz").await, probe(&controller, "/readyz").await), (200, 503));
    doctor::finds_on(&rig, plane.kubeconfig(), "doctor", "crds", "fail", "not installed").await;

    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let name = "azvolumeattachments.disk.csi.azure.com";
    let old_crd = json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": name}, "spec": {
        "group": "disk.csi.azure.com",
        "scope": "Namespaced",
        "names": {"kind": "AzVolumeAttachment", "plural": "azvolumeattachments"},
        "versions": [{"name": "v1beta1", "served": true, "storage": true, "schema": schema}],
    }});
    let crds = Api::<CustomResourceDefinition>::all(client.clone());
    crds.patch(name, &PatchParams::apply("upstream"), &Patch::Apply(old_crd)).await.unwrap();
    rig.logged(&controller, "is out of date").await;
    doctor::finds_on(&rig, plane.kubeconfig(), "doctor", "crds", "fail", "lacks v1beta2").await;

    let vm = rig.azure.add_vm(diskmoor_emulator::VmSpec::standalone("a"));
    let (node, disk, pod_disk) = (Node { name: "a".into(), vm }, rig.disk("d"), rig.disk("pod"));
    let spec = NodeSpec::new("a", &node.vm.provider_id);
    create(&Api::all(client.clone()), objects::node(&spec)).await;
    create(&Api::all(client.clone()), objects::csi_node(&spec)).await;
    rig.azure.attach(&node, &disk).unwrap();
    let resource = ApiResource {
        version: "v1beta1".into(),
        api_version: "disk.csi.azure.com/v1beta1".into(),
        ..ApiResource::erase::<AzVolumeAttachment>(&())
    };
    let old = Api::<DynamicObject>::namespaced_with(client.clone(), keys::DEFAULT_NAMESPACE, &resource);
    for (name, role) in [("unreadable", "Leader"), ("stored", "Primary")] {
        let record = DynamicObject::new(name, &resource).data(json!({
            "spec": {"volumeName": disk.name, "volume_id": disk.handle, "nodeName": "a", "role": role, "volume_context": {}},
            "status": {"state": "Attached", "detail": {"role": "Primary", "publish_context": {"LUN": "0"}}},
        }));
        rig.until("the old CRD to serve", async || old.create(&Default::default(), &record).await).await;
    }

    helm.run("install diskmoor deploy/chart -n kube-system --take-ownership --force-conflicts").await.unwrap();
    let records = Api::<AzVolumeAttachment>::namespaced(client.clone(), keys::DEFAULT_NAMESPACE);
    let adopted = async || {
        records
            .get("stored")
            .await
            .ok()
            .filter(|record| record.status.as_ref().is_some_and(|status| status.vm.is_some()))
            .ok_or(controller.log())
    };
    assert_eq!(rig.until("the adoption", adopted).await.annotations()[keys::API_VERSION], "v1beta2");
    assert_eq!(probe(&controller, "/readyz").await, 200);
    assert_absent(&rig.azure.client_secret(), "the log", &controller.log());
    for check in ["crds", "rbac", "leader"] {
        doctor::finds_on(&rig, plane.kubeconfig(), "doctor", check, "pass", "").await;
    }
    rig.logged(&controller, "This object cannot be read").await;
    assert!(rig.updates().is_empty());

    rig.logged(&controller, "going on without this kind").await;
    apply_crds(&client, snapshots::crds()).await.unwrap();
    let late = Snapshots::new(&client, "default", keys::AZURE_DRIVER);
    late.bind("late", json!({"source": {"volumeHandle": disk.handle}}), json!({})).await;
    rig.until("a snapshot, whose CRDs came late", async || late.ready("late").await).await;

    create(&Api::all(client.clone()), objects::persistent_volume(&pod_disk.name, keys::AZURE_DRIVER, &pod_disk.handle))
        .await;
    let mut va = rig.va_object(&pod_disk, &node);
    va.spec.attacher = keys::AZURE_DRIVER.into();
    let va = format!("volumeattachment/{}", create(&Api::all(client.clone()), va).await.name_any());
    kubectl(&["wait", "--for=jsonpath={.status.attached}=true", "--timeout=90s", &va]);
    kubectl(&["delete", "--timeout=90s", &va]);
    assert_eq!(rig.azure.holders(&pod_disk), []);
    assert!(!controller.log().contains("forbidden"), "{}", controller.log());

    helm.run("uninstall diskmoor -n kube-system").await.unwrap();
    assert_eq!(kubectl(&["get", "csidrivers,storageclasses", "-o", "name"]), "");
    assert_eq!(kubectl(&["get", "namespace", keys::DEFAULT_NAMESPACE, "-o", "jsonpath={.status.phase}"]), "Active");
    assert_eq!(
        crds.list(&Default::default()).await.unwrap().items.len(),
        diskmoor_api::crds().len() + snapshots::crds().len()
    );
    assert_eq!(records.get("stored").await.unwrap().metadata.deletion_timestamp, None);
}

#[tokio::test]
async fn a_rotated_secret_is_read_from_a_file_or_a_secret_without_a_restart() {
    for from_secret in [false, true] {
        let mut rig = Rig::idle(Options::default()).await;
        let (file, secrets) = (rig.config.azure_json.clone(), rig.own::<Secret>());
        let mut config: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        let secret =
            |config: &Value| json!({"metadata": {"name": "own"}, "stringData": {"cloud-config": config.to_string()}});
        create(&secrets, from_value(secret(&config)).unwrap()).await;
        let name = if from_secret { "own" } else { "" };
        rig.restart(&[
            &format!("--cloud-config-secret-name={name}"),
            &format!("--cloud-config-secret-namespace={}", rig.id),
        ])
        .await;
        let node = rig.node("a").await;
        rig.publish(&rig.volume("before").await, &node).await;

        config["aadClientSecret"] = json!("rotated");
        match from_secret {
            true => crate::rig::patch(&secrets, "own", secret(&config)).await,
            false => fs::write(&file, config.to_string()).unwrap(),
        }
        rig.azure.register_secret(diskmoor_emulator::CLIENT_ID, "rotated");
        rig.azure.expire_tokens();
        rig.publish(&rig.volume("after").await, &node).await;
    }
}

#[tokio::test]
async fn the_startup_taint_goes_once_the_plugin_has_registered_and_other_taints_stay() {
    let rig = Rig::start().await;
    let ((_a, a), unregistered) = (rig.live_node("a", None).await, rig.node("b").await);
    rig.all::<CSINode>().delete(&unregistered.name, &Default::default()).await.unwrap();
    let taint = |key: &str| json!({"key": key, "effect": "PreferNoSchedule"});
    let startup = format!("{}/agent-not-ready", rig.driver);
    let has = async |node: &Node, key: &str| {
        let taints = rig.all::<k8s_openapi::api::core::v1::Node>().get(&node.name).await.unwrap().spec.unwrap().taints;
        taints.unwrap_or_default().iter().any(|taint| taint.key == key)
    };
    for node in [&unregistered, &a] {
        rig.edit_node(node, json!({"spec": {"taints": [taint(&startup), taint("other")]}})).await;
    }
    rig.until("the taint to go", async || if has(&a, &startup).await { Err(()) } else { Ok(()) }).await;
    assert!(has(&a, "other").await && has(&unregistered, &startup).await);
}

#[tokio::test]
async fn the_limits_of_the_size_that_a_plugin_reports_are_written_to_its_object() {
    let rig = Rig::start().await;
    let (unknown, node) = (rig.node("a").await, rig.node("b").await);
    rig.plugin_reports(&unknown, json!({"vmSize": "Standard_Odd"})).await;
    let limits = async |node: &Node| rig.driver_nodes().get(&node.name).await.unwrap().spec.vm_size_limits;
    for (size, slots) in [("Standard_D2s_v5", 4), ("standard_d16s_v5", 32)] {
        rig.plugin_reports(&node, json!({"vmSize": size})).await;
        let written =
            rig.until("the limits", async || limits(&node).await.filter(|it| it.vm_size == size).ok_or(())).await;
        assert_eq!(written.max_data_disk_count, slots);
    }
    assert_eq!(limits(&unknown).await, None);
}
