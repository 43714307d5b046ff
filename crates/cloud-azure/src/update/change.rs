//! One update in Azure's terms: the settings of each attach, and the conditions under which it may be sent.

use azure_mgmt_compute::package_2024_07_01::models::{
    AttachDetachDataDisksRequest, Caching, DataDisksToAttach, DataDisksToDetach, DeleteOption, DetachOption,
    DiskEncryptionSetParameters, SubResource,
};
use diskmoor_types::{
    Attach, CloudError, Code, Detach, DiskId, ErrorKind, FailedDisk, Lun, ProvisioningState, Update, Vm,
};

use super::UpdateOptions;
use crate::{
    arm::fault::Failure,
    config::endpoints::Dialect,
    models::property,
    resource::{DiskRef, VmRef},
};

/// The size from which a disk has no host cache.
const UNCACHED_GIB: u64 = 4096;

pub(super) struct Change<'a> {
    pub(super) target: VmRef,
    /// The read that the update was decided on.
    basis: &'a Vm,
    pub(super) to_attach: Vec<DiskToAttach>,
    pub(super) to_detach: &'a [Detach],
    /// Listed disks that no longer exist.
    pub(super) deleted: &'a [DiskId],
}

pub(super) struct DiskToAttach {
    pub(super) disk: DiskId,
    /// The disk's id, as Azure spells it where that is known.
    pub(super) resource_id: String,
    pub(super) lun: Lun,
    pub(super) caching: Caching,
    pub(super) write_accelerator: bool,
    pub(super) encryption_set: Option<String>,
}

impl<'a> Change<'a> {
    /// Fails, with nothing sent, for input that no cloud state could make right.
    pub(super) fn new(
        basis: &'a Vm,
        update: &'a Update,
        dialect: Dialect,
        options: UpdateOptions,
    ) -> Result<Self, CloudError> {
        for Detach { disk, force } in &update.detach {
            resource_id(disk)?;
            if *force && dialect == Dialect::Stack {
                return Err(invalid(disk, "cannot be detached by force: Azure Stack has no such call; stop the VM"));
            }
        }
        let to_attach =
            update.attach.iter().map(|attach| DiskToAttach::new(attach, basis, options)).collect::<Result<_, _>>()?;
        let target = VmRef::parse(basis.id.as_str())?;
        Ok(Self { target, basis, to_attach, to_detach: &update.detach, deleted: &update.deleted })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.to_attach.is_empty() && self.to_detach.is_empty() && self.deleted.is_empty()
    }

    /// Whether it only adds new disks at free LUNs and removes listed ones, or forces a detach that has begun.
    pub(super) fn is_plain(&self) -> bool {
        let new = |it: &DiskToAttach| self.basis.data_disk(&it.disk).is_none();
        let listed = |it: &Detach| self.basis.data_disk(&it.disk).is_some_and(|entry| it.force || !entry.leaving);
        !self.is_empty()
            && self.deleted.is_empty()
            && self.to_attach.iter().all(new)
            && self.to_detach.iter().all(listed)
            && self.check_slots(self.basis).is_ok()
    }

    pub(super) fn purpose(&self) -> String {
        format!("update the disks of {}", self.target)
    }

    pub(super) fn error(&self, failure: Failure) -> CloudError {
        let arriving = self.to_attach.iter().map(|it| it.disk.clone());
        let disks: Vec<DiskId> = arriving.chain(self.to_detach.iter().map(|it| it.disk.clone())).collect();
        failure.of_write(&self.purpose(), &disks)
    }

    /// Whether the decision still holds for the VM as it is now.
    pub(super) fn check(&self, fresh: &Vm) -> Result<(), CloudError> {
        let only_forces =
            self.to_attach.is_empty() && !self.to_detach.is_empty() && self.to_detach.iter().all(|it| it.force);
        match fresh.provisioning_state {
            _ if self.is_replaced(fresh) => Err(self.overtaken("it was replaced by another VM of that name")),
            ProvisioningState::Deleting => Err(super::gone(&self.target)),
            ProvisioningState::Updating if !only_forces => Err(self.overtaken("another update of it is running")),
            ProvisioningState::Updating | ProvisioningState::Succeeded | ProvisioningState::Failed => {
                self.check_slots(fresh)
            }
        }
    }

