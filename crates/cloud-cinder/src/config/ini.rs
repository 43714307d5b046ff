//! The INI dialect of `cloud.conf`, which is Git's: `#` and `;` begin comments, double quotes keep them and any
//! spaces, and a backslash escapes or continues a line.

use std::{collections::BTreeMap, path::Path};

use super::{
    ConfigError,
    settings::{self, Settings, at_line},
};

/// The upstream driver's keys that mean nothing here.
const IDLE_KEYS: [&str; 3] = ["rescan-on-resize", "ignore-volume-microversion", "bs-version"];

enum Section {
    None,
    Global(String),
    BlockStorage,
    /// The file is often shared with the cloud controller manager.
    Other,
}

fn is_blank(line: &str) -> bool {
    line.is_empty() || line.starts_with(['#', ';'])
}

/// Whether this is no `clouds.yaml`, whose top-level key gives it away.
pub(super) fn is_meant(text: &str) -> bool {
    let first = text.lines().map(str::trim).find(|line| !is_blank(line)).unwrap_or_default();
    let yaml = |line: &str| line.trim_start().trim_start_matches(['"', '\'']).to_lowercase().starts_with("clouds");
    first.starts_with('[') || !(first.starts_with('{') || text.lines().any(|line| yaml(line) && !line.contains('=')))
}

/// Takes `[Global]`, or else the `[Global "name"]` that is `wanted` or is the only one.
pub(super) fn parse(file: &Path, text: &str, wanted: Option<&str>) -> Result<Settings, ConfigError> {
    let (mut clouds, mut storage) = (BTreeMap::new(), Settings::new(file, false));
    let mut section = Section::None;
    let mut lines = (1..).zip(text.lines());
    while let Some((number, line)) = lines.next() {
        let (line, fail) = (line.trim(), |problem: &str| at_line(file, number, problem));
        if is_blank(line) {
            continue;
        } else if line.starts_with('[') {
            section = header(line).ok_or_else(|| fail("write a section like [Global], on a line of its own"))?;
            continue;
        }
        let target = match &section {
            Section::Global(name) => clouds.entry(name.clone()).or_insert_with(|| Settings::new(file, false)),
            Section::BlockStorage => &mut storage,
            Section::Other => continue,
            Section::None => return Err(fail("the file has to begin with [Global], or with `clouds:` if it is YAML")),
        };
        let (spelling, rest) = line.split_at(line.find(|c: char| !is_name(c)).unwrap_or(line.len()));
        let (key, rest) = (settings::key(spelling), rest.trim_start());
        // What is no key of ours may be the end of a secret that was wrapped.
        let fail = |problem: &str| match key {
            Some(_) => fail(&format!("`{spelling}` {problem}")),
            None => fail(&format!("the entry {problem}")),
        };
        let value = match rest.strip_prefix('=') {
            Some(rest) if !spelling.is_empty() => {
                let mut following = lines.by_ref().map(|(_, line)| line);
                value(rest.trim_start(), key.is_some_and(settings::is_secret), &mut following).map_err(fail)?
            }
            None if is_blank(rest) && is_flag(key, spelling) => "true".into(),
            _ => return Err(fail("is not of the form key = value; correct it, or join it to the line before")),
        };
        match key {
            Some(key) => target.set(key, spelling, value, number),
            None if is_idle(spelling) => {}
            None => tracing::warn!("{}, line {number}: the key is unknown and is ignored", file.display()),
        }
    }
    let wanted = if clouds.contains_key("") { Some("") } else { wanted.filter(|_| clouds.len() > 1) };
    let (_, mut settings) = settings::choose(file, clouds, wanted)?;
    settings.fill_from(storage);
    Ok(settings)
}

fn is_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '-' || c == '_'
}

fn is_idle(spelling: &str) -> bool {
    IDLE_KEYS.iter().any(|idle| idle.eq_ignore_ascii_case(spelling))
}

/// Whether the key is a flag, which may stand without a value.
fn is_flag(key: Option<&str>, spelling: &str) -> bool {
    matches!(key, Some("use-clouds" | "tls-insecure" | "ignore-volume-az")) || is_idle(spelling)
}

fn header(line: &str) -> Option<Section> {
    let (inside, rest) = line.strip_prefix('[')?.split_once(']')?;
    let (name, label) = inside.trim().split_once(char::is_whitespace).unwrap_or((inside.trim(), ""));
    is_blank(rest.trim()).then(|| match name.to_lowercase().as_str() {
        "global" => Section::Global(label.trim().trim_matches('"').into()),
        "blockstorage" => Section::BlockStorage,
        _ => Section::Other,
    })
}

/// Refuses what upstream would silently read as something other than was most likely meant.
fn value<'a>(
    first: &'a str,
    secret: bool,
    following: &mut impl Iterator<Item = &'a str>,
) -> Result<String, &'static str> {
    if first.starts_with(['“', '”', '„', '‘']) || (first.starts_with('\'') && first[1..].contains('\'')) {
        return Err("is in single or curly quotes, which would be part of it; use plain double quotes");
    }
    let (mut text, mut kept, mut quoted) = (String::new(), 0, false);
    let (mut chars, mut after_space) = (first.chars(), false);
    while let Some(c) = chars.next() {
        match c {
            '"' => quoted = !quoted,
            '#' | ';' if !quoted && secret && !after_space && !first.starts_with('"') => {
                return Err("has a # or ; that would begin a comment; put the value in double quotes");
            }
            '#' | ';' if !quoted => break,
            '\\' => match chars.next() {
                None => chars = following.next().unwrap_or_default().chars(),
                Some(plain @ ('\\' | '"')) => text.push(plain),
                Some('n') if quoted => text.push('\n'),
                Some('t') if quoted => text.push('\t'),
                Some(_) => return Err("has a lone backslash; write two"),
            },
            _ => text.push(c),
        }
        after_space = c.is_whitespace() && !quoted;
        if !after_space {
            kept = text.len();
        }
    }
    text.truncate(kept);
    if quoted { Err("has a quote that is not closed; write one that is part of the value as \\\"") } else { Ok(text) }
}
