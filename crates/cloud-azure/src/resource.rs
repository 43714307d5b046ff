//! ARM resource ids of disks, snapshots and VMs: the only place where users' text becomes part of a URL.

use std::fmt;

use diskmoor_types::{CloudError, Code, DiskId, ErrorKind, VmId};

/// Whether `text` can be one segment of a resource id. Resource groups allow the widest set of characters.
pub(crate) fn is_name(text: &str) -> bool {
    text.len() <= 360
        // Ids are read in lower case, in which one letter turns into two characters.
        && text.to_lowercase().chars().all(|c| c.is_alphanumeric() || "-_.()".contains(c))
        && !text.chars().all(|c| c == '.')
}

/// A resource group, in lower case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Group {
    pub(crate) subscription: String,
    pub(crate) name: String,
}

impl Group {
    /// The path of a Compute resource or collection in this group.
    pub(crate) fn path(&self, rest: impl fmt::Display) -> String {
        format!("/subscriptions/{}/resourceGroups/{}/providers/Microsoft.Compute/{rest}", self.subscription, self.name)
    }
}

/// Splits a Compute resource's id into its group and the segments after the provider, in lower case.
fn split(id: &str) -> Option<(Group, Vec<String>)> {
    let id = id.trim().trim_matches('/').to_lowercase();
    let segments: Vec<&str> = id.split('/').collect();
    match segments[..] {
        ["subscriptions", subscription, "resourcegroups", name, "providers", "microsoft.compute", ref rest @ ..]
            if segments.iter().all(|segment| is_name(segment)) =>
        {
            let group = Group { subscription: subscription.to_owned(), name: name.to_owned() };
            Some((group, rest.iter().map(|&segment| segment.to_owned()).collect()))
        }
        _ => None,
    }
}

fn malformed(text: &str, what: &str, form: &str) -> CloudError {
    // A query is left out: the URL of an unmanaged disk can be signed.
    let shown: String = text.chars().take_while(|&c| c != '?').take(300).collect();
    CloudError::new(ErrorKind::Final, Code::InvalidArgument, format!("{shown:?} is not {what}; the form is {form}"))
}

/// Whether a resource is a disk or a snapshot. To Azure a snapshot is a kind of disk, with the same fields and the same
/// calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Disk,
    Snapshot,
}

impl Kind {
    fn noun(self) -> &'static str {
        if self == Self::Disk { "disk" } else { "snapshot" }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DiskRef {
    pub(crate) kind: Kind,
    pub(crate) group: Group,
    pub(crate) name: String,
}

impl fmt::Display for DiskRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.noun(), self.name)
    }
}

impl DiskRef {
    pub(crate) fn parse(handle: &str) -> Result<Self, CloudError> {
        Self::parse_as(Kind::Disk, handle)
    }

    pub(crate) fn parse_as(kind: Kind, handle: &str) -> Result<Self, CloudError> {
        let noun = kind.noun();
        if let Some((group, rest)) = split(handle)
            && let [collection, name] = &rest[..]
            && collection.strip_suffix('s') == Some(noun)
        {
            return Ok(Self { kind, group, name: name.clone() });
        }
        let form = format!("/subscriptions/<id>/resourceGroups/<group>/providers/Microsoft.Compute/{noun}s/<name>");
        let what = if kind == Kind::Disk { "the id of an Azure managed disk" } else { "the id of an Azure snapshot" };
        Err(malformed(handle, what, &form))
    }

    pub(crate) fn path(&self) -> String {
        self.group.path(format_args!("{}s/{}", self.kind.noun(), self.name))
    }

    pub(crate) fn id(&self) -> DiskId {
        DiskId::new(&self.path())
    }
}

/// Where a VM is listed: in its resource group, or in its uniform scale set.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Collection {
    pub(crate) group: Group,
    pub(crate) scale_set: Option<String>,
}

impl Collection {
    pub(crate) fn path(&self) -> String {
        match &self.scale_set {
            Some(set) => self.group.path(format_args!("virtualMachineScaleSets/{set}/virtualMachines")),
            None => self.group.path("virtualMachines"),
        }
    }
}

/// A standalone VM, a flexible scale set's member (which is addressed the same way), or a uniform instance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct VmRef {
    pub(crate) collection: Collection,
    /// The VM's name, which for a uniform instance is its number.
    pub(crate) name: String,
}

