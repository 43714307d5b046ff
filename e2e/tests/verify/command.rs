//! Runs `diskmoor verify` in the background, and reads what it has found and left.

use std::{
    fmt::Debug,
    fs::{self, File},
    path::PathBuf,
    process::Stdio,
    sync::atomic::{AtomicU32, Ordering},
};

use diskmoor_api::keys;
use k8s_openapi::api::{
    core::v1::{ConfigMap, Node, PersistentVolume, ServiceAccount},
    rbac::v1::ClusterRoleBinding,
    storage::v1::StorageClass,
};
use kube::{Api, ResourceExt, api::ListParams};
use rustix::process::{Pid, Signal, kill_process};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::process::{Child, Command};

use super::nodes::Nodes;
use crate::rig::{Rig, operator::Run};

pub struct Verify<'a> {
    rig: &'a Rig,
    child: Child,
    out: PathBuf,
    err: PathBuf,
}

impl<'a> Verify<'a> {
    /// `flags` are split at spaces. Standard input is empty.
    pub fn start(rig: &'a Rig, nodes: &Nodes, class: &str, flags: &str) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let out = rig.dir.join(format!("verify-{}.out", NEXT.fetch_add(1, Ordering::Relaxed)));
        let (err, pair) = (out.with_extension("err"), format!("{},{}", nodes.writer.name, nodes.successor.name));
        let mut command = Command::new(env!("CARGO_BIN_EXE_diskmoor"));
        command.args(["verify", "--class", class, "--nodes", &pair]).args(flags.split_whitespace());
        command.env_clear().env("KUBECONFIG", rig.plane().kubeconfig()).kill_on_drop(true).stdin(Stdio::null());
        let child = command.stdout(File::create(&out).unwrap()).stderr(File::create(&err).unwrap()).spawn().unwrap();
        Self { rig, child, out, err }
    }

    pub async fn has_said(&self, text: &str) {
        let probe = async || {
            Some(fs::read_to_string(&self.err).unwrap()).filter(|said| !said.contains(text)).map_or(Ok(()), Err)
        };
        self.rig.until(&format!("verify to say {text:?}"), probe).await;
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.child.id().unwrap().cast_signed()).unwrap(), signal).unwrap();
    }

    /// The code is -1 after a signal has killed it.
    pub async fn end(mut self) -> Run {
        let probe = async || self.child.try_wait().unwrap().ok_or_else(|| fs::read_to_string(&self.err));
        let code = self.rig.until("verify to end", probe).await.code().unwrap_or(-1);
        Run { code, out: fs::read_to_string(self.out).unwrap(), err: fs::read_to_string(self.err).unwrap() }
    }
}

/// The checks of a JSON report that have this status.
pub fn with_status(run: &Run, status: &str) -> Vec<String> {
    let checks = run.json()["checks"].as_array().unwrap().clone();
    checks
        .iter()
        .filter(|entry| entry["status"] == status)
        .map(|entry| entry["check"].as_str().unwrap().into())
        .collect()
}

/// A check's last entry in a JSON report.
pub fn entry(run: &Run, check: &str) -> Value {
    run.json()["checks"].as_array().unwrap().iter().rfind(|entry| entry["check"] == check).unwrap().clone()
}

async fn of_runs<K: kube::Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned>(api: Api<K>) -> Vec<String> {
    let objects = api.list(&ListParams::default().labels("diskmoor.io/verify")).await.unwrap();
    objects.iter().map(|object| format!("{} {}", K::kind(&()), object.name_any())).collect()
}

/// Whatever a run has left in Kubernetes, as it stands now.
pub async fn leftovers(rig: &Rig, nodes: &Nodes) -> Vec<String> {
    let mut left = [
        of_runs(rig.pods()).await,
        of_runs(rig.claims()).await,
        of_runs(rig.records.clone()).await,
        of_runs(rig.own::<ConfigMap>()).await,
        of_runs(rig.own::<ServiceAccount>()).await,
    ]
    .concat();
    let labelled = ListParams::default().labels("diskmoor.io/verify");
    let is_own = |binding: &&ClusterRoleBinding| {
        binding.subjects.iter().flatten().any(|it| it.namespace.as_ref() == Some(&rig.id))
    };
    let bindings = rig.all::<ClusterRoleBinding>().list(&labelled).await.unwrap();
    left.extend(bindings.iter().filter(is_own).map(ResourceExt::name_any));
    let classes = rig.all::<StorageClass>().list(&labelled).await.unwrap();
    left.extend(classes.iter().filter(|class| class.provisioner == rig.driver).map(ResourceExt::name_any));
    let is_scratch = |volume: &&PersistentVolume| {
        let claim = volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref());
        claim.is_some_and(|claim| claim.namespace.as_ref() == Some(&rig.id))
    };
    let volumes = rig.all::<PersistentVolume>().list(&Default::default()).await.unwrap();
    left.extend(volumes.iter().filter(is_scratch).map(ResourceExt::name_any));
    for node in [&nodes.writer.name, &nodes.successor.name] {
        left.extend(rig.driver_nodes().get(node).await.unwrap().spec.fenced.iter().map(|entry| format!("{entry:?}")));
        let taints = rig.all::<Node>().get(node).await.unwrap().spec.unwrap().taints.unwrap_or_default();
        left.extend(taints.iter().filter(|taint| taint.key == keys::FENCED_TAINT).map(|taint| format!("{taint:?}")));
    }
    left
}
