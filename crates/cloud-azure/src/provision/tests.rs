//! What a request yields, and which requests are refused.

use diskmoor_types::AccessMode;
use serde_json::{Value, json};

use super::{parameters::SUPPORTED, spec::DiskSpec, *};
use crate::{config::endpoints::Dialect, tests::provisioning::volume_request};

const ZONE: &str = "topology.disk.csi.azure.com/zone";
const SET: &str = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/diskEncryptionSets/Keys";
const ACCESS: &str = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/diskAccesses/Private";

type Pairs<'a> = &'a [(&'a str, &'a str)];

fn home() -> Defaults {
    let group = Group { subscription: "s".into(), name: "g".into() };
    Defaults { group, region: Some("westeurope".into()), extended_location: None, dialect: Dialect::Azure }
}

fn made(request: &VolumeRequest) -> DiskSpec {
    spec(request, &home()).unwrap()
}

#[track_caller]
fn refusal(request: &VolumeRequest, home: &Defaults) -> String {
    let Err(error) = spec(request, home) else { panic!("{request:?} was accepted") };
    assert_eq!((error.kind, error.code), (ErrorKind::Final, Code::InvalidArgument));
    error.message
}

fn placed(parameters: Pairs, topology_requirement: Pairs) -> VolumeRequest {
    let topology_requirement =
        topology_requirement.iter().map(|&(key, value)| [(key.into(), value.into())].into()).collect();
    VolumeRequest { topology_requirement, ..volume_request("pv", parameters) }
}

#[test]
fn an_order_without_parameters_gets_upstreams_defaults() {
    let DiskSpec { volume_spec, body, .. } = made(&volume_request("pvc-1", &[]));
    let tags = json!({
        "k8s-azure-created-by": "kubernetes-azure-dd",
        "kubernetes.io-created-for-pv-name": "pvc-1",
        "kubernetes.io-created-for-pvc-name": "data",
        "kubernetes.io-created-for-pvc-namespace": "db",
    });
    let properties = json!({
        "creationData": {"createOption": "Empty"}, "diskSizeGB": 8,
        "networkAccessPolicy": "DenyAll", "publicNetworkAccess": "Disabled",
    });
    let sku = json!({"name": "StandardSSD_LRS"});
    assert_eq!(body, json!({"location": "westeurope", "sku": sku, "tags": tags, "properties": properties}));
    assert_eq!(volume_spec.handle, "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/pvc-1");
    assert_eq!((volume_spec.bytes, volume_spec.fs_type), (8 << 30, None));
    let attributes = json!({
        "requestedsizegib": "8",
        "csi.storage.k8s.io/pv/name": "pvc-1",
        "csi.storage.k8s.io/pvc/name": "data",
        "csi.storage.k8s.io/pvc/namespace": "db",
    });
    assert_eq!(json!(volume_spec.attributes), attributes);
}

