//! The conditions for the benchmarks that only diskmoor can run: default flags, Azure's call limits and a kubelet's heartbeat.

use std::{
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use diskmoor_core::config::DEFAULT_FENCE_AFTER;
use diskmoor_emulator::{Profile, VmSpec};
use diskmoor_sandbox::{EmulatedVm, NodeSpec, PROBE_PORT, SimulatedNode, node_address};
use k8s_openapi::api::storage::v1::VolumeAttachment;

use crate::{
    feed::Feed,
    rig::{Node, Rig},
    short, stage,
};

/// The time between two heartbeats of a node.
pub fn heartbeat() -> Duration {
    Duration::from_secs(short::pick(10, 2))
}

/// How long the controller waits for a node that is silent and is not probed.
pub fn fence_after() -> Duration {
    short::pick(DEFAULT_FENCE_AFTER, short::FENCE_AFTER)
}

/// Starts a cluster whose controller serves the webhook, which nothing calls before [`steer`].
pub async fn start(profile: Profile) -> Rig {
    Rig::with(stage::exactly(profile), &flags().each_ref().map(String::as_str)).await
}

/// The controller's flags. The rig turns election off unless it is named.
pub fn flags() -> [String; 3] {
    ["--leader-election".into(), Rig::WEBHOOK.into(), format!("--probe-port={PROBE_PORT}")]
}

pub async fn steer(rig: &Rig) {
    rig.steer_through(rig.controller.as_ref().unwrap()).await;
}

/// A node that runs pods for as long as the first value lives.
pub async fn node(rig: &Rig, short: &str) -> (SimulatedNode, Node) {
    let (spec, node) = machine(rig, short);
    (SimulatedNode::start(rig.client.clone(), spec).await.unwrap(), node)
}

/// A node with an address, and a plugin that takes reservations.
pub struct ProbedNode {
    pub kubelet: Option<SimulatedNode>,
    pub node: Node,
    pub address: Ipv4Addr,
    pub spec: NodeSpec,
}

impl ProbedNode {
    pub async fn start(rig: &Rig, short: &str) -> Self {
        let ((spec, node), address) = (machine(rig, short), node_address());
        let vm = Some(EmulatedVm { world: rig.azure.world(), id: node.vm.id.clone() });
        let spec = NodeSpec { plugin_namespace: Some(rig.id.clone()), address: Some(address), vm, ..spec };
        Self {
            kubelet: Some(SimulatedNode::start(rig.client.clone(), spec.clone()).await.unwrap()),
            node,
            address,
            spec,
        }
    }
}

/// A node that only sends heartbeats.
pub async fn idle_node(rig: &Rig, short: &str) -> (SimulatedNode, Node) {
    let (spec, node) = machine(rig, short);
    (SimulatedNode::start_idle(rig.client.clone(), spec).await.unwrap(), node)
}

fn machine(rig: &Rig, short: &str) -> (NodeSpec, Node) {
    let vm = rig.azure.add_vm(VmSpec::standalone(rig.name(short)).custom_size("Standard_X64", 64));
    let node = Node { name: vm.computer_name.clone(), vm };
    (NodeSpec { heartbeat: heartbeat(), ..rig.live_spec(&node) }, node)
}

pub async fn attachments(rig: &Rig) -> Feed<VolumeAttachment> {
    Feed::open(rig.all(), Default::default()).await
}

pub async fn attached(feed: &mut Feed<VolumeAttachment>, name: &str) -> Instant {
    let is_it = |it: VolumeAttachment| (it.metadata.name.as_deref() == Some(name) && it.status?.attached).then_some(());
    feed.applied(&format!("{name} to be attached"), is_it).await.0
}
