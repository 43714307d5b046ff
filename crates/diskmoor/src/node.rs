//! `diskmoor node`: its flags, and the wiring of Kubernetes, the platform and signals.

use std::{
    net::SocketAddr,
    path::{PathBuf, absolute},
    sync::Arc,
};

use diskmoor_api::keys;
use diskmoor_node::{
    Azure, Health, HostPaths, METADATA_ENDPOINT, Metrics, NodeInfoOptions, OpenStack, Platform, Settings,
};
use url::Url;

use crate::{cloud, flags, health, signals, telemetry};

#[derive(clap::Args)]
pub struct Args {
    /// The name of this Node
    #[arg(long, value_name = "NAME", env = "NODE_NAME", value_parser = node_name)]
    node_name: String,
    /// The cluster that the node is in [default: $KUBECONFIG, ~/.kube/config, or the pod's own]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The cloud that the node runs in
    #[arg(long, value_enum, default_value = "azure")]
    cloud: cloud::Kind,
    /// The CSI driver to register as [default: the cloud's own]
    #[arg(long, value_name = "NAME", value_parser = flags::driver_name)]
    driver_name: Option<String>,
    /// Where the AzVolumeAttachments and AzDriverNodes are
    #[arg(long, default_value = keys::DEFAULT_NAMESPACE, value_parser = flags::namespace)]
    namespace: String,
    /// The kubelet's folder. In a container it has to be mounted at the same path, with Bidirectional propagation
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// Where the node's devices are
    #[arg(long, value_name = "DIR", default_value = "/dev")]
    dev_root: PathBuf,
    /// Where the node's sysfs is
    #[arg(long, value_name = "DIR", default_value = "/sys")]
    sys_root: PathBuf,
    /// The instance metadata service, which tells the node about its VM
    #[arg(long, value_name = "URL", default_value = METADATA_ENDPOINT, value_parser = endpoint)]
    metadata_endpoint: Url,
    /// How many volumes the scheduler may put on this node [default: on Azure by the VM's size, else 16; on
    /// OpenStack 256]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    max_volumes: Option<u32>,
    /// How many of the VM size's slots to keep for disks that are not Kubernetes volumes
    #[arg(long, value_name = "COUNT", default_value = "0")]
    reserved_data_disk_slot_num: u32,
    /// On Azure, take the node's zone and size from its labels, and not only when the instance metadata fails
    #[arg(long, value_name = "BOOL", default_value = "false", default_missing_value = "true")]
    #[arg(num_args = 0..=1, action = clap::ArgAction::Set)]
    get_node_info_from_labels: bool,
    /// Report the node's zone. Without it, the node gets only disks that are in no zone
    #[arg(long, value_name = "BOOL", default_value = "true", default_missing_value = "true")]
    #[arg(num_args = 0..=1, action = clap::ArgAction::Set)]
    support_zone: bool,
    /// Report the node's topology. On Cinder, turn it off together with the controller's flag of this name
    #[arg(long, value_name = "BOOL", default_value = "true", default_missing_value = "true")]
    #[arg(num_args = 0..=1, action = clap::ArgAction::Set)]
    with_topology: bool,
    /// Topology to report beside the zone
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = segment)]
    additional_topology: Vec<(String, String)>,
    /// On Azure, use the device at a disk's LUN without asking the instance metadata which disk that is
    #[arg(long)]
    trust_lun: bool,
    /// Send reservation commands to the Azure emulator at this address, for the benchmark on loop devices
    #[cfg(feature = "sandbox")]
    #[arg(long, hide = true)]
    emulated_reservations: Option<SocketAddr>,
    /// Serve /healthz, /readyz and /metrics at this address, such as :8080 [default: off]
    #[arg(long, value_name = "ADDRESS", value_parser = flags::address)]
    http_endpoint: Option<SocketAddr>,
    #[command(flatten)]
    telemetry: telemetry::Args,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let telemetry = telemetry::start(args.telemetry)?;
    let result = serve(args).await;
    telemetry.finish(result).await
}

async fn serve(args: Args) -> anyhow::Result<()> {
    let host = HostPaths { dev: absolute(args.dev_root)?, sys: absolute(args.sys_root)? };
    let (platform, usual_name): (Arc<dyn Platform>, _) = match args.cloud {
        cloud::Kind::Azure => (
            Arc::new(Azure::new(host.clone(), &args.metadata_endpoint)?.trusting_lun(args.trust_lun)),
            keys::AZURE_DRIVER,
        ),
        cloud::Kind::Cinder => (Arc::new(OpenStack::new(host.clone(), &args.metadata_endpoint)?), keys::CINDER_DRIVER),
        cloud::Kind::Csi => anyhow::bail!("--cloud csi is for the controller; on nodes, run the driver's own plugin"),
    };
    let (driver, health) = (args.driver_name.unwrap_or(usual_name.into()), Health::default());
    let metrics = Metrics::new(&driver, health.clone());
    if let Some(address) = args.http_endpoint {
        health::serve(address, health::of_plugin(health.clone(), metrics.clone())).await?;
    }
    let client = flags::kube_client(flags::kube_config(args.kubeconfig).await?)?;
    let settings = Settings {
        #[cfg(feature = "sandbox")]
        emulated_reservations: args
            .emulated_reservations
            .map(|at| diskmoor_sandbox::remote_disks::of(&args.node_name, at)),
        #[cfg(not(feature = "sandbox"))]
        emulated_reservations: None,
        node: args.node_name,
        driver,
        namespace: args.namespace,
        kubelet_dir: absolute(args.kubelet_dir)?,
        host,
        node_info: NodeInfoOptions {
            max_volumes: args.max_volumes,
            reserved_slots: args.reserved_data_disk_slot_num,
            prefer_labels: args.get_node_info_from_labels,
            without_zone: !args.support_zone,
            without_topology: !args.with_topology,
            additional_topology: args.additional_topology,
        },
    };
    Ok(diskmoor_node::run(client, platform, settings, health, metrics, signals::shutdown()?).await?)
}

fn node_name(text: &str) -> Result<String, String> {
    let valid = diskmoor_types::is_object_name(text);
    valid.then(|| text.into()).ok_or_else(|| "use the name that `kubectl get nodes` shows".into())
}

fn segment(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned()));
    pair.filter(|(key, _)| !key.is_empty()).ok_or("write it as a Node's label, like example.com/rack=7")
}

fn endpoint(text: &str) -> Result<Url, String> {
    let url = Url::parse(text).ok().filter(|url| url.scheme() == "http" && url.query().is_none());
    url.ok_or_else(|| "write it like http://127.0.0.1:8080".into())
}
