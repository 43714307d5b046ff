//! Finds the labels, annotations and records that were meant for diskmoor and that it would never read.

use diskmoor_api::keys;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::meta::{OPTION_KEYS, lookup};

const DOMAIN: &str = "diskmoor.io";
/// How many letters of a misspelt word may differ from the right one.
const MOST_TYPOS: usize = 2;
/// The most mistakes that are reported for one object.
const MOST_MISTAKES: usize = 5;

const OPTION_KINDS: &[&str] = &["PersistentVolumeClaim", "PersistentVolume", "AzVolume", "Namespace", "StorageClass"];
/// The kinds on which the controller keeps notes of its own, under keys that users do not set.
const ANNOTATED_KINDS: &[&str] =
    &["AzVolume", "AzVolumeAttachment", "VolumeAttachment", "VolumeSnapshotContent", "Node"];

#[derive(Clone, Copy, PartialEq)]
enum Field {
    Annotation,
    Label,
}

impl Field {
    fn name(self) -> &'static str {
        if self == Self::Label { "label" } else { "annotation" }
    }
}

/// A key that users set, and where it is read.
#[derive(Clone, Copy)]
struct UserKey {
    key: &'static str,
    field: Field,
    kinds: &'static [&'static str],
}

fn user_keys() -> impl Iterator<Item = UserKey> {
    let options = OPTION_KEYS.map(|key| UserKey { key, field: Field::Annotation, kinds: OPTION_KINDS });
    options.into_iter().chain([
        UserKey { key: keys::FORCE_DETACH, field: Field::Annotation, kinds: &["AzVolumeAttachment"] },
        UserKey { key: keys::STEERING_LABEL, field: Field::Label, kinds: &["Pod"] },
    ])
}

/// The key that `name`, which is the part after the slash, is closest to.
fn closest(name: &str) -> Option<UserKey> {
    let typos = |known: &UserKey| strsim::damerau_levenshtein(&known.key[DOMAIN.len() + 1..], name);
    let length = DOMAIN.len() + 1 + name.chars().count();
    let candidates = user_keys().filter(|known| known.key.len().abs_diff(length) <= MOST_TYPOS);
    candidates.min_by_key(typos).filter(|known| typos(known) <= MOST_TYPOS)
}

/// A sentence with its correction for each of the object's keys that is misspelt, or is in the wrong place.
pub fn of_keys(kind: &str, object: &ObjectMeta) -> Vec<String> {
    let fields = [(Field::Annotation, &object.annotations), (Field::Label, &object.labels)];
    let keys = fields.into_iter().flat_map(|(field, map)| map.iter().flatten().map(move |(key, _)| (field, key)));
    keys.filter_map(|(field, key)| of_key(kind, field, key)).take(MOST_MISTAKES).collect()
}

fn of_key(kind: &str, field: Field, key: &str) -> Option<String> {
    let (domain, name) = key.split_once('/')?;
    let is_similar = || {
        domain.len().abs_diff(DOMAIN.len()) <= MOST_TYPOS && strsim::damerau_levenshtein(domain, DOMAIN) <= MOST_TYPOS
    };
    if !domain.starts_with('d') || !(domain.starts_with("diskmoor") || is_similar()) {
        return None;
    }
    let correction = match closest(&name.to_lowercase()) {
        Some(known) if !known.kinds.contains(&kind) => {
            let kinds = known.kinds.join(", ");
            format!("Set the {} {} on one of these kinds instead: {kinds}", known.field.name(), known.key)
        }
        Some(known) if (known.key, known.field) == (key, field) => return None,
        Some(known) => format!("Replace it with the {} {}", known.field.name(), known.key),
        // Users label their nodes and pods as they like, and `verify` keeps notes on its own objects.
        None if domain != DOMAIN || field == Field::Label || name.starts_with("verify") => return None,
        None if ANNOTATED_KINDS.contains(&kind) => return None,
        None => format!("Remove it, or use one of {}", OPTION_KEYS.join(", ")),
    };
    Some(format!("The {} {key} has no effect on this {kind}. {correction}.", field.name()))
}

