//! Taking, reading and deleting snapshots.
//!
//! One for another region is cut beside its disk as `local_NAME`, copied once that is complete, and the local one is
//! then deleted. Each call takes the next step that is due. The names are upstream's, so either driver can finish.

use diskmoor_types::{CloudError, Code, DiskId, ErrorKind, ProvisioningState, Snapshot, SnapshotRequest};
use reqwest::Method;
use serde_json::{Value, json};

use super::{
    create::bytes,
    disk_operation::{DiskOperation, never_final, uncertain},
    naming::{self, Mark, SOURCE_TAG},
    parameters::{Parameters, SNAPSHOTS},
};
use crate::{
    arm::{
        Admission, Call,
        catalogue::as_denial,
        limits::{Cost, Policy},
    },
    config::{endpoints::Dialect, region},
    models::DiskModel,
    resource::{DiskRef, Kind},
};

/// A request for a snapshot whose parameters have been checked.
pub(super) struct Request<'a> {
    wanted: &'a SnapshotRequest,
    source: DiskRef,
    pub(super) target: DiskRef,
    /// The snapshot's region, or `None` for the disk's own.
    region: Option<String>,
    /// The body of the PUT, without its location.
    body: Value,
}

impl<'a> Request<'a> {
    pub(super) fn new(wanted: &'a SnapshotRequest, dialect: Dialect) -> Result<Self, CloudError> {
        let (source, parameters) = (DiskRef::parse(&wanted.source)?, Parameters::read(SNAPSHOTS, &wanted.parameters)?);
        let mut properties = json!({"creationData": {"createOption": "Copy", "sourceResourceId": source.path()}});
        let incremental =
            parameters.get("incremental").is_none_or(|stated| !stated.value.eq_ignore_ascii_case("false"));
        if dialect == Dialect::Azure {
            properties["incremental"] = json!(incremental);
        }
        let settings: [(&str, &[&str]); 3] = [
            ("dataAccessAuthMode", &["None", "AzureActiveDirectory"]),
            ("networkAccessPolicy", &["DenyAll", "AllowPrivate", "AllowAll"]),
            ("publicNetworkAccess", &["Disabled", "Enabled"]),
        ];
        for (key, choices) in settings {
            if let Some(choice) = parameters.choice(key, choices)? {
                properties[key] = json!(choice);
            }
        }
        if dialect == Dialect::Azure {
            // Azure's own default lets anyone with the right export the data over the internet.
            let is_public = properties["networkAccessPolicy"] == "AllowAll";
            let defaults = [
                ("networkAccessPolicy", "DenyAll"),
                ("publicNetworkAccess", if is_public { "Enabled" } else { "Disabled" }),
            ];
            for (key, default) in defaults {
                if properties[key].is_null() {
                    properties[key] = json!(default);
                }
            }
        }
        let instant = "instantAccessDurationMinutes";
        match parameters.number(instant)? {
            Some(minutes @ 60..=300) => properties["creationData"][instant] = json!(minutes),
            _ => parameters.forbid(instant, "use 60 to 300")?,
        }
        if dialect == Dialect::Stack {
            let mut keys = settings.into_iter().map(|(key, _)| key).chain([instant]);
            keys.try_for_each(|key| parameters.forbid(key, "Azure Stack has no such setting"))?;
        }
        let target = match &wanted.known {
            Some(handle) => DiskRef::parse_as(Kind::Snapshot, handle)?,
            None => DiskRef {
                kind: Kind::Snapshot,
                group: parameters.group(&source.group)?,
                name: naming::valid_name(&wanted.name),
            },
        };
        let body = json!({"tags": naming::snapshot_tags(wanted, &parameters)?, "properties": properties});
        Ok(Self { wanted, source, target, region: parameters.location()?, body })
    }

    fn report(&self, found: &DiskModel) -> Snapshot {
        let handle = self.wanted.known.clone().unwrap_or_else(|| self.target.path());
        Snapshot { source: Some(self.wanted.source.clone()), ..report(&handle, found) }
    }
}

pub(super) fn report(handle: &str, found: &DiskModel) -> Snapshot {
    let taken = found.time_created().and_then(|time| time.parse().ok());
    Snapshot {
        handle: handle.into(),
        source: disk_of(found).map(Into::into),
        ready: found.is_ready(),
        taken,
        bytes: bytes(found),
    }
}

fn disk_of(snapshot: &DiskModel) -> Option<&str> {
    let named = [snapshot.tag(SOURCE_TAG), snapshot.source()];
    named.into_iter().flatten().find(|handle| DiskRef::parse(handle).is_ok())
}

fn is_copy(snapshot: &DiskModel) -> bool {
    snapshot.source().is_some_and(|source| DiskRef::parse_as(Kind::Snapshot, source).is_ok())
}

