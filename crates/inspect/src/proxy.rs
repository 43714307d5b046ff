//! The proxy through which the API server is reached. kube chooses it as kubectl does, but for the cases here.

use std::{env, net::IpAddr, os::unix::process::CommandExt, process::Command};

use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};

/// The configuration of one context of `file`, or of its current one.
pub async fn config(file: Kubeconfig, context: Option<String>) -> Result<kube::Config, KubeconfigError> {
    let stated = proxy_url(&file, context.as_ref());
    let mut config =
        kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions { context, ..Default::default() }).await?;
    let host = config.cluster_url.host().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
    // NO_PROXY does not apply to a kubeconfig's own proxy, and HTTPS_PROXY does not apply to loopback.
    let chosen = stated.or(config.proxy_url.take().filter(|_| !is_loopback).map(|url| url.to_string()));
    let with_scheme = |url: String| if url.contains("://") { url } else { format!("http://{url}") };
    config.proxy_url =
        chosen.map(|url| with_scheme(url).parse()).transpose().map_err(KubeconfigError::ParseProxyUrl)?;
    Ok(config)
}

fn proxy_url(file: &Kubeconfig, context: Option<&String>) -> Option<String> {
    let name = context.or(file.current_context.as_ref())?;
    let cluster = &file.contexts.iter().find(|it| it.name == *name)?.context.as_ref()?.cluster;
    let cluster = file.clusters.iter().find(|it| it.name == *cluster)?.cluster.as_ref()?;
    cluster.proxy_url.clone().filter(|url| !url.is_empty())
}

/// Replaces this process with itself if `NO_PROXY` has an empty entry, as `NO_PROXY=$NO_PROXY,host` leaves one.
///
/// kube refuses such a list, and takes it only from the environment, which a process cannot safely change. This can go once
/// kube skips empty entries.
pub fn restart_with_usable_no_proxy() {
    let cleaned = ["NO_PROXY", "no_proxy"].into_iter().filter_map(|name| {
        let list = env::var(name).ok()?;
        let entries = Vec::from_iter(list.split(',').filter(|entry| !entry.trim().is_empty())).join(",");
        (entries != list).then_some((name, entries))
    });
    let (cleaned, mut words) = (Vec::from_iter(cleaned), env::args_os());
    if let (false, Ok(program), Some(name)) = (cleaned.is_empty(), env::current_exe(), words.next()) {
        // If this fails, kube's own error names the variable.
        let _ = Command::new(program).arg0(name).args(words).envs(cleaned).exec();
    }
}
