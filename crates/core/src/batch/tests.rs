use std::time::Duration;

use diskmoor_api::keys;
use proptest::prelude::*;

use super::*;
use crate::{
    cloud::{Disk, Entry},
    ids::VmId,
};

/// A VM that applies updates as Azure does: the model changes first, and one bad disk fails the whole update.
struct Machine {
    vm: Vm,
    attached: BTreeSet<DiskId>,
    slots: u32,
    /// Disks that are refused outright, and disks that are accepted and then fail.
    refused: BTreeSet<DiskId>,
    poisoned: BTreeSet<DiskId>,
    names_culprit: bool,
    updates: Vec<Update>,
}

fn id(number: u8) -> DiskId {
    DiskId::new(&format!("/disks/{number}"))
}

fn job(number: u8, work: Work) -> Ticket {
    let (node, vm) = ("a".into(), VmId::new("/vms/a"));
    Ticket::new(Job {
        disk: id(number),
        node,
        vm,
        unique_id: Some("one".into()),
        priority: Priority::Primary,
        work,
        terms: Default::default(),
        node_may_write: false,
    })
}

fn attach(number: u8) -> Ticket {
    let disk = Disk {
        id: id(number),
        holders: vec![],
        max_shares: 1,
        publish_context: BTreeMap::new(),
        traits: BTreeMap::new(),
        copying: false,
    };
    job(number, Work::Attach { disk, context: BTreeMap::new(), unused: false })
}

/// Of a disk that the node cannot have mounted.
fn first_attach(number: u8) -> Ticket {
    let mut ticket = attach(number);
    if let Work::Attach { unused, .. } = &mut ticket.job.work {
        *unused = true;
    }
    ticket
}

fn detach(number: u8) -> Ticket {
    job(number, Work::Detach { force: false })
}

#[test]
fn an_unanswered_detach_is_reported_as_one_that_may_land_unless_the_vm_shows_its_effect() {
    for (has_landed, may_land) in [(false, true), (true, false)] {
        let (mut machine, mut tickets) = (Machine::with([0]), [detach(0)]);
        let batch = machine.decide(&mut tickets).batch.unwrap();
        if has_landed {
            machine.update(&batch.update).unwrap();
        }
        note_result(&mut tickets, &batch, Err(CloudError::new(ErrorKind::Uncertain, Code::Unavailable, "no answer")));
        let outcome = machine.decide(&mut tickets).outcomes.remove(&0).unwrap();
        assert_eq!(matches!(tickets[0].conclude(outcome), Outcome::DetachMayLand(_)), may_land);
    }
}

impl Machine {
    /// Each disk is at the LUN of its number.
    fn with(disks: impl IntoIterator<Item = u8> + Clone) -> Self {
        let entries = disks
            .clone()
            .into_iter()
            .map(|n| Entry { disk: Some(id(n)), lun: Some(Lun::new(n)), leaving: false })
            .collect();
        Self {
            vm: Vm {
                id: VmId::new("/vms/a"),
                unique_id: "one".into(),
                health: Health::Settled,
                entries,
                size: None,
                deletion_unconfirmed: false,
            },
            attached: disks.into_iter().map(id).collect(),
            slots: 32,
            refused: BTreeSet::new(),
            poisoned: BTreeSet::new(),
            names_culprit: true,
            updates: Vec::new(),
        }
    }

    fn decide(&self, tickets: &mut [Ticket]) -> Round {
        let asked = tickets.iter().filter(|ticket| ticket.needs_holders(Some(&self.vm)));
        let held =
            asked.map(|ticket| (ticket.job.disk.clone(), Ok(self.attached.contains(&ticket.job.disk)))).collect();
        decide(
            tickets,
            Facts {
                vm: Some(&self.vm),
                held: &held,
                slots: Some(self.slots),
                reserved: &[],
                batch_size: 64,
                reapply: true,
            },
        )
    }

    fn update(&mut self, update: &Update) -> Result<(), CloudError> {
        self.updates.push(update.clone());
        let names_culprit = self.names_culprit;
        let error = |kind, disk: &DiskId| {
            let blame = if names_culprit { Blame::Disk(disk.clone()) } else { Blame::SomeDisk };
            Err(CloudError::new(kind, Code::Internal, "no").blaming(blame))
        };
        if let Some(bad) = update.attach.iter().find(|attach| self.refused.contains(&attach.disk.id)) {
            return error(ErrorKind::Final, &bad.disk.id);
        }
        for Attach { disk, lun, .. } in &update.attach {
            assert!(self.vm.entries.iter().all(|entry| entry.lun != Some(*lun)) && self.vm.entry(&disk.id).is_none());
            self.vm.entries.push(Entry { disk: Some(disk.id.clone()), lun: Some(*lun), leaving: false });
        }
        assert!(self.vm.entries.len() <= self.slots as usize);
        self.vm.entries.retain(|entry| update.detach.iter().all(|detach| entry.disk.as_ref() != Some(&detach.disk)));
        if let Some(bad) = self.poisoned.iter().find(|disk| self.vm.entry(disk).is_some()) {
            self.vm.health = Health::Failed;
            return error(ErrorKind::Uncertain, bad);
        }
        self.vm.health = Health::Settled;
        self.attached = self.vm.entries.iter().filter_map(|entry| entry.disk.clone()).collect();
        Ok(())
    }

