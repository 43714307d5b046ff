//! The endpoints that need no token: those that issue one, and those that say where to find them.

use std::collections::BTreeMap;

use serde_json::json;

use super::{Reply, Request, Service, route::Login};
use crate::{ArmError, TENANT, identity::Credential};

const JWT_BEARER: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";
/// Audiences that stand for ARM, besides the emulator's own URL. They are only compared, never contacted.
const ARM_AUDIENCES: [&str; 6] = [
    "https://management.azure.com",
    "https://management.core.windows.net",
    "https://management.usgovcloudapi.net",
    "https://management.core.usgovcloudapi.net",
    "https://management.chinacloudapi.cn",
    "https://management.core.chinacloudapi.cn",
];

/// The error in OAuth's shape.
pub(super) fn refusal(error: &ArmError) -> Reply {
    Reply::json(error.status, json!({"error": error.code, "error_description": error.message}))
        .retry_after(error.retry_after)
}

fn bad_request(description: impl Into<String>) -> ArmError {
    ArmError::new(400, "invalid_request", description)
}

fn bad_client(description: impl Into<String>) -> ArmError {
    ArmError::new(401, "invalid_client", description)
}

fn check_tenant(tenant: &str) -> Result<(), ArmError> {
    match tenant {
        "adfs" | TENANT => Ok(()),
        _ => Err(bad_request(format!("AADSTS90002: Tenant '{tenant}' not found."))),
    }
}

impl Service {
    pub(super) fn login(&mut self, endpoint: &Login, request: &Request) -> Reply {
        let url = &self.url;
        let reply = match endpoint {
            Login::Token { tenant } => check_tenant(tenant).and_then(|()| self.client_token(request)),
            Login::ManagedToken => self.managed_token(request),
            Login::OpenId { tenant, v2 } => check_tenant(tenant).map(|()| {
                let version = if *v2 { "/v2.0" } else { "" };
                let document = json!({
                    "issuer": format!("{url}/{tenant}{version}"),
                    "authorization_endpoint": format!("{url}/{tenant}/oauth2{version}/authorize"),
                    "token_endpoint": format!("{url}/{tenant}/oauth2{version}/token"),
                });
                Reply::json(200, document)
            }),
            Login::Endpoints => {
                let url = format!("{url}/");
                let authentication = json!({"loginEndpoint": url, "audiences": [url], "tenant": "common"});
                let cloud =
                    json!({"name": "AzureStackCloud", "resourceManager": url, "authentication": authentication});
                request.checked_api_version().map(|_| Reply::json(200, json!([cloud])))
            }
        };
        reply.unwrap_or_else(|error| refusal(&error))
    }

    fn client_token(&mut self, request: &Request) -> Result<Reply, ArmError> {
        let form: BTreeMap<_, _> = url::form_urlencoded::parse(&request.body).collect();
        let field = |name: &str| form.get(name).map(|value| value.as_ref());
        if field("grant_type") != Some("client_credentials") {
            return Err(ArmError::new(
                400,
                "unsupported_grant_type",
                "AADSTS70003: Only client_credentials is served.",
            ));
        }
        let client = field("client_id").unwrap_or_default();
        let proofs = self.identity.proofs(client).ok_or_else(|| {
            let description = format!("AADSTS700016: Application with identifier '{client}' was not found.");
            ArmError::new(400, "unauthorized_client", description)
        })?;
        match (field("client_secret"), field("client_assertion")) {
            (Some(sent), None) if proofs.iter().any(|proof| matches!(proof, Credential::Secret(it) if it == sent)) => {}
            (Some(_), None) => return Err(bad_client("AADSTS7000215: Invalid client secret provided.")),
            (None, Some(assertion)) if field("client_assertion_type") == Some(JWT_BEARER) => {
                self.check_assertion(proofs, assertion, client, request)?;
            }
            _ => return Err(bad_client("AADSTS7000218: Send either client_secret or a jwt-bearer client_assertion.")),
        }
        let scoped = field("scope").and_then(|scopes| scopes.split(' ').find_map(|it| it.strip_suffix("/.default")));
        let audience = scoped.or(field("resource").filter(|_| !request.path.contains("/v2.0/")));
        // The v2.0 endpoint sends numbers; the older ones send them as strings.
        self.grant(audience, request.path.contains("/v2.0/"))
    }

    fn check_assertion(
        &self,
        proofs: &[Credential],
        sent: &str,
        client: &str,
        request: &Request,
    ) -> Result<(), ArmError> {
        let mut description = "AADSTS700213: No matching federated identity record found for the assertion.".to_owned();
        for proof in proofs {
            match proof {
                Credential::Federated(token) if token.trim() == sent.trim() => return Ok(()),
                Credential::Certificate(certificate) => {
                    let token_url = format!("{}{}", self.url, request.path);
                    match certificate.verify(sent, client, &token_url, self.wall_clock(self.model.now).as_second()) {
                        Ok(()) => return Ok(()),
                        Err(problem) => description = format!("AADSTS700027: Invalid client assertion: {problem}."),
                    }
                }
                _ => {}
            }
        }
        Err(bad_client(description))
    }

    fn managed_token(&mut self, request: &Request) -> Result<Reply, ArmError> {
        if request.header("metadata") != Some("true") {
            return Err(bad_request("Required metadata header not specified"));
        }
        request.checked_api_version().map_err(|error| bad_request(error.message))?;
        let (client, resource) = (request.query("client_id"), request.query("msi_res_id"));
        let fits = |asked: Option<&str>, has: &str| asked.is_none_or(|asked| asked.eq_ignore_ascii_case(has));
        let system_assigned = client.is_none() && resource.is_none();
        if !system_assigned && !self.identity.managed().any(|it| fits(client, it.0) && fits(resource, it.1)) {
            return Err(bad_request("Identity not found"));
        }
        self.grant(request.query("resource"), false)
    }

    fn grant(&mut self, audience: Option<&str>, numeric: bool) -> Result<Reply, ArmError> {
        let audience = audience.ok_or_else(|| {
            ArmError::new(400, "invalid_scope", "AADSTS1002012: Name a resource, or a scope that ends in /.default.")
        })?;
        let bare = audience.trim_end_matches('/');
        if bare != self.url && !ARM_AUDIENCES.contains(&bare) {
            let description = format!("AADSTS500011: The resource principal named {audience} was not found.");
            return Err(ArmError::new(400, "invalid_resource", description));
        }
        let (now, lifetime) = (self.model.now, self.model.options.token_lifetime);
        let mut body = json!({"token_type": "Bearer", "access_token": self.identity.issue_token(now, lifetime)});
        if numeric {
            body["expires_in"] = json!(lifetime.as_secs());
            body["ext_expires_in"] = json!(lifetime.as_secs());
        } else {
            body["expires_in"] = json!(lifetime.as_secs().to_string());
            body["expires_on"] = json!(self.wall_clock(now + lifetime).as_second().to_string());
            body["resource"] = json!(audience);
        }
        Ok(Reply::json(200, body))
    }
}
