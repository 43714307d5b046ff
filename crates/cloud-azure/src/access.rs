//! What the identity may do in the cluster's resource group, from Azure's lists of permissions and deny assignments.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use diskmoor_types::{CloudError, Code, ErrorKind, Priority};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    arm::{
        Arm, Call,
        limits::{Cost, Policy},
    },
    resource::Group,
};

/// The actions below `Microsoft.Compute/` without which some of the controller's work fails.
const NEEDED: [&str; 11] = [
    "disks/read",
    "disks/write",
    "disks/delete",
    "disks/beginGetAccess/action",
    "snapshots/read",
    "snapshots/write",
    "snapshots/delete",
    "virtualMachines/read",
    "virtualMachines/write",
    "virtualMachineScaleSets/virtualMachines/read",
    "virtualMachineScaleSets/virtualMachines/write",
];
/// The principal that stands for everyone.
const EVERYONE: &str = "00000000-0000-0000-0000-000000000000";

pub struct GroupAccess {
    pub group: String,
    /// The needed actions that no role grants.
    pub missing: Vec<String>,
    /// Each deny assignment that takes needed actions away, with those.
    pub denied: Result<Vec<String>, CloudError>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Permission {
    actions: Vec<String>,
    not_actions: Vec<String>,
}

#[derive(Deserialize)]
struct DenyAssignment {
    properties: Denial,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Denial {
    deny_assignment_name: String,
    permissions: Vec<Permission>,
    do_not_apply_to_child_scopes: bool,
    principals: Vec<Principal>,
    exclude_principals: Vec<Principal>,
}

#[derive(Deserialize)]
struct Principal {
    id: String,
}

pub(crate) async fn read(arm: &Arm, group: &Group) -> Result<GroupAccess, CloudError> {
    let permissions: Vec<Permission> = list(arm, group, "permissions", "").await?;
    let missing = needed().filter(|action| !covers(&permissions, action)).collect();
    let own = object_id(arm.tokens.bearer().await?.to_str().unwrap_or_default());
    let is_own = |principal: &Principal| own.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(&principal.id));
    let describe = |DenyAssignment { properties: denial }| {
        let names_us = denial.principals.iter().any(|it| it.id == EVERYONE || is_own(it));
        let applies = names_us && !denial.exclude_principals.iter().any(is_own) && !denial.do_not_apply_to_child_scopes;
        let actions = Vec::from_iter(needed().filter(|action| applies && covers(&denial.permissions, action)));
        (!actions.is_empty()).then(|| format!("{} denies {}", denial.deny_assignment_name, actions.join(", ")))
    };
    let assignments = list(arm, group, "denyAssignments", "&$filter=atScope()").await;
    let denied = assignments.map(|all| all.into_iter().filter_map(describe).collect());
    Ok(GroupAccess { group: group.name.clone(), missing, denied })
}

fn needed() -> impl Iterator<Item = String> {
    NEEDED.iter().map(|action| format!("Microsoft.Compute/{action}"))
}

async fn list<T: DeserializeOwned>(arm: &Arm, group: &Group, kind: &str, filter: &str) -> Result<Vec<T>, CloudError> {
    let Group { subscription, name } = group;
    let path = format!("/subscriptions/{subscription}/resourceGroups/{name}/providers/Microsoft.Authorization/{kind}");
    let mut url = arm.url(&path, Policy::ListAccess);
    url.set_query(Some(&format!("{}{filter}", url.query().unwrap_or_default())));
    let cost = Cost::new(Policy::ListAccess, subscription, &path);
    let listed = arm.list(Call::get(url, cost, Priority::Primary, format!("list the {kind} of resource group {name}")));
    let absent = format!("resource group {name} does not exist; correct resourceGroup in azure.json");
    listed.await?.ok_or_else(|| CloudError::new(ErrorKind::Final, Code::FailedPrecondition, absent))
}

fn covers(permissions: &[Permission], action: &str) -> bool {
    let action = action.to_lowercase();
    let any = |patterns: &[String]| patterns.iter().any(|pattern| matches(&pattern.to_lowercase(), &action));
    permissions.iter().any(|permission| any(&permission.actions) && !any(&permission.not_actions))
}

/// In a pattern, `*` stands for any text.
fn matches(pattern: &str, action: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == action };
    action.strip_prefix(start).is_some_and(|tail| (0..=tail.len()).any(|skipped| matches(rest, &tail[skipped..])))
}

/// The identity's object id, which is a claim of its token.
fn object_id(bearer: &str) -> Option<String> {
    let claims: Value = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(bearer.split('.').nth(1)?).ok()?).ok()?;
    claims["oid"].as_str().map(Into::into)
}
