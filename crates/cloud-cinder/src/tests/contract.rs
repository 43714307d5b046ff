use diskmoor_cloud::contract::{self, ContractCloud, NodeIds, Storage};
use diskmoor_emulator::openstack::{Fault, ServerStatus};

use super::*;

#[async_trait::async_trait]
impl ContractCloud for TestCloud {
    fn cloud(&self) -> &dyn Cloud {
        &self.cloud
    }

    fn authority(&self) -> &Authority {
        &self.authority
    }

    async fn add_vm(&self) -> NodeIds {
        let server = self.add_server(ServerSpec::new("node").boot_volume(true));
        NodeIds { provider_id: server.provider_id, node_id: server.id }
    }

    async fn add_disk(&self, max_shares: u32) -> String {
        let spec = VolumeSpec::new("data");
        self.add_volume(if max_shares > 1 { spec.multiattach() } else { spec })
    }

    async fn delete_vm(&self, vm: &NodeIds) {
        self.delete_server(&vm.node_id).unwrap();
    }

    async fn delete_disk(&self, disk: &str) {
        self.delete_volume(disk).unwrap();
    }

    async fn attach_behind_our_back(&self, vm: &NodeIds, disk: &str) {
        self.attach(&vm.node_id, disk).unwrap();
    }

    async fn real_lun(&self, vm: &NodeIds, disk: &str) -> Option<Lun> {
        self.is_attached(&vm.node_id, disk).then_some(Lun::new(0))
    }

    fn has_luns(&self) -> bool {
        false
    }

    async fn disks_named(&self, name: &str) -> Vec<String> {
        self.volumes().into_iter().filter(|volume| volume.name == name).map(|volume| volume.id).collect()
    }

    async fn fail_next_update(&self) {
        self.inject(Fault::fail_operation().once());
    }

    async fn disk_exists(&self, disk: &str) -> bool {
        self.volume(disk).is_some()
    }

    async fn fail_next_disk_write(&self) {
        self.inject(Fault::fail_operation().on_any([Op::CreateVolume, Op::DeleteVolume]).once());
    }

    async fn has_memory(&self, vm: &NodeIds) -> bool {
        World::has_memory(self, &vm.node_id)
    }

    async fn suspend(&self, vm: &NodeIds) {
        self.set_server_status(&vm.node_id, ServerStatus::Suspended).unwrap();
    }

    async fn fail_next_power_off(&self) {
        self.inject(Fault::fail_operation().on(Op::Stop).once());
    }

    async fn forbid(&self, forbidden: bool) {
        self.set_forbidden(forbidden);
    }
}

#[async_trait::async_trait]
impl Storage for TestCloud {
    async fn disk_bytes(&self, disk: &str) -> i64 {
        i64::from(self.volume(disk).unwrap().size_gib) << 30
    }

    async fn disk_source(&self, disk: &str) -> Option<String> {
        self.volume(disk).and_then(|volume| volume.snapshot_id.or(volume.source_volid))
    }

    async fn snapshots_of(&self, disk: &str) -> Vec<String> {
        self.snapshots().into_iter().filter(|it| it.volume_id == disk).map(|it| it.id).collect()
    }
}

#[tokio::test]
async fn the_contract_holds() {
    let test_cloud = TestCloud::with(Options { page_size: 2, ..Options::default() }).await;
    contract::run_storage(&test_cloud.cloud, &test_cloud).await;
    contract::run(&test_cloud).await;
    assert_eq!(test_cloud.count(Op::Unknown), 0);
}
