//! Carries out one write against the API server, and puts the reply in the cache.

use std::{collections::BTreeSet, fmt::Debug};

use diskmoor_api::keys;
use diskmoor_core::{
    objects::{
        Kind, Meta,
        snapshot_api::{VolumeSnapshot, VolumeSnapshotContent},
    },
    plan::{Change, Edit, Event, MetadataPatch, NewObject, Write},
    state::MoreNodes,
    view::{Key, VolumeObjects},
};
use k8s_openapi::{
    api::{
        core::v1::{Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod},
        storage::v1::VolumeAttachment,
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
    serde_json,
};
use kube::{
    Api, Resource, ResourceExt,
    api::{Patch, PatchParams, PostParams},
    core::{DeserializeGuard, NamespaceResourceScope},
};
use serde::{Serialize, de::DeserializeOwned};
use tracing::{debug, info};

use super::{
    Cluster,
    patches::{self, EditRequest},
};
use crate::{
    api_server::{ApiError, call},
    cache::{Cached, DriverNodeObject, ObjectVersion, RecordObject, VolumeObject},
};

const FIELD_MANAGER: &str = "diskmoor";

/// What has come of a write that did not fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Applied {
    /// The object is stored with the change, so the write's operation may start.
    Stored,
    /// The write lost a race, or the object is gone. The cache has what is there now, and the next round plans anew.
    Superseded,
}

impl Cluster {
    /// Carries out `write` for `key`, and publishes its event if the change was made.
    pub(crate) async fn apply(&self, key: &Key, write: &Write) -> Result<Applied, ApiError> {
        if !self.leadership.is_leading() {
            return Err(ApiError::NotLeading);
        }
        let (meta, edit) = match &write.change {
            Change::Create(object) => return self.create(key, object).await.map(|()| Applied::Stored),
            Change::Edit(meta, edit) => (meta, edit),
        };
        let event = write.event.as_ref();
        let is_stored = match edit.kind() {
            Kind::AzAttachment => self.edit_record(meta, edit, event).await?,
            Kind::AzVolume => self.edit_volume(meta, edit, event).await?,
            Kind::SnapshotContent => self.edit::<VolumeSnapshotContent>(meta, edit, event).await?.is_some(),
            Kind::VolumeSnapshot => self.edit::<VolumeSnapshot>(meta, edit, event).await?.is_some(),
            Kind::Pod => self.edit::<Pod>(meta, edit, event).await?.is_some(),
            Kind::Node => self.edit::<Node>(meta, edit, event).await?.is_some(),
            Kind::DriverNode => self.edit::<DriverNodeObject>(meta, edit, event).await?.is_some(),
            Kind::Pvc => self.edit::<PersistentVolumeClaim>(meta, edit, event).await?.is_some(),
            Kind::VolumeAttachment => self.edit::<VolumeAttachment>(meta, edit, event).await?.is_some(),
            Kind::Pv => self.edit::<PersistentVolume>(meta, edit, event).await?.is_some(),
        };
        Ok(if is_stored { Applied::Stored } else { Applied::Superseded })
    }

    /// Edits a record, and says whether it is stored with the edit.
    async fn edit_record(&self, meta: &Meta, edit: &Edit, event: Option<&Event>) -> Result<bool, ApiError> {
        let before = self.cache.read().state_of(&meta.name);
        let Some(DeserializeGuard(Ok(stored))) = self.edit::<RecordObject>(meta, edit, event).await? else {
            return Ok(false);
        };
        if let Edit::RecordStatus(status) = edit {
            if stored.status.as_ref() != Some(status) {
                return Err(ApiError::Pruned);
            }
            self.telemetry.counters.status_stored(before, status.state());
            let (state, role) = (status.state().map(|it| it.to_string()), status.usable_as().map(|it| it.to_string()));
            let blocked = status.condition(keys::BLOCKED_CONDITION).map(|blocked| &blocked.reason);
            info!(record = meta.name, state, role, blocked, "status stored");
        }
        Ok(true)
    }

    /// Edits an AzVolume, and says whether it is stored with the edit.
    async fn edit_volume(&self, meta: &Meta, edit: &Edit, event: Option<&Event>) -> Result<bool, ApiError> {
        let status = if let Edit::VolumeStatus(status) = edit { Some(status) } else { None };
        let failover = status.and_then(|status| status.failovers.last());
        let new_failover = failover.filter(|it| self.cache.read().last_failover_of(&meta.name).as_ref() != Some(it));
        let Some(stored) = self.edit::<VolumeObject>(meta, edit, event).await? else { return Ok(false) };
        if stored.0.ok().zip(status).is_some_and(|(stored, status)| stored.status.as_ref() != Some(status)) {
            return Err(ApiError::Pruned);
        }
        if let Some(failover) = new_failover {
            self.telemetry.counters.failover_stored(failover);
        }
        Ok(true)
    }

