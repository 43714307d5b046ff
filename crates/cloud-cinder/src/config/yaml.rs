//! `clouds.yaml`, read for our keys in any case. The parser's messages quote the source, so only its line is passed on.

use std::{cell::Cell, collections::BTreeMap, fmt, path::Path};

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_saphyr::Spanned;

use super::{
    ConfigError,
    settings::{self, Settings, at_line},
};

/// The settings of each cloud in the file, by its name.
pub(super) fn parse(file: &Path, text: &str) -> Result<BTreeMap<String, Settings>, ConfigError> {
    let (mut clouds, reading) = (BTreeMap::new(), Cell::new(None));
    let level = Level { file, reading: &reading, depth: Depth::Top, clouds: &mut clouds };
    let Err(error) = serde_saphyr::with_deserializer_from_str(text, |yaml| level.deserialize(yaml)) else {
        return Ok(clouds);
    };
    let problem = match reading.take() {
        _ if text.contains('\u{a0}') => "the YAML holds non-breaking spaces; replace them with plain ones".into(),
        Some(key) => format!("`{key}` needs one plain value; put it in straight quotes, and check the indentation"),
        None => "this is not valid in a clouds.yaml; look for open quotes, tabs, code fences and repeated keys".into(),
    };
    Err(at_line(file, error.location().map_or(1, |at| at.line()), &problem))
}

enum Depth {
    Top,
    Clouds,
    /// The mapping of one cloud, or its `auth`.
    Cloud(String),
}

struct Level<'a> {
    file: &'a Path,
    /// The key whose value is being read.
    reading: &'a Cell<Option<String>>,
    depth: Depth,
    clouds: &'a mut BTreeMap<String, Settings>,
}

impl<'de> DeserializeSeed<'de> for Level<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Level<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a mapping")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<(), M::Error> {
        let Self { file, reading, depth, clouds } = self;
        while let Some(spelling) = map.next_key::<String>()? {
            let is = |name: &str| spelling.trim().eq_ignore_ascii_case(name);
            let deeper = match (&depth, settings::key(&spelling)) {
                (Depth::Top, _) if is("clouds") => Depth::Clouds,
                (Depth::Clouds, _) => Depth::Cloud(spelling),
                (Depth::Cloud(name), _) if is("auth") => Depth::Cloud(name.clone()),
                (Depth::Cloud(name), Some(key)) => {
                    reading.set(Some(spelling.clone()));
                    // Asking for a string keeps a password such as 007 or 1e5 as it was typed.
                    let Spanned { value, referenced, .. } = map.next_value::<Spanned<Option<String>>>()?;
                    let value = value.unwrap_or_default();
                    if value.starts_with(['“', '‘']) && value.ends_with(['”', '’']) {
                        return Err(serde::de::Error::custom("curly quotes"));
                    }
                    reading.set(None);
                    let settings = clouds.entry(name.clone()).or_insert_with(|| Settings::new(file, true));
                    settings.set(key, &spelling, value, referenced.line());
                    continue;
                }
                _ => {
                    map.next_value::<IgnoredAny>()?;
                    continue;
                }
            };
            map.next_value_seed(Level { file, reading, depth: deeper, clouds })?;
        }
        Ok(())
    }
}
