//! Who we are to Azure: the choice among the four identities.

mod certificate;
mod tokens;
pub(crate) mod transport;

pub use self::tokens::ConfigReader;
pub(crate) use self::tokens::Tokens;

use std::{path::PathBuf, sync::Arc};

use async_trait::async_trait;
use azure_core::{
    cloud::CustomConfiguration,
    credentials::TokenCredential,
    http::{ClientMethodOptions, ClientOptions, HttpClient, RetryOptions, Transport},
};
use azure_identity::{
    ClientAssertion, ClientAssertionCredential, ClientAssertionCredentialOptions, ClientSecretCredential,
    ClientSecretCredentialOptions, ManagedIdentityCredential, ManagedIdentityCredentialOptions, UserAssignedId,
};
use url::Url;

use self::{certificate::CertificateFile, transport::TokenError};
use crate::config::{
    Config, ConfigError, Environment, Secret,
    endpoints::{Endpoints, read_bounded},
};

#[derive(Clone, Debug)]
pub(crate) enum Identity {
    Managed(Option<UserAssignedId>),
    Application { tenant: String, client: String, token_url: Url, proof: Credential },
}

#[derive(Clone, Debug)]
pub(crate) enum Credential {
    Federated(PathBuf),
    Secret(Secret),
    Certificate(CertificateFile),
}

impl Identity {
    /// Chooses the credential in upstream's order: workload identity, managed identity, secret, certificate.
    pub(crate) fn choose(config: &Config, env: &Environment, endpoints: &Endpoints) -> Result<Self, ConfigError> {
        let fault = |key, problem: &str| ConfigError::key(&config.origin, key, problem);
        let proof = if env.federated_token_file.is_some() || config.use_workload_identity {
            let problem = "is missing; workload identity needs it, or AZURE_FEDERATED_TOKEN_FILE";
            let file = env.federated_token_file.as_ref().or(config.federated_token_file.as_ref());
            Credential::Federated(file.ok_or_else(|| fault("aadFederatedTokenFile", problem))?.clone())
        } else if config.use_managed_identity {
            return Ok(Self::Managed(config.user_assigned_identity.clone().map(|id| {
                let is_path = id.to_ascii_lowercase().contains("/subscriptions/");
                if is_path { UserAssignedId::ResourceId(id) } else { UserAssignedId::ClientId(id) }
            })));
        } else if let Some(secret) = env.client_secret.as_ref().or(config.client_secret.as_ref()) {
            Credential::Secret(secret.clone())
        } else if let Some(path) = &config.certificate {
            let file = CertificateFile { path: path.clone(), password: config.certificate_password.clone() };
            file.load().map_err(|error| fault(error.key(), &format!("does not work: {error}")))?;
            Credential::Certificate(file)
        } else {
            let problem = "is missing, and so is every other credential; set it, aadClientCertPath, \
                           useManagedIdentityExtension, or for a workload identity the variable \
                           AZURE_FEDERATED_TOKEN_FILE";
            return Err(fault("aadClientSecret", problem));
        };

        let client = env.client_id.clone().or_else(|| config.client_id.clone());
        let client = client.ok_or_else(|| fault("aadClientId", "is missing; set it, or AZURE_CLIENT_ID"))?;
        let adfs = config.adfs || endpoints.login.path().trim_end_matches('/').to_ascii_lowercase().ends_with("/adfs");
        let tenant = env.tenant_id.as_deref().or(config.tenant_id.as_deref());
        let tenant = if adfs { Some("adfs") } else { tenant };
        let tenant = tenant.ok_or_else(|| fault("tenantId", "is missing; set it, or AZURE_TENANT_ID"))?;
        if tenant.starts_with('.') || !tenant.chars().all(|c| c.is_ascii_alphanumeric() || c == '.' || c == '-') {
            let problem = "is not a tenant; use the directory's id or domain name, or adfs";
            return Err(match env.tenant_id {
                Some(_) => ConfigError::Variable { name: "AZURE_TENANT_ID", problem: problem.to_owned() },
                None => fault("tenantId", problem),
            });
        }
        let mut token_url = endpoints.login.clone();
        if tenant.eq_ignore_ascii_case("adfs") {
            token_url.set_path("/adfs/oauth2/token");
        } else {
            token_url.set_path(&format!("/{tenant}/oauth2/v2.0/token"));
        }
        Ok(Self::Application { tenant: tenant.to_owned(), client, token_url, proof })
    }

