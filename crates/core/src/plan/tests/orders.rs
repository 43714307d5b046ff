//! One claim's life under crashes, lost writes, lost replies, creates that land late and stale caches.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use diskmoor_api::keys::AZURE_DRIVER;
use jiff::Timestamp;
use proptest::prelude::*;

use super::world::{HANDLE, TIMEOUT, policy};
use crate::{
    claim::{Claim, Class},
    cloud::{CloudError, Code, ErrorKind},
    ids::DiskId,
    offer::Demand,
    order::{Blueprint, DiskWork, Done, Progress, Segments, state},
    plan::plan,
    step::{Change, Kind, New, Step},
    trim,
    view::{Fate, Fresh, Meta, Pv, Subject, View, Volume},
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
    /// One round, for the order or the disk. A lagging cache lacks the PersistentVolume.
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

#[derive(Default)]
struct Shop {
    now: Timestamp,
    serial: u64,
    class: Class,
    claim_deleted: bool,
    bound: bool,
    stored: Option<diskmoor_api::AzVolume>,
    volume: Option<Volume>,
    pv: Option<Pv>,
    disk_exists: bool,
    /// When each create that has yet to land was sent.
    on_the_way: Vec<Timestamp>,
    /// By whether it is the disk's pass that started it.
    chores: BTreeMap<bool, (String, DiskWork, Progress, Timestamp)>,
}

impl Shop {
    fn view(&mut self, disk: bool) -> View {
        let mut view = View::new(if disk { Subject::Disk(DiskId::new(HANDLE)) } else { Subject::Order(PV.into()) });
        view.volumes.extend(self.volume.clone().filter(|volume| !disk || volume.handle.is_some()).map(Arc::new));
        view.pvs.extend(self.pv.clone().map(Arc::new));
        let claim =
            Claim { meta: Meta { name: "ns/c".into(), uid: "1".into(), ..Meta::default() }, ..Claim::default() };
        view.demand = (!disk && !self.claim_deleted && !self.bound).then(|| Demand {
            claim: Claim { access_modes: vec!["ReadWriteOnce".into()], ..claim }.into(),
            class: Some(self.class.clone().into()),
            places: [Segments::new()].into(),
            other_places: Default::default(),
            selected_node_exists: false,
            attributes: None,
            source: None,
        });
        let in_flight = self.volume.as_ref().filter(|volume| state::is_in_flight(volume.state()));
        self.chores.retain(|_, (uid, _, progress, _)| {
            *progress == Progress::Running || in_flight.is_some_and(|volume| volume.meta.uid == *uid)
        });
        view.chores.extend(self.chores.get(&disk).map(|(uid, _, progress, _)| (uid.clone(), progress.clone())));
        view
    }

    fn round(&mut self, disk: bool, lands: bool, lagging: bool) {
        let view = self.view(disk);
        let cached = View { pvs: if lagging && !disk { Vec::new() } else { view.pvs.clone() }, ..view.clone() };
        let mut next = plan(&cached, &policy(), self.now);
        if next.reread.is_some() {
            let fresh = Fresh { pvs: [PV.into()].into(), listed: true, ..Fresh::default() };
            next = plan(&View { fresh, ..view }, &policy(), self.now);
        }
        next.steps.into_iter().filter(|_| lands).for_each(|step| self.apply(step, disk));
    }

    fn apply(&mut self, step: Step, disk: bool) {
        match step {
            Step::Create { object: New::Volume(mut volume), .. } if self.stored.is_none() => {
                self.serial += 1;
                volume.metadata.uid = Some(self.serial.to_string());
                self.stored = Some(*volume);
            }
            Step::Create { object: New::Pv(pv), .. } if self.pv.is_none() => {
                assert!(self.disk_exists, "a PersistentVolume without a disk");
                self.pv = trim::pv(*pv, AZURE_DRIVER);
            }
            Step::Change { kind: Kind::Pv, change, .. } => {
                let meta = &mut self.pv.as_mut().unwrap().meta;
                match change {
                    Change::Edit(edit) => meta.finalizers = edit.finalizers.unwrap(),
                    _ => meta.deleting = true,
                }
            }
            Step::Change { kind: Kind::Volume, meta, change, .. } => match (change, self.stored.as_mut().unwrap()) {
                (Change::Edit(edit), stored) => stored.metadata.finalizers = edit.finalizers,
                (Change::VolumeStatus(status, chore), stored) => {
                    stored.status = Some(*status);
                    self.chores.extend(chore.map(|it| (disk, (meta.uid, it.work, Progress::Running, self.now))));
                }
                _ => self.happen(Event::DeleteVolume),
            },
            _ => {}
        }
        self.tidy();
    }

    fn tidy(&mut self) {
        let gone = |meta: &Meta| meta.deleting && meta.finalizers.is_empty();
        self.stored.take_if(|stored| gone(&trim::meta(&stored.metadata)));
        self.volume = self.stored.clone().and_then(|stored| trim::volume(stored, AZURE_DRIVER));
        self.pv.take_if(|pv| gone(&pv.meta));
        if let Some(pv) = self.pv.as_mut().filter(|_| self.claim_deleted) {
            pv.fate = Fate::Delete;
        }
    }

    fn answer(&mut self, reply: Reply) {
        for (_, work, progress, sent) in self.chores.values_mut().filter(|chore| chore.2 == Progress::Running) {
            let creates = matches!(work, DiskWork::Create(_));
            match reply {
                Reply::Done | Reply::Lost => self.disk_exists = creates,
                Reply::Late if creates => self.on_the_way.push(*sent),
                Reply::Late | Reply::Refused => {}
            }
            let kind = if matches!(reply, Reply::Refused) { ErrorKind::Final } else { ErrorKind::Uncertain };
            let made = Blueprint { handle: HANDLE.into(), ..Blueprint::default() };
            let error = CloudError::new(kind, Code::Internal, "no");
            *progress = Progress::Ended(if matches!(reply, Reply::Done) {
                Ok(if creates { Done::Created(made.into()) } else { Done::Deleted })
            } else {
                Err(error)
            });
        }
    }

    fn happen(&mut self, event: Event) {
        match event {
            Event::Round { disk, lands, lagging } => self.round(disk, lands, lagging),
            Event::Cloud(reply) => self.answer(reply),
            Event::LateCreateLands => self.disk_exists |= self.on_the_way.pop().is_some(),
            Event::Crash => {
                self.answer(Reply::Late);
                self.chores.clear();
            }
            Event::Bind => self.bound = self.pv.is_some(),
            Event::DeleteClaim => self.claim_deleted = true,
            Event::DeleteVolume => {
                if let Some(stored) = &mut self.stored {
                    stored.metadata.deletion_timestamp = Some(self.now.into());
                }
            }
            Event::ChangeClass => drop(self.class.parameters.insert("n".into(), self.now.to_string())),
            Event::Wait(seconds) => {
                // The assumption: a request lands within the cloud timeout or never.
                self.now += Duration::from_secs(seconds);
                let due = self.on_the_way.extract_if(.., |sent| *sent + TIMEOUT <= self.now).count();
                self.disk_exists |= due > 0;
            }
        }
        self.tidy();
        assert!(self.pv.is_none() || self.claim_deleted || self.disk_exists, "a claim lost its disk");
    }

    fn settle(&mut self) {
        for _ in 0..40 {
            let round = |disk| Event::Round { disk, lands: true, lagging: false };
            for event in [round(false), round(true), Event::Cloud(Reply::Done), Event::Bind, Event::Wait(60)] {
                self.happen(event);
            }
        }
    }
}

#[test]
fn an_azvolume_with_an_unanswered_create_outlasts_a_persistent_volume_that_lingers() {
    let (mut shop, round) = (Shop::default(), Event::Round { disk: false, lands: true, lagging: false });
    [round, round, Event::Cloud(Reply::Late)].into_iter().for_each(|event| shop.happen(event));
    shop.settle();
    shop.pv.as_mut().unwrap().meta.finalizers.push("kubernetes.io/pv-protection".into());
    shop.happen(Event::DeleteClaim);
    shop.settle();
    assert!(!shop.disk_exists && shop.pv.unwrap().meta.deleting);
    assert_eq!(shop.volume.unwrap().state(), "Deleted");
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
        let mut shop = Shop::default();
        for event in events {
            shop.happen(event);
        }
        shop.settle();
        let wanted = !shop.claim_deleted;
        prop_assert_eq!((shop.disk_exists, shop.pv.is_some()), (wanted, wanted));
        // After an unanswered request, the AzVolume stays for a day to find a disk that appears late.
        if !wanted && shop.volume.is_some() {
            shop.happen(Event::Wait(24 * 3600));
            shop.settle();
        }
        prop_assert!(shop.volume.is_none_or(|volume| wanted && volume.order.is_none()));
    }
}
