//! The Helm chart and its examples, judged by a real API server. `start_up` installs it over the upstream driver.

mod checks;
mod policies;
mod uninstall;
mod values;

use std::{collections::BTreeSet, fs};

use diskmoor_api::{AzDriverNode, AzVolumeAttachment, Role::*, keys};
use diskmoor_emulator::{ArmError, CallKind, Fault, Options};
use diskmoor_sandbox::{ControllerProcess, NodeSpec, SimulatedNode, connect, objects};
use k8s_openapi::api::{
    apps::v1::Deployment,
    authentication::v1::TokenRequest,
    authorization::v1::SelfSubjectRulesReview,
    core::v1::{Namespace, PersistentVolume, Pod, ServiceAccount},
};
use kube::{
    Api, Client, ResourceExt,
    api::{DynamicObject, Patch, PatchParams, PostParams},
    core::GroupVersionKind,
    discovery::{Scope, pinned_kind},
};
use serde_json::{Value, from_value, json};

use crate::rig::{
    Rig, create,
    helm::{Helm, REPOSITORY, documents},
    patch,
};

/// A release that has the rig's name, namespace and driver.
pub struct Release {
    pub rig: Rig,
    helm: Helm,
}

impl Release {
    pub async fn new() -> Self {
        Self::of(Rig::idle(Options::default()).await).await
    }

    async fn of(rig: Rig) -> Self {
        Self { helm: Helm::on(rig.plane().kubeconfig(), &rig.dir).await, rig }
    }

    /// A release on a control plane of its own, for a test of the Azure driver's name.
    async fn for_azure() -> Self {
        let mut rig = Rig::on_own_plane(Options::default()).await;
        rig.driver = keys::AZURE_DRIVER.into();
        Self::of(rig).await
    }

    fn name(&self, component: &str) -> String {
        self.rig.name(&format!("diskmoor-{component}"))
    }

    pub async fn render(&self, values: Value) -> Vec<Value> {
        self.helm.render(&self.rig.id, &self.rig.id, values).await.unwrap()
    }

    /// Makes the objects of these kinds.
    pub async fn install(&self, kinds: &[&str], mut values: Value) {
        values["driverName"] = json!(self.rig.driver);
        values["recordsNamespace"] = json!(self.rig.id);
        values["controller"]["leaseNamespace"] = json!(self.rig.id);
        for object in self.render(values).await {
            if kinds.iter().any(|kind| object["kind"] == *kind) {
                self.apply(&object, PatchParams::apply("test")).await;
            }
        }
    }

    pub async fn install_permissions(&self) {
        let roles = ["ServiceAccount", "Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding"];
        let policy = ["ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"];
        self.install(&[&roles[..], &policy].concat(), json!({})).await;
    }

    /// Gives the object as the API server would store it.
    async fn dry_run(&self, object: &Value) -> Value {
        self.apply(object, PatchParams::apply("test").force().dry_run()).await
    }

    pub async fn apply(&self, object: &Value, params: PatchParams) -> Value {
        let (client, object) = (self.rig.client.clone(), from_value::<DynamicObject>(object.clone()).unwrap());
        let kind = GroupVersionKind::try_from(object.types.as_ref().unwrap()).unwrap();
        let (resource, capabilities) = pinned_kind(&client, &kind).await.unwrap();
        let namespace = object.namespace().unwrap_or(self.rig.id.clone());
        let api: Api<DynamicObject> = match capabilities.scope {
            Scope::Cluster => Api::all_with(client, &resource),
            Scope::Namespaced => Api::namespaced_with(client, &namespace, &resource),
        };
        let (name, params) = (object.name_any(), params.validation_strict());
        let stored = api.patch(&name, &params, &Patch::Apply(&object)).await;
        json!(stored.unwrap_or_else(|error| panic!("{} {name}: {error}", kind.kind)))
    }

