//! The CRDs have every field and rule of ours, and the records have a namespace.

use k8s_openapi::{
    api::core::v1::Namespace,
    apiextensions_apiserver::pkg::apis::apiextensions::v1::{
        CustomResourceDefinition as Crd, CustomResourceDefinitionVersion, JSONSchemaProps, JSONSchemaPropsOrArray,
    },
};
use kube::ResourceExt;

use super::{
    installation::Installation,
    line::{Line, Lines, or_pass},
};
use crate::page::{program, shell};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub(super) async fn check(installation: &Installation<'_>) -> Lines {
    let (mut missing, mut outdated, mut faults) = (Vec::new(), Vec::new(), Vec::new());
    for wanted in diskmoor_api::crds() {
        let name = wanted.name_any();
        match installation.cluster.get::<Crd>(None, &name).await? {
            None => missing.push(name),
            Some(installed) if !is_served(&installed) => {
                let message = format!("CRD {name} is being deleted, or is not established.");
                let look = installation.kubectl(&["describe", "crd", &name]);
                faults.push(Line::fail(message, "See its conditions, and install it again once it has gone:").by(look));
            }
            Some(installed) => outdated.extend(lack(&wanted, &installed).map(|lack| format!("{name} lacks {lack}"))),
        }
    }
    let apply = installation.kubectl(&["apply", "--server-side", "--force-conflicts", "-f", "-"]);
    let (remedy, apply) = ("Install or upgrade the chart, or run:", format!("{} crds | {apply}", shell(program())));
    if !missing.is_empty() {
        faults.push(Line::fail("These CRDs are not installed:", remedy).listing(missing).by(apply.clone()));
    }
    if !outdated.is_empty() {
        let line = match installation.setup.version.as_str() {
            "" | VERSION => Line::fail("The CRDs are upstream's, or an older release's:", remedy).by(apply),
            other => {
                let message = format!("The CRDs are not those of this command, {VERSION}. The controller is {other}.");
                Line::warn(message, "Run the doctor of the controller's release.")
            }
        };
        faults.push(line.listing(outdated));
    }

    let name = &installation.setup.namespace;
    match installation.cluster.get::<Namespace>(None, name).await? {
        None => {
            let line = Line::fail(format!("The records' namespace, {name}, does not exist."), "Create it:");
            faults.push(line.by(installation.kubectl(&["create", "namespace", name])));
        }
        Some(namespace) if namespace.metadata.deletion_timestamp.is_some() => faults.push(Line::fail(
            format!("The records' namespace, {name}, is being deleted, so no disk can be attached."),
            "It goes once no pod uses a volume. Stop those pods, then upgrade the chart to make it again.",
        )),
        Some(_) => {}
    }
    or_pass(faults, format!("The CRDs are current, and the records are in namespace {name}."))
}

fn is_served(crd: &Crd) -> bool {
    let mut conditions = crd.status.iter().flat_map(|status| status.conditions.iter().flatten());
    crd.metadata.deletion_timestamp.is_none() && conditions.any(|it| it.type_ == "Established" && it.status == "True")
}

/// The first thing of `wanted` that `installed` does not have.
fn lack(wanted: &Crd, installed: &Crd) -> Option<String> {
    let wanted = stored(wanted)?;
    let Some(installed) = stored(installed).filter(|version| version.name == wanted.name && version.served) else {
        return Some(format!("{} as its served and stored version", wanted.name));
    };
    if installed.subresources.as_ref().is_none_or(|subresources| subresources.status.is_none()) {
        return Some("the status subresource".into());
    }
    let [wanted, installed] = [wanted, installed].map(|version| version.schema.as_ref()?.open_api_v3_schema.as_ref());
    let (wanted, none) = (wanted?, JSONSchemaProps::default());
    let installed = installed.unwrap_or(&none);
    let has = |rule: &str| installed.x_kubernetes_validations.iter().flatten().any(|it| it.rule == rule);
    let unruled = wanted.x_kubernetes_validations.iter().flatten().any(|it| !has(&it.rule));
    missing_field(wanted, installed).or(unruled.then(|| "the rules that enforce the state table".into()))
}

fn stored(crd: &Crd) -> Option<&CustomResourceDefinitionVersion> {
    crd.spec.versions.iter().find(|version| version.storage)
}

fn missing_field(wanted: &JSONSchemaProps, installed: &JSONSchemaProps) -> Option<String> {
    if let (Some(JSONSchemaPropsOrArray::Schema(wanted)), Some(JSONSchemaPropsOrArray::Schema(installed))) =
        (&wanted.items, &installed.items)
    {
        return missing_field(wanted, installed);
    }
    wanted.properties.iter().flatten().find_map(|(name, field)| {
        match installed.properties.as_ref().and_then(|fields| fields.get(name)) {
            Some(found) => missing_field(field, found).map(|inner| format!("{name}.{inner}")),
            None => Some(name.clone()),
        }
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn lack_without(index: usize, parent: &str, key: &str) -> Option<String> {
        let wanted = diskmoor_api::crds().remove(index);
        let mut installed = json!(wanted);
        let parent = installed.pointer_mut(&format!("/spec/versions/0{parent}")).and_then(Value::as_object_mut);
        parent.unwrap().remove(key).unwrap();
        lack(&wanted, &from_value(installed).unwrap())
    }

    #[test]
    fn a_crd_is_outdated_without_a_nested_field_its_rules_or_its_status_and_not_without_its_columns() {
        let root = "/schema/openAPIV3Schema";
        let writer = format!("{root}/properties/status/properties/writers/items/properties");
        assert_eq!(lack_without(1, &writer, "generation").unwrap(), "status.writers.generation");
        assert!(lack_without(0, root, "x-kubernetes-validations").unwrap().contains("rules"));
        assert!(lack_without(2, "", "subresources").unwrap().contains("subresource"));
        assert_eq!(lack_without(0, "", "additionalPrinterColumns"), None);
    }
}
