//! Where the cloud is: a well-known one, one that describes itself, or one that a file describes.
//!
//! Upstream falls back to public Azure whenever it is unsure. That would send a private cloud's credentials to
//! the wrong place, so here every doubt is an error.

use std::{io::Read as _, path::Path};

use reqwest::Method;
use serde::Deserialize;
use url::Url;

use super::{
    Config, ConfigError, Environment, MAX_CONFIG_BYTES,
    document::{Document, endpoint},
};
use crate::http::{Bounds, Http};

const STACK: &str = "AzureStackCloud";
const FILE_VARIABLE: &str = "AZURE_ENVIRONMENT_FILEPATH";
const FILE_KEYS: &[&str] = &["resourceManagerEndpoint", "activeDirectoryEndpoint", "tokenAudience"];

#[derive(PartialEq)]
struct KnownCloud {
    names: &'static [&'static str],
    arm: &'static str,
    login: &'static str,
    audience: &'static str,
}

const KNOWN: [KnownCloud; 3] = [
    KnownCloud {
        names: &["AzurePublicCloud", "AzureCloud"],
        arm: "https://management.azure.com",
        login: "https://login.microsoftonline.com",
        audience: "https://management.core.windows.net",
    },
    KnownCloud {
        names: &["AzureUSGovernmentCloud", "AzureUSGovernment"],
        arm: "https://management.usgovcloudapi.net",
        login: "https://login.microsoftonline.us",
        audience: "https://management.core.usgovcloudapi.net",
    },
    KnownCloud {
        names: &["AzureChinaCloud"],
        arm: "https://management.chinacloudapi.cn",
        login: "https://login.chinacloudapi.cn",
        audience: "https://management.core.chinacloudapi.cn",
    },
];

fn known(name: &str) -> Option<&'static KnownCloud> {
    KNOWN.iter().find(|cloud| cloud.names.iter().any(|known| known.eq_ignore_ascii_case(name)))
}

/// Which generation of the Compute API the cloud speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dialect {
    Azure,
    /// Azure Stack Hub: old API versions, with no `toBeDetached`, force detach or attachDetachDataDisks.
    Stack,
}

#[derive(Clone, Debug)]
pub(crate) struct Endpoints {
    pub(crate) arm: Url,
    pub(crate) login: Url,
    pub(crate) audience: String,
    pub(crate) dialect: Dialect,
}

/// What one source says of the endpoints.
#[derive(Default)]
struct Partial {
    arm: Option<Url>,
    login: Option<Url>,
    audience: Option<String>,
}

impl Partial {
    fn or(self, other: Self) -> Self {
        Self {
            arm: self.arm.or(other.arm),
            login: self.login.or(other.login),
            audience: self.audience.or(other.audience),
        }
    }

    /// The endpoints, or the environment file's key for the first one that is missing.
    fn complete(&self, dialect: Dialect) -> Result<Endpoints, &'static str> {
        Ok(Endpoints {
            arm: self.arm.clone().ok_or("resourceManagerEndpoint")?,
            login: self.login.clone().ok_or("activeDirectoryEndpoint")?,
            audience: self.audience.as_ref().ok_or("tokenAudience")?.trim_end_matches('/').to_owned(),
            dialect,
        })
    }
}

pub(super) fn check_cloud_name(config: &Config) -> Result<(), ConfigError> {
    match &config.cloud {
        Some(name) if known(name).is_none() && !is_stack(config) && config.resource_manager.is_none() => {
            // Anything longer or odder than a name may be a neighbouring line that YAML folded in.
            let plain = name.len() <= 32 && name.bytes().all(|byte| byte.is_ascii_alphanumeric());
            let shown = if plain { format!(" ({name})") } else { String::new() };
            let problem = format!(
                "names an unknown cloud{shown}; use AzurePublicCloud, AzureUSGovernmentCloud, AzureChinaCloud or \
                 {STACK}, or set resourceManagerEndpoint"
            );
            Err(ConfigError::key(&config.origin, "cloud", problem))
        }
        _ => Ok(()),
    }
}

fn is_stack(config: &Config) -> bool {
    config.cloud.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(STACK))
}

impl Endpoints {
    pub(crate) async fn resolve(config: &Config, env: &Environment, http: &Http) -> Result<Self, ConfigError> {
        let dialect = if is_stack(config) && !config.disable_azure_stack { Dialect::Stack } else { Dialect::Azure };
        let file = env.environment_file.as_deref().filter(|_| is_stack(config));
        if file.is_none() && env.environment_file.is_some() {
            tracing::warn!("{FILE_VARIABLE} is ignored, because `cloud` in {} is not {STACK}", config.origin);
        }
        let mut found = file.map(from_file).transpose()?.unwrap_or_default();
        if found.complete(dialect).is_err() {
            if let Some(endpoint) = &config.resource_manager {
                found = found.or(discover(config, endpoint, http).await?);
            } else if let Some(cloud) = config.cloud.as_deref().map_or(KNOWN.first(), known) {
                let audience = Some(cloud.audience.to_owned());
                found = Partial { arm: endpoint(cloud.arm), login: endpoint(cloud.login), audience };
            }
        }
        found.complete(dialect).map_err(|key| match file {
            Some(path) => ConfigError::key(&path.display().to_string(), key, "is missing; set it for your cloud"),
            None => {
                let problem = format!(
                    "is {STACK}, which has no fixed endpoints; set resourceManagerEndpoint, or name a file that \
                     lists them in {FILE_VARIABLE}"
                );
                ConfigError::key(&config.origin, "cloud", problem)
            }
        })
    }
}

