//! From an order and the upstream driver's StorageClass parameters to the request for a volume. Makes no call.

use diskmoor_core::{
    cloud::{CloudError, Code, ErrorKind},
    names::CINDER_ZONE_KEY,
    order::{Blueprint, Order, Original},
    trim,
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

pub(crate) struct Design<'a> {
    pub(super) order: &'a Order,
    pub(super) multi_node: bool,
    gib: i64,
    volume_type: Option<&'a str>,
    zone: Option<&'a str>,
    fs_type: Option<String>,
    replica_count: Option<u32>,
    /// The request's key, and its value.
    source: Option<(&'static str, Id)>,
    ignore_volume_zone: bool,
}

impl<'a> Design<'a> {
    pub(crate) fn of(order: &'a Order, ignore_volume_zone: bool) -> Result<Self, CloudError> {
        let missing = |error| CloudError { code: Code::NotFound, ..error };
        let mut design = Self {
            order,
            multi_node: order.access_modes.iter().any(|&mode| trim::is_multi_node(mode, true)),
            gib: gibibytes(order.required_bytes, order.limit_bytes)?,
            volume_type: None,
            zone: order.places.iter().find_map(|place| place.get(CINDER_ZONE_KEY)).map(String::as_str),
            fs_type: None,
            replica_count: None,
            source: match &order.source {
                Some(Original::Disk(handle)) => Some(("source_volid", Id::volume(handle).map_err(missing)?)),
                Some(Original::Snapshot(handle)) => Some(("snapshot_id", Id::snapshot(handle).map_err(missing)?)),
                None => None,
            },
            ignore_volume_zone,
        };
        if design.multi_node && !order.block {
            return Err(invalid("two nodes would corrupt one filesystem; use volumeMode: Block, or ReadWriteOnce"));
        }
        if let Some(key) = order.mutable_parameters.keys().next() {
            return Err(invalid(format!("parameter {key} cannot be changed on Cinder; use no VolumeAttributesClass")));
        }
        for (key, value) in &order.parameters {
            if order.parameters.iter().any(|other| other.0.eq_ignore_ascii_case(key) && other.1 != value) {
                return Err(invalid(format!("parameter {key} is given twice, in different case; keep one")));
            }
            design.set(key, value.trim())?;
        }
        Ok(design)
    }

    fn set(&mut self, key: &str, value: &'a str) -> Result<(), CloudError> {
        match key.to_lowercase().as_str() {
            "type" | "availability" | "fstype" | "maxmountreplicacount" if value.is_empty() => {}
            "type" => self.volume_type = Some(value),
            "availability" => self.zone = Some(value),
            "fstype" => match value.to_lowercase() {
                known if known == "ext4" || known == "xfs" => self.fs_type = Some(known),
                _ => return Err(invalid(format!("parameter {key} is {value:?}; use ext4 or xfs"))),
            },
            "maxmountreplicacount" => {
                let unfit = |_| invalid(format!("parameter {key} is {value:?}; use a whole number"));
                self.replica_count = Some(value.parse().map_err(unfit)?);
            }
            _ => {
                return Err(invalid(format!(
                    "parameter {key} is not supported on Cinder; use type, availability, fsType or maxMountReplicaCount"
                )));
            }
        }
        Ok(())
    }

    pub(super) fn fields(&self) -> Value {
        let Order { pv, claim_name, claim_namespace, .. } = self.order;
        let marks = [(PV_KEY, pv), (CLAIM_KEY, claim_name), (NAMESPACE_KEY, claim_namespace)];
        let marks = marks.into_iter().filter(|(_, value)| !value.is_empty());
        let metadata: Map<_, _> = marks.map(|(key, value)| (key.into(), json!(value))).collect();
        let mut volume = json!({"name": pv, "size": self.gib, "metadata": metadata});
        let chosen = [("volume_type", self.volume_type), ("availability_zone", self.zone)];
        for (key, value) in chosen {
            value.filter(|value| !value.is_empty()).inspect(|value| volume[key] = json!(value));
        }
        if let Some((key, id)) = self.source {
            volume[key] = json!(id.to_string());
        }
        volume
    }

    pub(super) fn fits(&self, volume: &Volume) -> bool {
        let limit = self.order.limit_bytes.filter(|limit| *limit > 0).unwrap_or(i64::MAX);
        (self.order.required_bytes..=limit).contains(&volume.bytes())
            && volume.snapshot_id.or(volume.source_volid) == self.source.map(|(_, id)| id)
    }

    /// Once the volume is made, its own zone counts: Cinder may fall back to another than was asked for.
    pub(crate) fn blueprint(&self, made: Option<&Volume>) -> Blueprint {
        let zone = made.map_or(self.zone, |volume| volume.availability_zone.as_deref());
        let zone = zone.filter(|zone| !zone.is_empty() && !self.ignore_volume_zone);
        Blueprint {
            handle: made.map(|volume| volume.id.to_string()).unwrap_or_default(),
            bytes: made.map_or(self.gib * GIB, Volume::bytes),
            attributes: self.replica_count.iter().map(|it| ("maxMountReplicaCount".into(), it.to_string())).collect(),
            fs_type: self.fs_type.clone(),
            reach: zone.iter().map(|&zone| [(CINDER_ZONE_KEY.into(), zone.into())].into()).collect(),
            copying: false,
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
