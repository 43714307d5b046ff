//! A server's volumes, from what Nova and Cinder each say.
//!
//! Either may list a volume that the other has dropped. Both kinds are entries, so that the audit finds them and no
//! detach ends while one is left.

use std::collections::{BTreeMap, BTreeSet};

use diskmoor_types::{CloudError, DataDisk, Disk, DiskId, ProvisioningState, Vm, VmId};
use parking_lot::Mutex;

use crate::{
    api::{Calls, Service},
    home::Home,
    ids::Id,
    models::{Named, Record, Server, Volume},
};

const ROOT_DEVICES: [&str; 4] = ["/dev/vda", "/dev/sda", "/dev/xvda", "/dev/hda"];
/// Fewer volumes are cheaper to read singly than the list of the project's.
const WORTH_A_LIST: usize = 16;

/// The volume that each server boots from, which is no data disk. A server keeps it for life, so it is read once.
#[derive(Default)]
pub(crate) struct RootVolumes(Mutex<BTreeMap<Id, Option<Id>>>);

impl RootVolumes {
    async fn of(&self, calls: Calls<'_>, server: &Server) -> Result<Option<Id>, CloudError> {
        if server.image.is_object() || server.volumes.is_empty() {
            return Ok(None);
        }
        if let Some(known) = self.0.lock().get(&server.id) {
            return Ok(*known);
        }
        let mappings = calls.mappings(server.id).await?.unwrap_or_default();
        let root = mappings.iter().find(|it| it.device.as_deref().is_some_and(|name| ROOT_DEVICES.contains(&name)));
        let root = root.map(|mapping| mapping.volume);
        if !is_building(server) {
            self.0.lock().insert(server.id, root);
        }
        Ok(root)
    }
}

/// What Cinder says of the attachments.
struct CinderAttachments {
    records: Vec<Record>,
    detaching: BTreeSet<Id>,
}

impl CinderAttachments {
    async fn read(calls: Calls<'_>, filter: &[(&str, &str)]) -> Result<Self, CloudError> {
        let detaching = calls.list::<Named>(Service::Cinder, "volumes", &[("status", "detaching")]);
        let (records, detaching) = tokio::try_join!(calls.records(filter), detaching)?;
        Ok(Self { records, detaching: detaching.iter().map(|volume| volume.id).collect() })
    }

    fn describe(&self, server: &Server, root: Option<Id>) -> Vm {
        let recorded = self.records.iter().filter(|record| record.server() == Some(server.id));
        let mut leaving: BTreeMap<Id, bool> = recorded.map(|record| (record.volume, true)).collect();
        leaving.extend(server.volumes.iter().map(|volume| (volume.id, self.detaching.contains(&volume.id))));
        let data = leaving.into_iter().filter(|(volume, _)| Some(*volume) != root);
        // Nova refuses to attach or detach during any task. One volume's own operation holds up no other.
        let health = match server.task_state.as_deref() {
            Some("deleting") => ProvisioningState::Deleting,
            Some(_) => ProvisioningState::Updating,
            None if is_building(server) => ProvisioningState::Updating,
            None => ProvisioningState::Succeeded,
        };
        Vm {
            id: server.id.vm(),
            unique_id: server.id.to_string(),
            provisioning_state: health,
            data_disks: data
                .map(|(volume, leaving)| DataDisk { disk: Some(volume.disk()), lun: None, leaving })
                .collect(),
            size: None,
            deletion_unconfirmed: false,
            backend_properties: Default::default(),
        }
    }
}

fn is_building(server: &Server) -> bool {
    server.vm_state.as_deref() == Some("building")
}

pub(crate) async fn vm(calls: Calls<'_>, roots: &RootVolumes, id: Id) -> Result<Option<Vm>, CloudError> {
    let Some(server) = calls.server(id).await? else { return Ok(None) };
    let ledger = CinderAttachments::read(calls, &[("instance_id", &id.to_string())]).await?;
    Ok(Some(ledger.describe(&server, roots.of(calls, &server).await?)))
}

pub(crate) async fn list_disks(calls: Calls<'_>, disks: &[DiskId]) -> Result<Vec<Disk>, CloudError> {
    if disks.len() < WORTH_A_LIST {
        return Ok(Vec::new());
    }
    let wanted = BTreeSet::from_iter(disks);
    let volumes = calls.list::<Volume>(Service::Cinder, "volumes/detail", &[]).await?;
    Ok(volumes.iter().map(Volume::disk).filter(|disk| wanted.contains(&disk.id)).collect())
}

pub(crate) async fn all_disks(calls: Calls<'_>) -> Result<Vec<(String, i64)>, CloudError> {
    let volumes = calls.list::<Volume>(Service::Cinder, "volumes/detail", &[]).await?;
    Ok(volumes.iter().map(|volume| (volume.id.to_string(), volume.bytes())).collect())
}

pub(crate) async fn list_vms(
    calls: Calls<'_>,
    roots: &RootVolumes,
    home: &Home,
    vms: &[VmId],
) -> Vec<(VmId, Result<Option<Vm>, CloudError>)> {
    if vms.is_empty() {
        return Vec::new();
    }
    let lists = tokio::try_join!(
        calls.list::<Server>(Service::Nova, "servers/detail", &[]),
        CinderAttachments::read(calls, &[])
    );
    let (servers, ledger) = match lists {
        Ok(lists) => lists,
        Err(error) => return vms.iter().map(|vm| (vm.clone(), Err(error.clone()))).collect(),
    };
    let servers: BTreeMap<Id, Server> = servers.into_iter().map(|server| (server.id, server)).collect();
    roots.0.lock().retain(|server, _| servers.contains_key(server));
    let mut list_vms = Vec::new();
    for address in vms {
        let read = async {
            let id = Id::server(address)?;
            // If no server is to be believed gone, there is no need to ask for each.
            let listed = home.server(calls, servers.get(&id)).await?;
            match listed {
                Some(server) => Ok(Some(ledger.describe(server, roots.of(calls, server).await?))),
                // Nova's list silently leaves out the servers of a cell that is down.
                None => vm(calls, roots, id).await,
            }
        };
        list_vms.push((address.clone(), read.await));
    }
    list_vms
}
