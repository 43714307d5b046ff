//! A watch whose events are timed as they arrive, however late they are read.

use std::{
    fmt::Debug,
    time::{Duration, Instant},
};

use futures::StreamExt;
use kube::{
    Api, Resource,
    runtime::watcher::{Config, Event, watcher},
};
use serde::de::DeserializeOwned;
use tokio::{sync::mpsc, task::JoinHandle, time::timeout};

pub const WAIT_TIMEOUT: Duration = Duration::from_secs(400);

pub struct Feed<K> {
    events: mpsc::UnboundedReceiver<(Instant, Event<K>)>,
    task: JoinHandle<()>,
}

impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static> Feed<K> {
    /// Reports what changes after it has returned.
    pub async fn open(api: Api<K>, config: Config) -> Self {
        let (sender, events) = mpsc::unbounded_channel();
        let task = tokio::spawn(async move {
            let mut stream = watcher(api, config).boxed();
            while let Some(event) = stream.next().await {
                let _ = sender.send((Instant::now(), event.expect("a watch broke, so its times would be wrong")));
            }
        });
        let mut feed = Self { events, task };
        feed.next("the first list", |event| matches!(event, Event::InitDone).then_some(())).await;
        feed
    }

    /// Skips to the first version of an object from which `pick` takes something.
    pub async fn applied<T>(&mut self, what: &str, pick: impl Fn(K) -> Option<T>) -> (Instant, T) {
        self.next(what, |event| if let Event::Apply(object) = event { pick(object) } else { None }).await
    }

    pub async fn deleted(&mut self, name: &str) -> Instant {
        let is_it = |event| matches!(event, Event::<K>::Delete(object) if object.meta().name.as_deref() == Some(name));
        self.next(&format!("{name} to go"), |event| is_it(event).then_some(())).await.0
    }

    async fn next<T>(&mut self, what: &str, pick: impl Fn(Event<K>) -> Option<T>) -> (Instant, T) {
        let search = async {
            loop {
                let (at, event) = self.events.recv().await.expect("the watch ended");
                if let Some(found) = pick(event) {
                    return (at, found);
                }
            }
        };
        timeout(WAIT_TIMEOUT, search).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
    }
}

impl<K> Drop for Feed<K> {
    fn drop(&mut self) {
        self.task.abort();
    }
}
