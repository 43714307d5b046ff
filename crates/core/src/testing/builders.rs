//! Makes a world, and does to it what Kubernetes and operators do.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use diskmoor_api::{Role, keys};
use diskmoor_types::{
    AccessMode, AttachModel, Attributes, Capabilities, CloudError, DiskId, Expansion, VmId, VolumeCapability,
    VolumeRequest, VolumeSpec,
};
use jiff::Timestamp;

use super::{HANDLE, NODES, TIMEOUT, World, api, driver::Controller};
use crate::{
    config::{BackendRules, Config, FailoverConfig, FenceMethod},
    names,
    objects::{AzAttachment, Kind, Meta, Pv, RecordOrigin, VolumeAttachment, VolumeSource},
    view::{DiskObjects, Node, VolumeObjects},
};

/// A back end that accepts every request.
struct AnyDisk;

impl BackendRules for AnyDisk {
    fn resolve_volume(&self, _: &VolumeRequest) -> Result<VolumeSpec, CloudError> {
        Ok(VolumeSpec { handle: HANDLE.into(), bytes: 1 << 30, ..VolumeSpec::default() })
    }

    fn sharing_obstacle(&self, _: &Attributes) -> Option<String> {
        None
    }
}

pub(crate) fn config() -> Config {
    let failover = FailoverConfig {
        fence_after: Duration::from_secs(20),
        method: FenceMethod::Detach,
        at_once: 3,
        own_node: None,
        probe_port: std::num::NonZeroU16::new(9),
    };
    let capabilities = Capabilities {
        force_detach: true,
        clone: true,
        snapshot: true,
        expansion: Expansion::Online,
        modify: true,
        changes_shares: true,
        ..Capabilities::BASIC
    };
    Config {
        driver: keys::AZURE_DRIVER.into(),
        cloud_timeout: TIMEOUT,
        capabilities,
        sidecars: capabilities.sidecars(),
        backend: Arc::new(AnyDisk),
        failover,
        allow_inline_volumes: false,
        has_webhook: true,
    }
}

pub(crate) fn vm_id(node: &str) -> VmId {
    VmId::new(&format!("/vms/{node}"))
}

pub(crate) fn record_name(node: &str) -> String {
    format!("data-{node}-attachment")
}

pub(crate) fn volume_attachment_name(node: &str) -> String {
    names::volume_attachment(keys::AZURE_DRIVER, HANDLE, node)
}

impl World {
    /// Three nodes, and a PersistentVolume for a disk that is attached to none.
    pub(crate) fn new(max_shares: u32) -> Self {
        let mut disk = DiskObjects::new(DiskId::new(HANDLE), VolumeObjects::default(), false);
        let node =
            |name: &str| Node { ready: true, vm: Some(vm_id(name)), csi_id: Some(name.into()), ..Node::default() };
        disk.nodes = NODES.map(|name| (name.into(), node(name))).into();
        let capability =
            VolumeCapability { access_mode: AccessMode::SingleNodeMultiWriter, ..VolumeCapability::default() };
        let source = VolumeSource { handle: HANDLE.into(), capability, ..VolumeSource::default() };
        disk.pvs.push(Arc::new(Pv { meta: Meta { name: "pv".into(), ..Meta::default() }, source, ..Pv::default() }));
        let now = Timestamp::from_second(1_800_000_000).unwrap();
        Self {
            now,
            config: config(),
            disk,
            pending_claim: None,
            content: None,
            cache_lacks_pv: false,
            drops_resize_status: false,
            awaited_on: BTreeSet::new(),
            controller: Controller::default(),
            holders: BTreeSet::new(),
            unknown_names: BTreeSet::new(),
            max_shares,
            busy: BTreeSet::new(),
            half_detached: BTreeSet::new(),
            failure: None,
            read_failure: None,
            plugins: BTreeMap::new(),
            reservation: Default::default(),
            started: Vec::new(),
            writes: 0,
            requests: 0,
            observations: 0,
            created_volume: None,
            serial: 0,
            began: (now, Instant::now()),
        }
    }

