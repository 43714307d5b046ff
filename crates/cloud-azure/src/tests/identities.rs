//! Signing in with each identity, finding the endpoints, and keeping secrets out of sight.

use std::sync::Arc;

use async_trait::async_trait;
use azure_core::http::{AsyncRawResponse, HttpClient, Request};
use base64::{Engine as _, engine::general_purpose::STANDARD};
use diskmoor_emulator::{CLIENT_ID, TENANT};
use futures::future::join_all;
use p12_keystore::Pkcs12Archive;

use super::*;
use crate::{Secret, config::endpoints::Endpoints, http, identity::transport::TokenTransport};

/// A throw-away RSA key, exported by `openssl pkcs12` with and without `-legacy`. The first has its issuer too.
const AES_P12: &[u8] = include_bytes!("../../testdata/aes.p12");
const LEGACY_P12: &[u8] = include_bytes!("../../testdata/legacy.p12");
const PASSWORD: &str = "test-only";

async fn test_cloud() -> TestCloud {
    TestCloud::new(Options::default()).await
}

/// Makes one call that needs a token.
async fn call(cloud: &AzureCloud) -> Result<(), CloudError> {
    let path =
        format!("/subscriptions/{}/resourceGroups/g/providers/Microsoft.Compute/disks/d", emulator::SUBSCRIPTION);
    cloud.disk(&DiskId::new(&path), Primary).await.map(drop)
}

async fn sign_in(test_cloud: &TestCloud, changes: Value) -> Result<(), CloudError> {
    call(&test_cloud.connect(changes).await.unwrap()).await
}

async fn error_text(test_cloud: &TestCloud, changes: Value) -> String {
    test_cloud.connect(changes).await.err().expect("it connected").to_string()
}

#[tokio::test]
async fn one_token_is_fetched_on_first_use_and_shared() {
    let test_cloud = test_cloud().await;
    for (tenant, path) in [("adfs", "/adfs/oauth2/token".to_owned()), (TENANT, format!("/{TENANT}/oauth2/v2.0/token"))]
    {
        let cloud = test_cloud.connect(json!({"tenantId": tenant})).await.unwrap();
        assert!(test_cloud.journal().is_empty());
        assert!(join_all((0..5).map(|_| call(&cloud))).await.iter().all(Result::is_ok));
        let sign_ins = test_cloud.drain_journal().into_iter().filter(|call| call.kind == CallKind::Token);
        assert_eq!(sign_ins.map(|call| call.path).collect::<Vec<_>>(), [path]);
    }
}

#[tokio::test]
async fn a_rejected_token_is_refreshed_once() {
    let rig = AttachFixture::new().await;
    let (vm, update) = (rig.read(&rig.vm).await, rig.attaching(&rig.disk, 0).await);
    rig.expire_tokens();
    rig.cloud.update(&vm, &update, Primary).await.unwrap();
    assert_eq!(rig.statuses(CallKind::VmUpdate), [401, 200]);

    let always = rig.inject(Fault::reject(ArmError::token_expired()).on(CallKind::Read));
    assert_eq!((call(&rig.cloud).await.unwrap_err().code, always.hits()), (Code::Unauthenticated, 2));
}

#[tokio::test]
async fn a_failed_renewal_stops_no_call_until_the_old_token_expires() {
    let rig = AttachFixture::new().await;
    call(&rig.cloud).await.unwrap();
    let outage = rig.inject(Fault::reject(ArmError::internal()).on(CallKind::Token));
    pass_time(3400).await;
    assert_eq!((call(&rig.cloud).await, call(&rig.cloud).await, outage.hits()), (Ok(()), Ok(()), 1));
    pass_time(300).await;
    let failures = join_all((0..5).map(|_| call(&rig.cloud))).await;
    assert!(failures.into_iter().all(|outcome| kind(outcome) == Some(ErrorKind::Retryable)));
    assert_eq!(outage.hits(), 2);
    outage.release();
    call(&rig.cloud).await.unwrap();
}

#[tokio::test]
async fn a_wrong_secret_is_named_as_the_cause_and_the_environment_overrides_it() {
    let mut test_cloud = test_cloud().await;
    let error = sign_in(&test_cloud, json!({"aadClientSecret": "hunter2"})).await.unwrap_err();
    assert_eq!((error.kind, error.code), (ErrorKind::Final, Code::Unauthenticated));
    assert!(error.message.contains("the secret is wrong") && error.message.contains("aadClientSecret"), "{error}");

    test_cloud.register_secret("from-env", "a&b=c+d é");
    test_cloud.env.client_id = Some("from-env".into());
    test_cloud.env.client_secret = Some(Secret::new("a&b=c+d é"));
    test_cloud.env.tenant_id = Some(TENANT.into());
    sign_in(&test_cloud, json!({"aadClientSecret": "hunter2", "tenantId": "wrong"})).await.unwrap();
}