    /// Runs the queue dry, checking each success against the truth.
    fn run(&mut self, mut tickets: Vec<Ticket>) -> BTreeMap<DiskId, Outcome> {
        let mut ended = BTreeMap::new();
        for _ in 0..300 {
            let round = self.decide(&mut tickets);
            for (&index, outcome) in &round.outcomes {
                let disk = &tickets[index].job.disk;
                match outcome {
                    Outcome::Attached(context) => {
                        assert!(self.attached.contains(disk));
                        assert_eq!(context[keys::LUN], self.vm.entry(disk).unwrap().lun.unwrap().to_string());
                    }
                    Outcome::Detached => assert!(!self.attached.contains(disk)),
                    Outcome::Failed(_) | Outcome::DetachMayLand(_) => {}
                }
                ended.insert(disk.clone(), outcome.clone());
            }
            if let Some(batch) = &round.batch {
                let result = self.update(&batch.update);
                note_result(&mut tickets, batch, result);
            }
            tickets.retain(|ticket| !ended.contains_key(&ticket.job.disk));
            if tickets.is_empty() {
                return ended;
            }
        }
        panic!("the queue does not run dry: {tickets:#?}");
    }
}

#[test]
fn attaches_and_detaches_share_an_update_and_take_the_lowest_luns_that_were_free_before_it() {
    let mut machine = Machine::with([0, 2]);
    machine.run(vec![attach(10), detach(0), attach(11)]);
    assert_eq!(machine.updates.len(), 1);
    assert_eq!(machine.updates[0].attach.iter().map(|attach| attach.lun.number()).collect::<Vec<_>>(), [1, 3]);
}

#[test]
fn the_last_slot_goes_to_the_primary_and_one_that_is_being_freed_is_waited_for() {
    let mut replica = attach(10);
    replica.job.priority = Priority::Upkeep;
    let ended = Machine { slots: 2, ..Machine::with([0, 1]) }.run(vec![replica, attach(11), detach(0)]);
    assert!(matches!(ended[&id(11)], Outcome::Attached(_)));
    assert!(matches!(&ended[&id(10)], Outcome::Failed(error) if error.code == Code::ResourceExhausted));
}

#[test]
fn work_that_is_already_done_needs_no_update() {
    let mut machine = Machine::with([0]);
    let ended = machine.run(vec![attach(0), detach(1)]);
    assert!(machine.updates.is_empty() && ended.values().all(|outcome| !matches!(outcome, Outcome::Failed(_))));
}

#[test]
fn a_busy_vm_gets_nothing_but_a_forced_detach() {
    let mut machine = Machine::with([0, 1]);
    machine.vm.health = Health::Busy;
    let mut tickets = vec![attach(10), attach(1), detach(0)];
    assert_eq!(machine.decide(&mut tickets), Round { wait: Some(Wait::vm_busy()), ..Round::default() });
    tickets[2] = job(0, Work::Detach { force: true });
    let update = machine.decide(&mut tickets).batch.unwrap().update;
    assert_eq!(
        update,
        Update { attach: vec![], detach: vec![Detach { disk: id(0), force: true }], deleted: Vec::new() }
    );
}

#[test]
fn a_replacement_vm_is_never_written_on_behalf_of_the_old_one() {
    let mut machine = Machine::with([0]);
    machine.vm.unique_id = "two".into();
    let outcomes = machine.decide(&mut [attach(10), detach(0)]).outcomes;
    assert!(matches!(&outcomes[&0], Outcome::Failed(error) if error.kind == ErrorKind::VmGone));
    assert_eq!(outcomes[&1], Outcome::Detached);
}

#[test]
fn a_detach_is_not_done_while_the_disk_names_the_vm_or_cannot_be_read() {
    let error = CloudError::new(ErrorKind::Retryable, Code::Unavailable, "no");
    for answer in [Ok(true), Err(error)] {
        let held = [(id(0), answer)].into();
        let round = decide(
            &mut [detach(0)],
            Facts { vm: None, held: &held, slots: None, reserved: &[], batch_size: 64, reapply: true },
        );
        assert!(matches!(round.outcomes[&0], Outcome::Failed(_)));
    }
}

#[test]
fn a_throttled_update_is_sent_again_and_a_conflict_only_a_few_times() {
    for (kind, sends) in
        [(ErrorKind::Throttled { retry_after: Duration::ZERO }, 20), (ErrorKind::Retryable, 3), (ErrorKind::Final, 1)]
    {
        let (machine, mut tickets) = (Machine::with([]), [attach(0)]);
        let sent = (0..20).map_while(|_| {
            let batch = machine.decide(&mut tickets).batch?;
            note_result(&mut tickets, &batch, Err(CloudError::new(kind, Code::Aborted, "no")));
            Some(())
        });
        assert_eq!(sent.count(), sends, "{kind:?}");
    }
}

