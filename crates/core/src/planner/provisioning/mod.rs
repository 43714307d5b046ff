//! From a claim to a disk and a PersistentVolume.
//!
//! The request is stored in an AzVolume before the cloud is called, and a finalizer keeps it there until either the
//! PersistentVolume exists or the disk is known not to. So no crash and no deleted claim can leak a disk.

mod request;

use std::sync::Arc;

use diskmoor_api::{Content, VolumeDetail, keys};
use diskmoor_types::{CloudError, Code, ErrorKind, VolumeRequest, VolumeSpec};

use self::request::{ProvisionBlocker, build_request, fs_type, usable_class};
use super::{
    builder::{Flow, PlanBuilder, Scope, Stop, blocked_or_done},
    data_source, new_objects,
    now::Now,
    volume_draft::{Deletion, VolumeDraft},
};
use crate::{
    config::Config,
    names,
    objects::{AzVolume, Kind, Meta, Pv, StoredRequest, VolumeState},
    ops::{DiskOutput, DiskResult, OpState},
    plan::{Edit, Event, MetadataPatch, Plan},
    safeguard::Safeguard,
    view::{ProvisioningInput, ProvisioningView, ReadExtent, ReadSet, VolumeObjects},
};

/// What the rules for one new PersistentVolume read.
struct Provisioning<'a> {
    view: &'a ProvisioningView,
    objects: &'a VolumeObjects,
    /// The claim, if it still waits.
    input: Option<&'a ProvisioningInput>,
    has_pv: bool,
    config: &'a Config,
    now: Now,
}

pub(super) fn plan(view: &ProvisioningView, config: &Config, now: Now) -> Plan {
    let (objects, input) = (&view.objects.volume, view.objects.input.as_ref());
    let has_pv = objects.pvs.iter().any(|pv| pv.meta.name == view.objects.pv);
    let provisioning = Provisioning { view, objects, input, has_pv, config, now };
    let mut out = PlanBuilder::new(&view.round, now);
    if let Err(Stop::Blocked(blocked)) = provisioning.decide(&mut out) {
        provisioning.emit_on_claim(&mut out, Event::warning("ProvisioningFailed", blocked.message));
    }
    out.finish(|extent| ReadSet::of_provisioning(&view.objects, config, extent))
}

impl<'a> Provisioning<'a> {
    fn decide(&self, out: &mut PlanBuilder<'_>) -> Flow {
        let pv = &self.view.objects.pv;
        let open = self.objects.volumes.iter().find_map(|volume| Some((volume, volume.provisioning.as_deref()?)));
        if !self.config.sidecars.provisioner && open.is_none_or(|(volume, _)| volume.state() != VolumeState::Deleted) {
            // An earlier controller's request holds up its disk for as long as it is open.
            if let Some((volume, _)) = open.filter(|_| self.has_pv) {
                close_request(out, volume);
            }
            return Ok(());
        }
        match (open, self.input) {
            (Some((volume, stored)), _) if self.has_pv && volume.state() == VolumeState::Created => {
                // By now the claim may be bound, and so no longer in the view.
                let claim = Meta::named(&stored.request.claim_key(), pv.trim_start_matches("pvc-").into());
                let message = format!("PersistentVolume {pv} was created for disk {}.", stored.handle);
                out.emit(Kind::Pvc, &claim, Event::normal("ProvisioningSucceeded", message));
                close_request(out, volume);
                Ok(())
            }
            (Some((volume, stored)), _) => self.follow_request(out, volume, stored),
            (None, Some(input)) if !self.has_pv => self.store_request(out, input),
            (None, _) => Ok(()),
        }
    }

    fn store_request(&self, out: &mut PlanBuilder<'_>, input: &ProvisioningInput) -> Flow {
        // The disk was made, and its PersistentVolume was deleted before the claim could bind.
        if let Some(AzVolume { meta, .. }) =
            self.objects.volumes.first().map(Arc::as_ref).filter(|it| !it.meta.deleting)
        {
            out.require_fresh(Scope::Pv(&self.view.objects.pv))?;
            out.ensure(Kind::AzVolume, meta, MetadataPatch::adding_finalizer(meta, names::PROVISIONING_FINALIZER))?;
            return Err(ProvisionBlocker::RequestEdited(meta.name.clone()).into());
        }
        let Some(request) = self.current_request(out, input)? else { return Ok(()) };
        let spec = self.resolve(&request)?;
        fs_type(input, &spec, &self.config.capabilities)?;
        data_source::protect(out, input.source.as_ref())?;
        if self.objects.volumes.is_empty() {
            out.create(new_objects::volume_for_request(&self.config.driver, &request, &spec.handle));
        }
        out.check_no_create_refused()
    }

    /// The request that the claim now makes. `None` while the claim waits for the scheduler.
    fn current_request(&self, out: &mut PlanBuilder<'_>, input: &ProvisioningInput) -> Flow<Option<VolumeRequest>> {
        let request = build_request(input, &self.config.capabilities);
        if let Err(ProvisionBlocker::NodeGone(node)) = &request {
            out.require_fresh(Scope::Node(node))?;
            self.reschedule(out);
        }
        Ok(request?)
    }

