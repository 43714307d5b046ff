//! Reading disks and VMs: one at a time, many at once, or by a node's name.

use std::{
    collections::{BTreeMap, HashMap},
    ops::ControlFlow,
    sync::{Arc, OnceLock},
};

use diskmoor_types::{CloudError, Code, Disk, DiskId, ErrorKind, Priority, Vm, VmId};
use futures::{StreamExt as _, stream};

use crate::{
    arm::{
        Arm, Call,
        limits::{Cost, Policy},
    },
    config::{Config, region},
    http::Reply,
    models::{DiskModel, ScaleSetModel, VmModel},
    resource::{Collection, DiskRef, Group, VmRef, is_name},
};

/// How many resource groups and scale sets are listed at once.
const LIST_WIDTH: usize = 4;
/// Fewer disks of a resource group are cheaper to read singly than its list, which can have hundreds of pages.
const WORTH_A_LIST: usize = 16;

type VmRead = (VmId, Result<Option<Vm>, CloudError>);

pub(crate) struct Inventory {
    pub(crate) arm: Arc<Arm>,
    pub(crate) home: Group,
    has_scale_sets: bool,
    /// The cluster's region, from the configuration, or else from the first VM that is read.
    region: OnceLock<String>,
}

impl Inventory {
    pub(crate) fn new(arm: Arc<Arm>, config: &Config) -> Self {
        let home = Group { subscription: config.subscription.clone(), name: config.resource_group.clone() };
        let region = config.location.clone().map(OnceLock::from).unwrap_or_default();
        Self { arm, home, has_scale_sets: config.has_scale_sets, region }
    }

    pub(crate) fn region(&self) -> Option<String> {
        self.region.get().cloned()
    }

    fn get(&self, policy: Policy, group: &Group, path: &str, priority: Priority, purpose: String) -> Call {
        Call::get(self.arm.url(path, policy), Cost::new(policy, &group.subscription, path), priority, purpose)
    }

    /// Reads a disk that need not exist: Azure checks the identity and its role first, and the reply is tiny.
    pub(crate) async fn probe(&self) -> Result<(), CloudError> {
        let (group, path) = (&self.home, self.home.path("disks/diskmoor-probe"));
        let purpose = format!("read the disks of resource group {}", group.name);
        self.arm.read(&self.get(Policy::GetDisk, group, &path, Priority::Background, purpose)).await.map(drop)
    }

    pub(crate) async fn disk(&self, disk: &DiskRef, priority: Priority) -> Result<Option<Disk>, CloudError> {
        Ok(self.disk_model(disk, priority).await?.map(|model| model.into_disk(disk.id())))
    }

    pub(crate) async fn disk_model(&self, disk: &DiskRef, priority: Priority) -> Result<Option<DiskModel>, CloudError> {
        let call = self.get(Policy::GetDisk, &disk.group, &disk.path(), priority, format!("read {disk}"));
        let Some(reply) = self.arm.read(&call).await? else { return Ok(None) };
        let found = serde_json::from_slice::<DiskModel>(&reply.body).ok();
        found.filter(|found| found.is(disk)).map(Some).ok_or_else(|| call.unreadable())
    }

    /// A group that cannot be listed fails the call only if no other could be.
    pub(crate) async fn list_disks(&self, disks: &[DiskId]) -> Result<Vec<Disk>, CloudError> {
        let mut groups: BTreeMap<Group, HashMap<String, DiskRef>> = BTreeMap::new();
        for disk in disks.iter().filter_map(|id| DiskRef::parse(id.as_str()).ok()) {
            groups.entry(disk.group.clone()).or_default().insert(disk.name.clone(), disk);
        }
        let (mut found, mut failure) = (Vec::new(), None);
        for (group, wanted) in groups.iter().filter(|(_, wanted)| wanted.len() >= WORTH_A_LIST) {
            match self.disks_in(group).await {
                Ok(models) => found.extend(models.into_iter().filter_map(|model| {
                    let disk = wanted.get(&model.name().to_lowercase()).filter(|disk| model.is(disk))?;
                    Some(model.into_disk(disk.id()))
                })),
                Err(error) => failure = Some(error),
            }
        }
        failure.filter(|_| found.is_empty()).map_or(Ok(found), Err)
    }

    pub(crate) async fn disks_in(&self, group: &Group) -> Result<Vec<DiskModel>, CloudError> {
        Ok(self.arm.list(self.disk_list_call(group, Priority::Background)).await?.unwrap_or_default())
    }

    pub(crate) fn disk_list_call(&self, group: &Group, priority: Priority) -> Call {
        let purpose = format!("list the disks of resource group {}", group.name);
        self.get(Policy::ListDisks, group, &group.path("disks"), priority, purpose)
    }

    /// The snapshots in the subscription of `group`, or as many as the identity may list.
    pub(crate) async fn snapshots(&self, group: &Group, priority: Priority) -> Result<Vec<DiskModel>, CloudError> {
        let everywhere = format!("/subscriptions/{}/providers/Microsoft.Compute/snapshots", group.subscription);
        for path in [everywhere, group.path("snapshots")] {
            match self.arm.list(self.get(Policy::ListSnapshots, group, &path, priority, "list snapshots".into())).await
            {
                Err(error) if error.code == Code::PermissionDenied => {}
                listed => return listed.map(Option::unwrap_or_default),
            }
        }
        Ok(Vec::new())
    }

    pub(crate) async fn vm(&self, vm: &VmRef, priority: Priority) -> Result<Option<Vm>, CloudError> {
        Ok(self.vm_with_reply(vm, priority).await?.map(|(vm, _)| vm))
    }

