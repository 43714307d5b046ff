//! An OTLP receiver on loopback.

use std::sync::{Arc, Mutex, MutexGuard};

use axum::{
    Router,
    body::Bytes,
    http::{HeaderMap, StatusCode},
    routing::post,
};
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::{KeyValue, any_value::Value},
    trace::v1::Span,
};
use prost::Message;
use tokio::net::TcpListener;

/// What the exporter is told to send as `x-key`. Without it, a request is refused.
pub const KEY: &str = "key-of-the-collector";

pub struct Collector {
    url: String,
    received: Arc<Mutex<Received>>,
}

#[derive(Default)]
pub struct Received {
    /// The spans, each with the name of the service that sent it.
    pub spans: Vec<(String, Span)>,
    /// Every request's body.
    pub bytes: Vec<u8>,
    /// Every request is refused, with a reply that quotes its headers.
    pub refusing: bool,
}

impl Collector {
    pub async fn start() -> Self {
        let received = Arc::new(Mutex::new(Received::default()));
        let sink = received.clone();
        let receive = async move |headers: HeaderMap, body: Bytes| sink.lock().unwrap().take(&headers, &body);
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, Router::new().route("/v1/traces", post(receive))).into_future());
        Self { url, received }
    }

    /// The variables that send a process's spans here at once, and `more`.
    pub fn env<'a>(&'a self, more: &[(&'a str, &'a str)]) -> Vec<(&'a str, &'a str)> {
        let own = [
            ("OTEL_EXPORTER_OTLP_ENDPOINT", self.url.as_str()),
            ("OTEL_EXPORTER_OTLP_HEADERS", "x-key=key-of-the-collector"),
            ("OTEL_BSP_SCHEDULE_DELAY", "100"),
        ];
        [&own, more].concat()
    }

    pub fn received(&self) -> MutexGuard<'_, Received> {
        self.received.lock().unwrap()
    }

    pub fn find(&self, holds: impl Fn(&str, &Span) -> bool) -> Option<Span> {
        self.received().spans.iter().find(|(service, span)| holds(service, span)).map(|(_, span)| span.clone())
    }
}

impl Received {
    fn take(&mut self, headers: &HeaderMap, body: &[u8]) -> (StatusCode, String) {
        self.bytes.extend(body);
        if self.refusing || headers.get("x-key").is_none_or(|key| key != KEY) {
            return (StatusCode::UNAUTHORIZED, format!("{headers:?}"));
        }
        for batch in ExportTraceServiceRequest::decode(body).unwrap().resource_spans {
            let service = text(&batch.resource.unwrap().attributes, "service.name").to_owned();
            let spans = batch.scope_spans.into_iter().flat_map(|scope| scope.spans);
            self.spans.extend(spans.map(|span| (service.clone(), span)));
        }
        (StatusCode::OK, String::new())
    }
}

/// The text of an attribute, which is empty if there is none.
pub fn text<'a>(attributes: &'a [KeyValue], key: &str) -> &'a str {
    match attributes.iter().find(|it| it.key == key).and_then(|it| it.value.as_ref()?.value.as_ref()) {
        Some(Value::StringValue(text)) => text,
        _ => "",
    }
}
