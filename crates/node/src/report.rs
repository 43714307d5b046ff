//! This node's AzDriverNode: the only object that the plugin writes, and only when something has changed.

use std::time::Duration;

use diskmoor_api::{AzDriverNode, AzDriverNodeSpec, AzDriverNodeStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{
    Api, Client,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::json;
use tokio::{
    sync::{Mutex, Notify},
    time::sleep,
};
use tracing::warn;

use crate::{
    Settings,
    error::Result,
    health::{Health, Registration},
    records::{Records, ask},
};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub struct Report {
    api: Api<AzDriverNode>,
    node: String,
    /// Keeps our own writes from conflicting with each other.
    turn: Mutex<()>,
    newly_opened: Notify,
}

impl Report {
    pub fn new(client: Client, settings: &Settings) -> Self {
        let api = Api::namespaced(client, &settings.namespace);
        Self { api, node: settings.node.clone(), turn: Mutex::default(), newly_opened: Notify::new() }
    }

    pub async fn read(&self) -> Result<Option<AzDriverNode>> {
        ask("read this node's AzDriverNode", self.api.get_opt(&self.node)).await
    }

    /// The uids in `status.opened`.
    pub async fn opened(&self) -> Result<Vec<String>> {
        Ok(self.read().await?.and_then(|object| object.status).unwrap_or_default().opened)
    }

    /// Tells the controller that the disk of the record with this uid is about to hold data.
    pub async fn open(&self, uid: &str) -> Result<()> {
        let add = |status: &mut AzDriverNodeStatus| {
            if !status.opened.iter().any(|opened| opened == uid) {
                status.opened.push(uid.into());
            }
        };
        let written = self.update(add).await;
        self.newly_opened.notify_one();
        written
    }

    /// Keeps the object in step with the registration, for ever.
    pub async fn follow(&self, health: &Health) {
        let started = Time(jiff::Timestamp::from_second(jiff::Timestamp::now().as_second()).unwrap_or_default());
        let mut changes = health.registrations();
        let mut pause = FIRST_PAUSE;
        loop {
            let registration = changes.borrow_and_update().clone();
            let describe = |status: &mut AzDriverNodeStatus| {
                status.last_heartbeat_time = Some(started.clone());
                status.ready_for_volume_allocation = Some(registration == Registration::Accepted);
                status.status_message = Some(registration.to_string());
            };
            match self.update(describe).await {
                Ok(()) => {
                    health.set_reported();
                    pause = FIRST_PAUSE;
                    // It cannot fail while `health` lives.
                    let _ = changes.changed().await;
                }
                Err(error) => {
                    warn!("{error}");
                    back_off(&mut pause).await;
                }
            }
        }
    }

    /// Drops the uids that the controller has answered, for ever. While there are none, it asks nothing.
    pub async fn prune(&self, records: &Records) {
        let mut pause = FIRST_PAUSE;
        loop {
            let emptied = self.prune_once(records).await.inspect_err(|error| warn!("{error}")).unwrap_or(false);
            tokio::select! {
                () = back_off(&mut pause), if !emptied => {}
                () = self.newly_opened.notified() => {
                    pause = FIRST_PAUSE;
                    sleep(pause).await;
                }
            }
        }
    }

    async fn prune_once(&self, records: &Records) -> Result<bool> {
        let opened = self.opened().await?;
        let count = opened.len();
        if count == 0 {
            return Ok(true);
        }
        let settled = records.settled(opened).await?;
        self.update(|status| status.opened.retain(|uid| !settled.contains(uid))).await?;
        Ok(settled.len() == count)
    }

    /// Writes the status, if `change` changes it. The spec is the controller's.
    pub async fn update(&self, change: impl Fn(&mut AzDriverNodeStatus)) -> Result<()> {
        let _turn = self.turn.lock().await;
        let write = async {
            loop {
                match self.try_update(&change).await {
                    Err(kube::Error::Api(status)) if status.code == 409 => sleep(Duration::from_millis(100)).await,
                    result => return result,
                }
            }
        };
        ask("write this node's AzDriverNode", write).await
    }

    async fn try_update(&self, change: &impl Fn(&mut AzDriverNodeStatus)) -> kube::Result<()> {
        let object = match self.api.get_opt(&self.node).await? {
            Some(object) => object,
            None => {
                let new = AzDriverNode::new(
                    &self.node,
                    AzDriverNodeSpec { node_name: self.node.clone(), ..Default::default() },
                );
                self.api.create(&PostParams::default(), &new).await?
            }
        };
        let before = object.status.unwrap_or_default();
        let mut status = before.clone();
        change(&mut status);
        if status != before {
            let mut patch =
                json!({"metadata": {"resourceVersion": object.metadata.resource_version}, "status": status});
            // An empty list is not serialised, and a merge would keep the old one. A null removes it.
            for list in ["opened", "cleaned", "faults"] {
                patch["status"][list] = patch["status"][list].take();
            }
            self.api.patch_status(&self.node, &PatchParams::default(), &Patch::Merge(patch)).await?;
        }
        Ok(())
    }
}

async fn back_off(pause: &mut Duration) {
    sleep(*pause).await;
    *pause = (*pause * 2).min(LONGEST_PAUSE);
}