    pub(crate) async fn vm_with_reply(
        &self,
        vm: &VmRef,
        priority: Priority,
    ) -> Result<Option<(Vm, Reply)>, CloudError> {
        let policy = if vm.is_uniform() { Policy::GetInstance } else { Policy::GetVm };
        let call = self.get(policy, &vm.collection.group, &vm.path(), priority, format!("read {vm}"));
        let Some(reply) = self.arm.read(&call).await? else { return Ok(None) };
        let found = serde_json::from_slice(&reply.body).ok().and_then(|model| self.convert(&model));
        let found = found.filter(|found| found.id == vm.id()).ok_or_else(|| call.unreadable())?;
        Ok(Some((found, reply)))
    }

    pub(crate) fn convert(&self, model: &VmModel) -> Option<Vm> {
        if let Some(name) = model.location.as_deref().and_then(region) {
            self.region.get_or_init(|| name);
        }
        model.to_vm()
    }

    async fn list(&self, collection: &Collection, priority: Priority) -> Result<Option<Vec<VmModel>>, CloudError> {
        self.arm.list(self.vm_list_call(collection, priority)).await
    }

    pub(crate) fn vm_list_call(&self, collection: &Collection, priority: Priority) -> Call {
        let (policy, purpose) = match &collection.scale_set {
            Some(set) => (Policy::ListInstances, format!("list the VMs of scale set {set}")),
            None => (Policy::ListVms, format!("list the VMs of resource group {}", collection.group.name)),
        };
        self.get(policy, &collection.group, &collection.path(), priority, purpose)
    }

    /// Reads `vms`, and gives one answer for each, in their order.
    pub(crate) async fn list_vms(&self, vms: &[VmId]) -> Vec<VmRead> {
        let mut answers = BTreeMap::new();
        let mut collections: BTreeMap<Collection, Vec<(usize, VmRef)>> = BTreeMap::new();
        for (place, id) in vms.iter().enumerate() {
            match VmRef::parse(id.as_str()) {
                Ok(vm) => collections.entry(vm.collection.clone()).or_default().push((place, vm)),
                Err(error) => {
                    answers.insert(place, Err(error));
                }
            }
        }
        let listings: Vec<_> =
            collections.iter().map(|(collection, wanted)| self.list_vms_of(collection, wanted)).collect();
        answers.extend(stream::iter(listings).buffer_unordered(LIST_WIDTH).concat().await);
        vms.iter().cloned().zip(answers.into_values()).collect()
    }

    async fn list_vms_of(
        &self,
        collection: &Collection,
        wanted: &[(usize, VmRef)],
    ) -> Vec<(usize, Result<Option<Vm>, CloudError>)> {
        // Page by page, since a model takes several times the room of what is kept of it.
        let mut listed = HashMap::new();
        let keep = |page: Vec<VmModel>| {
            listed.extend(page.iter().filter_map(|model| self.convert(model)).map(|vm| (vm.id.clone(), vm)));
            ControlFlow::Continue(())
        };
        if wanted.len() > 1
            && let Err(error) = self.arm.pages(self.vm_list_call(collection, Priority::Background), keep).await
        {
            return wanted.iter().map(|(place, _)| (*place, Err(error.clone()))).collect();
        }
        let mut answers = Vec::new();
        for (place, vm) in wanted {
            // Pages are not a snapshot, so a VM that a list lacks is not thereby absent.
            let answer = match listed.remove(&vm.id()) {
                Some(found) => Ok(Some(found)),
                None => self.vm(vm, Priority::Background).await,
            };
            answers.push((*place, answer));
        }
        answers
    }

    /// Looks in the configured resource group for a VM whose name or host name is `node_id`.
    pub(crate) async fn find(&self, node_id: &str, priority: Priority) -> Result<Option<VmId>, CloudError> {
        if !is_name(node_id) {
            let message = format!("{node_id:?} cannot be the name of an Azure VM; check the node's CSINode object");
            return Err(CloudError::new(ErrorKind::Final, Code::InvalidArgument, message));
        }
        let group = &self.home;
        let no_group = || {
            let message = format!("resource group {} does not exist; correct resourceGroup in azure.json", group.name);
            CloudError::new(ErrorKind::Final, Code::FailedPrecondition, message)
        };
        let collection = |scale_set| Collection { group: group.clone(), scale_set };
        let matching =
            |models: Vec<VmModel>| models.into_iter().filter(|vm| vm.answers_to(node_id)).filter_map(|vm| vm.id());

        let mut found: Vec<VmId> =
            matching(self.list(&collection(None), priority).await?.ok_or_else(no_group)?).collect();
        if self.has_scale_sets {
            let purpose = format!("list the scale sets of resource group {}", group.name);
            let call =
                self.get(Policy::ListScaleSets, group, &group.path("virtualMachineScaleSets"), priority, purpose);
            let sets: Vec<ScaleSetModel> = self.arm.list(call).await?.ok_or_else(no_group)?;
            for set in sets {
                if set.may_hold(node_id) && is_name(&set.name) {
                    let instances = self.list(&collection(Some(set.name.to_lowercase())), priority).await?;
                    found.extend(matching(instances.unwrap_or_default()));
                }
            }
        }
        found.sort();
        found.dedup();
        if let [first, second, ..] = &found[..] {
            let message = format!("node {node_id} could be {first} or {second}; set the Node's spec.providerID");
            return Err(CloudError::new(ErrorKind::Final, Code::FailedPrecondition, message));
        }
        Ok(found.pop())
    }
}