#[tokio::test]
async fn workload_identity_comes_first_and_its_file_is_read_again_as_it_rotates() {
    let mut test_cloud = test_cloud().await;
    test_cloud.env.federated_token_file = Some(test_cloud.file("token", "first\n"));
    test_cloud.register_federated_token(CLIENT_ID, "first");
    let cloud = test_cloud.connect(json!({"tenantId": TENANT, "aadClientSecret": "wrong"})).await.unwrap();
    call(&cloud).await.unwrap();

    test_cloud.register_federated_token(CLIENT_ID, "second");
    test_cloud.expire_tokens();
    assert!(call(&cloud).await.unwrap_err().message.contains("federated credential"));
    let path = test_cloud.file("token", "second");
    call(&cloud).await.unwrap();

    test_cloud.env.federated_token_file = None;
    let from_file = json!({"useFederatedWorkloadIdentityExtension": true, "aadFederatedTokenFile": path});
    sign_in(&test_cloud, from_file.clone()).await.unwrap();
    std::fs::remove_file(path).unwrap();
    assert!(sign_in(&test_cloud, from_file).await.unwrap_err().message.contains("aadFederatedTokenFile"));
}

/// Sends the SDK's requests for the instance metadata service to the emulator.
#[derive(Debug)]
struct ToEmulator(TokenTransport, String);

#[async_trait]
impl HttpClient for ToEmulator {
    async fn execute_request(&self, request: &Request) -> azure_core::Result<AsyncRawResponse> {
        let mut request = request.clone();
        *request.url_mut() = format!("{}{}", self.1, request.path_and_query()).parse().unwrap();
        self.0.execute_request(&request).await
    }
}

#[tokio::test]
async fn a_managed_identity_is_chosen_by_client_id_by_resource_id_or_by_default() {
    let test_cloud = test_cloud().await;
    let resource_id = "/subscriptions/s/resourceGroups/g/providers/Microsoft.ManagedIdentity/userAssignedIdentities/i";
    test_cloud.register_managed_identity("kubelet", resource_id);
    let sign_in = async |id: &str| {
        let config = test_cloud.config(json!({"useManagedIdentityExtension": true, "userAssignedIdentityID": id}));
        let http = http::client(test_cloud.env.ssl_cert_file.as_deref()).unwrap();
        let endpoints = Endpoints::resolve(&config, &test_cloud.env, &http).await.unwrap();
        let route = |transport| Arc::new(ToEmulator(transport, test_cloud.url().to_owned())) as _;
        let cloud =
            AzureCloud::assemble(&config, &test_cloud.env, &endpoints, http, Authority::unlimited(), route).unwrap();
        assert!(cloud.uses_node_identity());
        call(&cloud).await
    };
    test_cloud.inject(Fault::reject(ArmError::new(410, "gone", "Updating.")).on(CallKind::Token).once());
    for id in ["", "kubelet", resource_id] {
        sign_in(id).await.unwrap();
    }
    let error = sign_in("stranger").await.unwrap_err();
    assert!(error.kind == ErrorKind::Final && error.message.contains("userAssignedIdentityID"), "{error:?}");
    assert_eq!(test_cloud.statuses(CallKind::Token), [410, 200, 200, 200, 400]);
}

fn pem(label: &str, der: &[u8]) -> String {
    format!("-----BEGIN {label}-----\r\n{}\r\n-----END {label}-----\r\n", STANDARD.encode(der))
}

#[tokio::test]
async fn a_certificate_signs_in_from_pkcs12_or_pem_and_a_bad_one_names_its_key() {
    let test_cloud = test_cloud().await;
    let archive = Pkcs12Archive::from_pkcs12(AES_P12, PASSWORD).unwrap();
    let [own, issuer] = [0, 1].map(|place| pem("CERTIFICATE", archive.certs[place].cert.as_der()));
    test_cloud.register_certificate(CLIENT_ID, archive.certs[0].cert.as_der()).unwrap();
    let key = archive.keys[0].key.as_der();
    // PKCS#8 puts 26 bytes before a PKCS#1 key of this size.
    let (pkcs8, pkcs1) = (pem("PRIVATE KEY", key), pem("RSA PRIVATE KEY", &key[26..]));
    let using = |content: &[u8], password: &str, tenant: &str| {
        let path = test_cloud.file("certificate", content);
        json!({"aadClientSecret": null, "aadClientCertPath": path, "aadClientCertPassword": password, "tenantId": tenant})
    };

    let (chain, key_first) = (format!("{issuer}{own}{pkcs8}"), format!("\u{feff}{pkcs1}{own}"));
    for (content, tenant) in
        [(AES_P12, TENANT), (LEGACY_P12, "adfs"), (chain.as_bytes(), TENANT), (key_first.as_bytes(), "adfs")]
    {
        sign_in(&test_cloud, using(content, PASSWORD, tenant)).await.unwrap();
    }

    let wrong = error_text(&test_cloud, using(AES_P12, "hunter2", TENANT)).await;
    assert!(wrong.contains("`aadClientCertPassword`") && !wrong.contains("hunter2"), "{wrong}");
    for (content, cause) in [(own, "no private key"), (issuer + &pkcs8, "no certificate"), ("junk".into(), "neither")] {
        let said = error_text(&test_cloud, using(content.as_bytes(), "", TENANT)).await;
        assert!(said.contains("`aadClientCertPath`") && said.contains(cause), "{said}");
    }
}

