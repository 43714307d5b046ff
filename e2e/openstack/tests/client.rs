//! The least that it takes to talk to OpenStack. It shares nothing with the back end.

use std::time::{Duration, Instant};

use reqwest::{Certificate, Method};
use serde_json::{Value, json};

const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub struct Client {
    pub http: reqwest::Client,
    pub token: String,
    pub project: String,
    /// The endpoints of `keystone`, `nova` and `cinder`.
    pub endpoints: Vec<(&'static str, String)>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub body: Value,
    pub headers: reqwest::header::HeaderMap,
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text")).into()
}

/// The login of a user whose project has the same name.
pub fn password_login(user: &str, password: &str) -> Value {
    let named = json!({"name": user, "domain": {"id": "default"}});
    let user = json!({"name": user, "domain": {"id": "default"}, "password": password});
    json!({"auth": {"identity": {"methods": ["password"], "password": {"user": user}}, "scope": {"project": named}}})
}

impl Client {
    pub async fn log_in(auth_url: &str, ca_pem: Option<&str>, user: &str, password: &str) -> Self {
        #[allow(deprecated, reason = "the emulator uses the same provider")]
        drop(rustls::crypto::ring::default_provider().install_default());
        let authorities = ca_pem.map(|pem| Certificate::from_pem(pem.as_bytes()).unwrap());
        let http =
            reqwest::Client::builder().no_proxy().tls_certs_only(authorities).timeout(WAIT_TIMEOUT).build().unwrap();
        let endpoints = vec![("keystone", auth_url.into())];
        let mut client = Self { http, token: String::new(), project: String::new(), endpoints };
        let answer = client.expect("POST keystone /auth/tokens", password_login(user, password)).await;
        client.token = answer.headers["x-subject-token"].to_str().unwrap().into();
        client.project = text(&answer.body["token"]["project"]["id"]);
        for (name, kind) in [("nova", "compute"), ("cinder", "block-storage")] {
            let services = answer.body["token"]["catalog"].as_array().unwrap();
            let endpoints = &services.iter().find(|service| service["type"] == kind).unwrap()["endpoints"];
            let mut endpoints = endpoints.as_array().unwrap().iter();
            let public = endpoints.find(|it| it["interface"] == "public" && it["region_id"] == "RegionOne").unwrap();
            client.endpoints.push((name, text(&public["url"])));
        }
        client
    }

    /// `call` is like `GET cinder /volumes 3.0`. The microversion may be left out, and a null body is none.
    pub async fn send(&self, call: &str, body: Value) -> Answer {
        self.try_send(call, body).await.unwrap()
    }

    pub async fn try_send(&self, call: &str, body: Value) -> reqwest::Result<Answer> {
        let words: Vec<_> = call.split(' ').collect();
        let (_, endpoint) = self.endpoints.iter().find(|(name, _)| *name == words[1]).unwrap();
        let mut request = self.http.request(words[0].parse::<Method>().unwrap(), format!("{endpoint}{}", words[2]));
        request = match words[1] {
            "nova" => request.header("openstack-api-version", format!("compute {}", words.get(3).unwrap_or(&"2.60"))),
            "cinder" => request.header("openstack-api-version", format!("volume {}", words.get(3).unwrap_or(&"3.42"))),
            _ => request,
        };
        if !words[2].starts_with("/auth") {
            request = request.header("x-auth-token", &self.token);
        }
        let response = if body.is_null() { request } else { request.json(&body) }.send().await?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Ok(Answer { status, headers, body: response.json().await.unwrap_or_default() })
    }

    pub async fn expect(&self, call: &str, body: Value) -> Answer {
        let answer = self.send(call, body).await;
        assert!(answer.status < 300, "{call}: {answer:?}");
        answer
    }

    /// Reads `what`, such as `cinder /volumes/ID`, until it has `wanted` at `pointer`.
    pub async fn until(&self, what: &str, pointer: &str, wanted: impl Into<Value>) {
        let (wanted, start) = (wanted.into(), Instant::now());
        loop {
            let body = self.send(&format!("GET {what}"), Value::Null).await.body;
            if body.pointer(pointer) == Some(&wanted) {
                return;
            }
            assert!(start.elapsed() < WAIT_TIMEOUT, "{what} never had {wanted} at {pointer}: {body}");
            tokio::time::sleep((start.elapsed() / 2).min(Duration::from_millis(500))).await;
        }
    }

    pub async fn volume_becomes(&self, id: &str, status: &str) {
        self.until(&format!("cinder /volumes/{id}"), "/volume/status", status).await;
    }

    pub async fn server_becomes(&self, id: &str, status: &str) {
        self.until(&format!("nova /servers/{id}"), "/server/status", status).await;
        self.until(&format!("nova /servers/{id}"), "/server/OS-EXT-STS:task_state", Value::Null).await;
    }

    pub async fn goes(&self, what: &str) {
        self.until(what, "/itemNotFound/code", 404).await;
    }
}
