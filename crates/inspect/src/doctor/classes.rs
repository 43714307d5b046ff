//! Every class and PersistentVolume of the driver can be served. Nothing of diskmoor's has to be installed for this.

use diskmoor_api::keys;
use diskmoor_core::objects::{
    Pv, SnapshotClass, StorageClass,
    snapshot_api::{VolumeAttributesClass, VolumeSnapshotClass},
};
use diskmoor_types::{Attributes, Capabilities, CloudError, FILESYSTEMS};
use k8s_openapi::api::{core::v1::PersistentVolume, storage::v1 as storage};
use kube::ResourceExt;

use super::{
    installation::Installation,
    line::{Line, Lines, or_pass},
};
use crate::cluster::{Failure, Query};

/// One back end's checks.
struct Rules {
    storage_class: fn(&Attributes) -> Result<(), CloudError>,
    attributes_class: fn(&Attributes) -> Result<(), CloudError>,
    snapshot_class: fn(&Attributes) -> Result<(), CloudError>,
    volume_handle: fn(&str) -> Result<(), CloudError>,
}

const AZURE: Rules = {
    use diskmoor_cloud_azure::check::*;
    Rules { storage_class, attributes_class, snapshot_class, volume_handle }
};
const CINDER: Rules = {
    use diskmoor_cloud_cinder::check::*;
    Rules { storage_class, attributes_class, snapshot_class, volume_handle }
};

pub(super) async fn check(installation: &Installation<'_>) -> Lines {
    let (cluster, driver) = (installation.cluster, installation.setup.driver.as_str());
    let rules = match installation.setup.backend.as_str() {
        "csi" => return Ok(vec![Line::skip("The CSI driver judges its own classes.")]),
        backend if backend == "cinder" || driver == keys::CINDER_DRIVER => CINDER,
        _ => AZURE,
    };
    let refusal = |result: Result<(), CloudError>| result.err().map(|error| error.message);
    let storage_class = |object: storage::StorageClass| {
        let (name, class) = (object.name_any(), StorageClass::trim(object, driver, &Capabilities::BASIC)?);
        let cause = class.validation_error.or_else(|| refusal((rules.storage_class)(&class.parameters)))?;
        Some(format!("storageclass/{name}: {cause}"))
    };
    let attributes_class = |object: VolumeAttributesClass| {
        let cause = refusal((rules.attributes_class)(&object.parameters)).filter(|_| object.driver_name == driver)?;
        Some(format!("volumeattributesclass/{}: {cause}", object.name_any()))
    };
    let snapshot_class = |object: VolumeSnapshotClass| {
        let (name, class) = (object.name_any(), SnapshotClass::trim(object, driver, false)?);
        let cause = class.validation_error.or_else(|| refusal((rules.snapshot_class)(&class.parameters)))?;
        Some(format!("volumesnapshotclass/{name}: {cause}"))
    };
    let volume = |object: PersistentVolume| {
        let pv = Pv::trim(object, driver)?;
        let cause = (pv.source.validation_error.clone())
            .or_else(|| refusal((rules.volume_handle)(&pv.source.handle)))
            .or_else(|| unknown_filesystem(&pv))?;
        Some(format!("persistentvolume/{}: {cause}", pv.meta.name))
    };
    let if_served = |listed| match listed {
        Err(Failure::NotFound(_)) => Ok(Vec::new()),
        listed => listed,
    };
    let mut classes = cluster.gather(Query::default(), storage_class).await?;
    classes.extend(if_served(cluster.gather(Query::default(), attributes_class).await)?);
    classes.extend(if_served(cluster.gather(Query::default(), snapshot_class).await)?);
    let volumes = cluster.gather(Query::default(), volume).await?;

    let findings = [
        (
            classes,
            "diskmoor refuses these classes:",
            "Create each again, corrected. Its existing volumes keep working.",
        ),
        (
            volumes,
            "diskmoor cannot attach or mount these volumes:",
            "Correct each, or move its data to another volume.",
        ),
    ];
    let findings = findings.into_iter().filter(|(objects, ..)| !objects.is_empty());
    let lines = findings.map(|(objects, message, remedy)| Line::warn(message, remedy).listing(objects));
    or_pass(lines.collect(), "Every class and volume of this driver can be served.")
}

fn unknown_filesystem(pv: &Pv) -> Option<String> {
    let stated =
        pv.source.attributes.iter().find(|(key, value)| key.eq_ignore_ascii_case("fsType") && !value.is_empty());
    let name = stated.map(|(_, name)| name).or(pv.source.capability.fs_type.as_ref())?;
    let is_known = name.is_empty() || pv.source.capability.block || FILESYSTEMS.contains(&name.to_lowercase().as_str());
    (!is_known).then(|| format!("its fsType is {name:.40?}, and not one of {}", FILESYSTEMS.join(", ")))
}
