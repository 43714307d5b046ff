//! The model's rows as a member of the project sees them, in the form of the microversion that was asked for.

use serde_json::{Value, json};

use super::{CheckedRequest, Request, precise, request::Api};
use crate::{
    openstack::{
        DEFAULT_TYPE, Options, PROJECT_ID, ServerStatus, USER_ID,
        model::{Action, Mapping, Model, Record, ServerRow, SnapshotRow, VolumeRow, VolumeType},
    },
    rest::Reply,
};

const IMAGE: &str = "b1a4c000-0000-4000-8000-00000000d15c";

impl CheckedRequest<'_> {
    /// Adds the fields that came with this microversion, if it was asked for.
    fn since(&self, version: u32, view: &mut Value, fields: Value) {
        if let (Value::Object(view), Value::Object(fields), true) = (view, fields, self.version >= version) {
            view.extend(fields);
        }
    }

    fn summary(&self, collection: &str, id: &str, name: Option<&str>) -> Value {
        let link = |rel, path: &str| json!({"rel": rel, "href": format!("{}{path}/{collection}/{id}", self.url)});
        let base = self.request.base.as_deref().unwrap_or_default();
        json!({"id": id, "name": name, "links": [link("self", base), link("bookmark", &self.request.root)]})
    }

    pub(super) fn server(&self, row: &ServerRow, detail: bool) -> Value {
        let mut view = self.summary("servers", &row.id, Some(&row.spec.name));
        if !detail {
            return view;
        }
        let (status, vm_state, power_state) = row.status.names();
        let volumes = row.mappings.iter().map(|mapping| {
            let mut volume = json!({"id": mapping.volume});
            self.since(3, &mut volume, json!({"delete_on_termination": false}));
            volume
        });
        let zone = if row.status == ServerStatus::ShelvedOffloaded { "" } else { &row.spec.zone };
        let created = row.created.strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
        let fields = json!({
            "status": status,
            "tenant_id": PROJECT_ID,
            "user_id": USER_ID,
            "metadata": {},
            "image": if row.spec.boot_volume { json!("") } else { json!({"id": IMAGE}) },
            "created": created,
            "updated": created,
            "addresses": {},
            "config_drive": if row.spec.config_drive { "True" } else { "" },
            "OS-EXT-AZ:availability_zone": zone,
            "OS-EXT-STS:vm_state": vm_state,
            "OS-EXT-STS:task_state": row.task_state,
            "OS-EXT-STS:power_state": power_state,
            "os-extended-volumes:volumes_attached": volumes.collect::<Vec<_>>(),
        });
        self.since(1, &mut view, fields);
        self.since(9, &mut view, json!({"locked": row.locked}));
        self.since(19, &mut view, json!({"description": null}));
        view
    }

    pub(super) fn mapping(&self, server: &ServerRow, mapping: &Mapping) -> Value {
        let mut view = json!({"volumeId": mapping.volume, "serverId": server.id});
        if let Some(device) = server.device(mapping) {
            view["device"] = device.into();
        }
        self.since(70, &mut view, json!({"tag": null}));
        self.since(79, &mut view, json!({"delete_on_termination": false}));
        self.since(89, &mut view, json!({"attachment_id": mapping.record, "bdm_uuid": mapping.id}));
        if self.version < 89 {
            view["id"] = json!(mapping.volume);
        }
        view
    }

    pub(super) fn action(&self, server: &ServerRow, action: &Action, events: bool) -> Value {
        let (started, ended) = (precise(action.started), action.outcome.map(|(_, at)| precise(at)));
        let result = action.outcome.map(|(well, _)| if well { "Success" } else { "Error" });
        let mut view = json!({
            "action": action.name,
            "instance_uuid": server.id,
            "request_id": action.request,
            "user_id": USER_ID,
            "project_id": PROJECT_ID,
            "start_time": started,
            "message": result.filter(|result| *result == "Error"),
        });
        self.since(58, &mut view, json!({"updated_at": ended.as_ref().unwrap_or(&started)}));
        if events {
            let name = match action.name {
                "delete" => "compute_terminate_instance".into(),
                name if name.contains('_') => format!("compute_{name}"),
                name => format!("compute_{name}_instance"),
            };
            let event = json!({"event": name, "start_time": started, "finish_time": ended, "result": result});
            view["events"] = Vec::from_iter(action.begun.then_some(event)).into();
        }
        view
    }

    pub(super) fn volume(&self, row: &VolumeRow, detail: bool) -> Value {
        let mut view = self.summary("volumes", &row.id, row.name.as_deref());
        if !detail {
            return view;
        }
        let attachments = row.records.iter().filter(|record| record.status == "attached").map(|record| {
            let (device, at) = record.connected.as_ref().map(|(device, at)| (device, precise(*at))).unzip();
            json!({
                "id": row.id,
                "attachment_id": record.id,
                "volume_id": row.id,
                "server_id": record.server,
                "host_name": null,
                "device": device,
                "attached_at": at,
            })
        });
        let fields = json!({
            "status": row.status,
            "size": row.size,
            "availability_zone": row.zone,
            "created_at": precise(row.created),
            "updated_at": row.updated.map(precise),
            "description": row.description,
            "volume_type": row.kind.name,
            "snapshot_id": row.snapshot_id,
            "source_volid": row.source_volid,
            "metadata": row.metadata,
            "user_id": USER_ID,
            "bootable": row.bootable.to_string(),
            "encrypted": false,
            "replication_status": null,
            "consistencygroup_id": null,
            "multiattach": row.kind.multiattach,
            "attachments": attachments.collect::<Vec<_>>(),
        });
        self.since(0, &mut view, fields);
        self.since(13, &mut view, json!({"group_id": null}));
        self.since(63, &mut view, json!({"volume_type_id": row.kind.id}));
        self.since(65, &mut view, json!({"consumes_quota": true}));
        if self.request.method == "GET" {
            view["os-vol-tenant-attr:tenant_id"] = PROJECT_ID.into();
        }
        view
    }

    pub(super) fn snapshot(&self, row: &SnapshotRow, detail: bool) -> Value {
        let mut view = json!({
            "id": row.id,
            "name": row.name,
            "description": row.description,
            "volume_id": row.volume,
            "status": row.status,
            "size": row.size,
            "metadata": row.metadata,
            "created_at": precise(row.created),
            "updated_at": row.updated.map(precise),
        });
        if detail {
            self.since(14, &mut view, json!({"group_snapshot_id": null}));
            self.since(41, &mut view, json!({"user_id": USER_ID}));
        }
        if detail && self.request.method == "GET" {
            let done = matches!(row.status, "available" | "deleting");
            view["os-extended-snapshot-attributes:progress"] = json!(if done { "100%" } else { "0%" });
            view["os-extended-snapshot-attributes:project_id"] = json!(PROJECT_ID);
        }
        view
    }
}

