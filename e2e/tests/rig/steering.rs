//! Turns on the webhook for one test's pods.

use std::net::SocketAddr;

use diskmoor_sandbox::{ControllerProcess, objects};
use k8s_openapi::api::{admissionregistration::v1::MutatingWebhookConfiguration, core::v1::Pod};
use kube::{
    ResourceExt,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::json;

use super::Rig;

impl Rig {
    /// The flag that has a controller serve the webhook on a free port.
    pub const WEBHOOK: &str = "--webhook-endpoint=127.0.0.1:0";

    /// Restarts the controller, and returns when the new one steers this test's pods.
    pub async fn restart_steering(&mut self, flags: &[&str]) {
        self.restart(&[flags, &[Self::WEBHOOK]].concat()).await;
        self.steer_through(self.controller.as_ref().unwrap()).await;
    }

    /// Points the API server at a controller that has [`Self::WEBHOOK`] and has not been called yet.
    pub async fn steer_through(&self, controller: &ControllerProcess) {
        let mut configuration = objects::steering(&self.driver, self.webhook_of(controller).await);
        let own = [("kubernetes.io/metadata.name".into(), self.id.clone())].into();
        let webhook = &mut configuration.webhooks.as_mut().unwrap()[0];
        webhook.namespace_selector.get_or_insert_default().match_labels = Some(own);
        // On a busy machine, the chart's time would now and then leave a pod unsteered.
        webhook.timeout_seconds = Some(10);
        let (api, params) = (self.all::<MutatingWebhookConfiguration>(), PatchParams::apply("test").force());
        api.patch(&configuration.name_any(), &params, &Patch::Apply(json!(configuration))).await.unwrap();
        self.until("the API server to call the webhook", async || {
            self.admit(&objects::pod(&self.id, "probe", &["none"], None)).await;
            Some(controller.log()).filter(|log| !log.contains("answered its first request")).map_or(Ok(()), Err)
        })
        .await;
    }

    pub async fn webhook_of(&self, controller: &ControllerProcess) -> SocketAddr {
        self.until("the webhook to listen", async || {
            let log = controller.log();
            let line = log.split_once("serving the webhook on ").and_then(|(_, rest)| rest.split_once('\n'));
            line.map(|(address, _)| address.parse().unwrap()).ok_or(log.clone())
        })
        .await
    }

    /// The pod as the API server would store it.
    pub async fn admit(&self, pod: &Pod) -> Pod {
        self.pods().create(&PostParams { dry_run: true, ..PostParams::default() }, pod).await.unwrap()
    }
}
