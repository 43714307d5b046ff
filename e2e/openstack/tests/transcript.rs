//! Writes calls and answers down, without what differs from one cloud or run to the next.

use std::ops::Deref;

use regex::Regex;
use serde_json::Value;

use crate::{
    client::{Answer, Client, text},
    stage::TargetCloud,
};

/// Fields that the emulator does not serve, or serves with values of its own.
const NOT_COMPARED: &str = "catalog audit_ids roles updated updated_at media-types \
    connection_info service_uuid shared_targets \
    maxTotalBackups maxTotalBackupGigabytes totalBackupsUsed totalBackupGigabytesUsed \
    hostId flavor image accessIPv4 accessIPv6 progress key_name security_groups tags \
    OS-DCF:diskConfig OS-SRV-USG:launched_at OS-SRV-USG:terminated_at";

/// Dereferences to a client whose calls are not written down.
pub struct Transcript {
    pub stage: TargetCloud,
    pub client: Client,
    /// Text, and what stands for it.
    names: Vec<(String, String)>,
    entries: Vec<String>,
}

impl Transcript {
    pub async fn of(stage: TargetCloud) -> Self {
        let client = stage.member().await;
        let root = |(name, url): &(&str, String)| (url.rsplit_once('/').unwrap().0.to_owned(), format!("<{name}>"));
        let mut names: Vec<_> = client.endpoints.iter().map(root).collect();
        let [password, _, secret] = stage.proofs();
        names.extend([(password, "<secret>".into()), (secret, "<secret>".into())]);
        names.push((client.project.clone(), "<project>".into()));
        Self { stage, client, names, entries: Vec::new() }
    }

    /// Has `id` written as `<name>`, also in the entries so far.
    pub fn name(&mut self, name: &str, id: String) -> String {
        self.names.push((id.clone(), format!("<{name}>")));
        id
    }

    pub fn note(&mut self, note: impl ToString) {
        self.entries.push(format!("# {}", note.to_string()));
    }

    pub async fn call(&mut self, call: &str, mut body: Value) -> Answer {
        let answer = self.client.send(call, body.clone()).await;
        let mut heard = answer.body.clone();
        prune(&mut heard);
        body.sort_all_objects();
        let [body, heard] = [body, heard].map(|it| if it.is_null() { String::new() } else { format!(" {it}") });
        let retry = answer.headers.get("retry-after").map(|after| format!(" Retry-After: {after:?}"));
        self.entries.push(format!("{call}{body}\n{}{}{heard}", answer.status, retry.unwrap_or_default()));
        answer
    }

    pub async fn get(&mut self, what: &str) -> Value {
        self.call(&format!("GET {what}"), Value::Null).await.body
    }

    /// Writes down only these parts of the answer.
    pub async fn glance(&mut self, what: &str, pointers: &[&str]) {
        let mut body = self.client.expect(&format!("GET {what}"), Value::Null).await.body;
        body.sort_all_objects();
        let parts =
            pointers.iter().map(|pointer| format!("{pointer} = {}", body.pointer(pointer).unwrap_or(&Value::Null)));
        self.entries.push(format!("GET {what}\n{}", parts.collect::<Vec<_>>().join("\n")));
    }

    pub async fn delete(&mut self, what: &str) {
        self.call(&format!("DELETE {what}"), Value::Null).await;
    }

    /// Posts a `volume` or a `snapshot`, and returns its id.
    pub async fn create(&mut self, name: &str, kind: &str, fields: Value) -> String {
        let answer = self.call(&format!("POST cinder /{kind}s"), serde_json::json!({kind: fields})).await;
        self.name(name, text(&answer.body[kind]["id"]))
    }

    pub fn finish(self) -> String {
        let named = self.names.iter().fold(self.entries.join("\n\n") + "\n", |all, (id, name)| all.replace(id, name));
        let patterns = [
            ("[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", "<id>"),
            (r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", "<time>"),
            (r"<time>\.\d{6}", "<time>.<micro>"),
            ("x{200,}", "<long>"),
        ];
        patterns.iter().fold(named, |all, (pattern, name)| Regex::new(pattern).unwrap().replace_all(&all, *name).into())
    }
}

impl Deref for Transcript {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

fn prune(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|key, _| NOT_COMPARED.split(' ').all(|ignored| ignored != key));
            fields.sort_keys();
            fields.values_mut().for_each(prune);
        }
        Value::Array(items) => {
            items.retain(|item| item["rel"] != "describedby");
            items.iter_mut().for_each(prune);
        }
        _ => {}
    }
}
