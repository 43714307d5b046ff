//! The API server knows where to send new pods for steering, and whom to trust there.

use diskmoor_core::names;
use k8s_openapi::api::{
    admissionregistration::v1::{MutatingWebhookConfiguration, ServiceReference},
    discovery::v1::EndpointSlice,
};

use super::{
    installation::Installation,
    line::{Line, Lines, or_pass},
};
use crate::cluster::{Failure, Query};

pub(super) async fn check(installation: &Installation<'_>) -> Lines {
    let name = names::steering(&installation.setup.driver);
    let configuration = installation.cluster.get::<MutatingWebhookConfiguration>(None, &name).await?;
    let webhook = configuration.and_then(|configuration| configuration.webhooks?.into_iter().next());
    let object = format!("MutatingWebhookConfiguration {name}");
    let webhook = match (webhook, installation.setup.webhook) {
        (Some(webhook), true) => webhook,
        (None, false) => return Ok(vec![Line::skip("Steering is off.")]),
        (None, true) => {
            let message = format!("{object} is missing, so pods are not steered to their disks.");
            return Ok(vec![Line::fail(message, "Upgrade the chart to restore it, or set steering=false.")]);
        }
        (Some(_), false) => {
            let message = format!("{object} exists, but the controller does not serve it, so new pods may be delayed.");
            return Ok(vec![Line::warn(message, "Give the controller --webhook-endpoint, or delete the object.")]);
        }
    };
    let mut faults = Vec::new();
    if webhook.client_config.ca_bundle.is_none_or(|bundle| bundle.0.is_empty()) {
        faults.push(Line::fail(
            format!("{object} has no caBundle, so pods are not steered to their disks."),
            "A running controller writes it. See its log, and have whatever syncs the chart leave that field alone.",
        ));
    }
    if let Some(service) = &webhook.client_config.service
        && !has_endpoint(installation, service).await?
    {
        let ServiceReference { namespace, name, .. } = service;
        let message = format!("Service {namespace}/{name} has no ready endpoint, so pods are not steered.");
        let line = Line::fail(message, "It has to exist, and to select a controller that is ready:");
        faults.push(line.by(installation.kubectl(&["-n", namespace, "describe", "service", name])));
    }
    if webhook.failure_policy.as_deref() != Some("Ignore") {
        let message = format!("{object} refuses every pod with a claim while no controller answers.");
        faults.push(Line::warn(message, "Set its failurePolicy to Ignore."));
    }
    or_pass(faults, "The steering webhook is registered, with a certificate and an address.")
}

async fn has_endpoint(installation: &Installation<'_>, service: &ServiceReference) -> Result<bool, Failure> {
    let is_its = |slice: EndpointSlice| {
        (slice.metadata.labels.as_ref()?.get("kubernetes.io/service-name")? == &service.name).then_some(slice.endpoints)
    };
    let slices = installation.cluster.gather(Query::within(&service.namespace), is_its).await?;
    Ok(slices.iter().flatten().any(|endpoint| endpoint.conditions.as_ref().and_then(|it| it.ready) != Some(false)))
}
