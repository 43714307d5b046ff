//! `diskmoor doctor` on the chart's objects, whole and then broken in each way. `start_up` has the CRDs' faults.
//!
//! This control plane has no controller for DaemonSets or EndpointSlices, so the tests do their parts.

use std::{collections::BTreeSet, path::Path};

use diskmoor_api::AzDriverNode;
use diskmoor_core::{names, objects::LeaderStatus};
use diskmoor_emulator::{ArmError, CallKind, Fault, Options, VmSpec};
use diskmoor_sandbox::{Signal, SimulatedNode, objects};
use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration,
    apps::v1::{DaemonSet, Deployment},
    coordination::v1::Lease,
    discovery::v1::EndpointSlice,
    storage::v1::{CSIDriver, CSINode},
};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::{Value, from_value, json};

use crate::{
    chart::Release,
    rig::{Node, Rig, create, operator, patch},
};

const ELECTED: &str = "--leader-election";

/// Runs `command` until a line of the check has this status and holds `text`, and returns that line.
pub async fn finds_on(rig: &Rig, kubeconfig: &Path, command: &str, check: &str, status: &str, text: &str) -> Value {
    let probe = async || {
        let run = operator::run(kubeconfig, &format!("{command} -o json")).await;
        let (diagnosis, is) =
            (run.json(), |line: &Value, statuses: &[&str]| statuses.iter().any(|it| line["status"] == *it));
        let lines = diagnosis["checks"].as_array().unwrap();
        let healthy = !lines.iter().any(|line| is(line, &["fail", "unknown"]));
        assert_eq!((run.code == 0, &diagnosis["healthy"]), (healthy, &json!(healthy)), "{run:?}");
        assert!(lines.iter().all(|line| is(line, &["pass", "skip"]) != line["remedy"].is_string()), "{run:?}");
        let found = lines.iter().find(|it| it["check"] == check && is(it, &[status]) && it.to_string().contains(text));
        found.cloned().ok_or(diagnosis.to_string())
    };
    rig.until(&format!("{check} to {status} with {text:?}"), probe).await
}

pub async fn finds(rig: &Rig, check: &str, status: &str, text: &str) -> Value {
    finds_on(rig, rig.plane().kubeconfig(), &format!("doctor --driver-name {}", rig.driver), check, status, text).await
}

async fn render(release: &Release) -> Vec<Value> {
    let Rig { id, driver, .. } = &release.rig;
    let controller = json!({"leaseNamespace": id, "nodeSelector": {"test": id}});
    let mut objects =
        release.render(json!({"driverName": driver, "recordsNamespace": id, "controller": controller})).await;
    objects.retain(|object| object["kind"] != "CustomResourceDefinition" && object["kind"] != "StorageClass");
    for object in objects.iter_mut().filter(|object| object["kind"] == "MutatingWebhookConfiguration") {
        // The API server must never dial the Service's address.
        object["webhooks"][0]["objectSelector"] = json!({"matchLabels": {"no": "pod"}});
    }
    objects
}

async fn install(release: &Release, objects: &[Value], kinds: impl Fn(&str) -> bool) {
    for object in objects.iter().filter(|object| kinds(object["kind"].as_str().unwrap())) {
        release.apply(object, PatchParams::apply("test")).await;
    }
}

async fn linux_node(rig: &Rig, short: &str) -> (SimulatedNode, Node) {
    let vm = rig.azure.add_vm(VmSpec::standalone(rig.name(short)));
    let node = Node { name: vm.computer_name.clone(), vm };
    let mut spec = rig.live_spec(&node);
    spec.labels.insert("kubernetes.io/os".into(), "linux".into());
    (SimulatedNode::start(rig.client.clone(), spec).await.unwrap(), node)
}

async fn start_plugin(rig: &Rig, objects: &[Value], node: &Node) {
    let mut pod = objects::pod(&rig.id, &rig.name(&format!("diskmoor-node-{}", node.name)), &[], Some(&node.name));
    let labels = &crate::chart::only(objects, "DaemonSet")["spec"]["template"]["metadata"]["labels"];
    pod.metadata.labels = from_value(labels.clone()).unwrap();
    create(&rig.pods(), pod).await;
    let report = json!({"metadata": {"name": node.name}, "spec": {"nodeName": node.name}});
    create(&rig.own::<AzDriverNode>(), from_value(report).unwrap()).await;
    report_ready(rig, node, true, "registered with the kubelet").await;
}

