//! `cloud.conf` as the upstream driver reads it, and `clouds.yaml` beside it or in its place.
//!
//! Errors name a file, a line and a key. They never quote a value: a slip of the hand can put a secret anywhere.

mod ini;
mod settings;
#[cfg(test)]
mod tests;
mod yaml;

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use diskmoor_cloud::{
    Secret,
    http::{Http, SetupError},
    text::decode,
};
use url::Url;

use self::settings::Settings;
use crate::api::below;

/// The cluster's name in the upstream driver's manifests and chart.
pub const DEFAULT_CLUSTER: &str = "kubernetes";
const MAX_BYTES: u64 = 1 << 20;
/// Where the upstream driver's manifests and its chart put the file.
const USUAL_FILES: [&str; 2] = ["/etc/config/cloud.conf", "/etc/kubernetes/cloud.conf"];
const USUAL_CLOUDS_FILE: &str = "/etc/openstack/clouds.yaml";

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

/// The variables that say where the configuration is. None of them holds a credential.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    /// The value of `CLOUD_CONFIG`.
    pub cloud_config: Option<PathBuf>,
    /// `OS_CLIENT_CONFIG_FILE`
    pub clouds_file: Option<PathBuf>,
    /// The value of `OS_CLOUD`.
    pub cloud: Option<String>,
}

impl Environment {
    pub fn of_process() -> Self {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        Self {
            cloud_config: variable("CLOUD_CONFIG").map(Into::into),
            clouds_file: variable("OS_CLIENT_CONFIG_FILE").map(Into::into),
            cloud: variable("OS_CLOUD"),
        }
    }

    /// The file to read if none is named.
    pub fn default_file(&self) -> PathBuf {
        let usual = USUAL_FILES.iter().map(PathBuf::from).find(|path| path.exists());
        self.cloud_config.clone().or(usual).or(self.clouds_file.clone()).unwrap_or(USUAL_FILES[0].into())
    }
}

#[derive(Debug)]
pub struct Config {
    /// The name that marks new volumes and snapshots as this cluster's. It comes from a flag, and not from the file.
    pub cluster: String,
    /// Volumes are made in the zone of their nodes, and tied to it.
    pub with_topology: bool,
    /// Where it was read from.
    source: (PathBuf, Environment),
    /// Keystone's URL, which ends in `v3`.
    pub(crate) auth_url: Url,
    pub(crate) credential: Credential,
    pub(crate) region: Option<String>,
    pub(crate) interface: &'static str,
    /// The file of root certificates, with the words by which a message names its key.
    ca_file: Option<(PathBuf, String)>,
    pub(crate) attach_limit: Option<u32>,
    pub(crate) ignore_volume_zone: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Credential {
    Password { user: NameScope, password: Secret, scope: Scope },
    Application { credential: NameScope, secret: Secret },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Scope {
    Project(NameScope),
    Trust(String),
}

/// Keystone's names are unique only within something else.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum NameScope {
    Id(String),
    Domain(String),
    InDomain(String, Box<NameScope>),
    OfUser(String, Box<NameScope>),
}

impl Config {
    /// The file may be a `cloud.conf` or a `clouds.yaml`.
    pub fn read(path: &Path, env: &Environment) -> Result<Self, ConfigError> {
        let text = read_text(path)?;
        if !ini::is_meant(&text) {
            return Self::of(&read_clouds(path, &text, env.cloud.as_deref())?, path, env);
        }
        let mut settings = ini::parse(path, &text, env.cloud.as_deref())?;
        if settings.flag("use-clouds")? == Some(true) {
            let file = settings.path("clouds-file").or(env.clouds_file.clone()).unwrap_or(USUAL_CLOUDS_FILE.into());
            let cloud = settings.text("cloud").or(env.cloud.clone());
            settings.fill_from(read_clouds(&file, &read_text(&file)?, cloud.as_deref())?);
        }
        Self::of(&settings, path, env)
    }

    /// Reads the same file again, and takes its credential. That goes to no other Keystone than the first.
    pub(crate) fn reread_credential(&self) -> Result<Credential, ConfigError> {
        let (path, env) = &self.source;
        let new = Self::read(path, env)?;
        if new.auth_url != self.auth_url {
            return Err(ConfigError(format!("{} has another auth-url; restart to use it", path.display())));
        }
        Ok(new.credential)
    }

    fn of(settings: &Settings, path: &Path, env: &Environment) -> Result<Self, ConfigError> {
        for (key, off) in [("tls-insecure", true), ("verify", false)] {
            if settings.flag(key)? == Some(off) {
                return Err(settings.error(key, "cannot turn certificate checks off; name the cloud's CA instead"));
            }
        }
        let config = Self {
            cluster: DEFAULT_CLUSTER.into(),
            with_topology: true,
            source: (path.into(), env.clone()),
            auth_url: auth_url(settings)?,
            credential: credential(settings)?,
            region: settings.text("region"),
            interface: match settings.text("os-endpoint-type").map(|text| text.to_lowercase()).as_deref() {
                None | Some("public" | "publicurl") => "public",
                Some("internal" | "internalurl") => "internal",
                Some("admin" | "adminurl") => "admin",
                Some(_) => return Err(settings.error("os-endpoint-type", "must be public, internal or admin")),
            },
            ca_file: settings.path("ca-file").map(|path| (path, settings.place("ca-file"))),
            attach_limit: settings.number("node-volume-attach-limit")?.filter(|limit| *limit > 0),
            ignore_volume_zone: settings.flag("ignore-volume-az")? == Some(true),
        };
        if settings.text("cert-file").is_some() {
            return Err(
                settings.error("cert-file", "is not supported; use an endpoint that needs no client certificate")
            );
        }
        Ok(config)
    }

