//! From a claim to a disk and a PersistentVolume.
//!
//! The order is stored in an AzVolume before the cloud is called, and a finalizer keeps it there until either the
//! PersistentVolume exists or the disk is known not to. So no crash and no deleted claim can leak a disk.

use diskmoor_api::{Content, Topology, VolumeDetail, keys};
use jiff::Timestamp;

use super::{Flow, Planner, Stop, chore::Sheet, objects};
use crate::{
    cloud::{CloudError, Code, ErrorKind, Priority},
    copy::Found,
    names,
    offer::{Demand, Hitch},
    order::{Blueprint, Chore, DiskWork, Done, Order, Progress, state},
    safeguard::Safeguard,
    step::{Change, Edit, Kind, Reread},
    view::{Meta, Placed, Volume},
    wait::{Reason, Wait},
};

impl<'a> Planner<'a> {
    pub(super) fn plan_order(&mut self, pv: &str) {
        let view = self.view;
        let demand = view.demand.as_ref();
        let has_pv = view.pvs.iter().any(|known| known.meta.name == pv);
        let open = view.volumes.iter().find_map(|volume| Some((volume, volume.order.as_deref()?)));
        if !self.policy.jobs.provisioner && open.is_none_or(|(volume, _)| volume.state() != state::DELETED) {
            // An earlier controller's order holds up its disk for as long as it is open.
            return open.into_iter().filter(|_| has_pv).for_each(|(volume, _)| self.close(volume));
        }
        let flow = match (open, demand) {
            (Some((volume, placed)), _) if has_pv && volume.state() == state::CREATED => {
                // By now the claim may be bound, and so no longer in the view.
                let (name, uid) = (placed.order.claim_key(), pv.trim_start_matches("pvc-").into());
                let claim = Meta { name, uid, ..Meta::default() };
                let message = format!("Made PersistentVolume {pv} for disk {}.", placed.handle);
                self.remark(Kind::Claim, &claim, false, "ProvisioningSucceeded", message);
                self.close(volume);
                Ok(())
            }
            (Some((volume, placed)), _) => self.follow(volume, placed, has_pv),
            (None, Some(demand)) if !has_pv => self.place(demand, pv),
            (None, _) => Ok(()),
        };
        if let Err(Stop::Wait(wait)) = flow {
            self.tell_claim(true, "ProvisioningFailed", wait.message);
        }
    }

    fn place(&mut self, demand: &'a Demand, pv: &str) -> Flow {
        // The disk was made, and its PersistentVolume was deleted before the claim could bind.
        if let Some(volume) = self.view.volumes.first().filter(|volume| !volume.meta.deleting) {
            self.fresh_pv(pv)?;
            self.edit(Kind::Volume, &volume.meta, Edit::adding_finalizer(&volume.meta, names::ORDER_FINALIZER))?;
            return Err(unfit(format!("AzVolume {} was edited and holds no whole order; undo that", volume.meta.name)));
        }
        let Some(order) = self.offer(demand)? else { return Ok(()) };
        let blueprint = self.design(&order)?;
        self.fs_type(demand, &blueprint)?;
        self.guard_source(demand)?;
        if self.view.volumes.is_empty() {
            self.push(objects::order(&self.policy.driver, &order, &blueprint.handle));
        }
        self.refusal()
    }

    /// The order that the claim now makes. `None` while it waits for the scheduler.
    fn offer(&mut self, demand: &'a Demand) -> Flow<Option<Order>> {
        match demand.order(&self.policy.can) {
            Ok(order) => Ok(Some(order)),
            Err(Hitch::NoPod) => Ok(None),
            Err(Hitch::NodeGone(node)) => {
                self.fresh(&node, Reread::Known)?;
                self.reschedule();
                Err(unfit(format!("node {node:?} no longer exists, so the scheduler will choose another")))
            }
            Err(Hitch::Obstacle(cause)) => Err(unfit(cause)),
        }
    }

