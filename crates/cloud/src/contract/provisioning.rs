//! The part of the suite that creates and deletes disks.

use diskmoor_types::{AccessMode, ErrorKind, Priority::Primary, VolumeRequest};

use super::Suite;
use crate::Secrets;

pub(super) fn plain_order(pv: &str) -> VolumeRequest {
    VolumeRequest {
        pv: pv.into(),
        claim_namespace: "default".into(),
        claim_name: "data".into(),
        required_bytes: (1 << 30) + 1,
        access_modes: vec![AccessMode::SingleNodeWriter],
        ..VolumeRequest::default()
    }
}

impl Suite<'_> {
    /// The plainest request, and the handle that it resolves to, which may be empty.
    pub(super) fn volume_request(&self, pv: &str) -> (VolumeRequest, String) {
        let request = plain_order(pv);
        let volume_spec = self.cloud.resolve_volume(&request).expect("an order with no parameters is valid");
        assert!(volume_spec.bytes >= request.required_bytes);
        (request, volume_spec.handle)
    }

    pub(super) async fn create(&self, request: &VolumeRequest, handle: &str) -> Result<String, ErrorKind> {
        let made = self.cloud.create_disk(request, handle, Secrets::NONE, Primary).await;
        made.map(|made| made.handle).map_err(|error| error.kind)
    }

    /// The disks that really exist for the request.
    pub(super) async fn made(&self, request: &VolumeRequest, designed: &str) -> Vec<String> {
        match designed {
            "" => self.fixture.disks_named(&request.pv).await,
            handle => Vec::from_iter(self.fixture.disk_exists(handle).await.then(|| handle.into())),
        }
    }

    pub(super) async fn delete(&self, handle: &str, made_for: Option<&str>) -> Result<(), ErrorKind> {
        self.cloud
            .delete_disk(&self.disk_id(handle), made_for, Secrets::NONE, Primary)
            .await
            .map_err(|error| error.kind)
    }

    pub(super) async fn a_created_disk_can_be_used_and_creating_it_again_leaves_it_in_use(&self) {
        let (vm, (request, designed)) = (self.fixture.add_vm().await, self.volume_request("pv-used"));
        assert!(self.made(&request, &designed).await.is_empty(), "a design made a disk");
        let disk = self.create(&request, &designed).await.expect("the disk is made");
        assert_eq!(self.attach(&vm, &disk, 0).await, Ok(()));
        assert_eq!(self.volume_request("pv-used").1, designed);
        assert_eq!(self.create(&request, &designed).await, Ok(disk.clone()));
        assert_eq!(self.made(&request, &designed).await, [disk.as_str()]);
        assert!(self.is_at(&vm, &disk, 0).await);
    }

    pub(super) async fn a_held_disk_is_not_deleted_and_a_free_one_is_gone_on_return(&self) {
        let (vm, disk) = self.vm_and_disk().await;
        self.fixture.attach_behind_our_back(&vm, &disk).await;
        assert_eq!(self.delete(&disk, None).await, Err(ErrorKind::Held));
        assert_eq!(self.apply(&vm, self.detaching(&disk, false)).await, Ok(()));
        for _ in 0..2 {
            assert_eq!(self.delete(&disk, None).await, Ok(()));
            assert!(!self.fixture.disk_exists(&disk).await);
        }
    }

    pub(super) async fn a_disk_that_was_not_made_for_the_order_is_neither_adopted_nor_deleted(&self) {
        let ((request, designed), (rival, rivals)) = (self.volume_request("pv-late"), self.volume_request("pv-rival"));
        let rivals = self.create(&rival, &rivals).await.expect("the disk is made");
        for disk in [&rivals, &self.fixture.add_disk(1).await] {
            if !designed.is_empty() {
                assert_eq!(self.create(&request, disk).await, Err(ErrorKind::Final));
            }
            assert_eq!(self.delete(disk, Some(&request.pv)).await, Ok(()));
            assert!(self.fixture.disk_exists(disk).await);
        }
        assert_eq!(self.delete(&rivals, Some(&rival.pv)).await, Ok(()));
        assert!(!self.fixture.disk_exists(&rivals).await, "the disk had lost its owner's mark");
    }

    pub(super) async fn a_failed_create_or_delete_is_uncertain_and_can_be_redone(&self) {
        let (request, designed) = self.volume_request("pv-unlucky");
        self.fixture.fail_next_disk_write().await;
        let failed = self.create(&request, &designed).await;
        let cleared = failed == Err(ErrorKind::Final) && self.made(&request, &designed).await.is_empty();
        assert!(cleared || failed == Err(ErrorKind::Uncertain), "{failed:?}");
        let disk = self.create(&request, &designed).await.expect("the disk is made");
        assert_eq!(self.made(&request, &designed).await, [disk.as_str()]);

        self.fixture.fail_next_disk_write().await;
        assert_eq!(self.delete(&disk, Some(&request.pv)).await, Err(ErrorKind::Uncertain));
        assert_eq!(self.delete(&disk, Some(&request.pv)).await, Ok(()));
        assert!(!self.fixture.disk_exists(&disk).await);
    }

    pub(super) async fn a_parameter_that_cannot_work_is_refused_by_name(&self) {
        let (mut request, disk) = self.volume_request("pv-odd");
        request.parameters.insert("fsType".into(), "none".into());
        let error = self.cloud.resolve_volume(&request).expect_err("an unknown filesystem was accepted");
        assert!(error.kind == ErrorKind::Final && error.message.contains("fsType"), "{error:?}");
        assert_eq!(self.create(&request, &disk).await, Err(ErrorKind::Final));
        assert!(self.made(&request, &disk).await.is_empty());
    }
}
