//! Getting and using tokens.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::{digest, rand::SystemRandom, signature};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, pem::PemObject};

use super::*;

const CLIENT_PEM: &[u8] = include_bytes!("../../testdata/client.pem");
const JWT_BEARER: (&str, &str) = ("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer");

fn token_url() -> String {
    format!("{URL}/{TENANT}/oauth2/v2.0/token")
}

impl TestService {
    /// `fields` add to those of a good request, or replace them.
    fn ask_token(&self, url: &str, fields: &[(&str, &str)]) -> Reply {
        let scope = format!("{URL}//.default openid offline_access profile");
        let usual = [("grant_type", "client_credentials"), ("client_id", CLIENT_ID), ("scope", &scope)];
        let form =
            url::form_urlencoded::Serializer::new(String::new()).extend_pairs(usual).extend_pairs(fields).finish();
        self.raw("POST", url, &[], &form)
    }

    fn read_with(&self, granted: &Reply) -> Reply {
        let bearer = format!("Bearer {}", granted.at("/access_token").as_str().unwrap());
        self.raw("GET", &versioned(&in_group("disks")), &[("authorization", &bearer)], "")
    }
}

#[test]
fn the_adfs_flow_gives_a_token_with_its_times_as_strings() {
    let rig = TestService::new();
    let found = rig.raw("GET", "/adfs/.well-known/openid-configuration", &[], "");
    assert_eq!(found.at("/issuer"), format!("{URL}/adfs"));
    let secret = rig.client_secret();
    let fields = [("client_secret", &*secret), ("scope", ""), ("resource", URL)];
    let granted = rig.ask_token(found.at("/token_endpoint").as_str().unwrap(), &fields);
    assert_eq!((granted.at("/expires_in"), granted.at("/resource")), (json!("3600"), json!(URL)));
    assert_eq!(rig.read_with(&granted).status, 200);

    let journal = format!("{:?}", rig.journal());
    assert!(journal.contains("Token") && !journal.contains(&secret));
    assert!(!journal.contains(granted.at("/access_token").as_str().unwrap()));
}

#[test]
fn a_wrong_secret_client_tenant_or_scope_gets_no_token() {
    let rig = TestService::new();
    let secret = rig.client_secret();
    let ask = |field| rig.ask_token(&token_url(), &[("client_secret", &secret), field]);
    ask(("client_secret", "wrong")).assert_error(401, "invalid_client", "AADSTS7000215");
    ask(("client_id", "stranger")).assert_error(400, "unauthorized_client", "stranger");
    ask(("scope", URL)).assert_error(400, "invalid_scope", "/.default");
    ask(("scope", "api://other/.default")).assert_error(400, "invalid_resource", "api://other");
    ask(("grant_type", "password")).assert_error(400, "unsupported_grant_type", "");
    rig.ask_token("/other/oauth2/v2.0/token", &[("client_secret", &secret)]).assert_error(
        400,
        "invalid_request",
        "other",
    );
    assert_eq!(ask(("claims", "{}")).at("/expires_in"), 3600);
}

#[test]
fn arm_refuses_a_missing_unknown_or_expired_token() {
    let rig = TestService::new();
    let disks = versioned(&in_group("disks"));
    rig.raw("GET", &disks, &[], "").assert_error(401, "AuthenticationFailed", "");
    rig.raw("GET", &disks, &[("authorization", "Bearer made-up")], "").assert_error(
        401,
        "InvalidAuthenticationToken",
        "",
    );

    let ask = || rig.ask_token(&token_url(), &[("client_secret", &rig.client_secret())]);
    let old = ask();
    rig.wait(3600.0);
    let new = ask();
    rig.read_with(&old).assert_error(401, "ExpiredAuthenticationToken", "");
    assert_eq!(rig.read_with(&new).status, 200);
    rig.expire_tokens();
    assert_eq!((rig.read_with(&new).status, rig.read_with(&ask()).status), (401, 200));
}

#[test]
fn only_the_newest_federated_token_is_accepted() {
    let rig = TestService::new();
    let ask = |token| rig.ask_token(&token_url(), &[JWT_BEARER, ("client_assertion", token)]).status;
    rig.register_federated_token(CLIENT_ID, "old");
    assert_eq!(ask("old"), 200);
    rig.register_federated_token(CLIENT_ID, "new");
    assert_eq!((ask("old"), ask("new")), (401, 200));
    assert_eq!(rig.ask_token(&token_url(), &[("client_assertion", "new")]).status, 401);
}

