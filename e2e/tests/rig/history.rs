//! Follows every version of a test's records, apart from the controller.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use diskmoor_api::{AzVolumeAttachment, Role, State};
use futures::StreamExt;
use kube::{
    Api, ResourceExt,
    runtime::{
        WatchStreamExt,
        watcher::{self, Event},
    },
};
use tokio::sync::oneshot;

#[derive(Default)]
pub struct History {
    /// Each record's states so far, by its name.
    pub states: BTreeMap<String, Vec<State>>,
    /// By disk, the most records that were Primary at one time. One that is still detaching counts.
    pub most_primaries: BTreeMap<String, usize>,
    primaries: BTreeMap<String, String>,
}

pub async fn follow(api: Api<AzVolumeAttachment>) -> Arc<Mutex<History>> {
    let history = Arc::new(Mutex::new(History::default()));
    let (shared, (started, start)) = (history.clone(), oneshot::channel());
    tokio::spawn(async move {
        let mut started = Some(started);
        let mut events = watcher::watcher(api, Default::default()).default_backoff().boxed();
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => shared.lock().unwrap().primaries.clear(),
                Ok(Event::Apply(record) | Event::InitApply(record)) => shared.lock().unwrap().note(&record),
                Ok(Event::Delete(record)) => {
                    shared.lock().unwrap().primaries.remove(&record.name_any());
                }
                Ok(Event::InitDone) => {
                    if let Some(started) = started.take() {
                        let _ = started.send(());
                    }
                }
                _ => {}
            }
        }
    });
    start.await.unwrap();
    history
}

impl History {
    fn note(&mut self, record: &AzVolumeAttachment) {
        let Some(status) = &record.status else { return };
        let states = self.states.entry(record.name_any()).or_default();
        states.extend(status.state().filter(|state| states.last() != Some(state)));

        let disk = record.spec.volume_id.to_lowercase();
        let primary = status.detail.as_ref().is_some_and(|detail| detail.role == Role::Primary);
        self.primaries.remove(&record.name_any());
        if primary && status.state() != Some(State::Detached) {
            self.primaries.insert(record.name_any(), disk.clone());
        }
        let count = self.primaries.values().filter(|other| **other == disk).count();
        let most = self.most_primaries.entry(disk).or_default();
        *most = count.max(*most);
    }
}
