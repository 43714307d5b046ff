//! Waits for the CRDs. The upstream ones would drop the fields that keep a disk to one writer.

use std::time::Duration;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{Api, Client, ResourceExt};
use tokio::time::{sleep, timeout};
use tracing::{error, warn};

use super::error::{ApiError, call};

/// How long one read may take. It is short, so that a read that hangs in an outage does not delay the start after it.
const READ_TIMEOUT: Duration = Duration::from_secs(8);

pub(crate) async fn await_crds(client: &Client) {
    let api = Api::<CustomResourceDefinition>::all(client.clone());
    for wanted in diskmoor_api::crds() {
        let name = wanted.name_any();
        let mut reported = String::new();
        loop {
            let remedy = "run `diskmoor crds | kubectl apply -f -`";
            let obstacle = match timeout(READ_TIMEOUT, call(api.get_opt(&name))).await.unwrap_or(Err(ApiError::Timeout))
            {
                Ok(None) => format!("CRD {name} is not installed; {remedy}"),
                Ok(Some(installed)) => {
                    match status_fields(&wanted).find(|field| status_fields(&installed).all(|has| has != *field)) {
                        Some(field) => format!("CRD {name} is out of date, since it lacks status.{field}; {remedy}"),
                        None => break,
                    }
                }
                // Each status write is checked as well, so this is no reason to stop.
                Err(error) if error.has_code(403) => {
                    warn!(%error, "cannot check that the CRDs are current");
                    break;
                }
                Err(error) => format!("cannot reach the API server: {error}; check the kubeconfig"),
            };
            if obstacle != reported {
                error!("waiting: {obstacle}");
                reported = obstacle;
            }
            sleep(Duration::from_secs(1)).await;
        }
    }
}

fn status_fields(crd: &CustomResourceDefinition) -> impl Iterator<Item = &String> {
    let stored = crd.spec.versions.iter().filter(|version| version.storage);
    let status = stored
        .filter_map(|version| version.schema.as_ref()?.open_api_v3_schema.as_ref()?.properties.as_ref()?.get("status"));
    status.filter_map(|status| status.properties.as_ref()).flat_map(|fields| fields.keys())
}