#[test]
fn a_certificate_assertion_is_checked_part_by_part() {
    let rig = TestService::new();
    rig.register_certificate(CLIENT_ID, CLIENT_PEM).unwrap();
    let key = PrivatePkcs8KeyDer::from_pem_slice(CLIENT_PEM).unwrap();
    let key = signature::RsaKeyPair::from_pkcs8(key.secret_pkcs8_der()).unwrap();
    let ask = |header: &Value, claims: &Value, padding: &'static dyn signature::RsaEncoding| {
        let signed = [header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let mut signature = [0; 256];
        key.sign(padding, &SystemRandom::new(), signed.as_bytes(), &mut signature).unwrap();
        let jwt = format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature));
        rig.ask_token(&token_url(), &[JWT_BEARER, ("client_assertion", &jwt)])
    };
    let thumbprint = digest::digest(&digest::SHA256, &CertificateDer::from_pem_slice(CLIENT_PEM).unwrap());
    let header = json!({"alg": "PS256", "x5t#S256": BASE64_URL_SAFE_NO_PAD.encode(thumbprint)});
    let now = jiff::Timestamp::now().as_second();
    let claims =
        json!({"aud": token_url(), "iss": CLIENT_ID, "sub": CLIENT_ID, "jti": "1", "nbf": now, "exp": now + 600});
    let pss = &signature::RSA_PSS_SHA256;

    assert_eq!(ask(&header, &claims, pss).status, 200);
    ask(&header, &claims, &signature::RSA_PKCS1_SHA256).assert_error(401, "invalid_client", "signature");
    for (member, value) in [("alg", "RS256"), ("x5t#S256", "AAAA")] {
        ask(&with(header.clone(), member, value), &claims, pss).assert_error(
            401,
            "invalid_client",
            &format!("{member} is"),
        );
    }
    let wrong = [
        ("aud", json!(URL), "aud is"),
        ("sub", json!("other"), "sub is"),
        ("nbf", json!(now + 900), "not valid yet"),
        ("exp", json!(now - 900), "expired"),
    ];
    for (member, value, phrase) in wrong {
        ask(&header, &with(claims.clone(), member, value), pss).assert_error(401, "invalid_client", phrase);
    }
}

#[test]
fn a_certificate_that_is_cut_short_or_has_no_rsa_key_is_not_registered() {
    let rig = TestService::new();
    let rsa = CertificateDer::from_pem_slice(CLIENT_PEM).unwrap();
    let elliptic = rcgen::generate_simple_self_signed([]).unwrap().cert;
    for bad in [&rsa[..300], elliptic.der(), b""] {
        assert!(matches!(rig.register_certificate(CLIENT_ID, bad), Err(Error::BadCertificate)));
    }
    rig.register_certificate(CLIENT_ID, &rsa).unwrap();
}

#[test]
fn the_managed_identity_endpoint_needs_its_header_and_a_known_identity() {
    let rig = TestService::new();
    rig.register_managed_identity("kubelet", "/identities/kubelet");
    let url = format!("/metadata/identity/oauth2/token?api-version=2018-02-01&resource={URL}");
    let ask = |which: &str| rig.raw("GET", &format!("{url}{which}"), &[("metadata", "true")], "");
    for which in ["", "&client_id=kubelet", "&msi_res_id=/identities/kubelet"] {
        assert_eq!(rig.read_with(&ask(which)).status, 200);
    }
    ask("&client_id=other").assert_error(400, "invalid_request", "Identity not found");
    rig.raw("GET", &url, &[], "").assert_error(400, "invalid_request", "metadata header");
}

#[test]
fn the_endpoints_document_points_only_at_the_emulator() {
    let clouds = TestService::new().raw("GET", "/metadata/endpoints?api-version=2019-05-01", &[], "");
    for field in ["/0/resourceManager", "/0/authentication/loginEndpoint", "/0/authentication/audiences/0"] {
        assert_eq!(clouds.at(field), format!("{URL}/"));
    }
}
