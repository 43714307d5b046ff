//! A flat JSON or YAML mapping, read for a given set of keys in any case.
//!
//! The parsers' own messages quote the source, which holds secrets. Only their positions are passed on.

use std::{cell::Cell, collections::BTreeMap, fmt};

use diskmoor_cloud::text::decode;
use serde::de::{DeserializeSeed, Deserializer, Error as _, IgnoredAny, MapAccess, Visitor};
use serde_json::Value;
use url::Url;

use super::{ConfigError, MAX_CONFIG_BYTES};

pub(crate) struct Document<'a> {
    origin: &'a str,
    values: BTreeMap<&'static str, KeyedValue>,
}

/// A value, with its key as the file spells it.
struct KeyedValue {
    key: String,
    value: String,
}

impl<'a> Document<'a> {
    pub(crate) fn parse(bytes: &[u8], origin: &'a str, keys: &'static [&'static str]) -> Result<Self, ConfigError> {
        let whole = |problem: &str| ConfigError::Document { origin: origin.to_owned(), problem: problem.to_owned() };
        if bytes.len() > MAX_CONFIG_BYTES {
            return Err(whole("is larger than 1 MiB; check that this is the right file"));
        }
        let text = decode(bytes)
            .ok_or_else(|| whole("is not text in UTF-8, or in UTF-16 with a byte order mark; save it as UTF-8"))?;
        if text.trim().is_empty() {
            return Err(whole("is empty; it should hold the cloud configuration as JSON or YAML"));
        }

        let failure = Cell::new(ReadFailure::NoMapping);
        let mut json = serde_json::Deserializer::from_str(&text);
        let as_json = Reader { keys, yaml: false, failure: &failure }.deserialize(&mut json);
        let json_error = match as_json.and_then(|values| json.end().map(|()| values)) {
            Ok(values) => return Ok(Self { origin, values }),
            Err(error) => error,
        };
        let json_failure = failure.replace(ReadFailure::NoMapping);

        // Upstream reads everything as YAML, so JSON with a trailing comma or a `#` comment works there too.
        let options = serde_saphyr::options! { duplicate_keys: serde_saphyr::DuplicateKeyPolicy::PassThrough };
        let as_yaml = serde_saphyr::with_deserializer_from_str_with_options(&text, options, |yaml| {
            Reader { keys, yaml: true, failure: &failure }.deserialize(yaml)
        });
        let (failure, format, place) = match as_yaml {
            Ok(values) => return Ok(Self { origin, values }),
            Err(_) if text.trim_start().starts_with('{') => {
                (json_failure, "JSON", Some((json_error.line() as u64, json_error.column() as u64)))
            }
            Err(error) => (failure.get(), "YAML", error.location().map(|at| (at.line(), at.column()))),
        };
        let place = place.map(|(line, column)| format!(" at line {line}, column {column}")).unwrap_or_default();
        let syntax = format!("is not valid {format}{place}");
        let remedy = "check the quotes, commas and indentation there";
        Err(match failure {
            ReadFailure::NoMapping | ReadFailure::Syntax { .. } if text.contains('\u{a0}') => {
                whole(&format!("{syntax}; it holds non-breaking spaces, so replace them with plain ones"))
            }
            ReadFailure::NoMapping => whole(
                "does not begin as a JSON or YAML mapping; remove what comes before the first key, such as a // \
                 comment or a code fence, or decode it if it is base64",
            ),
            ReadFailure::Syntax { after: None } => whole(&format!("{syntax}; {remedy}")),
            ReadFailure::Syntax { after: Some(key) } => whole(&format!("{syntax}, after `{key}`; {remedy}")),
            ReadFailure::Value(key) => {
                ConfigError::key(origin, key, format!("needs a single {format} value{place}; put text in quotes"))
            }
            ReadFailure::Twice(key) => {
                ConfigError::key(origin, key, "is set twice, in different case and to different values; keep one")
            }
        })
    }

    pub(crate) fn verbatim(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(|spelled| spelled.value.as_str()).filter(|value| !value.is_empty())
    }

    /// Trimmed. An empty value counts as unset.
    pub(crate) fn text(&self, key: &str) -> Option<String> {
        self.verbatim(key).map(str::trim).filter(|value| !value.is_empty()).map(str::to_owned)
    }

    pub(crate) fn flag(&self, key: &'static str) -> Result<bool, ConfigError> {
        match self.text(key).map(|value| value.to_ascii_lowercase()).as_deref() {
            Some("true" | "yes" | "y" | "on") => Ok(true),
            Some("false" | "no" | "n" | "off") | None => Ok(false),
            Some(_) => Err(ConfigError::key(self.origin, key, "must be true or false")),
        }
    }

    pub(crate) fn url(&self, key: &'static str) -> Result<Option<Url>, ConfigError> {
        let problem = "must be an https:// URL with no user name or query";
        let parse = |text: String| endpoint(&text).ok_or_else(|| ConfigError::key(self.origin, key, problem));
        self.text(key).map(parse).transpose()
    }
}

/// A URL that credentials may be sent to.
pub(super) fn endpoint(text: &str) -> Option<Url> {
    Url::parse(text).ok().filter(|url| {
        url.scheme() == "https" && url.username().is_empty() && url.password().is_none() && url.query().is_none()
    })
}

/// What the reader was doing when it failed.
#[derive(Clone, Copy)]
enum ReadFailure {
    NoMapping,
    Syntax { after: Option<&'static str> },
    Value(&'static str),
    Twice(&'static str),
}

struct Reader<'a> {
    keys: &'static [&'static str],
    yaml: bool,
    failure: &'a Cell<ReadFailure>,
}

impl<'de> DeserializeSeed<'de> for Reader<'_> {
    type Value = BTreeMap<&'static str, KeyedValue>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Reader<'_> {
    type Value = BTreeMap<&'static str, KeyedValue>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a mapping")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Self::Value, M::Error> {
        let mut values = Self::Value::new();
        self.failure.set(ReadFailure::Syntax { after: None });
        while let Some(spelling) = map.next_key::<String>()? {
            // YAML takes a `//` comment or a curly quote for part of the next key, which would then be ignored.
            if self.yaml && (spelling.contains(['"', '“', '”', '‘', '’']) || spelling.starts_with('/')) {
                return Err(M::Error::custom("not a key"));
            }
            let Some(&key) = self.keys.iter().find(|key| key.eq_ignore_ascii_case(spelling.trim())) else {
                self.failure.set(ReadFailure::Syntax { after: None });
                map.next_value::<IgnoredAny>()?;
                continue;
            };
            self.failure.set(ReadFailure::Value(key));
            // Asking YAML for a string keeps a password such as 007 or 1e5 as it was typed.
            let value = if self.yaml {
                map.next_value::<Option<String>>()?.unwrap_or_default()
            } else {
                match map.next_value()? {
                    Value::Null => String::new(),
                    Value::String(text) => text,
                    Value::Array(_) | Value::Object(_) => return Err(M::Error::custom("not a single value")),
                    other => other.to_string(),
                }
            };
            if values.get(key).is_some_and(|earlier| earlier.key != spelling && earlier.value != value) {
                self.failure.set(ReadFailure::Twice(key));
                return Err(M::Error::custom("set twice"));
            }
            values.insert(key, KeyedValue { key: spelling, value });
            self.failure.set(ReadFailure::Syntax { after: Some(key) });
        }
        Ok(values)
    }
}
