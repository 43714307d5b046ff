//! Whether a server is off, and stopping it. A project has no other fence that needs nothing of the guest.

use std::time::Duration;

use diskmoor_types::{CloudError, Code, ErrorKind, Power};
use serde_json::json;

use crate::{
    api::{Calls, Service},
    ids::Id,
    models::Server,
    pace::{uncertain, watch},
};

const SHUT_DOWN: u8 = 4;
const NO_STATE: u8 = 0;
/// How long a stop may take. By default Nova gives the guest 60 s to shut down before it cuts the power.
const LONGEST_STOP: Duration = Duration::from_secs(90);

/// The state is what Nova intends, and the power what the hypervisor last reported. A task may be starting it.
fn is_off(server: &Server) -> bool {
    let off = matches!(
        (server.vm_state.as_deref(), server.power_state),
        (Some("stopped" | "shelved" | "soft-delete"), Some(SHUT_DOWN))
            | (Some("shelved_offloaded"), Some(SHUT_DOWN | NO_STATE))
    );
    off && server.task_state.is_none()
}

fn is_stopping(server: &Server) -> bool {
    server.task_state.as_deref() == Some("powering-off")
}

pub(crate) async fn read(calls: Calls<'_>, id: Id) -> Result<Option<Power>, CloudError> {
    Ok(calls.server(id).await?.map(|server| Power { unique_id: id.to_string(), off: is_off(&server) }))
}

pub(crate) async fn stop(calls: Calls<'_>, id: Id) -> Result<(), CloudError> {
    let Some(server) = calls.server(id).await?.filter(|server| !is_off(server)) else { return Ok(()) };
    if !is_stopping(&server)
        && let Err(fault) = calls.post(Service::Nova, &format!("servers/{id}/action"), &json!({"os-stop": null})).await
        && !calls.server(id).await.is_ok_and(|now| now.is_none_or(|it| is_stopping(&it) || is_off(&it)))
    {
        return Err(fault.advise("Nova stops only a server that is running and not locked, so unlock or resume it"));
    }
    let ended = watch(LONGEST_STOP, || calls.server(id), |it| !it.as_ref().is_some_and(is_stopping));
    let message = match ended.await.map_err(uncertain)? {
        Some(server) if is_stopping(&server) => {
            format!("server {id} is still powering off, so its host may be down; ask the cloud's administrator")
        }
        Some(server) if !is_off(&server) => {
            format!("Nova accepted the stop and then failed; see `openstack server event list {id}`")
        }
        _ => return Ok(()),
    };
    Err(CloudError::new(ErrorKind::Uncertain, Code::Unavailable, message))
}