async fn report_ready(rig: &Rig, node: &Node, ready: bool, message: &str) {
    let status = Patch::Merge(json!({"status": {"readyForVolumeAllocation": ready, "statusMessage": message}}));
    rig.own::<AzDriverNode>().patch_status(&node.name, &Default::default(), &status).await.unwrap();
}

async fn want_pods(rig: &Rig, daemon_set: &str, number: u32) {
    let status = Patch::Merge(json!({"status": {"observedGeneration": 1, "desiredNumberScheduled": number}}));
    rig.own::<DaemonSet>().patch_status(daemon_set, &Default::default(), &status).await.unwrap();
}

#[tokio::test]
async fn a_whole_installation_gets_only_ticks_and_each_broken_part_its_own_remedy() {
    let mut release = Release::new().await;
    release.rig.restart(&[ELECTED, Rig::WEBHOOK]).await;
    let (rig, objects) = (&release.rig, render(&release).await);
    let ((_a, a), (_b, b)) = (linux_node(rig, "a").await, linux_node(rig, "b").await);
    finds(rig, "webhook", "fail", "is missing").await;
    install(&release, &objects, |_| true).await;
    finds(rig, "webhook", "fail", "has no ready endpoint").await;
    let service = &crate::chart::only(&objects, "Service")["metadata"]["name"];
    let slice = json!({
        "metadata": {"name": "steering", "labels": {"kubernetes.io/service-name": service}},
        "addressType": "IPv4",
        "endpoints": [{"addresses": ["192.0.2.1"], "conditions": {"ready": true}}],
    });
    create(&rig.own::<EndpointSlice>(), from_value(slice).unwrap()).await;
    finds(rig, "nodes", "fail", "Kubernetes has not acted on it").await;
    assert!(!rig.operate("doctor").await.out.contains("Widen"));
    want_pods(rig, &rig.name("diskmoor-node"), 0).await;
    finds(rig, "nodes", "fail", "Widen the chart's node.nodeSelector").await;
    start_plugin(rig, &objects, &a).await;
    want_pods(rig, &rig.name("diskmoor-node"), 2).await;
    finds(rig, "nodes", "fail", "has 1 of 2 pods").await;
    want_pods(rig, &rig.name("diskmoor-node"), 1).await;
    rig.publish(&rig.volume("d").await, &b).await;
    assert_eq!(finds(rig, "nodes", "fail", "does not run on 1 node with volumes").await["details"], json!([b.name]));
    start_plugin(rig, &objects, &b).await;

    let run = rig
        .until("only ticks", async || {
            let run = rig.operate("doctor").await;
            if run.out.ends_with("No fault found.\n") { Ok(run) } else { Err(run) }
        })
        .await;
    let ticked = run.out.lines().filter_map(|line| line.strip_prefix("✓ ")?.split(' ').next());
    let checks = ["crds", "driver", "rbac", "leader", "webhook", "nodes", "classes", "keys", "upstream", "cloud"];
    assert_eq!(Vec::from_iter(ticked), checks);
    assert_eq!(run.code, 0);

    report_ready(rig, &a, false, "the kubelet refused the plugin: \u{1b}[2Jno").await;
    patch(&rig.all::<CSINode>(), &b.name, json!({"spec": {"drivers": []}})).await;
    let line = finds(rig, "nodes", "fail", "cannot be mounted on 2 nodes").await.to_string();
    assert!(line.contains("the kubelet refused") && line.contains("CSINode does not list"), "{line}");
    let run = rig.operate("doctor").await;
    assert!(run.code != 0 && run.out.contains("✗ nodes") && !run.out.contains('\u{1b}'), "{run:?}");

    patch(&rig.own::<Deployment>(), &rig.name("diskmoor-controller"), json!({"spec": {"replicas": 3}})).await;
    finds(rig, "leader", "warn", "anti-affinity").await;
    rig.all::<CSIDriver>().delete(&rig.driver, &Default::default()).await.unwrap();
    finds(rig, "driver", "warn", "is missing").await;
    let skipping = json!({"metadata": {"name": rig.driver}, "spec": {"attachRequired": false}});
    create::<CSIDriver>(&rig.all(), from_value(skipping).unwrap()).await;
    finds(rig, "driver", "pass", "direct attach").await;

    let controller = rig.controller.as_ref().unwrap();
    controller.signal(Signal::TERM).unwrap();
    controller.wait().await.unwrap();
    release.rig.controller = None;
    let rig = &release.rig;
    let line = finds(rig, "leader", "fail", "No controller leads").await;
    assert!(
        line["command"].as_str().unwrap().ends_with(&format!("logs deployment/{}", rig.name("diskmoor-controller")))
    );
    let (configurations, name) = (rig.all::<MutatingWebhookConfiguration>(), names::steering(&rig.driver));
    let change = json!({"webhooks": [{"name": "steering.diskmoor.io", "clientConfig": {"caBundle": null}, "failurePolicy": "Fail"}]});
    configurations.patch(&name, &Default::default(), &Patch::Strategic(change)).await.unwrap();
    finds(rig, "webhook", "fail", "has no caBundle").await;
    finds(rig, "webhook", "warn", "failurePolicy").await;
    configurations.delete(&name, &Default::default()).await.unwrap();
}