    pub(super) fn is_replaced(&self, fresh: &Vm) -> bool {
        fresh.unique_id != self.basis.unique_id
    }

    fn check_slots(&self, vm: &Vm) -> Result<(), CloudError> {
        let refuse = |disk: &DiskId, why: &str| {
            Err(self
                .overtaken(&format!("disk {} {why}", disk.name()))
                .with_failed_disk(FailedDisk::Named(disk.clone())))
        };
        for (place, DiskToAttach { disk, lun, .. }) in self.to_attach.iter().enumerate() {
            let listed = vm.data_disk(disk);
            if listed.is_some_and(|entry| entry.leaving) || self.to_detach.iter().any(|it| it.disk == *disk) {
                return refuse(disk, "is still being detached");
            }
            let earlier = &self.to_attach[..place];
            if listed.is_some_and(|entry| entry.lun != Some(*lun)) || earlier.iter().any(|it| it.disk == *disk) {
                return refuse(disk, "already has another LUN");
            }
            let taken = vm.data_disks.iter().any(|entry| entry.lun == Some(*lun)) && listed.is_none();
            if taken || earlier.iter().any(|it| it.lun == *lun) {
                return refuse(disk, "was given a LUN that another disk has");
            }
        }
        for Detach { disk, .. } in self.to_detach {
            if self.basis.data_disk(disk).zip(vm.data_disk(disk)).is_some_and(|(then, now)| then.lun != now.lun) {
                return refuse(disk, "was attached again by someone else");
            }
        }
        Ok(())
    }

    pub(super) fn overtaken(&self, why: &str) -> CloudError {
        let message = format!("cannot {}: {why}; the VM will be read again", self.purpose());
        CloudError::new(ErrorKind::Retryable, Code::Aborted, message)
    }

    pub(super) fn is_shown_by(&self, vm: &Vm) -> bool {
        self.to_attach
            .iter()
            .all(|it| vm.data_disk(&it.disk).is_some_and(|entry| entry.lun == Some(it.lun) && !entry.leaving))
            && self.to_detach.iter().map(|it| &it.disk).chain(self.deleted).all(|disk| vm.data_disk(disk).is_none())
    }

    pub(super) fn post_body(&self) -> Result<String, CloudError> {
        let attach = |it: &DiskToAttach| DataDisksToAttach {
            disk_id: it.resource_id.clone(),
            lun: Some(it.lun.number().into()),
            caching: Some(it.caching.clone()),
            // Stated, so that no default can ever tie the disk's life to the VM's.
            delete_option: Some(DeleteOption::Detach),
            disk_encryption_set: (it.encryption_set.clone())
                .map(|id| DiskEncryptionSetParameters { sub_resource: SubResource { id: Some(id) } }),
            write_accelerator_enabled: it.write_accelerator.then_some(true),
        };
        let detach = |it: &Detach| {
            let detach_option = it.force.then_some(DetachOption::ForceDetach);
            Ok(DataDisksToDetach { disk_id: resource_id(&it.disk)?, detach_option })
        };
        let request = AttachDetachDataDisksRequest {
            data_disks_to_attach: self.to_attach.iter().map(attach).collect(),
            data_disks_to_detach: self.to_detach.iter().map(detach).collect::<Result<_, CloudError>>()?,
        };
        serde_json::to_string(&request).map_err(|error| {
            CloudError::new(ErrorKind::Final, Code::Internal, format!("cannot {}: {error}", self.purpose()))
        })
    }
}

