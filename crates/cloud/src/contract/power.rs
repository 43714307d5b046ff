//! Reading a VM's power and stopping it, on which a fence rests.

use diskmoor_types::Priority::Fence;
use diskmoor_types::{ErrorKind, Power};

use super::{NodeIds, Suite};

impl Suite<'_> {
    async fn power(&self, vm: &NodeIds) -> Power {
        self.cloud.power(&self.vm_id(vm), Fence).await.expect("the VM is readable").expect("the VM exists")
    }

    pub(super) async fn power_off(&self, vm: &NodeIds, unique_id: Option<&str>) -> Result<(), ErrorKind> {
        self.cloud.power_off(&self.vm_id(vm), unique_id, Fence).await.map_err(|error| error.kind)
    }

    pub(super) async fn a_powered_off_vm_is_off_on_return_and_keeps_its_disks(&self) {
        let (vm, disk) = self.vm_and_disk().await;
        assert_eq!(self.attach(&vm, &disk, 1).await, Ok(()));
        let unique_id = self.vm(&vm).await.unique_id;
        assert_eq!(self.power(&vm).await, Power { unique_id: unique_id.clone(), off: false });
        for _ in 0..2 {
            assert_eq!(self.power_off(&vm, Some(&unique_id)).await, Ok(()));
            assert!(!self.fixture.has_memory(&vm).await);
            assert_eq!(self.power(&vm).await, Power { unique_id: unique_id.clone(), off: true });
        }
        assert!(self.is_at(&vm, &disk, 1).await);
    }

    pub(super) async fn a_power_off_spares_a_later_vm_at_the_same_address(&self) {
        let vm = self.fixture.add_vm().await;
        assert_eq!(self.power_off(&vm, Some("an-earlier-vm")).await, Ok(()));
        assert!(self.fixture.has_memory(&vm).await);
    }

    pub(super) async fn a_suspended_vm_is_not_off(&self) {
        let vm = self.fixture.add_vm().await;
        self.fixture.suspend(&vm).await;
        assert!(!self.power(&vm).await.off);
        // A back end may be unable to stop it, but has to say so.
        let stopped = self.power_off(&vm, None).await.is_ok();
        assert_eq!((self.power(&vm).await.off, self.fixture.has_memory(&vm).await), (stopped, !stopped));
    }

    pub(super) async fn a_failed_power_off_is_uncertain_and_can_be_redone(&self) {
        let vm = self.fixture.add_vm().await;
        self.fixture.fail_next_power_off().await;
        assert_eq!(self.power_off(&vm, None).await, Err(ErrorKind::Uncertain));
        assert!(!self.power(&vm).await.off);
        assert_eq!(self.power_off(&vm, None).await, Ok(()));
        assert!(!self.fixture.has_memory(&vm).await);
    }
}
