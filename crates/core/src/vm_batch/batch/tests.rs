use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use diskmoor_api::keys;
use diskmoor_types::{
    Attach, CloudError, Code, DataDisk, Detach, Disk, DiskId, ErrorKind, FailedDisk, Lun, Priority, ProvisioningState,
    Uid, Update, Vm, VmId,
};

use proptest::prelude::*;

use super::{decide, note_result};
use crate::{
    ops::{AttachmentAction, AttachmentOp, AttachmentResult},
    reason::Blocked,
    vm_batch::{BatchDecision, OpId, QueuedOp, VmFacts},
};

/// A VM that applies updates as Azure does: the model changes first, and one bad disk fails the whole update.
struct FakeVm {
    vm: Vm,
    attached: BTreeSet<DiskId>,
    slots: u32,
    /// Disks that are refused outright, and disks that are accepted and then fail.
    refused: BTreeSet<DiskId>,
    poisoned: BTreeSet<DiskId>,
    names_failed_disk: bool,
    updates: Vec<Update>,
}

fn id(number: u8) -> DiskId {
    DiskId::new(&format!("/disks/{number}"))
}

fn op(number: u8, action: AttachmentAction) -> QueuedOp {
    let (node, vm) = ("a".into(), VmId::new("/vms/a"));
    QueuedOp::new(
        OpId(0),
        Uid::default(),
        AttachmentOp {
            attempt: jiff::Timestamp::UNIX_EPOCH,
            disk: id(number),
            node,
            vm,
            unique_id: Some("one".into()),
            priority: Priority::Primary,
            action,
            publish_params: Default::default(),
            node_may_write: false,
        },
        Instant::now(),
    )
}

fn attach(number: u8) -> QueuedOp {
    let disk = Disk {
        id: id(number),
        attached_to: vec![],
        max_shares: 1,
        publish_context: BTreeMap::new(),
        backend_properties: BTreeMap::new(),
        copy_percent: None,
    };
    op(number, AttachmentAction::Attach { disk, context: BTreeMap::new(), unused: false })
}

/// The attach of a disk that the node cannot have mounted.
fn first_attach(number: u8) -> QueuedOp {
    let mut queued = attach(number);
    if let AttachmentAction::Attach { unused, .. } = &mut queued.op.action {
        *unused = true;
    }
    queued
}

fn detach(number: u8) -> QueuedOp {
    op(number, AttachmentAction::Detach { force: false })
}

#[test]
fn an_unanswered_detach_is_reported_as_one_that_may_land_unless_the_vm_shows_its_effect() {
    for (has_landed, may_land) in [(false, true), (true, false)] {
        let (mut fake, mut ops) = (FakeVm::with([0]), [detach(0)]);
        let batch = fake.decide(&mut ops).batch.unwrap();
        if has_landed {
            fake.update(&batch.update).unwrap();
        }
        note_result(&mut ops, &batch, Err(CloudError::new(ErrorKind::Uncertain, Code::Unavailable, "no answer")));
        let outcome = fake.decide(&mut ops).outcomes.remove(&0).unwrap();
        assert_eq!(matches!(ops[0].conclude(outcome), AttachmentResult::DetachMayLand(_)), may_land);
    }
}

impl FakeVm {
    /// Each disk is at the LUN of its number.
    fn with(disks: impl IntoIterator<Item = u8> + Clone) -> Self {
        let data_disks = disks
            .clone()
            .into_iter()
            .map(|n| DataDisk { disk: Some(id(n)), lun: Some(Lun::new(n)), leaving: false })
            .collect();
        Self {
            vm: Vm {
                id: VmId::new("/vms/a"),
                unique_id: "one".into(),
                provisioning_state: ProvisioningState::Succeeded,
                data_disks,
                size: None,
                deletion_unconfirmed: false,
                backend_properties: Default::default(),
            },
            attached: disks.into_iter().map(id).collect(),
            slots: 32,
            refused: BTreeSet::new(),
            poisoned: BTreeSet::new(),
            names_failed_disk: true,
            updates: Vec::new(),
        }
    }