    /// A kubeconfig with a real token of the component's service account, bound to a pod on `node` if one is given.
    pub async fn kubeconfig(&self, component: &str, node: Option<&str>) -> std::path::PathBuf {
        let Rig { id, client, dir, .. } = &self.rig;
        let (account, mut request) = (self.name(component), json!({"spec": {"audiences": []}}));
        if let Some(node) = node {
            let mut pod = objects::pod(id, node, &[], Some(node));
            pod.spec.as_mut().unwrap().service_account_name = Some(account.clone());
            let pods = Api::namespaced(client.clone(), id);
            self.rig.until("the pod's admission", async || pods.create(&PostParams::default(), &pod).await).await;
            request["spec"]["boundObjectRef"] = json!({"apiVersion": "v1", "kind": "Pod", "name": node});
        }
        let accounts = Api::<ServiceAccount>::namespaced(client.clone(), id);
        let request: TokenRequest = from_value(request).unwrap();
        let reply = accounts.create_token_request(&account, &PostParams::default(), &request).await.unwrap();
        let mut kubeconfig = documents(&fs::read_to_string(self.rig.plane().kubeconfig()).unwrap()).remove(0);
        kubeconfig["users"][0]["user"] = json!({"token": reply.status.unwrap().token});
        let path = dir.join(format!("{component}-{}.kubeconfig", node.unwrap_or("unbound")));
        fs::write(&path, kubeconfig.to_string()).unwrap();
        path
    }

    async fn plugin(&self, node: Option<&str>) -> Client {
        connect(&self.kubeconfig("node", node).await).await.unwrap()
    }
}

pub fn only<'a>(objects: &'a [Value], kind: &str) -> &'a Value {
    let found: Vec<_> = objects.iter().filter(|object| object["kind"] == kind).collect();
    assert_eq!(found.len(), 1, "objects of kind {kind}");
    found[0]
}

pub fn pod_spec<'a>(objects: &'a [Value], kind: &str) -> &'a Value {
    &only(objects, kind)["spec"]["template"]["spec"]
}

#[track_caller]
fn assert_forbidden<T: std::fmt::Debug>(outcome: kube::Result<T>, words: &str) {
    let refused = |status: &kube::core::Status| status.code == 403 && status.message.contains(words);
    assert!(matches!(&outcome, Err(kube::Error::Api(status)) if refused(status)), "{outcome:?}");
}

#[tokio::test]
async fn the_chart_passes_lint_and_has_the_version_and_the_crds_of_the_source() {
    let release = Release::new().await;
    release.helm.run("lint --strict deploy/chart").await.unwrap();
    let chart = documents(&release.helm.run("show chart deploy/chart").await.unwrap()).remove(0);
    assert_eq!([&chart["version"], &chart["appVersion"]], [env!("CARGO_PKG_VERSION"); 2]);

    let mut crds = documents(&fs::read_to_string(format!("{REPOSITORY}/crds/diskmoor.yaml")).unwrap());
    crds.iter_mut().for_each(|crd| crd["metadata"]["annotations"] = json!({"helm.sh/resource-policy": "keep"}));
    let mut rendered = release.render(json!({})).await;
    rendered.retain(|object| object["kind"] == "CustomResourceDefinition");
    assert!(rendered == crds, "the chart's CRDs are not those in crds/");
}

