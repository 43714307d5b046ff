//! An emulator's sockets, on a thread of their own: the API over TLS, and instance metadata over plain HTTP.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll},
    thread::{self, JoinHandle},
    time::{Duration, UNIX_EPOCH},
};

use axum::{
    Router,
    body::Body,
    extract::connect_info::Connected,
    http::StatusCode,
    response::{IntoResponse, Response},
    serve::{IncomingStream, Listener},
};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpStream},
    sync::oneshot,
    task::JoinSet,
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use crate::{Result, rest::Reply};

/// How late something can happen in the cloud while nobody asks it anything.
const TICK: Duration = Duration::from_millis(20);

/// Bound, but not yet served.
pub(crate) struct Sockets {
    pub url: String,
    pub ca_pem: String,
    pub metadata_address: Option<SocketAddr>,
    api: std::net::TcpListener,
    metadata: Option<std::net::TcpListener>,
    tls: TlsAcceptor,
}

/// Dropping it stops the thread.
pub(crate) struct Serving(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl Sockets {
    pub fn bind(address: IpAddr, metadata: Option<SocketAddr>) -> Result<Self> {
        let (ca_pem, tls) = certify(address)?;
        let api = listen((address, 0).into())?;
        let metadata = metadata.map(listen).transpose()?;
        let metadata_address = metadata.as_ref().map(|socket| socket.local_addr()).transpose()?;
        Ok(Self { url: format!("https://{}", api.local_addr()?), ca_pem, metadata_address, api, metadata, tls })
    }

    /// A model moves only when it is looked at, and a guest that waits for a device does not look at it. `tick` does.
    pub async fn serve(
        self,
        app: Router,
        metadata_app: Router,
        tick: Option<impl Fn() + Send + 'static>,
    ) -> Result<Serving> {
        let Self { api, metadata, tls, .. } = self;
        let (stop, stopped) = oneshot::channel();
        let (report, started) = oneshot::channel();
        let thread = thread::Builder::new().name("emulator".into()).spawn(move || {
            let ready = tokio::runtime::Builder::new_current_thread().enable_all().build().and_then(|runtime| {
                let tcp = runtime.block_on(async { TcpListener::from_std(api) })?;
                let listener = TlsListener { tcp, tls, handshakes: JoinSet::new() };
                runtime.spawn(axum::serve(listener, app.into_make_service_with_connect_info::<Line>()).into_future());
                if let Some(socket) = metadata {
                    let tcp = runtime.block_on(async { TcpListener::from_std(socket) })?;
                    runtime.spawn(axum::serve(tcp, metadata_app).into_future());
                }
                if let Some(tick) = tick {
                    runtime.spawn(async move {
                        loop {
                            tokio::time::sleep(TICK).await;
                            tick();
                        }
                    });
                }
                Ok(runtime)
            });
            match ready {
                Ok(runtime) => {
                    drop(report.send(Ok(())));
                    let _ = runtime.block_on(stopped);
                }
                Err(error) => {
                    let _ = report.send(Err(error));
                }
            }
        })?;
        started.await.map_err(io::Error::other)??;
        Ok(Serving(Some((stop, thread))))
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            drop(thread.join());
        }
    }
}

fn listen(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let socket = std::net::TcpListener::bind(address)
        .map_err(|error| io::Error::new(error.kind(), format!("{address}: {error}")))?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// Makes an authority, and a server certificate from it. Neither key leaves memory.
fn certify(address: IpAddr) -> Result<(String, TlsAcceptor)> {
    let mut authority = CertificateParams::default();
    // Clients pick an issuer by name, and may trust several emulators at once.
    authority.distinguished_name.push(DnType::CommonName, format!("diskmoor emulator CA {}", uuid::Uuid::new_v4()));
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

    let mut server = CertificateParams::new([address.to_string(), "localhost".to_owned()])?;
    server.distinguished_name.push(DnType::CommonName, "diskmoor emulator");
    server.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    server.use_authority_key_identifier_extension = true;
    // Apple's verifier refuses a server certificate that lasts more than 825 days.
    let day = Duration::from_secs(24 * 3600);
    let now = rcgen::date_time_ymd(1970, 1, 1) + UNIX_EPOCH.elapsed().unwrap_or_default();
    (server.not_before, server.not_after) = (now - day, now + day * 365);
    let key = KeyPair::generate()?;
    let certificate = server.signed_by(&key, &authority)?;

    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, which loopback does not need")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate.into()], PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
    Ok((authority.pem(), TlsAcceptor::from(Arc::new(config))))
}

pub(crate) fn respond(reply: Reply) -> Response {
    let mut response = Response::builder().status(reply.status);
    for (name, value) in reply.headers {
        response = response.header(name, value);
    }
    let response = match reply.body {
        Some(body) => response.header("content-type", "application/json; charset=utf-8").body(body.to_string().into()),
        None => response.body(Body::empty()),
    };
    response.unwrap_or_else(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response())
}

/// A flag that cuts a connection: its next write fails, so the client gets no byte of the answer.
#[derive(Clone, Default)]
pub(crate) struct Line(Arc<AtomicBool>);

impl Line {
    /// Sends the reply when it is due, or cuts the connection if a fault has dropped it.
    pub async fn deliver(&self, reply: oneshot::Receiver<Reply>, respond: fn(Reply) -> Response) -> Response {
        let Some(reply) = reply.await.ok().filter(|reply| reply.status != 0) else {
            self.0.store(true, Ordering::Relaxed);
            return StatusCode::INTERNAL_SERVER_ERROR.into_response();
        };
        if !reply.delay.is_zero() {
            tokio::time::sleep(reply.delay).await;
        }
        respond(reply)
    }
}

impl Connected<IncomingStream<'_, TlsListener>> for Line {
    fn connect_info(stream: IncomingStream<'_, TlsListener>) -> Self {
        stream.io().line.clone()
    }
}

struct TlsListener {
    tcp: TcpListener,
    tls: TlsAcceptor,
    /// The TLS handshakes. They run side by side, so that one silent client cannot keep the others out.
    handshakes: JoinSet<Option<TlsStream<TcpStream>>>,
}

impl Listener for TlsListener {
    type Io = Connection;
    type Addr = ();

    async fn accept(&mut self) -> (Connection, ()) {
        loop {
            tokio::select! {
                (tcp, _) = Listener::accept(&mut self.tcp) => {
                    drop(tcp.set_nodelay(true));
                    let handshake = tokio::time::timeout(Duration::from_secs(60), self.tls.accept(tcp));
                    self.handshakes.spawn(async { handshake.await.ok()?.ok() });
                }
                Some(done) = self.handshakes.join_next() => {
                    if let Ok(Some(stream)) = done {
                        return (Connection { stream, line: Line::default() }, ());
                    }
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<()> {
        Ok(())
    }
}

struct Connection {
    stream: TlsStream<TcpStream>,
    line: Line,
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        if self.line.0.load(Ordering::Relaxed) {
            return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