pub(super) fn record((volume, record): (&VolumeRow, &Record), detail: bool) -> Value {
    let mut view = json!({"id": record.id, "status": record.status, "instance": record.server, "volume_id": volume.id});
    if detail {
        view["attached_at"] = json!(record.connected.as_ref().map(|(_, at)| precise(*at)).unwrap_or_default());
        view["detached_at"] = json!("");
        view["attach_mode"] = json!(if record.connected.is_some() { "rw" } else { "null" });
    }
    view
}

pub(super) fn volume_type(kind: &VolumeType, access: bool) -> Value {
    let specs = if kind.multiattach { json!({"multiattach": "<is> True"}) } else { json!({}) };
    let description = (kind.name == DEFAULT_TYPE).then_some("Default Volume Type");
    let mut view =
        json!({"id": kind.id, "name": kind.name, "description": description, "is_public": true, "extra_specs": specs});
    if access {
        view["os-volume-type-access:is_public"] = true.into();
    }
    view
}

pub(super) fn limits(model: &Model) -> Value {
    let (quota, limit) = (model.options.quota, |limit: Option<u32>| limit.map_or(-1, i64::from));
    json!({"limits": {"rate": [], "absolute": {
        "maxTotalVolumes": limit(quota.volumes),
        "maxTotalSnapshots": limit(quota.snapshots),
        "maxTotalVolumeGigabytes": limit(quota.gigabytes),
        "totalVolumesUsed": model.volumes.len(),
        "totalSnapshotsUsed": model.snapshots.len(),
        "totalGigabytesUsed": model.gigabytes_used(),
    }}})
}

pub(super) fn versions(request: &Request, options: &Options, url: &str) -> Reply {
    let (id, path, range) = match request.api {
        Api::Compute => ("v2.1", "v2.1", Some(("2.1", format!("2.{}", options.max_compute_version)))),
        Api::Volume => ("v3.0", "v3", Some(("3.0", format!("3.{}", options.max_volume_version)))),
        _ => ("v3.14", "v3", None),
    };
    let link = json!({"rel": "self", "href": format!("{url}{}/{path}/", request.root)});
    let mut version = json!({"id": id, "status": "stable", "links": [link]});
    if let Some((least, most)) = range {
        (version["status"], version["min_version"], version["version"]) = ("CURRENT".into(), least.into(), most.into());
    }
    match (request.api, request.base.is_some()) {
        (Api::Volume, true) | (Api::Compute, false) => Reply::json(200, json!({"versions": [version]})),
        (Api::Volume, false) => Reply::json(300, json!({"versions": [version]})),
        (_, true) => Reply::json(200, json!({"version": version})),
        (_, false) => Reply::json(300, json!({"versions": {"values": [version]}})),
    }
}
