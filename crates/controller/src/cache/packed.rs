//! An object as one run of bytes, for the kinds that there is one of for every disk.
//!
//! As a struct, such an object is dozens of small allocations and a few nearly empty B-tree nodes, which take three
//! times the room. Opening one takes microseconds.

use std::sync::Arc;

use serde::{Serialize, de::DeserializeOwned};

#[derive(PartialEq)]
pub(crate) enum Packed<T> {
    Bytes(Box<[u8]>),
    /// An object whose bytes would not give it back: it has a rare part that is not packed, or an odd value.
    Whole(Arc<T>),
}

impl<T: Serialize + DeserializeOwned + PartialEq> Packed<T> {
    pub(super) fn new(object: T) -> Self {
        match postcard::to_allocvec(&object) {
            // Copied, since shrinking in place leaves a hole behind each one.
            Ok(bytes) if postcard::from_bytes::<T>(&bytes).is_ok_and(|back| back == object) => {
                Self::Bytes(bytes.as_slice().into())
            }
            _ => Self::Whole(object.into()),
        }
    }
}

impl<T: DeserializeOwned> Packed<T> {
    pub(crate) fn open(&self) -> Arc<T> {
        match self {
            Self::Bytes(bytes) => Arc::new(postcard::from_bytes(bytes).expect("they were read back when packed")),
            Self::Whole(object) => object.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::Debug;

    use diskmoor_api::keys::AZURE_DRIVER;
    use diskmoor_core::objects::{AzAttachment, AzVolume, BoundPvc, Pod, Pv, VolumeAttachment};
    use serde_json::{Value, from_value, json};

    use super::*;

    /// Checks that the object comes back from packing, and says whether it was kept as bytes.
    fn comes_back<T: Serialize + DeserializeOwned + PartialEq + Clone + Debug>(object: Option<T>) -> bool {
        let object = object.unwrap();
        let packed = Packed::new(object.clone());
        assert_eq!(*packed.open(), object);
        matches!(packed, Packed::Bytes(_))
    }

    fn object<K: DeserializeOwned>(spec: Value, status: Value) -> K {
        let metadata = json!({"name": "a", "namespace": "b", "creationTimestamp": "2026-01-02T03:04:05Z"});
        from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()
    }

    fn record(since: &str) -> Option<AzAttachment> {
        let ready =
            json!({"type": "Ready", "status": "True", "reason": "", "message": "", "lastTransitionTime": since});
        let spec = json!({"volumeName": "d", "volume_id": "/d", "nodeName": "n", "role": "Primary"});
        let status = json!({"state": "Attached", "detail": {"role": "Primary"}, "conditions": [ready]});
        AzAttachment::trim(object(spec, status), AZURE_DRIVER)
    }

    #[test]
    fn the_objects_of_an_attached_disk_are_all_packed() {
        assert!(comes_back(record("2026-01-02T03:04:05Z")));
        let spec = json!({"volumeName": "d", "maxMountReplicaCount": 0, "volumeCapability": []});
        assert!(comes_back(AzVolume::trim(object(spec, json!({"state": "Created"})), AZURE_DRIVER)));
        let spec = json!({"attacher": AZURE_DRIVER, "nodeName": "n", "source": {"persistentVolumeName": "d"}});
        let status = json!({"attached": true, "attachmentMetadata": {"LUN": "0"}});
        assert!(comes_back(VolumeAttachment::trim(object(spec, status), AZURE_DRIVER)));

        let zone = json!({"matchExpressions": [{"key": "zone", "operator": "In", "values": ["1"]}]});
        let spec = json!({
            "csi": {"driver": AZURE_DRIVER, "volumeHandle": "/d", "volumeAttributes": {"skuName": "Premium_LRS"}},
            "claimRef": {"namespace": "b", "name": "a"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [zone]}},
        });
        assert!(comes_back(Pv::trim(object(spec, json!({})), AZURE_DRIVER)));
        let spec = json!({"volumeName": "d", "resources": {"requests": {"storage": "2Gi"}}});
        let status = json!({"phase": "Bound", "capacity": {"storage": "1Gi"}, "conditions": [{"type": "Resizing"}]});
        assert!(comes_back(BoundPvc::trim(&object(spec, status), AZURE_DRIVER)));

        let apart = json!([{"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": "zone"}]);
        let spec = json!({
            "nodeName": "n",
            "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "a"}}],
            "tolerations": [{"operator": "Exists"}],
            "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}},
        });
        assert!(comes_back(Pod::trim(object(spec, json!({})))));
    }

    #[test]
    fn an_object_that_packing_would_change_is_kept_whole() {
        assert!(!comes_back(record("2026-01-02T03:04:05.678Z")));
    }
}
