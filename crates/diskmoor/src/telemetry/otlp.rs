//! Sends spans over OTLP/HTTP, as the standard variables say.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use diskmoor_controller::ROOT_MARK;
use opentelemetry::{
    Context, KeyValue,
    trace::{Link, SpanContext, SpanId, SpanKind, TraceId},
};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    resource::{EnvResourceDetector, ResourceDetector},
    trace::{Config, SamplingResult, SdkTracerProvider, ShouldSample, SpanData, SpanExporter},
};
use tracing::{info, warn};
use url::Url;

/// The provider that exports spans, or `None` if traces are not wanted. An error quotes no endpoint and no header,
/// since both can hold credentials.
pub(super) fn provider() -> Result<Option<SdkTracerProvider>, String> {
    let exporters = variable("OTEL_TRACES_EXPORTER").map(|list| list.to_lowercase());
    let disabled = variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    if disabled || exporters.as_deref() == Some("none") {
        return Ok(None);
    }
    if let Some(list) = exporters.as_ref().filter(|list| list.split(',').all(|name| name.trim() != "otlp")) {
        return Err(format!("OTEL_TRACES_EXPORTER is {list:?}; set it to otlp or none"));
    }
    match setting("ENDPOINT") {
        None if exporters.is_none() => return Ok(None),
        Some((name, url)) if !Url::parse(&url).is_ok_and(|url| matches!(url.scheme(), "http" | "https")) => {
            return Err(format!("{name} is not a URL; write it like http://collector:4318"));
        }
        _ => {}
    }
    if let Some((name, protocol)) = setting("PROTOCOL").filter(|(_, protocol)| protocol != "http/protobuf") {
        return Err(format!(
            "{name} is {protocol:?}, and diskmoor speaks only http/protobuf; set that, and the collector's HTTP port, \
             which is usually 4318"
        ));
    }
    if let Some((name, _)) = setting("COMPRESSION").filter(|(_, compression)| compression != "none") {
        return Err(format!("{name} is set, and diskmoor does not compress spans; remove it"));
    }
    let otlp = opentelemetry_otlp::SpanExporter::builder().with_http().build();
    let otlp = otlp.map_err(|_| "the exporter cannot be set up; check the OTEL_EXPORTER_OTLP variables")?;
    let provider = SdkTracerProvider::builder()
        .with_batch_exporter(Exporter { otlp, failing: AtomicBool::new(false) })
        .with_sampler(ByTrace(Config::default().sampler))
        .with_resource(resource());
    Ok(Some(provider.build()))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The variable that decides it, and its value.
fn setting(what: &str) -> Option<(String, String)> {
    let names = [format!("OTEL_EXPORTER_OTLP_TRACES_{what}"), format!("OTEL_EXPORTER_OTLP_{what}")];
    names.into_iter().find_map(|name| variable(&name).map(|value| (name, value)))
}

fn resource() -> Resource {
    let resource = Resource::builder().with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
    let named = variable("OTEL_SERVICE_NAME").is_some()
        || EnvResourceDetector::new().detect().get(&"service.name".into()).is_some();
    if named { resource } else { resource.with_service_name("diskmoor") }.build()
}

/// Asks the configured sampler about every span as if it were a root. Every trace begins in diskmoor, but a root may be
/// made last, and by another process. The samplers go by the trace's id, so all of a trace get the same answer.
#[derive(Clone, Debug)]
struct ByTrace(Box<dyn ShouldSample>);

impl ShouldSample for ByTrace {
    fn should_sample(
        &self,
        _parent: Option<&Context>,
        trace: TraceId,
        name: &str,
        kind: &SpanKind,
        attributes: &[KeyValue],
        links: &[Link],
    ) -> SamplingResult {
        self.0.should_sample(None, trace, name, kind, attributes, links)
    }
}

/// The exporter of spans. It runs on a thread of its own, behind a queue that drops what it has no room for.
#[derive(Debug)]
struct Exporter {
    otlp: opentelemetry_otlp::SpanExporter,
    failing: AtomicBool,
}

impl SpanExporter for Exporter {
    async fn export(&self, mut batch: Vec<SpanData>) -> OTelSdkResult {
        batch.iter_mut().for_each(make_root);
        let result = self.otlp.export(batch).await;
        // The error is left out: it can quote the endpoint and the collector's reply.
        match (self.failing.swap(result.is_err(), Ordering::Relaxed), result.is_err()) {
            (false, true) => warn!(
                "spans are being dropped, because the collector does not take them; check that it serves OTLP over \
                 HTTP, and OTEL_EXPORTER_OTLP_ENDPOINT and OTEL_EXPORTER_OTLP_HEADERS"
            ),
            (true, false) => info!("the collector takes spans again"),
            _ => {}
        }
        result
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.otlp.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}

/// Gives a span its parent's id, if it has [`ROOT_MARK`].
fn make_root(span: &mut SpanData) {
    if let Some(mark) = span.attributes.iter().position(|attribute| attribute.key.as_str() == ROOT_MARK) {
        span.attributes.remove(mark);
        let (own, id) = (&span.span_context, std::mem::replace(&mut span.parent_span_id, SpanId::INVALID));
        span.span_context = SpanContext::new(own.trace_id(), id, own.trace_flags(), false, own.trace_state().clone());
    }
}
