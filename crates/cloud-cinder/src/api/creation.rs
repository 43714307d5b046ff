//! Requests that make something. Cinder would make another for each, so none is repeated while one may yet land.

use std::{collections::BTreeMap, time::Duration};

use diskmoor_types::{CloudError, Code, ErrorKind};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Calls, Fault, Service, field};
use crate::{ids::Id, models::Named, pace::uncertain};

/// How long an unanswered request may still land. It is longer than proxies and Cinder's own workers keep one waiting.
pub(crate) const MAY_LAND_FOR: Duration = Duration::from_secs(180);

/// When each request was sent whose outcome is unknown, by kind and name. A crash loses this; a stored request for a
/// volume has it too, in [`diskmoor_types::VolumeRequest::unsettled`].
#[derive(Default)]
pub(super) struct Unanswered(Mutex<BTreeMap<(&'static str, String), Instant>>);

impl Calls<'_> {
    /// Makes a `volume` or a `snapshot`, which the caller has just looked for by name and not found.
    pub(crate) async fn create(self, kind: &'static str, name: &str, fields: Value) -> Result<Id, Fault> {
        {
            let mut unanswered = self.api.unanswered.0.lock();
            unanswered.retain(|_, sent| sent.elapsed() < MAY_LAND_FOR);
            if unanswered.contains_key(&(kind, name.into())) {
                return Err(may_yet_land(kind).into());
            }
            // Beforehand, since the caller may give up at any point.
            unanswered.insert((kind, name.into()), Instant::now());
        }
        let reply = self.post(Service::Cinder, &format!("{kind}s"), &json!({kind: fields})).await;
        if !reply.as_ref().is_err_and(Fault::may_have_worked) {
            self.answered(kind, name);
        }
        Ok(field::<Named>(Service::Cinder, &reply?, kind).map_err(uncertain)?.id)
    }

    /// Notes that the outcome of the last request is known, as it is once a read has found what it made.
    pub(crate) fn answered(self, kind: &'static str, name: &str) {
        self.api.unanswered.0.lock().remove(&(kind, name.into()));
    }
}

pub(crate) fn may_yet_land(kind: &str) -> CloudError {
    let message = format!(
        "an earlier request for the {kind} may yet reach Cinder, so the next waits a few minutes; no action is needed"
    );
    CloudError::new(ErrorKind::Retryable, Code::Unavailable, message)
}
