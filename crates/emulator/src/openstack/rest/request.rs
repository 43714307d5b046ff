//! A request as plain data: which service it is for, what it asks, and the checks that Nova and Cinder share.

use axum::http::{HeaderMap, Method, Uri};
use serde_json::{Value, json};

use crate::openstack::{ApiError, Op, PROJECT_ID, error::Answer, model::Metadata};

/// What an endpoint's path starts with, apart from the public ones of the main region.
pub(super) const INTERNAL: &str = "internal";
pub(super) const ELSEWHERE: &str = "two";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Api {
    Identity,
    Compute,
    Volume,
    None,
}

pub struct Request {
    pub(super) method: Method,
    pub(super) path: String,
    pub(super) query: Vec<(String, String)>,
    /// The request's body, or `None` if it is not JSON.
    pub(super) body: Option<Value>,
    pub(super) api: Api,
    pub(super) elsewhere: bool,
    /// The path of the service's version document.
    pub(super) root: String,
    /// The path up to `rest`, if that has the API's version.
    pub(super) base: Option<String>,
    rest: Vec<String>,
    pub(super) id: String,
    headers: HeaderMap,
}

/// Part of a list, and the link to the next part.
pub(super) struct Page<T> {
    pub items: Vec<T>,
    pub next: Option<String>,
}

impl Request {
    pub fn new(method: Method, uri: &Uri, headers: HeaderMap, body: &[u8]) -> Self {
        let parts: Vec<_> = uri.path().split('/').filter(|part| !part.is_empty()).collect();
        let service = usize::from(matches!(parts.first(), Some(&(INTERNAL | ELSEWHERE))));
        let (api, version) = match parts.get(service) {
            Some(&"identity") => (Api::Identity, "v3"),
            Some(&"compute") => (Api::Compute, "v2.1"),
            Some(&"volume") => (Api::Volume, "v3"),
            _ => (Api::None, ""),
        };
        let versioned = parts.get(service + 1) == Some(&version);
        let project = versioned && parts.get(service + 2) == Some(&PROJECT_ID);
        let start = service + 1 + usize::from(versioned) + usize::from(project);
        let prefix = |count| parts.iter().take(count).map(|part| format!("/{part}")).collect();
        Self {
            method,
            path: uri.path().into(),
            query: url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect(),
            body: serde_json::from_slice(body).ok(),
            api,
            elsewhere: parts.first() == Some(&ELSEWHERE),
            root: prefix(service + 1),
            base: versioned.then(|| prefix(start)),
            rest: parts.iter().skip(start).map(|part| (*part).into()).collect(),
            id: format!("req-{}", uuid::Uuid::new_v4()),
            headers,
        }
    }

