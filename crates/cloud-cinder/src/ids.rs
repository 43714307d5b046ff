//! OpenStack's ids. Nothing but a UUID ever becomes part of a URL's path.

use std::fmt;

use diskmoor_types::{CloudError, Code, DiskId, ErrorKind, VmId};
use serde::{Deserialize, Deserializer, de::Error as _};
use uuid::{Uuid, fmt::Hyphenated};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Id(Uuid);

impl Id {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        text.trim().parse::<Hyphenated>().ok().map(|id| Self(id.into_uuid()))
    }

    pub(crate) fn volume(handle: &str) -> Result<Self, CloudError> {
        Self::parse(handle).ok_or_else(|| unfit(handle, "a volume's id; use the ID that `openstack volume list` shows"))
    }

    pub(crate) fn snapshot(handle: &str) -> Result<Self, CloudError> {
        let remedy = "a snapshot's id; use the ID that `openstack volume snapshot list` shows";
        Self::parse(handle).ok_or_else(|| unfit(handle, remedy))
    }

    pub(crate) fn server(vm: &VmId) -> Result<Self, CloudError> {
        Self::parse(vm.as_str()).ok_or_else(|| unfit(vm.as_str(), "a server's id; check the Node's providerID"))
    }

    /// A server of another region is refused, because here it would read as deleted.
    pub(crate) fn provider(text: &str, our_region: Option<&str>) -> Result<Self, CloudError> {
        let parts = text.trim().strip_prefix("openstack://").and_then(|rest| rest.split_once('/'));
        match parts.and_then(|(region, id)| Some((region, Self::parse(id)?))) {
            Some((region, id)) if region.is_empty() || our_region.is_none_or(|ours| ours == region) => Ok(id),
            Some(_) => Err(unfit(text, "in the configured region; check `region` in the cloud configuration")),
            None => Err(unfit(text, "of the form openstack:///SERVER-ID; check the Node's providerID")),
        }
    }

    pub(crate) fn disk(self) -> DiskId {
        DiskId::new(&self.to_string())
    }

    pub(crate) fn vm(self) -> VmId {
        VmId::new(&self.to_string())
    }
}

fn unfit(text: &str, what: &str) -> CloudError {
    let shown: String = text.chars().take(100).collect();
    CloudError::new(ErrorKind::Final, Code::InvalidArgument, format!("{shown:?} is not {what}"))
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse(&String::deserialize(deserializer)?).ok_or_else(|| D::Error::custom("an id is not a UUID"))
    }
}

#[cfg(test)]
mod tests {
    use diskmoor_cloud::contract::corrupt;
    use proptest::{collection::vec, prelude::*};

    use super::*;

    const ID: &str = "0A1B2C3D-0000-4000-8000-00000000ABCD";

    proptest! {
        #[test]
        fn a_garbled_id_is_refused_or_is_the_uuid_that_it_spells(edits in vec(any::<(usize, u8)>(), 0..3)) {
            let (handle, provider) = (corrupt(ID, &edits), corrupt(&format!("openstack://One/{ID}"), &edits));
            for (text, parsed) in [(&handle, Id::volume(&handle)), (&provider, Id::provider(&provider, Some("One")))] {
                match parsed {
                    Ok(id) => prop_assert!(text.to_lowercase().trim_end().ends_with(id.disk().as_str())),
                    Err(error) => prop_assert!(!edits.is_empty() && error.code == Code::InvalidArgument, "{error}"),
                }
            }
        }
    }
}
