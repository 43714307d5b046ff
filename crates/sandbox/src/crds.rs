//! Installs diskmoor's CRDs in a cluster.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
    runtime::wait::{Condition, conditions::is_crd_established},
};

const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// Creates or updates the CRDs, and returns once the API server serves them.
pub async fn install_crds(client: &Client) -> Result<()> {
    apply_crds(client, diskmoor_api::crds()).await
}

/// Installs any CRDs, and waits until they are served.
pub async fn apply_crds(client: &Client, crds: impl IntoIterator<Item = CustomResourceDefinition>) -> Result<()> {
    let api = Api::<CustomResourceDefinition>::all(client.clone());
    let params = PatchParams::apply("diskmoor-sandbox").force();
    for crd in crds {
        let name = crd.name_any();
        let install = async {
            let mut stored = api.patch(&name, &params, &Patch::Apply(&crd)).await?;
            while !is_crd_established().matches_object(Some(&stored)) {
                tokio::time::sleep(Duration::from_millis(50)).await;
                stored = api.get(&name).await?;
            }
            kube::Result::<()>::Ok(())
        };
        tokio::time::timeout(WAIT_TIMEOUT, install)
            .await
            .with_context(|| format!("CRD {name} is not Established after {WAIT_TIMEOUT:?}; see its conditions"))?
            .with_context(|| format!("cannot install CRD {name}"))?;
    }
    Ok(())
}
