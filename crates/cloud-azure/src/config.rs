//! `azure.json` and the environment variables that go with it, as the upstream driver reads them.

pub(crate) mod document;
pub(crate) mod endpoints;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use url::Url;

use self::document::Document;
use crate::{resource::is_name, update::UpdateOptions};

pub use diskmoor_cloud::Secret;

/// Upstream looks for its configuration in this Secret first.
pub const SECRET_NAMESPACE: &str = "kube-system";
pub const SECRET_NAME: &str = "azure-cloud-provider";
pub const SECRET_KEY: &str = "cloud-config";
/// The variable that names the configuration file where there is no Secret.
pub const CREDENTIAL_FILE_VARIABLE: &str = "AZURE_CREDENTIAL_FILE";
pub const DEFAULT_CREDENTIAL_FILE: &str = "/etc/kubernetes/azure.json";
/// The largest configuration that is read: what a Secret can hold.
pub const MAX_CONFIG_BYTES: usize = 1 << 20;

const NAME_RULE: &str = "letters, digits and -_.() only, with no spaces or combining accents";

const KEYS: &[&str] = &[
    "cloud",
    "tenantId",
    "subscriptionId",
    "resourceGroup",
    "location",
    "extendedLocationName",
    "extendedLocationType",
    "vmType",
    "resourceManagerEndpoint",
    "disableAzureStackCloud",
    "identitySystem",
    "aadClientId",
    "aadClientSecret",
    "aadClientCertPath",
    "aadClientCertPassword",
    "aadFederatedTokenFile",
    "useFederatedWorkloadIdentityExtension",
    "useManagedIdentityExtension",
    "userAssignedIdentityID",
];

/// Why the client cannot be set up. No message quotes a secret, or a line that could hold one.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("{origin}: {problem}")]
    Document { origin: String, problem: String },
    #[error("{origin}: `{key}` {problem}")]
    Key { origin: String, key: &'static str, problem: String },
    #[error("the environment variable {name} {problem}")]
    Variable { name: &'static str, problem: String },
    #[error("cannot set up HTTPS: {0}")]
    Tls(String),
}

impl ConfigError {
    pub(crate) fn key(origin: &str, key: &'static str, problem: impl Into<String>) -> Self {
        Self::Key { origin: origin.to_owned(), key, problem: problem.into() }
    }
}

/// The environment variables that add to the configuration or override it.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    /// The value of `AZURE_TENANT_ID`.
    pub tenant_id: Option<String>,
    /// The value of `AZURE_CLIENT_ID`.
    pub client_id: Option<String>,
    /// The value of `AZURE_CLIENT_SECRET`.
    pub client_secret: Option<Secret>,
    /// `AZURE_FEDERATED_TOKEN_FILE`
    pub federated_token_file: Option<PathBuf>,
    /// `AZURE_ENVIRONMENT_FILEPATH`
    pub environment_file: Option<PathBuf>,
    /// The value of `SSL_CERT_FILE`.
    pub ssl_cert_file: Option<PathBuf>,
}

impl Environment {
    pub fn of_process() -> Self {
        Self::read(|name| std::env::var_os(name))
    }

    /// An empty variable counts as unset.
    fn read(variable: impl Fn(&str) -> Option<std::ffi::OsString>) -> Self {
        let path = |name| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let text = |name| Some(variable(name)?.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty());
        Self {
            tenant_id: text("AZURE_TENANT_ID"),
            client_id: text("AZURE_CLIENT_ID"),
            client_secret: text("AZURE_CLIENT_SECRET").map(Secret::new),
            federated_token_file: path("AZURE_FEDERATED_TOKEN_FILE"),
            environment_file: path("AZURE_ENVIRONMENT_FILEPATH"),
            ssl_cert_file: path("SSL_CERT_FILE"),
        }
    }
}

