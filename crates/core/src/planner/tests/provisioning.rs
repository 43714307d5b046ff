//! One claim's life under crashes, lost writes, lost replies, creates that land late and stale caches.

use std::{collections::BTreeSet, fmt::Debug, sync::Arc, time::Duration};

use diskmoor_types::{CloudError, Code, DiskId, ErrorKind, Topology, VolumeSpec};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use proptest::prelude::*;

use crate::{
    audit,
    objects::{AzVolume, Meta, PendingPvc, Pv, ReclaimAction, StorageClass, VolumeState, late_disk_search},
    ops::{DiskAction, DiskOutput, OpState, Operation},
    state::Input,
    testing::{ALL_LAND, HANDLE, TIMEOUT, World},
    view::{FreshRead, Key, ProvisioningInput},
};

const PV: &str = "pvc-1";

#[derive(Clone, Copy, Debug)]
enum Reply {
    Done,
    Refused,
    Lost,
    /// The call is given up, and takes effect later.
    Late,
}

#[derive(Clone, Copy, Debug)]
enum Event {
    /// One round, for the provisioning or the disk. A lagging cache lacks the PersistentVolume.
    Round {
        disk: bool,
        lands: bool,
        lagging: bool,
    },
    Cloud(Reply),
    LateCreateLands,
    Crash,
    Bind,
    DeleteClaim,
    DeleteVolume,
    ChangeClass,
    Wait(u64),
}

/// A claim, and a cloud whose creates can land late.
struct Provisioning {
    world: World,
    class: StorageClass,
    claim_deleted: bool,
    bound: bool,
    disk_exists: bool,
    /// When each create that has yet to land was sent.
    on_the_way: Vec<Timestamp>,
}

impl Provisioning {
    fn new() -> Self {
        let (world, class) = (World::empty(), StorageClass::default());
        Self { world, class, claim_deleted: false, bound: false, disk_exists: false, on_the_way: Vec::new() }
    }

    fn pv(&self) -> Option<&Pv> {
        self.world.disk.pvs.first().map(Arc::as_ref)
    }

    fn volume(&self) -> Option<&AzVolume> {
        self.world.disk.volumes.first().map(Arc::as_ref)
    }

    fn round(&mut self, disk: bool, lands: bool, lagging: bool) {
        let meta = Meta { name: "ns/c".into(), uid: "1".into(), ..Meta::default() };
        self.world.pending_claim = (!self.claim_deleted && !self.bound).then(|| ProvisioningInput {
            claim: PendingPvc { meta, access_modes: vec!["ReadWriteOnce".into()], ..PendingPvc::default() }.into(),
            class: Some(self.class.clone().into()),
            topologies: [Topology::new()].into(),
            other_topologies: BTreeSet::new(),
            selected_node_exists: false,
            attributes: None,
            source: None,
        });
        self.world.cache_lacks_pv = lagging;
        let (had_pv, key) =
            (self.pv().is_some(), if disk { Key::Disk(DiskId::new(HANDLE)) } else { Key::Provisioning(PV.into()) });
        self.world.round_of(&key, if lands { ALL_LAND } else { 0 });
        assert!(had_pv || self.pv().is_none() || self.disk_exists, "a PersistentVolume without a disk");
    }

    fn answer(&mut self, reply: Reply) {
        self.world.end_operations(|_, running, volume| {
            let creates =
                matches!(&running.operation, Operation::Disk(op) if matches!(op.action, DiskAction::Create(_)));
            match reply {
                Reply::Done | Reply::Lost => self.disk_exists = creates,
                Reply::Late if creates => self.on_the_way.push(running.started),
                Reply::Late | Reply::Refused => {}
            }
            let result = match reply {
                Reply::Done if creates => {
                    Ok(DiskOutput::Created(VolumeSpec { handle: HANDLE.into(), ..VolumeSpec::default() }.into()))
                }
                Reply::Done => Ok(DiskOutput::Deleted),
                Reply::Refused => Err(CloudError::new(ErrorKind::Final, Code::Internal, "no")),
                Reply::Lost | Reply::Late => Err(CloudError::new(ErrorKind::Uncertain, Code::Internal, "no")),
            };
            Some(Input::DiskOp(volume, OpState::Done(result)))
        });
    }

    fn happen(&mut self, event: Event) {
        match event {
            Event::Round { disk, lands, lagging } => self.round(disk, lands, lagging),
            Event::Cloud(reply) => self.answer(reply),
            Event::LateCreateLands => self.disk_exists |= self.on_the_way.pop().is_some(),
            Event::Crash => {
                self.answer(Reply::Late);
                self.world.crash(false);
            }
            Event::Bind => self.bound = self.pv().is_some(),
            Event::DeleteClaim => self.claim_deleted = true,
            Event::DeleteVolume => self.world.delete_volume(),
            Event::ChangeClass => {
                self.class.parameters.insert("n".into(), self.world.now.to_string());
            }
            Event::Wait(seconds) => {
                // The assumption: a request lands within the cloud timeout or never.
                self.world.now += Duration::from_secs(seconds);
                self.disk_exists |=
                    self.on_the_way.extract_if(.., |sent| *sent + TIMEOUT <= self.world.now).count() > 0;
            }
        }
        if self.claim_deleted && self.pv().is_some() {
            self.world.pv().reclaim = ReclaimAction::Delete;
        }
        assert!(self.pv().is_none() || self.claim_deleted || self.disk_exists, "a claim lost its disk");
    }