    fn resolve(&self, request: &VolumeRequest) -> Result<VolumeSpec, ProvisionBlocker> {
        self.config.backend.resolve_volume(request).map_err(ProvisionBlocker::Backend)
    }

    fn follow_request(&self, out: &mut PlanBuilder<'_>, volume: &'a AzVolume, stored: &StoredRequest) -> Flow {
        // The claim has stopped waiting since the read, perhaps because it is bound to what that read did not find.
        if self.input.is_none() && self.view.round.fresh.awaited_pvs.contains(&self.view.objects.pv) {
            return Err(out.read_again(ReadExtent::Listed));
        }
        let mut draft = VolumeDraft::new(volume, &self.view.disk_ops, self.config, self.now);
        let flow = match self.input.filter(|_| !self.has_pv && !draft.state().deletion_has_begun()) {
            Some(input) => self.create(out, &mut draft, stored, input),
            None => self.withdraw(out, &mut draft, stored),
        };
        draft.store(out, blocked_or_done(flow.clone())?);
        flow
    }

    /// Takes the making of the disk and of its PersistentVolume one step on.
    fn create(
        &self,
        out: &mut PlanBuilder<'_>,
        draft: &mut VolumeDraft<'_>,
        stored: &StoredRequest,
        input: &ProvisioningInput,
    ) -> Flow {
        let StoredRequest { request, handle } = stored;
        match (draft.state(), draft.running) {
            (_, Some(OpState::Running(_))) => return Ok(()),
            (VolumeState::Creating, Some(OpState::Done(result))) => {
                return self.store_result(out, draft, stored, result);
            }
            (VolumeState::Created, _) => return self.create_pv(out, draft, stored, input),
            // An earlier leader's request may still be on its way.
            (VolumeState::Creating, None) => draft.note_unanswered_create(),
            (VolumeState::CreationFailed, _) => match self.current_request(out, input)? {
                Some(current) if current == *request => draft.await_retry(out)?,
                Some(_) => return self.withdraw(out, draft, stored),
                // The scheduler has yet to choose another node.
                None => return Err(Stop::AfterOtherRule),
            },
            _ => {
                out.require_fresh(Scope::Pv(&request.pv))?;
                let message = format!("Creating disk {}.", if handle.is_empty() { &request.pv } else { handle });
                self.emit_on_claim(out, Event::normal("Provisioning", message));
            }
        }
        data_source::protect(out, input.source.as_ref())?;
        draft.start_creation(stored);
        Ok(())
    }

    fn create_pv(
        &self,
        out: &mut PlanBuilder<'_>,
        draft: &VolumeDraft<'_>,
        stored: &StoredRequest,
        input: &ProvisioningInput,
    ) -> Flow {
        let (class, resolved) = (usable_class(input)?, self.resolve(&stored.request)?);
        let detail = draft.status.detail.clone().unwrap_or_default();
        let spec = VolumeSpec {
            handle: stored.handle.clone(),
            bytes: detail.capacity_bytes,
            fs_type: fs_type(input, &resolved, &self.config.capabilities)?,
            attributes: detail.parameters.unwrap_or(resolved.attributes),
            accessible_topology: detail
                .accessible_topology
                .into_iter()
                .flatten()
                .filter_map(|it| it.segments)
                .collect(),
            copying: false,
            migrating: false,
        };
        out.create(new_objects::pv(&self.config.driver, &input.claim, class, spec).map_err(ProvisionBlocker::Secret)?);
        out.check_no_create_refused()
    }

    /// Stores how an attempt to create the disk has ended.
    fn store_result(
        &self,
        out: &mut PlanBuilder<'_>,
        draft: &mut VolumeDraft<'_>,
        stored: &StoredRequest,
        result: &DiskResult,
    ) -> Flow {
        // A back end that names disks itself answers for every earlier request with this name too.
        let is_absent = |error: &CloudError| error.proves_absence() && error.code != Code::AlreadyExists;
        if stored.handle.is_empty() && result.as_ref().err().is_none_or(is_absent) {
            draft.status.unsettled_until = None;
        }
        let made = match result {
            Ok(DiskOutput::Created(made)) => made,
            Ok(_) => return Err(Stop::Bug),
            Err(error) => {
                match (error.kind, error.code) {
                    (ErrorKind::Uncertain, _) => draft.note_unanswered_create(),
                    (ErrorKind::Final, Code::ResourceExhausted) => self.reschedule(out),
                    _ => {}
                }
                return draft.fail(out, VolumeState::CreationFailed, error);
            }
        };
        let topologies =
            made.accessible_topology.iter().map(|it| diskmoor_api::Topology { segments: Some(it.clone()) });
        draft.settle(VolumeState::Created);
        draft.status.copying = made.copying;
        draft.status.migration = made.migrating.then(Default::default);
        // A copy is formatted only if it reads as blank.
        draft.status.content =
            (stored.request.source.is_none() || !Safeguard::CopyHasData.stands()).then_some(Content::Blank);
        draft.status.detail = Some(VolumeDetail {
            volume_id: made.handle.clone(),
            capacity_bytes: made.bytes.max(stored.request.required_bytes),
            parameters: Some(made.attributes.clone()),
            accessible_topology: Some(topologies.collect()),
            ..VolumeDetail::default()
        });
        Ok(())
    }

