//! What the controller relies on in every back end, as a test suite.
//!
//! A back end's tests implement [`ContractCloud`] over an emulated cloud and call [`run`], and [`Storage`] for
//! [`run_storage`]. Each check judges by what the bench says is really so, not by the back end's own reads.

mod changes;
mod corrupt;
mod power;
mod provisioning;

use std::collections::BTreeMap;

use async_trait::async_trait;
use diskmoor_types::Priority::Primary;
use diskmoor_types::{
    Attach, CloudError, Detach, Disk, DiskId, ErrorKind, FailedDisk, Lun, ProvisioningState, Update, Vm, VmId,
};

use crate::{Authority, Cloud};

pub use self::{
    changes::{Storage, run_storage},
    corrupt::corrupt,
};

/// A VM, by the names that Kubernetes has for it.
#[derive(Clone, Debug)]
pub struct NodeIds {
    pub provider_id: String,
    pub node_id: String,
}

/// A back end, and the controls of the cloud behind it. Disks are named by handle.
#[async_trait]
pub trait ContractCloud: Sync {
    fn cloud(&self) -> &dyn Cloud;
    /// The one that [`Self::cloud`] was given.
    fn authority(&self) -> &Authority;
    /// A new VM with room for at least four disks.
    async fn add_vm(&self) -> NodeIds;
    async fn add_disk(&self, max_shares: u32) -> String;
    async fn delete_vm(&self, vm: &NodeIds);
    async fn delete_disk(&self, disk: &str);
    /// Attaches as another client would, at the last LUN.
    async fn attach_behind_our_back(&self, vm: &NodeIds, disk: &str);
    /// Where the VM can really read and write the disk.
    async fn real_lun(&self, vm: &NodeIds, disk: &str) -> Option<Lun>;
    /// Whether the back end has LUNs. Without them, [`Self::real_lun`] gives any for a disk that is attached.
    fn has_luns(&self) -> bool {
        true
    }
    /// The disks that bear this name. Asked only if the back end's designs have no handle.
    async fn disks_named(&self, _name: &str) -> Vec<String> {
        panic!("the bench of a back end that names disks itself has to list them")
    }
    /// The next update is accepted and then fails.
    async fn fail_next_update(&self);
    async fn disk_exists(&self, disk: &str) -> bool;
    /// The next create or delete is accepted and then fails.
    async fn fail_next_disk_write(&self);
    /// Whether the VM's programs run, or could resume.
    async fn has_memory(&self, vm: &NodeIds) -> bool;
    /// Halts the VM in a way that keeps its memory.
    async fn suspend(&self, vm: &NodeIds);
    /// The next power-off is accepted and then fails.
    async fn fail_next_power_off(&self);
    /// Has the cloud refuse every call for lack of permission, or stop doing so.
    async fn forbid(&self, forbidden: bool);
}

/// Panics at the first broken promise. The bench's authority is revoked when it returns.
pub async fn run(fixture: &dyn ContractCloud) {
    let suite = Suite { fixture, cloud: fixture.cloud() };
    suite.text_that_is_no_id_is_refused_for_good();
    suite.an_attach_and_a_detach_have_really_happened_when_they_return().await;
    suite.disks_that_an_update_does_not_name_stay().await;
    suite.repeating_an_update_changes_nothing().await;
    suite.a_disk_that_another_vm_holds_is_left_there_and_blamed().await;
    suite.a_shared_disk_names_every_holder().await;
    suite.a_failure_after_acceptance_is_uncertain_and_can_be_redone().await;
    suite.what_is_gone_reads_as_absent().await;
    suite.an_error_never_reads_as_absent().await;
    suite.a_list_of_vms_agrees_with_single_reads().await;
    suite.a_list_of_many_disks_agrees_with_single_reads().await;
    suite.a_created_disk_can_be_used_and_creating_it_again_leaves_it_in_use().await;
    suite.a_held_disk_is_not_deleted_and_a_free_one_is_gone_on_return().await;
    suite.a_disk_that_was_not_made_for_the_order_is_neither_adopted_nor_deleted().await;
    suite.a_failed_create_or_delete_is_uncertain_and_can_be_redone().await;
    suite.a_parameter_that_cannot_work_is_refused_by_name().await;
    suite.a_powered_off_vm_is_off_on_return_and_keeps_its_disks().await;
    suite.a_power_off_spares_a_later_vm_at_the_same_address().await;
    suite.a_suspended_vm_is_not_off().await;
    suite.a_failed_power_off_is_uncertain_and_can_be_redone().await;
    suite.nothing_is_done_without_authority().await;
}

