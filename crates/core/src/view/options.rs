//! A volume's options, which users set in annotations. Each is read from the claim, else the PersistentVolume, the AzVolume,
//! the Namespace or the StorageClass. For every option, `"false"` and `"0"` opt out.

use std::{collections::BTreeSet, fmt};

use diskmoor_api::keys;
use diskmoor_types::Attributes;

use super::DiskObjects;
use crate::{
    objects::{LONGEST_OPTION, OPTION_KEYS},
    ops::ShareRequest,
    selector::{InvalidSelector, Selector},
};

const DEFAULT_COUNT: &str = "maxMountReplicaCount";

/// An option that cannot be read. It names the key, the object that has it, and the remedy.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{key} of {object} {fault}; {}", fault.remedy())]
pub struct OptionError {
    pub key: String,
    pub object: String,
    pub fault: OptionFault,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum OptionFault {
    #[error("is longer than {LONGEST_OPTION} bytes")]
    TooLong,
    #[error("is {0:?}")]
    NotANumber(String),
    #[error("has {0:?}")]
    NotASelector(String),
    #[error("is {0:?}")]
    NotAFailoverMode(String),
}

impl OptionFault {
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::TooLong => "shorten it",
            Self::NotANumber(_) => "write a whole number, such as \"2\"",
            Self::NotASelector(_) => "write a label selector, such as \"pool=db\"",
            Self::NotAFailoverMode(_) => "write \"true\", \"fast\", \"observe\" or \"false\"",
        }
    }
}

/// An object that can set a volume's options.
#[derive(Clone, Copy)]
enum Source<'a> {
    Claim(&'a DiskObjects),
    /// The Namespace of this disk's claim.
    Namespace(&'a DiskObjects),
    /// A kind and a name.
    Named(&'a str, &'a str),
}

impl fmt::Display for Source<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Claim(disk) => write!(f, "claim {}", disk.name()),
            Self::Namespace(disk) => write!(f, "Namespace {}", disk.claim().map_or("", |claim| &claim.namespace)),
            Self::Named(kind, name) => write!(f, "{kind} {name}"),
        }
    }
}

/// An option as one object has it.
#[derive(Clone, Copy)]
struct Setting<'a> {
    key: &'a str,
    text: &'a str,
    source: Source<'a>,
}

impl Setting<'_> {
    fn error(self, fault: OptionFault) -> OptionError {
        OptionError { key: self.key.into(), object: self.source.to_string(), fault }
    }

    fn opts_out(self) -> bool {
        self.text == "0" || self.text.eq_ignore_ascii_case("false")
    }

    fn number(self) -> Result<u32, OptionError> {
        let error = |_| self.error(OptionFault::NotANumber(self.text.into()));
        if self.opts_out() { Ok(0) } else { self.text.trim().parse().map_err(error) }
    }

    fn selector(self) -> Result<Selector, OptionError> {
        Selector::parse(self.text).map_err(|InvalidSelector(part)| self.error(OptionFault::NotASelector(part)))
    }

    fn failover_mode(self) -> Result<FailoverMode, OptionError> {
        match self.text.to_lowercase().as_str() {
            "true" => Ok(FailoverMode::On),
            "fast" => Ok(FailoverMode::Fast),
            "observe" => Ok(FailoverMode::Observe),
            _ if self.opts_out() => Ok(FailoverMode::Off),
            _ => Err(self.error(OptionFault::NotAFailoverMode(self.text.into()))),
        }
    }

    fn asks_for_fence(self) -> bool {
        self.failover_mode().is_ok_and(FailoverMode::fences)
    }
}

/// How many replicas a volume asks for, and where.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReplicaRequest {
    /// The number of replicas, or `None` where a list of nodes stands in for it.
    count: Option<u32>,
    pub nodes: Option<BTreeSet<String>>,
    pub selector: Option<Selector>,
}

impl ReplicaRequest {
    /// The number of replicas. The Primary's node cannot also have a replica, so it does not count in a list of nodes.
    pub fn count(&self, primary: Option<&str>) -> u32 {
        let listed = self.nodes.iter().flatten().filter(|node| Some(node.as_str()) != primary);
        self.count.unwrap_or(listed.count() as u32)
    }
}

fn of_classes(disk: &DiskObjects) -> impl Iterator<Item = (Source<'_>, &Attributes)> {
    disk.classes.iter().map(|(name, class)| (Source::Named("StorageClass", name), &class.options))
}

fn of_pvs(disk: &DiskObjects) -> impl Iterator<Item = (Source<'_>, &Attributes)> {
    disk.pvs.iter().map(|pv| (Source::Named("PersistentVolume", &pv.meta.name), &pv.options))
}

