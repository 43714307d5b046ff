//! What is served at `--http-endpoint`: the probes, and the controller's metrics.

use std::{fmt::Display, net::SocketAddr};

use anyhow::Context;
use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::{MethodRouter, get},
};
use diskmoor_controller::Monitor;
use tokio::{net::TcpListener, sync::Mutex, task::spawn_blocking};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A probe, which passes or says what is wrong. It may block.
pub trait Check<E>: Fn() -> Result<(), E> + Clone + Send + Sync + 'static {}

impl<E, F: Fn() -> Result<(), E> + Clone + Send + Sync + 'static> Check<E> for F {}

pub fn probes<E: Display>(live: impl Check<E>, ready: impl Check<E>) -> Router {
    Router::new().route("/healthz", probe(live)).route("/readyz", probe(ready))
}

pub fn of_controller(monitor: Monitor) -> Router {
    let (live, ready) = (monitor.clone(), monitor.clone());
    // One at a time, so that no number of scrapes can take much memory or keep the caches locked.
    let guard = std::sync::Arc::new(Mutex::new(()));
    let metrics = async move || {
        let guard = guard.lock_owned().await;
        let page = spawn_blocking(move || (monitor.metrics(), guard).0).await;
        page.map(|page| ([(CONTENT_TYPE, OPEN_METRICS)], page)).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    probes(move || live.live(), move || ready.ready()).route("/metrics", get(metrics))
}

pub async fn serve(address: SocketAddr, routes: Router) -> anyhow::Result<()> {
    let listener = TcpListener::bind(address).await;
    let listener = listener.with_context(|| format!("cannot listen on {address}; choose another --http-endpoint"))?;
    tracing::info!("serving probes on {}", listener.local_addr()?);
    tokio::spawn(async move { axum::serve(listener, routes).await });
    Ok(())
}

fn probe<E: Display>(check: impl Check<E>) -> MethodRouter {
    get(async move || {
        match spawn_blocking(move || check().map_err(|why| why.to_string()))
            .await
            .unwrap_or_else(|error| Err(error.to_string()))
        {
            Ok(()) => (StatusCode::OK, "ok\n".into()),
            Err(why) => (StatusCode::SERVICE_UNAVAILABLE, why + "\n"),
        }
    })
}
