//! The few fields that we read of a VM, and of a disk or a snapshot.
//!
//! Unknown fields and values pass. What a decision rests on is required, so that a stray `{}` can never be read
//! as "no disks" or "no holders".

mod disk;

use std::collections::BTreeMap;

use diskmoor_types::{self as types, DiskId, Lun, ProvisioningState, Vm, VmId};
use serde::Deserialize;

use crate::resource::VmRef;

pub(crate) use self::disk::DiskModel;

/// The keys of the `backend_properties` of a disk or a VM.
pub(crate) mod property {
    /// The id as Azure spells it.
    pub(crate) const ID: &str = "id";
    pub(crate) const SKU: &str = "sku";
    pub(crate) const SIZE_GIB: &str = "sizeGiB";
    pub(crate) const ENCRYPTION_SET: &str = "diskEncryptionSet";
    pub(crate) const WRITE_ACCELERATOR: &str = "writeAccelerator";
}

#[derive(Deserialize)]
struct Named {
    name: Option<String>,
}

#[derive(Deserialize)]
pub(crate) struct VmModel {
    id: Option<String>,
    name: Option<String>,
    pub(crate) location: Option<String>,
    sku: Option<Named>,
    properties: Option<VmProperties>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct VmProperties {
    vm_id: Option<String>,
    provisioning_state: Option<String>,
    hardware_profile: Option<HardwareProfile>,
    os_profile: Option<OsProfile>,
    storage_profile: Option<StorageProfile>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct HardwareProfile {
    vm_size: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct OsProfile {
    computer_name: Option<String>,
    computer_name_prefix: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct StorageProfile {
    os_disk: Option<OsDisk>,
    data_disks: Option<Vec<DataDisk>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DataDisk {
    lun: Option<i64>,
    managed_disk: Option<ManagedDisk>,
    to_be_detached: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct OsDisk {
    managed_disk: Option<ManagedDisk>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ManagedDisk {
    id: Option<String>,
    disk_encryption_set: Option<SubResource>,
}

#[derive(Deserialize)]
struct SubResource {
    id: Option<String>,
}

impl StorageProfile {
    fn os_disk_encryption_set(&self) -> Option<String> {
        self.os_disk.as_ref()?.managed_disk.as_ref()?.disk_encryption_set.as_ref()?.id.clone()
    }
}

impl VmModel {
    pub(crate) fn id(&self) -> Option<VmId> {
        Some(VmRef::parse(self.id.as_deref()?).ok()?.id())
    }

    /// Whether a node with this id would run on this VM.
    pub(crate) fn answers_to(&self, node_id: &str) -> bool {
        let host = self.properties.as_ref().and_then(|it| it.os_profile.as_ref()?.computer_name.as_ref());
        host.into_iter().chain(&self.name).any(|name| name.eq_ignore_ascii_case(node_id))
    }

    /// The VM in the back ends' terms. Its data disks are in the order of Azure's list.
    pub(crate) fn to_vm(&self) -> Option<Vm> {
        let properties = self.properties.as_ref()?;
        let entry = |disk: &DataDisk| {
            let id = disk.managed_disk.as_ref().and_then(|managed| managed.id.as_deref());
            let lun = Some(Lun::new(disk.lun?.try_into().ok()?));
            Some(types::DataDisk { disk: id.map(DiskId::new), lun, leaving: disk.to_be_detached == Some(true) })
        };
        let size = properties.hardware_profile.as_ref().and_then(|profile| profile.vm_size.clone());
        let storage = properties.storage_profile.as_ref()?;
        Some(Vm {
            id: self.id()?,
            unique_id: properties.vm_id.as_deref().unwrap_or_default().to_ascii_lowercase(),
            provisioning_state: provisioning_state(properties.provisioning_state.as_deref()),
            data_disks: storage.data_disks.iter().flatten().map(entry).collect::<Option<_>>()?,
            size: size.or_else(|| self.sku.as_ref()?.name.clone()),
            deletion_unconfirmed: false,
            backend_properties: present([(property::ENCRYPTION_SET, storage.os_disk_encryption_set())]),
        })
    }
}

#[derive(Deserialize)]
pub(crate) struct ScaleSetModel {
    pub(crate) name: String,
    properties: Option<ScaleSetProperties>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ScaleSetProperties {
    orchestration_mode: Option<String>,
    virtual_machine_profile: Option<VmProperties>,
}

impl ScaleSetModel {
    /// Whether one of its uniform instances could answer to `node_id`.
    pub(crate) fn may_hold(&self, node_id: &str) -> bool {
        let Some(properties) = &self.properties else { return true };
        let flexible = properties.orchestration_mode.as_ref().is_some_and(|mode| mode.eq_ignore_ascii_case("flexible"));
        let profile = properties.virtual_machine_profile.as_ref();
        let prefix = profile.and_then(|it| it.os_profile.as_ref()?.computer_name_prefix.as_deref()).unwrap_or_default();
        !flexible && [prefix, &self.name].iter().any(|start| node_id.to_lowercase().starts_with(&start.to_lowercase()))
    }
}

pub(crate) fn provisioning_state(text: Option<&str>) -> ProvisioningState {
    match text.map(str::to_ascii_lowercase).as_deref() {
        Some("succeeded") => ProvisioningState::Succeeded,
        Some("failed" | "canceled") => ProvisioningState::Failed,
        Some("deleting") => ProvisioningState::Deleting,
        _ => ProvisioningState::Updating,
    }
}

/// The fields that have a value.
fn present<const N: usize>(fields: [(&str, Option<String>); N]) -> BTreeMap<String, String> {
    let keep = |(key, value): (&str, Option<String>)| Some((key.to_owned(), value.filter(|it| !it.is_empty())?));
    fields.into_iter().filter_map(keep).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const COMPUTE: &str = "/subscriptions/s/resourceGroups/G/providers/Microsoft.Compute";

    fn vm(properties: Value) -> Option<Vm> {
        let body = json!({"id": format!("{COMPUTE}/virtualMachines/a"), "new": [], "properties": properties});
        serde_json::from_value::<VmModel>(body).ok()?.to_vm()
    }

    #[test]
    fn an_unknown_state_is_busy_and_an_unmanaged_disk_still_takes_its_slot() {
        let disks = json!([{"lun": 3, "vhd": {"uri": "x"}, "caching": "New", "toBeDetached": null}]);
        let vm = vm(json!({"provisioningState": "Migrating", "storageProfile": {"dataDisks": disks}})).unwrap();
        assert_eq!(vm.provisioning_state, ProvisioningState::Updating);
        assert_eq!(vm.data_disks, [types::DataDisk { disk: None, lun: Some(Lun::new(3)), leaving: false }]);
    }

    #[test]
    fn a_hollow_answer_is_not_read_as_having_no_disks_or_holders() {
        assert_eq!(vm(json!({"provisioningState": "Succeeded"})), None);
        assert_eq!(vm(json!({"storageProfile": {"dataDisks": [{"name": "no-lun"}]}})), None);
        assert!(serde_json::from_str::<DiskModel>("{}").is_err());
    }

    #[test]
    fn a_share_in_an_unknown_form_is_a_holder_unless_the_list_of_holders_accounts_for_it() {
        let a = format!("{COMPUTE}/virtualMachines/a");
        let holders = |listed: Value, shares: &[&str]| {
            let shares = Vec::from_iter(shares.iter().map(|uri| json!({"vmUri": uri})));
            let body =
                json!({"id": "d", "managedBy": a, "managedByExtended": listed, "properties": {"shareInfo": shares}});
            serde_json::from_value::<DiskModel>(body).unwrap().holders().len()
        };
        assert_eq!(holders(json!([a]), &["odd"]), 1);
        assert_eq!(holders(json!([a]), &[&a, "odd"]), 2);
        assert_eq!(holders(json!([a]), &[&format!("{a}b")]), 2);
        assert_eq!(holders(Value::Null, &["odd"]), 2);
    }

    #[test]
    fn a_disk_yields_every_holder_once_and_what_the_node_plugin_needs() {
        let (a, odd) = (format!("{COMPUTE}/virtualMachines/a"), "/some/other/holder");
        let body = json!({
            "id": format!("{COMPUTE}/disks/D"), "managedBy": a, "managedByExtended": [a.to_uppercase()],
            "sku": {"name": "Premium_ZRS"}, "tags": {"writeacceleratorenabled": "true"},
            "properties": {
                "shareInfo": [{"vmUri": odd}], "maxShares": 3, "diskIOPSReadWrite": 500, "diskMBpsReadWrite": 100,
                "creationData": {"logicalSectorSize": 4096}, "encryption": {"diskEncryptionSetId": "/set"},
            },
        });
        let disk = serde_json::from_value::<DiskModel>(body).unwrap().into_disk(DiskId::new("d"));
        assert_eq!(disk.attached_to, [VmId::new(&a)]);
        let expected = json!({
            "skuname": "Premium_ZRS", "maxshares": "3", "diskiopsreadwrite": "500", "diskmbpsreadwrite": "100",
            "logicalsectorsize": "4096", "diskencryptionsetid": "/set",
        });
        assert_eq!(json!(disk.publish_context), expected);
        assert_eq!(
            [&disk.backend_properties[property::WRITE_ACCELERATOR], &disk.backend_properties[property::ENCRYPTION_SET]],
            ["true", "/set"]
        );
    }
}
