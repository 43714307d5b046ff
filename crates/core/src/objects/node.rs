//! The Node and its CSINode.

use std::{fmt::Debug, net::IpAddr};

use diskmoor_api::keys;
use diskmoor_types::Attributes;
use k8s_openapi::api::{
    core::v1::{self as core, Taint},
    storage::v1::CSINode,
};

use super::{Resources, in_tree, meta::lookup};

/// The annotations with which `"true"` keeps the cluster autoscaler and Karpenter from removing a node.
pub const SCALE_DOWN_KEYS: [&str; 2] =
    ["cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt"];
/// The PreferNoSchedule taint on a node that the cluster autoscaler will remove in a few minutes.
const DELETION_CANDIDATE_TAINT: &str = "DeletionCandidateOfClusterAutoscaler";
const OUT_OF_SERVICE_TAINT: &str = "node.kubernetes.io/out-of-service";

/// A Node, with handles and ids still as text: only the back end can read them.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeFields {
    pub ready: bool,
    pub provider_id: Option<String>,
    /// The node's CSI id, from the annotation that the kubelet writes beside the CSINode.
    pub csi_id: Option<String>,
    pub boot_id: String,
    /// Where the node can be probed.
    pub address: Option<IpAddr>,
    /// `status.volumesInUse`, each with its handle if it is a volume of our driver.
    pub in_use: Vec<(String, Option<String>)>,
}

impl NodeFields {
    pub fn of(object: &core::Node, driver: &str) -> Self {
        let status = object.status.as_ref();
        let mut conditions = status.and_then(|status| status.conditions.as_ref()).into_iter().flatten();
        let csi_prefix = format!("kubernetes.io/csi/{driver}^");
        let in_use = status.and_then(|status| status.volumes_in_use.as_ref()).into_iter().flatten();
        let in_use = in_use.map(|name| {
            let in_tree = in_tree::plugin(driver).and_then(|plugin| name.strip_prefix(plugin.name)?.strip_prefix('/'));
            (name.clone(), name.strip_prefix(&csi_prefix).or(in_tree).map(Into::into))
        });
        let ids = lookup(&object.metadata.annotations, "csi.volume.kubernetes.io/nodeid");
        let addresses = status.and_then(|status| status.addresses.as_ref()).into_iter().flatten();
        let internal = addresses.filter(|it| it.type_ == "InternalIP").filter_map(|it| it.address.parse().ok());
        Self {
            address: internal.map(|address: IpAddr| address.to_canonical()).find(can_be_a_nodes),
            ready: conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True"),
            provider_id: object.spec.as_ref().and_then(|spec| spec.provider_id.clone()),
            csi_id: ids.and_then(|ids| k8s_openapi::serde_json::from_str::<Attributes>(ids).ok()?.remove(driver)),
            boot_id: status
                .and_then(|status| status.node_info.as_ref())
                .map(|it| it.boot_id.clone())
                .unwrap_or_default(),
            in_use: in_use.collect(),
        }
    }
}

/// A kubelet writes its own address, and must not be able to aim probes at the instance metadata or at a whole network.
fn can_be_a_nodes(address: &IpAddr) -> bool {
    let is_special = match address {
        IpAddr::V4(address) => address.is_link_local() || address.is_broadcast(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    !is_special && !address.is_unspecified() && !address.is_multicast()
}

/// What the scheduler and the autoscalers would see of a Node.
#[derive(Debug, Default, PartialEq)]
pub struct NodeScheduling {
    pub labels: Attributes,
    pub taints: Vec<Taint>,
    pub cordoned: bool,
    pub ready: bool,
    pub allocatable: Resources,
    /// The Node's annotations among [`SCALE_DOWN_KEYS`] and [`keys::HOLDS_REPLICAS`].
    pub scale_down: Attributes,
}

impl NodeScheduling {
    pub fn of(node: core::Node, ready: bool) -> Self {
        let spec = node.spec.unwrap_or_default();
        let mut scale_down = node.metadata.annotations.unwrap_or_default();
        scale_down.retain(|key, _| SCALE_DOWN_KEYS.contains(&key.as_str()) || key == keys::HOLDS_REPLICAS);
        Self {
            allocatable: Resources::of(node.status.as_ref().and_then(|status| status.allocatable.as_ref())),
            // Collected anew, since a map that has been emptied keeps its allocation.
            scale_down: scale_down.into_iter().collect(),
            labels: node.metadata.labels.unwrap_or_default(),
            taints: spec.taints.unwrap_or_default(),
            cordoned: spec.unschedulable == Some(true),
            ready,
        }
    }

    /// The taints that keep a new pod from the node, unless it tolerates them.
    pub fn barring_taints(&self) -> impl Iterator<Item = &Taint> {
        self.taints.iter().filter(|taint| taint.effect != "PreferNoSchedule")
    }

    pub fn is_fenced(&self) -> bool {
        self.taints.iter().any(|taint| taint.key == keys::FENCED_TAINT)
    }

    /// Whether the node is healthy, and has the taint of a fence only for a drill.
    pub fn is_drilled(&self) -> bool {
        self.taints.iter().any(|taint| taint.key == keys::DRILL)
    }

    /// Whether an operator has declared the node shut down.
    pub fn is_out_of_service(&self) -> bool {
        self.taints.iter().any(|taint| taint.key == OUT_OF_SERVICE_TAINT)
    }

    pub fn is_deletion_candidate(&self) -> bool {
        self.taints.iter().any(|taint| taint.key == DELETION_CANDIDATE_TAINT)
    }

    pub fn awaits_maintenance(&self) -> bool {
        self.taints.iter().any(|taint| taint.key == keys::MAINTENANCE_TAINT)
    }
}

/// How the driver's node plugin registered with its kubelet.
#[derive(Clone, Debug, PartialEq)]
pub struct Registration {
    pub node_id: String,
    pub topology_keys: Vec<String>,
    pub slots: Option<usize>,
}

impl Registration {
    pub fn trim(object: CSINode, driver: &str) -> Option<Self> {
        let entry = object.spec.drivers.into_iter().find(|entry| entry.name == driver)?;
        let slots = entry.allocatable.and_then(|room| room.count?.try_into().ok());
        Some(Self { slots, node_id: entry.node_id, topology_keys: entry.topology_keys.unwrap_or_default() })
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn a_node_is_probed_at_its_first_internal_address_that_a_node_can_have() {
        let address = |listed: &[(&str, &str)]| {
            let addresses: Value = listed.iter().map(|(kind, text)| json!({"type": kind, "address": text})).collect();
            let node = from_value(json!({"status": {"addresses": addresses}})).unwrap();
            NodeFields::of(&node, "driver").address.map(|address| address.to_string())
        };
        assert_eq!(address(&[("ExternalIP", "192.0.2.1"), ("InternalIP", "10.0.0.4")]).unwrap(), "10.0.0.4");
        for special in ["169.254.1.1", "::ffff:169.254.1.1", "fe80::1", "0.0.0.0", "224.0.0.1", "node-a"] {
            assert_eq!(address(&[("InternalIP", special)]), None, "{special}");
        }
    }
}