    pub(crate) fn http(&self) -> Result<Http, ConfigError> {
        if self.auth_url.scheme() == "http" {
            tracing::warn!("auth-url is not https, so the credential and its tokens cross the network in the clear");
        }
        let (roots, place) = self.ca_file.as_ref().map(|(path, place)| (path.as_path(), place)).unzip();
        Http::new(roots, "`ca-file` (`cacert` in clouds.yaml)", cfg!(test)).map_err(|error| match (error, place) {
            (SetupError::Roots(problem), Some(place)) => ConfigError(format!("{place} {problem}")),
            (error, _) => ConfigError(error.to_string()),
        })
    }
}

fn read_text(path: &Path) -> Result<String, ConfigError> {
    let fail = |problem: &str| ConfigError(format!("{} {problem}", path.display()));
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    read.map_err(|error| fail(&format!("cannot be read ({error}); check --cloud-config and the Secret's keys")))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(fail("is larger than 1 MiB; check that this is the right file"));
    }
    let text = decode(&bytes)
        .ok_or_else(|| fail("is not text in UTF-8, or in UTF-16 with a byte order mark; save it as UTF-8"))?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// A `secure.yaml` beside the file has the secrets, and wins.
fn read_clouds(path: &Path, text: &str, cloud: Option<&str>) -> Result<Settings, ConfigError> {
    let (name, open) = settings::choose(path, yaml::parse(path, text)?, cloud)?;
    let secure = path.with_file_name("secure.yaml");
    let secrets = if secure.exists() { yaml::parse(&secure, &read_text(&secure)?)?.remove(&name) } else { None };
    let Some(mut settings) = secrets else { return Ok(open) };
    settings.fill_from(open);
    Ok(settings)
}

fn auth_url(settings: &Settings) -> Result<Url, ConfigError> {
    let text = settings.text("auth-url").ok_or_else(|| settings.missing("auth-url", "set it to Keystone's address"))?;
    let plain = |url: &Url| url.username().is_empty() && url.password().is_none() && url.query().is_none();
    let url = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https") && plain(url));
    let url = url.ok_or_else(|| settings.error("auth-url", "must be an https:// URL with no user name or query"))?;
    match url.path().trim_end_matches('/').rsplit('/').next() {
        Some("v3") => Ok(url),
        Some("v2.0") => Err(settings.error("auth-url", "names Keystone v2.0; end it in /v3")),
        _ => Ok(below(&url, "v3")),
    }
}

/// Chooses the credential. As upstream, a password wins over an application credential, unless `auth_type` says which.
fn credential(settings: &Settings) -> Result<Credential, ConfigError> {
    let trustee = settings.text("trustee-id").zip(settings.secret("trustee-password"));
    if let Some(((id, password), trust)) = trustee.zip(settings.text("trust-id")) {
        return Ok(Credential::Password { user: NameScope::Id(id), password, scope: Scope::Trust(trust) });
    }
    let by_password = match settings.text("auth-type").map(|text| text.to_lowercase()).as_deref() {
        None => settings.secret("password").is_some() || !settings.has_any("application-credential-"),
        Some("password" | "v3password") => true,
        Some("v3applicationcredential") => false,
        Some(_) => return Err(settings.error("auth-type", "must be password or v3applicationcredential")),
    };
    let user = || named(settings, "user-id", "username", &["user-domain", "domain"]);
    if by_password {
        let password = settings.secret("password");
        let password = password.ok_or_else(|| settings.missing("password", "set it, or an application credential"))?;
        let project = || named(settings, "tenant-id", "tenant-name", &["tenant-domain", "domain", "user-domain"]);
        let scope = settings.text("trust-id").map_or_else(|| project().map(Scope::Project), |id| Ok(Scope::Trust(id)));
        return Ok(Credential::Password { user: user()?, password, scope: scope? });
    }
    let credential = match (settings.text("application-credential-id"), settings.text("application-credential-name")) {
        (Some(id), _) => NameScope::Id(id),
        (None, Some(name)) => NameScope::OfUser(name, user()?.into()),
        (None, None) => return Err(settings.missing("application-credential-id", "set it")),
    };
    let key = "application-credential-secret";
    Ok(Credential::Application {
        credential,
        secret: settings.secret(key).ok_or_else(|| settings.missing(key, "set it"))?,
    })
}

/// The user or project that the settings name: by id, or by name in the first of `domains` that is set.
fn named(settings: &Settings, id: &str, name: &str, domains: &[&str]) -> Result<NameScope, ConfigError> {
    if let Some(id) = settings.text(id) {
        return Ok(NameScope::Id(id));
    }
    let own = settings.text(name).ok_or_else(|| settings.missing(name, "set it, or the id in its place"))?;
    let domain = domains.iter().find_map(|domain| {
        let by_id = settings.text(&format!("{domain}-id")).map(NameScope::Id);
        by_id.or_else(|| settings.text(&format!("{domain}-name")).map(NameScope::Domain))
    });
    let domain = domain.or(settings.text("default-domain").map(NameScope::Id));
    let domain = domain.ok_or_else(|| settings.missing(&format!("{}-name", domains[0]), "most clouds have Default"))?;
    Ok(NameScope::InDomain(own, domain.into()))
}