    fn decide(&self, ops: &mut [QueuedOp]) -> BatchDecision {
        let asked = ops.iter().filter(|queued| queued.needs_holders(Some(&self.vm)));
        let held = asked.map(|queued| (queued.op.disk.clone(), Ok(self.attached.contains(&queued.op.disk)))).collect();
        decide(
            ops,
            VmFacts {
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
        let names_failed_disk = self.names_failed_disk;
        let error = |kind, disk: &DiskId| {
            let failed_disk = if names_failed_disk { FailedDisk::Named(disk.clone()) } else { FailedDisk::Unnamed };
            Err(CloudError::new(kind, Code::Internal, "no").with_failed_disk(failed_disk))
        };
        if let Some(bad) = update.attach.iter().find(|attach| self.refused.contains(&attach.disk.id)) {
            return error(ErrorKind::Final, &bad.disk.id);
        }
        for Attach { disk, lun, .. } in &update.attach {
            assert!(
                self.vm.data_disks.iter().all(|entry| entry.lun != Some(*lun)) && self.vm.data_disk(&disk.id).is_none()
            );
            self.vm.data_disks.push(DataDisk { disk: Some(disk.id.clone()), lun: Some(*lun), leaving: false });
        }
        assert!(self.vm.data_disks.len() <= self.slots as usize);
        self.vm.data_disks.retain(|entry| update.detach.iter().all(|detach| entry.disk.as_ref() != Some(&detach.disk)));
        if let Some(bad) = self.poisoned.iter().find(|disk| self.vm.data_disk(disk).is_some()) {
            self.vm.provisioning_state = ProvisioningState::Failed;
            return error(ErrorKind::Uncertain, bad);
        }
        self.vm.provisioning_state = ProvisioningState::Succeeded;
        self.attached = self.vm.data_disks.iter().filter_map(|entry| entry.disk.clone()).collect();
        Ok(())
    }

    /// Runs the queue dry, checking each success against the truth.
    fn run(&mut self, mut ops: Vec<QueuedOp>) -> BTreeMap<DiskId, AttachmentResult> {
        let mut ended = BTreeMap::new();
        for _ in 0..300 {
            let decision = self.decide(&mut ops);
            for (&index, outcome) in &decision.outcomes {
                let disk = &ops[index].op.disk;
                match outcome {
                    AttachmentResult::Attached(context) => {
                        assert!(self.attached.contains(disk));
                        assert_eq!(context[keys::LUN], self.vm.data_disk(disk).unwrap().lun.unwrap().to_string());
                    }
                    AttachmentResult::Detached => assert!(!self.attached.contains(disk)),
                    AttachmentResult::Failed(_) | AttachmentResult::DetachMayLand(_) => {}
                }
                ended.insert(disk.clone(), outcome.clone());
            }
            if let Some(batch) = &decision.batch {
                let result = self.update(&batch.update);
                note_result(&mut ops, batch, result);
            }
            ops.retain(|queued| !ended.contains_key(&queued.op.disk));
            if ops.is_empty() {
                return ended;
            }
        }
        panic!("the queue does not run dry: {ops:#?}");
    }
}

#[test]
fn attaches_and_detaches_share_an_update_and_take_the_lowest_luns_that_were_free_before_it() {
    let mut fake = FakeVm::with([0, 2]);
    fake.run(vec![attach(10), detach(0), attach(11)]);
    assert_eq!(fake.updates.len(), 1);
    assert_eq!(fake.updates[0].attach.iter().map(|attach| attach.lun.number()).collect::<Vec<_>>(), [1, 3]);
}

#[test]
fn the_last_slot_goes_to_the_primary_and_one_that_is_being_freed_is_waited_for() {
    let mut replica = attach(10);
    replica.op.priority = Priority::Background;
    let ended = FakeVm { slots: 2, ..FakeVm::with([0, 1]) }.run(vec![replica, attach(11), detach(0)]);
    assert!(matches!(ended[&id(11)], AttachmentResult::Attached(_)));
    assert!(matches!(&ended[&id(10)], AttachmentResult::Failed(error) if error.code == Code::ResourceExhausted));
}

#[test]
fn work_that_is_already_done_needs_no_update() {
    let mut fake = FakeVm::with([0]);
    let ended = fake.run(vec![attach(0), detach(1)]);
    assert!(fake.updates.is_empty() && ended.values().all(|outcome| !matches!(outcome, AttachmentResult::Failed(_))));
}

#[test]
fn a_busy_vm_gets_nothing_but_a_forced_detach() {
    let mut fake = FakeVm::with([0, 1]);
    fake.vm.provisioning_state = ProvisioningState::Updating;
    let mut ops = vec![attach(10), attach(1), detach(0)];
    assert_eq!(fake.decide(&mut ops), BatchDecision { blocked: Some(Blocked::vm_busy()), ..BatchDecision::default() });
    ops[2] = op(0, AttachmentAction::Detach { force: true });
    let update = fake.decide(&mut ops).batch.unwrap().update;
    assert_eq!(
        update,
        Update { attach: vec![], detach: vec![Detach { disk: id(0), force: true }], deleted: Vec::new() }
    );
}

#[test]
fn a_replacement_vm_is_never_written_on_behalf_of_the_old_one() {
    let mut fake = FakeVm::with([0]);
    fake.vm.unique_id = "two".into();
    let outcomes = fake.decide(&mut [attach(10), detach(0)]).outcomes;
    assert!(matches!(&outcomes[&0], AttachmentResult::Failed(error) if error.kind == ErrorKind::VmGone));
    assert_eq!(outcomes[&1], AttachmentResult::Detached);
}

#[test]
fn a_detach_is_not_done_while_the_disk_names_the_vm_or_cannot_be_read() {
    let error = CloudError::new(ErrorKind::Retryable, Code::Unavailable, "no");
    for answer in [Ok(true), Err(error)] {
        let held = [(id(0), answer)].into();
        let decision = decide(
            &mut [detach(0)],
            VmFacts { vm: None, held: &held, slots: None, reserved: &[], batch_size: 64, reapply: true },
        );
        assert!(matches!(decision.outcomes[&0], AttachmentResult::Failed(_)));
    }
}

#[test]
fn a_throttled_update_is_sent_again_and_a_conflict_only_a_few_times() {
    for (kind, sends) in
        [(ErrorKind::Throttled { retry_after: Duration::ZERO }, 20), (ErrorKind::Retryable, 3), (ErrorKind::Final, 1)]
    {
        let (fake, mut ops) = (FakeVm::with([]), [attach(0)]);
        let sent = (0..20).map_while(|_| {
            let batch = fake.decide(&mut ops).batch?;
            note_result(&mut ops, &batch, Err(CloudError::new(kind, Code::Aborted, "no")));
            Some(())
        });
        assert_eq!(sent.count(), sends, "{kind:?}");
    }
}

#[test]
fn an_attach_that_was_applied_again_is_not_confirmed_during_another_update() {
    let mut fake = FakeVm::with([0]);
    let mut ops = [attach(0)];
    fake.vm.provisioning_state = ProvisioningState::Failed;
    let again = fake.decide(&mut ops).batch.unwrap();
    note_result(&mut ops, &again, Ok(()));
    fake.vm.provisioning_state = ProvisioningState::Updating;
    assert!(fake.decide(&mut ops).outcomes.is_empty());
    fake.vm.provisioning_state = ProvisioningState::Succeeded;
    assert!(matches!(fake.decide(&mut ops).outcomes[&0], AttachmentResult::Attached(_)));
}

#[test]
fn a_model_that_let_the_disk_go_does_not_vouch_for_another_leaders_failed_attach() {
    for seen_leaving in [true, false] {
        let mut fake = FakeVm::with([0]);
        fake.attached.clear();
        (fake.vm.provisioning_state, fake.vm.data_disks[0].leaving) = (ProvisioningState::Failed, seen_leaving);
        let mut ops = [attach(0)];
        let again = fake.decide(&mut ops).batch.unwrap();
        note_result(&mut ops, &again, Ok(()));
        if !seen_leaving {
            assert!(FakeVm::with([]).decide(&mut ops).outcomes.is_empty());
        }

        let mut fake = FakeVm::with([0]);
        fake.vm.provisioning_state = ProvisioningState::Failed;
        assert_eq!(fake.decide(&mut ops).outcomes, BTreeMap::new(), "seen leaving: {seen_leaving}");
    }
}

#[test]
fn an_attach_finishes_a_half_done_detach_only_if_the_node_cannot_have_mounted_the_disk() {
    for never_used in [true, false] {
        let mut fake = FakeVm::with([0]);
        (fake.vm.provisioning_state, fake.vm.data_disks[0].leaving) = (ProvisioningState::Failed, true);
        let ended = fake.run(vec![if never_used { first_attach(0) } else { attach(0) }]);
        let updates = Vec::from_iter(fake.updates.iter().map(|it| (it.detach.len(), it.attach.len())));
        assert_eq!(updates, if never_used { vec![(1, 0), (0, 1)] } else { vec![] });
        assert_eq!(matches!(ended[&id(0)], AttachmentResult::Attached(_)), never_used);
    }
}

#[test]
fn a_half_done_detach_that_cannot_be_finished_fails_in_the_clouds_words() {
    let (mut fake, mut ops) = (FakeVm::with([0]), [first_attach(0)]);
    (fake.vm.provisioning_state, fake.vm.data_disks[0].leaving) = (ProvisioningState::Failed, true);
    while let Some(batch) = fake.decide(&mut ops).batch {
        note_result(&mut ops, &batch, Err(CloudError::new(ErrorKind::Uncertain, Code::Internal, "it is locked")));
    }
    let outcome = &fake.decide(&mut ops).outcomes[&0];
    assert!(matches!(outcome, AttachmentResult::Failed(error) if error.message == "it is locked"), "{outcome:?}");
}

#[test]
fn a_disk_that_may_be_mounted_is_not_taken_out_after_someones_detach_was_called_off() {
    let (mut fake, mut ops) = (FakeVm::with([0]), [attach(0)]);
    (fake.vm.provisioning_state, fake.vm.data_disks[0].leaving) = (ProvisioningState::Updating, true);
    assert_eq!(fake.decide(&mut ops).batch, None);
    // Each of our updates ends well, and is followed by another's that fails.
    (fake.vm.provisioning_state, fake.vm.data_disks[0].leaving) = (ProvisioningState::Failed, false);
    let ended = (0..20).any(|_| {
        let decision = fake.decide(&mut ops);
        if let Some(batch) = decision.batch {
            assert_eq!(batch.update.detach, []);
            note_result(&mut ops, &batch, Ok(()));
        }
        !decision.outcomes.is_empty()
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
        names_failed_disk: bool,
    ) {
        let mut fake = FakeVm { names_failed_disk, ..FakeVm::with(present.clone()) };
        let bad = id(20 + bad % count);
        if poisoned { &mut fake.poisoned } else { &mut fake.refused }.insert(bad.clone());
        let leaving = present.iter().step_by(2).map(|number| detach(*number));
        let ended = fake.run((20..20 + count).map(attach).chain(leaving).collect());
        for (disk, outcome) in &ended {
            prop_assert_eq!(matches!(outcome, AttachmentResult::Failed(_)), *disk == bad, "{}: {:?}", disk, outcome);
        }
        prop_assert!(fake.vm.data_disk(&bad).is_none());
        prop_assert!(present.iter().skip(1).step_by(2).all(|number| fake.attached.contains(&id(*number))));
    }
}