#[test]
fn every_parameter_has_its_effect_in_any_key_case() {
    let (ultra, premium) = (("skuName", "UltraSSD_LRS"), ("skuName", "Premium_LRS"));
    let (double, private) = ("EncryptionAtRestWithPlatformAndCustomerKeys", ("networkAccessPolicy", "AllowPrivate"));
    let elsewhere = "/subscriptions/t/resourceGroups/h/providers/Microsoft.Compute/disks/pv";
    let named = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/db-data_pv";
    let template = "${pvc.metadata.namespace}-${pvc.metadata.name}_${pv.metadata.name}";
    #[rustfmt::skip]
    let cases: &[(Pairs, &str, Value)] = &[
        (&[premium], "/body/sku/name", json!("Premium_LRS")),
        (&[("storageAccountType", "Standard_LRS")], "/body/sku/name", json!("Standard_LRS")),
        (&[("skuName", "")], "/body/sku/name", json!("StandardSSD_LRS")),
        (&[("cachingMode", "ReadWrite")], "/attributes/cachingmode", json!("ReadWrite")),
        (&[("maxShares", "2")], "/attributes/cachingmode", json!("None")),
        (&[("skuName", "PremiumV2_LRS")], "/attributes/cachingmode", json!("None")),
        (&[("fsType", "XFS")], "/fs", json!("xfs")),
        (&[("kind", "managed")], "/attributes/kind", json!("Managed")),
        (&[("maxShares", "3")], "/body/properties/maxShares", json!(3)),
        (&[("maxShares", "3"), ("maxMountReplicaCount", "2")], "/attributes/maxmountreplicacount", json!("2")),
        (&[("maxMountReplicaCount", "0")], "/attributes/maxmountreplicacount", json!("0")),
        (&[("location", "North Europe")], "/body/location", json!("northeurope")),
        (&[("subscriptionID", "T"), ("resourceGroup", "H")], "/handle", json!(elsewhere)),
        (&[("diskName", template)], "/handle", json!(named)),
        (&[ultra], "/body/properties/diskIOPSReadWrite", json!(500)),
        (&[ultra, ("diskIOPSReadWrite", "2000")], "/body/properties/diskIOPSReadWrite", json!(2000)),
        (&[ultra, ("diskIOPSReadWrite", "2000")], "/body/properties/diskMBpsReadWrite", json!(100)),
        (&[ultra, ("diskMBpsReadWrite", "120")], "/body/properties/diskMBpsReadWrite", json!(120)),
        (&[ultra, ("logicalSectorSize", "512")], "/body/properties/creationData/logicalSectorSize", json!(512)),
        (&[("diskEncryptionSetID", SET)], "/body/properties/encryption",
            json!({"diskEncryptionSetId": SET, "type": "EncryptionAtRestWithCustomerKey"})),
        (&[("diskEncryptionSetID", SET), ("diskEncryptionType", double)], "/body/properties/encryption/type", json!(double)),
        (&[premium, ("writeAcceleratorEnabled", "True")], "/body/tags/writeacceleratorenabled", json!("true")),
        (&[("networkAccessPolicy", "AllowAll")], "/body/properties/networkAccessPolicy", json!("AllowAll")),
        (&[("publicNetworkAccess", "Enabled")], "/body/properties/publicNetworkAccess", json!("Enabled")),
        (&[private, ("diskAccessID", ACCESS)], "/body/properties/diskAccessId", json!(ACCESS)),
        (&[premium, ("enableBursting", "true")], "/body/properties/burstingEnabled", json!(true)),
        (&[("enablePerformancePlus", "true")], "/body/properties/creationData/performancePlus", json!(true)),
        (&[("enablePerformancePlus", "true")], "/body/properties/diskSizeGB", json!(513)),
        (&[("tags", "a=1, of = ${pvc.metadata.name}=\"x\"")], "/body/tags/of", json!("data=\"x\"")),
        (&[("tags", "a=1,2;b=3"), ("tagValueDelimiter", ";")], "/body/tags/a", json!("1,2")),
        (&[("kind", "shared")], "/attributes/kind", json!("Managed")),
        (&[("fsType", "btrfs")], "/fs", json!("btrfs")),
        (&[("fsType", "ext2")], "/fs", json!("ext2")),
        (&[("maxShares", "2"), ("cachingMode", "ReadOnly")], "/attributes/cachingmode", json!("None")),
        (&[ultra, ("cachingMode", "ReadWrite")], "/attributes/cachingmode", json!("None")),
        (&[("diskName", "Données")], "/handle", json!(named.replace("db-data_pv", "Données"))),
        (&[("diskName", "${pvc.name}")], "/handle", json!(named.replace("db-data_pv", "pv"))),
        (&[("diskName", "db-")], "/handle", json!(named.replace("db-data_pv", "pv"))),
        (&[("enableBursting", "yes"), ("writeAcceleratorEnabled", "1")], "/body/sku/name", json!("StandardSSD_LRS")),
        (&[("enablePerformancePlus", "1")], "/body/properties/diskSizeGB", json!(513)),
        (&[("enablePerformancePlus", "F")], "/body/properties/diskSizeGB", json!(8)),
        (&[("diskEncryptionSetID", SET), ("diskEncryptionType", "EncryptionAtRestWithPlatformKey")],
            "/body/properties/encryption/type", json!("EncryptionAtRestWithPlatformKey")),
        (&[("tags", "a=1,A=${other}")], "/body/tags/A", json!("${other}")),
        (&[("userAgent", "x"), ("attachDiskInitialDelay", "500")], "/attributes/useragent", json!("x")),
        (&[("perfProfile", "Basic")], "/attributes/perfprofile", json!("Basic")),
        (&[("perfProfile", "advanced"), ("device-setting/queue/nr_requests", "44")],
            "/attributes/device-setting~1queue~1nr_requests", json!("44")),
        (&[("perfProfile", "None"), ("zoned", "true"), ("enableAsyncAttach", "true")], "/attributes/zoned", json!("true")),
    ];
    for (parameters, pointer, expected) in cases {
        for spell in [str::to_owned, str::to_lowercase, str::to_uppercase] {
            let mut request = volume_request("pv", &[]);
            request.parameters = parameters.iter().map(|&(key, value)| (spell(key), value.to_owned())).collect();
            let DiskSpec { volume_spec, body, .. } = made(&request);
            let attributes: HashMap<_, _> =
                volume_spec.attributes.into_iter().map(|(key, value)| (key.to_lowercase(), value)).collect();
            let all = json!({"body": body, "attributes": attributes, "handle": volume_spec.handle, "fs": volume_spec.fs_type});
            assert_eq!(all.pointer(pointer), Some(expected), "{:?}", request.parameters);
        }
    }
    let manual = include_str!("../../../../docs/reference/storage-classes.md");
    for key in SUPPORTED {
        assert!(cases.iter().any(|case| case.0.iter().any(|pair| pair.0 == *key)), "{key} has no case");
        assert!(manual.contains(&format!("`{key}`")), "{key} is not in the manual");
    }
}