impl VmRef {
    /// Takes a resource id or a provider id.
    pub(crate) fn parse(text: &str) -> Result<Self, CloudError> {
        let id = match text.trim().split_once("://") {
            Some((scheme, id)) if scheme.eq_ignore_ascii_case("azure") => id,
            _ => text,
        };
        let parsed = split(id).and_then(|(group, rest)| {
            let (scale_set, name) = match rest.iter().map(String::as_str).collect::<Vec<_>>()[..] {
                ["virtualmachines", name] => (None, name.to_owned()),
                ["virtualmachinescalesets", set, "virtualmachines", name] => {
                    // A disk names its holder `{set}_{n}`, where everything else says `{n}`.
                    let number = name.strip_prefix(set).and_then(|rest| rest.strip_prefix('_'));
                    let number = number.filter(|number| number.parse::<u64>().is_ok());
                    (Some(set.to_owned()), number.unwrap_or(name).to_owned())
                }
                _ => return None,
            };
            Some(Self { collection: Collection { group, scale_set }, name })
        });
        let form = "azure:///subscriptions/<id>/resourceGroups/<group>/providers/Microsoft.Compute/ followed by \
                    virtualMachines/<name> or virtualMachineScaleSets/<set>/virtualMachines/<number>";
        parsed.ok_or_else(|| malformed(text, "the id of an Azure VM", form))
    }

    pub(crate) fn subscription(&self) -> &str {
        &self.collection.group.subscription
    }

    pub(crate) fn is_uniform(&self) -> bool {
        self.collection.scale_set.is_some()
    }

    pub(crate) fn path(&self) -> String {
        format!("{}/{}", self.collection.path(), self.name)
    }

    pub(crate) fn id(&self) -> VmId {
        VmId::new(&self.path())
    }
}

/// The name that Azure's portal shows.
impl fmt::Display for VmRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.collection.scale_set {
            Some(set) => write!(f, "VM {set}_{}", self.name),
            None => write!(f, "VM {}", self.name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COMPUTE: &str = "/subscriptions/s/resourceGroups/My_(Gruppe).Ü/providers/Microsoft.Compute";

    #[test]
    fn every_spelling_of_a_disk_is_one_identity() {
        let id = |handle: String| DiskRef::parse(&handle).unwrap().id();
        let plain = id(format!("{COMPUTE}/disks/Data.1"));
        assert_eq!(id(format!("{COMPUTE}/disks/data.1").to_uppercase()), plain);
        assert_eq!(id(format!(" {COMPUTE}/disks/data.1/\n")), plain);
        assert_eq!(id(plain.to_string()), plain);
    }

    #[test]
    fn a_holder_and_a_provider_id_name_the_same_instance() {
        let id = |text: String| VmRef::parse(&text).unwrap().id();
        let set = format!("{COMPUTE}/virtualMachineScaleSets/Pool_1/virtualMachines");
        assert_eq!(id(format!("{set}/POOL_1_12")), id(format!("azure://{set}/12")));
        assert_ne!(id(format!("{set}/pool_1_12")), id(format!("azure://{set}/2")));
        assert_eq!(id(format!("azure://{COMPUTE}/virtualMachines/pool_12")).name(), "pool_12");
    }

    #[test]
    fn text_that_could_change_a_url_is_refused() {
        for name in ["", "..", ".", "a/b", "a?x=1", "a#b", "a%2Fb", "a b", "a\\b", "../../disks/x", "a\nb"] {
            assert!(DiskRef::parse(&format!("{COMPUTE}/disks/{name}")).is_err(), "{name}");
            assert!(VmRef::parse(&format!("azure://{COMPUTE}/virtualMachines/{name}")).is_err(), "{name}");
        }
        assert!(DiskRef::parse(&format!("{COMPUTE}/snapshots/a")).is_err());
        assert!(VmRef::parse(&format!("aws://{COMPUTE}/virtualMachines/a")).is_err());
        let error = DiskRef::parse("https://account.invalid/vhds/a.vhd?sig=signed").unwrap_err();
        assert!(error.message.contains("a.vhd") && !error.message.contains("signed"), "{error}");
    }
}
