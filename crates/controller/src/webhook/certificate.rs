//! Makes certificates, and holds the one that this replica presents.

use std::{fmt, sync::Arc};

use jiff::Timestamp;
use parking_lot::RwLock;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use rustls::{
    ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

use super::rotation::{Generation, LIFETIME, Names, SETTLE};

/// The authority's key signs this one certificate and is then forgotten.
pub(super) fn issue(names: &Names, now: Timestamp) -> Result<Generation, rcgen::Error> {
    let expires = now + LIFETIME;
    let date = |time: Timestamp| rcgen::date_time_ymd(1970, 1, 1) + time.as_duration().unsigned_abs();
    let dated = |mut params: CertificateParams, name: String| {
        (params.not_before, params.not_after) = (date(now - SETTLE), date(expires));
        params.distinguished_name.push(DnType::CommonName, name);
        params
    };
    let mut authority = dated(CertificateParams::default(), format!("diskmoor steering CA {now:.0}"));
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages.push(KeyUsagePurpose::KeyCertSign);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

    let mut leaf = dated(CertificateParams::new(Vec::from_iter(names.clone()))?, "diskmoor steering".into());
    leaf.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
    leaf.use_authority_key_identifier_extension = true;
    let key = KeyPair::generate()?;
    Ok(Generation {
        names: names.clone(),
        expires,
        trusted_since: None,
        certificate: leaf.signed_by(&key, &authority)?.pem(),
        authority: authority.pem(),
        key: key.serialize_pem(),
    })
}

/// The generation's certificate and key, or `None` if the generation is damaged. The cause is dropped, since a parser's
/// error may quote the key.
pub(super) fn load(generation: &Generation) -> Option<CertifiedKey> {
    CertificateDer::from_pem_slice(generation.authority.as_bytes()).ok()?;
    let certificate = CertificateDer::from_pem_slice(generation.certificate.as_bytes()).ok()?;
    let key = PrivateKeyDer::from_pem_slice(generation.key.as_bytes()).ok()?;
    CertifiedKey::from_der(vec![certificate], key, &provider()).ok()
}

#[allow(deprecated, reason = "ring is the provider of the whole program")]
fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// The certificate that this replica presents. Until it is first set, handshakes fail, and the API server goes on
/// without the webhook.
#[derive(Default)]
pub(super) struct Presented(RwLock<Option<Arc<CertifiedKey>>>);

impl Presented {
    /// Says whether that was a change.
    pub(super) fn set(&self, new: CertifiedKey) -> bool {
        let new = Arc::new(new);
        self.0.write().replace(new.clone()).is_none_or(|old| old.cert != new.cert)
    }

    pub(super) fn into_config(self: Arc<Self>) -> ServerConfig {
        let builder = ServerConfig::builder_with_provider(provider().into()).with_safe_default_protocol_versions();
        builder.expect("ring has the default versions").with_no_client_auth().with_cert_resolver(self)
    }
}

impl ResolvesServerCert for Presented {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.read().clone()
    }
}

impl fmt::Debug for Presented {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Presented")
    }
}
