//! The name and tags of a new disk or snapshot, with the templates that they may hold.

use std::collections::BTreeMap;

use diskmoor_types::{CloudError, SnapshotRequest, VolumeRequest};

use super::parameters::{Parameter, Parameters};
use crate::{models::DiskModel, resource::is_name};

/// The tag by which a disk is known to be a request's own. The upstream driver writes it too.
pub(super) const PV_TAG: &str = "kubernetes.io-created-for-pv-name";
/// The tag on a snapshot that has the handle of its disk. A copy in another region has no other trace of that.
pub(super) const SOURCE_TAG: &str = "source_volume_id";
pub(super) const CREATOR: (&str, &str) = ("k8s-azure-created-by", "kubernetes-azure-dd");

/// The tag that takes the place of [`PV_TAG`] where a class gives that one a value of its own.
const OWN_PV_TAG: &str = "diskmoor.io-created-for-pv-name";
const LONGEST_NAME: usize = 80;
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

/// What shows that a disk or a snapshot may be deleted.
#[derive(Clone, Copy)]
pub(super) enum Mark<'a> {
    /// It was made for the PersistentVolume of this name.
    MadeFor(&'a str),
    /// The upstream driver or diskmoor has made it.
    Driver,
}

impl Mark<'_> {
    pub(super) fn is_on(self, found: &DiskModel) -> bool {
        match self {
            Self::MadeFor(pv) => made_for(found) == Some(pv),
            Self::Driver => found.tag(CREATOR.0) == Some(CREATOR.1),
        }
    }
}

/// The name of the PersistentVolume that the disk was made for.
pub(super) fn made_for(found: &DiskModel) -> Option<&str> {
    found.tag(OWN_PV_TAG).or_else(|| found.tag(PV_TAG))
}

/// The name of a new disk. Where the class's template gives none that Azure takes, it is the PersistentVolume's.
pub(super) fn name(request: &VolumeRequest, parameters: &Parameters) -> String {
    let stated = parameters.get("diskName").map(|stated| expand(stated.value, &variables(request)));
    stated.and_then(|name| shortened(&name)).unwrap_or_else(|| valid_name(&request.pv))
}

/// The name that the upstream driver gives the disk, if it cuts a long one where [`name`] adds a digest.
pub(super) fn cut_name(request: &VolumeRequest, parameters: &Parameters) -> Option<String> {
    let whole = expand(parameters.get("diskName")?.value, &variables(request));
    shortened(whole.get(..LONGEST_NAME).filter(|_| whole.len() > LONGEST_NAME)?)
}

/// A name that Azure takes for a disk or a snapshot. It is always the same for one `name`, and differs between two.
pub(super) fn valid_name(name: &str) -> String {
    shortened(name).unwrap_or_else(|| format!("pvc-disk-dynamic-{}", digest(name)))
}

/// `name`, with a digest in place of its end if it is too long. Gives `None` if Azure refuses its characters.
fn shortened(name: &str) -> Option<String> {
    let name = match name.len() {
        0..=LONGEST_NAME => name.to_owned(),
        _ => {
            let digest = digest(name);
            format!("{}-{digest}", &name[..name.floor_char_boundary(LONGEST_NAME - 1 - digest.len())])
        }
    };
    let is_valid = is_name(&name)
        && !name.contains(['(', ')'])
        && name.starts_with(char::is_alphanumeric)
        && !name.ends_with(['.', '-']);
    is_valid.then_some(name)
}

fn digest(name: &str) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, name.as_bytes());
    digest.as_ref()[..6].iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(super) fn tags(request: &VolumeRequest, parameters: &Parameters) -> Result<Tags, CloudError> {
    let accelerated = parameters.is_true("writeAcceleratorEnabled");
    let ours = [
        CREATOR,
        ("kubernetes.io-created-for-pvc-name", &request.claim_name),
        ("kubernetes.io-created-for-pvc-namespace", &request.claim_namespace),
        (PV_TAG, &request.pv),
    ];
    let ours = ours.into_iter().chain(accelerated.then_some(("writeacceleratorenabled", "true")));
    let mut tags = merged(ours, parameters, &variables(request), &[OWN_PV_TAG])?;
    if find(&tags, PV_TAG) != Some(&request.pv) {
        tags.insert(OWN_PV_TAG.into(), request.pv.clone());
    }
    within_limit(tags, parameters)
}

pub(super) fn snapshot_tags(request: &SnapshotRequest, parameters: &Parameters) -> Result<Tags, CloudError> {
    let ours = [
        CREATOR,
        ("kubernetes.io-created-for-snapshot-name", &request.snapshot_name),
        ("kubernetes.io-created-for-snapshot-namespace", &request.snapshot_namespace),
        (SOURCE_TAG, &request.source),
    ];
    let ours = ours.into_iter().filter(|(_, value)| (1..=LONGEST_VALUE).contains(&value.chars().count()));
    within_limit(merged(ours, parameters, &[], &[CREATOR.0, SOURCE_TAG])?, parameters)
}

/// The class's tags win over `ours`, but cannot set the `reserved` keys.
fn merged<'a>(
    ours: impl Iterator<Item = (&'a str, &'a str)>,
    parameters: &Parameters,
    variables: &Variables,
    reserved: &[&str],
) -> Result<Tags, CloudError> {
    let mut tags = Tags::new();
    if let Some(stated) = parameters.get("tags") {
        let delimiter = parameters.get("tagValueDelimiter").map_or(",", |stated| stated.value);
        for pair in stated.value.split(delimiter) {
            let (key, value) = user_tag(pair, delimiter, variables, reserved, stated)?;
            tags.retain(|earlier, _| earlier.to_lowercase() != key.to_lowercase());
            tags.insert(key, value);
        }
    }
    for (key, value) in ours {
        if find(&tags, key).is_none() {
            tags.insert(key.to_owned(), value.to_owned());
        }
    }
    Ok(tags)
}

fn within_limit(tags: Tags, parameters: &Parameters) -> Result<Tags, CloudError> {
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
    let (key, value) = (key.trim(), expand(value.trim(), variables));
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

/// An unknown variable stays as it is.
fn expand(template: &str, variables: &Variables) -> String {
    variables.iter().fold(template.to_owned(), |text, (variable, value)| text.replace(variable, value))
}
