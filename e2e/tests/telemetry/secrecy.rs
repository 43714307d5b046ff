//! Credentials of Azure and of Kubernetes. `cinder` and `csi_driver` have tests of the same name.

use std::{fs, os::unix::fs::PermissionsExt};

use diskmoor_emulator::{ArmError, CLIENT_ID, CallKind, Fault, Options};
use diskmoor_sandbox::ControllerProcess;
use serde_json::{Value, json};

use crate::rig::{Rig, helm::documents, secrecy::SecretWatch};

#[tokio::test]
async fn no_output_holds_a_secret_at_the_most_verbose_level() {
    let (mut rig, mut secret_watch) = (Rig::idle(Options::default()).await, SecretWatch::new().await);
    let (node, disk, secret) = (rig.node("a").await, rig.volume("d").await, rig.azure.client_secret());
    rig.azure.register_secret(CLIENT_ID, "another");
    let quoting = ArmError::new(400, "invalid_request", format!("cannot parse client_secret={secret}"));
    rig.azure.inject(Fault::reject(quoting).on(CallKind::Token).once());
    secret_watch.start(&mut rig, &[]).await;
    let va = rig.va(&disk, &node).await;
    rig.attach_error(&va, "aadClientSecret").await;
    rig.blocked(&disk.on(&node), "CloudUnreadable").await;
    rig.report_where(|report| report.access.cause.is_some()).await;
    secret_watch.look(&rig).await;

    rig.azure.register_secret(CLIENT_ID, &secret);
    secret_watch.start(&mut rig, &["--log-format=json"]).await;
    rig.va_attached(&va).await;
    secret_watch.look(&rig).await;
    rig.azure.expire_tokens();
    secret_watch.collector.received().refusing = true;
    rig.delete_va(&va).await;
    rig.va_gone(&va).await;
    rig.logged(rig.controller.as_ref().unwrap(), "spans are being dropped").await;

    let tokens = rig.azure.tokens();
    assert!(tokens.len() >= 2, "a token was to be refused and replaced");
    secret_watch.finish(&mut rig, "aadClientSecret", &[tokens, vec![secret]].concat()).await;
}

#[tokio::test]
async fn no_output_holds_a_secret_of_a_kubeconfig_that_does_not_work() {
    const SECRET: &str = "hunter2-of-the-cluster";
    let (rig, mut secret_watch) = (Rig::idle(Options::default()).await, SecretWatch::new().await);
    let plugin = |name: &str, script: &str| {
        let path = rig.dir.join(name);
        fs::write(&path, format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        let (version, env) = ("client.authentication.k8s.io/v1", json!([{"name": "PASSWORD", "value": SECRET}]));
        json!({"exec": {"apiVersion": version, "command": path, "args": [SECRET], "env": env, "interactiveMode": "Never"}})
    };
    let expired = json!({"status": {"token": SECRET, "expirationTimestamp": "2001-01-01T00:00:00Z"}});
    // It works for as many runs as it takes to make a client, and so fails at the first renewal.
    let expiring = format!(
        r#"echo >>"$0.runs"; [ "$(/usr/bin/wc -l <"$0.runs")" -gt 3 ] && echo "token: [$1" || echo '{expired}'"#
    );
    let users = [
        (json!({"token": SECRET}), "Unauthorized"),
        (json!({"username": "admin", "password": SECRET}), "cannot"),
        (json!({"token": [SECRET]}), "is not a kubeconfig"),
        (json!({"client-certificate-data": SECRET, "client-key-data": SECRET}), "kubeconfig"),
        (plugin("failing", r#"echo "$1"; echo "$1" >&2; exit 3"#), "credential plugin ended with exit status: 3"),
        (plugin("garbling", r#"echo "token: [$1""#), "credential plugin gave no usable credential"),
        (plugin("tiring", &expiring), "credential plugin gave no usable credential"),
    ];
    let mut kubeconfig: Value = documents(&fs::read_to_string(rig.plane().kubeconfig()).unwrap()).remove(0);
    for (index, (user, cause)) in users.into_iter().enumerate() {
        let (file, log) = (rig.dir.join(format!("kubeconfig-{index}")), rig.dir.join(format!("{index}.log")));
        kubeconfig["users"][0]["user"] = user;
        fs::write(&file, kubeconfig.to_string()).unwrap();
        let env = rig.config.env().into_iter().chain([("RUST_LOG", "trace".into())]);
        let flags = ["--driver-name", &rig.driver, "--namespace", &rig.id];
        let controller = ControllerProcess::start(env!("CARGO_BIN_EXE_diskmoor"), file, env, &flags, log).unwrap();
        rig.logged(&controller, cause).await;
        secret_watch.read_log(&controller);
    }
    secret_watch.assert_unseen(SECRET);
}
