//! The body of a write that replaces a VM's whole disk list.
//!
//! A disk left out is detached, and a field left out is reset. So entries are copied as raw JSON, never through a
//! typed model, and only those that the update names are touched.

use diskmoor_core::cloud::Vm;
use serde_json::{Value, json};

use super::change::{Arrival, Change};
use crate::config::endpoints::Dialect;

/// `fresh` and `raw` are two views of one read, which has passed [`Change::check`].
pub(super) fn body(change: &Change, fresh: &Vm, raw: &Value, dialect: Dialect) -> Value {
    if change.is_empty() {
        return json!({"properties": {}});
    }
    let listed = raw["properties"]["storageProfile"]["dataDisks"].as_array().into_iter().flatten();
    let mut disks = Vec::new();
    for (entry, raw) in fresh.entries.iter().zip(listed) {
        if entry.disk.as_ref().is_some_and(|disk| change.deleted.contains(disk)) {
            continue;
        }
        let mut raw = raw.clone();
        let departures = || change.departures.iter().filter(|it| entry.disk.as_ref() == Some(&it.disk));
        if departures().next().is_some() {
            if dialect == Dialect::Stack {
                continue;
            }
            raw["toBeDetached"] = json!(true);
        }
        if departures().any(|it| it.force) {
            raw["detachOption"] = json!("ForceDetach");
        }
        disks.push(raw);
    }
    disks.extend(change.arrivals.iter().filter(|it| fresh.entry(&it.disk).is_none()).map(|it| entry(it, dialect)));
    json!({"properties": {"storageProfile": {"dataDisks": disks}}})
}

fn entry(arrival: &Arrival, dialect: Dialect) -> Value {
    let mut entry = json!({
        "lun": arrival.lun.number(),
        "name": arrival.resource_id.rsplit('/').next(),
        "createOption": "Attach",
        "caching": arrival.caching,
        "managedDisk": {"id": arrival.resource_id},
    });
    if let Some(id) = &arrival.encryption_set {
        entry["managedDisk"]["diskEncryptionSet"] = json!({"id": id});
    }
    if arrival.write_accelerator {
        entry["writeAcceleratorEnabled"] = json!(true);
    }
    if dialect == Dialect::Azure {
        entry["deleteOption"] = json!("Detach");
    }
    entry
}