#[test]
fn an_attach_that_was_applied_again_is_not_confirmed_during_another_update() {
    let mut machine = Machine::with([0]);
    let mut tickets = [attach(0)];
    machine.vm.health = Health::Failed;
    let again = machine.decide(&mut tickets).batch.unwrap();
    note_result(&mut tickets, &again, Ok(()));
    machine.vm.health = Health::Busy;
    assert!(machine.decide(&mut tickets).outcomes.is_empty());
    machine.vm.health = Health::Settled;
    assert!(matches!(machine.decide(&mut tickets).outcomes[&0], Outcome::Attached(_)));
}

#[test]
fn a_model_that_let_the_disk_go_does_not_vouch_for_another_leaders_failed_attach() {
    for seen_leaving in [true, false] {
        let mut machine = Machine::with([0]);
        machine.attached.clear();
        (machine.vm.health, machine.vm.entries[0].leaving) = (Health::Failed, seen_leaving);
        let mut tickets = [attach(0)];
        let again = machine.decide(&mut tickets).batch.unwrap();
        note_result(&mut tickets, &again, Ok(()));
        if !seen_leaving {
            assert!(Machine::with([]).decide(&mut tickets).outcomes.is_empty());
        }

        let mut machine = Machine::with([0]);
        machine.vm.health = Health::Failed;
        assert_eq!(machine.decide(&mut tickets).outcomes, BTreeMap::new(), "seen leaving: {seen_leaving}");
    }
}

#[test]
fn an_attach_finishes_a_half_done_detach_only_if_the_node_cannot_have_mounted_the_disk() {
    for never_used in [true, false] {
        let mut machine = Machine::with([0]);
        (machine.vm.health, machine.vm.entries[0].leaving) = (Health::Failed, true);
        let ended = machine.run(vec![if never_used { first_attach(0) } else { attach(0) }]);
        let updates = Vec::from_iter(machine.updates.iter().map(|it| (it.detach.len(), it.attach.len())));
        assert_eq!(updates, if never_used { vec![(1, 0), (0, 1)] } else { vec![] });
        assert_eq!(matches!(ended[&id(0)], Outcome::Attached(_)), never_used);
    }
}

#[test]
fn a_half_done_detach_that_cannot_be_finished_fails_in_the_clouds_words() {
    let (mut machine, mut tickets) = (Machine::with([0]), [first_attach(0)]);
    (machine.vm.health, machine.vm.entries[0].leaving) = (Health::Failed, true);
    while let Some(batch) = machine.decide(&mut tickets).batch {
        note_result(&mut tickets, &batch, Err(CloudError::new(ErrorKind::Uncertain, Code::Internal, "it is locked")));
    }
    let outcome = &machine.decide(&mut tickets).outcomes[&0];
    assert!(matches!(outcome, Outcome::Failed(error) if error.message == "it is locked"), "{outcome:?}");
}

#[test]
fn a_disk_that_may_be_mounted_is_not_taken_out_after_someones_detach_was_called_off() {
    let (mut machine, mut tickets) = (Machine::with([0]), [attach(0)]);
    (machine.vm.health, machine.vm.entries[0].leaving) = (Health::Busy, true);
    assert_eq!(machine.decide(&mut tickets).batch, None);
    // Each of our updates ends well, and is followed by another's that fails.
    (machine.vm.health, machine.vm.entries[0].leaving) = (Health::Failed, false);
    let ended = (0..20).any(|_| {
        let round = machine.decide(&mut tickets);
        if let Some(batch) = round.batch {
            assert_eq!(batch.update.detach, []);
            note_result(&mut tickets, &batch, Ok(()));
        }
        !round.outcomes.is_empty()
    });
    assert!(ended);
}

proptest! {
    #[test]
    fn one_bad_disk_fails_alone_and_is_not_left_in_the_model(
        present in prop::collection::btree_set(0..12_u8, 0..8),
        count in 1..9_u8,
        bad in 0..9_u8,
        poisoned: bool,
        names_culprit: bool,
    ) {
        let mut machine = Machine { names_culprit, ..Machine::with(present.clone()) };
        let bad = id(20 + bad % count);
        if poisoned { &mut machine.poisoned } else { &mut machine.refused }.insert(bad.clone());
        let leaving = present.iter().step_by(2).map(|number| detach(*number));
        let ended = machine.run((20..20 + count).map(attach).chain(leaving).collect());
        for (disk, outcome) in &ended {
            prop_assert_eq!(matches!(outcome, Outcome::Failed(_)), *disk == bad, "{}: {:?}", disk, outcome);
        }
        prop_assert!(machine.vm.entry(&bad).is_none());
        prop_assert!(present.iter().skip(1).step_by(2).all(|number| machine.attached.contains(&id(*number))));
    }
}
