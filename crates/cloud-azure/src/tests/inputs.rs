//! Properties that hold for any id, parameter or configuration, however garbled.

use diskmoor_cloud::{Cloud, contract::corrupt};
use proptest::{collection::vec, prelude::*};
use url::Url;

use super::{Code, Config, Options, TestCloud, json, provisioning::volume_request};
use crate::resource::{DiskRef, VmRef};

const COMPUTE: &str = "/subscriptions/S-1/resourceGroups/MC_(group)/providers/Microsoft.Compute";
const SECRET: &str = "hunter2hunter2";

fn edits() -> impl Strategy<Value = Vec<(usize, u8)>> {
    vec(any::<(usize, u8)>(), 0..4)
}

/// Whether the path becomes a URL with no segment lost, added or turned into a query.
fn stays_a_path(path: &str, segments: usize) -> bool {
    let url = Url::parse(&format!("https://arm.invalid{path}")).unwrap();
    (url.query(), url.fragment(), url.path_segments().unwrap().count()) == (None, None, segments)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_handle_is_refused_or_has_one_identity_that_stays_a_path(edits in edits()) {
        match DiskRef::parse(&corrupt(&format!("{COMPUTE}/disks/Data.1"), &edits)) {
            Ok(disk) => {
                prop_assert_eq!(DiskRef::parse(disk.id().as_str()).map(|again| again.id()), Ok(disk.id()));
                prop_assert!(stays_a_path(&disk.path(), 8), "{disk:?}");
            }
            Err(error) => prop_assert!(!edits.is_empty() && error.code == Code::InvalidArgument, "{error}"),
        }
    }

    #[test]
    fn so_is_a_provider_id(edits in edits()) {
        let text = format!("azure://{COMPUTE}/virtualMachineScaleSets/Pool/virtualMachines/12");
        match VmRef::parse(&corrupt(&text, &edits)) {
            Ok(vm) => {
                prop_assert_eq!(VmRef::parse(vm.id().as_str()).map(|again| again.id()), Ok(vm.id()));
                prop_assert!(stays_a_path(vm.id().as_str(), 10), "{vm:?}");
            }
            Err(error) => prop_assert!(!edits.is_empty() && error.code == Code::InvalidArgument, "{error}"),
        }
    }

    #[test]
    fn a_configuration_is_read_or_refused_by_its_name_without_its_secret(edits in edits(), as_json: bool) {
        let fields = [("tenantId", "t"), ("aadClientSecret", SECRET), ("subscriptionId", "s"), ("resourceGroup", "g")];
        let text = match as_json {
            true => format!("{:#}", serde_json::Value::from_iter(fields)),
            false => fields.map(|(key, value)| format!("{key}: {value}\n")).concat(),
        };
        if let Err(error) = Config::parse(corrupt(&text, &edits).as_bytes(), "azure.json") {
            let message = error.to_string();
            prop_assert!(!edits.is_empty() && message.contains("azure.json") && !message.contains("hunter2"), "{message}");
        }
    }
}

#[tokio::test]
async fn parameters_are_refused_or_yield_a_handle_of_ours() {
    let test_cloud = TestCloud::new(Options::default()).await;
    let cloud = test_cloud.connect(json!({})).await.unwrap();
    let valid = [
        ("skuName", "Premium_LRS"),
        ("maxShares", "2"),
        ("tags", "a=b,c=d"),
        ("resourceGroup", "other"),
        ("diskName", "data-${pvc.metadata.name}"),
        ("location", "westeurope"),
        ("cachingMode", "None"),
    ];
    proptest!(ProptestConfig { failure_persistence: None, ..Default::default() }, |(which in 0..valid.len(), edits in edits())| {
        let value = corrupt(valid[which].1, &edits);
        match cloud.resolve_volume(&volume_request("pvc-1", &[(valid[which].0, &value)])) {
            Ok(made) => prop_assert!(cloud.disk_id(&made.handle).is_ok() && stays_a_path(&made.handle, 8), "{made:?}"),
            Err(error) => prop_assert!(!edits.is_empty() && error.code == Code::InvalidArgument, "{error}"),
        }
    });
}