/// The keys of `azure.json` that diskmoor uses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// These come from flags, and not from the file.
    pub updates: UpdateOptions,
    pub(crate) origin: String,
    pub(crate) cloud: Option<String>,
    pub(crate) resource_manager: Option<Url>,
    pub(crate) disable_azure_stack: bool,
    pub(crate) subscription: String,
    pub(crate) resource_group: String,
    pub(crate) location: Option<String>,
    /// The Edge Zone of new disks and snapshots.
    pub(crate) extended_location: Option<ExtendedLocation>,
    pub(crate) has_scale_sets: bool,
    pub(crate) tenant_id: Option<String>,
    pub(crate) adfs: bool,
    pub(crate) client_id: Option<String>,
    pub(crate) client_secret: Option<Secret>,
    pub(crate) certificate: Option<PathBuf>,
    pub(crate) certificate_password: Option<Secret>,
    pub(crate) federated_token_file: Option<PathBuf>,
    pub(crate) use_workload_identity: bool,
    pub(crate) use_managed_identity: bool,
    pub(crate) user_assigned_identity: Option<String>,
}

impl Config {
    /// Reads JSON or YAML. `origin` names the file or Secret in errors. What the environment can still supply is
    /// checked by [`AzureCloud::connect`](crate::AzureCloud::connect).
    pub fn parse(bytes: &[u8], origin: &str) -> Result<Self, ConfigError> {
        let document = Document::parse(bytes, origin, KEYS)?;
        let name = |key, meaning: &str| match document.text(key) {
            Some(name) if is_name(&name) => Ok(name.to_lowercase()),
            Some(_) => {
                Err(ConfigError::key(origin, key, format!("is not a valid name ({NAME_RULE}); set it to {meaning}")))
            }
            None => Err(ConfigError::key(origin, key, format!("is missing; set it to {meaning}"))),
        };
        let config = Self {
            updates: UpdateOptions::default(),
            extended_location: extended_location(&document, origin)?,
            origin: origin.to_owned(),
            cloud: document.text("cloud"),
            resource_manager: document.url("resourceManagerEndpoint")?,
            disable_azure_stack: document.flag("disableAzureStackCloud")?,
            subscription: name("subscriptionId", "the id of the subscription that holds the cluster's VMs")?,
            resource_group: name("resourceGroup", "the resource group that holds the cluster's VMs")?,
            location: document
                .text("location")
                .map(|text| {
                    let problem = "is not a region; use a name such as westeurope";
                    region(&text).ok_or_else(|| ConfigError::key(origin, "location", problem))
                })
                .transpose()?,
            has_scale_sets: !document.text("vmType").is_some_and(|kind| kind.eq_ignore_ascii_case("standard")),
            tenant_id: document.text("tenantId"),
            adfs: document.text("identitySystem").is_some_and(|system| system.eq_ignore_ascii_case("adfs")),
            client_id: document.text("aadClientId"),
            client_secret: document.text("aadClientSecret").map(Secret::new),
            certificate: document.text("aadClientCertPath").map(PathBuf::from),
            certificate_password: document.verbatim("aadClientCertPassword").map(Secret::new),
            federated_token_file: document.text("aadFederatedTokenFile").map(PathBuf::from),
            use_workload_identity: document.flag("useFederatedWorkloadIdentityExtension")?,
            use_managed_identity: document.flag("useManagedIdentityExtension")?,
            user_assigned_identity: document.text("userAssignedIdentityID"),
        };
        endpoints::check_cloud_name(&config)?;
        Ok(config)
    }
}

/// An Edge Zone, as the body of a disk or a snapshot names it.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub(crate) struct ExtendedLocation {
    name: String,
    r#type: String,
}

fn extended_location(document: &Document<'_>, origin: &str) -> Result<Option<ExtendedLocation>, ConfigError> {
    let Some(name) = document.text("extendedLocationName") else { return Ok(None) };
    let problem = "is missing, though extendedLocationName is set; set it to EdgeZone";
    let kind = document
        .text("extendedLocationType")
        .ok_or_else(|| ConfigError::key(origin, "extendedLocationType", problem))?;
    Ok(Some(ExtendedLocation { name, r#type: kind }))
}

/// `West Europe` and `westeurope` are one region.
pub(crate) fn region(text: &str) -> Option<String> {
    let name = text.replace(' ', "").to_ascii_lowercase();
    (!name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')).then_some(name)
}
