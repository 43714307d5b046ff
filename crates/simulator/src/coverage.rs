//! How often each action, fault and edge of the state table was reached.

use std::{collections::BTreeMap, fmt, ops::AddAssign, time::Duration};

use diskmoor_api::{State, TABLE};

use crate::{actions, fault_rates::Fault};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Coverage {
    pub(crate) events: BTreeMap<&'static str, u64>,
    pub(crate) edges: BTreeMap<(Option<State>, State), u64>,
    /// Writes to Kubernetes and changes in the cloud, each of which was checked.
    pub steps: u64,
    pub virtual_time: Duration,
}

impl Coverage {
    /// Everything that can be counted, by group.
    pub fn rows(&self) -> Vec<(&'static str, String, u64)> {
        let count = |name: &str| self.events.get(name).copied().unwrap_or_default();
        let named = actions::names().chain(Fault::ALL.map(|fault| (actions::FAULT, fault.name())));
        let edges = TABLE.iter().map(|edge| {
            let from = edge.from.map_or("(none)".into(), |state| state.to_string());
            ("edge", format!("{from} -> {}", edge.to), self.edges.get(&(edge.from, edge.to)).copied().unwrap_or(0))
        });
        named.map(|(group, name)| (group, name.into(), count(name))).chain(edges).collect()
    }
}

impl AddAssign for Coverage {
    fn add_assign(&mut self, other: Self) {
        other.events.into_iter().for_each(|(name, count)| *self.events.entry(name).or_default() += count);
        other.edges.into_iter().for_each(|(edge, count)| *self.edges.entry(edge).or_default() += count);
        self.steps += other.steps;
        self.virtual_time += other.virtual_time;
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.rows().iter().try_for_each(|(group, name, count)| writeln!(f, "{count:>10}  {group:<9} {name}"))
    }
}