    pub(crate) fn token_url(&self) -> Option<&Url> {
        match self {
            Self::Managed(_) => None,
            Self::Application { token_url, .. } => Some(token_url),
        }
    }

    /// The credential's name in messages, and what to check when it is refused.
    fn describe(&self) -> (&'static str, &'static str) {
        match self {
            Self::Managed(_) => ("the managed identity", "userAssignedIdentityID, and that this VM has that identity"),
            Self::Application { proof: Credential::Federated(_), .. } => {
                ("the workload identity", "tenantId, aadClientId and the application's federated credential")
            }
            Self::Application { proof: Credential::Secret(_), .. } => {
                ("the client secret", "tenantId, aadClientId and aadClientSecret")
            }
            Self::Application { proof: Credential::Certificate(_), .. } => {
                ("the client certificate", "tenantId, aadClientId, and that the application has this certificate")
            }
        }
    }

    /// A new one for each token, because the SDK's cache cannot be told that Azure has rejected what it holds.
    fn credential(&self, transport: Arc<dyn HttpClient>) -> azure_core::Result<Arc<dyn TokenCredential>> {
        let transport = Some(Transport::new(transport));
        let mut client_options = ClientOptions { transport, retry: RetryOptions::none(), ..ClientOptions::default() };
        let (tenant, client, token_url, proof) = match self {
            Self::Application { tenant, client, token_url, proof } => (tenant, client.clone(), token_url, proof),
            Self::Managed(id) => {
                let options = ManagedIdentityCredentialOptions { user_assigned_id: id.clone(), client_options };
                return Ok(ManagedIdentityCredential::new(Some(options))?);
            }
        };
        let mut cloud = CustomConfiguration::default();
        cloud.authority_host = token_url.origin().ascii_serialization();
        client_options.cloud = Some(Arc::new(cloud.into()));
        let assertion = match proof {
            Credential::Secret(secret) => {
                let options = Some(ClientSecretCredentialOptions { client_options });
                return Ok(ClientSecretCredential::new(tenant, client, secret.expose().to_owned().into(), options)?);
            }
            Credential::Federated(path) => Assertion::Federated(path.clone()),
            Credential::Certificate(file) => {
                Assertion::Signed { file: file.clone(), client: client.clone(), audience: token_url.clone() }
            }
        };
        let options = Some(ClientAssertionCredentialOptions { client_options });
        Ok(ClientAssertionCredential::new(tenant.clone(), client, assertion, options)?)
    }
}

/// A client assertion. It is made from its file each time, because both kinds of file are rotated under a running pod.
#[derive(Clone, Debug)]
enum Assertion {
    Federated(PathBuf),
    Signed { file: CertificateFile, client: String, audience: Url },
}

impl Assertion {
    fn make(&self) -> Result<String, TokenError> {
        match self {
            Self::Federated(path) => match read_bounded(path) {
                Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).trim().to_owned()),
                Err(error) => Err(TokenError::Credential(format!(
                    "cannot read {} ({error}); check aadFederatedTokenFile",
                    path.display()
                ))),
            },
            Self::Signed { file, client, audience } => file
                .load()
                .and_then(|key| key.assertion(client, audience))
                .map_err(|error| TokenError::Credential(error.to_string())),
        }
    }
}

#[async_trait]
impl ClientAssertion for Assertion {
    async fn secret(&self, _: Option<ClientMethodOptions<'_>>) -> azure_core::Result<String> {
        let assertion = self.clone();
        let made = tokio::task::spawn_blocking(move || assertion.make()).await;
        made.unwrap_or_else(|_| Err(TokenError::Credential("the process is stopping".into()))).map_err(Into::into)
    }
}
