//! The API server is reached through a proxy exactly when kubectl would use one.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use diskmoor_emulator::Options;
use kube::config::Kubeconfig;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    process::Command,
};

use crate::rig::Rig;

/// Serves CONNECT on loopback, and takes every tunnel to `target`. Gives its address and its count of tunnels.
async fn proxy(target: String) -> (String, Arc<AtomicUsize>) {
    let (listener, tunnels) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(AtomicUsize::new(0)));
    let (address, count) = (listener.local_addr().unwrap().to_string(), tunnels.clone());
    tokio::spawn(async move {
        loop {
            let mut client = BufReader::new(listener.accept().await.unwrap().0);
            while client.read_line(&mut String::new()).await.unwrap() > 2 {}
            count.fetch_add(1, Ordering::SeqCst);
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            let mut server = TcpStream::connect(&target).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut server).await });
        }
    });
    (address, tunnels)
}

#[tokio::test]
async fn the_environment_and_the_kubeconfig_choose_the_proxy_as_for_kubectl() {
    let rig = Rig::idle(Options::default()).await;
    let original = Kubeconfig::read_from(rig.plane().kubeconfig()).unwrap();
    let direct = original.clusters[0].cluster.as_ref().unwrap().server.clone().unwrap();
    let (address, tunnels) = proxy(direct.trim_start_matches("https://").trim_end_matches('/').into()).await;
    let (url, far) = (format!("http://{address}"), "https://api.invalid:6443");
    // The server, its proxy-url, HTTPS_PROXY, NO_PROXY, and whether the proxy is used.
    for (server, stated, variable, exempt, is_used) in [
        (direct.as_str(), None, url.as_str(), "127.0.0.1", false),
        (&direct, None, &url, ",other, 127.0.0.0/8,", false),
        (&direct, None, &url, "", false),
        (&direct, Some(url.clone()), "", "*", true),
        (far, None, &address, "other", true),
    ] {
        let (mut file, path) = (original.clone(), rig.dir.join("proxied"));
        let cluster = file.clusters[0].cluster.as_mut().unwrap();
        (cluster.server, cluster.proxy_url, cluster.tls_server_name) =
            (Some(server.into()), stated, Some("127.0.0.1".into()));
        fs::write(&path, serde_json::to_string(&file).unwrap()).unwrap();

        let mut command = Command::new(env!("CARGO_BIN_EXE_diskmoor"));
        command.args(["status", "--namespace", &rig.id]).env_clear().env("KUBECONFIG", path);
        let output = command.env("HTTPS_PROXY", variable).env("NO_PROXY", exempt).output().await.unwrap();
        assert!(output.status.success(), "{server} with {exempt:?}: {output:?}");
        assert_eq!(tunnels.swap(0, Ordering::SeqCst) > 0, is_used, "{server} with {exempt:?}");
    }
}
