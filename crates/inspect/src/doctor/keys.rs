//! No annotation, label or record that was meant for diskmoor goes unread.

use diskmoor_api::{AzVolume, AzVolumeAttachment};
use k8s_openapi::api::{
    core::v1::{Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod},
    storage::v1::StorageClass,
};

use super::{
    installation::Installation,
    line::{Line, Lines},
};
use crate::{
    cluster::{Failure, Query},
    mistakes::Mistakes,
};

pub(super) async fn check(installation: &Installation<'_>) -> Lines {
    let (cluster, setup, mistakes) = (installation.cluster, &installation.setup, Mistakes::default());
    let records = async {
        let check = |record: AzVolumeAttachment| {
            mistakes.check_keys(&record);
            if record.status.is_none() {
                mistakes.check_place(&record, &setup.driver, &setup.namespace);
            }
        };
        match cluster.visit(Query::default(), check).await {
            Ok(_) | Err(Failure::NotFound(_)) => Ok(()),
            Err(failure) => Err(failure),
        }
    };
    futures::try_join!(
        records,
        mistakes.check_kind::<AzVolume>(cluster),
        mistakes.check_kind::<Namespace>(cluster),
        mistakes.check_kind::<StorageClass>(cluster),
        mistakes.check_kind::<PersistentVolume>(cluster),
        mistakes.check_kind::<PersistentVolumeClaim>(cluster),
        mistakes.check_kind::<Node>(cluster),
        mistakes.check_kind::<Pod>(cluster),
        mistakes.check_workloads(cluster),
    )?;
    let lines = mistakes.into_lines();
    Ok(vec![match lines.is_empty() {
        true => Line::pass("No diskmoor.io/ key is misspelt, on the wrong kind of object or unreadable."),
        false => Line::warn("These have no effect:", "Make the correction that each names.").listing(lines),
    }])
}
