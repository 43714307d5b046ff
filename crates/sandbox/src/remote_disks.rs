//! Carries a real node plugin's reservation commands to the emulator's disks, since loop devices have no reservations.
//!
//! Each command is one connection, with one line of JSON each way.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    thread,
    time::Duration,
};

use diskmoor_node::reservations::OpenTarget;
use diskmoor_types::reservation::{Command, Error, Status, Target};
use serde::{Serialize, de::DeserializeOwned};

use crate::EmulatedVm;

const TIMEOUT: Duration = Duration::from_secs(5);

/// A node's name, a disk's handle, and the command to send before the reservation is read.
type Call = (String, String, Option<Command>);

struct RemoteDisk {
    server: SocketAddr,
    node: String,
    disk: String,
}

/// The disks of `node`, as the server at this address has them.
pub fn of(node: &str, server: SocketAddr) -> OpenTarget {
    let node = node.to_owned();
    Arc::new(move |disk| Box::new(RemoteDisk { server, node: node.clone(), disk: disk.to_string() }))
}

impl RemoteDisk {
    fn call(&self, command: Option<Command>) -> Result<Status, Error> {
        let exchange = || {
            let stream = TcpStream::connect_timeout(&self.server, TIMEOUT)?;
            send(&stream, &(&self.node, &self.disk, command))?;
            receive(&stream)
        };
        exchange().unwrap_or_else(|error| Err(Error::Failed(error.to_string())))
    }
}

impl Target for RemoteDisk {
    fn read(&mut self) -> Result<Status, Error> {
        self.call(None)
    }

    fn send(&mut self, command: Command) -> Result<(), Error> {
        self.call(Some(command)).map(drop)
    }
}

/// Serves the nodes in `vms` for as long as this process runs.
pub fn serve(listener: TcpListener, vms: BTreeMap<String, EmulatedVm>) {
    let answer = move |stream: TcpStream| {
        let (node, disk, command): Call = receive(&stream)?;
        let vm = vms.get(&node).ok_or(io::ErrorKind::NotFound)?;
        let mut path = vm.world.disk_path(&vm.id, disk);
        send(&stream, &command.map_or(Ok(()), |command| path.send(command)).and_then(|()| path.read()))
    };
    let answer = Arc::new(answer);
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let answer = answer.clone();
            thread::spawn(move || answer(stream));
        }
    });
}

fn send(mut stream: &TcpStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(format!("{}\n", serde_json::to_string(message)?).as_bytes())
}

fn receive<T: DeserializeOwned>(stream: &TcpStream) -> io::Result<T> {
    let mut line = String::new();
    stream.set_read_timeout(Some(TIMEOUT))?;
    BufReader::new(stream).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