impl DiskOperation<'_> {
    pub(super) async fn take(&self, request: &Request<'_>) -> Result<Snapshot, CloudError> {
        let (local, known, mut admission) = (self.local(), request.wanted.known.is_some(), None);
        loop {
            if let Some(found) = self.existing(request, &mut admission).await? {
                if is_copy(&found) && found.is_ready() {
                    local.delete(Some(Mark::Driver)).await.map_err(never_final)?;
                }
                return Ok(request.report(&found));
            }
            if (known || request.region.is_some())
                && let Some(found) = local.existing(request, &mut admission).await?
            {
                if found.is_partial() {
                    return Ok(Snapshot { ready: false, ..request.report(&found) });
                }
                let Some(region) = &request.region else {
                    let why = "it is for another region, and its class no longer says which; set location again";
                    return Err(self.refusal(ErrorKind::Uncertain, Code::InvalidArgument, why));
                };
                let mut body = request.body.clone();
                body["properties"]["creationData"] =
                    json!({"createOption": "CopyStart", "sourceResourceId": local.disk.path()});
                match self.put(body, region, &local.disk, &mut admission).await.map_err(never_final)? {
                    // Ready only once a later call has deleted the local one.
                    Some(copy) => return Ok(Snapshot { ready: false, ..request.report(&copy) }),
                    None => continue,
                }
            }

            // The snapshot's time has been reported. Cutting it again would pass later data off as that.
            if known {
                let message = format!("{} was deleted before it was complete; take another", self.disk);
                return Err(CloudError::new(ErrorKind::Final, Code::NotFound, message));
            }
            let disk = self.on(&request.source).read().await?.ok_or_else(|| self.lacks(&request.source))?;
            let here = disk.location.as_deref().and_then(region).or(self.provisioner.home.region.clone());
            let here = here.unwrap_or_default();
            let travels = request.region.as_ref().is_some_and(|region| *region != here);
            if travels && request.body["properties"]["incremental"] != true {
                let why = "only an incremental snapshot can go to another region; use a class without location";
                return Err(self.refusal(ErrorKind::Final, Code::InvalidArgument, why));
            }
            let disk_operation = if travels { &local } else { self };
            let mut body = request.body.clone();
            if let Some(edge_zone) = &self.provisioner.home.extended_location {
                body["extendedLocation"] = json!(edge_zone);
            }
            if let Some(cut) = disk_operation.put(body, &here, &request.source, &mut admission).await? {
                return Ok(Snapshot { ready: cut.is_ready() && !travels, ..request.report(&cut) });
            }
        }
    }

    pub(super) async fn look_up(&self, handle: &str) -> Result<Option<Snapshot>, CloudError> {
        match self.read().await? {
            Some(found) if found.provisioning_state() == ProvisioningState::Failed => Err(self.spoiled()),
            Some(found) => Ok(Some(report(handle, &found))),
            None => {
                let local = self.local().read().await?.filter(|found| Mark::Driver.is_on(found));
                Ok(local.map(|found| Snapshot { ready: false, ..report(handle, &found) }))
            }
        }
    }

    pub(super) async fn discard(&self) -> Result<(), CloudError> {
        self.delete(None).await?;
        self.local().delete(Some(Mark::Driver)).await
    }

    fn local(&self) -> Self {
        let name: String = format!("local_{}", self.disk.name).chars().take(80).collect();
        self.on(&DiskRef { name, ..self.disk.clone() })
    }

    /// The snapshot that an earlier call made. One that has failed is deleted, if it may be made again.
    async fn existing(
        &self,
        request: &Request<'_>,
        admission: &mut Option<Admission>,
    ) -> Result<Option<DiskModel>, CloudError> {
        // A subscription that we cannot see proves nothing about what is in it.
        let Some(found) = self.read_at_rest(admission).await.map_err(as_denial)? else { return Ok(None) };
        let of_another = match disk_of(&found) {
            Some(disk) => DiskRef::parse(disk)?.id() != request.source.id(),
            None => found.source().map(DiskId::new) != Some(self.local().disk.id()),
        };
        if of_another {
            let why = "it exists already, and is not of this disk; use another name";
            return Err(self.refusal(ErrorKind::Final, Code::AlreadyExists, why));
        }
        match found.provisioning_state() {
            ProvisioningState::Failed if request.wanted.known.is_some() && !is_copy(&found) => Err(self.spoiled()),
            ProvisioningState::Failed => self.delete(None).await.map(|()| None).map_err(never_final),
            _ => Ok(Some(found)),
        }
    }

    /// Sends the snapshot's PUT. Gives `None` if nothing was sent, since the reads have gone stale.
    async fn put(
        &self,
        mut body: Value,
        region: &str,
        source: &DiskRef,
        admission: &mut Option<Admission>,
    ) -> Result<Option<DiskModel>, CloudError> {
        body["location"] = json!(region);
        let cost = Cost::new(Policy::PutSnapshot, &self.disk.group.subscription, &source.path());
        let call = Call { cost, ..self.call(Method::PUT, &self.disk.path(), Policy::PutSnapshot, Some(&body)) };
        if !self.write(&call, admission).await? {
            return Ok(None);
        }
        let found = self.read_at_rest(admission).await.map_err(uncertain)?;
        found
            .filter(|found| found.provisioning_state() == ProvisioningState::Succeeded)
            .map(Some)
            .ok_or_else(|| self.undone())
    }

    fn spoiled(&self) -> CloudError {
        let message = format!(
            "{} has failed, as when its disk grows before the snapshot is complete; delete it and take another",
            self.disk
        );
        CloudError::new(ErrorKind::Final, Code::Internal, message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn export_policy(parameters: &[(&str, &str)], dialect: Dialect) -> Value {
        let wanted = SnapshotRequest {
            name: "snapshot".into(),
            source: "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/d".into(),
            parameters: parameters.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
            ..SnapshotRequest::default()
        };
        let properties = &Request::new(&wanted, dialect).unwrap().body["properties"];
        json!([properties["networkAccessPolicy"], properties["publicNetworkAccess"]])
    }

    #[test]
    fn a_snapshot_cannot_be_exported_unless_its_class_allows_that() {
        assert_eq!(export_policy(&[], Dialect::Azure), json!(["DenyAll", "Disabled"]));
        assert_eq!(
            export_policy(&[("networkAccessPolicy", "AllowAll")], Dialect::Azure),
            json!(["AllowAll", "Enabled"])
        );
        let private = [("networkAccessPolicy", "AllowAll"), ("publicNetworkAccess", "Disabled")];
        assert_eq!(export_policy(&private, Dialect::Azure), json!(["AllowAll", "Disabled"]));
        assert_eq!(export_policy(&[], Dialect::Stack), json!([null, null]));
    }
}