    /// Passes once the claim's data source cannot be deleted, or if it is too late for that.
    fn guard_source(&mut self, demand: &Demand) -> Flow {
        match demand.source.as_ref().map(Found::guard) {
            Some((kind, meta, finalizer)) if !meta.deleting => {
                self.edit(kind, meta, Edit::adding_finalizer(meta, finalizer))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn release_source(&mut self) {
        if let Some(source) = self.view.unused_source.as_ref().filter(|_| self.policy.jobs.provisioner) {
            let (kind, meta, finalizer) = source.guard();
            let _ = self.edit(kind, meta, Edit::removing_finalizer(meta, finalizer));
        }
    }

    /// Kubernetes applies a pod's fsGroup only to a volume that names its filesystem, so a disk always has one.
    fn fs_type(&self, demand: &Demand, blueprint: &Blueprint) -> Flow<Option<String>> {
        let default = (!self.policy.can.shared_filesystems).then(|| "ext4".into());
        match (&demand.class().map_err(unfit)?.fs_type, &blueprint.fs_type) {
            (Some(one), Some(other)) if one != other => Err(unfit(
                "parameters fsType and csi.storage.k8s.io/fstype differ; use a class with one of them".into(),
            )),
            _ if demand.claim.block => Ok(None),
            (one, other) => Ok(one.clone().or(other.clone()).or(default)),
        }
    }

    fn design(&self, order: &Order) -> Flow<Blueprint> {
        self.policy.rules.design(order).map_err(|error| unfit(error.message))
    }

    fn follow(&mut self, volume: &'a Volume, placed: &'a Placed, has_pv: bool) -> Flow {
        let mut sheet = Sheet::new(volume);
        let flow = match self.view.demand.as_ref().filter(|_| !has_pv) {
            Some(demand) if !state::deletion_has_begun(&sheet.status.state) => self.fill(&mut sheet, placed, demand),
            _ => self.withdraw(&mut sheet, placed),
        };
        match &flow {
            Ok(()) => self.store_sheet(sheet, None),
            Err(Stop::Wait(wait)) => self.store_sheet(sheet, Some(wait.clone())),
            Err(Stop::Later) => {}
        }
        flow
    }

    fn fill(&mut self, sheet: &mut Sheet<'a>, placed: &'a Placed, demand: &'a Demand) -> Flow {
        let Placed { order, handle } = placed;
        match (sheet.status.state.as_str(), self.progress(sheet.volume)) {
            (_, Some(Progress::Running)) => return Ok(()),
            (state::CREATING, Some(Progress::Ended(result))) => return self.creation_ended(sheet, placed, result),
            (state::CREATED, _) => {
                let (class, design) = (demand.class().map_err(unfit)?, self.design(order)?);
                let detail = sheet.status.detail.clone().unwrap_or_default();
                let reach = detail.accessible_topology.into_iter().flatten().filter_map(|place| place.segments);
                let blueprint = Blueprint {
                    handle: handle.clone(),
                    bytes: detail.capacity_bytes,
                    fs_type: self.fs_type(demand, &design)?,
                    attributes: detail.parameters.unwrap_or(design.attributes),
                    reach: reach.collect(),
                    copying: false,
                };
                self.push(objects::pv(&self.policy.driver, &demand.claim, class, blueprint).map_err(unfit)?);
                return self.refusal();
            }
            // An earlier leader's request may still be on its way.
            (state::CREATING, None) => self.unsettle(sheet),
            (state::CREATION_FAILED, _) => match self.offer(demand)? {
                Some(offer) if offer == *order => self.await_chore_retry(sheet)?,
                Some(_) => return self.withdraw(sheet, placed),
                None => return Err(Stop::Later),
            },
            _ => {
                self.fresh_pv(&order.pv)?;
                self.tell_claim(
                    false,
                    "Provisioning",
                    format!("Creating disk {}.", if handle.is_empty() { &order.pv } else { handle }),
                );
            }
        }
        self.guard_source(demand)?;
        start_creation(sheet, placed, self.now);
        Ok(())
    }

    fn creation_ended(&mut self, sheet: &mut Sheet<'a>, placed: &Placed, result: &Result<Done, CloudError>) -> Flow {
        // A back end that names disks itself answers for every earlier request with this name too.
        let is_absent = |error: &CloudError| error.proves_absence() && error.code != Code::AlreadyExists;
        if placed.handle.is_empty() && result.as_ref().err().is_none_or(is_absent) {
            sheet.status.unsettled_until = None;
        }
        let made = match result {
            Ok(Done::Created(made)) => made,
            Ok(_) => return Err(Stop::Later),
            Err(error) => {
                match (error.kind, error.code) {
                    (ErrorKind::Uncertain, _) => self.unsettle(sheet),
                    (ErrorKind::Final, Code::ResourceExhausted) => self.reschedule(),
                    _ => {}
                }
                return self.chore_failed(sheet, state::CREATION_FAILED, error);
            }
        };
        let reach = made.reach.iter().map(|segments| Topology { segments: Some(segments.clone()) });
        sheet.settle(state::CREATED);
        sheet.status.copying = made.copying;
        // A copy is formatted only if it reads as blank.
        sheet.status.content =
            (placed.order.source.is_none() || !Safeguard::CopyHasData.stands()).then_some(Content::Blank);
        sheet.status.detail = Some(VolumeDetail {
            volume_id: made.handle.clone(),
            capacity_bytes: made.bytes.max(placed.order.required_bytes),
            parameters: Some(made.attributes.clone()),
            accessible_topology: Some(reach.collect()),
            ..VolumeDetail::default()
        });
        Ok(())
    }

    /// Takes back an order that nothing wants any more, with whatever it has made.
    fn withdraw(&mut self, sheet: &mut Sheet<'a>, placed: &'a Placed) -> Flow {
        let (view, volume) = (self.view, sheet.volume);
        match (sheet.status.state.as_str(), self.progress(volume)) {
            (_, Some(Progress::Running)) => return Ok(()),
            (state::CREATING, Some(Progress::Ended(result))) => return self.creation_ended(sheet, placed, result),
            _ => {}
        }
        let made = volume.handle.is_some() && sheet.status.state != state::DELETED;
        let named = view.names_disk();
        let untouched = sheet.status.content == placed.order.source.is_none().then_some(Content::Blank);
        if made && (named || !untouched) {
            self.close(volume);
            return Err(Stop::Later);
        }
        let nothing_left = match sheet.status.state.as_str() {
            "" | state::DELETED => true,
            // Another provisioner has filled the order meanwhile, and whatever bears its name is that one's now.
            _ if named && placed.handle.is_empty() => true,
            state::CREATION_FAILED => sheet.status.unsettled_until.is_none(),
            _ => false,
        };
        if !nothing_left && placed.handle.is_empty() {
            // Only the answer to the same request can tell what there is to delete.
            self.fresh_pv(&placed.order.pv)?;
            match sheet.status.state.as_str() {
                state::CREATION_FAILED => self.await_chore_retry(sheet)?,
                _ => self.unsettle(sheet),
            }
            start_creation(sheet, placed, self.now);
            return Ok(());
        }
        if !nothing_left && !named {
            return self.delete_disk(sheet, &placed.handle, &placed.order.pv, true, placed.order.secret.as_ref());
        }
        // Deleted is stored first: it is what keeps a claim from taking the order up again.
        if sheet.status.state != state::DELETED {
            sheet.settle(state::DELETED);
            return Ok(());
        }
        if self.outlives_its_disk(volume)? {
            // Without a handle it holds up no volume that someone may make of the same disk.
            sheet.status.detail = None;
            return Ok(());
        }
        if volume.meta.deleting {
            let mut others = volume.meta.finalizers.clone();
            others.retain(|name| name != names::ORDER_FINALIZER && name != keys::VOLUME_FINALIZER);
            return self.edit(Kind::Volume, &volume.meta, Edit { finalizers: Some(others), ..Edit::default() });
        }
        self.change(Kind::Volume, &volume.meta, Change::Delete, None);
        Err(Stop::Later)
    }

    /// Makes the order's AzVolume an ordinary one.
    fn close(&mut self, volume: &Volume) {
        let _ = self.edit(Kind::Volume, &volume.meta, Edit::removing_finalizer(&volume.meta, names::ORDER_FINALIZER));
    }

    /// Has the scheduler choose a node for the claim's pod again.
    fn reschedule(&mut self) {
        if let Some(Demand { claim, .. }) = self.view.demand.as_ref().filter(|it| it.claim.selected_node.is_some()) {
            let edit = Edit { dropped_annotations: vec![names::SELECTED_NODE], ..Edit::default() };
            let _ = self.edit(Kind::Claim, &claim.meta, edit);
        }
    }

    fn tell_claim(&mut self, warning: bool, reason: &'static str, message: String) {
        if let Some(demand) = &self.view.demand {
            self.remark(Kind::Claim, &demand.claim.meta, warning, reason, message);
        }
    }
}

fn unfit(cause: String) -> Stop {
    Wait::new(Reason::VolumeUnavailable, format!("No volume can be made for the claim: {cause}.")).into()
}

fn start_creation(sheet: &mut Sheet<'_>, Placed { order, handle }: &Placed, now: Timestamp) {
    let failing = sheet.status.retry.as_ref().is_some_and(|retry| retry.failures >= 2);
    let priority = if failing { Priority::Upkeep } else { Priority::Primary };
    let unsettled = sheet.status.unsettled_until.as_ref().is_some_and(|until| until.0 > now);
    let work = DiskWork::Create(Order { unsettled, ..order.clone() }.into());
    sheet.start(state::CREATING, Chore { handle: handle.clone(), priority, secret: order.secret.clone(), work });
}