    /// Takes back a request that nothing wants any more, with whatever it has made.
    fn withdraw(&self, out: &mut PlanBuilder<'_>, draft: &mut VolumeDraft<'_>, stored: &StoredRequest) -> Flow {
        let (volume, StoredRequest { request, handle }) = (draft.volume, stored);
        match (draft.state(), draft.running) {
            (_, Some(OpState::Running(_))) => return Ok(()),
            (VolumeState::Creating, Some(OpState::Done(result))) => {
                return self.store_result(out, draft, stored, result);
            }
            _ => {}
        }
        let made = volume.handle.is_some() && draft.state() != VolumeState::Deleted;
        let named = self.objects.names_disk();
        let untouched = draft.status.content == request.source.is_none().then_some(Content::Blank);
        if made && (named || !untouched) {
            close_request(out, volume);
            return Err(Stop::AfterWrite);
        }
        let nothing_left = match draft.state() {
            VolumeState::Unset | VolumeState::Deleted => true,
            // Another provisioner has met the request meanwhile, and whatever bears its name is that one's now.
            _ if named && handle.is_empty() => true,
            VolumeState::CreationFailed => draft.status.unsettled_until.is_none(),
            _ => false,
        };
        if !nothing_left && handle.is_empty() {
            // Only the answer to the same request can tell what there is to delete.
            out.require_fresh(Scope::Pv(&request.pv))?;
            match draft.state() {
                VolumeState::CreationFailed => draft.await_retry(out)?,
                _ => draft.note_unanswered_create(),
            }
            draft.start_creation(stored);
            return Ok(());
        }
        if !nothing_left && !named {
            let deletion = Deletion { handle, pv: &request.pv, only_its_own: true, secret: request.secret.clone() };
            return draft.delete_disk(out, deletion);
        }
        self.remove_volume(out, draft, stored)
    }

    /// Removes the AzVolume of a request that has left nothing in the cloud.
    fn remove_volume(&self, out: &mut PlanBuilder<'_>, draft: &mut VolumeDraft<'_>, stored: &StoredRequest) -> Flow {
        let meta = &draft.volume.meta;
        // Deleted is stored first: it is what keeps a claim from taking the request up again.
        if draft.state() != VolumeState::Deleted {
            draft.settle(VolumeState::Deleted);
            return Ok(());
        }
        let is_asked_for =
            self.input.is_some() || self.objects.pvs.iter().any(|pv| !pv.meta.deleting && !self.is_our_own(pv));
        if draft.outlives_its_disk(out, self.objects, &self.view.round, is_asked_for)? {
            // Where the request names the disk, a late PersistentVolume needs this AzVolume's name for its own deletion.
            if self.has_pv && !stored.handle.is_empty() {
                if draft.volume.handle.is_some() {
                    close_request(out, draft.volume);
                    return Err(Stop::AfterWrite);
                }
                draft.status.detail = Some(VolumeDetail { volume_id: stored.handle.clone(), ..Default::default() });
                return Ok(());
            }
            // Without a handle the AzVolume holds up no volume that someone may make of the same disk.
            draft.status.detail = None;
            return Ok(());
        }
        if meta.deleting {
            let mut others = meta.finalizers.clone();
            others.retain(|name| name != names::PROVISIONING_FINALIZER && name != keys::VOLUME_FINALIZER);
            return out.ensure(
                Kind::AzVolume,
                meta,
                MetadataPatch { finalizers: Some(others), ..MetadataPatch::default() },
            );
        }
        out.edit(meta, Edit::Delete(Kind::AzVolume));
        Err(Stop::AfterWrite)
    }

    /// Whether we have written the PersistentVolume for this request. That write can land after the request's disk was deleted,
    /// and then asks for no other.
    fn is_our_own(&self, pv: &Pv) -> bool {
        let identity = names::provisioner_identity(&self.config.driver);
        pv.meta.name == self.view.objects.pv && pv.source.attributes.get(names::PROVISIONER_IDENTITY) == Some(&identity)
    }

    /// Has the scheduler choose a node for the claim's pod again.
    fn reschedule(&self, out: &mut PlanBuilder<'_>) {
        if let Some(input) = self.input.filter(|input| input.claim.selected_node.is_some()) {
            out.patch(Kind::Pvc, &input.claim.meta, MetadataPatch::dropping_annotation(names::SELECTED_NODE));
        }
    }

    fn emit_on_claim(&self, out: &mut PlanBuilder<'_>, event: Event) {
        if let Some(input) = self.input {
            out.emit(Kind::Pvc, &input.claim.meta, event);
        }
    }
}

/// Makes the request's AzVolume an ordinary one.
fn close_request(out: &mut PlanBuilder<'_>, volume: &AzVolume) {
    out.remove_finalizer(Kind::AzVolume, &volume.meta, names::PROVISIONING_FINALIZER);
}
