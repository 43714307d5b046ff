//! The API server and the two controllers: every way in which one state leads to the next.

use std::{fmt::Debug, sync::Arc};

use diskmoor_api::{Role, keys};
use diskmoor_types::Uid;

use super::{
    Removed,
    bounds::{Bounds, EPOCHS, GENERATIONS, INCARNATIONS},
    catalogue::{Catalogue, ModelWrite, Object, role_edit},
    memory::Memory,
    oracle::{Oracle, Question},
    state::{
        ATTACHMENTS, CURRENT, Controller, DOOMED, EVERY_WATCH, Id, NODE_SLOTS, NONE, Op, RECORDS, SLOTS, State, VOLUME,
        node_bits, orphaned_op, watch_of,
    },
};
use crate::{
    objects::{ClaimRef, Kind},
    plan::Edit,
    planner::tests::reservations::{arm, armed},
    testing::{NODES, World},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Action {
    pub what: &'static str,
    pub next: State,
}

pub struct System {
    pub catalogue: Catalogue,
    pub oracle: Oracle,
    pub start: State,
    /// The writes of Kubernetes and of operators.
    pub publish: [Id; 3],
    pub delete: Id,
    pub promote: Id,
    pub demote: Id,
    memory: Memory,
    compare_and_swap: bool,
    actions: Vec<Action>,
}

impl System {
    /// The world from which a run starts.
    fn first_world(left: Bounds) -> World {
        if left.direct {
            let world = World::new(3);
            let mut world =
                arm(if left.armed { world.with_reservations() } else { world.with_plugins() }.direct(), "fast");
            world.publish("a");
            return world;
        }
        if left.armed {
            return armed("fast");
        }
        let mut world = World::new(3);
        if left.same_vm {
            world.node("c").vm = world.node("a").vm.clone();
        }
        let claim = ClaimRef { namespace: "ns".into(), name: "data".into(), uid: Uid::default() };
        Arc::make_mut(&mut world.disk.pvs[0]).claim = Some(claim);
        world.disk.pvc_options.insert(keys::FAILOVER.into(), "true".into());
        NODES[usize::from(left.cold)..2].iter().for_each(|node| world.request(node, Role::Replica));
        world.settle();
        world.publish("a");
        world.settle();
        if left.cold {
            world.unpublish("a");
            world.settle();
            world.publish("a");
        }
        world
    }

    pub fn new(left: Bounds, removed: Removed) -> Self {
        let mut world = Self::first_world(left);
        let mut catalogue = Catalogue::default();
        let mut objects = [NONE; SLOTS];
        objects[VOLUME] = catalogue.add(Object::Volume(world.disk.volumes[0].clone()), 0);
        for (slot, node) in RECORDS.zip(NODES) {
            objects[slot] = world.record(node).map_or(NONE, |it| catalogue.add(Object::Record(it.clone().into()), 0));
        }
        objects[ATTACHMENTS.start] = catalogue.add(Object::Attachment(world.disk.volume_attachments[0].clone()), 0);
        objects[NODE_SLOTS].fill(node_bits::FIRST | node_bits::READY);
        objects[NODE_SLOTS.start] |= node_bits::IN_USE;
        for (slot, node) in NODE_SLOTS.zip(NODES) {
            let request = world.record(node).and_then(|record| record.status.reservation.clone());
            if let Some(answered) = request.zip(world.plugins.get(node).and_then(|plugin| plugin.finding.clone())) {
                objects[slot] = node_bits::with_finding(objects[slot], catalogue.findings.number(answered));
            }
        }
        let start = State {
            objects,
            table: catalogue.tables.number(world.reservation.clone()),
            refused: if left.armed { 0b110 } else { 0 },
            queued: 0,
            series: [NONE; 3],
            created_counts: [0; SLOTS],
            controllers: [Controller::NEW; 2],
            holders: 0b010 | u8::from(!left.cold),
            mounts: u8::from(!left.cold),
            staged: [(!left.cold).then_some(1), None, None],
            forgotten: 0,
            released: [0; 3],
            pulled: false,
            orphaned_ops: 0,
            pod: Some(0),
            silent: None,
            left,
        };
        Self {
            memory: Memory::new(&mut world),
            oracle: Oracle::new(world, if let Removed::Safeguard(it) = removed { Some(it) } else { None }),
            start,
            publish: [0, 1, 2].map(|node| catalogue.add_publication(node)),
            delete: catalogue.add_write(ModelWrite::Edit(Edit::Delete(Kind::VolumeAttachment), None)),
            promote: catalogue.add_write(role_edit(Role::Primary)),
            demote: catalogue.add_write(role_edit(Role::Replica)),
            catalogue,
            compare_and_swap: removed != Removed::CompareAndSwap,
            actions: Vec::new(),
        }
    }

    pub fn actions(&mut self, state: &State) -> Vec<Action> {
        self.environment(state);
        self.controller(state, 0);
        if state.controllers[0] != state.controllers[1] {
            self.controller(state, 1);
        }
        std::mem::take(&mut self.actions)
    }

    fn controller(&mut self, state: &State, who: usize) {
        let me = &state.controllers[who];
        if !me.waiting {
            self.reconcile(state, who);
        }
        if me.delayed != [NONE; SLOTS] {
            for slot in (0..SLOTS).filter(|slot| me.delayed[*slot] != NONE) {
                let mut next = *state;
                next.controllers[who].delayed[slot] = NONE;
                self.land(&mut next, me.waiting.then_some(who), slot, me.delayed[slot]);
                next.controllers[who].waiting &= next.controllers[who].delayed != [NONE; SLOTS];
                self.offer("a delayed write arrives", state, next, me.waiting.then_some(who));
            }
        }
        if me.stalled != 0 {
            let mut next = *state;
            next.controllers[who].catch_up();
            self.offer("a controller's watches catch up", state, next, None);
        }
        let mut crashed = *state;
        for node in 0..3 {
            let Some(op) = me.ops[node].filter(|op| !op.ended) else { continue };
            let mut next = *state;
            next.carry_out(node, op.attach);
            next.controllers[who].ops[node] = Some(Op { ended: true, ..op });
            if !self.memory.observation_outlives_end {
                next.controllers[who].observation = NONE;
            }
            self.offer("the cloud ends an operation", state, next, None);
            crashed.orphaned_ops |= orphaned_op(node, op.attach);
        }
        if me.observation != NONE {
            let mut next = *state;
            next.controllers[who].observation = NONE;
            self.offer("a controller drops its read of the cloud", state, next, None);
        }
        if state.left.crashes > 0 {
            crashed.left.crashes -= 1;
            crashed.controllers[who] = Controller { delayed: me.delayed, ..Controller::NEW };
            self.offer("a controller crashes", state, crashed, None);
        }
    }

    /// Plans from the cache, and again after each read from the API server that a plan asks for.
    fn reconcile(&mut self, state: &State, who: usize) {
        let (mut now, mut fresh) = (*state, None);
        loop {
            let me = now.controllers[who];
            let (cache, ops, observation) = (me.cache(&now.objects), me.ops, me.observation);
            let question = Question { cache, ops, observation, holders: now.holders, fresh, silent: now.silent };
            let answer = self.oracle.ask(&mut self.catalogue, question);
            answer.plans.iter().for_each(|plan| self.send(&now, who, plan));
            for observation in answer.observations.iter().filter(|_| state.left.old_reads > 0) {
                let mut next = now;
                next.left.old_reads -= 1;
                next.controllers[who].observation = *observation;
                self.offer("a controller keeps a read of the cloud", state, next, None);
            }
            let Some(read) = answer.read.filter(|read| Some(*read) != fresh) else { break };
            fresh = Some(read);
            now.controllers[who].refresh(read.slots);
            self.forget_stored_results(&mut now, who);
        }
        self.offer("a controller reads afresh", state, now, None);
    }

    /// One of a plan's writes lands and the others fail, or all land, or all are delayed and then land in any order.
    fn send(&mut self, state: &State, who: usize, plan: &[(usize, Id)]) {
        let (me, mut sent) = (&state.controllers[who], *state);
        sent.left.stale_plans = state.left.stale_plans.map(|left| left - u8::from(me.stalled != 0));
        let (mut all, mut delayed) = (sent, sent);
        for &(slot, write) in plan {
            let write = if me.copies[slot] != CURRENT && self.can_lose(write) { DOOMED } else { write };
            delayed.controllers[who].delayed[slot] = write;
            let mut next = sent;
            self.land(&mut next, Some(who), slot, write);
            self.offer("a controller writes", state, next, Some(who));
            if plan.len() > 1 {
                self.land(&mut all, Some(who), slot, write);
            }
        }
        if plan.len() > 1 {
            self.offer("a controller writes a whole plan", state, all, Some(who));
        }
        if state.left.delays > 0 && me.delayed == [NONE; SLOTS] {
            delayed.left.delays -= 1;
            delayed.controllers[who].waiting = true;
            self.offer("a controller's writes are delayed", state, delayed, Some(who));
        }
    }

    fn can_lose(&self, write: Id) -> bool {
        self.compare_and_swap && write != NONE && write != DOOMED && !self.catalogue.creates(write)
    }

    /// Whoever waits for the reply learns how the object stands, and starts the operation of a write that was stored.
    pub fn land(&mut self, state: &mut State, sender: Option<usize>, slot: usize, write: Id) {
        let old = state.objects[slot];
        let stored = write != DOOMED && self.catalogue.creates(write) == (old == NONE);
        if stored && old == NONE {
            state.created_counts[slot] += 1;
            let new = self.catalogue.created(write, slot, state.created_counts[slot]);
            self.store(state, slot, new);
        } else if stored {
            let new = self.catalogue.changed(old, write);
            self.store(state, slot, new);
        }
        let Some(who) = sender else { return };
        state.controllers[who].copies[slot] = CURRENT;
        if stored && let Some((attach, incarnation)) = self.catalogue.op(write).zip(self.catalogue.incarnation(old)) {
            let node = slot - RECORDS.start;
            if !self.memory.observation_outlives_start {
                state.controllers[who].observation = NONE;
            }
            let earlier = state.controllers[who].ops[node].replace(Op { incarnation, attach, ended: false });
            state.orphaned_ops |= earlier.filter(|op| !op.ended).map_or(0, |op| orphaned_op(node, op.attach));
        }
    }

    pub fn store(&self, state: &mut State, slot: usize, new: Id) {
        let old = std::mem::replace(&mut state.objects[slot], new);
        for controller in state.controllers.iter_mut().filter(|_| old != new) {
            if controller.stalled >> slot & 1 == 1 && controller.copies[slot] == CURRENT {
                controller.copies[slot] = old;
            }
            if self.can_lose(controller.delayed[slot]) {
                controller.delayed[slot] = DOOMED;
            }
        }
    }

    /// Offers a step, and the same step as the first that a controller misses: on one watch, or on all of them.
    pub fn offer(&mut self, what: &'static str, before: &State, next: State, writer: Option<usize>) {
        if next == *before {
            return;
        }
        if next.objects != before.objects {
            let too_old = |slot| self.catalogue.record(slot).is_some_and(|it| it.meta.generation > GENERATIONS);
            if RECORDS.into_iter().any(|slot| next.created_counts[slot] > INCARNATIONS || too_old(next.objects[slot]))
                || self.catalogue.epoch(next.objects[VOLUME]) > EPOCHS
            {
                return;
            }
            for who in (0..2).filter(|who| next.left.stalls + next.left.blackouts > 0 && Some(*who) != writer) {
                let (mut missed, mut watches) = (next, 0);
                let me = &mut missed.controllers[who];
                for slot in (0..SLOTS).filter(|slot| next.objects[*slot] != before.objects[*slot]) {
                    if me.stalled >> slot & 1 == 0 {
                        me.copies[slot] = before.objects[slot];
                        watches |= watch_of(slot);
                    }
                }
                if watches != 0 && next.left.stalls > 0 {
                    let mut missed = missed;
                    missed.left.stalls -= 1;
                    missed.controllers[who].stalled |= watches;
                    self.push(what, missed);
                }
                if watches != 0 && next.left.blackouts > 0 {
                    missed.left.blackouts -= 1;
                    missed.controllers[who].stalled = EVERY_WATCH;
                    self.push(what, missed);
                }
            }
        }
        self.push(what, next);
    }

    fn push(&mut self, what: &'static str, mut next: State) {
        if next.left.stale_plans == Some(0) {
            next.controllers.iter_mut().for_each(Controller::catch_up);
        }
        self.forget_stored_results(&mut next, 0);
        self.forget_stored_results(&mut next, 1);
        if next.controllers[0] > next.controllers[1] {
            next.controllers.swap(0, 1);
        }
        self.actions.push(Action { what, next });
    }

    /// What a controller forgets as its cache changes.
    fn forget_stored_results(&mut self, state: &mut State, who: usize) {
        let me = &mut state.controllers[who];
        let cache = me.cache(&state.objects);
        for node in 0..3 {
            let id = cache[RECORDS.start + node];
            if let Some(Op { incarnation, ended: true, .. }) = me.ops[node] {
                let record = self.catalogue.record(id).filter(|_| self.catalogue.incarnation(id) == Some(incarnation));
                if !record.is_some_and(|record| self.memory.keeps_result(id, record)) {
                    me.ops[node] = None;
                }
            }
        }
    }

    pub fn is_primary(&self, record: Id) -> bool {
        self.catalogue.record(record).is_some_and(|record| record.effective_role() == Some(Role::Primary))
    }
}
