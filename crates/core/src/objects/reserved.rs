//! The class parameters under `csi.storage.k8s.io/`, which are for the sidecars and never reach a back end.

use std::fmt::Debug;

use diskmoor_types::{Attributes, SecretRef, is_object_name};

const PREFIX: &str = "csi.storage.k8s.io/";

/// The key in lower case and without the prefix, if it has that.
pub fn key(parameter: &str) -> Option<String> {
    parameter.to_lowercase().strip_prefix(PREFIX).map(Into::into)
}

/// Whether `key` is half of the reference for one of these purposes, each given as the start of its keys.
pub fn is_secret_key(key: &str, purposes: &[&str]) -> bool {
    let purpose = key.strip_suffix("secret-name").or(key.strip_suffix("secret-namespace"));
    purpose.is_some_and(|purpose| purposes.contains(&purpose))
}

/// What `${...}` may stand for in a reference.
pub struct Variables {
    pub anywhere: Attributes,
    /// The variables that only a Secret's name may use. A claim's author chooses them, so they must not decide the
    /// namespace.
    pub in_names: Attributes,
}

/// Why a class's parameters name no Secret. Each variant holds a key without its prefix, or the start of two.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SecretRefError {
    #[error("parameter {PREFIX}{key} does not yield a valid {part}; correct it")]
    InvalidName { key: String, part: &'static str },
    #[error("parameter {PREFIX}{0} uses a variable that has no value there; correct it")]
    UnknownVariable(String),
    #[error("parameters {PREFIX}{0}secret-name and -namespace go together; set both")]
    Incomplete(String),
}

/// The Secret that the reserved parameters name for this purpose.
pub fn secret(
    reserved: &Attributes,
    purpose: &str,
    variables: &Variables,
) -> Result<Option<SecretRef>, SecretRefError> {
    let resolve = |part: &'static str, allowed: &[&Attributes]| {
        let key = format!("{purpose}secret-{part}");
        let Some(template) = reserved.get(&key) else { return Ok(None) };
        match expand(template.trim(), allowed) {
            Some(text) if is_object_name(&text) => Ok(Some(text)),
            Some(_) => Err(SecretRefError::InvalidName { key, part }),
            None => Err(SecretRefError::UnknownVariable(key)),
        }
    };
    let Variables { anywhere, in_names } = variables;
    match (resolve("namespace", &[anywhere])?, resolve("name", &[anywhere, in_names])?) {
        (Some(namespace), Some(name)) => Ok(Some(SecretRef { namespace, name })),
        (None, None) => Ok(None),
        _ => Err(SecretRefError::Incomplete(purpose.into())),
    }
}

/// Fills in the variables of `template`. A value is never read as a template itself.
fn expand(template: &str, allowed: &[&Attributes]) -> Option<String> {
    let mut parts = template.split("${");
    let mut text = parts.next()?.to_owned();
    for part in parts {
        let (variable, rest) = part.split_once('}')?;
        text += allowed.iter().find_map(|values| values.get(variable))?;
        text += rest;
    }
    Some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(namespace: &str, name: &str) -> Result<Option<SecretRef>, SecretRefError> {
        let map = |entries: &[(&str, &str)]| -> Attributes {
            entries
                .iter()
                .filter(|(_, value)| !value.is_empty())
                .map(|&(key, value)| (key.into(), value.into()))
                .collect()
        };
        let variables = Variables {
            anywhere: map(&[("pvc.namespace", "shop")]),
            in_names: map(&[("pvc.name", "data"), ("pvc.annotations['key']", "${pvc.name}")]),
        };
        secret(&map(&[("x-secret-namespace", namespace), ("x-secret-name", name)]), "x-", &variables)
    }

    #[test]
    fn a_reference_is_filled_in_from_the_claim() {
        let expected = SecretRef::new(Some("shop"), Some("shop-data.key"));
        assert_eq!(resolve("${pvc.namespace}", "${pvc.namespace}-${pvc.name}.key"), Ok(expected));
        assert_eq!(resolve("", ""), Ok(None));
    }

    #[test]
    fn a_claim_cannot_choose_the_namespace_and_half_a_reference_is_refused() {
        for (namespace, name, cause) in [
            ("${pvc.name}", "a", "x-secret-namespace uses a variable"),
            ("a", "${pvc.annotations['key']}", "valid name"),
            ("a", "${pvc.name", "x-secret-name uses a variable"),
            ("", "a", "go together"),
        ] {
            let error = resolve(namespace, name).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
