//! The Kubernetes objects of one run. Its StorageClass owns all the others.

use std::path::Path;

use diskmoor_api::keys;
use k8s_openapi::api::core::v1::VolumeMount;
use serde_json::{Value, json};

use crate::{
    plan::Plan,
    protocol::{RENEWED_KEY, Side},
};

/// On each of a run's objects. Its value is the run's name.
pub(super) const RUN_LABEL: &str = "diskmoor.io/verify";
/// On the StorageClass: where the other objects are.
pub(super) const RUN_ANNOTATION: &str = "diskmoor.io/verify-run";
/// The parameters that would give the scratch disk another disk's name, or replicas.
const DROPPED_PARAMETERS: [&str; 2] = ["diskName", "maxMountReplicaCount"];
/// The plugin's flags that say how its node's devices are found.
const AGENT_FLAGS: [&str; 4] = ["cloud", "dev-root", "sys-root", "metadata-endpoint"];
/// No run has more steps than this that can each take the whole timeout.
const MOST_STEPS: u64 = 40;

/// A copy of the operator's class that deletes its disk, and has none of its annotations.
pub(super) fn class(plan: &Plan) -> Value {
    let mut parameters = plan.class.parameters.clone().unwrap_or_default();
    parameters.retain(|key, _| !DROPPED_PARAMETERS.iter().any(|dropped| key.trim().eq_ignore_ascii_case(dropped)));
    let name = &plan.run.name;
    json!({
        "metadata": {"name": name, "labels": {RUN_LABEL: name}, "annotations": {RUN_ANNOTATION: json!(plan.run).to_string()}},
        "provisioner": plan.run.driver,
        "parameters": parameters,
        "allowedTopologies": plan.class.allowed_topologies,
        "reclaimPolicy": "Delete",
        "volumeBindingMode": "WaitForFirstConsumer",
    })
}

pub(super) struct Objects<'a> {
    pub(super) plan: &'a Plan,
    pub(super) class_uid: String,
}

impl Objects<'_> {
    fn metadata(&self, name: &str) -> Value {
        let run = &self.plan.run.name;
        let owner =
            json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "name": run, "uid": self.class_uid});
        json!({"name": name, "labels": {RUN_LABEL: run}, "ownerReferences": [owner]})
    }

    pub(super) fn mailbox(&self, now: jiff::Timestamp) -> Value {
        json!({"metadata": self.metadata(&self.plan.run.name), "data": {RENEWED_KEY: now}})
    }

    pub(super) fn account(&self) -> Value {
        json!({"metadata": self.metadata(&self.plan.run.name)})
    }

    /// The agents may use the run's ConfigMap, and delete its StorageClass once the command has been killed.
    pub(super) fn cluster_role(&self) -> Value {
        let name = &self.plan.run.name;
        let rule = |group: &str, resource: &str, verbs: &[&str]| json!({"apiGroups": [group], "resources": [resource], "resourceNames": [name], "verbs": verbs});
        let rules =
            [rule("", "configmaps", &["get", "watch", "patch"]), rule("storage.k8s.io", "storageclasses", &["delete"])];
        json!({"metadata": self.metadata(name), "rules": rules})
    }

    pub(super) fn binding(&self) -> Value {
        let run = &self.plan.run;
        json!({
            "metadata": self.metadata(&run.name),
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": run.name},
            "subjects": [{"kind": "ServiceAccount", "name": run.name, "namespace": run.namespace}],
        })
    }

    /// The pod has the plugin's image and its view of the devices, and not the kubelet's folder.
    pub(super) fn pod(&self, side: Side) -> Value {
        let (run, node) = (&self.plan.run, self.plan.node(side));
        let mut args = vec![
            "verify-agent".to_owned(),
            format!("--run={}", run.name),
            format!("--namespace={}", run.namespace),
            format!("--side={}", side.name()),
        ];
        args.extend(AGENT_FLAGS.iter().filter_map(|flag| Some(format!("--{flag}={}", node.flags.get(flag)?))));

        let roots = [Some("/dev"), Some("/sys"), node.flags.get("dev-root"), node.flags.get("sys-root")];
        let is_needed =
            |mount: &&VolumeMount| roots.iter().flatten().any(|it| Path::new(it).starts_with(&mount.mount_path));
        let mounts = Vec::from_iter(node.container.volume_mounts.iter().flatten().filter(is_needed));
        let volumes = node.pod.volumes.iter().flatten().filter(|it| mounts.iter().any(|mount| mount.name == it.name));
        // A plugin that is started by `command` has its arguments there too.
        let program = node.container.command.as_ref().and_then(|command| command.get(..1));
        json!({
            "metadata": self.metadata(&run.name_for(side)),
            "spec": {
                "nodeName": node.name,
                "restartPolicy": "Never",
                "activeDeadlineSeconds": self.plan.timeout.as_secs() * MOST_STEPS,
                "serviceAccountName": run.name,
                "enableServiceLinks": false,
                "hostNetwork": node.pod.host_network,
                "imagePullSecrets": node.pod.image_pull_secrets,
                "tolerations": [{"operator": "Exists"}],
                "volumes": Vec::from_iter(volumes),
                "containers": [{
                    "name": "agent",
                    "image": node.container.image,
                    "imagePullPolicy": node.container.image_pull_policy,
                    "command": program,
                    "args": args,
                    "env": node.container.env,
                    "envFrom": node.container.env_from,
                    "securityContext": {"privileged": true, "runAsUser": 0, "runAsGroup": 0},
                    // The default is under /dev, which here is the host's.
                    "terminationMessagePath": "/run/termination-log",
                    "terminationMessagePolicy": "FallbackToLogsOnError",
                    "volumeMounts": mounts,
                }],
            },
        })
    }

    /// A shared disk's claim is multi-node, so that both nodes may write and the plugin leaves its reservation alone.
    pub(super) fn claim(&self) -> Value {
        let plan = self.plan;
        let mut metadata = self.metadata(&plan.run.name);
        metadata["annotations"] = json!({"volume.kubernetes.io/selected-node": plan.run.writer, keys::FAILOVER: "false", keys::REPLICAS: "0", keys::MAX_SHARES: "0"});
        json!({
            "metadata": metadata,
            "spec": {
                "storageClassName": plan.run.name,
                "accessModes": [if plan.shared { "ReadWriteMany" } else { "ReadWriteOnce" }],
                "volumeMode": "Block",
                "resources": {"requests": {"storage": format!("{}Gi", plan.size_gib)}},
            },
        })
    }

    /// `context` is the PersistentVolume's attributes, which decide such things as the host's caching.
    pub(super) fn record(&self, side: Side, handle: &str, context: &Value) -> Value {
        let run = &self.plan.run;
        let mut metadata = self.metadata(&run.name_for(side));
        metadata["labels"][keys::DRIVER_LABEL] = json!(run.driver);
        metadata["annotations"] = json!({keys::ATTACH_REQUEST: "diskmoor-verify"});
        let spec = json!({
            "volumeName": run.name,
            "volume_id": handle,
            "nodeName": self.plan.node(side).name,
            "volume_context": context,
            "role": "Primary",
        });
        json!({"metadata": metadata, "spec": spec})
    }
}
