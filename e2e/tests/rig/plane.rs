//! The control plane that the tests share.

use std::{
    fs,
    path::PathBuf,
    sync::{
        OnceLock,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use diskmoor_sandbox::{Binaries, CONTROLLER_USER, ControlPlane, ControlPlaneOptions, apply_crds};
use jiff::Timestamp;
use k8s_openapi::{
    api::{
        apps::v1::StatefulSet,
        core::v1::{Node, Pod},
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api,
    api::{DeleteParams, ListParams},
};
use serde_json::Value;

/// This run's own folder. It is kept for its logs until a later run finds that this process has ended.
pub fn work_dir() -> PathBuf {
    runs_dir().join(std::process::id().to_string())
}

fn runs_dir() -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(env!("CARGO_CRATE_NAME"))
}

fn remove_old_runs() {
    for run in fs::read_dir(runs_dir()).into_iter().flatten().flatten() {
        if run.path() == work_dir() || !PathBuf::from("/proc").join(run.file_name()).exists() {
            let _ = fs::remove_dir_all(run.path());
        }
    }
}

pub fn shared() -> &'static ControlPlane {
    static PLANE: OnceLock<Result<ControlPlane, String>> = OnceLock::new();
    let plane = PLANE.get_or_init(|| {
        let start = async {
            remove_old_runs();
            let binaries = Binaries::find(|step| eprintln!("{step}")).await?;
            let options = ControlPlaneOptions { audit_log: true, ..Default::default() };
            let plane = ControlPlane::start(&binaries, work_dir().join("plane"), options).await?;
            let crds = diskmoor_api::crds().into_iter().chain(super::snapshots::crds());
            apply_crds(&plane.client().await?, crds).await?;
            await_prompt_creates(&plane).await?;
            anyhow::Ok(plane)
        };
        std::thread::spawn(move || runtime().block_on(start).map_err(|error| format!("{error:#}"))).join().unwrap()
    });
    plane.as_ref().unwrap()
}

/// For 2 s after a CRD is established, the API server holds each create of its kind for 2 s, and later creates overtake it.
async fn await_prompt_creates(plane: &ControlPlane) -> anyhow::Result<()> {
    let crds = Api::<CustomResourceDefinition>::all(plane.client().await?).list(&ListParams::default()).await?;
    let conditions = crds.into_iter().filter_map(|crd| crd.status?.conditions).flatten();
    let last_change = conditions.filter_map(|condition| condition.last_transition_time).max();
    while last_change.as_ref().is_some_and(|time| Timestamp::now() <= time.0 + Duration::from_secs(2)) {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

/// A control plane for one test, without the controller-manager.
pub async fn own(scheduler: bool) -> ControlPlane {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    // That clears the run's folder first.
    shared();
    let binaries = Binaries::find(|_| {}).await.unwrap();
    let options = ControlPlaneOptions { controller_manager: false, scheduler, audit_log: false };
    let plane = ControlPlane::start(
        &binaries,
        work_dir().join(format!("bare-{}", NEXT.fetch_add(1, Ordering::Relaxed))),
        options,
    )
    .await
    .unwrap();
    apply_crds(&plane.client().await.unwrap(), diskmoor_api::crds()).await.unwrap();
    plane
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// Removes, in the background, what would keep the control plane and every later controller busy.
pub fn clear_away(id: &str) {
    let id = id.to_owned();
    let clear = async move {
        let (client, at_once) = (shared().client().await?, DeleteParams::background().grace_period(0));
        let (all, own) = (ListParams::default(), ListParams::default().labels(&format!("rig={id}")));
        Api::<StatefulSet>::namespaced(client.clone(), &id).delete_collection(&at_once, &all).await?;
        Api::<Pod>::namespaced(client.clone(), &id).delete_collection(&at_once, &all).await?;
        Api::<Node>::all(client).delete_collection(&at_once, &own).await?;
        anyhow::Ok(())
    };
    std::thread::spawn(move || runtime().block_on(clear));
}

/// The writes by any controller whose URL or object has `id` in it, Leases aside, as `verb resource/subresource`.
pub fn controller_writes(id: &str) -> Vec<String> {
    let log = fs::read_to_string(shared().audit_log().unwrap()).unwrap();
    let lines = log.lines().filter(|line| line.contains(CONTROLLER_USER) && line.contains(id));
    // The last line may be half written.
    let entries = lines.filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let describe = |entry: Value| {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let object = &entry["objectRef"];
        let write = format!("{} {}/{}", text(&entry["verb"]), text(&object["resource"]), text(&object["subresource"]));
        write.trim_end_matches('/').to_owned()
    };
    entries.map(describe).filter(|write| !write.ends_with("leases")).collect()
}