    fn settle(&mut self) {
        for _ in 0..40 {
            let round = |disk| Event::Round { disk, lands: true, lagging: false };
            for event in [round(false), round(true), Event::Cloud(Reply::Done), Event::Bind, Event::Wait(60)] {
                self.happen(event);
            }
            self.search_for_late_disks();
        }
    }

    /// The audit's last search for a deleted AzVolume, which finds nothing. Says whether that was due.
    fn search_for_late_disks(&mut self) -> bool {
        let end = self.volume().and_then(|volume| audit::end_of_late_disk_search(volume, self.world.now, TIMEOUT));
        let was_due = end.is_some();
        self.world.apply_stale(end);
        was_due
    }
}

#[test]
fn a_deleted_azvolume_with_an_unanswered_create_waits_for_one_search_after_the_cloud_timeout() {
    for is_withdrawn in [false, true] {
        let (mut claim, round) = (Provisioning::new(), |disk| Event::Round { disk, lands: true, lagging: false });
        [round(false), round(false), Event::Cloud(Reply::Late)].into_iter().for_each(|event| claim.happen(event));
        claim.claim_deleted = is_withdrawn;
        claim.settle();
        // The cloud names its disks itself, so the answer to a repeated request has ended the wait for this one.
        let status = Arc::make_mut(&mut claim.world.disk.volumes[0]).status.as_mut().unwrap();
        (status.unanswered_at, status.unsettled_until) = (Some(Time(claim.world.now)), None);
        claim.happen(Event::DeleteVolume);
        let reconcile = |claim: &mut Provisioning| (0..6).for_each(|nth| claim.happen(round(nth % 2 == 0)));
        reconcile(&mut claim);
        assert!(!claim.search_for_late_disks());

        claim.happen(Event::Wait(3600));
        reconcile(&mut claim);
        assert!(claim.search_for_late_disks(), "{is_withdrawn}: {:#?}", claim.volume());
        reconcile(&mut claim);
        assert_eq!(claim.volume(), None);
    }
}

/// A claim whose disk was made by a second request, after the first had got no answer.
fn served_after_an_unanswered_create() -> Provisioning {
    let (mut claim, round) = (Provisioning::new(), Event::Round { disk: false, lands: true, lagging: false });
    [round, round, Event::Cloud(Reply::Late)].into_iter().for_each(|event| claim.happen(event));
    claim.settle();
    claim
}

#[test]
fn an_unused_azvolume_with_an_unanswered_create_goes_after_its_last_search() {
    let mut claim = served_after_an_unanswered_create();
    claim.world.disk.pvs.clear();
    claim.claim_deleted = true;
    claim.settle();
    assert!(claim.disk_exists && claim.volume().is_none(), "{:#?}", claim.volume());
}

#[test]
fn an_azvolume_that_is_deleted_while_its_disks_deletion_fails_waits_for_a_search_that_spares_that_disk() {
    let mut claim = served_after_an_unanswered_create();
    Arc::make_mut(&mut claim.world.disk.volumes[0]).status.as_mut().unwrap().state = "DeletionFailed".into();
    claim.happen(Event::DeleteVolume);
    claim.world.reconcile();
    assert!(late_disk_search(claim.volume().unwrap(), claim.world.now).unwrap().keeps_one);
}

#[test]
fn a_node_that_asks_for_a_deleted_disk_again_does_not_wait_for_the_last_search() {
    let mut claim = served_after_an_unanswered_create();
    let (uid, pv) = (claim.volume().unwrap().meta.uid.clone(), claim.pv().unwrap().clone());
    claim.happen(Event::DeleteClaim);
    claim.settle();
    claim.world.disk.pvs.push(Pv { meta: Meta { name: "pv".into(), ..pv.meta }, claim: None, ..pv }.into());
    claim.world.publish("a");
    claim.world.settle();
    assert!(claim.volume().is_some_and(|it| it.meta.uid != uid) && claim.world.attachment("a").unwrap().attached);
}

#[test]
fn an_azvolume_with_an_unanswered_create_outlasts_a_persistent_volume_that_lingers() {
    let (mut claim, round) = (Provisioning::new(), Event::Round { disk: false, lands: true, lagging: false });
    [round, round, Event::Cloud(Reply::Late)].into_iter().for_each(|event| claim.happen(event));
    claim.settle();
    claim.world.pv().meta.finalizers.push("kubernetes.io/pv-protection".into());
    claim.happen(Event::DeleteClaim);
    claim.settle();
    assert!(!claim.disk_exists && claim.pv().unwrap().meta.deleting);
    assert_eq!(claim.volume().unwrap().state(), VolumeState::Deleted);
}