    pub(super) fn rest(&self) -> Vec<&str> {
        self.rest.iter().map(String::as_str).collect()
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub(super) fn query(&self, name: &str) -> Option<&str> {
        self.query.iter().rfind(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub(super) fn field(&self, pointer: &str) -> &Value {
        self.body.as_ref().and_then(|body| body.pointer(pointer)).unwrap_or(&Value::Null)
    }

    pub(super) fn text(&self, pointer: &str) -> Option<String> {
        self.field(pointer).as_str().map(str::to_owned)
    }

    /// The one key of an action's body.
    pub(super) fn action(&self) -> &str {
        self.field("").as_object().and_then(|body| body.keys().next()).map_or("", String::as_str)
    }

    pub(super) fn op(&self) -> Op {
        match (self.api, self.method.as_str(), &self.rest()[..]) {
            (Api::None, ..) => Op::Unknown,
            (_, "GET", []) => Op::Discovery,
            _ if self.base.is_none() => Op::Unknown,
            (Api::Identity, "POST", ["auth", "tokens"]) => Op::Token,
            (Api::Compute, "GET", _) => Op::ReadServer,
            (Api::Compute, "POST", ["servers", _, "os-volume_attachments"]) => Op::Attach,
            (Api::Compute, "DELETE", ["servers", _, "os-volume_attachments", _]) => Op::Detach,
            (Api::Compute, "POST", ["servers", _, "action"]) if self.action() == "os-stop" => Op::Stop,
            (Api::Compute, "POST", ["servers", _, "action"]) if self.action() == "os-start" => Op::Start,
            (Api::Volume, "GET", ["snapshots", ..]) => Op::ReadSnapshot,
            (Api::Volume, "GET", _) => Op::ReadVolume,
            (Api::Volume, "POST", ["volumes"]) => Op::CreateVolume,
            (Api::Volume, "DELETE", ["volumes", _]) => Op::DeleteVolume,
            (Api::Volume, "POST", ["volumes", _, "action"]) if self.action() == "os-extend" => Op::Extend,
            (Api::Volume, _, ["volumes", _, "metadata"]) => Op::UpdateVolume,
            (Api::Volume, "POST", ["snapshots"]) => Op::CreateSnapshot,
            (Api::Volume, "DELETE", ["snapshots", _]) => Op::DeleteSnapshot,
            (Api::Volume, "DELETE", ["attachments", _]) => Op::DeleteAttachment,
            _ => Op::Unknown,
        }
    }

    /// The minor microversion that is asked of `service`, whose range is `major.least` to `major.most`.
    pub(super) fn microversion(&self, service: &str, major: u32, (least, most): (u32, u32)) -> Answer<u32> {
        let modern = self.header("openstack-api-version").and_then(|text| text.strip_prefix(service));
        let legacy = self.header("x-openstack-nova-api-version").filter(|_| self.api == Api::Compute);
        let asked = match modern.or(legacy).map(str::trim) {
            None => return Ok(least),
            Some("latest") => return Ok(most),
            Some(asked) => asked,
        };
        match asked.split_once('.').map(|(major, minor)| (major.parse::<u32>(), minor.parse::<u32>())) {
            Some((Ok(given), Ok(minor))) if given == major && (least..=most).contains(&minor) => Ok(minor),
            Some((Ok(_), Ok(_))) => Err(ApiError::new(
                406,
                format!(
                    "Version {asked} is not supported by the API. Minimum is {major}.{least} and maximum is \
                     {major}.{most}."
                ),
            )),
            _ => Err(ApiError::new(
                400,
                format!("API Version String {asked} is of invalid format. Must be of format MajorNum.MinorNum."),
            )),
        }
    }

    /// A full page has a link to the next, even if that is empty. `Err` has a marker that is not in `all`.
    pub(super) fn page<T>(
        &self,
        url: &str,
        most: usize,
        mut all: impl Iterator<Item = T>,
        id: impl Fn(&T) -> &str,
        wanted: impl Fn(&T) -> bool,
    ) -> Result<Page<T>, &str> {
        if let Some(marker) = self.query("marker") {
            all.find(|item| id(item) == marker).ok_or(marker)?;
        }
        let number = |name| self.query(name).and_then(|number| number.parse::<usize>().ok());
        let limit = number("limit").map_or(most, |limit| limit.min(most));
        let items: Vec<_> = all.filter(wanted).skip(number("offset").unwrap_or(0)).take(limit).collect();
        let next = items.last().filter(|_| items.len() == limit).map(|last| {
            let mut query = url::form_urlencoded::Serializer::new(String::new());
            query.extend_pairs(self.query.iter().filter(|(key, _)| key != "marker")).append_pair("marker", id(last));
            format!("{url}{}?{}", self.path, query.finish())
        });
        Ok(Page { items, next })
    }

    pub(super) fn metadata(&self, pointer: &str) -> Answer<Metadata> {
        let entry = |(key, value): (&String, &Value)| match value.as_str() {
            Some(text) if text.chars().count() <= 255 => Ok((key.clone(), text.to_owned())),
            Some(_) => Err(ApiError::invalid_field(key, value, "is too long")),
            None => Err(ApiError::invalid_field(key, value, "is not of type 'string'")),
        };
        self.field(pointer).as_object().into_iter().flatten().map(entry).collect()
    }
}

impl<T> Page<T> {
    pub fn render(self, name: &str, view: impl Fn(T) -> Value) -> Value {
        let mut body = json!({name: self.items.into_iter().map(view).collect::<Vec<_>>()});
        if let Some(next) = self.next {
            body[format!("{name}_links")] = json!([{"rel": "next", "href": next}]);
        }
        body
    }
}
