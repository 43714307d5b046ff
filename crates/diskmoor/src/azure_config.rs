//! Where `azure.json` is read from, at the start and again before each sign-in: a Secret or a file.

use std::{
    fmt,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail};
use diskmoor_cloud_azure::{
    CREDENTIAL_FILE_VARIABLE, Config, ConfigError, ConfigReader, DEFAULT_CREDENTIAL_FILE, MAX_CONFIG_BYTES, SECRET_KEY,
};
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use tokio::time::{sleep, timeout};

use crate::flags;

/// How long the API server has to answer. A sign-in waits for it, so it is short.
const READ_TIMEOUT: Duration = Duration::from_secs(2);

pub enum Source {
    File(PathBuf),
    Secret { api: Box<Api<Secret>>, namespace: String, name: String },
}

impl Source {
    /// The file, with what it holds.
    pub fn file(path: PathBuf) -> anyhow::Result<(Self, Vec<u8>)> {
        let bytes = read_file(&path)?;
        Ok((Self::File(path), bytes))
    }

    /// Finds the configuration in the upstream driver's order: the Secret, then the file.
    pub async fn find(kube: &kube::Config, namespace: &str, name: &str) -> anyhow::Result<(Self, Vec<u8>)> {
        let path = std::env::var_os(CREDENTIAL_FILE_VARIABLE).filter(|path| !path.is_empty());
        let path = path.map_or(DEFAULT_CREDENTIAL_FILE.into(), PathBuf::from);
        if name.is_empty() {
            return Self::file(path).context("no cloud configuration: pass --cloud-config FILE");
        }
        let api = Api::<Secret>::namespaced(flags::kube_client(kube.clone())?, namespace);
        let source = Self::Secret { api: api.clone().into(), namespace: namespace.into(), name: name.into() };
        // To exit would leave the next attempt to the kubelet, which waits longer after each.
        let mut reported = String::new();
        let reply = loop {
            let cause = match timeout(Duration::from_secs(5), api.get_opt(name)).await {
                Ok(Err(error)) if diskmoor_controller::is_outage(&error) => error.to_string(),
                Ok(reply) => break reply,
                Err(_) => "the API server does not answer".into(),
            };
            if cause != reported {
                tracing::error!("waiting: cannot read {source}: {cause}; check the kubeconfig and the API server");
                reported = cause;
            }
            sleep(Duration::from_secs(1)).await;
        };
        let missing = match reply {
            Ok(Some(secret)) => return source.content_of(secret).map(|bytes| (source, bytes)),
            Ok(None) => "does not exist",
            Err(kube::Error::Api(status)) if status.is_forbidden() => "may not be read by this controller",
            Err(error) => bail!("cannot read {source}: {error}; check the kubeconfig and the API server"),
        };
        Self::file(path).with_context(|| {
            format!("no cloud configuration: {source} {missing}, so provide it or pass --cloud-config FILE")
        })
    }

    fn content_of(&self, secret: Secret) -> anyhow::Result<Vec<u8>> {
        let bytes = secret.data.unwrap_or_default().remove(SECRET_KEY).map(|bytes| bytes.0);
        bytes.with_context(|| {
            format!("{self} has no key {SECRET_KEY}; put azure.json under that key, or pass --cloud-config FILE")
        })
    }

    async fn bytes(&self) -> anyhow::Result<Vec<u8>> {
        match self {
            Self::File(path) => read_file(path),
            Self::Secret { api, name, .. } => self.content_of(timeout(READ_TIMEOUT, api.get(name)).await??),
        }
    }
}

#[async_trait::async_trait]
impl ConfigReader for Source {
    async fn read(&self) -> Result<Config, ConfigError> {
        let origin = self.to_string();
        match self.bytes().await {
            Ok(bytes) => Config::parse(&bytes, &origin),
            Err(error) => Err(ConfigError::Document { origin, problem: format!("{error:#}") }),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => write!(f, "{}", path.display()),
            Self::Secret { namespace, name, .. } => write!(f, "Secret {namespace}/{name}"),
        }
    }
}

fn read_file(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    // One byte over the limit is enough for the parser to refuse it.
    let read = File::open(path).and_then(|file| file.take(MAX_CONFIG_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(bytes)
}
