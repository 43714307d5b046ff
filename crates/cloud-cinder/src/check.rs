//! Whether a class's parameters can be served, judged with no configuration and no call.

use diskmoor_types::{Attributes, CloudError, SnapshotRequest, VolumeRequest};

use crate::{ids::Id, provision::DiskSpec, snapshots};

pub fn storage_class(parameters: &Attributes) -> Result<(), CloudError> {
    DiskSpec::of(&VolumeRequest { parameters: parameters.clone(), ..VolumeRequest::default() }, false).map(drop)
}

pub fn attributes_class(parameters: &Attributes) -> Result<(), CloudError> {
    DiskSpec::of(&VolumeRequest { mutable_parameters: parameters.clone(), ..VolumeRequest::default() }, false).map(drop)
}

pub fn snapshot_class(parameters: &Attributes) -> Result<(), CloudError> {
    snapshots::force(&SnapshotRequest { parameters: parameters.clone(), ..SnapshotRequest::default() }).map(drop)
}

pub fn volume_handle(handle: &str) -> Result<(), CloudError> {
    Id::volume(handle).map(drop)
}