#[tokio::test]
async fn what_signing_in_lacks_is_named_before_any_call() {
    let test_cloud = test_cloud().await;
    for (changes, key) in [
        (json!({"tenantId": null}), "`tenantId`"),
        (json!({"tenantId": "../other"}), "`tenantId`"),
        (json!({"aadClientId": ""}), "`aadClientId`"),
        (json!({"aadClientSecret": null}), "`aadClientSecret`"),
        (json!({"useFederatedWorkloadIdentityExtension": true}), "`aadFederatedTokenFile`"),
    ] {
        let said = error_text(&test_cloud, changes).await;
        assert!(said.starts_with("azure.json: ") && said.contains(key), "{said}");
    }
    assert!(test_cloud.journal().is_empty());
}

#[tokio::test]
async fn a_resource_manager_endpoint_is_asked_for_the_others() {
    let mut test_cloud = test_cloud().await;
    test_cloud.env.environment_file = None;
    for cloud in ["AzureStackCloud", "AzurePublicCloud", "Ours", ""] {
        sign_in(&test_cloud, json!({"cloud": cloud, "resourceManagerEndpoint": test_cloud.url()})).await.unwrap();
    }
    assert_eq!(test_cloud.statuses(CallKind::Discovery), [200; 4]);
    let said = error_text(&test_cloud, json!({"resourceManagerEndpoint": format!("{}/typo", test_cloud.url())})).await;
    assert!(said.contains("`resourceManagerEndpoint`"), "{said}");
}

#[tokio::test]
async fn azure_stack_without_its_endpoints_is_an_error_and_not_public_azure() {
    let mut test_cloud = test_cloud().await;
    let partial = json!({"resourceManagerEndpoint": test_cloud.url(), "activeDirectoryEndpoint": test_cloud.url()});
    let plain = json!({"resourceManagerEndpoint": "http://127.0.0.1:1"});
    for (file, named) in [
        (None, "AZURE_ENVIRONMENT_FILEPATH"),
        (Some(test_cloud.folder.path().join("absent")), "AZURE_ENVIRONMENT_FILEPATH"),
        (Some(test_cloud.file("partial", partial.to_string())), "`tokenAudience`"),
        (Some(test_cloud.file("plain", plain.to_string())), "https://"),
    ] {
        test_cloud.env.environment_file = file;
        let said = error_text(&test_cloud, json!({})).await;
        assert!(said.contains(named), "{said}");
    }
    test_cloud.env.ssl_cert_file = Some(test_cloud.file("ca", "junk"));
    assert!(error_text(&test_cloud, json!({})).await.contains("SSL_CERT_FILE"));
}

#[tokio::test]
async fn no_secret_token_or_signature_reaches_a_log_or_an_error_at_any_level() {
    let mut test_cloud = test_cloud().await;
    let log = test_cloud.file("log", "");
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
    let writer = Arc::new(std::fs::OpenOptions::new().append(true).open(&log).unwrap());
    tracing::subscriber::set_global_default(subscriber.with_ansi(false).with_writer(writer).finish()).unwrap();

    let secret = test_cloud.client_secret();
    test_cloud.env.client_secret = Some(Secret::new(&secret));
    let mut shown = format!("{:?} {:?}", test_cloud.config(json!({"aadClientCertPassword": secret})), test_cloud.env);
    let rig = AttachFixture::on(test_cloud, json!({})).await;
    rig.inject(Fault::drop_request().on(CallKind::Poll).once());
    rig.attach_own().await.unwrap();
    let bearer = rig.cloud.inventory.arm.tokens.bearer().await.unwrap();
    shown += &format!("{bearer:?}");
    rig.expire_tokens();
    let echo = ArmError::new(400, "invalid_request", format!("AADSTS1: you sent {secret}"));
    rig.inject(Fault::reject(echo).on(CallKind::Token));
    shown += &format!("{:?}", call(&rig.cloud).await.unwrap_err());

    shown += &String::from_utf8_lossy(&std::fs::read(log).unwrap());
    assert!(shown.contains("/operations/") && shown.contains("oauth2/v2.0/token"), "the log is incomplete");
    for hidden in [&secret, bearer.to_str().unwrap().trim_start_matches("Bearer "), "&c="] {
        assert!(!shown.contains(hidden), "{hidden} is shown");
    }
}
