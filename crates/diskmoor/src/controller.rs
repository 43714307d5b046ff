//! `diskmoor controller`: its flags, and the wiring of Kubernetes, the cloud and signals.

use std::{
    net::SocketAddr,
    num::{NonZeroU16, NonZeroUsize},
    path::PathBuf,
    pin::pin,
    time::Duration,
};

use clap::{ArgAction, ValueEnum};
use diskmoor_api::keys;
use diskmoor_cloud::Authority;
use diskmoor_controller::{CsiLists, ElectionSettings, Monitor, Settings};
use diskmoor_core::config::{DEFAULT_FENCE_AFTER, FailoverConfig, FenceMethod};

use crate::{
    cloud, csi_driver,
    flags::{address, driver_name, duration, kube_config, namespace, unix_socket},
    health, signals, telemetry,
};

#[derive(clap::Args)]
pub struct Args {
    /// The cluster to work on [default: $KUBECONFIG, ~/.kube/config, or the pod's own]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The cloud that has the disks
    #[arg(long, value_enum, default_value = "azure")]
    cloud: cloud::Kind,
    #[command(flatten)]
    cloud_args: cloud::Args,
    #[command(flatten)]
    csi: csi_driver::Args,
    /// The CSI driver whose volumes to attach [default: the cloud's own]
    #[arg(long, value_name = "NAME", value_parser = driver_name)]
    driver_name: Option<String>,
    /// Where the AzVolumes and AzVolumeAttachments are
    #[arg(long, default_value = keys::DEFAULT_NAMESPACE, value_parser = namespace)]
    namespace: String,
    /// Act only while holding the Leases. Turn it off only where no other attacher can run
    #[arg(long, value_name = "BOOL", default_value = "true", default_missing_value = "true")]
    #[arg(num_args = 0..=1, action = ArgAction::Set)]
    leader_election: bool,
    /// Where the Leases are. It has to be where the upstream driver keeps its own
    #[arg(long, value_name = "NAMESPACE", default_value = "kube-system", value_parser = namespace)]
    leader_election_namespace: String,
    /// How long a standby waits for a silent leader. The upstream driver waits for at least 15 s
    #[arg(long, value_name = "DURATION", default_value = "6s", value_parser = duration)]
    leader_election_lease_duration: Duration,
    /// How long a VM update may take. A detach that takes longer is forced, unless the node still uses the disk
    #[arg(long, value_name = "DURATION", default_value = "200s", value_parser = duration)]
    cloud_timeout: Duration,
    /// How often the records are compared with the cloud
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = duration)]
    audit_interval: Duration,
    /// How long a node may be silent before the disks that opted in to failover are fenced
    #[arg(long, value_name = "DURATION", default_value = "35s", value_parser = duration)]
    fence_after: Duration,
    /// The TCP port at which nodes with protected disks are probed. Nothing has to listen there. 0 turns probes off
    #[arg(long, value_name = "PORT", default_value = "9")]
    probe_port: u16,
    /// How a node that may still be running is kept from writing
    #[arg(long, value_enum, default_value = "detach")]
    fence_method: Method,
    /// How many nodes may be being fenced at once
    #[arg(long, value_name = "COUNT", default_value = "3")]
    max_failovers: NonZeroUsize,
    /// Attach new inline volumes. Whoever may create a pod can then name any disk in one
    #[arg(long)]
    allow_inline_volumes: bool,
    /// The node that this controller runs on. It hands over rather than fence that one
    #[arg(long, env = "NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,
    /// Serve /metrics, /healthz and /readyz at this address, such as :8080 [default: off]
    #[arg(long, value_name = "ADDRESS", value_parser = address)]
    http_endpoint: Option<SocketAddr>,
    /// Serve the webhook that steers pods to their disks at this address, such as :9443 [default: off]
    #[arg(long, value_name = "ADDRESS", value_parser = address)]
    webhook_endpoint: Option<SocketAddr>,
    /// Serve the CSI Controller service at this socket, such as unix:///csi/csi.sock, and leave the sidecars' jobs to
    /// them [default: off]
    #[arg(long, value_name = "URL", value_parser = unix_socket)]
    csi_endpoint: Option<PathBuf>,
    /// Offer ListVolumes, with the published nodes, at the CSI endpoint
    #[arg(long, requires = "csi_endpoint")]
    enable_list_volumes: bool,
    /// Offer ListSnapshots at the CSI endpoint
    #[arg(long, requires = "csi_endpoint")]
    enable_list_snapshots: bool,
    #[command(flatten)]
    telemetry: telemetry::Args,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Method {
    /// Force-detach the disks
    Detach,
    /// Power the VM off, which ends all of its pods
    PowerOff,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let telemetry = telemetry::start(args.telemetry)?;
    let backend = args.cloud.to_possible_value().unwrap_or_default();
    let result = control(args, Monitor::new(backend.get_name(), telemetry.sends_traces())).await;
    telemetry.finish(result).await
}

async fn control(args: Args, monitor: Monitor) -> anyhow::Result<()> {
    if args.fence_after < DEFAULT_FENCE_AFTER {
        tracing::warn!("--fence-after is under 35s, so one lost heartbeat of a stock kubelet can fence a healthy node");
    }
    if let Some(address) = args.http_endpoint {
        health::serve(address, health::of_controller(monitor.clone())).await?;
    }
    let config = kube_config(args.kubeconfig).await?;
    let authority = if args.leader_election { Authority::default() } else { Authority::unlimited() };
    let mut shutdown = pin!(signals::shutdown()?);
    let backend = cloud::connect(args.cloud, args.cloud_args, args.csi, args.driver_name, &config, authority.clone());
    let cloud::Backend { cloud, driver, lost } = tokio::select! {
        backend = backend => backend?,
        () = &mut shutdown => return Ok(()),
    };
    let election = ElectionSettings {
        namespace: args.leader_election_namespace,
        lease_duration: args.leader_election_lease_duration,
    };
    let settings = Settings {
        driver,
        namespace: args.namespace,
        election: args.leader_election.then_some(election),
        webhook: args.webhook_endpoint,
        csi_endpoint: args.csi_endpoint,
        csi_lists: CsiLists { volumes: args.enable_list_volumes, snapshots: args.enable_list_snapshots },
        cloud_timeout: args.cloud_timeout,
        audit_interval: args.audit_interval,
        allow_inline_volumes: args.allow_inline_volumes,
        failover: FailoverConfig {
            probe_port: NonZeroU16::new(args.probe_port),
            fence_after: args.fence_after,
            method: match args.fence_method {
                Method::Detach => FenceMethod::Detach,
                Method::PowerOff => FenceMethod::PowerOff,
            },
            at_once: args.max_failovers.get(),
            own_node: args.node_name,
        },
    };
    let mut end = Ok(());
    let stop = async {
        tokio::select! {
            () = shutdown => {}
            cause = lost => end = Err(cause),
        }
    };
    diskmoor_controller::run(config, cloud, authority, settings, monitor, stop).await?;
    end
}