struct Suite<'a> {
    fixture: &'a dyn ContractCloud,
    cloud: &'a dyn Cloud,
}

impl Suite<'_> {
    fn vm_id(&self, vm: &NodeIds) -> VmId {
        self.cloud.vm_id(&vm.provider_id).expect("a provider id is an id")
    }

    fn disk_id(&self, handle: &str) -> DiskId {
        self.cloud.disk_id(handle).expect("a handle is an id")
    }

    async fn vm(&self, vm: &NodeIds) -> Vm {
        self.cloud.vm(&self.vm_id(vm), Primary).await.expect("the VM is readable").expect("the VM exists")
    }

    async fn disk(&self, handle: &str) -> Disk {
        self.cloud.disk(&self.disk_id(handle), Primary).await.expect("the disk is readable").expect("the disk exists")
    }

    async fn attaching(&self, handle: &str, lun: u8) -> Update {
        let attach = Attach { disk: self.disk(handle).await, lun: Lun::new(lun), context: BTreeMap::new() };
        Update { attach: vec![attach], detach: Vec::new(), deleted: Vec::new() }
    }

    fn detaching(&self, handle: &str, force: bool) -> Update {
        Update { attach: Vec::new(), detach: vec![Detach { disk: self.disk_id(handle), force }], deleted: Vec::new() }
    }

    async fn apply(&self, vm: &NodeIds, update: Update) -> Result<(), CloudError> {
        self.cloud.update(&self.vm(vm).await, &update, Primary).await
    }

    async fn attach(&self, vm: &NodeIds, handle: &str, lun: u8) -> Result<(), CloudError> {
        self.apply(vm, self.attaching(handle, lun).await).await
    }

    async fn is_at(&self, vm: &NodeIds, handle: &str, lun: u8) -> bool {
        self.fixture.real_lun(vm, handle).await.is_some_and(|real| real == Lun::new(lun) || !self.fixture.has_luns())
    }

    async fn vm_and_disk(&self) -> (NodeIds, String) {
        (self.fixture.add_vm().await, self.fixture.add_disk(1).await)
    }

    fn text_that_is_no_id_is_refused_for_good(&self) {
        for text in ["", "../..", "a?b#c"] {
            assert_eq!(self.cloud.disk_id(text).map_err(|error| error.kind), Err(ErrorKind::Final));
            assert_eq!(self.cloud.vm_id(text).map_err(|error| error.kind), Err(ErrorKind::Final));
        }
    }

    async fn an_attach_and_a_detach_have_really_happened_when_they_return(&self) {
        let (vm, disk) = self.vm_and_disk().await;
        assert_eq!(self.cloud.find_vm(&vm.node_id, Primary).await, Ok(Some(self.vm_id(&vm))));
        for force in [false, self.cloud.capabilities().force_detach] {
            assert_eq!(self.attach(&vm, &disk, 2).await, Ok(()));
            assert!(self.is_at(&vm, &disk, 2).await);
            let read = self.vm(&vm).await;
            let entry = read.data_disk(&self.disk_id(&disk)).map(|entry| (entry.lun, entry.leaving));
            assert_eq!(
                (read.provisioning_state, entry),
                (ProvisioningState::Succeeded, Some((self.fixture.has_luns().then_some(Lun::new(2)), false)))
            );
            assert_eq!(self.disk(&disk).await.attached_to, [self.vm_id(&vm)]);

            assert_eq!(self.apply(&vm, self.detaching(&disk, force)).await, Ok(()));
            assert_eq!(self.fixture.real_lun(&vm, &disk).await, None);
            assert_eq!((self.vm(&vm).await.data_disks, self.disk(&disk).await.attached_to), (vec![], vec![]));
        }
    }

    async fn disks_that_an_update_does_not_name_stay(&self) {
        let (vm, old) = self.vm_and_disk().await;
        let (new, foreign) = (self.fixture.add_disk(1).await, self.fixture.add_disk(1).await);
        assert_eq!(self.attach(&vm, &old, 0).await, Ok(()));
        let stale = self.vm(&vm).await;
        self.fixture.attach_behind_our_back(&vm, &foreign).await;
        let swap = Update { detach: self.detaching(&old, false).detach, ..self.attaching(&new, 1).await };
        assert_eq!(self.cloud.update(&stale, &swap, Primary).await, Ok(()));
        assert_eq!(self.apply(&vm, Update::default()).await, Ok(()));
        assert_eq!(self.fixture.real_lun(&vm, &old).await, None);
        assert!(self.is_at(&vm, &new, 1).await);
        assert!(self.fixture.real_lun(&vm, &foreign).await.is_some(), "another client's disk was dropped");
    }

    async fn repeating_an_update_changes_nothing(&self) {
        let (vm, disk) = self.vm_and_disk().await;
        for _ in 0..2 {
            assert_eq!(self.attach(&vm, &disk, 1).await, Ok(()));
            assert!(self.is_at(&vm, &disk, 1).await);
        }
        for _ in 0..2 {
            assert_eq!(self.apply(&vm, self.detaching(&disk, false)).await, Ok(()));
            assert_eq!(self.fixture.real_lun(&vm, &disk).await, None);
        }
    }

    async fn a_disk_that_another_vm_holds_is_left_there_and_blamed(&self) {
        let ((vm, innocent), (other, held)) = (self.vm_and_disk().await, self.vm_and_disk().await);
        self.fixture.attach_behind_our_back(&other, &held).await;
        let mut both = self.attaching(&innocent, 0).await;
        both.attach.extend(self.attaching(&held, 1).await.attach);
        let error = self.apply(&vm, both).await.expect_err("a held disk was attached");
        assert_eq!(error.failed_disk, FailedDisk::Named(self.disk_id(&held)), "{error}");
        let untouched = self.fixture.real_lun(&vm, &innocent).await.is_none();
        assert!(error.kind == ErrorKind::Uncertain || (error.kind == ErrorKind::Held && untouched), "{error:?}");
        assert_eq!(self.fixture.real_lun(&vm, &held).await, None);
        assert_eq!(self.disk(&held).await.attached_to, [self.vm_id(&other)]);
    }

    async fn a_shared_disk_names_every_holder(&self) {
        let (first, second, disk) =
            (self.fixture.add_vm().await, self.fixture.add_vm().await, self.fixture.add_disk(2).await);
        assert_eq!(self.attach(&first, &disk, 0).await, Ok(()));
        assert_eq!(self.attach(&second, &disk, 3).await, Ok(()));
        let read = self.disk(&disk).await;
        assert!(read.max_shares >= 2 && read.attached_to.len() == 2, "{read:?}");
        assert!([&first, &second].iter().all(|vm| read.attached_to.contains(&self.vm_id(vm))));
        assert_eq!(self.apply(&first, self.detaching(&disk, false)).await, Ok(()));
        assert_eq!(self.disk(&disk).await.attached_to, [self.vm_id(&second)]);
    }

    async fn a_failure_after_acceptance_is_uncertain_and_can_be_redone(&self) {
        let (vm, disk) = self.vm_and_disk().await;
        self.fixture.fail_next_update().await;
        assert_eq!(self.attach(&vm, &disk, 0).await.map_err(|error| error.kind), Err(ErrorKind::Uncertain));
        let read = self.vm(&vm).await;
        assert!(
            read.provisioning_state != ProvisioningState::Succeeded || read.data_disks.is_empty(),
            "a failed attach looks like a good one"
        );
        assert_eq!(self.attach(&vm, &disk, 0).await, Ok(()));
        assert!(self.is_at(&vm, &disk, 0).await);

        self.fixture.fail_next_update().await;
        let failed = self.apply(&vm, self.detaching(&disk, false)).await;
        assert_eq!(failed.map_err(|error| error.kind), Err(ErrorKind::Uncertain));
        assert_eq!(self.apply(&vm, self.detaching(&disk, false)).await, Ok(()));
        assert_eq!(self.fixture.real_lun(&vm, &disk).await, None);
    }

    async fn what_is_gone_reads_as_absent(&self) {
        let (vm, disk) = self.vm_and_disk().await;
        let (read, update) = (self.vm(&vm).await, self.attaching(&disk, 0).await);
        self.fixture.delete_disk(&disk).await;
        assert_eq!(self.cloud.disk(&self.disk_id(&disk), Primary).await, Ok(None));
        let error = self.cloud.update(&read, &update, Primary).await.expect_err("a deleted disk was attached");
        assert!(matches!(error.kind, ErrorKind::Final | ErrorKind::Uncertain), "{error:?}");
        assert_eq!(error.failed_disk, FailedDisk::Named(self.disk_id(&disk)), "{error}");

        let update = self.attaching(&self.fixture.add_disk(1).await, 0).await;
        self.fixture.delete_vm(&vm).await;
        assert_eq!(self.cloud.vm(&read.id, Primary).await, Ok(None));
        assert_eq!(self.cloud.power(&read.id, Primary).await, Ok(None));
        assert_eq!(self.power_off(&vm, None).await, Ok(()));
        assert_eq!(self.cloud.find_vm(&vm.node_id, Primary).await, Ok(None));
        assert_eq!(self.cloud.update(&read, &update, Primary).await.map_err(|it| it.kind), Err(ErrorKind::VmGone));
    }

    async fn an_error_never_reads_as_absent(&self) {
        let ((vm, disk), other) = (self.vm_and_disk().await, self.fixture.add_vm().await);
        self.fixture.forbid(true).await;
        assert!(self.cloud.vm(&self.vm_id(&vm), Primary).await.is_err());
        assert!(self.cloud.disk(&self.disk_id(&disk), Primary).await.is_err());
        assert!(self.cloud.find_vm(&vm.node_id, Primary).await.is_err());
        assert!(self.delete(&disk, None).await.is_err());
        assert!(self.cloud.power(&self.vm_id(&vm), Primary).await.is_err());
        assert!(self.power_off(&vm, None).await.is_err());
        let survey = self.cloud.list_vms(&[self.vm_id(&vm), self.vm_id(&other)]).await;
        assert!(matches!(survey[..], [(_, Err(_)), (_, Err(_))]), "{survey:?}");
        self.fixture.forbid(false).await;
    }

    async fn a_list_of_vms_agrees_with_single_reads(&self) {
        let ((busy, disk), idle, gone) =
            (self.vm_and_disk().await, self.fixture.add_vm().await, self.fixture.add_vm().await);
        self.fixture.attach_behind_our_back(&busy, &disk).await;
        self.fixture.delete_vm(&gone).await;
        let nonsense = VmId::new("?");
        let ids = [self.vm_id(&busy), nonsense.clone(), self.vm_id(&gone), self.vm_id(&idle)];
        let survey: BTreeMap<_, _> = self.cloud.list_vms(&ids).await.into_iter().collect();
        assert_eq!(survey[&self.vm_id(&busy)], Ok(Some(self.vm(&busy).await)));
        assert_eq!(survey[&self.vm_id(&idle)], Ok(Some(self.vm(&idle).await)));
        assert_eq!(survey[&self.vm_id(&gone)], Ok(None));
        assert!(survey[&nonsense].is_err());
    }

    async fn a_list_of_many_disks_agrees_with_single_reads(&self) {
        let ((vm, held), (_, free)) = (self.vm_and_disk().await, self.vm_and_disk().await);
        self.fixture.attach_behind_our_back(&vm, &held).await;
        let mut asked = vec![self.disk_id(&held), self.disk_id(&free)];
        let mut expected = Vec::new();
        for disk in &asked {
            expected.extend(self.cloud.disk(disk, Primary).await.expect("a disk can be read"));
        }
        // Handles of disks that do not exist, as many as make a list worth its calls.
        let stem = &free[..free.len() - 4];
        let absent = (0..20).map(|number| self.disk_id(&format!("{stem}fe{number:02}")));
        asked.extend(absent);
        let listed = self.cloud.list_disks(&asked).await.expect("disks can be listed");
        // A list may spell a disk's id in another case.
        let facts = |disks: Vec<Disk>| {
            BTreeMap::from_iter(
                disks.into_iter().map(|it| (it.id, (it.attached_to, it.max_shares, it.publish_context))),
            )
        };
        assert_eq!((listed.len(), facts(listed)), (2, facts(expected)));
    }

    async fn nothing_is_done_without_authority(&self) {
        let (vm, disk) = self.vm_and_disk().await;
        let (read, update) = (self.vm(&vm).await, self.attaching(&disk, 0).await);
        let (request, new) = self.volume_request("pv-unauthorised");
        self.fixture.authority().revoke();
        assert_eq!(self.create(&request, &new).await, Err(ErrorKind::Retryable));
        assert_eq!(self.delete(&disk, None).await, Err(ErrorKind::Retryable));
        assert_eq!(self.power_off(&vm, None).await, Err(ErrorKind::Retryable));
        assert!(self.fixture.has_memory(&vm).await);
        assert!(self.fixture.disk_exists(&disk).await && self.made(&request, &new).await.is_empty());
        assert_eq!(self.cloud.update(&read, &update, Primary).await.map_err(|it| it.kind), Err(ErrorKind::Retryable));
        assert_eq!(self.fixture.real_lun(&vm, &disk).await, None);
    }
}
