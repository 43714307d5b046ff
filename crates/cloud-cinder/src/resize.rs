//! Extends a volume, in use or not. Cinder tells Nova, which tells the guest.

use diskmoor_types::{CloudError, Code, ErrorKind, Resize, Resized};
use serde_json::json;

use crate::{
    api::{Calls, Fault, Service},
    ids::Id,
    models::{Volume, no_volume},
    pace::{follow, uncertain, watch},
    provision::gibibytes,
};

pub(crate) async fn extend(calls: Calls<'_>, id: Id, resize: &Resize) -> Result<Resized, CloudError> {
    let gib = gibibytes(resize.required_bytes, resize.limit_bytes)?;
    let grown = |volume: &Volume| {
        let enough = volume.bytes() >= resize.required_bytes && !volume.status.has_failed();
        (enough && !volume.status.is("extending")).then(|| Resized { bytes: volume.bytes(), node_expansion: true })
    };
    let at_rest = |it: &Option<Volume>| it.as_ref().is_none_or(|it| !it.status.is_busy());
    let volume = watch(calls.wait_timeout, || calls.volume(id), at_rest).await?.ok_or_else(|| no_volume(id))?;
    if let Some(resized) = grown(&volume) {
        return Ok(resized);
    } else if !volume.status.is_settled() {
        // An earlier request of ours may be what it is busy with.
        return Err(uncertain(volume.status_error(Code::Aborted)));
    }

    let (path, body) = (format!("volumes/{id}/action"), json!({"os-extend": {"new_size": gib}}));
    if let Err(fault) = calls.post(Service::Cinder, &path, &body).await {
        match calls.volume(id).await {
            Ok(Some(now)) if now.status.is("extending") || now.size > volume.size => {}
            Ok(Some(now)) if !now.status.is_settled() => return Err(uncertain(now.status_error(Code::Aborted))),
            _ => return Err(refused(fault, volume.is_attached())),
        }
    }
    let ended = follow(|| calls.volume(id), |it| it.as_ref().is_none_or(|it| !it.status.is("extending"))).await?;
    let volume = ended.ok_or_else(|| no_volume(id))?;
    grown(&volume).ok_or_else(|| {
        if volume.status.has_failed() {
            return uncertain(volume.status_error(Code::Internal));
        }
        let message =
            "Cinder's back end has no room, or cannot extend a volume in use; see `openstack volume message list`";
        let code = if volume.is_attached() { Code::FailedPrecondition } else { Code::OutOfRange };
        CloudError::new(ErrorKind::Final, code, message)
    })
}

fn refused(fault: Fault, attached: bool) -> CloudError {
    let error = fault.advise("check the size against the limits of the volume's type");
    match (error.kind, error.code) {
        (ErrorKind::Final, Code::ResourceExhausted) => CloudError { code: Code::OutOfRange, ..error },
        // Clouds that cannot extend a volume in use forbid it by policy.
        (_, Code::PermissionDenied) if attached && error.message.contains("extend_attached_volume") => {
            let message = "this cloud's policy forbids extending a volume in use";
            CloudError::new(ErrorKind::Final, Code::FailedPrecondition, message)
        }
        _ => error,
    }
}