#[tokio::test]
async fn unbound_accounts_lack_just_what_the_chart_grants_and_may_check_nothing() {
    let release = Release::new().await;
    let (rig, objects) = (&release.rig, render(&release).await);
    install(&release, &objects, |kind| ["ServiceAccount", "Deployment", "DaemonSet"].contains(&kind)).await;
    let mut granted = BTreeSet::new();
    let words = |list: &Value| from_value::<Vec<String>>(list.clone()).ok();
    for rule in objects.iter().filter_map(|role| role["rules"].as_array()).flatten() {
        let names = words(&rule["resourceNames"]).unwrap_or(vec![String::new()]);
        for (verb, resource) in words(&rule["verbs"])
            .iter()
            .flatten()
            .flat_map(|verb| words(&rule["resources"]).into_iter().flatten().map(move |resource| (verb, resource)))
        {
            granted.extend(names.iter().map(|name| format!("{verb} {resource} {name}").trim_end().to_owned()));
        }
    }
    finds(rig, "rbac", "fail", "diskmoor-node lacks").await;
    let diagnosis = rig.operate("doctor -o json").await.json();
    let lines = diagnosis["checks"].as_array().unwrap().iter().filter(|line| line["check"] == "rbac");
    let rights = lines.flat_map(|line| words(&line["details"]).unwrap());
    assert_eq!(BTreeSet::from_iter(rights.map(|right| right.split(" in ").next().unwrap().to_owned())), granted);

    let (nobody, command) = (release.kubeconfig("node", None).await, format!("doctor --driver-name {}", rig.driver));
    finds_on(rig, &nobody, &command, "leader", "unknown", "you may not list leases").await;
    let run = operator::run(&nobody, &command).await;
    assert!(run.code != 0 && !run.out.contains('✓') && !run.out.contains('✗'), "{run:?}");

    let deployment = crate::chart::only(&objects, "Deployment").to_string();
    let astray = deployment.replace(&format!("--namespace={}", rig.id), "--namespace=absent");
    release.apply(&serde_json::from_str(&astray).unwrap(), PatchParams::apply("test")).await;
    finds(rig, "crds", "fail", "create namespace absent").await;
    finds(rig, "nodes", "fail", "they are in absent").await;
}

