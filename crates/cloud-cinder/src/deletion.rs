//! Whether a server that Nova no longer shows has stopped running.
//!
//! When a server's host does not answer, Nova deletes the server only in its database and frees its volumes in Cinder,
//! while a host that is merely cut off goes on running the guest. The server's actions can still be read, and each
//! has an event only if the host carried it out.

use diskmoor_types::{CloudError, Code, ProvisioningState, Vm};
use serde::Deserialize;

use crate::{
    api::{Calls, Service},
    ids::Id,
};

/// The actions after which a guest has no memory, each with the event that its host records.
const ENDINGS: [(&str, &str); 4] = [
    ("delete", "compute_terminate_instance"),
    ("stop", "compute_stop_instance"),
    ("shelve", "compute_shelve_instance"),
    ("shelveOffload", "compute_shelve_offload_instance"),
];
/// The actions that neither start nor stop a guest.
const NEUTRAL: [&str; 5] = ["attach_volume", "detach_volume", "extend_volume", "lock", "unlock"];
/// A deletion can have been asked for many times, and each action takes a call.
const MOST_ACTIONS: usize = 8;

#[derive(Deserialize)]
struct Action {
    action: String,
    request_id: String,
    /// The action's events, which only a read of that one action gives.
    #[serde(default)]
    events: Vec<Event>,
}

#[derive(Deserialize)]
struct Event {
    event: String,
    result: Option<String>,
}

/// What is left of a server that Nova does not find: `None` if its host has stopped it.
pub(crate) async fn remains(calls: Calls<'_>, id: Id) -> Result<Option<Vm>, CloudError> {
    let stopped = match host_has_stopped(calls, id).await {
        // A refusal lasts, and must not keep an operator from forcing the detach.
        Err(error) if error.code == Code::PermissionDenied => false,
        result => result?,
    };
    Ok((!stopped).then(|| Vm {
        id: id.vm(),
        unique_id: id.to_string(),
        provisioning_state: ProvisioningState::Deleting,
        data_disks: Vec::new(),
        size: None,
        deletion_unconfirmed: true,
        backend_properties: Default::default(),
    }))
}

/// Nova lists the newest action first. It lists none once the cloud's administrator has archived the server.
async fn host_has_stopped(calls: Calls<'_>, id: Id) -> Result<bool, CloudError> {
    let path = format!("servers/{id}/os-instance-actions");
    let actions: Vec<Action> = calls.get(Service::Nova, &path, "instanceActions").await?.unwrap_or_default();
    for listed in actions.iter().filter(|it| !NEUTRAL.contains(&it.action.as_str())).take(MOST_ACTIONS) {
        let Some((_, event)) = ENDINGS.iter().find(|(action, _)| *action == listed.action) else { break };
        let Some(request) = listed.request_id.strip_prefix("req-").and_then(Id::parse) else { break };
        let read: Option<Action> = calls.get(Service::Nova, &format!("{path}/req-{request}"), "instanceAction").await?;
        let mut events = read.iter().flat_map(|action| &action.events);
        if events.any(|it| it.event == *event && it.result.as_deref() == Some("Success")) {
            return Ok(true);
        }
    }
    Ok(false)
}
