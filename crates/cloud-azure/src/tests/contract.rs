//! The suite that all back ends share, on each kind of VM, by each kind of write, and under each answer to the
//! questions that Azure's documents leave open.

use std::sync::atomic::{AtomicU32, Ordering};

use async_trait::async_trait;
use diskmoor_cloud::contract::{self, ContractCloud, NodeIds, Storage};
use diskmoor_emulator::{BadDisk, Concurrent, FirstReply, ManagedBy, Repeat, UniformEtag};

use super::*;

struct AzureContractCloud {
    rig: AttachFixture,
    spec: fn(u32) -> VmSpec,
    made: AtomicU32,
}

fn id(vm: &NodeIds) -> &str {
    vm.provider_id.trim_start_matches("azure://")
}

#[async_trait]
impl ContractCloud for AzureContractCloud {
    fn cloud(&self) -> &dyn Cloud {
        &self.rig.cloud
    }

    fn authority(&self) -> &Authority {
        &self.rig.authority
    }

    async fn add_vm(&self) -> NodeIds {
        let vm = self.rig.add_vm((self.spec)(self.made.fetch_add(1, Ordering::Relaxed)));
        NodeIds { provider_id: vm.provider_id, node_id: vm.computer_name.to_lowercase() }
    }

    async fn add_disk(&self, max_shares: u32) -> String {
        let name = format!("Disk-{}", self.made.fetch_add(1, Ordering::Relaxed));
        self.rig.add_disk(DiskSpec::new(name).max_shares(max_shares).resource_group("Other_Group"))
    }

    async fn delete_vm(&self, vm: &NodeIds) {
        self.rig.delete_vm(id(vm)).unwrap();
    }

    async fn delete_disk(&self, disk: &str) {
        self.rig.delete_disk(disk).unwrap();
    }

    async fn attach_behind_our_back(&self, vm: &NodeIds, disk: &str) {
        self.rig.attach_at(id(vm), disk, 63).unwrap();
    }

    async fn real_lun(&self, vm: &NodeIds, disk: &str) -> Option<Lun> {
        let attachment = self.rig.disks_on(id(vm)).into_iter().find(|attachment| attachment.disk == disk)?;
        Some(Lun::new(attachment.lun.try_into().unwrap()))
    }

    async fn fail_next_update(&self) {
        self.rig.inject(Fault::fail_operation(ArmError::internal()).once());
    }

    async fn disk_exists(&self, disk: &str) -> bool {
        self.rig.disk_exists(disk)
    }

    async fn fail_next_disk_write(&self) {
        self.rig.inject(Fault::fail_operation(ArmError::internal()).on(CallKind::DiskWrite).once());
    }

    async fn has_memory(&self, vm: &NodeIds) -> bool {
        !self.rig.power(id(vm)).unwrap().is_off()
    }

    async fn suspend(&self, vm: &NodeIds) {
        self.rig.set_power(id(vm), emulator::Power::Hibernated).unwrap();
    }

    async fn fail_next_power_off(&self) {
        self.rig.inject(Fault::fail_operation(ArmError::internal()).on(CallKind::PowerOff).once());
    }

    async fn forbid(&self, forbidden: bool) {
        self.rig.clear_faults();
        if forbidden {
            self.rig.inject(Fault::reject(ArmError::forbidden("read", "everything")).on_every_arm_call());
        }
    }
}

#[async_trait]
impl Storage for AttachFixture {
    async fn disk_bytes(&self, disk: &str) -> i64 {
        i64::from(self.disk_spec(disk).unwrap().size_gib) << 30
    }

    async fn disk_source(&self, disk: &str) -> Option<String> {
        self.disk_spec(disk).unwrap().source
    }

    async fn snapshots_of(&self, disk: &str) -> Vec<String> {
        self.snapshots().into_iter().filter(|it| it.source.eq_ignore_ascii_case(disk)).map(|it| it.id).collect()
    }
}

async fn holds(switches: Switches, changes: Value) {
    let kinds: [fn(u32) -> VmSpec; 3] = [
        |number| VmSpec::standalone(format!("Solo-{number}")).computer_name(format!("host-{number}")),
        |number| VmSpec::flexible("Flex", format!("Flex_{number:08}")),
        |number| VmSpec::uniform("Pool_1", number),
    ];
    let rig = AttachFixture::on(
        TestCloud::new(Options { switches: switches.clone(), ..Options::default() }).await,
        changes.clone(),
    )
    .await;
    contract::run_storage(&rig.cloud, &rig).await;
    for spec in kinds {
        let test_cloud =
            TestCloud::new(Options { switches: switches.clone(), page_size: 4, ..Options::default() }).await;
        let rig = AttachFixture::on(test_cloud, changes.clone()).await;
        let fixture = AzureContractCloud { rig, spec, made: AtomicU32::new(30) };
        contract::run(&fixture).await;
        assert_eq!(&role::needed_by(&fixture.rig.journal()) - &role::granted(), [].into(), "missing from the role");
    }
}

/// The emulator's switches with the other answer to every open question about Azure.
fn contrary(post: Post) -> Switches {
    Switches {
        post,
        repeated_attach: Repeat::Succeeds,
        repeated_detach: Repeat::Succeeds,
        bad_disk: BadDisk::FailsAlone,
        concurrent_update: Concurrent::Preempt,
        first_reply: FirstReply::Accepted,
        uniform_etag: UniformEtag::Counts,
        managed_by: ManagedBy::Nobody,
        holder_shown_early: true,
        shared_disk_overlap: true,
        lun_reuse_in_one_call: true,
        detach_blocks_attaches: true,
        resource_group_not_found: true,
        ..Switches::default()
    }
}

#[tokio::test]
async fn the_contract_holds_by_post() {
    holds(Switches::default(), json!({})).await;
}

#[tokio::test]
async fn the_contract_holds_by_list_update() {
    holds(Switches { post: Post::Forbidden, ..Switches::default() }, json!({})).await;
}

#[tokio::test]
async fn the_contract_holds_by_post_if_every_open_question_goes_the_other_way() {
    holds(contrary(Post::Served), json!({})).await;
}

#[tokio::test]
async fn the_contract_holds_by_list_update_if_every_open_question_goes_the_other_way() {
    holds(contrary(Post::Unsupported), json!({})).await;
}

#[tokio::test]
async fn the_contract_holds_when_only_a_location_is_given_to_poll() {
    let switches =
        Switches { first_reply: FirstReply::LocationOnly, managed_by: ManagedBy::Last, ..Switches::default() };
    holds(switches, json!({})).await;
}

#[tokio::test]
async fn the_contract_holds_when_operations_cannot_be_polled() {
    holds(Switches { operation_lifetime: Some(Duration::ZERO), ..Switches::default() }, json!({})).await;
}

#[tokio::test]
async fn the_contract_holds_with_the_api_of_azure_stack() {
    holds(Switches::default(), json!({"disableAzureStackCloud": false})).await;
}
