//! From a volume's request and the upstream driver's StorageClass parameters to the body that Cinder takes. Makes no
//! call.

use std::collections::BTreeSet;

use diskmoor_types::{
    CINDER_ZONE_KEY, CloudError, Code, ContentSource, ErrorKind, FILESYSTEMS, VolumeRequest, VolumeSpec, label_value,
};
use serde_json::{Map, Value, json};

use crate::{
    ids::Id,
    models::{GIB, Volume},
};

/// The external-provisioner's names for what a volume is for.
pub(super) const PV_KEY: &str = "csi.storage.k8s.io/pv/name";
const CLAIM_KEY: &str = "csi.storage.k8s.io/pvc/name";
const NAMESPACE_KEY: &str = "csi.storage.k8s.io/pvc/namespace";
/// Cinder keeps a size in a 32-bit column.
const MOST_GIB: i64 = i32::MAX as i64;

pub(crate) struct DiskSpec<'a> {
    pub(super) request: &'a VolumeRequest,
    pub(super) multi_node: bool,
    gib: i64,
    volume_type: Option<&'a str>,
    zone: Option<&'a str>,
    /// The class has chosen the zone, and not the nodes' topology.
    is_zone_stated: bool,
    fs_type: Option<String>,
    replica_count: Option<u32>,
    /// The request's key, and its value.
    source: Option<(&'static str, Id)>,
    ignore_volume_zone: bool,
}

impl<'a> DiskSpec<'a> {
    pub(crate) fn of(request: &'a VolumeRequest, ignore_volume_zone: bool) -> Result<Self, CloudError> {
        let missing = |error| CloudError { code: Code::NotFound, ..error };
        let mut spec = Self {
            request,
            multi_node: request.access_modes.iter().any(|mode| mode.is_multi_node(true)),
            gib: gibibytes(request.required_bytes, request.limit_bytes)?,
            volume_type: None,
            zone: request.topology_requirement.iter().find_map(|place| place.get(CINDER_ZONE_KEY)).map(String::as_str),
            is_zone_stated: false,
            fs_type: None,
            replica_count: None,
            source: match &request.source {
                Some(ContentSource::Disk(handle)) => Some(("source_volid", Id::volume(handle).map_err(missing)?)),
                Some(ContentSource::Snapshot(handle)) => Some(("snapshot_id", Id::snapshot(handle).map_err(missing)?)),
                None => None,
            },
            ignore_volume_zone,
        };
        if spec.multi_node && !request.block {
            return Err(invalid("two nodes would corrupt one filesystem; use volumeMode: Block, or ReadWriteOnce"));
        }
        if let Some(key) = request.mutable_parameters.keys().next() {
            return Err(invalid(format!("parameter {key} cannot be changed on Cinder; use no VolumeAttributesClass")));
        }
        for (key, value) in &request.parameters {
            if request.parameters.iter().any(|other| other.0.eq_ignore_ascii_case(key) && other.1 != value) {
                return Err(invalid(format!("parameter {key} is given twice, in different case; keep one")));
            }
            spec.set(key, value.trim())?;
        }
        Ok(spec)
    }

    fn set(&mut self, key: &str, value: &'a str) -> Result<(), CloudError> {
        match key.to_lowercase().as_str() {
            "type" | "availability" | "fstype" | "maxmountreplicacount" if value.is_empty() => {}
            "type" => self.volume_type = Some(value),
            "availability" => (self.zone, self.is_zone_stated) = (Some(value), true),
            "fstype" => match value.to_lowercase() {
                known if FILESYSTEMS.contains(&known.as_str()) => self.fs_type = Some(known),
                _ => {
                    return Err(invalid(format!(
                        "parameter {key} is {value:?}; use one of {}",
                        FILESYSTEMS.join(", ")
                    )));
                }
            },
            "maxmountreplicacount" => {
                let unfit = |_| invalid(format!("parameter {key} is {value:?}; use a whole number"));
                self.replica_count = Some(value.parse().map_err(unfit)?);
            }
            // The upstream driver ignores any other key.
            _ => {}
        }
        Ok(())
    }

