//! What the kubelet is told of this node: its id, its topology and its slots.

use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, ResourceExt};
use tracing::warn;

use crate::{
    Settings,
    error::{Error, Result},
    platform::NodeInfo,
    volumes::Volumes,
};

#[derive(Clone, Debug, Default)]
pub struct NodeInfoOptions {
    /// Overrides the platform's slot count.
    pub max_volumes: Option<u32>,
    /// How many of the platform's slots are kept for disks that are no volumes.
    pub reserved_slots: u32,
    /// The Node's labels are read before the instance metadata, and not only when that fails.
    pub prefer_labels: bool,
    /// The node is reported as in no zone.
    pub without_zone: bool,
    /// The node is reported with no topology at all.
    pub without_topology: bool,
    /// Segments that are reported beside the zone.
    pub additional_topology: Vec<(String, String)>,
}

pub async fn read(client: &Client, settings: &Settings, volumes: &Volumes) -> Result<NodeInfo> {
    let platform = &volumes.platform;
    let of_labels = async || {
        let node = Api::<Node>::all(client.clone()).get(&settings.node).await;
        let node = node.inspect_err(|error| warn!(%error, "cannot read this Node's labels")).ok()?;
        platform.node_info_of_labels(node.labels())
    };
    let preferred = if settings.node_info.prefer_labels { of_labels().await } else { None };
    let mut info = match preferred {
        Some(info) => info,
        None => match platform.node_info().await {
            Err(error @ Error::Metadata(_)) => of_labels().await.ok_or(error)?,
            info => info?,
        },
    };
    if let Some(size) = &info.vm_size {
        info.slots = volumes.vm_size.slots(&volumes.report, size, info.slots).await;
    }
    Ok(settings.node_info.apply(info, platform.zone_key()))
}

impl NodeInfoOptions {
    fn apply(&self, info: NodeInfo, zone_key: &str) -> NodeInfo {
        // In CSI a count of 0 means that there is no limit.
        let slots = self.max_volumes.unwrap_or(info.slots.saturating_sub(self.reserved_slots).max(1));
        let mut topology =
            if self.without_zone { [(zone_key.to_owned(), String::new())].into() } else { info.topology };
        topology.extend(self.additional_topology.iter().cloned());
        topology.retain(|_, _| !self.without_topology);
        NodeInfo { topology, slots, ..info }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reserved_slots_come_off_the_sizes_count_but_not_off_a_stated_one() {
        let apply = |options: NodeInfoOptions| {
            let topology = [("zone".into(), "z-1".into()), ("other".into(), "z-1".into())].into();
            options.apply(NodeInfo { id: None, topology, slots: 8, vm_size: None }, "zone")
        };
        let reserving = |reserved_slots| NodeInfoOptions { reserved_slots, ..NodeInfoOptions::default() };
        assert_eq!([0, 3, 9].map(|count| apply(reserving(count)).slots), [8, 5, 1]);
        assert_eq!(apply(NodeInfoOptions { max_volumes: Some(20), ..reserving(3) }).slots, 20);
        assert_eq!(
            apply(NodeInfoOptions { without_zone: true, ..reserving(0) }).topology,
            [("zone".into(), String::new())].into()
        );
        let racked = NodeInfoOptions { additional_topology: vec![("rack".into(), "7".into())], ..reserving(0) };
        assert_eq!(Vec::from_iter(apply(racked.clone()).topology.into_values()), ["z-1", "7", "z-1"]);
        assert_eq!(apply(NodeInfoOptions { without_topology: true, ..racked }).topology, [].into());
    }
}
