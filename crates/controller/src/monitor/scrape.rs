//! Answers one scrape.

use std::sync::atomic::AtomicU64;

use diskmoor_api::State;
use diskmoor_cloud::traffic::Ending;
use diskmoor_core::{
    objects::{AccessState, VolumeState},
    protection::GapReason,
    reason::Reason,
};
use jiff::Timestamp;
use prometheus_client::{
    encoding::text,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};

use super::{Sources, process};
use crate::{
    cache::{Cache, Count},
    telemetry::state_label,
};

/// The text of one scrape. Caches that are still being filled would show objects as gone, so they count only once
/// `ready`.
pub(super) fn render(sources: Option<&Sources>, backend: &str, ready: bool) -> String {
    let mut all = Registry::default();
    process::register(&mut all);
    if let Some(sources) = sources {
        let ours = all.sub_registry_with_prefix("diskmoor");
        let mut ours = Gauges(ours.sub_registry_with_label(("driver".into(), sources.driver.clone().into())));
        let build = Family::<_, Gauge>::default();
        build.get_or_create(&[("version", env!("CARGO_PKG_VERSION").to_owned()), ("backend", backend.into())]).set(1);
        ours.0.register("build_info", "The release and the back end", build);
        ours.one("leader", "1 while this process leads", f64::from(sources.leadership.is_leading()));
        sources.telemetry.counters.register(ours.0);
        ours.cloud(sources);
        if ready {
            ours.objects(&sources.cache.read(), sources.clock.now());
        }
    }
    let mut page = String::new();
    // Writing to a String cannot fail.
    let _ = text::encode(&mut page, &all);
    page
}

struct Gauges<'a>(&'a mut Registry);

impl Gauges<'_> {
    fn one(&mut self, name: &str, help: &str, value: f64) {
        self.0.register(name, help, ConstGauge::new(value));
    }

    fn each<V: ToString>(&mut self, name: &str, help: &str, by: &'static str, all: impl Iterator<Item = (V, f64)>) {
        let family = Family::<_, Gauge<f64, AtomicU64>>::default();
        for (label, value) in all {
            family.get_or_create(&[(by, label.to_string())]).set(value);
        }
        self.0.register(name, help, family);
    }

    fn cloud(&mut self, sources: &Sources) {
        let traffic = sources.cloud.traffic();
        let requests = Family::<_, Counter>::default();
        for ending in Ending::ALL {
            requests.get_or_create(&[("result", ending.name())]).inc_by(traffic.requests.count(ending));
        }
        self.0.register("cloud_requests", "Requests to the cloud or the driver, with polls and logins", requests);
        let failing = sources.telemetry.access.verdict().0 == AccessState::Failing;
        self.one("cloud_access_failing", "1 while the cloud is out of reach, or denies us", f64::from(failing));
        let help = "The share that is left of the emptiest bucket of each kind";
        self.each("cloud_budget_left_ratio", help, "budget", traffic.budgets.into_iter());
        self.one(
            "cloud_pause_seconds",
            "What remains of a pause that the cloud asked for",
            traffic.pause.as_secs_f64(),
        );
        self.one("cloud_waiting_requests", "Requests that wait for the call budget", traffic.waiting as f64);
    }

    fn objects(&mut self, cache: &Cache, now: Timestamp) {
        let sum = |count| cache.counts().sum(count) as f64;
        let age = |count| cache.counts().oldest(count).map_or(0, |it| now.duration_since(it).as_secs().max(0)) as f64;

        let states = std::iter::once(None).chain(State::ALL.map(Some));
        let records = states.map(|state| (state_label(state), sum(Count::Records(state))));
        self.each("attachments", "AzVolumeAttachments", "state", records);
        let volumes = VolumeState::SET.map(|state| (state.name(), sum(Count::Volumes(state))));
        self.each("volumes", "AzVolumes", "state", volumes.into_iter());
        let states = [("Attaching", Count::Attaching), ("Attached", Count::Attached), ("Detaching", Count::Detaching)];
        let attachments = states.map(|(state, count)| (state, sum(count)));
        self.each("volume_attachments", "VolumeAttachments", "state", attachments.into_iter());
        let help =
            "The age of the oldest VolumeAttachment that is not attached, or in direct mode the longest wait of a pod";
        self.one("attach_wait_seconds", help, age(Count::Attaching).max(age(Count::AwaitedDirectly)));

        let reasons = || Reason::ALL.iter().map(|reason| (reason.name(), Count::Blocked(reason.name())));
        let help = "AzVolumeAttachments and AzVolumes that are blocked, or whose operation keeps failing";
        self.each("blocked", help, "reason", reasons().map(|(reason, count)| (reason, sum(count))));
        let help = "The longest of those waits, from its first failure";
        self.each("blocked_seconds", help, "reason", reasons().map(|(reason, count)| (reason, age(count))));

        self.one("replicas_wanted", "Replicas that are asked for", sum(Count::ReplicasWanted));
        self.one("replicas_missing", "Those of them that are not ready", sum(Count::ReplicasMissing));
        let gaps = GapReason::ALL.iter().map(|reason| (reason.name(), cache.unprotected_pods(*reason) as f64));
        self.each("unprotected_pods", "Pods that ask for failover and are not protected", "reason", gaps);
        self.one("fenced_nodes", "Nodes with a failover's taint", cache.fenced_nodes() as f64);
        self.one("unconfirmed_fences", "Fences that the cloud has yet to confirm", sum(Count::UnconfirmedFences));
        self.one("io_faults", "Attachments whose node cannot read the disk", sum(Count::IoFaults));
    }
}