#[test]
fn all_unknown_keys_are_refused_together_as_the_class_spells_them() {
    let message = refusal(&volume_request("pv", &[("skuNmae", ""), ("Zone", "1")]), &home());
    assert!(message.contains("skuNmae is unknown") && message.contains("Zone is unknown"), "{message}");
}

#[test]
fn names_that_differ_only_past_azures_limit_stay_apart() {
    let name = |ordinal: u8| {
        let request = volume_request("pv", &[("diskName", "é${pvc.metadata.name}")]);
        let request = VolumeRequest { claim_name: format!("{}-{ordinal}", "x".repeat(90)), ..request };
        made(&request).volume_spec.handle.rsplit('/').next().unwrap().to_owned()
    };
    assert!(name(0) != name(1) && name(0) == name(0), "{}", name(0));
    assert!(name(0).len() == 80 && name(0).starts_with("éxxx"), "{}", name(0));
}

#[test]
fn a_value_that_cannot_work_is_refused_by_its_key() {
    let many_tags = (0..47).map(|number| format!("t{number}=x")).collect::<Vec<_>>().join(",");
    let long_tag = format!("a={}", "x".repeat(257));
    // The first key of each is the one at fault.
    let cases: &[Pairs] = &[
        &[("skuName", "premium_lrs")],
        &[("storageAccountType", "Premium_LRS"), ("skuName", "Standard_LRS")],
        &[("cachingMode", "WriteBack")],
        &[("cachingMode", "ReadOnly"), ("skuName", "PremiumV2_LRS")],
        &[("fsType", "ntfs")],
        &[("maxShares", "0")],
        &[("maxShares", "two")],
        &[("maxShares", "2"), ("skuName", "Standard_LRS")],
        &[("maxMountReplicaCount", "1")],
        &[("maxMountReplicaCount", "3"), ("maxShares", "3")],
        &[("maxMountReplicaCount", "-1"), ("maxShares", "3")],
        &[("maxMountReplicaCount", "two"), ("maxShares", "3")],
        &[("subscriptionID", "other")],
        &[("diskIOPSReadWrite", "3000")],
        &[("diskMBpsReadWrite", "-1"), ("skuName", "PremiumV2_LRS")],
        &[("logicalSectorSize", "1024"), ("skuName", "PremiumV2_LRS")],
        &[("diskEncryptionSetID", ACCESS)],
        &[("diskEncryptionType", "EncryptionAtRestWithCustomerKey")],
        &[("writeAcceleratorEnabled", "true")],
        &[("networkAccessPolicy", "AllowPrivate")],
        &[("publicNetworkAccess", "No")],
        &[("diskAccessID", ACCESS)],
        &[("enablePerformancePlus", "yes")],
        &[("perfProfile", "fast")],
        &[("perfProfile", "advanced")],
        &[("device-setting/../sda/ro", "1"), ("perfProfile", "advanced")],
        &[("tags", "lonely")],
        &[("tags", "a/b=1")],
        &[("tags", "Diskmoor.io-Created-For-PV-Name=pvc-of-another")],
        &[("tags", &many_tags)],
        &[("tags", &long_tag)],
    ];
    for parameters in cases {
        let message = refusal(&volume_request("pv", parameters), &home());
        assert!(message.contains(&format!("parameter {} is", parameters[0].0)), "{parameters:?}: {message}");
    }
}

#[test]
fn text_that_could_change_a_url_is_refused_or_replaced() {
    for text in ["..", "a/b", "../../disks/x", "a?api-version=1", "a#b", "a%2Fb", "a\\b", "a\nb"] {
        for key in ["resourceGroup", "subscriptionID", "location"] {
            let mut request = volume_request("pv", &[("resourceGroup", "g")]);
            request.parameters.insert(key.into(), text.into());
            assert!(refusal(&request, &home()).contains(key), "{key}: {text}");
        }
        let handle = made(&volume_request(text, &[("diskName", text)])).volume_spec.handle;
        let digest = handle.split_once("/disks/pvc-disk-dynamic-").unwrap().1;
        assert!(digest.chars().all(|c| c.is_ascii_hexdigit()), "{handle}");
    }
}

