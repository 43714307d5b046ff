//! Conditions to wait for. Each gives up after a time that only a hang would take.

use std::{
    fmt::Debug,
    time::{Duration, Instant},
};

use diskmoor_api::{AzVolumeAttachmentStatus, Role, State, keys};
use diskmoor_emulator::CallKind;
use diskmoor_sandbox::ControllerProcess;
use k8s_openapi::api::{
    core::v1::Event,
    storage::v1::{VolumeAttachment, VolumeAttachmentStatus, VolumeError},
};
use kube::{Api, api::ListParams};
use serde::de::DeserializeOwned;

use super::Rig;

pub(super) const WAIT_TIMEOUT: Duration = Duration::from_secs(90);

impl Rig {
    /// Repeats `probe` until it gives `Ok`. Its `Err` says what it saw instead.
    pub async fn until<T, E: Debug>(&self, what: &str, mut probe: impl AsyncFnMut() -> Result<T, E>) -> T {
        let start = Instant::now();
        loop {
            match probe().await {
                Ok(value) => return value,
                Err(seen) => assert!(start.elapsed() < WAIT_TIMEOUT, "gave up waiting for {what}; last saw {seen:?}"),
            }
            if let Some(controller) = &self.controller {
                controller.check().unwrap();
            }
            tokio::time::sleep(Duration::from_millis(40)).await;
        }
    }

    pub async fn eventually(&self, what: &str, holds: impl Fn() -> bool) {
        self.until(what, async || holds().then_some(()).ok_or(())).await;
    }

    pub async fn logged(&self, controller: &ControllerProcess, text: &str) {
        let probe = async || Some(controller.log()).filter(|log| !log.contains(text)).map_or(Ok(()), Err);
        self.until(&format!("{text:?} in the log"), probe).await;
    }

    pub async fn status_where(
        &self,
        record: &str,
        holds: impl Fn(&AzVolumeAttachmentStatus) -> bool,
    ) -> AzVolumeAttachmentStatus {
        let probe = async || match self.records.get_opt(record).await.unwrap().and_then(|record| record.status) {
            Some(status) if holds(&status) => Ok(status),
            other => Err(other),
        };
        self.until(record, probe).await
    }

    pub async fn in_state(&self, record: &str, state: State) -> AzVolumeAttachmentStatus {
        self.status_where(record, |status| status.state() == Some(state)).await
    }

    pub async fn usable(&self, record: &str, role: Role) -> AzVolumeAttachmentStatus {
        self.status_where(record, |status| status.usable_as() == Some(role) && status.vm.is_some()).await
    }

    /// Waits for the condition and for its event, and returns the message.
    pub async fn blocked(&self, record: &str, reason: &str) -> String {
        let blocked = |status: &AzVolumeAttachmentStatus| status.condition(keys::BLOCKED_CONDITION).cloned();
        let status =
            self.status_where(record, |status| blocked(status).is_some_and(|blocked| blocked.reason == reason)).await;
        self.event(record, reason).await;
        blocked(&status).unwrap().message
    }

    pub async fn event(&self, object: &str, reason: &str) -> String {
        self.event_saying(object, reason, "").await
    }

    /// The messages of the object's events so far.
    pub async fn events(&self, object: &str, reason: &str) -> Vec<String> {
        let params = ListParams::default().fields(&format!("involvedObject.name={object},reason={reason}"));
        self.all::<Event>().list(&params).await.unwrap().into_iter().filter_map(|event| event.message).collect()
    }

    /// Returns the whole message.
    pub async fn event_saying(&self, object: &str, reason: &str, text: &str) -> String {
        let probe = async || {
            let messages = self.events(object, reason).await;
            messages.iter().rfind(|message| message.contains(text)).cloned().ok_or(messages)
        };
        self.until(&format!("event {reason} on {object} saying {text:?}"), probe).await
    }

    pub async fn gone<K: Clone + Debug + DeserializeOwned>(&self, api: &Api<K>, name: &str) {
        self.until(&format!("{name} to go"), async || api.get_opt(name).await.unwrap().map_or(Ok(()), Err)).await;
    }

    pub async fn record_gone(&self, record: &str) {
        self.gone(&self.records, record).await;
    }

    pub async fn va_gone(&self, name: &str) {
        self.gone(&self.all::<VolumeAttachment>(), name).await;
    }

    pub async fn va_where<T>(&self, name: &str, pick: impl Fn(VolumeAttachmentStatus) -> Option<T>) -> T {
        let probe = async || {
            let status = self.all::<VolumeAttachment>().get(name).await.unwrap().status.unwrap_or_default();
            pick(status.clone()).ok_or(status)
        };
        self.until(&format!("VolumeAttachment {name}"), probe).await
    }

    /// Waits until the VolumeAttachment is attached, and gives the LUN.
    pub async fn va_attached(&self, name: &str) -> u32 {
        let status = self.va_where(name, |status| status.attached.then_some(status)).await;
        assert_eq!(status.attach_error, None);
        status.attachment_metadata.unwrap()[keys::LUN].parse().unwrap()
    }

    pub async fn attach_error(&self, name: &str, text: &str) -> VolumeError {
        self.va_where(name, |status| status.attach_error.filter(|error| says(error, text))).await
    }

    pub async fn detach_error(&self, name: &str, text: &str) -> VolumeError {
        self.va_where(name, |status| status.detach_error.filter(|error| says(error, text))).await
    }

    /// Waits until the record has been through exactly these states.
    pub async fn went_through(&self, record: &str, states: &[State]) {
        let probe = async || Some(self.states(record)).filter(|seen| seen != states).map_or(Ok(()), Err);
        self.until(&format!("{record} to go through {states:?}"), probe).await;
    }

    pub fn states(&self, record: &str) -> Vec<State> {
        self.history.lock().unwrap().states.get(record).cloned().unwrap_or_default()
    }

    /// Waits until a whole audit has begun and ended, which gives the controller its chance to do something wrong.
    pub async fn audited(&self) {
        let audits = || {
            let lists = self.azure.journal().into_iter().filter(|call| call.kind == CallKind::Read);
            lists
                .filter(|call| {
                    call.path.to_lowercase().ends_with("/mc_diskmoor/providers/microsoft.compute/virtualmachines")
                })
                .count()
        };
        let before = audits();
        self.eventually("two audits to begin", || audits() >= before + 2).await;
    }
}

fn says(error: &VolumeError, text: &str) -> bool {
    error.message.as_ref().is_some_and(|message| message.contains(text))
}