#[tokio::test]
async fn the_upstream_driver_is_found_by_its_leases_its_controller_and_its_plugin() {
    let rig = Rig::idle(Options::default()).await;
    let name = format!("external-attacher-leader-{}", names::sanitized_driver(&rig.driver));
    let spec = json!({"holderIdentity": "aks-1", "leaseDurationSeconds": 3600, "renewTime": format!("{:.6}", jiff::Timestamp::now())});
    let lease: Lease = from_value(json!({"metadata": {"name": name}, "spec": spec})).unwrap();
    create(&rig.own(), lease.clone()).await;
    let _controller = rig.spawn(&[ELECTED], &[]);
    finds(&rig, "leader", "fail", &format!("waits for Lease {}/{name}", rig.id)).await;
    finds(&rig, "upstream", "fail", "aks-1 holds").await;
    patch(&rig.own::<Lease>(), &name, json!({"spec": {"holderIdentity": ""}})).await;
    finds(&rig, "upstream", "pass", "").await;
    create(&Api::namespaced(rig.client.clone(), "kube-public"), lease).await;
    finds(&rig, "upstream", "fail", "both can act on a disk at once").await;

    let workload = |name: &str, labels: Value, pod: Value| {
        let own = json!({"app": name});
        let spec = json!({"selector": {"matchLabels": own}, "template": {"metadata": {"labels": own}, "spec": pod}});
        json!({"metadata": {"name": name, "labels": labels}, "spec": spec})
    };
    let driver =
        json!({"name": "azuredisk", "image": "oss/azuredisk-csi:v1", "args": [format!("--drivername={}", rig.driver)]});
    let pod =
        json!({"nodeSelector": {"no": "node"}, "containers": [{"name": "a", "image": "oss/csi-attacher:v4"}, driver]});
    create(&rig.own::<Deployment>(), from_value(workload("old-controller", json!({}), pod)).unwrap()).await;
    let socket = json!({"name": "socket", "hostPath": {"path": format!("/var/lib/kubelet/plugins/{}/", rig.driver)}});
    let (pod, managed) =
        (json!({"containers": [driver], "volumes": [socket]}), json!({"addonmanager.kubernetes.io/mode": "Reconcile"}));
    create(&rig.own::<DaemonSet>(), from_value(workload("old-node", managed, pod)).unwrap()).await;
    let line = finds(&rig, "upstream", "fail", "is upstream's controller").await;
    assert!(line["command"].as_str().unwrap().ends_with("delete deployment/old-controller"), "{line}");
    let line = finds(&rig, "upstream", "fail", "daemonset/old-node").await;
    assert!(line["remedy"].as_str().unwrap().contains("--disable-disk-driver") && line["command"].is_null(), "{line}");

    patch(&rig.own::<Deployment>(), "old-controller", json!({"spec": {"replicas": 0}})).await;
    want_pods(&rig, "old-node", 0).await;
    Api::<Lease>::namespaced(rig.client.clone(), "kube-public").delete(&name, &Default::default()).await.unwrap();
    finds(&rig, "upstream", "pass", "").await;
}

#[tokio::test]
async fn a_cloud_that_refuses_the_leader_is_named_in_its_own_words_until_it_relents() {
    let mut rig = Rig::idle(Options::default()).await;
    finds(&rig, "leader", "fail", "No controller has taken a Lease").await;
    finds(&rig, "nodes", "fail", "No Ready node has a plugin").await;
    rig.restart(&[ELECTED]).await;
    let denial =
        rig.azure.inject(Fault::reject(ArmError::forbidden("virtualMachines/write", "vm")).on(CallKind::VmUpdate));
    let (_kubelet, node) = rig.live_node("a", None).await;
    let va = rig.va(&rig.volume("d").await, &node).await;
    finds(&rig, "cloud", "fail", "AuthorizationFailed").await;
    finds(&rig, "nodes", "warn", "is not diskmoor's").await;
    denial.release();
    rig.va_attached(&va).await;
    finds(&rig, "cloud", "pass", "Azure").await;
}

#[tokio::test]
async fn a_pause_that_the_cloud_has_asked_for_is_a_warning() {
    let rig = Rig::with(Options::default(), &[ELECTED]).await;
    rig.azure.inject(Fault::reject(ArmError::throttled("UpdateVMResource", 300)).once());
    rig.va(&rig.volume("d").await, &rig.node("a").await).await;
    finds(&rig, "cloud", "warn", "is throttled for another").await;
}

/// The test writes the leader's Lease, since a controller with a managed identity would call the real metadata address.
#[tokio::test]
async fn a_leader_that_signs_in_as_its_node_is_a_warning() {
    let rig = Rig::idle(Options::default()).await;
    let name = names::own_lease(&rig.driver);
    let report = LeaderStatus {
        driver: rig.driver.clone(),
        leases: vec![name.clone()],
        node_identity: true,
        ..LeaderStatus::default()
    };
    let now = format!("{:.6}", jiff::Timestamp::now());
    let lease = json!({
        "metadata": {"name": name, "annotations": {LeaderStatus::ANNOTATION: report.encode()}},
        "spec": {"holderIdentity": "leader", "leaseDurationSeconds": 3600, "renewTime": now},
    });
    create(&rig.own::<Lease>(), from_value(lease).unwrap()).await;
    finds(&rig, "cloud", "warn", "controller.workloadIdentity.clientId").await;
}

