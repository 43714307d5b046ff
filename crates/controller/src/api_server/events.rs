//! Publishes Kubernetes events, in the background and without retries: the conditions hold the same words.

use std::sync::Arc;

use diskmoor_cloud::Authority;
use diskmoor_core::plan;
use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
};
use kube::{Api, Client, api::PostParams};
use tokio::sync::Semaphore;
use tracing::{debug, info, warn};

use super::error::call;
use crate::{clock::Clock, settings::Dependencies, telemetry::Telemetry};

/// How many events are being sent at once. Each takes a connection, so a burst would otherwise open hundreds.
const OPEN: usize = 8;
/// A message is cut to this many bytes.
const LONGEST: usize = 1024;

struct Outbox(Arc<Semaphore>);

impl Default for Outbox {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(OPEN)))
    }
}

impl Outbox {
    /// Sends an event. The wait for a permit counts toward the call's timeout, so no backlog outlasts that.
    fn send(&self, api: Api<Event>, event: Event) {
        let (permits, event) = (self.0.clone(), Box::new(event));
        tokio::spawn(async move {
            let request = async {
                let _permit = permits.acquire().await;
                // Boxed, so that those that wait stay small.
                Box::pin(api.create(&PostParams::default(), &event)).await
            };
            if let Err(error) = call(request).await {
                debug!(%error, "an event was not stored");
            }
        });
    }
}

/// The message with its control characters escaped. It can quote what a user wrote, which must not start a line in a
/// log, or reach a terminal as a command.
fn printable(message: &str) -> String {
    let mut text = String::new();
    for character in message.chars().take(LONGEST) {
        match character {
            '"' | '\'' | '\\' => text.push(character),
            _ => text.extend(character.escape_debug()),
        }
    }
    text.truncate(text.floor_char_boundary(LONGEST));
    text
}

/// The publisher of this process's events.
pub(crate) struct Events {
    client: Client,
    identity: String,
    authority: Authority,
    telemetry: Arc<Telemetry>,
    clock: Clock,
    outbox: Outbox,
}

impl Events {
    pub(crate) fn new(dependencies: &Dependencies, telemetry: Arc<Telemetry>) -> Self {
        let Dependencies { client, identity, authority, clock, .. } = dependencies;
        let (client, identity, authority) = (client.clone(), identity.clone(), authority.clone());
        Self { client, identity, authority, telemetry, clock: *clock, outbox: Outbox::default() }
    }

    /// Logs the event, and stores it if this process leads. Each is an object of its own: kube's `Recorder` folds events
    /// with one reason into a series that keeps the first message, which would hide a change of cause.
    pub(crate) fn publish(&self, object: ObjectReference, event: plan::Event) {
        let plan::Event { warning, reason, message } = event;
        let message = printable(&message);
        let name = object.name.clone().unwrap_or_default();
        if warning {
            warn!(kind = object.kind, name, reason, "{message}");
        } else {
            info!(kind = object.kind, name, reason, "{message}");
        }
        if !self.authority.is_held() {
            return;
        }
        self.telemetry.counters.event(reason);
        let api = Api::<Event>::namespaced(self.client.clone(), object.namespace.as_deref().unwrap_or("default"));
        let now = Some(Time(self.clock.now()));
        let stem = name[..name.floor_char_boundary(50)].trim_end_matches(['.', '-']);
        let event = Event {
            metadata: ObjectMeta { generate_name: Some(format!("{stem}-")), ..Default::default() },
            involved_object: object,
            type_: Some(if warning { "Warning" } else { "Normal" }.into()),
            reason: Some(reason.into()),
            message: Some(message),
            source: Some(EventSource { component: Some("diskmoor".into()), host: None }),
            reporting_component: Some("diskmoor".into()),
            reporting_instance: Some(self.identity.clone()),
            first_timestamp: now.clone(),
            last_timestamp: now,
            count: Some(1),
            ..Default::default()
        };
        self.outbox.send(api, event);
    }
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, time::Duration};

    use hyper::{Request, Response};
    use kube::client::Body;
    use parking_lot::Mutex;
    use tokio::time::{Instant, sleep};

    use super::*;

    #[test]
    fn a_message_has_no_control_characters_and_a_bounded_length() {
        assert_eq!(printable("node \"é\"\n\u{1b}[2J\u{202e}it's"), r#"node "é"\n\u{1b}[2J\u{202e}it's"#);
        assert_eq!(printable(&"\n".repeat(200_000)).len(), LONGEST);
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_goes_out_a_few_at_a_time_and_its_backlog_expires() {
        const REPLY: Duration = Duration::from_secs(7);
        let (start, arrivals) = (Instant::now(), Arc::new(Mutex::new(Vec::new())));
        let seen = arrivals.clone();
        let server = tower::service_fn(move |_: Request<Body>| {
            seen.lock().push(start.elapsed().as_secs());
            async {
                sleep(REPLY).await;
                Ok::<_, Infallible>(Response::new(Body::from(br#"{"metadata":{},"involvedObject":{}}"#.to_vec())))
            }
        });
        let (api, outbox) = (Api::default_namespaced(kube::Client::new(server, "default")), Outbox::default());

        (0..100).for_each(|_| outbox.send(api.clone(), Event::default()));
        sleep(Duration::from_secs(300)).await;
        outbox.send(api, Event::default());
        sleep(REPLY).await;

        let arrivals = arrivals.lock();
        assert_eq!(arrivals[..5 * OPEN], [0, 7, 14, 21, 28].map(|second| [second; OPEN]).concat());
        assert_eq!(Vec::from_iter(arrivals.iter().filter(|second| **second > 30)), [&300]);
    }
}
