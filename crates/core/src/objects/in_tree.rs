//! The volume plugins that were once part of Kubernetes, and whose objects it now hands to a CSI driver.

use diskmoor_api::keys;
use diskmoor_types::CINDER_ZONE_KEY;
use k8s_openapi::api::core::v1::Volume;

pub(crate) const ZONE_KEYS: [&str; 2] = ["failure-domain.beta.kubernetes.io/zone", "topology.kubernetes.io/zone"];

pub(crate) struct Plugin {
    /// The plugin's name as a provisioner, and at the start of an entry of `volumesInUse`.
    pub(crate) name: &'static str,
    driver: &'static str,
    zone_key: &'static str,
    /// A zone that is a bare number is a fault domain, which stands for no zone.
    fault_domains: bool,
}

const PLUGINS: &[Plugin] = &[
    Plugin {
        name: "kubernetes.io/azure-disk",
        driver: keys::AZURE_DRIVER,
        zone_key: "topology.disk.csi.azure.com/zone",
        fault_domains: true,
    },
    Plugin {
        name: "kubernetes.io/cinder",
        driver: keys::CINDER_DRIVER,
        zone_key: CINDER_ZONE_KEY,
        fault_domains: false,
    },
];

pub(crate) fn plugin(driver: &str) -> Option<&'static Plugin> {
    PLUGINS.iter().find(|plugin| plugin.driver == driver)
}

impl Plugin {
    /// The driver's topology key and value for one of the plugin's zones.
    pub(crate) fn zone(&self, zone: &str) -> (String, String) {
        let none = self.fault_domains && zone.parse::<u32>().is_ok();
        (self.zone_key.into(), if none { String::new() } else { zone.into() })
    }
}

/// The handle of a disk that is written into a pod.
pub(crate) fn inline_handle(volume: &Volume) -> Option<&str> {
    let azure = volume.azure_disk.as_ref().map(|disk| disk.disk_uri.as_str());
    azure.or(volume.cinder.as_ref().map(|volume| volume.volume_id.as_str()))
}
