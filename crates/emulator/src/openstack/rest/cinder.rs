//! Cinder's routes.

use serde_json::{Value, json};

use super::{CheckedRequest, Request, ok, view};
use crate::{
    openstack::{
        ApiError,
        error::Answer,
        model::{Metadata, Model, NewSnapshot, NewVolume, Record, SnapshotRow, VolumeRow},
    },
    rest::Reply,
};

const HAS_ATTACHMENTS: u32 = 27;
const REFUSES_FILTERS: u32 = 31;
const EXTENDS_IN_USE: u32 = 42;
const SNAPSHOTS_IN_USE: u32 = 66;

pub(super) fn serve(model: &mut Model, asked: &CheckedRequest) -> Answer<Reply> {
    let request = asked.request;
    let accepted = |()| Reply::empty(202);
    match (request.method.as_str(), &request.rest()[..]) {
        ("GET", ["volumes", detail @ ..]) if matches!(detail, [] | ["detail"]) => {
            list_volumes(model, asked, !detail.is_empty())
        }
        ("GET", ["volumes", id]) => ok(json!({"volume": asked.volume(model.volume(id)?, true)})),
        ("POST", ["volumes"]) => {
            let id = model.create_volume(new_volume(request)?)?;
            Ok(Reply::json(202, json!({"volume": asked.volume(model.volume(&id)?, true)})))
        }
        ("DELETE", ["volumes", id]) => model.delete_volume(id).map(accepted),
        ("POST", ["volumes", id, "action"]) => match request.action() {
            "os-extend" => {
                let size = size(request, "/os-extend/new_size")?.unwrap_or_default();
                model.extend(id, size, asked.version >= EXTENDS_IN_USE).map(accepted)
            }
            "os-force_detach" => Err(for_administrators("force_detach")),
            "os-reset_status" => Err(for_administrators("reset_status")),
            action => Err(ApiError::new(400, format!("There is no such action: {action}"))),
        },
        (method @ ("GET" | "POST" | "PUT"), ["volumes", id, "metadata"]) => {
            let (new, metadata) = (request.metadata("/metadata")?, &mut model.volume_mut(id)?.metadata);
            metadata.retain(|_, _| method != "PUT");
            metadata.extend(new);
            ok(json!({"metadata": metadata}))
        }

        ("GET", ["snapshots", detail @ ..]) if matches!(detail, [] | ["detail"]) => {
            list_snapshots(model, asked, !detail.is_empty())
        }
        ("GET", ["snapshots", id]) => ok(json!({"snapshot": asked.snapshot(model.snapshot(id)?, true)})),
        ("POST", ["snapshots"]) => {
            let id = model.create_snapshot(new_snapshot(asked)?)?;
            Ok(Reply::json(202, json!({"snapshot": asked.snapshot(model.snapshot(&id)?, true)})))
        }
        ("DELETE", ["snapshots", id]) => model.delete_snapshot(id).map(accepted),

        (_, ["attachments", ..]) if asked.version < HAS_ATTACHMENTS => Err(ApiError::no_route()),
        ("GET", ["attachments", detail @ ..]) if matches!(detail, [] | ["detail"]) => {
            list_records(model, asked, !detail.is_empty())
        }
        ("GET", ["attachments", id]) => ok(json!({"attachment": view::record(model.record(id)?, true)})),
        ("DELETE", ["attachments", id]) => {
            let volume = model.delete_record(id)?;
            let volume = model.volume(&volume)?;
            let left = volume.records.iter().map(|record| view::record((volume, record), false));
            ok(json!({"attachments": left.collect::<Vec<_>>()}))
        }

        ("GET", ["types"]) => {
            let all: Vec<_> = model.types.iter().rev().map(|kind| view::volume_type(kind, true)).collect();
            ok(json!({"volume_types": all}))
        }
        ("GET", ["types", "default"]) => ok(json!({"volume_type": view::volume_type(&model.types[0], false)})),
        ("GET", ["types", id]) => {
            let kind = model.types.iter().find(|kind| kind.id == *id);
            let kind = kind.ok_or_else(|| ApiError::missing("Volume type", id))?;
            ok(json!({"volume_type": view::volume_type(kind, true)}))
        }
        ("GET", ["os-availability-zone"]) => {
            let zone = |name| json!({"zoneName": name, "zoneState": {"available": true}});
            ok(json!({"availabilityZoneInfo": model.options.volume_zones.iter().map(zone).collect::<Vec<_>>()}))
        }
        ("GET", ["limits"]) => ok(view::limits(model)),
        _ => Err(ApiError::no_route()),
    }
}

fn for_administrators(action: &str) -> ApiError {
    let rule = format!("volume_extension:volume_admin_actions:{action}");
    ApiError::new(403, format!("Policy doesn't allow {rule} to be performed."))
}

fn size(request: &Request, pointer: &str) -> Answer<Option<u32>> {
    let given = request.field(pointer);
    let number = given.as_u64().and_then(|size| size.try_into().ok()).or_else(|| given.as_str()?.parse().ok());
    let field = pointer.rsplit('/').next().unwrap_or_default();
    match number {
        None if given.is_null() => Ok(None),
        None => Err(ApiError::invalid_field(field, given, "is not of type 'integer', 'string', 'null'")),
        Some(0) => Err(ApiError::invalid_field(field, given, "is less than the minimum of 1")),
        size => Ok(size),
    }
}

/// A name or a description.
fn label(request: &Request, object: &str, field: &str) -> Answer<Option<String>> {
    match request.text(&format!("/{object}/{field}")) {
        Some(text) if text.chars().count() > 255 => {
            Err(ApiError::invalid_input(format!("{field} has {} characters, more than 255.", text.chars().count())))
        }
        text => Ok(text.map(|text| text.trim().into())),
    }
}

