//! The CSIDriver, which says whether pods ask for disks through VolumeAttachments or directly.

use k8s_openapi::api::storage::v1::CSIDriver;

use super::{
    installation::Installation,
    line::{Line, Lines},
};

pub(super) async fn check(installation: &Installation<'_>) -> Lines {
    let name = &installation.setup.driver;
    let line = match installation.cluster.get::<CSIDriver>(None, name).await? {
        None => Line::warn(
            format!("CSIDriver {name} is missing, so Kubernetes may not apply a pod's fsGroup."),
            "Upgrade the chart to restore it. Uninstalling the upstream driver deletes it.",
        ),
        Some(driver) if installation.setup.node_plugin && driver.spec.attach_required == Some(false) => {
            Line::pass(format!("CSIDriver {name} is installed with attachRequired: false, which is direct attach."))
        }
        Some(_) => Line::pass(format!("CSIDriver {name} is installed.")),
    };
    Ok(vec![line])
}