#[test]
fn sizes_round_up_to_gib_within_the_claims_limit_and_azures() {
    let sized =
        |required_bytes, limit_bytes| VolumeRequest { required_bytes, limit_bytes, ..volume_request("pv", &[]) };
    for (required, gib) in [(0, 1), (1, 1), (1 << 30, 1), ((1 << 30) + 1, 2), (32_767 << 30, 32_767)] {
        assert_eq!(made(&sized(required, Some(gib << 30))).volume_spec.bytes, gib << 30);
    }
    assert!(refusal(&sized(1_500_000_000, Some(2_000_000_000)), &home()).contains("rounds up to 2 GiB"));
    for required in [-1, (32_767 << 30) + 1, i64::MAX] {
        assert!(refusal(&sized(required, None), &home()).contains("1 to 32767 GiB"));
    }
    let ultra =
        made(&VolumeRequest { required_bytes: 65_536 << 30, ..volume_request("pv", &[("skuName", "UltraSSD_LRS")]) })
            .body;
    assert_eq!([&ultra["properties"]["diskIOPSReadWrite"], &ultra["properties"]["diskMBpsReadWrite"]], [65_536, 256]);
}

#[test]
fn several_nodes_need_a_shared_disk_and_block_mode() {
    for mode in [3, 4, 5] {
        let shared = |block, shares| VolumeRequest {
            block,
            access_modes: [1, mode].map(AccessMode::from_number).into(),
            ..volume_request("pv", &[("maxShares", shares)])
        };
        assert!(refusal(&shared(false, "2"), &home()).contains("volumeMode: Block"));
        assert!(refusal(&shared(true, "1"), &home()).contains("maxShares is 2 or more"));
        assert_eq!(made(&shared(true, "2")).body["properties"]["maxShares"], 2);
    }
}

#[test]
fn a_disk_goes_to_the_first_place_and_reaches_its_zone_or_with_zrs_every_node() {
    let (standard, zrs) = ("topology.kubernetes.io/zone", &[("skuName", "Premium_ZRS")][..]);
    let everywhere = ["eastus-1", "eastus-2", "eastus-3", "eastus-4", ""];
    #[rustfmt::skip]
    let cases: [(Pairs, Pairs, Value, &[&str]); 8] = [
        (&[], &[], json!(["westeurope", null]), &[""]),
        (&[], &[(ZONE, ""), (ZONE, "eastus-1")], json!(["westeurope", null]), &[""]),
        // A fault domain, on a node in no zone.
        (&[], &[(standard, "1")], json!(["westeurope", null]), &[""]),
        (&[], &[(ZONE, "eastus-3"), (ZONE, "eastus-1")], json!(["eastus", ["3"]]), &["eastus-3"]),
        (&[], &[(standard, "eastus-2")], json!(["eastus", ["2"]]), &["eastus-2"]),
        (&[("location", "eastus")], &[(ZONE, "westus-1"), (ZONE, "eastus-2")], json!(["eastus", ["2"]]), &["eastus-2"]),
        (&[("location", "eastus")], &[(ZONE, "westus-1")], json!(["eastus", null]), &[""]),
        (zrs, &[(ZONE, "eastus-3")], json!(["eastus", null]), &everywhere),
    ];
    for (parameters, topology_requirement, location, accessible_topology) in cases {
        let DiskSpec { volume_spec, body, .. } = made(&placed(parameters, topology_requirement));
        assert_eq!(json!([body["location"], body["zones"]]), location, "{topology_requirement:?}");
        assert_eq!(
            volume_spec.accessible_topology.iter().map(|place| &place[ZONE]).collect::<Vec<_>>(),
            accessible_topology
        );
    }
}

#[test]
fn a_region_that_nobody_states_is_refused() {
    let error = spec(&volume_request("pv", &[]), &Defaults { region: None, ..home() }).err().unwrap();
    assert!(error.message.contains("set location"), "{error}");
}

#[test]
fn azure_stack_gets_only_what_its_api_has() {
    let stack = Defaults { dialect: Dialect::Stack, ..home() };
    let body = spec(&volume_request("pv", &[]), &stack).unwrap().body;
    assert_eq!(body["sku"]["name"], "Standard_LRS");
    assert_eq!(body["properties"], json!({"creationData": {"createOption": "Empty"}, "diskSizeGB": 8}));
    for (key, value) in [("skuName", "Premium_ZRS"), ("maxShares", "2"), ("networkAccessPolicy", "DenyAll")] {
        assert!(refusal(&volume_request("pv", &[(key, value)]), &stack).contains(&format!("parameter {key} is")));
    }
}