fn from_file(path: &Path) -> Result<Partial, ConfigError> {
    let origin = path.display().to_string();
    let bytes = read_bounded(path).map_err(|error| ConfigError::Variable {
        name: FILE_VARIABLE,
        problem: format!("names {origin}, which cannot be read ({error}); mount the file or correct the path"),
    })?;
    let document = Document::parse(&bytes, &origin, FILE_KEYS)?;
    Ok(Partial {
        arm: document.url("resourceManagerEndpoint")?,
        login: document.url("activeDirectoryEndpoint")?,
        audience: document.text("tokenAudience"),
    })
}

/// Reads a small file that the configuration names.
pub(crate) fn read_bounded(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_CONFIG_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_CONFIG_BYTES {
        return Err(std::io::Error::other("it is larger than 1 MiB"));
    }
    Ok(bytes)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CloudMetadata {
    name: Option<String>,
    resource_manager: Option<String>,
    authentication: Authentication,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Authentication {
    login_endpoint: String,
    audiences: Vec<String>,
}

async fn discover(config: &Config, arm: &Url, http: &Http) -> Result<Partial, ConfigError> {
    let fail = |cause: &dyn std::fmt::Display| {
        let problem = format!("({arm}) did not describe its cloud: {cause}");
        ConfigError::key(&config.origin, "resourceManagerEndpoint", problem)
    };
    let mut url = arm.clone();
    url.set_path(&format!("{}/metadata/endpoints", arm.path().trim_end_matches('/')));
    url.set_query(Some("api-version=2019-05-01"));
    let reply = http.send(reqwest::Request::new(Method::GET, url), Bounds::READ).await.map_err(|error| fail(&error))?;
    if !reply.status.is_success() {
        return Err(fail(&format_args!("it answered HTTP {}; check the URL", reply.status.as_u16())));
    }
    choose(config.cloud.as_deref(), arm, &reply.body).map_err(|cause| fail(&cause))
}

fn choose(cloud: Option<&str>, arm: &Url, body: &[u8]) -> Result<Partial, &'static str> {
    let clouds = serde_json::from_slice::<Vec<CloudMetadata>>(body)
        .or_else(|_| serde_json::from_slice(body).map(|only| vec![only]))
        .map_err(|_| "its answer is not a list of clouds; check the URL")?;
    let same = |wanted: &str, name: &str| {
        wanted.eq_ignore_ascii_case(name) || known(wanted).is_some_and(|cloud| known(name) == Some(cloud))
    };
    let chosen = match (cloud, &clouds[..]) {
        (_, [only]) => Some(only),
        (Some(wanted), _) => clouds.iter().find(|it| it.name.as_deref().is_some_and(|name| same(wanted, name))),
        (None, _) => {
            let here = |it: &&CloudMetadata| it.resource_manager.as_deref().and_then(endpoint).as_ref() == Some(arm);
            clouds.iter().find(here).or(clouds.first())
        }
    };
    let chosen = chosen.ok_or("it lists no cloud of that name; set `cloud` to one that it lists")?;
    let https = |text| endpoint(text).ok_or("it names an endpoint that is not https; ask the cloud's operator");
    let audience = chosen.authentication.audiences.first().ok_or("it names no audience; ask the cloud's operator")?;
    let listed = chosen.resource_manager.as_deref().filter(|text| !text.is_empty());
    Ok(Partial {
        arm: Some(listed.map_or_else(|| Ok(arm.clone()), https)?),
        login: Some(https(&chosen.authentication.login_endpoint)?),
        audience: Some(audience.clone()),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn discovery_picks_a_cloud_by_any_of_its_names_and_never_guesses_among_several() {
        let cloud = |name: &str, host: &str| {
            let authentication = json!({"loginEndpoint": format!("https://login.{host}"), "audiences": [name]});
            json!({"name": name, "resourceManager": format!("https://{host}"), "authentication": authentication})
        };
        let body = json!([cloud("Other", "a.invalid"), cloud("AzureCloud", "b.invalid")]).to_string();
        let arm = endpoint("https://b.invalid").unwrap();
        let audience = |name| choose(name, &arm, body.as_bytes()).map(|found| found.audience.unwrap());
        assert_eq!(audience(Some("azurepubliccloud")).unwrap(), "AzureCloud");
        assert_eq!(audience(Some("OTHER")).unwrap(), "Other");
        assert_eq!(audience(None).unwrap(), "AzureCloud");
        assert!(audience(Some("Third")).unwrap_err().contains("`cloud`"));
        assert!(choose(None, &arm, body.replace("https://login", "http://login").as_bytes()).is_err());
    }
}