impl DiskToAttach {
    fn new(attach: &Attach, vm: &Vm, options: UpdateOptions) -> Result<Self, CloudError> {
        let disk = &attach.disk;
        let folded = resource_id(&disk.id)?;
        let spelled = disk.backend_properties.get(property::ID).filter(|id| DiskId::new(id) == disk.id);
        let tagged = disk.backend_properties.get(property::WRITE_ACCELERATOR).map(String::as_str);
        Ok(Self {
            disk: disk.id.clone(),
            resource_id: spelled.cloned().unwrap_or(folded),
            lun: attach.lun,
            caching: caching(attach, options)?,
            write_accelerator: (stated(attach, "writeAcceleratorEnabled")?.or(tagged))
                .is_some_and(|value| value.eq_ignore_ascii_case("true") && disk.max_shares == 1),
            // AKS promises that a data disk with no key of its own gets the OS disk's.
            encryption_set: [&disk.backend_properties, &vm.backend_properties]
                .into_iter()
                .find_map(|properties| properties.get(property::ENCRYPTION_SET))
                .cloned(),
        })
    }
}

fn caching(attach: &Attach, options: UpdateOptions) -> Result<Caching, CloudError> {
    let disk = &attach.disk;
    let wanted = match stated(attach, "cachingMode")? {
        None => None,
        Some(mode) if mode.eq_ignore_ascii_case("None") => Some(Caching::None),
        Some(mode) if mode.eq_ignore_ascii_case("ReadOnly") => Some(Caching::ReadOnly),
        Some(mode) if mode.eq_ignore_ascii_case("ReadWrite") => Some(Caching::ReadWrite),
        Some(mode) => {
            let problem = format!("has cachingMode {mode:?}; set it to None, ReadOnly or ReadWrite");
            return Err(invalid(&disk.id, &problem));
        }
    };
    let is = |sku: &str| disk.backend_properties.get(property::SKU).is_some_and(|name| name.eq_ignore_ascii_case(sku));
    let size = disk.backend_properties.get(property::SIZE_GIB).and_then(|size| size.parse::<u64>().ok());
    // Azure allows these nothing else. A PV cannot be edited, and its disk may since have grown or become shared.
    if disk.max_shares > 1 || size.is_some_and(|size| size >= UNCACHED_GIB) || is("PremiumV2_LRS") || is("UltraSSD_LRS")
    {
        return Ok(Caching::None);
    }
    // Kubernetes gives every in-tree volume this attribute, and ReadWrite caching unless it states another.
    let is_in_tree =
        || Ok::<_, CloudError>(stated(attach, "kind")?.is_some_and(|kind| kind.eq_ignore_ascii_case("Managed")));
    if options.in_tree_caches_reads_only && wanted == Some(Caching::ReadWrite) && is_in_tree()? {
        return Ok(Caching::ReadOnly);
    }
    Ok(wanted.unwrap_or(Caching::ReadOnly))
}

/// The volume attribute `key`, in any case. An empty value counts as unset.
fn stated<'a>(attach: &'a Attach, key: &str) -> Result<Option<&'a str>, CloudError> {
    let spellings = attach.context.iter().filter(|(name, _)| name.eq_ignore_ascii_case(key));
    let mut values = spellings.map(|(_, value)| value.trim()).filter(|value| !value.is_empty());
    let first = values.next();
    if first.is_some_and(|first| values.any(|other| !other.eq_ignore_ascii_case(first))) {
        return Err(invalid(&attach.disk.id, &format!("has {key} twice, with different values; keep one")));
    }
    Ok(first)
}

fn resource_id(disk: &DiskId) -> Result<String, CloudError> {
    DiskRef::parse(disk.as_str())
        .map(|it| it.path())
        .map_err(|error| error.with_failed_disk(FailedDisk::Named(disk.clone())))
}

fn invalid(disk: &DiskId, problem: &str) -> CloudError {
    CloudError::new(ErrorKind::Final, Code::InvalidArgument, format!("disk {} {problem}", disk.name()))
        .with_failed_disk(FailedDisk::Named(disk.clone()))
}
