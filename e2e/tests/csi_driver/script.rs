//! A CSI driver on a Unix socket that a test can make fail, hang and restart. It keeps to the specification, and
//! refuses a call that it did not advertise.

mod controller;

use std::{
    any::Any,
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    os::unix::net::UnixListener,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use diskmoor_csi::v1::{
    self as csi,
    controller_server::ControllerServer,
    identity_server::{Identity, IdentityServer},
    node_server::{Node, NodeServer},
    node_service_capability as node,
    plugin_capability::{self as plugin, service::Type as Service},
};
pub use diskmoor_csi::v1::{controller_service_capability::rpc::Type as Rpc, plugin_capability::volume_expansion};
use tempfile::TempDir;
use tokio::{
    runtime::{Builder, Runtime},
    sync::oneshot,
};
use tonic::{Code, Request, Response, Status, transport::Server};

pub const PUBLISH: &str = "ControllerPublishVolume";
pub const UNPUBLISH: &str = "ControllerUnpublishVolume";

type Reply<T> = Result<Response<T>, Status>;

pub enum ScriptedFault {
    Refuse(Code, String),
    /// The call has its effect, and then fails.
    FailAfter(Code),
    /// The call has its effect, and does not return until it is [released](Driver::release).
    HangAfter,
}

#[derive(Default)]
pub struct Volume {
    pub bytes: i64,
    pub nodes: BTreeSet<String>,
    pub source: Option<csi::VolumeContentSource>,
}

/// What the driver says of itself, and the storage behind it, which outlives a restart.
#[derive(Default)]
pub struct State {
    pub name: String,
    pub unready: bool,
    /// The Controller service's calls. With none, the driver has no such service.
    pub rpcs: Vec<Rpc>,
    pub topology: bool,
    pub expansion: Option<volume_expansion::Type>,
    /// The driver expands volumes on the node. Otherwise it has no Node service.
    pub expands_on_node: bool,
    /// The driver makes every volume empty and of this size, whatever was asked.
    pub fixed_size: Option<i64>,
    pub volumes: BTreeMap<String, Volume>,
    pub snapshots: BTreeMap<String, csi::Snapshot>,
    pub tricks: HashMap<&'static str, VecDeque<ScriptedFault>>,
    calls: Vec<(&'static str, Instant, Box<dyn Any + Send>)>,
    hanging: Vec<oneshot::Sender<()>>,
}

pub struct Driver {
    plugin: Plugin,
    dir: TempDir,
    /// The driver's own runtime, so that ending it cuts every connection as a killed process would.
    runtime: Option<Runtime>,
}

#[derive(Clone)]
struct Plugin(Arc<Mutex<State>>);

impl Driver {
    /// A driver that is not yet listening.
    pub fn new(name: &str, rpcs: &[Rpc]) -> Self {
        let state = State { name: name.into(), rpcs: rpcs.into(), ..State::default() };
        Self { plugin: Plugin(Arc::new(Mutex::new(state))), dir: TempDir::new().unwrap(), runtime: None }
    }

    pub fn socket(&self) -> PathBuf {
        self.dir.path().join("csi.sock")
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.plugin.state()
    }

    pub fn start(&mut self) {
        self.stop();
        let _ = std::fs::remove_file(self.socket());
        let (listener, plugin) = (UnixListener::bind(self.socket()).unwrap(), self.plugin.clone());
        listener.set_nonblocking(true).unwrap();
        let runtime = self.runtime.insert(Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());
        runtime.spawn(async move {
            let listener = tokio::net::UnixListener::from_std(listener).unwrap();
            let incoming =
                futures::stream::poll_fn(|it| listener.poll_accept(it).map_ok(|(stream, _)| stream).map(Some));
            let (identity, node) = (IdentityServer::new(plugin.clone()), NodeServer::new(plugin.clone()));
            let services = Server::builder().add_service(identity).add_service(node);
            services.add_service(ControllerServer::new(plugin)).serve_with_incoming(incoming).await
        });
    }

    pub fn stop(&mut self) {
        self.runtime.take().map(|runtime| std::thread::spawn(move || drop(runtime)).join());
    }

    pub fn add_volume(&self, id: &str) {
        self.state().volumes.insert(id.into(), Volume::default());
    }

    pub fn nodes_of(&self, volume: &str) -> Vec<String> {
        self.state().volumes[volume].nodes.iter().cloned().collect()
    }

    /// Sets a fault for the next call of `method` that has none yet.
    pub fn play(&self, method: &'static str, trick: ScriptedFault) {
        self.state().tricks.entry(method).or_default().push_back(trick);
    }

    /// Lets the calls that hang return.
    pub fn release(&self) {
        self.state().hanging.clear();
    }

    pub fn count(&self, method: &str) -> usize {
        self.arrivals(method).len()
    }

    /// When each call of this method arrived.
    pub fn arrivals(&self, method: &str) -> Vec<Instant> {
        self.state().calls.iter().filter(|(called, ..)| *called == method).map(|(_, at, _)| *at).collect()
    }

    /// Every request of this type so far.
    pub fn requests<T: Clone + 'static>(&self) -> Vec<T> {
        self.state().calls.iter().filter_map(|(.., request)| request.downcast_ref().cloned()).collect()
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Plugin {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    async fn serve<Q: Clone + Send + 'static, A>(
        &self,
        (method, rpc): (&'static str, Rpc),
        request: Request<Q>,
        work: impl FnOnce(&mut State, Q) -> Result<A, Status>,
    ) -> Reply<A> {
        let (hold, released) = oneshot::channel();
        let reply = {
            let (mut state, request) = (self.state(), request.into_inner());
            state.calls.push((method, Instant::now(), Box::new(request.clone())));
            match state.tricks.entry(method).or_default().pop_front() {
                _ if !state.rpcs.contains(&rpc) => return Err(Status::unimplemented(method)),
                None => return work(&mut state, request).map(Response::new),
                Some(ScriptedFault::Refuse(code, message)) => return Err(Status::new(code, message)),
                Some(ScriptedFault::FailAfter(code)) => {
                    return work(&mut state, request).and(Err(Status::new(code, "too late")));
                }
                Some(ScriptedFault::HangAfter) => state.hanging.push(hold),
            }
            work(&mut state, request)
        };
        let _ = released.await;
        reply.map(Response::new)
    }
}

#[tonic::async_trait]
impl Identity for Plugin {
    async fn get_plugin_info(&self, _: Request<csi::GetPluginInfoRequest>) -> Reply<csi::GetPluginInfoResponse> {
        Ok(Response::new(csi::GetPluginInfoResponse { name: self.state().name.clone(), vendor_version: "1".into() }))
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<csi::GetPluginCapabilitiesRequest>,
    ) -> Reply<csi::GetPluginCapabilitiesResponse> {
        let state = self.state();
        let service = |kind: Service| plugin::Type::Service(plugin::Service { r#type: kind.into() });
        let kinds = [
            (!state.rpcs.is_empty()).then(|| service(Service::ControllerService)),
            state.topology.then(|| service(Service::VolumeAccessibilityConstraints)),
            state.expansion.map(|kind| plugin::Type::VolumeExpansion(plugin::VolumeExpansion { r#type: kind.into() })),
        ];
        let capabilities = kinds.into_iter().flatten().map(|kind| csi::PluginCapability { r#type: Some(kind) });
        Ok(Response::new(csi::GetPluginCapabilitiesResponse { capabilities: capabilities.collect() }))
    }

    async fn probe(&self, _: Request<csi::ProbeRequest>) -> Reply<csi::ProbeResponse> {
        Ok(Response::new(csi::ProbeResponse { ready: self.state().unready.then_some(false) }))
    }
}

macro_rules! node_service {
    ($($method:ident($request:ident) -> $response:ident,)*) => {
        #[tonic::async_trait]
        impl Node for Plugin {
            async fn node_get_capabilities(
                &self,
                _: Request<csi::NodeGetCapabilitiesRequest>,
            ) -> Reply<csi::NodeGetCapabilitiesResponse> {
                let rpc = node::Type::Rpc(node::Rpc { r#type: node::rpc::Type::ExpandVolume.into() });
                let capabilities = vec![csi::NodeServiceCapability { r#type: Some(rpc) }];
                let reply = Response::new(csi::NodeGetCapabilitiesResponse { capabilities });
                self.state().expands_on_node.then_some(reply).ok_or(Status::unimplemented("no Node service"))
            }

            $(async fn $method(&self, _: Request<csi::$request>) -> Reply<csi::$response> {
                Err(Status::unimplemented("for a kubelet"))
            })*
        }
    };
}

node_service! {
    node_stage_volume(NodeStageVolumeRequest) -> NodeStageVolumeResponse,
    node_unstage_volume(NodeUnstageVolumeRequest) -> NodeUnstageVolumeResponse,
    node_publish_volume(NodePublishVolumeRequest) -> NodePublishVolumeResponse,
    node_unpublish_volume(NodeUnpublishVolumeRequest) -> NodeUnpublishVolumeResponse,
    node_get_volume_stats(NodeGetVolumeStatsRequest) -> NodeGetVolumeStatsResponse,
    node_expand_volume(NodeExpandVolumeRequest) -> NodeExpandVolumeResponse,
    node_get_info(NodeGetInfoRequest) -> NodeGetInfoResponse,
}
