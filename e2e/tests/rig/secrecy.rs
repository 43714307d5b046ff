//! Runs controllers at their most talkative, keeps all that they let anyone see, and searches it for secrets.

use std::fs;

use base64::{
    Engine,
    engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD},
};
use diskmoor_sandbox::{ControllerProcess, Signal};
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{Event, PersistentVolume},
    storage::v1::VolumeAttachment,
};
use kube::{Api, api::ListParams};
use serde_json::{Value, json};

use super::{
    Rig,
    collector::{Collector, KEY},
    endpoint::{self, ENDPOINT},
};

pub struct SecretWatch {
    pub collector: Collector,
    /// The texts that were seen, each with the place where it was seen.
    seen: Vec<(&'static str, String)>,
}

impl SecretWatch {
    pub async fn new() -> Self {
        Self { collector: Collector::start().await, seen: Vec::new() }
    }

    pub fn env(&self) -> Vec<(&str, &str)> {
        self.collector.env(&[("RUST_LOG", "trace")])
    }

    /// Stops the rig's controller, if it has one, and starts another.
    pub async fn start(&mut self, rig: &mut Rig, flags: &[&str]) {
        self.stop(rig).await;
        let flags = [&[ENDPOINT, "--leader-election=true"], flags].concat();
        rig.controller = Some(rig.spawn(&flags, &self.env()));
        rig.logged(rig.controller.as_ref().unwrap(), "leading").await;
    }

    async fn stop(&mut self, rig: &mut Rig) {
        if rig.controller.is_some() {
            self.look(rig).await;
        }
        if let Some(controller) = rig.controller.take() {
            controller.signal(Signal::TERM).unwrap();
            assert!(controller.wait().await.unwrap().success());
            self.read_log(&controller);
        }
    }

    pub fn read_log(&mut self, controller: &ControllerProcess) {
        self.seen.push(("the log", controller.log()));
    }

    /// Keeps the metrics and the objects as they now are.
    pub async fn look(&mut self, rig: &Rig) {
        let (client, all) = (&rig.client, &ListParams::default());
        let objects = json!([
            rig.records.list(all).await.unwrap().items,
            rig.volumes.list(all).await.unwrap().items,
            rig.claims().list(all).await.unwrap().items,
            rig.all::<PersistentVolume>().list(all).await.unwrap().items,
            rig.all::<VolumeAttachment>().list(&all.clone().labels(&format!("test={}", rig.id))).await.unwrap().items,
            Api::<Lease>::namespaced(client.clone(), &rig.id).list(all).await.unwrap().items,
        ]);
        self.seen.push(("an object", objects.to_string()));
        self.seen.push(("the metrics", endpoint::page(rig.controller.as_ref().unwrap()).await));
    }

    /// Ends the run. Nothing may hold one of `secrets`, the kubeconfig's token or the collector's key. So that the
    /// search is known to cover the failure, `failure` has to be in the log, the objects, the events and the spans.
    pub async fn finish(mut self, rig: &mut Rig, failure: &str, secrets: &[String]) {
        self.stop(rig).await;
        for namespace in [&rig.id, "default"] {
            let events = Api::<Event>::namespaced(rig.client.clone(), namespace).list(&Default::default()).await;
            self.seen.push(("an event", json!(events.unwrap().items).to_string()));
        }
        self.seen.push(("a span", String::from_utf8_lossy(&self.collector.received().bytes).into()));
        let shown = |at, words| self.seen.iter().any(|(place, text)| *place == at && text.contains(words));
        for place in ["the log", "an object", "an event", "a span"] {
            assert!(shown(place, failure), "{failure:?} is not in {place}");
        }
        assert!(shown("the log", "TRACE") && shown("the metrics", "diskmoor_cloud_requests_total"));

        let kubeconfig = fs::read_to_string(rig.plane().controller_kubeconfig()).unwrap();
        let kubeconfig: Value = serde_saphyr::from_str(&kubeconfig).unwrap();
        self.assert_unseen(kubeconfig["users"][0]["user"]["token"].as_str().unwrap());
        self.assert_unseen(KEY);
        secrets.iter().for_each(|secret| self.assert_unseen(secret));
    }

    pub fn assert_unseen(&self, secret: &str) {
        for (place, text) in &self.seen {
            assert_absent(secret, place, text);
        }
    }
}

pub fn assert_absent(secret: &str, place: &str, text: &str) {
    assert!(secret.len() >= 10, "{secret:?} is too short to search for");
    for spelling in spellings(secret) {
        if let Some(at) = text.find(&spelling) {
            let around = &text[text.floor_char_boundary(at.saturating_sub(300))..at + spelling.len()];
            panic!("{secret} is in {place}: {around}");
        }
    }
}

/// Plain, as Rust prints bytes, and as a part of longer base64, where it can begin at any of three offsets.
fn spellings(secret: &str) -> Vec<String> {
    let mut all = vec![secret.into(), format!("{:?}", secret.as_bytes()).trim_matches(['[', ']']).into()];
    for offset in 0..3 {
        let rest = &secret.as_bytes()[offset..];
        let groups = &rest[..rest.len() / 3 * 3];
        all.extend([STANDARD_NO_PAD.encode(groups), URL_SAFE_NO_PAD.encode(groups)]);
    }
    all
}