fn new_volume(request: &Request) -> Answer<NewVolume> {
    let new = NewVolume {
        name: label(request, "volume", "name")?,
        description: label(request, "volume", "description")?,
        size: size(request, "/volume/size")?,
        kind: request.text("/volume/volume_type").filter(|kind| !kind.is_empty()),
        zone: request.text("/volume/availability_zone").filter(|zone| !zone.is_empty()),
        metadata: request.metadata("/volume/metadata")?,
        snapshot_id: request.text("/volume/snapshot_id"),
        source_volid: request.text("/volume/source_volid"),
    };
    if new.size.is_none() && new.snapshot_id.is_none() && new.source_volid.is_none() {
        return Err(ApiError::new(400, ApiError::MALFORMED));
    }
    if *request.field("/volume/multiattach") == true {
        let message = "multiattach parameter has been removed. The default behavior is to use multiattach enabled \
                       volume types. Contact your administrator to create a multiattach enabled volume type and use it \
                       to create multiattach volumes.";
        return Err(ApiError::new(400, message));
    }
    Ok(new)
}

fn new_snapshot(asked: &CheckedRequest) -> Answer<NewSnapshot> {
    let (request, implied) = (asked.request, asked.version >= SNAPSHOTS_IN_USE);
    let force = request.field("/snapshot/force");
    let force = force.as_bool().or_else(|| force.as_str().map(|text| text.eq_ignore_ascii_case("true")));
    if implied && force == Some(false) {
        let message = "Since microversion 3.66 the 'force' flag is invalid for this request.  For backward \
                       compatability, however, when the 'force' flag is passed with a value evaluating to True, it is \
                       silently ignored.";
        return Err(ApiError::new(400, message));
    }
    Ok(NewSnapshot {
        name: label(request, "snapshot", "name")?,
        description: label(request, "snapshot", "description")?,
        volume: request.text("/snapshot/volume_id").unwrap_or_default(),
        metadata: request.metadata("/snapshot/metadata")?,
        even_in_use: force.unwrap_or(implied),
    })
}

impl CheckedRequest<'_> {
    /// Filters are exact. Early microversions ignore one that they do not know.
    fn check_filters(&self, known: &[&str]) -> Answer<()> {
        let general = ["limit", "marker", "offset", "all_tenants"];
        let keys = self.request.query.iter().map(|(key, _)| key.as_str());
        let unknown: Vec<_> = keys.filter(|key| !known.contains(key) && !general.contains(key)).collect();
        if unknown.is_empty() || self.version < REFUSES_FILTERS {
            return Ok(());
        }
        Err(ApiError::new(400, format!("Invalid filters {} are found in query options.", unknown.join(","))))
    }

    fn lets_through(&self, filter: &str, value: Option<&str>) -> bool {
        self.request.query(filter).is_none_or(|wanted| Some(wanted) == value)
    }

    /// The filter is a dictionary as Python writes it, which JSON with strings also is.
    fn lets_metadata_through(&self, metadata: &Metadata) -> bool {
        let Some(filter) = self.request.query("metadata") else { return true };
        let parse = |text: &str| serde_json::from_str::<Metadata>(text).ok();
        let wanted = parse(filter).or_else(|| parse(&filter.replace('\'', "\"")));
        wanted.is_some_and(|wanted| wanted.iter().all(|(key, value)| metadata.get(key) == Some(value)))
    }
}

fn list_volumes(model: &Model, asked: &CheckedRequest, detail: bool) -> Answer<Reply> {
    asked.check_filters(&["name", "status", "availability_zone", "metadata"])?;
    let wanted = |row: &&VolumeRow| {
        asked.lets_through("name", row.name.as_deref())
            && asked.lets_through("status", Some(&row.status))
            && asked.lets_through("availability_zone", Some(&row.zone))
            && asked.lets_metadata_through(&row.metadata)
    };
    let page =
        asked.request.page(asked.url, model.options.page_size, model.volumes.iter().rev(), |row| &row.id, wanted);
    ok(page.map_err(|marker| ApiError::missing("Volume", marker))?.render("volumes", |row| asked.volume(row, detail)))
}

fn list_snapshots(model: &Model, asked: &CheckedRequest, detail: bool) -> Answer<Reply> {
    asked.check_filters(&["name", "status", "volume_id", "metadata"])?;
    let wanted = |row: &&SnapshotRow| {
        asked.lets_through("name", row.name.as_deref())
            && asked.lets_through("status", Some(row.status))
            && asked.lets_through("volume_id", Some(&row.volume))
            && asked.lets_metadata_through(&row.metadata)
    };
    let page =
        asked.request.page(asked.url, model.options.page_size, model.snapshots.iter().rev(), |it| &it.id, wanted);
    let page = page.map_err(|marker| ApiError::missing("Snapshot", marker))?;
    ok(page.render("snapshots", |row| asked.snapshot(row, detail)))
}

/// Lists Cinder's attachments. That list has pages, but no links between them.
fn list_records(model: &Model, asked: &CheckedRequest, detail: bool) -> Answer<Reply> {
    asked.check_filters(&["volume_id", "instance_id", "status", "attach_status"])?;
    let wanted = |(volume, record): &(&VolumeRow, &Record)| {
        asked.lets_through("volume_id", Some(&volume.id))
            && asked.lets_through("instance_id", Some(&record.server))
            && ["status", "attach_status"].iter().all(|filter| asked.lets_through(filter, Some(record.status)))
    };
    let page = asked.request.page(asked.url, model.options.page_size, model.records().rev(), |it| &it.1.id, wanted);
    let page = page.map_err(ApiError::missing_record)?;
    ok(json!({"attachments": page.items.into_iter().map(|it| view::record(it, detail)).collect::<Vec<Value>>()}))
}
