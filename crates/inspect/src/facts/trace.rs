//! Reads what one object leads to. Only the VolumeAttachments are listed whole, since no selector finds a disk's.

use std::{cell::RefCell, collections::BTreeSet};

use diskmoor_api::{AzVolume, keys};
use diskmoor_core::names;
use diskmoor_types::{DiskId, is_object_name};
use futures::try_join;
use k8s_openapi::api::{
    core::v1::{self as core, PersistentVolume, PersistentVolumeClaim},
    storage::v1::VolumeAttachment,
};

use super::{
    Facts, Pod,
    reader::{Reader, each},
};
use crate::{
    cluster::{Cluster, Failure, Query},
    finding::{Kind, Object},
};

pub enum Start {
    Pod(Box<core::Pod>),
    Claim(Box<PersistentVolumeClaim>),
    Pv(Box<PersistentVolume>),
    Node(Box<core::Node>),
}

pub async fn read(cluster: &Cluster, start: Start, target: &Object) -> Result<Facts, Failure> {
    let reader = Reader::start(cluster).await?;
    let node = (target.kind == Kind::Node).then_some(target.name.as_str());
    start.seed(&mut reader.facts.borrow_mut());
    let mut attachments = Vec::new();
    if let Some(node) = node {
        let pods = Query::default().field("spec.nodeName", node);
        let records = Query::default().label(keys::NODE_LABEL, &names::label_value(node));
        let (own, homes) = ([cluster.default_namespace().to_owned()], reader.look(Facts::record_namespaces));
        let here = RefCell::new(Vec::new());
        try_join!(
            reader.list_widely(pods, own, Facts::add_pod),
            reader.list_widely(records, homes, Facts::add_record),
            reader.list(Query::default(), |_, it: VolumeAttachment| {
                here.borrow_mut().extend((it.spec.node_name == node).then_some(it.spec.source.persistent_volume_name))
            }),
        )?;
        attachments.extend(here.into_inner().into_iter().flatten());
    }
    read_claims(&reader, attachments).await?;
    try_join!(
        read_records(&reader),
        reader.list(Query::default(), |facts, attachment: VolumeAttachment| {
            let here = Some(attachment.spec.node_name.as_str()) == node;
            facts.add_attachment(attachment, here)
        }),
    )?;

    let nodes = reader.look(|facts| {
        let pods = facts.pods.values().filter_map(|pod| pod.node.as_deref());
        let disks = facts.disks.values().flat_map(|disk| disk.nodes());
        pods.chain(disks).chain(node).filter(|name| is_object_name(name)).map(String::from).collect::<BTreeSet<_>>()
    });
    let claim = matches!(target.kind, Kind::PersistentVolumeClaim | Kind::PersistentVolume);
    let namespace = reader.look(|facts| facts.claims.values().next()?.object.namespace.clone()).filter(|_| claim);
    try_join!(reader.find_users(namespace), read_nodes(&reader, nodes))?;
    // The pods that share a claim may be on nodes that have yet to ask for the disk.
    let more = reader.look(|facts| {
        let users = facts.claims.keys().flat_map(|claim| facts.users(claim));
        users.filter_map(|pod| pod.node.clone()).filter(|node| !facts.nodes.contains_key(node)).collect()
    });
    read_nodes(&reader, more).await?;
    Ok(reader.finish())
}

impl Start {
    fn seed(self, facts: &mut Facts) {
        match self {
            Self::Pod(object) => {
                // Also one without volumes, which is not kept otherwise.
                let pod = Pod::new((*object).clone());
                facts.pods.insert(pod.object.key(), pod);
                facts.add_pod(*object);
            }
            Self::Claim(claim) => facts.add_claim(*claim),
            Self::Pv(pv) => facts.add_pv(*pv),
            Self::Node(node) => facts.add_node(*node),
        }
    }
}

