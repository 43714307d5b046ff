//! Azure would let the configured identity do the controller's work. Only reads are sent, and no controller is needed.

use std::path::Path;

use diskmoor_cloud::Authority;
use diskmoor_cloud_azure::{AzureCloud, Config, Environment, GroupAccess};

use super::line::{Line, or_pass};

const UNCHECKED: &str = "Correct the file, and run this where its identity can sign in.";

pub(super) async fn check(file: Option<&Path>) -> super::line::Lines {
    let Some(file) = file else {
        return Ok(vec![Line::skip("With --cloud-config, the permissions of that Azure identity are checked too.")]);
    };
    let GroupAccess { group, missing, denied } = match read(file).await {
        Ok(access) => access,
        Err(error) => {
            return Ok(vec![Line::fail(format!("Azure's permissions cannot be read: {error:#}."), UNCHECKED)]);
        }
    };
    let mut faults = Vec::new();
    if !missing.is_empty() {
        let message = format!("The identity lacks these actions on resource group {group}:");
        faults.push(Line::fail(message, "Assign it the role of deploy/azure-role.json there.").listing(missing));
    }
    match denied {
        Ok(denied) if denied.is_empty() => {}
        Ok(denied) => {
            let message = format!("A deny assignment on resource group {group} overrides the identity's roles:");
            let remedy = "On AKS, run `az aks update --nrg-lockdown-restriction-level Unrestricted` before the swap.";
            faults.push(Line::fail(message, remedy).listing(denied));
        }
        Err(error) => {
            let remedy = "Grant Microsoft.Authorization/denyAssignments/read, or look at the group's access control.";
            faults.push(Line::warn(format!("Deny assignments are not checked: {error}."), remedy));
        }
    }
    or_pass(faults, format!("The identity may do the controller's work in resource group {group}."))
}

async fn read(file: &Path) -> anyhow::Result<GroupAccess> {
    let origin = file.display().to_string();
    let bytes = std::fs::read(file).map_err(|error| anyhow::anyhow!("cannot read {origin}: {error}"))?;
    let (config, env) = (Config::parse(&bytes, &origin)?, Environment::of_process());
    Ok(AzureCloud::connect(config, &env, Authority::unlimited()).await?.group_access().await?)
}