#[tokio::test]
async fn classes_and_volumes_that_cannot_be_served_are_named_with_nothing_installed() {
    let rig = Rig::idle(Options::default()).await;
    rig.class("tuned", json!({"parameters": {"perfProfile": "basic", "kind": "shared", "userAgent": "x"}})).await;
    rig.volume("plain").await;
    finds(&rig, "classes", "pass", "").await;

    let class = rig.class("misspelt", json!({"parameters": {"skuName": "premium_lrs"}})).await;
    let disk = rig.disk("windows");
    rig.pv(&disk, json!({"csi": {"driver": rig.driver, "volumeHandle": disk.handle, "fsType": "ntfs"}})).await;
    let line =
        finds(&rig, "classes", "warn", &format!("storageclass/{class}: the StorageClass parameter skuName")).await;
    assert_eq!(line["details"].as_array().unwrap().len(), 1);
    finds(&rig, "classes", "warn", &format!("persistentvolume/{}: its fsType", disk.name)).await;
}

#[tokio::test]
async fn an_identitys_missing_write_and_a_lockdown_are_found_by_reads_with_nothing_installed() {
    let rig = Rig::idle(Options::default()).await;
    let command =
        format!("doctor --driver-name {} -o json --cloud-config {}", rig.driver, rig.config.azure_json.display());
    let lines = async || {
        let report = operator::run_with(rig.plane().kubeconfig(), &command, rig.config.env()).await.json();
        Vec::from_iter(report["checks"].as_array().unwrap().iter().filter(|it| it["check"] == "access").cloned())
    };
    assert_eq!(lines().await[0]["status"], "pass");

    rig.azure.configure(|options| {
        options.listed_actions =
            ["*/read", "Microsoft.Compute/disks/*", "Microsoft.Compute/virtualMachine*"].map(Into::into).into();
        options.lists_lockdown = true;
    });
    let [missing, denied] = &lines().await[..] else { panic!("two faults are expected") };
    assert_eq!(missing["details"], json!(["Microsoft.Compute/snapshots/write", "Microsoft.Compute/snapshots/delete"]));
    assert!(denied["status"] == "fail" && denied["details"].to_string().contains("lockdown denies"), "{denied}");
    assert!(!rig.azure.journal().iter().any(|call| call.is_write()));
}

#[tokio::test]
async fn a_driver_with_a_snapshot_class_needs_a_snapshot_controller_that_runs() {
    let rig = Rig::idle(Options::default()).await;
    finds(&rig, "snapshots", "skip", "No VolumeSnapshotClass").await;
    rig.snapshots().class(&rig.id, json!({})).await;
    rig.snapshots().request("nightly", &rig.id, "data").await;
    let line = finds(&rig, "snapshots", "warn", "No running snapshot-controller").await;
    assert_eq!(line["details"], json!([format!("VolumeSnapshot {}/nightly is not bound", rig.id)]));
    rig.snapshots().requests.delete("nightly", &Default::default()).await.unwrap();

    let (labels, name) = (json!({"app": "snapshots"}), "snapshot-controller");
    let pod = json!({"nodeSelector": {"test": rig.id}, "containers": [{"name": "c", "image": format!("sig-storage/{name}:v8")}]});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    create(&rig.own::<Deployment>(), from_value(json!({"metadata": {"name": name}, "spec": spec})).unwrap()).await;
    finds(&rig, "snapshots", "warn", "No running snapshot-controller").await;
    let _node = rig.live_node("a", None).await;
    finds(&rig, "snapshots", "pass", &format!("deployment/{name}")).await;
    rig.own::<Deployment>().delete(name, &Default::default()).await.unwrap();

    let spec = json!({"holderIdentity": "managed-1", "leaseDurationSeconds": 3600, "renewTime": format!("{:.6}", jiff::Timestamp::now())});
    let lease = json!({"metadata": {"name": "snapshot-controller-leader"}, "spec": spec});
    create(&rig.own::<Lease>(), from_value(lease).unwrap()).await;
    finds(&rig, "snapshots", "pass", "managed-1").await;
}
