//! One QEMU process: its monitor, and a shell in its guest.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use diskmoor_sandbox::Process;
use serde_json::{Value, json};

use super::{WAIT_TIMEOUT, from_run, unpacked, until};

/// The guest's virtio consoles, from `/dev/hvc0` on. Each is a file on the host, which outlasts the guest.
const CONSOLES: [&str; 3] = ["writer", "plugin", "kubelet"];

pub struct Guest {
    pub name: &'static str,
    dir: PathBuf,
    monitor_port: u16,
    shell_port: u16,
    qemu: Process,
}

pub fn free_port() -> u16 {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port()
}

/// An option of a user network that leads a port of the host's loopback into the guest.
pub fn inward(host_port: u16, guest_port: u16) -> String {
    format!(",hostfwd=tcp:127.0.0.1:{host_port}-:{guest_port}")
}

/// An option of a user network that leads an address to a port of the host's loopback. The guest can reach nothing else.
pub fn outward(address: &str, host_port: u16) -> String {
    let busybox = from_run("GUESTS_TOOLS").join("host/bin/busybox");
    format!(",guestfwd=tcp:{address}-cmd:{} nc 127.0.0.1 {host_port}", busybox.display())
}

impl Guest {
    /// Returns while it boots. `forwards` are for eth0, `variables` for `scripts/guest-init`, and `flags` for QEMU.
    pub fn start(name: &'static str, parent: &Path, forwards: &str, variables: &str, flags: &[String]) -> Self {
        let (dir, tools, monitor_port, shell_port) =
            (parent.join(name), from_run("GUESTS_TOOLS"), free_port(), free_port());
        std::fs::create_dir(&dir).unwrap();
        let mut qemu = unpacked("usr/bin/qemu-system-x86_64");
        // What a guest writes to its root disk goes to a temporary file.
        qemu.current_dir(&dir).env("TMPDIR", &dir);
        for firmware in ["qemu", "seabios"] {
            qemu.arg("-L").arg(tools.join("host/usr/share").join(firmware));
        }
        for (flag, file) in [("-kernel", "vmlinuz"), ("-initrd", "initrd")] {
            qemu.arg(flag).arg(tools.join("kernels").join(name).join(file));
        }
        // On a busy host, a guest can miss the ticks that its kernel counts to check the timer, and would then panic.
        let kernel_options = "console=ttyS0 loglevel=5 mitigations=off cryptomgr.notests no_timer_check";
        qemu.arg("-append").arg(format!("{kernel_options} name={name} {variables}"));
        let root = from_run("GUESTS_DIR").join("root.img");
        qemu.arg("-drive").arg(format!("if=none,id=root,format=raw,snapshot=on,file={}", root.display()));
        qemu.arg("-netdev").arg(format!("user,id=eth0,restrict=on,ipv6=off{}{forwards}", inward(shell_port, 23)));
        let mut words = format!(
            "-accel tcg -m 1024 -nodefaults -display none -serial file:console.log \
             -qmp tcp:127.0.0.1:{monitor_port},server=on,wait=off,nodelay=on -device virtio-blk-pci,drive=root \
             -device virtio-net-pci,netdev=eth0,romfile= -device virtio-rng-pci -device virtio-serial-pci"
        );
        for console in CONSOLES {
            words += &format!(" -chardev file,id={console},path={console}.log -device virtconsole,chardev={console}");
        }
        qemu.args(words.split(' ')).args(flags);
        let qemu = Process::spawn(name, qemu, &dir.join("qemu.log")).unwrap();
        Self { name, dir, monitor_port, shell_port, qemu }
    }

    pub async fn booted(&self) {
        let probe = async || {
            self.qemu.check().unwrap();
            self.shell_within("true", Duration::from_secs(1))
        };
        until(&format!("{} to boot", self.name), probe).await;
    }

    /// What has been written to one of [`CONSOLES`].
    pub fn console(&self, name: &str) -> String {
        String::from_utf8_lossy(&std::fs::read(self.dir.join(format!("{name}.log"))).unwrap()).replace('\r', "")
    }

    /// Runs a script until its first failure, and gives its output, trimmed.
    pub fn shell(&self, script: &str) -> Result<String> {
        self.shell_within(script, WAIT_TIMEOUT).with_context(|| format!("on {}: {script}", self.name))
    }

    fn shell_within(&self, script: &str, timeout: Duration) -> Result<String> {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.shell_port))?;
        stream.set_read_timeout(Some(timeout))?;
        // With the descriptors above 2 closed, a program in the background does not keep the connection open.
        let line = format!("(set -e\n{script}\n) </dev/null 2>&1 3>&- 4>&-; printf '\\n%s' $?; exit\n");
        stream.write_all(line.as_bytes())?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer)?;
        let (output, status) = answer.rsplit_once('\n').context("the shell gave no answer")?;
        ensure!(status == "0", "exit status {status}: {}", output.trim());
        Ok(output.trim().into())
    }

    /// Runs a command of QEMU's machine protocol.
    pub fn monitor(&self, command: &str, arguments: Value) -> Value {
        let exchange = || -> Result<Value> {
            let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.monitor_port))?;
            stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
            let requests =
                [json!({"execute": "qmp_capabilities"}), json!({"execute": command, "arguments": arguments, "id": 1})];
            (&stream).write_all(requests.map(|request| request.to_string()).concat().as_bytes())?;
            for line in BufReader::new(&stream).lines() {
                let mut message: Value = serde_json::from_str(&line?)?;
                if message["id"] == 1 {
                    ensure!(message["error"].is_null(), "{}", message["error"]);
                    return Ok(message["return"].take());
                }
            }
            bail!("QEMU has ended")
        };
        exchange().unwrap_or_else(|why| panic!("{command} {arguments} on {}: {why:#}", self.name))
    }
}
