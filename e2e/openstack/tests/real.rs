//! The real services that `stack.py` has started, and the controls that `drivers.py` gives them.

use std::{env, fs, path::PathBuf};

use diskmoor_emulator::openstack::USER;
use serde_json::{Value, json};

use crate::client::{Client, text};

pub struct Real {
    pub dir: PathBuf,
    pub account: Value,
    pub member: Client,
    pub admin: Client,
}

impl Real {
    pub async fn find() -> Self {
        let dir = PathBuf::from(env::var_os("OPENSTACK_DIR").expect("start this test with e2e/openstack/run"));
        let account: Value = serde_json::from_slice(&fs::read(dir.join("account.json")).unwrap()).unwrap();
        let (url, password) = (text(&account["auth_url"]), text(&account["password"]));
        let member = Client::log_in(&url, None, USER, &password).await;
        Self { dir, account, member, admin: Client::log_in(&url, None, "admin", &password).await }
    }

    pub fn has_memory(&self, server: &str) -> bool {
        self.dir.join("running").join(server).exists()
    }

    pub fn is_attached(&self, server: &str, volume: &str) -> bool {
        self.dir.join("attached").join(format!("{server}.{volume}")).exists()
    }

    /// Sets one of the controls in `drivers.py`, such as `fail/update`.
    pub fn pull(&self, lever: &str) {
        fs::write(self.dir.join(lever), "").unwrap();
    }

    /// Through the services' policy files, which they read again when those change.
    pub fn forbid(&self, forbidden: bool) {
        let nova = ["servers:show", "servers:index", "servers:detail", "servers:stop", "os-volumes-attachments:index"];
        let cinder = ["get", "get_all", "delete"];
        let rules = [("nova", "os_compute_api", &nova[..]), ("cinder", "volume", &cinder)];
        for (service, prefix, rules) in rules {
            let policy: Value =
                rules.iter().filter(|_| forbidden).map(|rule| (format!("{prefix}:{rule}"), "!")).collect();
            fs::write(self.dir.join(format!("{service}-policy.json")), policy.to_string()).unwrap();
        }
    }

    pub async fn add_server(&self, name: &str, boot_volume: bool) -> String {
        let mut server = json!({"name": name, "flavorRef": "1", "networks": "none"});
        if boot_volume {
            let root = self.add_volume(json!({"size": 1})).await;
            let bootable = json!({"os-set_bootable": {"bootable": true}});
            self.member.expect(&format!("POST cinder /volumes/{root}/action"), bootable).await;
            server["block_device_mapping_v2"] =
                json!([{"boot_index": 0, "uuid": root, "source_type": "volume", "destination_type": "volume"}]);
        } else {
            server["imageRef"] = self.account["image"].clone();
        }
        let id = text(&self.member.expect("POST nova /servers", json!({"server": server})).await.body["server"]["id"]);
        self.member.server_becomes(&id, "ACTIVE").await;
        id
    }

    pub async fn add_volume(&self, volume: Value) -> String {
        let id =
            text(&self.member.expect("POST cinder /volumes", json!({"volume": volume})).await.body["volume"]["id"]);
        self.member.volume_becomes(&id, "available").await;
        id
    }

    /// Takes an action that has no arguments, and waits for the status that it leads to.
    pub async fn act(&self, server: &str, action: &str, status: &str) {
        self.member.expect(&format!("POST nova /servers/{server}/action"), json!({action: null})).await;
        self.member.server_becomes(server, status).await;
    }

    pub async fn delete_server(&self, server: &str) {
        self.member.expect(&format!("DELETE nova /servers/{server}"), Value::Null).await;
        self.member.goes(&format!("nova /servers/{server}")).await;
    }
}
