//! The CSI node plugin: it puts attached disks to use on one node, and registers itself with the kubelet.
//!
//! It keeps next to nothing: each call starts from the record in the API server, the kernel's mount table, the
//! device itself and two small files for each disk, so a restart at any point is safe.

mod azure;
mod block_target;
mod btrfs;
mod device;
mod disk_reports;
mod error;
mod faults;
mod fenced;
mod filesystem;
mod format;
mod health;
mod inherit;
mod kill;
mod locks;
mod loop_devices;
mod measured_service;
mod metadata;
mod metrics;
mod mounts;
mod node_info;
mod openstack;
mod platform;
mod probe;
mod processes;
mod records;
mod registration;
mod release_requests;
mod released;
mod replicas;
mod report;
mod request;
pub mod reservations;
mod scheduled_events;
mod service;
mod staged_volume;
mod staged_volumes;
mod sysfs;
mod tool;
mod tuning;
mod vm_size;
mod volumes;

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use diskmoor_csi::{
    registration::registration_server::RegistrationServer,
    socket::{self, Socket},
    v1::{identity_server::IdentityServer, node_server::NodeServer},
};
use tonic::service::Routes;
use tracing::warn;

pub use self::{
    azure::Azure,
    block_target::BlockTarget,
    health::Health,
    metadata::METADATA_ENDPOINT,
    metrics::Metrics,
    node_info::NodeInfoOptions,
    openstack::OpenStack,
    platform::{HostPaths, Platform},
};
use self::{
    disk_reports::DiskReports, measured_service::MeasuredService, records::Records, registration::Registrar,
    released::ReleasedEpochs, report::Report, reservations::Reservations, service::Service,
    staged_volumes::StagedVolumes, volumes::Volumes,
};

/// The kubelet's largest request, with its secrets, is a small part of this.
const MAX_MESSAGE_BYTES: usize = 2 << 20;
/// How long running calls may take at a shutdown, within the 30 s that a pod is given to stop.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(25);

pub struct Settings {
    pub node: String,
    pub driver: String,
    pub namespace: String,
    /// The kubelet's folder, which has the same path for the kubelet and for this process.
    pub kubelet_dir: PathBuf,
    pub host: HostPaths,
    pub node_info: NodeInfoOptions,
    /// Takes the place of the devices' own persistent reservations. Only a benchmark on loop devices has one.
    pub emulated_reservations: Option<reservations::OpenTarget>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot make a client for the instance metadata: {0}; check --metadata-endpoint")]
    Metadata(#[from] reqwest::Error),
    #[error("cannot use {path}: {cause}; check --kubelet-dir, and that the plugin runs as root")]
    Path { path: PathBuf, cause: io::Error },
    #[error("cannot tell which disks are in use: {0}")]
    StagedVolumes(String),
    #[error("another node plugin for this driver holds {0}; stop it first")]
    Running(PathBuf),
    #[error("{0}; check --kubelet-dir, and that the plugin runs as root")]
    Socket(#[from] socket::Error),
}

impl StartError {
    fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Path { path: path.into(), cause }
    }
}

/// Serves the kubelet until `shutdown`, then lets the calls under way finish.
pub async fn run(
    client: kube::Client,
    platform: Arc<dyn Platform>,
    settings: Settings,
    health: Health,
    metrics: Metrics,
    shutdown: impl Future<Output = ()>,
) -> Result<(), StartError> {
    let settings = Arc::new(settings);
    let home = settings.kubelet_dir.join("plugins").join(&settings.driver);
    let _only_instance = lock(&home)?;

    let records = Records::new(client.clone(), &settings, platform.clone());
    let report = Arc::new(Report::new(client.clone(), &settings));
    let open = || {
        let released = ReleasedEpochs::open(home.join("released"))?;
        let staged_volumes = StagedVolumes::open(home.join("in-use"), &released)?;
        inherit::inherit(&staged_volumes, &released, &settings, &*platform).map(|()| (staged_volumes, released))
    };
    let record_api = kube::Api::namespaced(client.clone(), &settings.namespace);
    let (staged_volumes, released) = open().map_err(|error| StartError::StagedVolumes(error.to_string()))?;
    let volumes = Arc::new(Volumes {
        platform: platform.clone(),
        host: settings.host.clone(),
        records: records.clone(),
        report: report.clone(),
        kubelet_dir: settings.kubelet_dir.clone(),
        staged_volumes,
        disks: DiskReports::new(released.clone()),
        released,
        reservations: Reservations::new(record_api, &settings.node, &settings.driver).into(),
        emulated_reservations: settings.emulated_reservations.clone(),
        found_devices: Default::default(),
        locks: Default::default(),
        flag_locks: Default::default(),
        unstaged: Default::default(),
        vm_size: Default::default(),
    });
    let service = Arc::new(Service::new(client, settings.clone(), platform, volumes.clone()));
    metrics.observe(metrics::Sources { staged_volumes: volumes.staged_volumes.clone(), driver_node: report.objects() });
    let measured = MeasuredService { service: service.clone(), metrics };

    // The kubelet calls the first socket as soon as it sees the second.
    let csi = Socket::bind(home.join("csi.sock"))?;
    let registrar = Registrar { driver: settings.driver.clone(), endpoint: csi.path().into(), health: health.clone() };
    let registry_path = settings.kubelet_dir.join(format!("plugins_registry/{}-reg.sock", settings.driver));
    let registry = Socket::bind(registry_path.clone())?;
    let follows_cloud = settings.node_info.max_volumes.is_none();
    let csi_routes = Routes::new(NodeServer::new(measured).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(IdentityServer::from_arc(service).max_decoding_message_size(MAX_MESSAGE_BYTES));
    let registry_routes = Routes::new(RegistrationServer::new(registrar).max_decoding_message_size(MAX_MESSAGE_BYTES));

    tokio::select! {
        // The replies to requests are taken from a newly read object before its status is compared with the truth.
        biased;
        error = csi.serve(csi_routes) => return Err(error.into()),
        error = registry.serve(registry_routes) => return Err(error.into()),
        () = report.watch() => {}
        () = release_requests::follow(&volumes) => {}
        () = report.follow(&health, &volumes.staged_volumes, &volumes.disks) => {}
        () = report.prune(&records) => {}
        () = volumes.vm_size.follow(&report, follows_cloud.then_some(&registry_path)) => {}
        () = scheduled_events::follow(&report, &*volumes.platform) => {}
        () = fenced::follow(&volumes) => {}
        () = volumes::follow_reservations(&volumes) => {}
        () = faults::follow(&volumes) => {}
        () = kill::follow(&volumes) => {}
        () = replicas::follow(&volumes) => {}
        () = volumes.released.prune_daily() => {}
        () = shutdown => {}
    }
    if tokio::time::timeout(DRAIN_TIMEOUT, volumes.locks.drain()).await.is_err() {
        warn!("stopping with calls under way; the kubelet will repeat them");
    }
    Ok(())
}

/// Calls on one volume are kept apart in memory, which takes there being one process.
fn lock(home: &Path) -> Result<File, StartError> {
    let path = home.join("lock");
    let file = fs::create_dir_all(home).and_then(|()| File::create(&path)).map_err(StartError::at(&path))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(StartError::Running(path)),
        Err(TryLockError::Error(cause)) => Err(StartError::Path { path, cause }),
    }
}