#[tokio::test]
async fn every_value_reaches_objects_that_the_api_server_accepts() {
    let release = Release::new().await;
    let pod = |part: &str| {
        json!({
            "priorityClassName": format!("{part}-priority"),
            "nodeSelector": {"pool": format!("{part}-pool")},
            "tolerations": [{"key": format!("{part}-taint"), "operator": "Exists"}],
            "resources": {"limits": {"cpu": format!("{}7m", part.len() * 11)}},
            "podAnnotations": {"note": format!("{part}: # {{note}}")},
            "podLabels": {"team": format!("{part}-team")},
            "extraArgs": [format!("--{part}-flag=a: #b")],
            "extraEnv": [{"name": "EXTRA", "value": format!("{part}-variable")}],
            "extraVolumes": [{"name": "extra", "secret": {"secretName": format!("{part}-secret")}}],
            "extraVolumeMounts": [{"name": "extra", "mountPath": format!("/{part}-mount")}],
        })
    };
    let mut values = json!({
        "image": {"repository": "registry.test:5000/dm", "tag": "1.10", "pullPolicy": "Never", "pullSecrets": ["pull"]},
        "driverName": release.rig.driver,
        "recordsNamespace": "kube-public",
        "allowInlineVolumes": true,
        "controller": pod("controller"),
        "node": pod("node"),
        "storageClasses": {"diskmoor-standard": null, "diskmoor-premium": null, "diskmoor-failover": null, "fast": {
            "parameters": {"diskIOPSReadWrite": 1_000_000, "enableBursting": true, "tags": "a=b: c"},
            "default": true, "reclaimPolicy": "Retain", "volumeBindingMode": "Immediate", "mountOptions": ["noatime"],
            "allowVolumeExpansion": false,
        }},
    });
    let client_id = "0a0a0a0a-0000-4000-8000-000000000000";
    values["controller"]["workloadIdentity"] = json!({"clientId": client_id});
    values["controller"]["leaseNamespace"] = json!("kube-node-lease");
    values["controller"]["replicas"] = json!(3);
    values["node"]["kubeletDir"] = json!("/srv/kubelet/");
    values["node"]["healthPort"] = json!(1234);
    let mut stored = Vec::new();
    for object in release.render(values).await {
        stored.push(release.dry_run(&object).await);
    }

    for (kind, part) in [("Deployment", "controller"), ("DaemonSet", "node")] {
        let template = only(&stored, kind)["spec"]["template"].to_string();
        let own = ["priority", "pool", "taint", "team", "flag=a: #b", "variable", "secret", "mount"];
        let own = own.map(|word| format!("{part}-{word}\""));
        let others = [format!("{part}: # {{note}}"), format!("{}7m", part.len() * 11), release.rig.driver.clone()];
        let shared = ["registry.test:5000/dm:1.10", "Never", r#"{"name":"pull"}"#, "--namespace=kube-public"];
        for text in own.iter().chain(&others).map(String::as_str).chain(shared) {
            assert!(template.contains(text), "{text} is not in {template}");
        }
    }
    let (controller, node) = (pod_spec(&stored, "Deployment"), pod_spec(&stored, "DaemonSet"));
    let (token, container) = (&controller["volumes"][0]["projected"]["sources"][0], &controller["containers"][0]);
    let folder = container["volumeMounts"][0]["mountPath"].as_str().unwrap();
    let file = format!("{folder}/{}", token["serviceAccountToken"]["path"].as_str().unwrap());
    assert_eq!(container["env"][1], json!({"name": "AZURE_CLIENT_ID", "value": client_id}));
    assert_eq!(container["env"][2], json!({"name": "AZURE_FEDERATED_TOKEN_FILE", "value": file}));
    assert_eq!(container["args"][3], "--leader-election-namespace=kube-node-lease");
    assert!(container["args"].as_array().unwrap().contains(&json!("--allow-inline-volumes")));
    assert_eq!(only(&stored, "Deployment")["spec"]["replicas"], 3);
    assert_eq!(node.to_string().matches("/srv/kubelet\"").count(), 3, "the flag, the mount and the volume");
    assert_eq!(node.to_string().matches(":1234").count(), 3, "the flag and two probes");

    let class = only(&stored, "StorageClass");
    assert_eq!(
        class["parameters"],
        json!({"diskIOPSReadWrite": "1000000", "enableBursting": "true", "tags": "a=b: c"})
    );
    let settings = ["provisioner", "reclaimPolicy", "volumeBindingMode", "mountOptions"].map(|field| &class[field]);
    assert_eq!(json!(settings), json!([release.rig.driver, "Retain", "Immediate", ["noatime"]]));
    assert_eq!(class["allowVolumeExpansion"], false);
    assert_eq!(class["metadata"]["annotations"]["storageclass.kubernetes.io/is-default-class"], "true");
}

#[tokio::test]
async fn on_cinder_the_driver_and_the_class_follow_and_only_the_controller_has_the_secret() {
    let release = Release::new().await;
    let cinder = json!({"secret": "own", "key": "clouds.yaml"});
    let mut stored = Vec::new();
    for object in release.render(json!({"cloud": "cinder", "cinder": cinder, "recordsNamespace": release.rig.id})).await
    {
        stored.push(release.dry_run(&object).await);
    }
    let names = [&only(&stored, "CSIDriver")["metadata"]["name"], &only(&stored, "StorageClass")["provisioner"]];
    assert_eq!(names, ["cinder.csi.openstack.org"; 2]);
    let (controller, node) = (pod_spec(&stored, "Deployment"), pod_spec(&stored, "DaemonSet"));
    let has = |pod: &Value, flag: &str| pod["containers"][0]["args"].as_array().unwrap().contains(&json!(flag));
    for flag in ["--cloud=cinder", "--driver-name=cinder.csi.openstack.org"] {
        assert!(has(controller, flag) && has(node, flag), "{flag}");
    }
    let folder = controller["containers"][0]["volumeMounts"][0]["mountPath"].as_str().unwrap();
    assert!(has(controller, &format!("--cloud-config={folder}/clouds.yaml")));
    assert_eq!(controller["volumes"][0]["secret"]["secretName"], "own");
    assert!(!node.to_string().contains("secret") && !json!(stored).to_string().contains("azure-cloud-provider"));
}

#[tokio::test]
async fn another_secret_the_hosts_network_and_the_nodes_labels_come_with_their_permissions() {
    let release = Release::new().await;
    let values = json!({
        "azure": {"secret": "own", "secretNamespace": "kube-public"},
        "controller": {"hostNetwork": true},
        "node": {"readLabels": true},
    });
    let objects = release.render(values).await;
    let pod = pod_spec(&objects, "Deployment");
    assert!(pod["hostNetwork"] == true && pod.to_string().contains("--cloud-config-secret-name=own"), "{pod}");
    let grants = |rule: Value, namespace: Value| {
        let in_namespace = objects.iter().filter(|object| object["metadata"]["namespace"] == namespace);
        in_namespace.filter_map(|role| role["rules"].as_array()).any(|rules| *rules == [rule.clone()])
    };
    let secret = json!({"apiGroups": [""], "resources": ["secrets"], "resourceNames": ["own"], "verbs": ["get"]});
    assert!(grants(secret, json!("kube-public")));
    assert!(grants(json!({"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]}), Value::Null));
}

#[tokio::test]
async fn monitoring_is_off_until_asked_for_and_then_finds_the_pods_and_has_the_shipped_files() {
    let release = Release::new().await;
    let plain = json!(release.render(json!({})).await).to_string();
    assert!(!plain.contains("monitoring.coreos.com") && !plain.contains("grafana") && !plain.contains("log-format"));

    let monitoring = json!({"podMonitor": true, "alerts": true, "dashboard": true, "labels": {"release": "ours"}});
    let objects = release.render(json!({"logFormat": "json", "monitoring": monitoring})).await;
    for kind in ["Deployment", "DaemonSet"] {
        assert!(pod_spec(&objects, kind)["containers"][0]["args"].to_string().contains("--log-format=json"), "{kind}");
    }
    let [rules, map] = ["PrometheusRule", "ConfigMap"].map(|kind| only(&objects, kind));
    assert_eq!([rules, map].map(|object| &object["metadata"]["labels"]["release"]), ["ours"; 2]);
    for kind in ["Deployment", "DaemonSet"] {
        let selector = &only(&objects, kind)["spec"]["selector"];
        let monitor = objects.iter().find(|it| it["kind"] == "PodMonitor" && it["spec"]["selector"] == *selector);
        let (monitor, container) = (monitor.expect(kind), &pod_spec(&objects, kind)["containers"][0]);
        let port = &container["ports"][0];
        assert_eq!(monitor["metadata"]["labels"]["release"], "ours");
        assert_eq!(monitor["spec"]["podMetricsEndpoints"][0]["port"], port["name"]);
        assert!(
            container["args"].to_string().contains(&format!("--http-endpoint=:{}", port["containerPort"])),
            "{kind}"
        );
    }
    assert!(plain.contains("--http-endpoint=127.0.0.1:"), "the plugins' metrics are exposed by default");
    let shipped = |name| fs::read_to_string(format!("{REPOSITORY}/deploy/chart/files/{name}")).unwrap();
    assert_eq!(rules["spec"], documents(&shipped("alerts.yaml"))[0]);
    let map = release.dry_run(map).await;
    assert!(map["data"]["diskmoor.json"] == shipped("dashboard.json"));
    assert_eq!(map["metadata"]["labels"]["grafana_dashboard"], "1");

    let linked = release.render(json!({"monitoring": {"alerts": true, "manualUrl": "https://example.com/a/"}})).await;
    let first = &only(&linked, "PrometheusRule")["spec"]["groups"][0]["rules"][0];
    assert_eq!(first["annotations"]["runbook_url"], "https://example.com/a/docs/guides/alerts.md#diskmoorabsent");
}

#[tokio::test]
async fn the_schema_refuses_unknown_keys_and_bad_values_by_name() {
    let release = Release::new().await;
    let values = json!({
        "imagee": {},
        "image": {"name": "x", "pullPolicy": "Sometimes", "tag": 1.10},
        "driverName": "Disk_CSI",
        "recordsNamespace": "a.b",
        "controller": {"replica": 2, "replicas": -1, "extraArgs": "--x", "workloadIdentity": {"clientId": "me"}},
        "node": {"hostNetwork": false, "kubeletDir": "var/lib", "podLabels": {"app.kubernetes.io/name": "x"}},
        "storageClasses": {"Bad_Name": {}, "fast": {"skuName": "Premium_LRS", "reclaimPolicy": "Recycle"}},
    });
    let said = release.helm.render("diskmoor", "kube-system", values).await.unwrap_err();
    let unknown = ["'imagee'", "'name'", "'replica'", "'hostNetwork'", "'skuName'", "'Bad_Name'", "kubernetes.io/name"];
    let bad =
        ["pullPolicy", "tag", "driverName", "recordsNamespace", "replicas", "extraArgs", "clientId", "kubeletDir"];
    for key in unknown.into_iter().chain(bad).chain(["reclaimPolicy"]) {
        assert!(said.contains(key), "{key} is not in {said}");
    }
}

#[tokio::test]
async fn the_api_server_accepts_the_examples_and_each_finds_its_storage_class() {
    let release = Release::new().await;
    let classes = |objects: &[Value]| -> Vec<String> {
        let classes = objects.iter().filter(|object| object["kind"] == "StorageClass");
        classes.map(|class| format!("\"storageClassName\":{}", class["metadata"]["name"])).collect()
    };
    let shipped = classes(&release.render(json!({})).await);
    let accounts = Api::<ServiceAccount>::namespaced(release.rig.client.clone(), &release.rig.id);
    release.rig.until("the default service account", async || accounts.get("default").await).await;
    for example in fs::read_dir(format!("{REPOSITORY}/deploy/examples")).unwrap() {
        let (objects, mut stored) = (documents(&fs::read_to_string(example.unwrap().path()).unwrap()), String::new());
        for object in &objects {
            stored += &release.dry_run(object).await.to_string();
        }
        let has_class = classes(&objects).iter().chain(&shipped).any(|class| stored.contains(class));
        assert_eq!(has_class, stored.contains("storageClassName\":\""), "{stored}");
    }
}

#[tokio::test]
async fn restricted_controllers_keep_to_a_node_each_and_roll_over_on_two_nodes() {
    let release = Release::new().await;
    let Rig { id, client, .. } = &release.rig;
    let restricted = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    patch(&release.rig.all::<Namespace>(), id, restricted).await;
    let join = async |name| {
        let labels = [("kubernetes.io/os".into(), "linux".into()), ("test".into(), id.clone())].into();
        let spec = NodeSpec { labels, ..NodeSpec::new(release.rig.name(name), "") };
        SimulatedNode::start(client.clone(), spec).await.unwrap()
    };
    let install = async |tag| {
        let values = json!({"image": {"tag": tag}, "controller": {"nodeSelector": {"test": id}}});
        release.install(&["ServiceAccount", "Deployment"], values).await;
    };
    let pods = Api::<Pod>::namespaced(client.clone(), id);
    let _first = join("a").await;
    install("old").await;
    let turned_away = async || Some(json!(pods.list(&Default::default()).await.unwrap().items).to_string());
    let turned_away = async || turned_away().await.filter(|pods| pods.contains("anti-affinity rules")).ok_or(());
    release.rig.until("the second replica to be kept from the first one's node", turned_away).await;

    let _second = join("b").await;
    let deployments = Api::<Deployment>::namespaced(client.clone(), id);
    for tag in ["old", "new"] {
        install(tag).await;
        let rolled_out = async || {
            let deployment = deployments.get(&release.name("controller")).await.unwrap();
            let status = deployment.status.unwrap_or_default();
            let done = [status.replicas, status.updated_replicas, status.ready_replicas] == [Some(2); 3];
            (done && status.observed_generation == deployment.metadata.generation).then_some(()).ok_or(status)
        };
        release.rig.until(&format!("the rollout of {tag}"), rolled_out).await;
    }
}

#[tokio::test]
async fn a_volume_lives_its_whole_life_with_the_charts_arguments_and_permissions() {
    let release = Release::new().await;
    release.install_permissions().await;
    let rig = &release.rig;
    let values =
        json!({"driverName": rig.driver, "recordsNamespace": rig.id, "controller": {"leaseNamespace": rig.id}});
    let objects = release.render(values).await;
    let args = pod_spec(&objects, "Deployment")["containers"][0]["args"].as_array().unwrap();
    let on_loopback = |arg: &str| arg.split_once("=:").map_or(arg.into(), |(flag, _)| format!("{flag}=127.0.0.1:0"));
    let args: Vec<_> = args.iter().map(|arg| on_loopback(arg.as_str().unwrap())).collect();
    let args: Vec<_> = args.iter().map(String::as_str).skip_while(|arg| *arg == "controller").collect();
    let (binary, kubeconfig) = (env!("CARGO_BIN_EXE_diskmoor"), release.kubeconfig("controller", None).await);
    let controller =
        ControllerProcess::start(binary, kubeconfig, rig.config.env(), &args, rig.dir.join("log")).unwrap();
    rig.logged(&controller, "leading").await;

    // A zone without room makes the controller edit the claim.
    let node = rig.node("a").await;
    let full = ArmError::new(409, "ZonalAllocationFailed", "full");
    rig.azure.inject(Fault::reject(full).on(CallKind::DiskWrite).once());
    let class = rig.class("class", json!({"volumeBindingMode": "WaitForFirstConsumer"})).await;
    let (claims, claim) = (rig.claims(), rig.claim("data", &class, json!({})).await);
    let (name, selected) = (claim.name_any(), "volume.kubernetes.io/selected-node");
    let select = json!({"metadata": {"annotations": {selected: node.name}}});
    patch(&claims, &name, select.clone()).await;
    let sent_back = async || claims.get(&name).await.unwrap().annotations().get(selected).cloned().map_or(Ok(()), Err);
    rig.until("the claim to be sent back to the scheduler", sent_back).await;
    patch(&claims, &name, select).await;
    let (_, disk) = rig.bound(&claim).await;

    let va = rig.publish(&disk, &node).await;
    rig.set_in_use(&node, &[&disk]).await;
    rig.delete(&disk.on(&node)).await;
    rig.blocked(&disk.on(&node), "Claimed").await;
    rig.set_in_use(&node, &[]).await;
    rig.delete_va(&va).await;
    rig.va_gone(&va).await;
    rig.delete_claim(&claim).await;
    rig.gone(&rig.all::<PersistentVolume>(), &disk.name).await;
    rig.no_volumes_left().await;
    assert!(!rig.azure.disk_exists(&disk));
    assert!(!controller.log().contains("forbidden"), "{}", controller.log());
}

#[tokio::test]
async fn a_node_may_read_attachments_and_write_reports_and_nothing_else() {
    let release = Release::new().await;
    release.install_permissions().await;
    let (rig, plugin) = (&release.rig, release.plugin(None).await);
    let allowed = async |namespace: &str| {
        let review = from_value(json!({"spec": {"namespace": namespace}})).unwrap();
        let review: SelfSubjectRulesReview = create(&Api::all(plugin.clone()), review).await;
        let mut allowed = BTreeSet::new();
        for rule in review.status.unwrap().resource_rules {
            // Every user may ask about itself.
            let resources = rule.resources.iter().flatten().filter(|resource| !resource.starts_with("selfsubject"));
            allowed.extend(resources.map(|resource| format!("{resource}: {}", rule.verbs.join(" "))));
        }
        Vec::from_iter(allowed)
    };
    let name = rig.request(&rig.disk("d"), &rig.node("a").await, Primary).await;
    let records = Api::<AzVolumeAttachment>::namespaced(plugin.clone(), &rig.id);
    rig.until("the role to apply", async || records.get(&name).await).await;
    let expected =
        ["azdrivernodes/status: patch", "azdrivernodes: get list watch create", "azvolumeattachments: get list watch"];
    assert_eq!(allowed(&rig.id).await, expected);
    assert_eq!(allowed("kube-system").await, [""; 0]);
}

#[tokio::test]
async fn a_node_writes_only_the_report_that_its_token_names() {
    let release = Release::new().await;
    release.install_permissions().await;
    let rig = &release.rig;
    let (own, other) = (rig.node("a").await.name, rig.node("b").await.name);
    let report = |name: &str, node: &str| -> AzDriverNode {
        from_value(json!({"metadata": {"name": name}, "spec": {"nodeName": node}})).unwrap()
    };
    let reports = |client| Api::<AzDriverNode>::namespaced(client, &rig.id);
    let (plugin, unbound) = (reports(release.plugin(Some(&own)).await), reports(release.plugin(None).await));
    let (post, params, only_own) = (PostParams::default(), PatchParams::default(), "may write only the AzDriverNode");
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    let refused = async || match unbound.create(&dry_run, &report(&own, &own)).await {
        Err(error) if error.to_string().contains("this token names no node") => Ok(()),
        outcome => Err(outcome),
    };
    rig.until("the policy to apply", refused).await;

    for (name, node) in [(&other, &other), (&other, &own), (&own, &other)] {
        assert_forbidden(plugin.create(&post, &report(name, node)).await, only_own);
    }
    create(&reports(rig.client.clone()), report(&other, &other)).await;
    create(&plugin, report(&own, &own)).await;
    let status = Patch::Merge(json!({"status": {"statusMessage": "hello"}}));
    plugin.patch_status(&own, &params, &status).await.unwrap();
    assert_forbidden(plugin.patch_status(&other, &params, &status).await, only_own);
    assert_forbidden(unbound.patch_status(&own, &params, &status).await, "names no node");
    let clearing = Patch::Merge(json!({"spec": {"fenced": null}}));
    assert_forbidden(plugin.patch(&own, &params, &clearing).await, "cannot patch resource");
}
