//! Finds the cloud's configuration and connects its back end.

use std::{fs::File, io::Read, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, bail};
use diskmoor_api::keys;
use diskmoor_cloud::{Authority, Cloud};
use diskmoor_cloud_azure::{
    AzureCloud, CREDENTIAL_FILE_VARIABLE, Config, DEFAULT_CREDENTIAL_FILE, Environment, MAX_CONFIG_BYTES, SECRET_KEY,
    SECRET_NAME, SECRET_NAMESPACE,
};
use diskmoor_cloud_cinder::{self as cinder, CinderCloud};
use futures::future::{self, BoxFuture, FutureExt};
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use tracing::info;

use crate::{csi_driver, flags};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Kind {
    Azure,
    /// OpenStack's block storage
    Cinder,
    /// Any CSI driver, in place of its sidecars
    Csi,
}

pub struct Backend {
    pub cloud: Arc<dyn Cloud>,
    /// The CSI driver whose volumes it has.
    pub driver: String,
    /// Completes if it cannot be used any more.
    pub lost: BoxFuture<'static, anyhow::Error>,
}

pub async fn connect(
    kind: Kind,
    file: Option<PathBuf>,
    csi: csi_driver::Args,
    driver: Option<String>,
    kube: &kube::Config,
    authority: Authority,
) -> anyhow::Result<Backend> {
    let (cloud, usual_name) = match (kind, csi.config()) {
        (Kind::Csi, Some(config)) => {
            let cloud = csi_driver::connect(config, driver.as_deref(), authority).await?;
            let (driver, lost) = (cloud.name().into(), cloud.lost().map(Into::into).boxed());
            return Ok(Backend { cloud: Arc::new(cloud), driver, lost });
        }
        (Kind::Csi, None) | (_, Some(_)) => bail!("--csi-address and --cloud csi go together; pass both or neither"),
        (Kind::Azure, None) => (azure(file, kube, authority).await?, keys::AZURE_DRIVER),
        (Kind::Cinder, None) => (cinder(file, authority)?, keys::CINDER_DRIVER),
    };
    Ok(Backend { cloud, driver: driver.unwrap_or(usual_name.into()), lost: future::pending().boxed() })
}

fn cinder(file: Option<PathBuf>, authority: Authority) -> anyhow::Result<Arc<dyn Cloud>> {
    let env = cinder::Environment::of_process();
    let file = file.unwrap_or_else(|| env.default_file());
    info!("reading the cloud configuration from {}", file.display());
    Ok(Arc::new(CinderCloud::new(cinder::Config::read(&file, &env)?, authority)?))
}

async fn azure(file: Option<PathBuf>, kube: &kube::Config, authority: Authority) -> anyhow::Result<Arc<dyn Cloud>> {
    let (origin, bytes) = match file {
        Some(path) => read_file(path).context("check --cloud-config")?,
        None => look_up(kube).await?,
    };
    info!("reading the cloud configuration from {origin}");
    let config = Config::parse(&bytes, &origin)?;
    Ok(Arc::new(AzureCloud::connect(config, &Environment::of_process(), authority).await?))
}

/// Finds the cloud's configuration in the upstream driver's order: the Secret, then the file.
async fn look_up(kube: &kube::Config) -> anyhow::Result<(String, Vec<u8>)> {
    let origin = format!("Secret {SECRET_NAMESPACE}/{SECRET_NAME}");
    let api = Api::<Secret>::namespaced(flags::kube_client(kube.clone())?, SECRET_NAMESPACE);
    // To exit would leave the next attempt to the kubelet, which waits longer after each.
    let mut reported = String::new();
    let reply = loop {
        let cause = match tokio::time::timeout(Duration::from_secs(5), api.get_opt(SECRET_NAME)).await {
            Ok(Err(error)) if diskmoor_controller::is_outage(&error) => error.to_string(),
            Ok(reply) => break reply,
            Err(_) => "the API server does not answer".into(),
        };
        if cause != reported {
            tracing::error!("waiting: cannot read {origin}: {cause}; check the kubeconfig and the API server");
            reported = cause;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    };
    let missing = match reply {
        Ok(Some(secret)) => match secret.data.unwrap_or_default().remove(SECRET_KEY) {
            Some(bytes) => return Ok((origin, bytes.0)),
            None => {
                bail!("{origin} has no key {SECRET_KEY}; put azure.json under that key, or pass --cloud-config FILE")
            }
        },
        Ok(None) => "does not exist",
        Err(kube::Error::Api(status)) if status.is_forbidden() => "may not be read by this controller",
        Err(error) => bail!("cannot read {origin}: {error}; check the kubeconfig and the API server"),
    };
    let path = std::env::var_os(CREDENTIAL_FILE_VARIABLE).filter(|path| !path.is_empty());
    read_file(path.map_or(DEFAULT_CREDENTIAL_FILE.into(), PathBuf::from)).with_context(|| {
        format!("no cloud configuration: {origin} {missing}, so provide it or pass --cloud-config FILE")
    })
}

fn read_file(path: PathBuf) -> anyhow::Result<(String, Vec<u8>)> {
    let origin = path.display().to_string();
    let mut bytes = Vec::new();
    // One byte over the limit is enough for the parser to refuse it.
    let read = File::open(&path).and_then(|file| file.take(MAX_CONFIG_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {origin}"))?;
    Ok((origin, bytes))
}