    /// Whether it is a copy that may be made in its source's zone.
    pub(super) fn may_follow_source(&self) -> bool {
        self.source.is_some() && !self.is_zone_stated
    }

    pub(super) fn fields(&self, cluster: &str) -> Value {
        let VolumeRequest { pv, claim_name, claim_namespace, .. } = self.request;
        let marks = [
            (PV_KEY, pv),
            (CLAIM_KEY, claim_name),
            (NAMESPACE_KEY, claim_namespace),
            (super::CLUSTER_KEY, &cluster.to_owned()),
        ];
        let marks = marks.into_iter().filter(|(_, value)| !value.is_empty());
        let metadata: Map<_, _> = marks.map(|(key, value)| (key.into(), json!(value))).collect();
        let mut volume = json!({"name": pv, "size": self.gib, "metadata": metadata});
        let chosen = [("volume_type", self.volume_type), ("availability_zone", self.zone)];
        for (key, value) in chosen {
            if let Some(value) = value.filter(|value| !value.is_empty()) {
                volume[key] = json!(value);
            }
        }
        if let Some((key, id)) = self.source {
            volume[key] = json!(id.to_string());
        }
        volume
    }

    pub(super) fn fits(&self, volume: &Volume) -> bool {
        let limit = self.request.limit_bytes.filter(|limit| *limit > 0).unwrap_or(i64::MAX);
        (self.request.required_bytes..=limit).contains(&volume.bytes())
            && volume.snapshot_id.or(volume.source_volid) == self.source.map(|(_, id)| id)
    }

    /// The volume as its PersistentVolume will describe it. Once the volume is made, its own zone counts: Cinder may
    /// fall back to another than was asked for.
    pub(crate) fn volume_spec(&self, made: Option<&Volume>) -> VolumeSpec {
        let zone = made.map_or(self.zone, |volume| volume.availability_zone.as_deref());
        // With ignore-volume-az the volume is for the nodes of every zone that the request allows.
        let allowed = self.request.topology_requirement.iter().filter_map(|topology| topology.get(CINDER_ZONE_KEY));
        let zones: BTreeSet<String> = match self.ignore_volume_zone {
            true => allowed.cloned().collect(),
            false => zone.filter(|zone| !zone.is_empty()).map(label_value).into_iter().collect(),
        };
        VolumeSpec {
            handle: made.map(|volume| volume.id.to_string()).unwrap_or_default(),
            bytes: made.map_or(self.gib * GIB, Volume::bytes),
            attributes: self.replica_count.iter().map(|it| ("maxMountReplicaCount".into(), it.to_string())).collect(),
            fs_type: self.fs_type.clone(),
            accessible_topology: zones.into_iter().map(|zone| [(CINDER_ZONE_KEY.into(), zone)].into()).collect(),
            copying: false,
            migrating: false,
        }
    }
}

/// Cinder's sizes are whole GiB.
pub(crate) fn gibibytes(required: i64, limit: Option<i64>) -> Result<i64, CloudError> {
    let message = if (0..=MOST_GIB * GIB).contains(&required) {
        let gib = ((required + GIB - 1) / GIB).max(1);
        match limit.filter(|limit| *limit != 0 && *limit < gib * GIB) {
            Some(limit) => {
                format!("the size rounds up to {gib} GiB, above the limit of {limit} bytes; raise the limit")
            }
            None => return Ok(gib),
        }
    } else {
        format!("no volume can have {required} bytes; ask for a size such as 10Gi")
    };
    Err(CloudError::new(ErrorKind::Final, Code::OutOfRange, message))
}

fn invalid(message: impl Into<String>) -> CloudError {
    CloudError::new(ErrorKind::Final, Code::InvalidArgument, message)
}
