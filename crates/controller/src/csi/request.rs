//! Checks what a caller sends, and turns it into the core's terms.

use std::{collections::HashMap, time::Duration};

use diskmoor_cloud::Cloud;
use diskmoor_core::{
    names,
    objects::{PublishMode, reserved},
};
use diskmoor_csi::v1::{
    CapacityRange, TopologyRequirement, VolumeCapability,
    volume_capability::{AccessType, access_mode},
};
use diskmoor_types::{AccessMode, Attributes, DiskId, Topology};
use tonic::{Status, metadata::MetadataMap};

/// How long a call may take: a little less than the caller's deadline, so that it hears from us what the call waits
/// for.
pub(super) fn time_left(metadata: &MetadataMap) -> Option<Duration> {
    let text = metadata.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    let allowed = unit.checked_mul(count.parse().ok()?)?;
    Some(allowed - (allowed / 4).min(Duration::from_secs(1)))
}

pub(super) fn missing(field: &str) -> Status {
    Status::invalid_argument(format!("the request has no {field}"))
}

pub(super) fn required<'a>(field: &str, text: &'a str) -> Result<&'a str, Status> {
    if text.is_empty() { Err(missing(field)) } else { Ok(text) }
}

/// The disk with this id. To CSI an id has no syntax, so one that the back end cannot read is that of a volume which
/// does not exist.
pub(super) fn disk(cloud: &dyn Cloud, handle: &str) -> Result<DiskId, Status> {
    let handle = required("volume_id", handle)?;
    cloud.disk_id(handle).map_err(|error| Status::not_found(format!("no volume has this id: {error}")))
}

/// The cloud's name for a volume or snapshot. CSI allows any text of up to 128 bytes, and clouds do not. The sidecars'
/// names pass unchanged.
pub(super) fn name(text: &str) -> Result<String, Status> {
    required("name", text).map(names::label_value)
}

pub(super) fn capability(capability: &VolumeCapability) -> Result<diskmoor_types::VolumeCapability, Status> {
    let mode = capability.access_mode.unwrap_or_default().mode();
    if mode == access_mode::Mode::Unknown {
        return Err(missing("access_mode"));
    }
    let plain = diskmoor_types::VolumeCapability {
        access_mode: AccessMode::from_number(mode.into()),
        ..diskmoor_types::VolumeCapability::default()
    };
    Ok(match capability.access_type.as_ref().ok_or_else(|| missing("access_type"))? {
        AccessType::Block(_) => diskmoor_types::VolumeCapability { block: true, ..plain },
        AccessType::Mount(mount) => {
            let fs_type = Some(mount.fs_type.to_lowercase()).filter(|name| !name.is_empty());
            diskmoor_types::VolumeCapability { fs_type, mount_flags: mount.mount_flags.clone(), ..plain }
        }
    })
}

/// The request's capabilities, of which there has to be at least one.
pub(super) fn capabilities(capabilities: &[VolumeCapability]) -> Result<Vec<diskmoor_types::VolumeCapability>, Status> {
    if capabilities.is_empty() {
        Err(missing("volume_capabilities"))
    } else {
        capabilities.iter().map(capability).collect()
    }
}

pub(super) fn mode(capability: &diskmoor_types::VolumeCapability) -> PublishMode {
    PublishMode { access: capability.access_mode, block: capability.block }
}

/// The required bytes, and the limit.
pub(super) fn size(range: CapacityRange) -> Result<(i64, Option<i64>), Status> {
    let (required, limit) = (range.required_bytes, Some(range.limit_bytes).filter(|limit| *limit != 0));
    if required < 0 || limit.is_some_and(|limit| limit < required) {
        return Err(Status::invalid_argument("capacity_range is negative, or has a limit below required_bytes"));
    }
    Ok((required, limit))
}

/// The topologies that a disk may have, best first.
pub(super) fn topologies(requirement: Option<TopologyRequirement>) -> Vec<Topology> {
    let TopologyRequirement { preferred, requisite } = requirement.unwrap_or_default();
    let mut seen = std::collections::BTreeSet::new();
    let topologies = preferred.into_iter().chain(requisite).map(|topology| Topology::from_iter(topology.segments));
    topologies.filter(|topology| seen.insert(topology.clone())).collect()
}

/// The back end's parameters, and those that a sidecar adds about the objects behind the call.
pub(super) struct Parameters {
    pub(super) plain: Attributes,
    reserved: Attributes,
}

impl Parameters {
    pub(super) fn split(all: HashMap<String, String>) -> Self {
        let mut parameters = Self { plain: Attributes::new(), reserved: Attributes::new() };
        for (key, value) in all {
            match reserved::key(&key) {
                Some(own) => parameters.reserved.insert(own, value),
                None => parameters.plain.insert(key, value),
            };
        }
        parameters
    }

    /// The value of a sidecar's parameter, which is empty if the caller does not give it.
    pub(super) fn reserved(&self, key: &str) -> String {
        self.reserved.get(key).cloned().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_answer_is_due_before_the_callers_deadline_in_any_unit() {
        let millis = |text: &str| {
            let mut metadata = MetadataMap::new();
            metadata.insert("grpc-timeout", text.parse().unwrap());
            time_left(&metadata).map(|time_left| time_left.as_millis())
        };
        assert_eq!(["1H", "2M", "15S"].map(millis), [3_599_000, 119_000, 14_000].map(Some));
        assert_eq!(["400m", "400000u", "40000000n"].map(millis), [300, 300, 30].map(Some));
        assert_eq!(["", "S", "5", "-5S", "5s"].map(millis), [None; 5]);
    }
}
