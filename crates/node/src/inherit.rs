//! Lists as staged the volumes that the upstream plugin mounted, going by the kubelet's own files.

use std::{fs, path::Path};

use serde::Deserialize;

use crate::{
    Settings,
    error::Result,
    mounts::{Mount, Table},
    platform::Platform,
    released::ReleasedEpochs,
    staged_volume::StagedVolume,
    staged_volumes::StagedVolumes,
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct VolumeData {
    driver_name: String,
    volume_handle: String,
}

pub fn inherit(
    staged_volumes: &StagedVolumes,
    released: &ReleasedEpochs,
    settings: &Settings,
    platform: &dyn Platform,
) -> Result<()> {
    let kubelet = fs::canonicalize(&settings.kubelet_dir).unwrap_or_else(|_| settings.kubelet_dir.clone());
    let csi = kubelet.join("plugins/kubernetes.io/csi");
    for mount in Table::read()?.below(&csi) {
        let Some(data) = describe(mount, &csi).filter(|data| data.driver_name == settings.driver) else { continue };
        let disk = platform.disk_id(&data.volume_handle);
        let found = match mount.bound_device() {
            Some(bound) => StagedVolume::of_bind(disk.as_str(), mount, &bound, &settings.host),
            None => StagedVolume::new(disk.as_str(), None, &mount.device, Some(&mount.path)),
        };
        // Our list of staged volumes outlasts a handback, and the other plugin may have mounted an epoch that ours had
        // released.
        let known = staged_volumes.get(&disk)?.filter(|known| !known.is_replaced_by(&found));
        if known.as_ref().is_none_or(StagedVolume::is_without_epoch) {
            released.forget(&disk)?;
        }
        if known.is_none() {
            staged_volumes.put(&found)?;
        }
    }
    Ok(())
}

/// A filesystem is staged at `…/globalmount`, and a device is bound at `volumeDevices/publish/PV/POD`.
fn describe(mount: &Mount, csi: &Path) -> Option<VolumeData> {
    let folder = match mount.path.strip_prefix(csi.join("volumeDevices/publish")) {
        Ok(rest) => csi.join("volumeDevices").join(rest.parent()?).join("data"),
        Err(_) => mount.path.parent().filter(|_| mount.path.ends_with("globalmount"))?.into(),
    };
    serde_json::from_slice(&fs::read(folder.join("vol_data.json")).ok()?).ok()
}
