//! One HTTP/2 connection to the driver's socket, as a transport for the generated clients.
//!
//! It never connects again by itself, as a gRPC channel would: whoever listens then has to be identified first.

use std::{
    io,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll},
};

use diskmoor_csi::v1::{controller_client::ControllerClient, identity_client::IdentityClient, node_client::NodeClient};
use futures::future::BoxFuture;
use http_body_util::BodyExt;
use hyper::{
    HeaderMap, Request, Response, Uri,
    client::conn::http2::{self, SendRequest},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{net::UnixStream, task::JoinHandle};
use tonic::{body::Body, codegen::Service};

/// The largest reply that is read. Four times gRPC's usual limit, for drivers that list all volumes in one page.
pub const MAX_REPLY_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub(crate) struct Connection {
    sender: SendRequest<Body>,
    refused: Arc<AtomicBool>,
}

impl Connection {
    /// The task ends when the connection does.
    pub(crate) async fn open(socket: &Path) -> io::Result<(Self, JoinHandle<()>)> {
        let stream = TokioIo::new(UnixStream::connect(socket).await?);
        let (sender, connection) = http2::handshake(TokioExecutor::new(), stream).await.map_err(io::Error::other)?;
        Ok((Self { sender, refused: Arc::default() }, tokio::spawn(async move { drop(connection.await) })))
    }

    pub(crate) fn is_open(&self) -> bool {
        !self.sender.is_closed()
    }

    /// A handle whose [`Self::was_refused`] is about its own call alone.
    pub(crate) fn for_one_call(&self) -> Self {
        Self { sender: self.sender.clone(), refused: Arc::default() }
    }

    /// Whether the driver itself sent an error. The client gives a lost or unreadable reply a status code too.
    pub(crate) fn was_refused(&self) -> bool {
        self.refused.load(Ordering::SeqCst)
    }

    pub(crate) fn identity(&self) -> IdentityClient<Self> {
        IdentityClient::with_origin(self.clone(), origin())
    }

    pub(crate) fn node(&self) -> NodeClient<Self> {
        NodeClient::with_origin(self.clone(), origin())
    }

    pub(crate) fn controller(&self) -> ControllerClient<Self> {
        ControllerClient::with_origin(self.clone(), origin()).max_decoding_message_size(MAX_REPLY_BYTES)
    }
}

fn origin() -> Uri {
    Uri::from_static("http://localhost")
}

impl Service<Request<Body>> for Connection {
    type Response = Response<Body>;
    type Error = hyper::Error;
    type Future = BoxFuture<'static, hyper::Result<Response<Body>>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        self.sender.poll_ready(context)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (reply, refused) = (self.sender.send_request(request), self.refused.clone());
        let note = move |fields: &HeaderMap| {
            refused.fetch_or(fields.get("grpc-status").is_some_and(|code| code != "0"), Ordering::SeqCst);
        };
        Box::pin(async move {
            let reply = reply.await?;
            note(reply.headers());
            Ok(reply.map(|body| {
                Body::new(body.map_frame(move |frame| {
                    if let Some(trailers) = frame.trailers_ref() {
                        note(trailers);
                    }
                    frame
                }))
            }))
        })
    }
}
