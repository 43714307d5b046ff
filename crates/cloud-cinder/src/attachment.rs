//! Attaches and detaches through Nova, and ends only when Nova and Cinder say the same.
//!
//! Nova lists a volume from the request until the hypervisor has let go of it. Cinder names the server only in
//! between. An operation that fails is rolled back without a word.

use diskmoor_types::{CloudError, Code, ErrorKind, FailedDisk, Update};
use reqwest::StatusCode;
use serde_json::json;

use crate::{
    api::{Calls, Fault, Service},
    ids::Id,
    models::{Record, Volume, no_volume},
    pace::{follow, uncertain, watch},
};

/// One server and one volume.
#[derive(Clone, Copy)]
struct ServerVolume<'a> {
    calls: Calls<'a>,
    server: Id,
    volume: Id,
}

/// What the two services say of a pair.
struct AttachmentState {
    server_exists: bool,
    /// Nova lists the volume for the server.
    listed: bool,
    /// Cinder has an attachment of the volume to the server.
    held: bool,
    volume: Option<Volume>,
}

impl AttachmentState {
    fn is_attached(&self) -> bool {
        self.listed && self.held && self.volume.as_ref().is_some_and(|it| !it.status.is_changing_hands())
    }

    fn is_busy(&self) -> bool {
        self.volume.as_ref().is_some_and(|it| it.status.is_busy())
    }

    fn is_beyond_hope(&self) -> bool {
        !self.server_exists || self.volume.as_ref().is_none_or(|it| it.status.has_failed())
    }
}

/// Nova takes one volume a call, and works through a server's one by one.
pub(crate) async fn update(calls: Calls<'_>, server: Id, update: &Update) -> Result<(), CloudError> {
    let detaches = update.detach.iter().map(|it| (&it.disk, false));
    let steps: Vec<_> = detaches.chain(update.attach.iter().map(|it| (&it.disk.id, true))).collect();
    for (index, (disk, attach)) in steps.into_iter().enumerate() {
        let pair = ServerVolume { calls, server, volume: Id::volume(disk.as_str())? };
        let result = if attach { pair.attach().await } else { pair.detach().await };
        let blamed = |error: CloudError| error.with_failed_disk(FailedDisk::Named(disk.clone()));
        result.map_err(|error| blamed(if index == 0 { error } else { uncertain(error) }))?;
    }
    Ok(())
}

pub(crate) async fn release(calls: Calls<'_>, server: Id, volume: Id) -> Result<(), CloudError> {
    ServerVolume { calls, server, volume }.clear_leftovers().await
}