    /// A world in which nothing names the disk.
    pub(crate) fn empty() -> Self {
        let mut world = Self::new(1);
        world.disk.pvs.clear();
        world
    }

    /// A world behind another CSI driver, whose id for each node is that of its VM here.
    pub(crate) fn foreign(attach_model: AttachModel) -> Self {
        let mut world = Self::new(NODES.len() as u32);
        world.config.capabilities = Capabilities {
            attach_model,
            roles: false,
            force_detach: false,
            secrets: true,
            ..world.config.capabilities
        };
        world.disk.nodes.iter_mut().for_each(|(name, node)| node.csi_id = Some(vm_id(name).to_string()));
        world
    }

    /// An operator creates a record.
    pub(crate) fn request(&mut self, node: &str, role: Role) {
        if self.record(node).is_none() {
            let record = AzAttachment {
                meta: self.new_meta(Meta { name: record_name(node), ..Meta::default() }),
                node: node.into(),
                handle: HANDLE.into(),
                volume_name: "data".into(),
                context: BTreeMap::new(),
                role,
                origin: RecordOrigin::External,
                promoted_in: None,
                publication: None,
                attach_requested: true,
                detach_requested: false,
                force_detach: false,
                drill: None,
                labelled: None,
                older_layout: Some(BTreeMap::new()),
                status: Default::default(),
            };
            self.disk.records.push(record.into());
        }
    }

    /// Kubernetes creates a VolumeAttachment.
    pub(crate) fn publish(&mut self, node: &str) {
        if self.attachment(node).is_none() {
            let attachment = VolumeAttachment {
                meta: self.new_meta(Meta { name: volume_attachment_name(node), ..Meta::default() }),
                node: node.into(),
                pv: Some("pv".into()),
                inline: None,
                node_id: None,
                handle: None,
                attached: false,
                was_reported_detached: false,
                pods_gone_at: None,
                metadata: Attributes::new(),
                attach_error: None,
                detach_error: None,
            };
            self.disk.volume_attachments.push(attachment.into());
        }
    }

    pub(crate) fn unpublish(&mut self, node: &str) {
        self.touch(Kind::VolumeAttachment, &volume_attachment_name(node), api::mark_deleted);
    }

    pub(crate) fn delete(&mut self, node: &str) {
        self.touch(Kind::AzAttachment, &record_name(node), api::mark_deleted);
    }

    pub(crate) fn delete_volume(&mut self) {
        let name = self.disk.volumes.first().map(|volume| volume.meta.name.clone()).unwrap_or_default();
        self.touch(Kind::AzVolume, &name, api::mark_deleted);
    }

    pub(crate) fn edit(&mut self, node: &str, change: impl FnOnce(&mut AzAttachment)) {
        let Some(record) = self.disk.records.iter_mut().find(|record| record.node == node).map(Arc::make_mut) else {
            return;
        };
        let (role, name) = (record.role, record.meta.name.clone());
        change(record);
        record.meta.generation += i64::from(record.role != role);
        self.touch(Kind::AzAttachment, &name, |_| {});
    }

    pub(crate) fn set_in_use(&mut self, node: &str, in_use: bool) {
        self.node(node).in_use = in_use;
    }

    pub(crate) fn node(&mut self, name: &str) -> &mut Node {
        self.disk.nodes.get_mut(name).unwrap()
    }

    pub(crate) fn record(&self, node: &str) -> Option<&AzAttachment> {
        self.disk.record_on(node)
    }

    pub(crate) fn attachment(&self, node: &str) -> Option<&VolumeAttachment> {
        self.disk.volume_attachments.iter().map(AsRef::as_ref).find(|attachment| attachment.node == node)
    }

    pub(crate) fn role(&self, node: &str) -> Option<Role> {
        self.record(node)?.status.usable_as()
    }

    pub(crate) fn blocked(&self, node: &str) -> Option<&str> {
        Some(&self.record(node)?.status.condition(keys::BLOCKED_CONDITION)?.reason)
    }
}
