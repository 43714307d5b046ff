//! What happens while faults are injected. Each action gives `None` if there is nothing that it could be done to.

mod faults;
mod nodes;
mod operator;
mod repairs;
mod restore;
mod workload;

use fastrand::Rng;

pub(crate) use self::nodes::vm_of;
use crate::world::{Shared, World, trace};

pub(crate) const FAULT: &str = "fault";

/// An action's name, its weight, and what it does.
type Action = (&'static str, u8, fn(&mut World, &Shared) -> Option<()>);

/// The groups of actions, each with the chance that a seed has one of its actions.
const GROUPS: [(&str, f32, &[Action]); 5] = [
    ("workload", 0.7, workload::ACTIONS),
    ("operator", 0.25, operator::ACTIONS),
    (FAULT, 0.4, faults::ACTIONS),
    (FAULT, 0.4, nodes::ACTIONS),
    (FAULT, 0.25, restore::ACTIONS),
];

pub(crate) fn names() -> impl Iterator<Item = (&'static str, &'static str)> {
    GROUPS.into_iter().flat_map(|(group, _, actions)| actions.iter().map(move |(name, ..)| (group, *name)))
}

/// The name of every action.
pub fn action_names() -> impl Iterator<Item = &'static str> {
    names().map(|(_, name)| name)
}

pub(crate) struct ActionSet {
    /// One seed's actions, each as often as its weight says.
    actions: Vec<Action>,
    /// The actions that had nothing to act on. They get more chances, or the ones that need a rare state would hardly
    /// happen.
    put_off: Vec<Action>,
}

impl ActionSet {
    pub(crate) fn draw(rng: &mut Rng) -> Self {
        let all =
            GROUPS.into_iter().flat_map(|(_, chance, actions)| actions.iter().map(move |action| (chance, action)));
        let chosen = all.filter(|(chance, _)| rng.f32() < *chance);
        let actions = chosen.flat_map(|(_, action)| std::iter::repeat_n(*action, action.1.into())).collect();
        Self { actions, put_off: Vec::new() }
    }

    /// Makes the actions with these names about a third of all that are drawn.
    pub(crate) fn favour(&mut self, names: &[&str]) {
        let favoured = Self::of(names).actions;
        let count = favoured.len().max(self.actions.len() / 2);
        self.actions.extend(favoured.into_iter().cycle().take(count));
    }

    /// The set that has only the actions with these names.
    pub(crate) fn of(names: &[&str]) -> Self {
        let all = GROUPS.into_iter().flat_map(|(.., actions)| actions);
        Self { actions: all.filter(|(name, ..)| names.contains(name)).copied().collect(), put_off: Vec::new() }
    }

    pub(crate) fn perform(&mut self, world: &mut World, shared: &Shared) {
        let drawn = world.pick(&self.actions).copied();
        self.put_off.retain(|(name, ..)| drawn.is_none_or(|drawn| drawn.0 != *name));
        self.put_off.extend(drawn);
        if let Some(done) = self.put_off.iter().position(|action| attempt(action, world, shared)) {
            self.put_off.remove(done);
        }
    }
}

fn attempt(&(name, _, action): &Action, world: &mut World, shared: &Shared) -> bool {
    let length = world.trace.as_ref().map_or(0, String::len);
    trace!(world, "== {name}");
    let done = action(world, shared).is_some();
    if done {
        *world.coverage.events.entry(name).or_default() += 1;
        world.changed.notify_one();
    } else if let Some(trace) = &mut world.trace {
        trace.truncate(length);
    }
    done
}
