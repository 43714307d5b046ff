//! `sandbox up --stuck-pod`: two pods on two nodes that want one disk, as something for `explain` to explain.

use std::time::Duration;

use anyhow::{Context, Result};
use diskmoor_sandbox::{Home, connect, objects};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, runtime::wait};

const CLAIM: &str = "data-3";
const HOLDER: &str = "holder";
pub const STUCK: &str = "stuck";
/// The slowest profile takes two minutes to attach.
const WAIT_TIMEOUT: Duration = Duration::from_secs(300);

/// Returns when the second pod waits for the disk that the first has.
pub async fn arrange(home: &Home) -> Result<()> {
    let pods = Api::<Pod>::default_namespaced(connect(&home.path().join(Home::KUBECONFIG)).await?);
    // From an earlier call. It may have the disk by now, and then a new holder would be the one to wait.
    if let Some(uid) = pods.get_opt(STUCK).await?.and_then(|pod| pod.metadata.uid) {
        pods.delete(STUCK, &Default::default()).await?;
        until(&pods, STUCK, wait::conditions::is_deleted(&uid)).await?;
    }
    let pod = |name, node| objects::pod("default", name, &[CLAIM], Some(node));
    if pods.get_opt(HOLDER).await?.is_none() {
        pods.create(&Default::default(), &pod(HOLDER, "node-a")).await?;
    }
    until(&pods, HOLDER, wait::conditions::is_pod_running()).await?;
    pods.create(&Default::default(), &pod(STUCK, "node-b")).await?;
    Ok(())
}

async fn until(pods: &Api<Pod>, name: &str, condition: impl wait::Condition<Pod>) -> Result<()> {
    let outcome = tokio::time::timeout(WAIT_TIMEOUT, wait::await_condition(pods.clone(), name, condition)).await;
    outcome.with_context(|| format!("gave up waiting for pod {name}; `diskmoor explain pod/{name}` says why"))??;
    Ok(())
}
