//! An object as one run of bytes, for the kinds that there is one of for every disk.
//!
//! As a struct, such an object is dozens of small allocations and a few nearly empty B-tree nodes, which take three
//! times the room. Most of its bytes are the same in every object of the kind, such as the path in a disk's id, so they are
//! compressed against an earlier one. Opening an object takes microseconds.

use std::{any::TypeId, collections::BTreeMap, sync::Arc};

use lz4_flex::block::{compress_prepend_size_with_dict, decompress_size_prepended_with_dict};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};

/// The most bytes of a dictionary. Each compression reads all of it.
const LONGEST_DICTIONARY: usize = 4096;

/// The bytes of one object, against which others are compressed. The `Vec` keeps each object's pointer to it thin.
type Dictionary = Arc<Vec<u8>>;

pub(crate) enum Packed<T> {
    Compressed(Box<[u8]>, Dictionary),
    /// An object whose bytes would not give it back: it has a rare part that is not packed, or an odd value.
    Whole(Arc<T>),
}

impl<T: DeserializeOwned> Packed<T> {
    pub(crate) fn open(&self) -> Arc<T> {
        match self {
            Self::Compressed(bytes, dictionary) => {
                Arc::new(unpack(bytes, dictionary).expect("they were read back when packed"))
            }
            Self::Whole(object) => object.clone(),
        }
    }
}

fn unpack<T: DeserializeOwned>(compressed: &[u8], dictionary: &[u8]) -> Option<T> {
    postcard::from_bytes(&decompress_size_prepended_with_dict(compressed, dictionary).ok()?).ok()
}

/// Packs objects, and keeps each kind's dictionary.
#[derive(Default)]
pub(super) struct Packer(Mutex<BTreeMap<TypeId, Dictionary>>);

impl Packer {
    pub(super) fn pack<T: Serialize + DeserializeOwned + PartialEq + 'static>(&self, object: T) -> Packed<T> {
        let Ok(bytes) = postcard::to_allocvec(&object) else { return Packed::Whole(object.into()) };
        let dictionary = self.dictionary(TypeId::of::<T>(), &bytes);
        let compressed = compress_prepend_size_with_dict(&bytes, &dictionary);
        match unpack::<T>(&compressed, &dictionary) {
            // Copied, since shrinking in place leaves a hole behind each one.
            Some(back) if back == object => Packed::Compressed(compressed.as_slice().into(), dictionary),
            _ => Packed::Whole(object.into()),
        }
    }

    /// The kind's dictionary, which `bytes` replace if they are clearly longer. An object gains parts as its work is done, so
    /// a long one has what most have. A replaced dictionary stays for as long as its objects do, and growth keeps those few.
    fn dictionary(&self, kind: TypeId, bytes: &[u8]) -> Dictionary {
        let mut dictionaries = self.0.lock();
        let dictionary = dictionaries.entry(kind).or_default();
        if (dictionary.len() + dictionary.len() / 16 + 1..=LONGEST_DICTIONARY).contains(&bytes.len()) {
            *dictionary = Arc::new(bytes.to_vec());
        }
        dictionary.clone()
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
    fn comes_back<T: Serialize + DeserializeOwned + PartialEq + Clone + Debug + 'static>(object: Option<T>) -> bool {
        let object = object.unwrap();
        let packed = Packer::default().pack(object.clone());
        assert_eq!(*packed.open(), object);
        matches!(packed, Packed::Compressed(..))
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
    fn an_object_takes_little_more_room_than_what_sets_it_apart() {
        let (packer, path) =
            (Packer::default(), "/subscriptions/0f3a/resourceGroups/nodes/providers/Microsoft.Compute/disks");
        packer.pack(format!("{path}/first"));
        // Another kind has a dictionary of its own.
        packer.pack(vec![7_u8; 500]);
        let Packed::Compressed(bytes, _) = packer.pack(format!("{path}/other")) else { panic!("it was kept whole") };
        assert!(bytes.len() < path.len() / 3, "{} bytes", bytes.len());
    }

    #[test]
    fn ever_longer_objects_all_open_and_share_few_dictionaries() {
        let (packer, text) = (Packer::default(), |length: usize| "abcdefg".repeat(length));
        let packed = Vec::from_iter((0..1000).map(|length| packer.pack(text(length))));
        let mut dictionaries = Vec::new();
        for (length, object) in packed.iter().enumerate() {
            assert_eq!(*object.open(), text(length));
            let Packed::Compressed(_, dictionary) = object else { panic!("{length} was kept whole") };
            assert!(dictionary.len() <= LONGEST_DICTIONARY);
            dictionaries.push(Arc::as_ptr(dictionary));
        }
        dictionaries.dedup();
        assert!(dictionaries.len() < 100, "{} dictionaries", dictionaries.len());
    }

    #[test]
    fn an_object_that_packing_would_change_is_kept_whole() {
        assert!(!comes_back(record("2026-01-02T03:04:05.678Z")));
    }
}
