//! The names and uids of Kubernetes objects, each with a type of its own so that one cannot be passed for another.

use std::{borrow::Borrow, fmt, ops::Deref, sync::Arc};

use serde::{Deserialize, Serialize};

/// The most bytes in an object's name.
pub const NAME_LIMIT: usize = 253;
/// The topology key under which the Cinder driver gives a node's zone.
pub const CINDER_ZONE_KEY: &str = "topology.cinder.csi.openstack.org/zone";

/// A newtype that reads as a `str`, and compares with the plain text that Kubernetes' own types hold.
macro_rules! text_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.0, f)
            }
        }

        impl From<Arc<str>> for $name {
            fn from(text: Arc<str>) -> Self {
                Self(text)
            }
        }

        text_type!(@text $name: &str, String);

        impl From<&String> for $name {
            fn from(text: &String) -> Self {
                text.as_str().into()
            }
        }

        impl PartialEq<str> for $name {
            fn eq(&self, other: &str) -> bool {
                *self.0 == *other
            }
        }
    };
    (@text $name:ident: $($text:ty),*) => {$(
        impl From<$text> for $name {
            fn from(text: $text) -> Self {
                Self(text.into())
            }
        }

        impl PartialEq<$text> for $name {
            fn eq(&self, other: &$text) -> bool {
                *self.0 == **other
            }
        }

        impl PartialEq<$name> for $text {
            fn eq(&self, other: &$name) -> bool {
                other == self
            }
        }
    )*};
}

text_type! {
    /// A Node's name.
    NodeName
}

text_type! {
    /// A PersistentVolume's name.
    PvName
}

text_type! {
    /// An object's `metadata.uid`, which no other object ever has.
    Uid
}

/// Whether `text` is a DNS subdomain, as the names of most kinds have to be.
pub fn is_object_name(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let is_label =
        |part: &str| !part.is_empty() && part.chars().all(is_allowed) && !part.starts_with('-') && !part.ends_with('-');
    text.len() <= NAME_LIMIT && text.split('.').all(is_label)
}
