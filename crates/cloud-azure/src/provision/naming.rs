//! The name and tags of a new disk or snapshot, with the templates that they may hold.

use std::collections::BTreeMap;

use diskmoor_types::{CloudError, SnapshotRequest, VolumeRequest};

use super::parameters::{Parameter, Parameters, invalid};

/// The tag by which a disk is known to be a request's own. The upstream driver writes it too.
pub(super) const PV_TAG: &str = "kubernetes.io-created-for-pv-name";
/// The tag on a snapshot that has the handle of its disk. A copy in another region has no other trace of that.
pub(super) const SOURCE_TAG: &str = "source_volume_id";
pub(super) const CREATOR: (&str, &str) = ("k8s-azure-created-by", "kubernetes-azure-dd");

pub(super) const NAME_RULE: &str = "a disk's name has 1 to 80 letters, digits and _.-, begins with a letter or digit, and does \
                         not end in . or -";
const MOST_TAGS: usize = 50;
const LONGEST_VALUE: usize = 256;

type Tags = BTreeMap<String, String>;

/// What templates may hold, each with its value.
type Variables<'a> = [(&'static str, &'a str)];

fn variables(request: &VolumeRequest) -> [(&'static str, &str); 3] {
    [
        ("${pvc.metadata.name}", &request.claim_name),
        ("${pvc.metadata.namespace}", &request.claim_namespace),
        ("${pv.metadata.name}", &request.pv),
    ]
}

/// Whether `name` may be that of a disk or a snapshot.
pub(super) fn is_valid(name: &str) -> bool {
    name.len() <= 80
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && !name.ends_with(['.', '-'])
}

pub(super) fn name(request: &VolumeRequest, parameters: &Parameters) -> Result<String, CloudError> {
    let stated = parameters.get("diskName");
    let name =
        stated.map_or_else(|| Ok(request.pv.clone()), |stated| expand(stated.value, &variables(request), stated))?;
    match stated {
        _ if is_valid(&name) => Ok(name),
        Some(stated) => Err(stated.refuse(format_args!("that gives {name:?}, but {NAME_RULE}"))),
        None => Err(invalid(format!("the volume's name {name:?} cannot be a disk's: {NAME_RULE}"))),
    }
}

pub(super) fn tags(request: &VolumeRequest, parameters: &Parameters) -> Result<Tags, CloudError> {
    let accelerated = parameters.flag("writeAcceleratorEnabled")?;
    let ours = [
        CREATOR,
        ("kubernetes.io-created-for-pvc-name", &request.claim_name),
        ("kubernetes.io-created-for-pvc-namespace", &request.claim_namespace),
        (PV_TAG, &request.pv),
    ];
    let ours = ours.into_iter().chain(accelerated.then_some(("writeacceleratorenabled", "true")));
    with_users_tags(ours, parameters, &variables(request), &[PV_TAG])
}

pub(super) fn snapshot_tags(request: &SnapshotRequest, parameters: &Parameters) -> Result<Tags, CloudError> {
    let ours = [
        CREATOR,
        ("kubernetes.io-created-for-snapshot-name", &request.snapshot_name),
        ("kubernetes.io-created-for-snapshot-namespace", &request.snapshot_namespace),
        (SOURCE_TAG, &request.source),
    ];
    let ours = ours.into_iter().filter(|(_, value)| (1..=LONGEST_VALUE).contains(&value.chars().count()));
    with_users_tags(ours, parameters, &[], &[CREATOR.0, SOURCE_TAG])
}

/// The class's tags win over `ours`, but cannot set the `reserved` keys.
fn with_users_tags<'a>(
    ours: impl Iterator<Item = (&'a str, &'a str)>,
    parameters: &Parameters,
    variables: &Variables,
    reserved: &[&str],
) -> Result<Tags, CloudError> {
    let mut tags = BTreeMap::new();
    if let Some(stated) = parameters.get("tags") {
        let delimiter = parameters.get("tagValueDelimiter").map_or(",", |stated| stated.value);
        for pair in stated.value.split(delimiter) {
            let (key, value) = user_tag(pair, delimiter, variables, reserved, stated)?;
            match find(&tags, &key) {
                Some(other) if other != value => return Err(stated.refuse(format_args!("it sets {key} twice"))),
                Some(_) => {}
                None => {
                    tags.insert(key, value);
                }
            }
        }
    }
    for (key, value) in ours {
        if find(&tags, key).is_none() {
            tags.insert(key.to_owned(), value.to_owned());
        }
    }
    if tags.len() > MOST_TAGS {
        parameters.forbid(
            "tags",
            format_args!("with diskmoor's own that is {} tags; Azure allows {MOST_TAGS}", tags.len()),
        )?;
    }
    Ok(tags)
}

/// Azure ignores the case of a tag's key.
fn find<'a>(tags: &'a Tags, key: &str) -> Option<&'a str> {
    tags.iter().find(|(other, _)| other.to_lowercase() == key.to_lowercase()).map(|(_, value)| value.as_str())
}

fn user_tag(
    pair: &str,
    delimiter: &str,
    variables: &Variables,
    reserved: &[&str],
    stated: Parameter,
) -> Result<(String, String), CloudError> {
    let Some((key, value)) = pair.split_once('=').filter(|(key, _)| !key.trim().is_empty()) else {
        return Err(stated.refuse(format_args!("{pair:?} is no tag; the form is key=value{delimiter}key=value")));
    };
    let (key, value) = (key.trim(), expand(value.trim(), variables, stated)?);
    let problem = if reserved.contains(&key.to_lowercase().as_str()) {
        "is reserved: diskmoor knows its own disks and snapshots by it"
    } else if key.contains(['<', '>', '%', '&', '?', '\\', '/']) || key.chars().count() > 512 {
        "is not valid: a key has at most 512 characters, and none of <>%&?\\/"
    } else if value.chars().count() > LONGEST_VALUE {
        "has a value of more than 256 characters"
    } else {
        return Ok((key.to_owned(), value));
    };
    Err(stated.refuse(format_args!("the tag {key} {problem}")))
}

fn expand(template: &str, variables: &Variables, stated: Parameter) -> Result<String, CloudError> {
    let text = variables.iter().fold(template.to_owned(), |text, (variable, value)| text.replace(variable, value));
    if text.contains("${") && !variables.is_empty() {
        let names: Vec<_> = variables.iter().map(|(name, _)| *name).collect();
        return Err(stated.refuse(format_args!("the only variables are {}", names.join(", "))));
    }
    Ok(text)
}
