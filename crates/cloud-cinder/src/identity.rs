//! Keystone: one token for all calls, renewed early, and the services' addresses from its catalog.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use diskmoor_cloud::{
    Authority,
    http::{Bounds, Http, Reply},
};
use diskmoor_types::{CloudError, Code, ErrorKind};
use jiff::Timestamp;
use reqwest::{Method, header::HeaderValue};
use serde_json::{Value, json};
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};
use url::Url;

use crate::{
    api::{Service, below, json_request},
    config::{Config, Credential, NameScope, Scope},
};

/// Keystone can lock an account after a few wrong passwords, so waiting calls share one failure.
const FAILURE_STANDS: Duration = Duration::from_secs(5);
/// Calls wait for a login, so one that is not yet needed must not hang.
const EARLY_RENEWAL_LIMIT: Duration = Duration::from_secs(3);
const USUAL_LIFETIME: Duration = Duration::from_secs(3600);

pub(crate) struct Keystone {
    config: Config,
    http: Http,
    authority: Authority,
    state: Mutex<State>,
}

struct State {
    /// The credential that was read last.
    credential: Credential,
    /// The project of the first token. In any other, all of the cluster's volumes would read as deleted.
    project: Option<String>,
    session: Option<Arc<Session>>,
    failure: Option<(Instant, CloudError)>,
}

pub(crate) struct Session {
    pub(crate) token: HeaderValue,
    nova: Url,
    cinder: Url,
    begun: Instant,
    lifetime: Duration,
}

impl Session {
    pub(crate) fn endpoint(&self, service: Service) -> &Url {
        match service {
            Service::Nova => &self.nova,
            Service::Cinder => &self.cinder,
        }
    }
}

impl Keystone {
    pub(crate) fn new(config: Config, http: Http, authority: Authority) -> Self {
        let state = State { credential: config.credential.clone(), project: None, session: None, failure: None };
        Self { config, http, authority, state: state.into() }
    }

    /// A session other than `refused`. Renewal begins at half the lifetime, because Nova goes on using the token for
    /// its own calls to Cinder. Until it succeeds, the old token serves.
    pub(crate) async fn session(&self, refused: Option<&Arc<Session>>) -> Result<Arc<Session>, CloudError> {
        let mut state = self.state.lock().await;
        state.session.take_if(|it| refused.is_some_and(|refused| Arc::ptr_eq(it, refused)));
        let valid = state.session.clone().filter(|it| it.begun.elapsed() < it.lifetime);
        if let Some(young) = valid.clone().filter(|it| it.begun.elapsed() < it.lifetime / 2) {
            return Ok(young);
        }
        if let Some((_, error)) = state.failure.as_ref().filter(|(at, _)| at.elapsed() < FAILURE_STANDS) {
            return valid.ok_or_else(|| error.clone());
        }
        self.authority.check()?;
        let limit = if valid.is_some() { EARLY_RENEWAL_LIMIT } else { Duration::MAX };
        let late = |_| Err(unavailable("Keystone is slow to renew the token; the old one serves for now".into()));
        match timeout(limit, self.log_in(&mut state)).await.unwrap_or_else(late) {
            Ok(session) => Ok(state.session.insert(session.into()).clone()),
            Err(error) => {
                tracing::warn!(%error, "cannot get a token");
                state.failure = Some((Instant::now(), error.clone()));
                valid.ok_or(error)
            }
        }
    }

    async fn log_in(&self, state: &mut State) -> Result<Session, CloudError> {
        match self.config.reread_credential() {
            Ok(credential) => state.credential = credential,
            Err(error) => tracing::warn!(%error, "logging in with the credential that was read last"),
        }
        let (url, begun) = (below(&self.config.auth_url, "auth/tokens"), Instant::now());
        let request = json_request(Method::POST, url, Some(&proof(&state.credential)));
        let reply = self.http.send(request, Bounds::READ).await.map_err(|error| unavailable(error.to_string()))?;
        let token = reply.headers.get("x-subject-token").filter(|_| reply.status.is_success());
        let mut token = token.cloned().ok_or_else(|| self.refusal(&state.credential, &reply))?;
        token.set_sensitive(true);
        let body: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
        let about = &body["token"];
        // Both times are Keystone's, so our own clock does not matter.
        let time = |key: &str| about[key].as_str()?.parse::<Timestamp>().ok();
        let lifetime = time("expires_at").zip(time("issued_at")).map(|(end, start)| end.duration_since(start));
        let project = about["project"]["id"].as_str().unwrap_or_default();
        let first = state.project.get_or_insert_with(|| project.into());
        if first != project {
            return Err(unavailable(format!(
                "the new credential is for project {project}, not {first}; correct it, or restart"
            )));
        }
        Ok(Session {
            token,
            nova: self.locate(about, &["compute"], "v2.1")?,
            cinder: self.locate(about, &["volumev3", "block-storage", "block-store"], &format!("v3/{project}"))?,
            lifetime: lifetime.and_then(|it| it.try_into().ok()).unwrap_or(USUAL_LIFETIME),
            begun,
        })
    }

