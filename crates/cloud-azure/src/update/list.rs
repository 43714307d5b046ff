//! The body of a write that replaces a VM's whole disk list.
//!
//! A disk left out is detached, and a field left out is reset. So entries are copied as raw JSON, never through a
//! typed model, and only those that the update names are touched.

use diskmoor_types::Vm;
use serde_json::{Value, json};

use super::change::{Change, DiskToAttach};
use crate::config::endpoints::Dialect;

/// `fresh` and `raw` are two views of one read, which has passed [`Change::check`].
pub(super) fn body(change: &Change, fresh: &Vm, raw: &Value, dialect: Dialect) -> Value {
    if change.is_empty() {
        return json!({"properties": {}});
    }
    let listed = raw["properties"]["storageProfile"]["dataDisks"].as_array().into_iter().flatten();
    let mut disks = Vec::new();
    for (entry, raw) in fresh.data_disks.iter().zip(listed) {
        if entry.disk.as_ref().is_some_and(|disk| change.deleted.contains(disk)) {
            continue;
        }
        let mut raw = raw.clone();
        let to_detach = || change.to_detach.iter().filter(|it| entry.disk.as_ref() == Some(&it.disk));
        if to_detach().next().is_some() {
            if dialect == Dialect::Stack {
                continue;
            }
            raw["toBeDetached"] = json!(true);
        }
        if to_detach().any(|it| it.force) {
            raw["detachOption"] = json!("ForceDetach");
        }
        // Azure can list this entry, and then refuses every list that repeats it.
        if raw["managedDisk"]["storageAccountType"] == "PremiumV2_LRS" {
            raw["caching"] = json!("None");
        }
        disks.push(raw);
    }
    disks.extend(change.to_attach.iter().filter(|it| fresh.data_disk(&it.disk).is_none()).map(|it| entry(it, dialect)));
    json!({"properties": {"storageProfile": {"dataDisks": disks}}})
}

fn entry(arrival: &DiskToAttach, dialect: Dialect) -> Value {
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
