//! Installs the chart as a user would. Its values differ from a real cluster's only in pointing at the emulator.

use std::{env, fs, path::Path};

use anyhow::{Context, Result, ensure};
use diskmoor_api::keys::AZURE_DRIVER;
use serde_json::{Value, json};

use super::{Cluster, manifests, node::DEVICE_LINKS};

pub const NAMESPACE: &str = "kube-system";

pub fn install(cluster: &Cluster) -> Result<()> {
    let files = cluster.azure.write_config(cluster.dir.join("azure"))?;
    let secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "azure-cloud-provider"},
        "stringData": {"cloud-config": fs::read_to_string(files.azure_json)?},
    });
    let emulator = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "emulator"},
        "data": {"ca.crt": cluster.azure.ca_pem(), "environment.json": fs::read_to_string(files.environment)?},
    });
    cluster
        .kubectl(&format!("create --namespace {NAMESPACE} --filename -"))
        .input(format!("{secret}{emulator}"))
        .run()?;

    let helm = cluster.client("helm", &format!("install --namespace {NAMESPACE} --values - diskmoor"));
    helm.arg(manifests::deploy_dir().join("chart")).input(values(cluster)?).run().map(drop)
}

/// Sets the mode and one more flag of the plugin, and waits until the plugins run with it.
pub fn upgrade(cluster: &Cluster, is_direct: bool, plugin_flag: Option<&str>) -> Result<()> {
    let mut values = values(cluster)?;
    values["attachRequired"] = (!is_direct).into();
    values["node"]["extraArgs"].as_array_mut().context("the plugin has no flags")?.extend(plugin_flag.map(Value::from));
    let helm = cluster.client("helm", &format!("upgrade --namespace {NAMESPACE} --values - diskmoor"));
    helm.arg(manifests::deploy_dir().join("chart")).input(values).run()?;
    cluster.kubectl(&format!("rollout status --namespace {NAMESPACE} daemonset/diskmoor-node")).run()?;
    cluster.settle()
}

/// Goes back to the values that the chart was installed with.
pub fn restore(cluster: &Cluster) -> Result<()> {
    upgrade(cluster, is_installed_direct(), None)
}

/// `run --direct` installs the chart with direct attach.
pub fn is_installed_direct() -> bool {
    env::var_os("PRIVILEGED_DIRECT").is_some()
}

fn values(cluster: &Cluster) -> Result<Value> {
    // The kubelet puts each node's name in.
    let metadata = cluster.azure.metadata_url("$(NODE_NAME)").context("the emulator serves no metadata")?;
    Ok(json!({
        "image": image(),
        "attachRequired": !is_installed_direct(),
        "controller": {
            "extraEnv": [
                {"name": "SSL_CERT_FILE", "value": "/emulator/ca.crt"},
                {"name": "AZURE_ENVIRONMENT_FILEPATH", "value": "/emulator/environment.json"},
            ],
            "extraVolumes": [{"name": "emulator", "configMap": {"name": "emulator"}}],
            "extraVolumeMounts": [{"name": "emulator", "mountPath": "/emulator"}],
        },
        "node": node_values(&metadata, DEVICE_LINKS.as_ref(), ""),
    }))
}

fn image() -> Value {
    json!({"repository": "localhost/diskmoor", "tag": "e2e", "pullPolicy": "Never"})
}

/// The plugin takes `folder` in the node's `links` for its `/dev`.
pub fn node_values(metadata: &str, links: &Path, folder: &str) -> Value {
    json!({
        // An empty sysfs, so that the plugin can neither find nor rescan the machine's own disks.
        "extraArgs": [
            format!("--metadata-endpoint={metadata}"),
            format!("--dev-root=/vm/dev/{folder}"),
            "--sys-root=/vm/sys",
        ],
        "extraVolumes": [
            {"name": "vm-dev", "hostPath": {"path": links, "type": "Directory"}},
            {"name": "vm-sys", "emptyDir": {}},
        ],
        "extraVolumeMounts": [
            {"name": "vm-dev", "mountPath": "/vm/dev"},
            {"name": "vm-sys", "mountPath": "/vm/sys"},
        ],
    })
}

/// A second release, in a new namespace.
pub fn install_beside(cluster: &Cluster, namespace: &str, secret: &Value, mut values: Value) -> Result<()> {
    (values["image"], values["crds"]) = (image(), json!({"install": false}));
    values["attachRequired"] = (!is_installed_direct()).into();
    let helm = cluster.client("helm", &format!("template --no-hooks --namespace {namespace} --values - {namespace}"));
    let objects = helm.arg(manifests::deploy_dir().join("chart")).input(values).run()?;
    cluster.kubectl(&format!("create namespace {namespace}")).run()?;
    cluster.kubectl(&format!("create --namespace {namespace} --filename -")).input(secret).run()?;
    cluster.kubectl("create --filename -").input(objects).run().map(drop)
}

pub fn check_ready(cluster: &Cluster) -> Result<()> {
    let read = |what: &str, path: &str| {
        cluster.kubectl(&format!("get {what} --namespace {NAMESPACE}")).arg(format!("--output=jsonpath={path}")).run()
    };
    let drivers = read("csinodes", "{.items[*].spec.drivers[*].name}")?;
    ensure!(drivers.matches(AZURE_DRIVER).count() == 3, "the kubelets know these plugins: {drivers:?}");
    let ready = read("deployments,daemonsets", "{.items[*].status['readyReplicas', 'numberReady']}")?;
    ensure!(ready == "2 3", "ready controllers and plugins: {ready:?}");
    Ok(())
}