/// The options that are set on the volume's own objects.
fn of_volume(disk: &DiskObjects) -> impl Iterator<Item = (Source<'_>, &Attributes)> {
    let volumes = disk.volumes.iter().map(|volume| (Source::Named("AzVolume", &volume.meta.name), &volume.options));
    [(Source::Claim(disk), &disk.pvc_options)].into_iter().chain(of_pvs(disk)).chain(volumes)
}

fn option<'a>(disk: &'a DiskObjects, key: &'static str) -> Result<Option<Setting<'a>>, OptionError> {
    // A Namespace or a class is meant for all of its volumes, and a multi-node volume has no use for replicas or for more shares.
    let applies = key == keys::FAILOVER || !disk.is_multi_node();
    let namespace = disk.namespace_options.as_deref().map(|options| (Source::Namespace(disk), options));
    let inherited = namespace.into_iter().chain(of_classes(disk)).filter(|_| applies);
    first_setting(of_volume(disk).chain(inherited), key)
}

fn first_setting<'a>(
    sources: impl Iterator<Item = (Source<'a>, &'a Attributes)>,
    key: &'static str,
) -> Result<Option<Setting<'a>>, OptionError> {
    let mut settings = sources.filter_map(|(source, options)| Some(Setting { key, text: options.get(key)?, source }));
    match settings.find(|setting| !setting.text.trim().is_empty()) {
        Some(setting) if setting.text.len() > LONGEST_OPTION => Err(setting.error(OptionFault::TooLong)),
        setting => Ok(setting.map(|setting| Setting { text: setting.text.trim(), ..setting })),
    }
}

/// The replicas that the volume asks for, if any.
pub fn replicas(disk: &DiskObjects) -> Result<Option<ReplicaRequest>, OptionError> {
    let nodes = option(disk, keys::REPLICA_NODES)?.filter(|it| !it.opts_out()).map(|list| {
        let names = list.text.split(|c: char| c == ',' || c.is_whitespace()).filter(|name| !name.is_empty());
        names.map(str::to_lowercase).collect()
    });
    let selector = option(disk, keys::REPLICA_NODE_SELECTOR)?.filter(|it| !it.opts_out());
    let selector = selector.map(Setting::selector).transpose()?;
    let mut attributes = disk.sources().flat_map(|source| &source.attributes);
    let count =
        match (option(disk, keys::REPLICAS)?, attributes.find(|(key, _)| key.eq_ignore_ascii_case(DEFAULT_COUNT))) {
            (Some(setting), _) => Some(setting.number()?),
            _ if nodes.is_some() => None,
            (None, Some((key, text))) => {
                let source =
                    disk.pvs.first().map_or(Source::Claim(disk), |pv| Source::Named("PersistentVolume", &pv.meta.name));
                Some(Setting { key, text, source }.number()?)
            }
            (None, None) => disk.volumes.iter().map(|volume| volume.replica_count).find(|count| *count > 0),
        };
    let count = count.or((selector.is_some() && nodes.is_none()).then_some(1));
    Ok((count.is_some() || nodes.is_some()).then_some(ReplicaRequest { count, nodes, selector }))
}

/// Whether the volume asks for at least one replica.
pub fn wants_replicas(disk: &DiskObjects) -> bool {
    replicas(disk).is_ok_and(|request| request.is_some_and(|request| request.count(None) > 0))
}

pub fn max_shares(disk: &DiskObjects) -> Result<Option<ShareRequest>, OptionError> {
    let Some(setting) = option(disk, keys::MAX_SHARES)? else { return Ok(None) };
    let (shares, may_lower) = (setting.number()?, first_setting(of_volume(disk), keys::MAX_SHARES)?.is_some());
    Ok((shares > u32::from(!may_lower)).then_some(ShareRequest { shares, may_lower }))
}

/// What a volume asks to have done when its node is lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailoverMode {
    Off,
    /// Nothing but an event that says when the node would have been fenced.
    Observe,
    On,
    /// As `On`, and for an armed disk after a few seconds in which two observers' probes get no answer.
    Fast,
}

impl FailoverMode {
    /// The option's value for this mode.
    pub fn name(self) -> &'static str {
        match self {
            Self::Off => "false",
            Self::Observe => "observe",
            Self::On => "true",
            Self::Fast => "fast",
        }
    }

    pub fn fences(self) -> bool {
        matches!(self, Self::On | Self::Fast)
    }
}

pub fn failover_mode(disk: &DiskObjects) -> Result<FailoverMode, OptionError> {
    option(disk, keys::FAILOVER)?.map_or(Ok(FailoverMode::Off), Setting::failover_mode)
}

