//! The snapshot API and VolumeAttributesClass, as far as we read them. A cluster may lack these kinds, and
//! `k8s-openapi` does not have them.

use std::fmt::Debug;

use diskmoor_types::Attributes;
use k8s_openapi::{
    ClusterResourceScope, Metadata, NamespaceResourceScope, Resource, api::core::v1::ObjectReference,
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::Deserialize;

macro_rules! fields {
    ($(struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

fields! {
    struct VolumeAttributesClass { metadata: ObjectMeta, driver_name: String, parameters: Attributes }
    struct VolumeSnapshotClass { metadata: ObjectMeta, driver: String, parameters: Attributes }

    struct VolumeSnapshot { metadata: ObjectMeta, status: VolumeSnapshotStatus }
    struct VolumeSnapshotStatus { bound_volume_snapshot_content_name: Option<String> }

    struct VolumeSnapshotContent { metadata: ObjectMeta, spec: ContentSpec, status: ContentStatus }
    struct ContentSpec {
        driver: String,
        deletion_policy: String,
        source: SourceHandles,
        source_volume_mode: Option<String>,
        volume_snapshot_class_name: Option<String>,
        volume_snapshot_ref: ObjectReference,
    }
    struct SourceHandles { volume_handle: Option<String>, snapshot_handle: Option<String> }
    struct ContentStatus {
        snapshot_handle: Option<String>,
        ready_to_use: Option<bool>,
        creation_time: Option<i64>,
        restore_size: Option<i64>,
        error: Option<ContentError>,
        volume_group_snapshot_handle: Option<String>,
    }
    struct ContentError { message: String }
}

macro_rules! resource {
    ($kind:ident, $group:literal, $plural:literal, $scope:ty) => {
        impl Resource for $kind {
            const API_VERSION: &str = concat!($group, "/v1");
            const GROUP: &str = $group;
            const KIND: &str = stringify!($kind);
            const VERSION: &str = "v1";
            const URL_PATH_SEGMENT: &str = $plural;
            type Scope = $scope;
        }

        impl Metadata for $kind {
            type Ty = ObjectMeta;

            fn metadata(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}

resource!(VolumeAttributesClass, "storage.k8s.io", "volumeattributesclasses", ClusterResourceScope);
resource!(VolumeSnapshotClass, "snapshot.storage.k8s.io", "volumesnapshotclasses", ClusterResourceScope);
resource!(VolumeSnapshot, "snapshot.storage.k8s.io", "volumesnapshots", NamespaceResourceScope);
resource!(VolumeSnapshotContent, "snapshot.storage.k8s.io", "volumesnapshotcontents", ClusterResourceScope);
