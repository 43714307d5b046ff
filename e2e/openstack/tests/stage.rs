//! The same controls on the real services and on the emulator.

use std::fs;

use diskmoor_emulator::openstack::{
    Bus, CREDENTIAL_ID, Fault, Op, OpenStack, Options, Quota, ServerSpec, ServerStatus, USER,
};
use serde_json::{Value, json};

use crate::{
    client::{Client, text},
    real::Real,
};

#[allow(clippy::large_enum_variant, reason = "a test has one")]
pub enum TargetCloud {
    Real(Real),
    Emulated(OpenStack),
}

/// The calls behind each of the controls in `drivers.py`.
fn ops(lever: &str) -> Vec<Op> {
    match lever {
        "update" => vec![Op::Attach, Op::Detach],
        "stop" => vec![Op::Stop],
        _ => vec![Op::CreateVolume, Op::DeleteVolume, Op::Extend, Op::CreateSnapshot, Op::DeleteSnapshot],
    }
}

impl TargetCloud {
    pub async fn emulated() -> Self {
        Self::Emulated(OpenStack::start(Options { page_size: 20, ..Options::default() }).await.unwrap())
    }

    pub async fn member(&self) -> Client {
        match self {
            Self::Real(real) => real.member.clone(),
            Self::Emulated(it) => Client::log_in(&it.auth_url(), Some(it.ca_pem()), USER, &it.password()).await,
        }
    }

    /// The password, and the application credential's id and secret.
    pub fn proofs(&self) -> [String; 3] {
        match self {
            Self::Real(real) => ["password", "credential", "password"].map(|key| text(&real.account[key])),
            Self::Emulated(it) => [it.password(), CREDENTIAL_ID.into(), it.credential_secret()],
        }
    }

    pub async fn add_server(&self, name: &str, boot_volume: bool) -> String {
        match self {
            Self::Real(real) => real.add_server(name, boot_volume).await,
            Self::Emulated(it) => it.add_server(ServerSpec::new(name).bus(Bus::Scsi).boot_volume(boot_volume)).id,
        }
    }

    pub async fn delete_server(&self, server: &str) {
        match self {
            Self::Real(real) => real.delete_server(server).await,
            Self::Emulated(it) => it.delete_server(server).unwrap(),
        }
    }

    pub async fn act(&self, server: &str, action: &str) {
        let (status, name) = match action {
            "pause" => (ServerStatus::Paused, "PAUSED"),
            "suspend" => (ServerStatus::Suspended, "SUSPENDED"),
            "shelve" => (ServerStatus::ShelvedOffloaded, "SHELVED_OFFLOADED"),
            _ => (ServerStatus::Active, "ACTIVE"),
        };
        match self {
            Self::Real(real) => real.act(server, action, name).await,
            Self::Emulated(it) if action.ends_with("lock") => it.set_locked(server, action == "lock").unwrap(),
            Self::Emulated(it) => it.set_server_status(server, status).unwrap(),
        }
    }

    pub async fn set_host_down(&self, server: &str, down: bool) {
        match self {
            Self::Real(real) => {
                let body = json!({"host": "fake", "binary": "nova-compute", "forced_down": down});
                real.admin.expect("PUT nova /os-services/force-down 2.11", body).await;
            }
            Self::Emulated(it) => it.set_host_down(server, down).unwrap(),
        }
    }

    pub async fn set_quota(&self, quota: Quota) {
        match self {
            Self::Real(real) => {
                let [volumes, snapshots, gigabytes] =
                    [quota.volumes, quota.snapshots, quota.gigabytes].map(|limit| limit.map_or(-1, i64::from));
                let set = json!({"quota_set": {"volumes": volumes, "snapshots": snapshots, "gigabytes": gigabytes}});
                real.admin.expect(&format!("PUT cinder /os-quota-sets/{}", real.member.project), set).await;
            }
            Self::Emulated(it) => it.configure(|options| options.quota = quota),
        }
    }

    /// Leaves an attachment in Cinder that Nova knows nothing of, and returns its id.
    pub async fn reserve(&self, server: &str, volume: &str) -> String {
        match self {
            Self::Real(real) => {
                let body = json!({"attachment": {"instance_uuid": server, "volume_uuid": volume}});
                text(&real.member.expect("POST cinder /attachments", body).await.body["attachment"]["id"])
            }
            Self::Emulated(it) => it.reserve(server, volume).unwrap(),
        }
    }

    /// Leaves an attachment in Cinder alone, connected and complete.
    pub async fn strand(&self, server: &str, volume: &str) -> String {
        match self {
            Self::Real(real) => {
                let (id, connector) = (
                    self.reserve(server, volume).await,
                    json!({"host": "x", "initiator": "x", "mountpoint": "/dev/vdb"}),
                );
                let path = format!("cinder /attachments/{id}");
                real.member.expect(&format!("PUT {path}"), json!({"attachment": {"connector": connector}})).await;
                real.member.expect(&format!("POST {path}/action 3.44"), json!({"os-complete": null})).await;
                id
            }
            Self::Emulated(it) => it.strand(server, volume).unwrap(),
        }
    }

    pub fn forbid(&self, forbidden: bool) {
        match self {
            Self::Real(real) => real.forbid(forbidden),
            Self::Emulated(it) => it.set_forbidden(forbidden),
        }
    }

    pub fn fail_next(&self, lever: &str) {
        match self {
            Self::Real(real) => real.pull(&format!("fail/{lever}")),
            Self::Emulated(it) => {
                it.inject(Fault::fail_operation().on_any(ops(lever)).once());
            }
        }
    }

    /// Returns what lets it go.
    pub fn hold(&self, lever: &str) -> Box<dyn FnOnce()> {
        match self {
            Self::Real(real) => {
                let file = real.dir.join("hold").join(lever);
                fs::write(&file, "").unwrap();
                Box::new(|| fs::remove_file(file).unwrap())
            }
            Self::Emulated(it) => {
                let fault =
                    if lever == "forget" { Fault::nova_lags() } else { Fault::hold_operation().on_any(ops(lever)) };
                let held = it.inject(fault);
                Box::new(move || held.release())
            }
        }
    }

    /// What the hypervisor has, whatever the services say.
    pub fn truth(&self, server: &str, volume: &str) -> Value {
        let (running, attached) = match self {
            Self::Real(real) => (real.has_memory(server), real.is_attached(server, volume)),
            Self::Emulated(it) => (it.has_memory(server), it.is_attached(server, volume)),
        };
        json!({"attached": attached, "running": running})
    }
}