/// Whether the volume has opted in to failover.
pub fn failover(disk: &DiskObjects) -> Result<bool, OptionError> {
    Ok(failover_mode(disk)?.fences())
}

/// Whether a pod may be failed over although it could go on writing to this multi-node volume, beside its successor. Whoever
/// turns failover on for a whole Namespace has not agreed to that.
pub fn allows_second_writer(disk: &DiskObjects) -> bool {
    let own = first_setting(of_volume(disk).chain(of_classes(disk)), keys::FAILOVER).ok().flatten();
    failover(disk) == Ok(true) && own.is_some_and(Setting::asks_for_fence)
}

/// Whether the loss of a node that writes to the volume has to be noticed.
pub fn is_watched(disk: &DiskObjects) -> bool {
    !disk.is_multi_node() && failover_mode(disk).is_ok_and(|mode| mode != FailoverMode::Off)
}

/// Whether a failover of this disk may stop a VM, with everyone's pods on it. A tenant can edit a claim, so only the
/// PersistentVolume, else the StorageClass, can allow that.
pub fn allows_power_off(disk: &DiskObjects) -> bool {
    let setting = first_setting(of_pvs(disk).chain(of_classes(disk)), keys::FAILOVER).ok().flatten();
    setting.is_some_and(Setting::asks_for_fence)
}

/// Each of the volume's options that cannot be read.
pub fn errors(disk: &DiskObjects) -> impl Iterator<Item = OptionError> + use<> {
    [failover_mode(disk).err(), replicas(disk).err(), max_shares(disk).err()].into_iter().flatten()
}

/// Each option among one object's annotations that cannot be read, whether or not a volume goes by it.
pub fn errors_of_object(kind: &str, name: &str, options: &Attributes) -> Vec<OptionError> {
    let read = |key| match first_setting([(Source::Named(kind, name), options)].into_iter(), key)? {
        Some(setting) if key == keys::FAILOVER => setting.failover_mode().map(drop),
        Some(setting) if key == keys::REPLICA_NODE_SELECTOR && !setting.opts_out() => setting.selector().map(drop),
        Some(setting) if key == keys::REPLICAS || key == keys::MAX_SHARES => setting.number().map(drop),
        _ => Ok(()),
    };
    OPTION_KEYS.into_iter().filter_map(|key| read(key).err()).collect()
}

#[cfg(test)]
mod tests {
    use diskmoor_types::DiskId;
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
    use proptest::prelude::*;

    use super::*;
    use crate::{
        objects::{StorageClass, option_annotations},
        testing::World,
        view::VolumeObjects,
    };

    #[test]
    fn a_value_that_cannot_be_read_is_blamed_on_the_object_that_has_it() {
        let bad = || Attributes::from([(keys::FAILOVER.into(), "Ture".into())]);
        let blamed = |change: &dyn Fn(&mut World)| {
            let mut world = World::new(1).direct();
            change(&mut world);
            errors(&world.disk).map(|error| error.to_string()).collect::<String>()
        };
        let class = || StorageClass { options: bad(), ..StorageClass::default() }.into();
        let cases = [
            ("claim ns/data", blamed(&|world| world.disk.pvc_options = bad())),
            ("Namespace ns", blamed(&|world| world.disk.namespace_options = Some(bad().into()))),
            ("StorageClass gold", blamed(&|world| drop(world.disk.classes.insert("gold".into(), class())))),
        ];
        for (object, message) in cases {
            assert!(message.starts_with(&format!("diskmoor.io/failover of {object} is \"Ture\"; write")), "{message}");
        }
    }

    proptest! {
            #[test]
            fn any_annotation_is_understood_or_refused_by_its_key_and_little_of_it_is_kept(
                key in prop::sample::select(&OPTION_KEYS[..]),
                text in "( |,|=|!|\\(|\\)| in | notin |-|é|0|7|99999999999|true|pool){0,8}",
                times in prop::sample::select(&[1, 1, 1, 5000][..]),
            ) {
                let object = ObjectMeta { annotations: Some([(key.into(), text.repeat(times))].into()), ..Default::default() };
                let empty = DiskObjects::new(DiskId::new("d"), VolumeObjects::default(), false);
    let disk = DiskObjects { pvc_options: option_annotations(&object), ..empty };
                prop_assert!(disk.pvc_options[key].len() <= LONGEST_OPTION + 4);
                prop_assert_eq!(errors_of_object("claim", "d", &disk.pvc_options), Vec::from_iter(errors(&disk)));
                for error in errors(&disk) {
                    prop_assert!(error.to_string().starts_with(key), "{error}");
                }
                prop_assert!(failover(&disk) != Ok(true) || disk.pvc_options[keys::FAILOVER].trim() == "true");
            }
        }
}
