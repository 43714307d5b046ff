//! Picks this VM's Scheduled Events from a document that has those of its whole placement group.

use diskmoor_api::ScheduledEvent;
use jiff::fmt::rfc2822::DateTimeParser;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Deserialize;
use serde_json::Value;

use crate::metadata::MetadataError;

const MOST_EVENTS: usize = 16;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Document {
    events: Vec<Event>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Event {
    event_type: Value,
    resources: Vec<String>,
    /// Like `Mon, 19 Sep 2016 18:29:47 GMT`, and empty once the event has started.
    not_before: Option<String>,
}

/// An event of an unknown type is left out.
pub fn of_vm(document: &[u8], vm: &str) -> Result<Vec<ScheduledEvent>, MetadataError> {
    let Document { events } = serde_json::from_slice(document).map_err(|_| MetadataError::NotEvents)?;
    let own = events.into_iter().filter(|event| event.resources.iter().any(|name| name.eq_ignore_ascii_case(vm)));
    let known = own.filter_map(|event| {
        let not_before = event.not_before.and_then(|text| DateTimeParser::new().parse_timestamp(text).ok()).map(Time);
        Some(ScheduledEvent { event_type: serde_json::from_value(event.event_type).ok()?, not_before })
    });
    Ok(known.take(MOST_EVENTS).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_known_events_that_name_this_vm_are_kept() {
        let event =
            |kind: &str, vms: &[&str], time: &str| json!({"EventType": kind, "Resources": vms, "NotBefore": time});
        let document = json!({"DocumentIncarnation": 4, "Events": [
            event("Reboot", &["pool_10"], ""),
            event("Freeze", &["pool_0", "POOL_1"], "Thu, 31 Dec 2026 18:29:47 GMT"),
            event("Defrost", &["pool_1"], ""),
            event("Preempt", &["pool_1"], ""),
        ]});
        let expected = json!([{"eventType": "Freeze", "notBefore": "2026-12-31T18:29:47Z"}, {"eventType": "Preempt"}]);
        assert_eq!(json!(of_vm(document.to_string().as_bytes(), "pool_1").unwrap()), expected);
        assert!(of_vm(b"{}", "pool_1").is_err());
    }
}
