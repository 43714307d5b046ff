//! Keeps a connection to the one driver that was found at the start, and makes calls over it.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use diskmoor_cloud::{
    Authority,
    traffic::{Ending, Requests},
};
use diskmoor_csi::v1::{ProbeRequest, controller_client::ControllerClient};
use diskmoor_types::{CloudError, Code, ErrorKind};
use tokio::{
    sync::watch,
    task::JoinHandle,
    time::{sleep, timeout},
};
use tonic::{Response, Status};
use tracing::{Instrument, info, info_span, warn};

use crate::{
    connection::Connection,
    fault,
    profile::{DiscoveryError, Profile},
};

const REDIAL: Duration = Duration::from_millis(250);
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a call waits for a driver that is restarting.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the driver may be away. After this, another replica's driver is the better hope.
const LONGEST_ABSENCE: Duration = Duration::from_secs(60);

/// Why the driver cannot be used again by this process.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DriverLost {
    #[error("the socket of CSI driver {old} is now served by {new}; check --csi-address, and restart the controller")]
    Replaced { old: String, new: String },
    #[error("CSI driver {0} came back with other capabilities; restart the controller, which then takes them up")]
    Changed(String),
    #[error("CSI driver {0} has been away for {secs} s; see its log, and restart the controller", secs = LONGEST_ABSENCE.as_secs())]
    Away(String),
}

pub(crate) struct DriverClient {
    /// The last connection, which may have closed.
    line: watch::Receiver<Result<Connection, DriverLost>>,
    authority: Authority,
    reconnect_task: JoinHandle<()>,
    pub(crate) requests: Requests,
}

impl DriverClient {
    /// Waits for as long as it takes the driver to be ready.
    pub(crate) async fn establish(socket: PathBuf, authority: Authority) -> (Self, Profile) {
        let (connection, closed, profile) = await_driver(&socket).await;
        let (sender, line) = watch::channel(Ok(connection));
        let reconnect_task = tokio::spawn(keep(socket, profile.clone(), closed, sender));
        (Self { line, authority, reconnect_task, requests: Requests::default() }, profile)
    }

    pub(crate) fn lost(&self) -> impl Future<Output = DriverLost> + use<> {
        let mut line = self.line.clone();
        async move {
            let lost = line.wait_for(Result::is_err).await.ok().and_then(|line| line.as_ref().err().cloned());
            match lost {
                Some(lost) => lost,
                None => std::future::pending().await,
            }
        }
    }

    /// Sends one request, once. `hidden` is what it holds that no error may show.
    pub(crate) async fn call<T, F: Future<Output = Result<Response<T>, Status>>>(
        &self,
        method: &'static str,
        hidden: &[&str],
        send: impl FnOnce(ControllerClient<Connection>) -> F,
    ) -> Result<T, CloudError> {
        self.send(method, hidden, |connection| send(connection.controller())).await
    }

    /// What a driver checks for this is its own choice.
    pub(crate) async fn probe(&self) -> Result<(), CloudError> {
        let reply = self
            .send("Probe", &[], |connection| async move { connection.identity().probe(ProbeRequest {}).await })
            .await?;
        let unready = "the CSI driver says that it is not ready; see its log";
        match reply.ready {
            Some(false) => Err(CloudError::new(ErrorKind::Retryable, Code::Unavailable, unready)),
            _ => Ok(()),
        }
    }

    async fn send<T, F: Future<Output = Result<Response<T>, Status>>>(
        &self,
        method: &'static str,
        hidden: &[&str],
        send: impl FnOnce(Connection) -> F,
    ) -> Result<T, CloudError> {
        let connection = self.connection().await?;
        self.authority.check()?;
        let (ending, result) = match send(connection.clone()).instrument(info_span!("csi", method)).await {
            Ok(reply) => (Ending::Ok, Ok(reply.into_inner())),
            Err(status) if connection.was_refused() => {
                (fault::ending(&status), Err(fault::refusal(method, &status, hidden)))
            }
            Err(status) => (Ending::Unanswered, Err(fault::no_answer(method, &status, hidden))),
        };
        self.requests.note(ending);
        result
    }

    async fn connection(&self) -> Result<Connection, CloudError> {
        let mut line = self.line.clone();
        let unsent = |message: String| CloudError::new(ErrorKind::Retryable, Code::Unavailable, message);
        match timeout(CALL_TIMEOUT, line.wait_for(|line| !line.as_ref().is_ok_and(|connection| !connection.is_open())))
            .await
        {
            Ok(Ok(line)) => line.as_ref().map(Connection::for_one_call).map_err(|lost| unsent(lost.to_string())),
            _ => Err(unsent("the CSI driver is not answering on its socket; see its log".into())),
        }
    }
}

impl Drop for DriverClient {
    fn drop(&mut self) {
        self.reconnect_task.abort();
    }
}

async fn keep(
    socket: PathBuf,
    known: Profile,
    mut closed: JoinHandle<()>,
    line: watch::Sender<Result<Connection, DriverLost>>,
) {
    let lost = loop {
        let _ = closed.await;
        warn!("the CSI driver has closed the connection");
        sleep(REDIAL).await;
        match timeout(LONGEST_ABSENCE, await_driver(&socket)).await {
            Ok((connection, next, profile)) if profile == known => {
                info!("the CSI driver is back");
                closed = next;
                line.send_modify(|line| *line = Ok(connection));
            }
            Ok((.., profile)) if profile.name == known.name => break DriverLost::Changed(known.name),
            Ok((.., profile)) => break DriverLost::Replaced { old: known.name, new: profile.name },
            Err(_) => break DriverLost::Away(known.name),
        }
    };
    line.send_modify(|line| *line = Err(lost));
}

async fn await_driver(socket: &Path) -> (Connection, JoinHandle<()>, Profile) {
    let mut reported = String::new();
    loop {
        let obstacle = match timeout(DISCOVERY_TIMEOUT, connect_and_discover(socket)).await {
            Ok(Ok(found)) => return found,
            Ok(Err(obstacle)) => obstacle.to_string(),
            Err(_) => "it does not answer; see its log".into(),
        };
        if obstacle != reported {
            warn!("waiting for the CSI driver at {}: {obstacle}", socket.display());
            reported = obstacle;
        }
        sleep(REDIAL).await;
    }
}

async fn connect_and_discover(socket: &Path) -> Result<(Connection, JoinHandle<()>, Profile), DiscoveryError> {
    let (connection, closed) = Connection::open(socket).await.map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => DiscoveryError::Forbidden(error),
        _ => DiscoveryError::Unreachable(error),
    })?;
    let profile = Profile::discover(&connection).await?;
    Ok((connection, closed, profile))
}
