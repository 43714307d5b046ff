//! Nova's routes.

use regex::Regex;
use serde_json::json;

use super::{CheckedRequest, ok};
use crate::{
    openstack::{
        ApiError,
        error::Answer,
        model::{Model, ServerRow},
    },
    rest::Reply,
};

const ATTACHMENTS: &str = "os-volume_attachments";
const ACTIONS: &str = "os-instance-actions";

pub(super) fn serve(model: &mut Model, asked: &CheckedRequest) -> Answer<Reply> {
    let request = asked.request;
    match (request.method.as_str(), &request.rest()[..]) {
        ("GET", ["servers"]) => list(model, asked, false),
        ("GET", ["servers", "detail"]) => list(model, asked, true),
        ("GET", ["servers", id]) => ok(json!({"server": asked.server(model.server(id)?, true)})),
        ("GET", ["servers", id, ATTACHMENTS]) => {
            let server = model.server(id)?;
            let all = server.mappings.iter().map(|mapping| asked.mapping(server, mapping));
            ok(json!({"volumeAttachments": all.collect::<Vec<_>>()}))
        }
        ("GET", ["servers", id, ATTACHMENTS, volume]) => {
            let server = model.server(id)?;
            ok(json!({"volumeAttachment": asked.mapping(server, server.mapping(volume)?)}))
        }
        ("POST", ["servers", id, ATTACHMENTS]) => attach(model, asked, id),
        ("DELETE", ["servers", id, ATTACHMENTS, volume]) => {
            model.detach(id, volume, Some(&request.id)).map(|()| Reply::empty(202))
        }
        ("POST", ["servers", id, "action"]) => match request.action() {
            action @ ("os-start" | "os-stop") => {
                model.switch(id, action == "os-start", &request.id).map(|()| Reply::empty(202))
            }
            action => Err(ApiError::new(400, format!("There is no such action: {action}"))),
        },
        ("GET", ["servers", id, ACTIONS]) => {
            let server = with_actions(model, asked, id)?;
            let all = server.actions.iter().rev().map(|action| asked.action(server, action, false));
            ok(json!({"instanceActions": all.collect::<Vec<_>>()}))
        }
        ("GET", ["servers", id, ACTIONS, wanted]) => {
            let server = with_actions(model, asked, id)?;
            let action = server.actions.iter().find(|action| action.request == *wanted);
            let action = action.ok_or_else(|| ApiError::new(404, format!("Action {wanted} not found")))?;
            ok(json!({"instanceAction": asked.action(server, action, asked.version >= 51)}))
        }
        _ => Err(ApiError::no_route()),
    }
}

fn with_actions<'a>(model: &'a Model, asked: &CheckedRequest, id: &str) -> Answer<&'a ServerRow> {
    if asked.version >= 21 { model.server_even_if_deleted(id) } else { model.server(id) }
}

/// The name is a pattern that can match anywhere. Other filters than it and the status are ignored.
fn list(model: &Model, asked: &CheckedRequest, detail: bool) -> Answer<Reply> {
    let request = asked.request;
    let pattern = request.query("name").unwrap_or_default();
    let why = || format!("Invalid input for query parameters name. Value: {pattern}. '{pattern}' is not a 'regex'");
    let name = Regex::new(pattern).map_err(|_| ApiError::new(400, why()))?;
    let wanted = |row: &&ServerRow| {
        let status = request.query("status").is_none_or(|status| status.eq_ignore_ascii_case(row.status.names().0));
        status && name.is_match(&row.spec.name)
    };
    let page = request.page(asked.url, model.options.page_size, model.servers.iter().rev(), |row| &row.id, wanted);
    let page = page.map_err(|marker| ApiError::new(400, format!("marker [{marker}] not found")))?;
    ok(page.render("servers", |row| asked.server(row, detail)))
}

fn attach(model: &mut Model, asked: &CheckedRequest, id: &str) -> Answer<Reply> {
    let given = asked.request.field("/volumeAttachment/volumeId");
    let volume = given.as_str().filter(|id| id.parse::<uuid::Uuid>().is_ok());
    let volume = volume.ok_or_else(|| ApiError::invalid_field("volumeId", given, "is not a 'uuid'"))?;
    model.attach(id, volume, asked.version >= 60, Some(&asked.request.id))?;
    if asked.version >= 101 {
        return Ok(Reply::empty(202));
    }
    // This answer kept its form when 2.89 changed that of the reads.
    let (server, asked) = (model.server(id)?, CheckedRequest { version: asked.version.min(88), ..*asked });
    let mapping = server.mapping(volume)?;
    let mut view = asked.mapping(server, mapping);
    view["device"] = json!(server.device(mapping));
    ok(json!({"volumeAttachment": view}))
}
