//! No pod depends on an inline volume while those are refused.

use diskmoor_api::keys;
use k8s_openapi::api::core::v1 as core;

use super::{
    installation::Installation,
    line::{Line, Lines},
};
use crate::{cluster::Query, facts::Pod, page::count};

pub(super) async fn check(installation: &Installation<'_>) -> Lines {
    if installation.setup.allow_inline_volumes {
        return Ok(vec![Line::skip("Inline volumes are allowed, so whoever may create a pod can mount any disk.")]);
    }
    if ![keys::AZURE_DRIVER, keys::CINDER_DRIVER].contains(&installation.setup.driver.as_str()) {
        return Ok(vec![Line::skip("Kubernetes passes inline volumes only to the clouds' own drivers.")]);
    }
    let user = |pod: core::Pod| {
        let pod = Pod::new(pod);
        let uses = pod.inline.iter().any(|(driver, _)| *driver == installation.setup.driver);
        (uses && !pod.has_ended()).then(|| pod.object.key())
    };
    let pods = installation.cluster.gather(Query::default(), user).await?;
    if pods.is_empty() {
        return Ok(vec![Line::pass("No pod has an inline volume of this driver.")]);
    }
    let message = format!(
        "Inline volumes are not allowed. Those that are attached keep working, but {} cannot be created again or moved:",
        count(pods.len(), "pod")
    );
    let remedy = "Give each disk a PersistentVolume and a claim. Or, if whoever may create a pod may mount any disk, \
                  set the chart's allowInlineVolumes=true, which passes --allow-inline-volumes.";
    Ok(vec![Line::warn(message, remedy).listing(pods)])
}
