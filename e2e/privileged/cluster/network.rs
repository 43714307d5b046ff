//! The cluster's network: a bridge in the test's own namespace, and a namespace for each node. No route leads out.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddrV4},
};

use anyhow::{Result, ensure};

use crate::program::Program;

/// The test's own address, where the emulator listens.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 200, 0, 1);
/// The address of the `kubernetes` Service itself, so that pods need no kube-proxy.
pub const API_SERVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(10, 96, 0, 1), 443);
/// A neighbour that every node knows and that does not exist. What is routed to it is lost without a word.
const NOWHERE: Ipv4Addr = Ipv4Addr::new(10, 200, 0, 254);

pub fn create() -> Result<()> {
    let addresses = Program::new("ip -oneline address show scope global").run()?;
    ensure!(addresses.is_empty(), "this is not a new network namespace; start these tests with e2e/privileged/run");
    fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
    let api_server = API_SERVER.ip();
    // Without an address of its own, a bridge takes its lowest port's, and so changes it as nodes join.
    let commands = format!(
        "link add fabric address 02:00:00:00:00:01 up type bridge
         address add {GATEWAY}/24 dev fabric
         address add {api_server}/32 dev fabric"
    );
    ip(None, commands)
}

/// One node's place in the network. It outlasts the node's processes.
pub struct Port {
    pub namespace: String,
    pub address: Ipv4Addr,
    pub pod_subnet: String,
}

impl Port {
    pub fn create(name: &str, number: u8) -> Result<Self> {
        let (address, pod_subnet) = (Ipv4Addr::new(10, 200, 0, 10 + number), format!("10.244.{number}.0/24"));
        let outside = format!(
            "netns add {name}
             link add {name} up master fabric type veth peer name eth0 netns {name}
             route add {pod_subnet} via {address}"
        );
        ip(None, outside)?;
        let inside = format!(
            "link set lo up
             link set eth0 up
             address add {address}/24 dev eth0
             route add 10.244.0.0/16 via {GATEWAY}
             neighbour add {NOWHERE} lladdr 02:00:00:00:00:fe dev eth0"
        );
        ip(Some(name), inside)?;
        let port = Self { namespace: name.to_owned(), address, pod_subnet };
        port.reach_api_server(true)?;
        Ok(port)
    }

    /// Connects the node to the bridge, or takes it off. Unplugged, it answers nothing.
    pub fn plug(&self, plugged: bool) -> Result<()> {
        ip(None, format!("link set {} {}", self.namespace, if plugged { "master fabric" } else { "nomaster" }))
    }

    /// Lets the node and its pods reach the API server, or cuts them off. The cloud, the metadata service and `kubectl
    /// exec` are not affected.
    pub fn reach_api_server(&self, reach: bool) -> Result<()> {
        let router = if reach { GATEWAY } else { NOWHERE };
        ip(Some(&self.namespace), format!("route replace {} via {router}", API_SERVER.ip()))
    }
}

fn ip(namespace: Option<&str>, commands: String) -> Result<()> {
    let place = namespace.map(|name| format!("-netns {name}")).unwrap_or_default();
    Program::new(&format!("ip {place} -batch -")).input(commands + "\n").run().map(drop)
}
