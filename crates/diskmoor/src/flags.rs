//! Reads the values of the flags that `controller` and `node` share.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::{Context, anyhow};
use diskmoor_inspect::proxy;
use kube::config::Kubeconfig;

pub async fn kube_config(path: Option<PathBuf>) -> anyhow::Result<kube::Config> {
    // The causes are left out: a YAML parser's message quotes the lines around the fault, credentials included.
    let Some(path) = path else {
        let of_file = async { proxy::config(Kubeconfig::read().ok()?, None).await.ok() };
        let config = of_file.await.or_else(|| kube::Config::incluster().ok());
        return config.context("found neither a usable kubeconfig nor a pod's service account; pass --kubeconfig FILE");
    };
    let shown = path.display();
    std::fs::File::open(&path).with_context(|| format!("cannot open the kubeconfig {shown}; check --kubeconfig"))?;
    let file = Kubeconfig::read_from(&path).ok();
    let file = file.with_context(|| format!("{shown} is not a kubeconfig; `kubectl config view` shows the fault"))?;
    let config = proxy::config(file, None).await;
    config.with_context(|| format!("cannot use the kubeconfig {shown}; check its current context"))
}

pub fn kube_client(config: kube::Config) -> anyhow::Result<kube::Client> {
    // As text, since its sources only repeat it.
    diskmoor_controller::connect(config).map_err(|error| anyhow!("{}", diskmoor_controller::Error::Client(error)))
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text).map_err(|error| format!("{error}; write it like 30s or 5m"))?;
    let sensible = Duration::from_secs(1)..=Duration::from_secs(86_400);
    if sensible.contains(&duration) { Ok(duration) } else { Err("it must be between 1s and 24h".into()) }
}

/// Reads an address to listen on. It takes the sidecars' form too, which leaves the host out.
pub fn address(text: &str) -> Result<SocketAddr, String> {
    let full = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text.replace("localhost:", "127.0.0.1:") };
    full.parse().map_err(|_| "write it like :8080 or 127.0.0.1:8080".into())
}

/// Takes a bare path too, as the sidecars do.
pub fn unix_socket(text: &str) -> Result<PathBuf, String> {
    let path = text.strip_prefix("unix://").unwrap_or(text);
    let valid = path.starts_with('/') && !path.ends_with('/');
    valid.then(|| path.into()).ok_or_else(|| "write it like unix:///csi/csi.sock, with an absolute path".into())
}

pub fn driver_name(text: &str) -> Result<String, String> {
    let valid = text.len() <= 63 && diskmoor_types::is_object_name(text);
    valid.then(|| text.into()).ok_or_else(|| "use up to 63 lower-case letters, digits, dots and hyphens".into())
}

pub fn namespace(text: &str) -> Result<String, String> {
    let valid = text.len() <= 63 && !text.contains('.') && diskmoor_types::is_object_name(text);
    valid.then(|| text.into()).ok_or_else(|| "use up to 63 lower-case letters, digits and hyphens".into())
}