impl ServerVolume<'_> {
    async fn look(self) -> Result<AttachmentState, CloudError> {
        let volume = self.calls.volume(self.volume).await?;
        let mappings = self.calls.mappings(self.server).await?;
        Ok(AttachmentState {
            server_exists: mappings.is_some(),
            listed: mappings.iter().flatten().any(|mapping| mapping.volume == self.volume),
            held: volume.as_ref().is_some_and(|volume| volume.is_held_by(self.server)),
            volume,
        })
    }

    async fn attach(self) -> Result<(), CloudError> {
        self.clear_leftovers().await?;
        let at_rest =
            |it: &AttachmentState| it.is_attached() || it.is_beyond_hope() || !(it.listed || it.held || it.is_busy());
        let seen = watch(self.calls.wait_timeout, || self.look(), at_rest).await?;
        if seen.is_attached() {
            return Ok(());
        } else if let Some(obstacle) = self.obstacle(&seen).await {
            return Err(obstacle);
        }

        let (path, body) = (self.path(), json!({"volumeAttachment": {"volumeId": self.volume.to_string()}}));
        if let Err(fault) = self.calls.post(Service::Nova, &path, &body).await {
            match self.look().await {
                // The reply was lost, or an earlier request got there first.
                Ok(seen) if seen.listed => {}
                Ok(seen) if !fault.may_have_worked() => {
                    return Err(self.obstacle(&seen).await.unwrap_or_else(|| refused_attach(fault)));
                }
                _ => return Err(refused_attach(fault)),
            }
        }
        if follow(|| self.look(), |it| it.is_attached() || it.is_beyond_hope() || !it.listed).await?.is_attached() {
            return Ok(());
        }
        self.clear_leftovers().await.map_err(uncertain)?;
        Err(self.rolled_back("attach"))
    }

    async fn detach(self) -> Result<(), CloudError> {
        let at_rest = |it: &AttachmentState| !it.listed || (it.held && !it.is_busy());
        let seen = watch(self.calls.wait_timeout, || self.look(), at_rest).await?;
        if seen.listed {
            self.request_detach(&seen).await?;
            // Nova answers for a volume that does not exist as it does for one that is detached already.
            if seen.volume.is_none() && self.look().await?.listed {
                return Err(self.listed_only());
            }
            if follow(|| self.look(), at_rest).await?.listed {
                return Err(self.rolled_back("detach"));
            }
        }
        self.clear_leftovers().await.map_err(uncertain)?;
        let seen = watch(self.calls.wait_timeout, || self.look(), |it| !it.held).await.map_err(uncertain)?;
        match seen.volume.filter(|_| seen.held) {
            Some(volume) => Err(uncertain(volume.status_error(Code::FailedPrecondition))),
            None => Ok(()),
        }
    }

    /// Passes once a detach is under way or over.
    async fn request_detach(self, seen: &AttachmentState) -> Result<(), CloudError> {
        let unsettled = seen.volume.as_ref().filter(|it| !it.status.is_settled());
        // A shelved server's volumes are `reserved`, and Nova detaches those. It refuses any other in that status.
        if let Some(volume) = unsettled.filter(|it| !it.status.is("reserved")) {
            return Err(volume.status_error(Code::FailedPrecondition));
        }
        let path = format!("{}/{}", self.path(), self.volume);
        let Err(fault) = self.calls.delete(Service::Nova, &path).await else { return Ok(()) };
        let is_detaching = |it: &AttachmentState| it.volume.as_ref().is_some_and(|it| it.status.is("detaching"));
        if self.look().await.is_ok_and(|now| !now.listed || is_detaching(&now) || (seen.held && !now.held)) {
            return Ok(());
        }
        Err(match (fault.refusal, unsettled) {
            (Some(StatusCode::BAD_REQUEST), Some(volume)) => volume.status_error(Code::FailedPrecondition),
            (Some(StatusCode::BAD_REQUEST), None) if !seen.held => self.listed_only(),
            _ => refused_detach(fault),
        })
    }

    /// Deletes Cinder's records of this pair if Nova does not list it. Nova lists a volume before it makes a record,
    /// and until it has deleted that, so the records are read first. Cinder checks with Nova too.
    async fn clear_leftovers(self) -> Result<(), CloudError> {
        let Self { server, volume, .. } = self;
        let mut records = self.records().await?;
        records.retain(|record| record.server() == Some(server));
        if records.is_empty() || self.look().await?.listed {
            return Ok(());
        }
        for Record { id, .. } in records {
            tracing::warn!(%volume, %server, record = %id, "deleting an attachment record that Nova has left behind");
            self.calls.delete(Service::Cinder, &format!("attachments/{id}")).await.map_err(|Fault { error, .. }| {
                let message = format!(
                    "Nova has left attachment record {id} of volume {volume} and server {server} behind, and it cannot \
                     be deleted ({error}); have the cloud's administrator run `openstack volume attachment delete {id}`"
                );
                CloudError { message, ..error }
            })?;
        }
        Ok(())
    }

    async fn records(self) -> Result<Vec<Record>, CloudError> {
        let mut records = self.calls.records(&[("volume_id", &self.volume.to_string())]).await?;
        records.retain(|record| record.volume == self.volume);
        Ok(records)
    }

    /// Why Nova would refuse to attach.
    async fn obstacle(self, seen: &AttachmentState) -> Option<CloudError> {
        if !seen.server_exists {
            let message = format!("server {} no longer exists; use another node", self.server);
            return Some(CloudError::new(ErrorKind::VmGone, Code::NotFound, message));
        }
        let Some(volume) = &seen.volume else { return Some(no_volume(self.volume)) };
        if volume.status.is("reserved") && !seen.listed {
            let records = self.records().await.unwrap_or_default();
            let unfinished = records.iter().find(|it| it.server().is_none_or(|server| !volume.is_held_by(server)));
            if let Some(record) = unfinished {
                return Some(reserved_for_another(record));
            }
        }
        match () {
            () if !volume.status.is_settled() => Some(volume.status_error(Code::FailedPrecondition)),
            () if seen.listed => Some(self.listed_only()),
            () => (volume.is_attached() && !volume.multiattach).then(|| volume.held_error()),
        }
    }

    fn path(self) -> String {
        format!("servers/{}/os-volume_attachments", self.server)
    }

    fn listed_only(self) -> CloudError {
        let Self { server, volume, .. } = self;
        let message = format!(
            "Nova lists volume {volume} on server {server}, but Cinder does not; if this lasts, reboot the server, which \
             drops the entry from Nova 28 on, or have the cloud's administrator remove it"
        );
        CloudError::new(ErrorKind::Final, Code::FailedPrecondition, message)
    }

    fn rolled_back(self, work: &str) -> CloudError {
        let Self { server, volume, .. } = self;
        let message = format!(
            "Nova accepted the {work} of volume {volume} and then failed; see `openstack server event list {server}`"
        );
        CloudError::new(ErrorKind::Uncertain, Code::Internal, message)
    }
}

fn reserved_for_another(record: &Record) -> CloudError {
    let Record { id, volume, .. } = record;
    let owner = record.server().map_or("another user".into(), |server| format!("server {server}"));
    let message = format!(
        "volume {volume} is `reserved` for {owner}; the audit clears that for one of the cluster's nodes, and otherwise \
         run `openstack volume attachment delete {id}` once you know that no attach is under way"
    );
    CloudError::new(ErrorKind::Final, Code::FailedPrecondition, message)
}

fn refused_attach(fault: Fault) -> CloudError {
    // A full server is answered like a missing role, and only the words differ.
    if fault.error.code == Code::PermissionDenied && fault.error.message.contains("disk devices") {
        let message = "the server has no room for another disk; detach one, and lower the node plugin's --max-volumes";
        return CloudError::new(ErrorKind::Final, Code::ResourceExhausted, message);
    }
    match fault.refusal {
        Some(StatusCode::CONFLICT) => fault.advise("the server has to be running or stopped, and not locked"),
        _ => fault.advise("check that the volume's zone and type suit the server"),
    }
}

fn refused_detach(fault: Fault) -> CloudError {
    fault.advise(
        "a project cannot force a detach, so unlock or resume the server, or have the cloud's administrator bring \
         its host back or evacuate it",
    )
}
