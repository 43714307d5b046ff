//! What one round of a reconcile knows that the cache does not.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
};

use diskmoor_api::Writer;
use diskmoor_types::{NodeName, PvName};

use crate::objects::{Meta, Sharing};

/// A reconcile plans in rounds. This is what the rounds before the present one have found.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Round {
    pub fresh: FreshRead,
    /// Why the API server has refused to create one of the key's objects.
    pub create_refusal: Option<String>,
    /// The volumes are being handed back to the upstream driver, which knows of no replicas.
    pub handing_back: bool,
}

/// What was read from the API server, rather than from a watch, just before the view was made.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FreshRead {
    /// The nodes that were read, each with the key's objects that concern it.
    pub nodes: BTreeSet<NodeName>,
    /// The nodes on which something still asked for the disk when the read began.
    pub requested_on: BTreeSet<NodeName>,
    /// The grants whose records were looked up.
    pub writers: Vec<Writer>,
    /// The PersistentVolumes that were looked up. For one that is being provisioned, so was its claim.
    pub pvs: BTreeSet<PvName>,
    /// Those of `pvs` whose claim still waited when they were looked up. Such a one may have been made and bound since.
    pub awaited_pvs: BTreeSet<PvName>,
    /// The VolumeSnapshots that were looked up, by `namespace/name`.
    pub snapshots: BTreeSet<String>,
    /// The disk's records were also listed, which finds those under any name.
    pub listed: bool,
    /// The pods of `nodes` that could use the disk were listed.
    pub pods: bool,
    /// The nodes with a pod that has not started and that needs the disk.
    pub awaited_on: BTreeSet<NodeName>,
    /// In a node's view: how many writers its pods' claims of other drivers allow, by `namespace/name`.
    pub claims: BTreeMap<String, Sharing>,
    /// In a node's view: the pods of our own controller that are on the node and not being deleted.
    pub controllers: Vec<Meta>,
}
