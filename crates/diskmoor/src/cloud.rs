//! Finds the cloud's configuration and connects its back end.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, bail};
use diskmoor_api::keys;
use diskmoor_cloud::{Authority, Cloud};
use diskmoor_cloud_azure::{AzureCloud, Config, Environment, SECRET_NAME, SECRET_NAMESPACE, UpdateOptions};
use diskmoor_cloud_cinder::{self as cinder, CinderCloud};
use futures::future::{self, BoxFuture, FutureExt};
use tracing::info;

use crate::{azure_config::Source, csi_driver, flags};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Kind {
    Azure,
    /// OpenStack's block storage
    Cinder,
    /// Any CSI driver, in place of its sidecars
    Csi,
}

#[derive(clap::Args)]
#[group(id = "cloud-flags")]
pub struct Args {
    /// The cloud's configuration [default for Azure: the Secret kube-system/azure-cloud-provider,
    /// $AZURE_CREDENTIAL_FILE, or /etc/kubernetes/azure.json; for Cinder: $CLOUD_CONFIG, or /etc/config/cloud.conf]
    #[arg(long, value_name = "FILE")]
    cloud_config: Option<PathBuf>,
    /// The Secret that has Azure's configuration. An empty name leaves only the file
    #[arg(long, value_name = "NAME", default_value = SECRET_NAME, value_parser = secret_name)]
    cloud_config_secret_name: String,
    /// The namespace of that Secret
    #[arg(long, value_name = "NAMESPACE", default_value = SECRET_NAMESPACE, value_parser = flags::namespace)]
    cloud_config_secret_namespace: String,
    /// On Azure, always write a VM's whole disk list, and never call attachDetachDataDisks
    #[arg(long)]
    write_disk_lists: bool,
    /// On Azure, attach an in-tree volume that has ReadWrite caching with ReadOnly
    #[arg(long)]
    convert_rw_caching_mode_for_intree_pv: bool,
    /// On Cinder, the name that marks new volumes and snapshots as this cluster's
    #[arg(long, value_name = "NAME", default_value = cinder::DEFAULT_CLUSTER)]
    cluster: String,
    /// On Cinder, tie each volume to the nodes of its zone
    #[arg(long, value_name = "BOOL", default_value = "true", default_missing_value = "true")]
    #[arg(num_args = 0..=1, action = clap::ArgAction::Set)]
    with_topology: bool,
}

fn secret_name(text: &str) -> Result<String, &'static str> {
    let is_valid = text.is_empty() || diskmoor_types::is_object_name(text);
    is_valid.then(|| text.into()).ok_or("use the name that `kubectl get secrets` shows")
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
    args: Args,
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
        (Kind::Azure, None) => (azure(args, kube, authority).await?, keys::AZURE_DRIVER),
        (Kind::Cinder, None) => (cinder(args, authority)?, keys::CINDER_DRIVER),
    };
    Ok(Backend { cloud, driver: driver.unwrap_or(usual_name.into()), lost: future::pending().boxed() })
}

fn cinder(args: Args, authority: Authority) -> anyhow::Result<Arc<dyn Cloud>> {
    let env = cinder::Environment::of_process();
    let file = args.cloud_config.unwrap_or_else(|| env.default_file());
    info!("reading the cloud configuration from {}", file.display());
    let mut config = cinder::Config::read(&file, &env)?;
    (config.cluster, config.with_topology) = (args.cluster, args.with_topology);
    Ok(Arc::new(CinderCloud::new(config, authority)?))
}

async fn azure(args: Args, kube: &kube::Config, authority: Authority) -> anyhow::Result<Arc<dyn Cloud>> {
    let (source, bytes) = match args.cloud_config {
        Some(path) => Source::file(path).context("check --cloud-config")?,
        None => Source::find(kube, &args.cloud_config_secret_namespace, &args.cloud_config_secret_name).await?,
    };
    info!("reading the cloud configuration from {source}");
    let mut config = Config::parse(&bytes, &source.to_string())?;
    config.updates = UpdateOptions {
        write_disk_lists: args.write_disk_lists,
        in_tree_caches_reads_only: args.convert_rw_caching_mode_for_intree_pv,
    };
    let cloud = AzureCloud::connect(config, &Environment::of_process(), authority).await?;
    Ok(Arc::new(cloud.following(Arc::new(source))))
}
