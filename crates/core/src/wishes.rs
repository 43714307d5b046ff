//! What users ask for in annotations: each key on the claim, else the PersistentVolume, else the AzVolume. The
//! key for failover is last read from the StorageClass.

use std::collections::BTreeSet;

use diskmoor_api::keys;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::{
    selector::Selector,
    view::{Attributes, View},
};

const KEYS: [&str; 4] = [keys::REPLICAS, keys::REPLICA_NODES, keys::REPLICA_NODE_SELECTOR, keys::FAILOVER];
const DEFAULT_COUNT: &str = "maxMountReplicaCount";
/// Annotations can be 256 KiB, and these are kept in memory and quoted in events.
const LONGEST: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    /// `None` where a list of nodes stands in for it.
    count: Option<u32>,
    pub nodes: Option<BTreeSet<String>>,
    pub selector: Option<Selector>,
}

impl Request {
    /// The Primary's node cannot also have a replica, so it does not count in a list.
    pub fn count(&self, primary: Option<&str>) -> u32 {
        let listed = self.nodes.iter().flatten().filter(|node| Some(node.as_str()) != primary);
        self.count.unwrap_or(listed.count() as u32)
    }
}

/// Those of an object's annotations that are wishes. One that is too long keeps enough to be known as such.
pub fn among(object: &ObjectMeta) -> Attributes {
    let wishes = object.annotations.iter().flatten().filter(|(key, _)| KEYS.contains(&key.as_str()));
    wishes.map(|(key, value)| (key.clone(), value[..value.ceil_char_boundary(LONGEST + 1)].into())).collect()
}

fn of_classes(view: &View) -> impl Iterator<Item = &Attributes> {
    view.classes.values().map(|class| &class.wishes)
}

fn wish<'a>(view: &'a View, key: &str) -> Result<Option<&'a str>, String> {
    let pvs = view.pvs.iter().map(|pv| &pv.wishes);
    let places = [&view.wishes].into_iter().chain(pvs).chain(view.volumes.iter().map(|volume| &volume.wishes));
    first_value(places.chain(of_classes(view).filter(|_| key == keys::FAILOVER)), key)
}

fn first_value<'a>(places: impl Iterator<Item = &'a Attributes>, key: &str) -> Result<Option<&'a str>, String> {
    match places.filter_map(|wishes| wishes.get(key)).find(|value| !value.trim().is_empty()) {
        Some(value) if value.len() > LONGEST => Err(format!("{key} is longer than {LONGEST} bytes; shorten it")),
        value => Ok(value.map(|value| value.trim())),
    }
}

/// The error names the value and the remedy.
pub fn replicas(view: &View) -> Result<Option<Request>, String> {
    let number = |key: &str, text: &str| {
        text.trim().parse::<u32>().map_err(|_| format!("{key} is {text:?}; write a whole number, such as \"2\""))
    };
    let nodes = wish(view, keys::REPLICA_NODES)?.map(|list| {
        let names = list.split(|c: char| c == ',' || c.is_whitespace()).filter(|name| !name.is_empty());
        names.map(str::to_lowercase).collect()
    });
    let selector = wish(view, keys::REPLICA_NODE_SELECTOR)?.map(Selector::parse).transpose().map_err(|part| {
        format!("{} has {part:?}; write a label selector, such as \"pool=db\"", keys::REPLICA_NODE_SELECTOR)
    })?;
    let mut attributes = view.sources().flat_map(|source| &source.attributes);
    let count = match (wish(view, keys::REPLICAS)?, attributes.find(|(key, _)| key.eq_ignore_ascii_case(DEFAULT_COUNT)))
    {
        (Some(text), _) => Some(number(keys::REPLICAS, text)?),
        _ if nodes.is_some() => None,
        (None, Some((key, text))) => Some(number(key, text)?),
        (None, None) => view.volumes.iter().map(|volume| volume.replica_count).find(|count| *count > 0),
    };
    let count = count.or((selector.is_some() && nodes.is_none()).then_some(1));
    Ok((count.is_some() || nodes.is_some()).then_some(Request { count, nodes, selector }))
}

pub fn failover(view: &View) -> Result<bool, String> {
    match wish(view, keys::FAILOVER)? {
        Some(text) if is_true(text) => Ok(true),
        Some(text) if !text.eq_ignore_ascii_case("false") => {
            Err(format!("{} is {text:?}; write \"true\" or \"false\"", keys::FAILOVER))
        }
        _ => Ok(false),
    }
}

/// Whether a failover of this disk may stop a VM, with everyone's pods on it. A tenant can edit a claim, so only the
/// PersistentVolume, else the StorageClass, can allow that.
pub fn allows_power_off(view: &View) -> bool {
    let places = view.pvs.iter().map(|pv| &pv.wishes).chain(of_classes(view));
    first_value(places, keys::FAILOVER).is_ok_and(|value| value.is_some_and(is_true))
}

pub(crate) fn is_true(value: &str) -> bool {
    value.trim().eq_ignore_ascii_case("true")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{ids::DiskId, view::Subject};

    proptest! {
        #[test]
        fn any_annotation_is_understood_or_refused_by_its_key_and_little_of_it_is_kept(
            key in prop::sample::select(&KEYS[..]),
            text in "( |,|=|!|\\(|\\)| in | notin |-|é|0|7|99999999999|true|pool){0,8}",
            times in prop::sample::select(&[1, 1, 1, 5000][..]),
        ) {
            let object = ObjectMeta { annotations: Some([(key.into(), text.repeat(times))].into()), ..Default::default() };
            let view = View { wishes: among(&object), ..View::new(Subject::Disk(DiskId::new("d"))) };
            prop_assert!(view.wishes[key].len() <= LONGEST + 4);
            for error in [replicas(&view).err(), failover(&view).err()].into_iter().flatten() {
                prop_assert!(error.starts_with(key), "{error}");
            }
            prop_assert!(failover(&view) != Ok(true) || view.wishes[keys::FAILOVER].trim() == "true");
        }
    }
}