    /// Gives the object as stored, if the edit was made and left one.
    async fn edit<K: Cached>(&self, meta: &Meta, edit: &Edit, event: Option<&Event>) -> Result<Option<K>, ApiError> {
        let Some((api, name)) = self.locate::<K>(&meta.name) else { return Ok(None) };
        let sent = self.list_number::<K>();
        let reply = match send(&api, name, patches::request(meta, edit)).await {
            Ok(reply) => reply,
            Err(error) if error.has_code(409) || error.has_code(404) => {
                debug!(kind = %K::kind(&()), name = meta.name, "changed under us");
                return self.refresh::<K>(&meta.name).await.map(|()| None);
            }
            Err(error) => {
                if error.status().is_some_and(|status| status.is_forbidden() || status.is_invalid()) {
                    let message = format!(
                        "The controller cannot write this object: {error}. Check its RBAC and any admission policy."
                    );
                    self.publish(edit.kind(), &meta.name, &meta.uid, Event::warning("WriteRefused", message));
                }
                return Err(error);
            }
        };
        if let Some(event) = event {
            self.publish(edit.kind(), &meta.name, &meta.uid, event.clone());
        }
        match reply {
            // The API server answers the removal of the last finalizer with the object, which it has deleted.
            Some(_) if meta.deleting && removes_last_finalizer(meta, edit) => {
                let gone = ObjectVersion { name: meta.name.clone(), uid: meta.uid.clone(), version: 0 };
                self.ingest_gone::<K>(sent, gone).await.map(|()| None)
            }
            Some(object) => self.ingest_reply(sent, object.clone()).await.map(|()| Some(object)),
            None => self.refresh::<K>(&meta.name).await.map(|()| None),
        }
    }

    async fn create(&self, key: &Key, object: &NewObject) -> Result<(), ApiError> {
        let key_has = |is_it: &dyn Fn(&VolumeObjects) -> bool| {
            self.cache
                .read()
                .objects(key, MoreNodes { names: &BTreeSet::new(), vms: &[] })
                .volume_objects()
                .is_some_and(is_it)
        };
        match object {
            NewObject::AzVolume { object, spare_name } => {
                self.create_custom(object.as_ref().clone(), spare_name, || key_has(&|it| !it.volumes.is_empty())).await
            }
            NewObject::AzAttachment { object, spare_name } => {
                let exists = || key_has(&|it| it.record_on(&object.spec.node_name).is_some());
                self.create_custom(object.as_ref().clone(), spare_name, exists).await
            }
            NewObject::DriverNode(object) => {
                let node = &object.spec.node_name;
                self.create_custom(object.as_ref().clone(), node, || self.cache.read().has_driver_node(node)).await
            }
            NewObject::Pv(pv) => {
                let sent = self.list_number::<PersistentVolume>();
                match call(self.api::<PersistentVolume>().create(&post_params(), pv)).await {
                    Ok(stored) => self.ingest_reply(sent, stored).await,
                    Err(error) if error.has_code(409) => {
                        let name = pv.name_any();
                        self.refresh::<PersistentVolume>(&name).await?;
                        if key_has(&|it| it.pvs.iter().any(|pv| pv.meta.name == name)) { Ok(()) } else { Err(error) }
                    }
                    Err(error) => Err(error),
                }
            }
        }
    }

    /// Creates one of our custom resources. After a conflict, `exists` says whether the cache has the object that was wanted.
    /// If not, the name is another's, and `spare_name` is tried.
    async fn create_custom<K>(&self, mut object: K, spare_name: &str, exists: impl Fn() -> bool) -> Result<(), ApiError>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Serialize + DeserializeOwned + Clone + Debug,
        DeserializeGuard<K>: Cached,
    {
        let api = Api::<K>::namespaced(self.client.clone(), &self.namespace);
        let mut namespace_made = false;
        loop {
            let (name, sent) = (object.name_any(), self.list_number::<DeserializeGuard<K>>());
            match call(api.create(&post_params(), &object)).await {
                Ok(stored) => return self.ingest_reply(sent, DeserializeGuard(Ok(stored))).await,
                Err(error) if error.has_code(404) && !namespace_made => {
                    self.create_namespace().await.map_err(|_| error)?;
                    namespace_made = true;
                }
                Err(error) if error.has_code(409) => {
                    self.refresh::<DeserializeGuard<K>>(&name).await?;
                    if exists() {
                        return Ok(());
                    }
                    self.check_not_brought_back::<DeserializeGuard<K>>(&name).await?;
                    if name == spare_name {
                        return Err(error);
                    }
                    object.meta_mut().name = Some(spare_name.into());
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn create_namespace(&self) -> Result<(), ApiError> {
        let metadata = ObjectMeta { name: Some(self.namespace.clone()), ..Default::default() };
        let namespace = Namespace { metadata, ..Default::default() };
        match call(Api::all(self.client.clone()).create(&PostParams::default(), &namespace)).await {
            Err(error) if !error.has_code(409) => Err(error),
            _ => Ok(()),
        }
    }
}

fn post_params() -> PostParams {
    PostParams { field_manager: Some(FIELD_MANAGER.into()), ..Default::default() }
}

/// Sends one request, and gives the object unless it was a deletion.
async fn send<K: Cached>(api: &Api<K>, name: &str, request: EditRequest) -> Result<Option<K>, ApiError> {
    let params = PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..Default::default() };
    match request {
        EditRequest::Merge(patch) => call(api.patch(name, &params, &Patch::Merge(patch))).await.map(Some),
        EditRequest::MergeStatus(patch) => call(api.patch_status(name, &params, &Patch::Merge(patch))).await.map(Some),
        EditRequest::ReplaceStatus(operations) => {
            let patch = Patch::<()>::Json(serde_json::from_value(operations).map_err(kube::Error::SerdeError)?);
            call(api.patch_status(name, &params, &patch)).await.map(Some)
        }
        EditRequest::Delete(params) => call(api.delete(name, &params)).await.map(|_| None),
    }
}

fn removes_last_finalizer(meta: &Meta, edit: &Edit) -> bool {
    let left = match edit {
        Edit::Metadata(_, patch) => patch.finalizers.clone(),
        Edit::FencedDisks(list) => MetadataPatch::guarding_fenced(meta, list).finalizers,
        _ => None,
    };
    left.is_some_and(|left| left.is_empty())
}
