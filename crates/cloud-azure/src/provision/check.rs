//! Whether a class's parameters can be served, judged with no configuration and no call.

use diskmoor_types::{Attributes, CloudError, SnapshotRequest, VolumeRequest};

use super::{
    parameters::{OVERRIDES, Parameters},
    snapshot::Request,
    spec::{Defaults, spec},
};
use crate::{config::endpoints::Dialect, resource::Group};

fn any_group() -> Group {
    Group { subscription: "any".into(), name: "any".into() }
}

pub fn storage_class(parameters: &Attributes) -> Result<(), CloudError> {
    let mut group = any_group();
    // The class may name the cluster's own subscription, which needs no resource group.
    if let Some((_, stated)) = parameters.iter().find(|(key, _)| key.eq_ignore_ascii_case("subscriptionID")) {
        group.subscription = stated.to_lowercase();
    }
    let home = Defaults { group, region: Some("any".into()), extended_location: None, dialect: Dialect::Azure };
    spec(&VolumeRequest { pv: "pv".into(), parameters: parameters.clone(), ..VolumeRequest::default() }, &home)
        .map(drop)
}

/// Checks the keys alone: whether a value fits depends on the disk.
pub fn attributes_class(parameters: &Attributes) -> Result<(), CloudError> {
    Parameters::read(OVERRIDES, parameters).map(drop)
}

pub fn snapshot_class(parameters: &Attributes) -> Result<(), CloudError> {
    let (source, known) = (any_group().path("disks/any"), Some(any_group().path("snapshots/any")));
    let request = SnapshotRequest { source, known, parameters: parameters.clone(), ..SnapshotRequest::default() };
    Request::new(&request, Dialect::Azure).map(drop)
}

pub fn volume_handle(handle: &str) -> Result<(), CloudError> {
    crate::resource::DiskRef::parse(handle).map(drop)
}