#[test]
fn an_azvolume_with_an_unanswered_create_has_a_late_copy_of_its_persistent_volume_deleted_and_stays() {
    for was_served in [true, false] {
        let mut served = Provisioning::new();
        served.settle();
        let (mut claim, round) = (Provisioning::new(), |disk| Event::Round { disk, lands: true, lagging: false });
        [round(false), round(false), Event::Cloud(Reply::Late)].into_iter().for_each(|event| claim.happen(event));
        if was_served {
            claim.settle();
        }
        claim.happen(Event::DeleteClaim);
        claim.settle();
        let uid = claim.volume().unwrap().meta.uid.clone();

        claim.world.disk.pvs.push(served.pv().unwrap().clone().into());
        // Kubernetes has yet to find the claim gone.
        claim.round(true, true, false);
        claim.round(false, true, false);
        claim.settle();
        assert_eq!(claim.pv(), None, "{was_served}");
        assert!(claim.volume().is_some_and(|it| it.meta.uid == uid && !it.meta.deleting), "{was_served}");
    }
}

#[test]
fn an_azvolume_with_an_unanswered_create_outlasts_our_own_late_persistent_volume_and_no_other() {
    let outlasts = |is_ours: bool| {
        let (mut claim, round) = (Provisioning::new(), Event::Round { disk: false, lands: true, lagging: false });
        [round, round, Event::Cloud(Reply::Late), Event::DeleteClaim].into_iter().for_each(|event| claim.happen(event));
        claim.settle();
        // The cloud names its disks itself.
        let volume = Arc::make_mut(&mut claim.world.disk.volumes[0]);
        volume.provisioning.as_mut().unwrap().handle.clear();

        let mut served = Provisioning::new();
        served.settle();
        let mut pv = served.pv().unwrap().clone();
        pv.source.attributes.retain(|_, _| is_ours);
        claim.world.disk.pvs.push(pv.into());
        [round; 5].into_iter().for_each(|event| claim.happen(event));
        claim.volume().is_some_and(|volume| !volume.meta.deleting)
    };
    assert_eq!([outlasts(true), outlasts(false)], [true, false]);
}

#[test]
fn an_azvolume_with_an_unanswered_create_outlasts_the_clearing_of_a_dangling_attachment() {
    let (mut claim, round) = (Provisioning::new(), Event::Round { disk: false, lands: true, lagging: false });
    [round, round, Event::Cloud(Reply::Late)].into_iter().for_each(|event| claim.happen(event));
    claim.settle();
    claim.happen(Event::DeleteClaim);
    claim.settle();
    claim.world.holders.insert("a".into());
    claim.world.send(Input::SuspectDrift("a".into()));
    claim.world.run_for(Duration::from_secs(60));
    assert!(claim.world.holders.is_empty() && claim.world.disk.records.is_empty());
    assert_eq!(claim.volume().map(AzVolume::state), Some(VolumeState::Deleted));
}

#[test]
fn a_claim_that_is_bound_while_its_persistent_volume_is_looked_up_keeps_its_disk() {
    let mut claim = Provisioning::new();
    while claim.pv().is_none() {
        claim.round(false, true, false);
        claim.answer(Reply::Done);
    }
    claim.happen(Event::Bind);
    // The read is from before another leader made the PersistentVolume, and only the watch of claims has moved on.
    let pvs = BTreeSet::from([PV.into()]);
    let read = FreshRead { awaited_pvs: pvs.clone(), pvs, listed: true, ..FreshRead::default() };
    claim.world.send_to(&Key::Provisioning(PV.into()), Input::ApiRead(read.into()));
    claim.round(false, true, true);
    claim.settle();
    assert!(claim.disk_exists && claim.volume().is_some_and(|volume| volume.provisioning.is_none()));
}

fn event() -> impl Strategy<Value = Event> {
    let chance = prop::bool::weighted;
    let replies = prop::sample::select(&[Reply::Done, Reply::Done, Reply::Refused, Reply::Lost, Reply::Late][..]);
    prop_oneof![
        24 => (chance(0.3), chance(0.9), chance(0.3)).prop_map(|(disk, lands, lagging)| Event::Round { disk, lands, lagging }),
        8 => replies.prop_map(Event::Cloud),
        4 => (1..100u64).prop_map(Event::Wait),
        4 => Just(Event::Bind),
        2 => Just(Event::Crash),
        1 => Just(Event::LateCreateLands),
        1 => Just(Event::DeleteClaim),
        1 => Just(Event::DeleteVolume),
        1 => Just(Event::ChangeClass),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 600, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_claim_ends_with_one_disk_and_its_deletion_with_none(events in prop::collection::vec(event(), 0..70)) {
        let mut claim = Provisioning::new();
        for event in events {
            claim.happen(event);
        }
        claim.settle();
        let wanted = !claim.claim_deleted;
        prop_assert_eq!((claim.disk_exists, claim.pv().is_some()), (wanted, wanted));
        // After an unanswered request, the AzVolume stays for a day to find a disk that appears late.
        if !wanted && claim.volume().is_some() {
            claim.happen(Event::Wait(24 * 3600));
            claim.settle();
        }
        prop_assert!(claim.volume().is_none_or(|volume| wanted && volume.provisioning.is_none()));
    }
}
