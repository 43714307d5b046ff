//! The fields that we read of Nova's and Cinder's resources, and the calls that read them.

use std::collections::BTreeMap;

use diskmoor_types::{CloudError, Code, Disk, ErrorKind};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    api::{Calls, Service},
    ids::Id,
    status::Status,
};

pub(crate) const GIB: i64 = 1 << 30;
/// Cinder sets no limit. This one is far above any use for replicas.
const MULTIATTACH_SHARES: u32 = 256;

#[derive(Debug, Deserialize)]
pub(crate) struct Server {
    pub(crate) id: Id,
    #[serde(rename = "OS-EXT-STS:vm_state")]
    pub(crate) vm_state: Option<String>,
    #[serde(rename = "OS-EXT-STS:task_state")]
    pub(crate) task_state: Option<String>,
    #[serde(rename = "OS-EXT-STS:power_state")]
    pub(crate) power_state: Option<u8>,
    /// The server's image, which is empty if it boots from a volume.
    #[serde(default)]
    pub(crate) image: Value,
    #[serde(rename = "os-extended-volumes:volumes_attached")]
    pub(crate) volumes: Vec<Named>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Named {
    pub(crate) id: Id,
}

/// Nova's record that a server has a volume. It is there from the request on.
#[derive(Debug, Deserialize)]
pub(crate) struct Mapping {
    #[serde(rename = "volumeId")]
    pub(crate) volume: Id,
    pub(crate) device: Option<String>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Volume {
    pub(crate) id: Id,
    pub(crate) name: Option<String>,
    pub(crate) status: Status,
    /// The volume's size in GiB.
    pub(crate) size: u32,
    #[serde(default)]
    pub(crate) multiattach: bool,
    pub(crate) availability_zone: Option<String>,
    pub(crate) created_at: Option<String>,
    pub(crate) snapshot_id: Option<Id>,
    pub(crate) source_volid: Option<Id>,
    #[serde(default)]
    pub(crate) metadata: BTreeMap<String, Value>,
    /// The volume's attachments that are complete.
    attachments: Vec<Holder>,
}

#[derive(Debug, Deserialize)]
struct Holder {
    /// A host can attach a volume for itself.
    server_id: Option<String>,
}

/// Cinder's record that a server has a volume, or is about to.
#[derive(Debug, Deserialize)]
pub(crate) struct Record {
    pub(crate) id: Id,
    #[serde(rename = "volume_id")]
    pub(crate) volume: Id,
    instance: Option<String>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct VolumeSnapshot {
    pub(crate) id: Id,
    pub(crate) name: Option<String>,
    pub(crate) status: Status,
    pub(crate) size: u32,
    pub(crate) volume_id: Id,
    pub(crate) created_at: Option<String>,
    #[serde(default)]
    pub(crate) metadata: BTreeMap<String, Value>,
}

impl Record {
    pub(crate) fn server(&self) -> Option<Id> {
        Id::parse(self.instance.as_deref()?)
    }
}

impl Volume {
    pub(crate) fn bytes(&self) -> i64 {
        i64::from(self.size) * GIB
    }

    pub(crate) fn is_attached(&self) -> bool {
        !self.attachments.is_empty()
    }

    pub(crate) fn disk(&self) -> Disk {
        let holders = self.attachments.iter().map(|it| it.server_id.as_deref().unwrap_or("(a host, not a server)"));
        let mut holders: Vec<_> = holders.map(diskmoor_types::VmId::new).collect();
        // A server that is being migrated has two attachments.
        holders.sort();
        holders.dedup();
        Disk {
            id: self.id.disk(),
            attached_to: holders,
            max_shares: if self.multiattach { MULTIATTACH_SHARES } else { 1 },
            publish_context: BTreeMap::new(),
            backend_properties: BTreeMap::new(),
            copy_percent: None,
        }
    }

    pub(crate) fn is_held_by(&self, server: Id) -> bool {
        self.attachments.iter().any(|it| it.server_id.as_deref().and_then(Id::parse) == Some(server))
    }

    pub(crate) fn held_error(&self) -> CloudError {
        let holders: Vec<String> = self.disk().attached_to.iter().map(ToString::to_string).collect();
        let message = format!("volume {} is attached to server {}; detach it there", self.id, holders.join(", "));
        CloudError::new(ErrorKind::Held, Code::FailedPrecondition, message)
    }

    /// The error for a volume whose status rules out what was asked.
    pub(crate) fn status_error(&self, code: Code) -> CloudError {
        let message = format!("volume {} is {}; {}", self.id, self.status, self.status.remedy());
        CloudError::new(ErrorKind::Final, code, message)
    }
}

pub(crate) fn no_volume(id: Id) -> CloudError {
    let message = format!("volume {id} does not exist in this project and region; check the volume's handle");
    CloudError::new(ErrorKind::Final, Code::NotFound, message)
}

impl Calls<'_> {
    pub(crate) async fn server(self, id: Id) -> Result<Option<Server>, CloudError> {
        self.get(Service::Nova, &format!("servers/{id}"), "server").await
    }

    /// The server's volumes, or `None` if the server does not exist.
    pub(crate) async fn mappings(self, server: Id) -> Result<Option<Vec<Mapping>>, CloudError> {
        self.get(Service::Nova, &format!("servers/{server}/os-volume_attachments"), "volumeAttachments").await
    }

    pub(crate) async fn volume(self, id: Id) -> Result<Option<Volume>, CloudError> {
        let volume = self.get(Service::Cinder, &format!("volumes/{id}"), "volume").await?;
        if volume.is_none() {
            // Cinder also says 404 where policy forbids the read. Only a list, here an empty one, shows the refusal.
            self.list::<Value>(Service::Cinder, "volumes", &[("name", &id.to_string())]).await?;
        }
        Ok(volume)
    }

    pub(crate) async fn snapshot(self, id: Id) -> Result<Option<VolumeSnapshot>, CloudError> {
        self.get(Service::Cinder, &format!("snapshots/{id}"), "snapshot").await
    }

    pub(crate) async fn records(self, filter: &[(&str, &str)]) -> Result<Vec<Record>, CloudError> {
        self.list(Service::Cinder, "attachments", filter).await
    }
}