/// The claims of the pods and PersistentVolumes that are known or named in `pvs`, and those claims' own.
async fn read_claims(reader: &Reader<'_>, pvs: Vec<String>) -> Result<(), Failure> {
    let replicated = reader.look(|facts| {
        let records = facts.disks.values().flat_map(|disk| &disk.view.records);
        records.map(|record| record.volume_name.clone()).filter(|name| is_object_name(name)).collect::<Vec<_>>()
    });
    // A replica has no VolumeAttachment to name its PersistentVolume, but most disks bear that one's name.
    reader.get(pvs.into_iter().chain(replicated).collect::<BTreeSet<_>>(), Facts::add_pv).await?;
    let claims = reader.look(|facts| {
        let bound = facts.pvs.values().filter_map(|pv| Some(pv.claim.as_ref()?.key()));
        let named = facts.pods.values().flat_map(|pod| pod.claims.clone()).chain(bound);
        named.filter(|key| !facts.claims.contains_key(key)).collect::<BTreeSet<_>>()
    });
    reader.get(claims, Facts::add_claim).await?;
    let (pvs, classes) = reader.look(|facts| {
        let pvs = facts.claims.values().filter_map(|claim| claim.volume.clone());
        let classes = facts.claims.values().filter(|claim| claim.is_pending()).filter_map(|claim| claim.class.clone());
        (pvs.filter(|pv| !facts.pvs.contains_key(pv)).collect::<BTreeSet<_>>(), classes.collect::<BTreeSet<_>>())
    });
    try_join!(reader.get(pvs, Facts::add_pv), reader.get(classes, Facts::add_class)).map(drop)
}

async fn read_records(reader: &Reader<'_>) -> Result<(), Failure> {
    let (digests, provisionings) = reader.look(|facts| {
        // Without the controller's report, there is no telling whether the case of a handle counts.
        let spellings = facts.disks.iter().flat_map(|((driver, id), disk)| {
            [names::disk_digest(driver, id), names::disk_digest(driver, &DiskId::exact(disk.handle()))]
        });
        let provisionings = facts.claims.values().filter(|claim| claim.is_pending()).map(|claim| claim.pv_name());
        (spellings.collect::<BTreeSet<_>>(), provisionings.collect::<BTreeSet<_>>())
    });
    let homes = || reader.look(Facts::record_namespaces);
    if !digests.is_empty() {
        let disks = || Query::default().label_in(keys::DISK_LABEL, &digests);
        try_join!(
            reader.list_widely(disks(), homes(), Facts::add_record),
            reader.list_widely(disks(), homes(), Facts::add_volume)
        )?;
    }
    if !provisionings.is_empty() {
        reader
            .list_widely(Query::default().label_in(keys::PV_LABEL, &provisionings), homes(), Facts::add_volume)
            .await?;
    }

    // A controller without election shows only in its other disks' objects.
    let drivers = reader.look(|facts| {
        let drivers = facts.disks.keys().map(|(driver, _)| driver);
        let drivers = drivers.chain(facts.classes.values().map(|class| &class.provisioner));
        let unknown = drivers.filter(|driver| facts.leader(driver).is_none() && !facts.served.contains(*driver));
        unknown.filter(|driver| names::label_value(driver) == **driver).cloned().collect::<BTreeSet<_>>()
    });
    each(drivers, async |driver| {
        let query = Query::default().label(keys::DRIVER_LABEL, &driver);
        reader.list_widely(query, homes(), |facts, _: AzVolume| facts.served.extend([driver.clone()])).await
    })
    .await
}

async fn read_nodes(reader: &Reader<'_>, names: BTreeSet<String>) -> Result<(), Failure> {
    reader.get(names.clone(), Facts::add_node).await?;
    let leases = names.iter().map(|name| format!("kube-node-lease/{name}"));
    try_join!(reader.get(names.clone(), Facts::add_registration), reader.get(leases, Facts::add_heartbeat)).map(drop)
}

/// Adds the events of each object, which comes with its uid where events bear that.
pub async fn read_events(
    cluster: &Cluster,
    facts: Facts,
    objects: Vec<(Object, Option<String>)>,
) -> Result<Facts, Failure> {
    let reader = Reader { cluster, facts: facts.into() };
    each(objects, async |(object, uid)| {
        // Those of an object that has no namespace are kept in this one.
        let query = Query::within(object.namespace.as_deref().unwrap_or("default"))
            .field("involvedObject.kind", &format!("{:?}", object.kind))
            .field("involvedObject.name", &object.name);
        reader.list(query, |facts, event| facts.add_event(&object, uid.as_deref(), event)).await.map(drop)
    })
    .await?;
    Ok(reader.finish())
}
