//! OpenStack on loopback: Keystone, Cinder and Nova, as far as volumes go, for one member of one project.
//!
//! `e2e/openstack` compares its answers with those of the real services.
//!
//! ```text
//! let openstack = OpenStack::start(Options::default()).await?;
//! let server = openstack.add_server(ServerSpec::new("node-a"));
//! let volume = openstack.add_volume(VolumeSpec::new("data"));
//! let files = openstack.write_config(dir)?;      // give files.cloud_conf to the client
//! assert!(!openstack.is_attached(&server.id, &volume));
//! ```

mod drive;
mod error;
mod fault;
mod guests;
mod model;
mod rest;
mod spec;
mod world;

use std::{
    net::SocketAddr,
    ops::Deref,
    path::{Path, PathBuf},
};

use axum::{
    Router,
    body::Bytes,
    extract::{ConnectInfo, State},
    http::{HeaderMap, Method, Uri},
    response::Response,
};
use serde_json::json;

pub use self::{
    error::ApiError,
    fault::{Call, Fault, Op},
    spec::{Bus, Options, Quota, Server, ServerSpec, ServerStatus, Snapshot, Volume, VolumeSpec},
    world::World,
};
pub use crate::Injected;
use crate::{
    Result,
    config::{folder, write},
    socket::{Line, Serving, Sockets, respond},
};

pub const REGION: &str = "RegionOne";
/// A region that comes first in the catalog and has nothing of the test's in it, to catch a client that ignores the
/// region.
pub const OTHER_REGION: &str = "RegionTwo";
/// The user's name. The user is in the domain with id `default` and name `Default`, as is the project.
pub const USER: &str = "kubernetes";
pub const USER_ID: &str = "05e2000000004000800000000000d15c";
pub const PROJECT: &str = "kubernetes";
pub const PROJECT_ID: &str = "920ec70000004000800000000000d15c";
pub const CREDENTIAL_NAME: &str = "diskmoor";
pub const CREDENTIAL_ID: &str = "c2ed000000004000800000000000d15c";
/// The default zone of both servers and volumes.
pub const ZONE: &str = "nova";
pub const DEFAULT_TYPE: &str = "__DEFAULT__";
pub const MULTIATTACH_TYPE: &str = "multiattach";

/// A running emulator. It stops when it is dropped, and dereferences to its [`World`].
pub struct OpenStack {
    _serving: Serving,
    url: String,
    ca_pem: String,
    metadata_address: Option<SocketAddr>,
    world: World,
}

/// Absolute paths of the files that [`OpenStack::write_config`] wrote.
#[derive(Clone, Debug)]
pub struct ConfigFiles {
    /// Logs in with the application credential.
    pub cloud_conf: PathBuf,
    /// A `clouds.yaml` that has one cloud, `openstack`, which logs in with the password.
    pub clouds_yaml: PathBuf,
    pub ca_cert: PathBuf,
}

impl OpenStack {
    /// Serves HTTPS on a free port of [`Options::address`], from a thread of its own.
    pub async fn start(options: Options) -> Result<Self> {
        let sockets = Sockets::bind(options.address, options.metadata_address)?;
        let (url, ca_pem, metadata_address) = (sockets.url.clone(), sockets.ca_pem.clone(), sockets.metadata_address);
        let guests = options.backing.as_deref().map(guests::Guests::new).transpose()?;
        let world = World::new(rest::Service::new(options, guests, url.clone()));
        let app = Router::new().fallback(answer).with_state(world.clone());
        let metadata_app = Router::new().fallback(answer_metadata).with_state(world.clone());
        let watched = world.clone();
        let serving = sockets.serve(app, metadata_app, Some(move || drop(watched.now()))).await?;
        Ok(Self { _serving: serving, url, ca_pem, metadata_address, world })
    }

    /// `https://{address}:{port}`, with no slash at the end.
    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn auth_url(&self) -> String {
        format!("{}/identity/v3", self.url)
    }

    /// What stands for the metadata service's `http://{address}` on the server with this id or name. `None` without
    /// [`Options::metadata_address`].
    pub fn metadata_url(&self, server: &str) -> Option<String> {
        self.metadata_address.map(|address| format!("http://{address}/{server}"))
    }

    /// The certificate of the authority that signed the server's.
    pub fn ca_pem(&self) -> &str {
        &self.ca_pem
    }

    /// A handle that can be cloned and sent elsewhere. It does not keep the server running.
    pub fn world(&self) -> World {
        self.world.clone()
    }

    /// Writes `cloud.conf`, `clouds.yaml` and `ca.crt` into `dir`, which is made if it is missing.
    pub fn write_config(&self, dir: impl AsRef<Path>) -> Result<ConfigFiles> {
        let dir = folder(dir.as_ref())?;
        let ca_cert = write(dir.join("ca.crt"), &self.ca_pem)?;
        // JSON's quoting is also that of the two formats.
        let (auth_url, ca) = (self.auth_url(), json!(ca_cert.to_string_lossy()));
        let (secret, password) = (self.credential_secret(), self.password());
        let cloud_conf = format!(
            "[Global]\nauth-url={auth_url}\nregion={REGION}\nca-file={ca}\n\
             application-credential-id={CREDENTIAL_ID}\napplication-credential-secret={secret}\n"
        );
        let clouds_yaml = format!(
            r#"clouds:
  openstack:
    region_name: {REGION}
    cacert: {ca}
    auth:
      auth_url: {auth_url}
      username: {USER}
      password: "{password}"
      project_name: {PROJECT}
      user_domain_name: Default
      project_domain_name: Default
"#
        );
        Ok(ConfigFiles {
            cloud_conf: write(dir.join("cloud.conf"), &cloud_conf)?,
            clouds_yaml: write(dir.join("clouds.yaml"), &clouds_yaml)?,
            ca_cert,
        })
    }
}

impl Deref for OpenStack {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

async fn answer(
    State(world): State<World>,
    ConnectInfo(line): ConnectInfo<Line>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let reply = world.now().receive(rest::Request::new(method, &uri, headers, &body));
    line.deliver(reply, respond).await
}

async fn answer_metadata(State(world): State<World>, uri: Uri) -> Response {
    respond(world.now().instance_metadata(uri.path()))
}