    /// Keystone's own words are left out: they can repeat what was sent.
    fn refusal(&self, credential: &Credential, reply: &Reply) -> CloudError {
        let cause = format!("Keystone at {} answered {}", self.config.auth_url, reply.status);
        let keys = match credential {
            Credential::Password { .. } => "the user, the password, the project and their domains",
            Credential::Application { .. } => "that the application credential has not expired, and its id and secret",
        };
        match reply.status.as_u16() {
            400 | 401 | 403 => {
                CloudError::new(ErrorKind::Final, Code::Unauthenticated, format!("{cause}; check {keys}"))
            }
            429 | 500.. => unavailable(format!("{cause}; if this lasts, check the cloud's status")),
            _ => unavailable(format!("{cause}, with no token; check auth-url")),
        }
    }

    /// `version` is added to an address that has none.
    fn locate(&self, token: &Value, types: &[&str], version: &str) -> Result<Url, CloudError> {
        let Config { region, interface, .. } = &self.config;
        let region_of = |it: &Value| it["region_id"].as_str().or(it["region"].as_str()).unwrap_or_default().to_owned();
        let services =
            types.iter().flat_map(|kind| items(&token["catalog"]).filter(move |service| service["type"] == *kind));
        let offered: Vec<&Value> =
            services.flat_map(|it| items(&it["endpoints"])).filter(|it| it["interface"] == *interface).collect();
        let regions = Vec::from_iter(offered.iter().copied().map(region_of).collect::<BTreeSet<_>>());
        let chosen =
            offered.iter().find(|it| region.as_ref().map_or(regions.len() == 1, |ours| region_of(it) == *ours));
        let kind = types[0];
        let url = chosen.and_then(|it| Url::parse(it["url"].as_str()?).ok());
        let Some(url) = url.filter(|url| matches!(url.scheme(), "http" | "https")) else {
            return Err(unavailable(match (chosen, &regions[..]) {
                (Some(_), _) => format!("the catalog's {kind} endpoint is not a URL; tell the cloud's administrator"),
                (None, []) => format!("the catalog has no {interface} {kind} endpoint; check os-endpoint-type"),
                (None, _) => format!("the catalog has {kind} in {}; set `region` to the cluster's", regions.join(", ")),
            }));
        };
        let versioned = url.path().split('/').any(|segment| matches!(segment, "v2" | "v2.1" | "v3"));
        Ok(if versioned { url } else { below(&url, version) })
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn unavailable(message: String) -> CloudError {
    CloudError::new(ErrorKind::Retryable, Code::Unavailable, message)
}

fn proof(credential: &Credential) -> Value {
    match credential {
        Credential::Password { user, password, scope } => {
            let mut user = name(user);
            user["password"] = password.expose().into();
            let scope = match scope {
                Scope::Project(project) => json!({"project": name(project)}),
                Scope::Trust(id) => json!({"OS-TRUST:trust": {"id": id}}),
            };
            json!({"auth": {"identity": {"methods": ["password"], "password": {"user": user}}, "scope": scope}})
        }
        // It has its own project, and a scope is refused.
        Credential::Application { credential, secret } => {
            let mut credential = name(credential);
            credential["secret"] = secret.expose().into();
            json!({"auth": {"identity": {"methods": ["application_credential"], "application_credential": credential}}})
        }
    }
}

fn name(who: &NameScope) -> Value {
    match who {
        NameScope::Id(id) => json!({"id": id}),
        NameScope::Domain(name) => json!({"name": name}),
        NameScope::InDomain(own, domain) => json!({"name": own, "domain": name(domain)}),
        NameScope::OfUser(own, user) => json!({"name": own, "user": name(user)}),
    }
}
