//! The region and zone of a new disk, and the nodes that can then reach it.

use diskmoor_types::{CloudError, Code, ErrorKind, Topology};

use super::parameters::Parameters;
use crate::config::region;

/// `<region>-<number>`, or empty on a node in no zone.
const ZONE_KEY: &str = "topology.disk.csi.azure.com/zone";
/// Kubernetes' own zone label, under which a node in no zone has its fault domain's number.
const STANDARD_ZONE_KEY: &str = "topology.kubernetes.io/zone";
const REGION_KEY: &str = "topology.kubernetes.io/region";

pub(super) struct Placement {
    pub(super) region: String,
    /// The zone's number.
    pub(super) zone: Option<u8>,
    pub(super) accessible_topology: Vec<Topology>,
}

impl Placement {
    /// `home` is the cluster's region, if the configuration states it.
    pub(super) fn choose(
        topologies: &[Topology],
        parameters: &Parameters,
        home: Option<&str>,
        zone_redundant: bool,
    ) -> Result<Self, CloudError> {
        let stated = parameters.location()?;
        let usable = |topology: &&Topology| match (&stated, region_of(topology)) {
            (Some(stated), Some(region)) => *stated == region,
            _ => true,
        };
        let topology = topologies.iter().find(usable);
        let Some(region) = stated.or_else(|| topology.and_then(region_of)).or(home.map(str::to_owned)) else {
            let message = "the new disk's region is not known; set location in azure.json or in the StorageClass";
            return Err(CloudError::new(ErrorKind::Final, Code::FailedPrecondition, message));
        };

        let zone = topology.and_then(zone_of).map(|(_, number)| number).filter(|_| !zone_redundant);
        let zones = if zone_redundant { vec![Some(1), Some(2), Some(3), Some(4), None] } else { vec![zone] };
        let label = |zone: Option<u8>| zone.map(|number| format!("{region}-{number}")).unwrap_or_default();
        let accessible_topology = zones.into_iter().map(|zone| [(ZONE_KEY.to_owned(), label(zone))].into()).collect();
        Ok(Self { region, zone, accessible_topology })
    }
}

fn zone_of(topology: &Topology) -> Option<(String, u8)> {
    [ZONE_KEY, STANDARD_ZONE_KEY].iter().find_map(|key| {
        let (name, number) = topology.get(*key)?.rsplit_once('-')?;
        Some((region(name)?, number.parse().ok()?))
    })
}

fn region_of(topology: &Topology) -> Option<String> {
    zone_of(topology).map(|(region, _)| region).or_else(|| region(topology.get(REGION_KEY)?))
}

/// The topology of the nodes in a zone.
pub(super) fn in_zone(region: &str, zone: &str) -> Topology {
    [(ZONE_KEY.to_owned(), format!("{region}-{zone}"))].into()
}
