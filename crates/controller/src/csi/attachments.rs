//! Publishing and unpublishing.

use std::time::Duration;

use diskmoor_core::{
    ops::{CsiNodeRef, CsiOutput, CsiRequest},
    view::VolumeObjects,
};
use diskmoor_csi::v1::*;
use diskmoor_types::{Attributes, Code, DiskId, NodeName, is_object_name};
use futures::future::join_all;
use tokio::time::Instant;
use tonic::Status;

use super::{Service, planner_calls, refusal, request};

impl Service {
    pub(super) async fn publish(
        &self,
        call: ControllerPublishVolumeRequest,
        time_left: Duration,
    ) -> Result<ControllerPublishVolumeResponse, Status> {
        let (started, handle) = (Instant::now(), request::required("volume_id", &call.volume_id)?);
        let node_id = request::required("node_id", &call.node_id)?;
        let capability =
            request::capability(&call.volume_capability.ok_or_else(|| request::missing("volume_capability"))?)?;
        let disk = request::disk(&*self.executor.cloud, handle)?;
        // A Node that has the id now comes before the one that had it when a record was made.
        let node = self.cluster.cache.read().node_with_id(node_id).unwrap_or(node_id).into();
        let to = target(node, node_id).ok_or_else(|| Status::not_found("no node has this id; use NodeGetInfo's"))?;

        let context = call.volume_context.into_iter().collect();
        let publication = CsiRequest::Publish { to: to.clone(), mode: request::mode(&capability), context };
        let (code, message) = match planner_calls::make(&self.cluster.states, &disk, handle, publication, time_left)
            .await
        {
            Ok(output) => {
                let context = if let CsiOutput::PublishContext(context) = output { context } else { Attributes::new() };
                return Ok(ControllerPublishVolumeResponse { publish_context: context.into_iter().collect() });
            }
            Err(error) => error,
        };
        // After a final code the caller takes it that the volume is not published, and may never unpublish it.
        if !code.is_uncertain() {
            let left = time_left.saturating_sub(started.elapsed());
            let retracted =
                planner_calls::make(&self.cluster.states, &disk, handle, CsiRequest::Retract(to), left).await;
            retracted.map_err(|_| refusal((Code::Unavailable, message.clone())))?;
        }
        Err(refusal((code, message)))
    }

    pub(super) async fn unpublish(
        &self,
        call: ControllerUnpublishVolumeRequest,
        time_left: Duration,
    ) -> Result<ControllerUnpublishVolumeResponse, Status> {
        let handle = request::required("volume_id", &call.volume_id)?;
        // We attach nothing under an id that is not one.
        if let Ok(disk) = self.executor.cloud.disk_id(handle) {
            let one =
                |from| planner_calls::make(&self.cluster.states, &disk, handle, CsiRequest::Unpublish(from), time_left);
            let results = join_all(self.nodes_to_unpublish(&disk, &call.node_id).into_iter().map(one)).await;
            results.into_iter().try_for_each(|result| result.map(drop)).map_err(refusal)?;
        }
        Ok(ControllerUnpublishVolumeResponse {})
    }

    /// The nodes that an unpublish is about. An empty id stands for all that the volume is published to.
    fn nodes_to_unpublish(&self, disk: &DiskId, node_id: &str) -> Vec<CsiNodeRef> {
        let cache = self.cluster.cache.read();
        let objects = cache.disk(disk);
        let mut known: Vec<CsiNodeRef> =
            noted_ids(&objects).filter(|it| node_id.is_empty() || it.id == node_id).collect();
        known.sort_by(|one, other| one.node.cmp(&other.node));
        known.dedup_by(|one, other| one.node == other.node);
        if known.is_empty() {
            known.extend(target(cache.node_with_id(node_id).unwrap_or(node_id).into(), node_id));
        }
        known
    }
}

/// The node of this name and id, or `None` if no Node can have that name.
fn target(node: NodeName, id: &str) -> Option<CsiNodeRef> {
    is_object_name(&node).then(|| CsiNodeRef { node, id: id.into() })
}

/// The ids under which the disk was published. They outlive the Nodes.
fn noted_ids(objects: &VolumeObjects) -> impl Iterator<Item = CsiNodeRef> {
    let records =
        objects.records.iter().map(|it| (&it.node, it.publication.as_ref().and_then(|it| it.node_id.as_ref())));
    let attachments = objects.volume_attachments.iter().map(|it| (&it.node, it.node_id.as_ref()));
    records.chain(attachments).filter_map(|(node, id)| target(node.clone(), id?))
}
