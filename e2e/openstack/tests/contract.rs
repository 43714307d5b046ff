//! The suite that all back ends share, on the Cinder back end and the real services.

use async_trait::async_trait;
use diskmoor_cloud::{
    Authority, Cloud,
    contract::{self, ContractCloud, NodeIds, Storage},
};
use diskmoor_cloud_cinder::{CinderCloud, Config, Environment};
use diskmoor_types::Lun;
use serde_json::{Value, json};

use crate::{client::text, real::Real};

struct RealContractCloud {
    real: Real,
    cloud: CinderCloud,
    authority: Authority,
}

impl RealContractCloud {
    /// The volume as the administrator reads it, whom no fault hinders. Null if there is none.
    async fn volume(&self, id: &str) -> Value {
        let answer = self.real.admin.send(&format!("GET cinder /volumes/{id}"), Value::Null).await;
        assert!(matches!(answer.status, 200 | 404), "{answer:?}");
        answer.body["volume"].clone()
    }

    async fn ids(&self, collection: &str, query: &str) -> Vec<String> {
        let list = self.real.member.expect(&format!("GET cinder /{collection}?{query}"), Value::Null).await.body;
        list[collection].as_array().unwrap().iter().map(|item| text(&item["id"])).collect()
    }
}

#[async_trait]
impl ContractCloud for RealContractCloud {
    fn cloud(&self) -> &dyn Cloud {
        &self.cloud
    }

    fn authority(&self) -> &Authority {
        &self.authority
    }

    async fn add_vm(&self) -> NodeIds {
        let id = self.real.add_server("node", false).await;
        NodeIds { provider_id: format!("openstack:///{id}"), node_id: id }
    }

    async fn add_disk(&self, max_shares: u32) -> String {
        self.real.add_volume(json!({"size": 1, "volume_type": (max_shares > 1).then_some("multiattach")})).await
    }

    async fn delete_vm(&self, vm: &NodeIds) {
        self.real.delete_server(&vm.node_id).await;
    }

    async fn delete_disk(&self, disk: &str) {
        self.real.member.expect(&format!("DELETE cinder /volumes/{disk}"), Value::Null).await;
        self.real.member.goes(&format!("cinder /volumes/{disk}")).await;
    }

    async fn attach_behind_our_back(&self, vm: &NodeIds, disk: &str) {
        let call = format!("POST nova /servers/{}/os-volume_attachments", vm.node_id);
        self.real.member.expect(&call, json!({"volumeAttachment": {"volumeId": disk}})).await;
        self.real.member.volume_becomes(disk, "in-use").await;
    }

    async fn real_lun(&self, vm: &NodeIds, disk: &str) -> Option<Lun> {
        self.real.is_attached(&vm.node_id, disk).then(|| Lun::new(0))
    }

    fn has_luns(&self) -> bool {
        false
    }

    async fn disks_named(&self, name: &str) -> Vec<String> {
        self.ids("volumes", &format!("name={name}")).await
    }

    async fn fail_next_update(&self) {
        self.real.pull("fail/update");
    }

    async fn disk_exists(&self, disk: &str) -> bool {
        !self.volume(disk).await.is_null()
    }

    async fn fail_next_disk_write(&self) {
        self.real.pull("fail/volume");
    }

    async fn has_memory(&self, vm: &NodeIds) -> bool {
        self.real.has_memory(&vm.node_id)
    }

    async fn suspend(&self, vm: &NodeIds) {
        self.real.act(&vm.node_id, "suspend", "SUSPENDED").await;
    }

    async fn fail_next_power_off(&self) {
        self.real.pull("fail/stop");
    }

    async fn forbid(&self, forbidden: bool) {
        self.real.forbid(forbidden);
    }
}

#[async_trait]
impl Storage for RealContractCloud {
    async fn disk_bytes(&self, disk: &str) -> i64 {
        self.volume(disk).await["size"].as_i64().unwrap() << 30
    }

    async fn disk_source(&self, disk: &str) -> Option<String> {
        let volume = self.volume(disk).await;
        volume["snapshot_id"].as_str().or(volume["source_volid"].as_str()).map(str::to_owned)
    }

    async fn snapshots_of(&self, disk: &str) -> Vec<String> {
        self.ids("snapshots", &format!("volume_id={disk}")).await
    }
}

#[tokio::test]
#[ignore = "needs the services that e2e/openstack/run starts"]
async fn the_contract_holds_on_the_real_services() {
    let (real, authority) = (Real::find().await, Authority::unlimited());
    let config = Config::read(&real.dir.join("cloud.conf"), &Environment::default()).unwrap();
    let bench = RealContractCloud { cloud: CinderCloud::new(config, authority.clone()).unwrap(), real, authority };
    contract::run_storage(&bench.cloud, &bench).await;
    contract::run(&bench).await;
}
