//! Direct mode, in which pods ask for the disk themselves.

use std::sync::Arc;

use super::{NODES, World, cluster};
use crate::objects::{ClaimRef, Meta, Pod};

/// A pod on the node that has the disk's claim.
pub(crate) fn pod_on(node: &str, meta: Meta) -> Arc<Pod> {
    let meta = Meta { name: format!("ns/pod-{node}"), ..meta };
    Pod { meta, node: node.into(), claims: vec!["ns/data".into()], ..Pod::default() }.into()
}

impl World {
    /// The same world in direct mode, with a claim that is bound to the disk.
    pub(crate) fn direct(mut self) -> Self {
        self.pv().claim = Some(ClaimRef { namespace: "ns".into(), name: "data".into(), uid: "claim".into() });
        (self.disk.is_direct, self.disk.node_infos) = (true, cluster::nodes(&NODES));
        self
    }

    pub(crate) fn bind_pod(&mut self, node: &str) {
        let meta = self.new_meta(Meta::default());
        self.disk.pods.push(pod_on(node, meta));
    }

    /// The API server no longer has the node's pod, whatever its kubelet is doing.
    pub(crate) fn remove_pod(&mut self, node: &str) {
        self.disk.pods.retain(|pod| pod.node != node);
    }
}
