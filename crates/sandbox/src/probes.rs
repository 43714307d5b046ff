//! Loopback addresses for simulated nodes, at which the controller's probes are answered or not.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::atomic::{AtomicU8, Ordering},
    time::Duration,
};

use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    time::timeout,
};

/// The `--probe-port` at which [`Unreachable`] works. The default one takes root.
pub const PROBE_PORT: u16 = 19_009;

/// An address that no other node of this process has, for the first 254 of them. The kernel answers its probes.
pub fn node_address() -> Ipv4Addr {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let [.., high, low] = std::process::id().to_be_bytes();
    Ipv4Addr::new(127, high | 1, low, NEXT.fetch_add(1, Ordering::Relaxed))
}

/// While it lives, probes of its address get no answer: Linux drops connects to a socket whose queue is full.
pub struct Unreachable {
    _listener: TcpListener,
    _queued: Option<TcpStream>,
}

impl Unreachable {
    pub async fn at(address: Ipv4Addr) -> io::Result<Self> {
        let (socket, address) = (TcpSocket::new_v4()?, SocketAddr::from((address, PROBE_PORT)));
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let listener = socket.listen(0)?;
        // The connect hangs if a probe has already filled the queue.
        let queued = timeout(Duration::from_millis(200), TcpStream::connect(address)).await.ok().transpose()?;
        Ok(Self { _listener: listener, _queued: queued })
    }
}
