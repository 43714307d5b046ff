//! The Secrets that are passed to a driver.

use kube::ResourceExt;
use serde_json::json;
use tonic::Code;

use super::{
    ScriptedDriver,
    script::{PUBLISH, Rpc::*, ScriptedFault},
};
use crate::rig::secrecy::SecretWatch;

#[tokio::test]
async fn no_output_holds_a_secret_at_the_most_verbose_level() {
    let mut stage = ScriptedDriver::idle(&[CreateDeleteVolume, PublishUnpublishVolume]).await;
    let (mut secret_watch, mut parameters, mut secrets) = (SecretWatch::new().await, json!({}), Vec::new());
    for (purpose, method) in [("provisioner", "CreateVolume"), ("controller-publish", PUBLISH)] {
        parameters[format!("csi.storage.k8s.io/{purpose}-secret-name")] = json!(purpose);
        parameters[format!("csi.storage.k8s.io/{purpose}-secret-namespace")] = json!(stage.id);
        let password = stage.secret(purpose).await.remove("password").unwrap();
        stage.csi.play(method, ScriptedFault::Refuse(Code::Unauthenticated, format!("bad login admin:{password}")));
        secrets.push(password);
    }
    stage.csi.start();
    let address = format!("--csi-address={}", stage.csi.socket().display());
    secret_watch.start(&mut stage.rig, &["--cloud=csi", &address]).await;

    let class = stage.class("class", json!({"parameters": parameters})).await;
    let claim = stage.claim("data", &class, json!({})).await;
    stage.event_saying(&claim.name_any(), "ProvisioningFailed", "bad login").await;
    secret_watch.look(&stage).await;
    let ((_, disk), node) = (stage.bound(&claim).await, stage.host("a").await);
    // The failure stays in the statuses for as long as the next try hangs.
    stage.csi.play(PUBLISH, ScriptedFault::HangAfter);
    let va = stage.va(&disk, &node).await;
    stage.attach_error(&va, "bad login").await;
    secret_watch.look(&stage).await;
    stage.eventually("the second try", || stage.csi.count(PUBLISH) == 2).await;

    secret_watch.start(&mut stage.rig, &["--cloud=csi", &address, "--log-format=json"]).await;
    stage.va_where(&va, |status| status.attached.then_some(())).await;
    stage.detached(&va).await;
    secret_watch.finish(&mut stage.rig, "bad login admin:***", &secrets).await;
}