/// The option that a StorageClass's parameter with this key, in lower case, was meant to set.
pub(super) fn option_meant_by_parameter(key: &str) -> Option<&'static str> {
    let known = match key.split_once('/') {
        Some((domain, name)) => closest(name).filter(|_| domain == DOMAIN),
        // Without the domain, max-shares is close to a real parameter.
        None => closest(key).filter(|known| known.key != keys::MAX_SHARES),
    };
    known.map(|known| known.key).filter(|key| OPTION_KEYS.contains(key))
}

/// A sentence with its correction if the controller of `driver`, whose records are in `namespace`, does not see a record
/// or an AzVolume that was meant for it. One without a driver's label is taken to be meant for it if `names_its_disk`.
pub fn of_place(object: &ObjectMeta, driver: &str, namespace: &str, names_its_disk: bool) -> Option<String> {
    let lacks_label = match lookup(&object.labels, keys::DRIVER_LABEL) {
        Some(label) if label == driver => false,
        None if driver == keys::AZURE_DRIVER => false,
        None if names_its_disk => true,
        _ => return None,
    };
    let label = format!("the label {}={driver}", keys::DRIVER_LABEL);
    let correction = match (object.namespace.as_deref() == Some(namespace), lacks_label) {
        (true, false) => return None,
        (true, true) => format!("Add {label}"),
        (false, false) => format!("Delete it, and create it in namespace {namespace}"),
        (false, true) => format!("Delete it, and create it in namespace {namespace} with {label}"),
    };
    Some(format!("The controller of driver {driver} ignores this object. {correction}."))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn annotation(kind: &str, key: &str) -> String {
        of_key(kind, Field::Annotation, key).unwrap_or_default()
    }

    #[test]
    fn a_misspelt_key_is_given_with_the_right_one() {
        let cases = [
            ("diskmoor.io/failovr", keys::FAILOVER),
            ("diskmoor.io/Failover", keys::FAILOVER),
            ("diskmor.io/failover", keys::FAILOVER),
            ("diskmoor/failover", keys::FAILOVER),
            ("diskmoor.com/fail-over", keys::FAILOVER),
            ("diskmoor.io/replica", keys::REPLICAS),
            ("diskmoor.io/replica-node", keys::REPLICA_NODES),
            ("diskmoor.io/maxShares", keys::MAX_SHARES),
        ];
        for (key, right) in cases {
            assert!(annotation("Namespace", key).ends_with(&format!("with the annotation {right}.")), "{key}");
        }
        assert!(annotation("StorageClass", "diskmoor.io/protect").contains("use one of diskmoor.io/replicas"));
    }

    #[test]
    fn a_key_in_the_wrong_place_is_given_with_the_right_place() {
        assert!(annotation("StatefulSet", keys::FAILOVER).contains("PersistentVolumeClaim"));
        assert!(annotation("PersistentVolumeClaim", keys::FORCE_DETACH).ends_with("AzVolumeAttachment."));
        assert!(annotation("Pod", keys::STEERING_LABEL).contains("with the label"));
        assert!(of_key("Namespace", Field::Label, keys::FAILOVER).unwrap().contains("with the annotation"));
        let meant = ["failover", "diskmoor.io/max-shares", "maxshares", "skuname"].map(option_meant_by_parameter);
        assert_eq!(meant, [Some(keys::FAILOVER), Some(keys::MAX_SHARES), None, None]);
    }

    #[test]
    fn right_keys_and_those_of_others_are_no_mistakes() {
        let cases = [
            ("Namespace", keys::FAILOVER),
            ("AzVolume", keys::VOLUME_ID),
            ("AzVolumeAttachment", keys::DRILL),
            ("Node", keys::HOLDS_REPLICAS),
            ("Deployment", "deployment.kubernetes.io/replicas"),
            ("PersistentVolume", "disk.csi.azure.com/replicas"),
        ];
        assert_eq!(cases.map(|(kind, key)| annotation(kind, key)), [""; 6]);
        assert_eq!(of_key("Node", Field::Label, "diskmoor.io/pool"), None);
    }
}
