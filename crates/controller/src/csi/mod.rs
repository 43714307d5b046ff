//! The CSI Identity and Controller services, through which sidecars or any other caller can drive the controller.
//!
//! Whatever concerns a disk's attachments goes through its planner. Creations and snapshots go straight to the back
//! end, since their callers keep the note of them.

mod attachments;
mod controller;
mod identity;
mod lists;
mod locks;
mod planner_calls;
mod request;
mod snapshots;
mod volumes;

use std::{sync::Arc, time::Duration};

use diskmoor_csi::{
    socket::{self, Socket},
    v1::{controller_server::ControllerServer, identity_server::IdentityServer},
};
use diskmoor_types::{Capabilities, CloudError, Code};
use tonic::{Status, service::Routes};

use self::locks::{LockKey, VolumeLocks};
use crate::{
    cluster::Cluster,
    executor::Executor,
    settings::{CsiLists, Settings},
};

const MAX_MESSAGE_BYTES: usize = 4 << 20;

struct Service {
    cluster: Arc<Cluster>,
    executor: Arc<Executor>,
    capabilities: Capabilities,
    lists: CsiLists,
    locks: VolumeLocks,
}

/// Serves at the CSI endpoint, and returns only if it cannot go on. Without an endpoint it does nothing.
pub(crate) async fn serve(settings: &Settings, cluster: Arc<Cluster>, executor: Arc<Executor>) -> socket::Error {
    let socket = match settings.csi_endpoint.clone().map(Socket::bind_unused) {
        Some(Ok(socket)) => socket,
        Some(Err(error)) => return error,
        None => return std::future::pending().await,
    };
    let service = Arc::new(Service {
        capabilities: executor.cloud.capabilities(),
        lists: settings.csi_lists,
        cluster,
        executor,
        locks: VolumeLocks::default(),
    });
    let routes = Routes::new(ControllerServer::from_arc(service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(IdentityServer::from_arc(service).max_decoding_message_size(MAX_MESSAGE_BYTES));
    socket.serve(routes).await
}

impl Service {
    /// Runs `work` in a task of its own, so that it ends, and keeps its locks, even if the caller hangs up.
    async fn run_detached<T, F>(
        &self,
        keys: Vec<LockKey>,
        time_left: Duration,
        work: impl FnOnce(Arc<Executor>) -> F,
    ) -> Result<T, Status>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Status>> + Send + 'static,
    {
        let (guard, work) = (self.locks.take(keys)?, work(self.executor.clone()));
        let (sender, result) = tokio::sync::oneshot::channel();
        let task = async move {
            let result = work.await;
            drop(guard);
            if let Err(Err(status)) = sender.send(result) {
                tracing::warn!(code = ?status.code(), "failed after its caller had left: {}", status.message());
            }
        };
        tokio::spawn(tracing::Instrument::in_current_span(task));
        match tokio::time::timeout(time_left, result).await {
            Ok(Ok(result)) => result,
            Ok(Err(_)) => Err(Status::unavailable("the call ended unexpectedly; see the controller's log")),
            Err(_) => Err(Status::deadline_exceeded("the work goes on, and waits for the cloud; call again")),
        }
    }
}

fn refusal((code, message): (Code, String)) -> Status {
    Status::new(tonic::Code::from_i32(code as i32), message)
}

fn failure(error: CloudError) -> Status {
    refusal((error.status_code(), error.message))
}
