//! Which call a method and a path stand for, and what it costs. As in ARM, paths ignore case.

use axum::http::Method;

use crate::{ArmError, Bucket, CallKind, Policy, SUBSCRIPTION, id::Id, throttle::Charge};

pub(super) enum Route {
    Login(Login),
    Arm(Arm),
    Unknown(ArmError),
}

pub(super) enum Login {
    Token { tenant: String },
    OpenId { tenant: String, v2: bool },
    ManagedToken,
    Endpoints,
}

pub(super) enum Arm {
    Read(Read),
    Poll(String),
    UpdateVm(VmPath),
    AttachDetach(VmPath),
    PowerOff(VmPath),
    PutDisk(Id),
    PatchDisk(Id),
    PutSnapshot(Id),
    /// A deletion of a disk or a snapshot.
    Delete(Id),
}

/// A list with no group covers the subscription.
pub(super) enum Read {
    Vm(VmPath),
    InstanceView(VmPath),
    /// A read of a disk or a snapshot.
    Disk(Id),
    ScaleSet(Id),
    Vms {
        group: Option<String>,
    },
    ScaleSets {
        group: Option<String>,
    },
    Disks {
        group: Option<String>,
    },
    Snapshots {
        group: Option<String>,
    },
    Instances {
        scale_set: Id,
    },
    Skus,
    Permissions,
    DenyAssignments,
}

pub(super) struct VmPath {
    pub id: Id,
    pub uniform: bool,
}

impl Route {
    pub fn of(method: &Method, path: &str) -> Self {
        let spelled: Vec<_> = path.split('/').filter(|part| !part.is_empty()).collect();
        let folded = path.to_ascii_lowercase();
        let parts: Vec<_> = folded.split('/').filter(|part| !part.is_empty()).collect();
        let method = method.as_str();
        let route = match (method, parts.as_slice()) {
            ("GET", ["metadata", "endpoints"]) => Some(Self::Login(Login::Endpoints)),
            ("GET", ["metadata", "identity", "oauth2", "token"]) => Some(Self::Login(Login::ManagedToken)),
            ("POST", [tenant, "oauth2", "token"] | [tenant, "oauth2", "v2.0", "token"]) => {
                Some(Self::Login(Login::Token { tenant: (*tenant).to_owned() }))
            }
            ("GET", [tenant, version @ .., ".well-known", "openid-configuration"])
                if matches!(version, [] | ["v2.0"]) =>
            {
                Some(Self::Login(Login::OpenId { tenant: (*tenant).to_owned(), v2: !version.is_empty() }))
            }
            (_, ["subscriptions", other, ..]) if *other != SUBSCRIPTION => {
                let message = format!("The subscription '{other}' could not be found.");
                Some(Self::Unknown(ArmError::new(404, "SubscriptionNotFound", message)))
            }
            (_, ["subscriptions", _, "providers", "microsoft.compute", rest @ ..]) => {
                Arm::in_subscription(method, rest).map(Self::Arm)
            }
            (_, ["subscriptions", _, "resourcegroups", _, "providers", "microsoft.compute", rest @ ..]) => {
                Arm::in_group(method, rest, &spelled).map(Self::Arm)
            }
            ("GET", ["subscriptions", _, "resourcegroups", _, "providers", "microsoft.authorization", kind]) => {
                match *kind {
                    "permissions" => Some(Self::Arm(Arm::Read(Read::Permissions))),
                    "denyassignments" => Some(Self::Arm(Arm::Read(Read::DenyAssignments))),
                    _ => None,
                }
            }
            _ => None,
        };
        // Not a 404, which a client could take for a missing resource.
        let unknown = || ArmError::new(501, "NotImplemented", format!("The emulator does not serve {method} {path}."));
        route.unwrap_or_else(|| Self::Unknown(unknown()))
    }

    pub fn kind(&self) -> CallKind {
        match self {
            Self::Login(Login::Token { .. } | Login::ManagedToken) => CallKind::Token,
            Self::Login(Login::OpenId { .. } | Login::Endpoints) => CallKind::Discovery,
            Self::Arm(Arm::Read(_)) => CallKind::Read,
            Self::Arm(Arm::Poll(_)) => CallKind::Poll,
            Self::Arm(Arm::UpdateVm(_) | Arm::AttachDetach(_)) => CallKind::VmUpdate,
            Self::Arm(Arm::PowerOff(_)) => CallKind::PowerOff,
            Self::Arm(Arm::PutSnapshot(_)) => CallKind::SnapshotWrite,
            Self::Arm(Arm::Delete(id)) if id.is_snapshot() => CallKind::SnapshotWrite,
            Self::Arm(Arm::PutDisk(_) | Arm::PatchDisk(_) | Arm::Delete(_)) => CallKind::DiskWrite,
            Self::Unknown(_) => CallKind::Unknown,
        }
    }

    /// The VM, and the disk or snapshot, that the path names.
    pub fn subjects(&self) -> (Option<&Id>, Option<&Id>) {
        match self {
            Self::Arm(
                Arm::Read(Read::Vm(vm) | Read::InstanceView(vm))
                | Arm::UpdateVm(vm)
                | Arm::AttachDetach(vm)
                | Arm::PowerOff(vm),
            ) => (Some(&vm.id), None),
            Self::Arm(
                Arm::Read(Read::Disk(disk))
                | Arm::PutDisk(disk)
                | Arm::PatchDisk(disk)
                | Arm::PutSnapshot(disk)
                | Arm::Delete(disk),
            ) => (None, Some(disk)),
            _ => (None, None),
        }
    }
}

impl Arm {
    fn in_subscription(method: &str, rest: &[&str]) -> Option<Self> {
        Some(match (method, rest) {
            ("GET", ["locations", _, "operations" | "diskoperations", id]) => Self::Poll((*id).to_owned()),
            ("GET", ["skus"]) => Self::Read(Read::Skus),
            ("GET", [kind]) => Self::Read(Read::list(kind, None)?),
            _ => return None,
        })
    }

    /// `rest` follows the provider and is in lower case; `spelled` is the whole path as it was sent.
    fn in_group(method: &str, rest: &[&str], spelled: &[&str]) -> Option<Self> {
        let group = spelled[3];
        let id = |parts: usize| Id::compute(group, &spelled[6..6 + parts].join("/"));
        let (vm, action) = match (method, rest) {
            ("GET", [kind]) => return Some(Self::Read(Read::list(kind, Some(group.to_owned()))?)),
            ("GET", ["disks" | "snapshots", _]) => return Some(Self::Read(Read::Disk(id(2)))),
            ("PUT", ["disks", _]) => return Some(Self::PutDisk(id(2))),
            ("PATCH", ["disks", _]) => return Some(Self::PatchDisk(id(2))),
            ("PUT", ["snapshots", _]) => return Some(Self::PutSnapshot(id(2))),
            ("DELETE", ["disks" | "snapshots", _]) => return Some(Self::Delete(id(2))),
            ("GET", ["virtualmachinescalesets", _]) => return Some(Self::Read(Read::ScaleSet(id(2)))),
            ("GET", ["virtualmachinescalesets", _, "virtualmachines"]) => {
                return Some(Self::Read(Read::Instances { scale_set: id(2) }));
            }
            (_, ["virtualmachines", _, action @ ..]) => (VmPath { id: id(2), uniform: false }, action),
            (_, ["virtualmachinescalesets", _, "virtualmachines", _, action @ ..]) => {
                (VmPath { id: id(4), uniform: true }, action)
            }
            _ => return None,
        };
        Some(match (method, action) {
            ("GET", []) => Self::Read(Read::Vm(vm)),
            ("GET", ["instanceview"]) => Self::Read(Read::InstanceView(vm)),
            ("PUT", []) => Self::UpdateVm(vm),
            ("PATCH", []) if !vm.uniform => Self::UpdateVm(vm),
            ("POST", ["attachdetachdatadisks"]) => Self::AttachDetach(vm),
            ("POST", ["poweroff"]) => Self::PowerOff(vm),
            _ => return None,
        })
    }

    pub fn charge(&self) -> Charge {
        let (arm, policy, resource) = match self {
            Self::Read(Read::Skus | Read::Permissions | Read::DenyAssignments) => {
                return Charge { arm: Bucket::ArmReads, compute: None };
            }
            Self::Read(Read::Vm(vm) | Read::InstanceView(vm)) => {
                (Bucket::ArmReads, if vm.uniform { Policy::GetInstance } else { Policy::GetVm }, vm.id.folded())
            }
            Self::Read(Read::ScaleSet(set) | Read::Instances { scale_set: set }) => {
                (Bucket::ArmReads, Policy::GetScaleSet, set.folded())
            }
            Self::Read(Read::ScaleSets { .. }) => (Bucket::ArmReads, Policy::GetScaleSet, ""),
            Self::Read(Read::Vms { .. }) => (Bucket::ArmReads, Policy::ListVms, ""),
            Self::Read(Read::Disk(_)) => (Bucket::ArmReads, Policy::GetDisk, ""),
            Self::Read(Read::Disks { .. } | Read::Snapshots { .. }) => (Bucket::ArmReads, Policy::ListDisks, ""),
            Self::Poll(id) => (Bucket::ArmReads, Policy::GetOperation, id.as_str()),
            Self::UpdateVm(vm) | Self::AttachDetach(vm) if vm.uniform => {
                (Bucket::ArmWrites, Policy::UpdateInstance, vm.id.folded())
            }
            Self::PowerOff(vm) if vm.uniform => (Bucket::ArmWrites, Policy::DeleteInstance, vm.id.folded()),
            Self::UpdateVm(vm) | Self::PowerOff(vm) => (Bucket::ArmWrites, Policy::UpdateVm, vm.id.folded()),
            Self::AttachDetach(vm) => (Bucket::ArmWrites, Policy::AttachDetach, vm.id.folded()),
            Self::PutDisk(_) | Self::PatchDisk(_) | Self::PutSnapshot(_) => (Bucket::ArmWrites, Policy::WriteDisk, ""),
            Self::Delete(_) => (Bucket::ArmDeletes, Policy::DeleteDisk, ""),
        };
        Charge { arm, compute: Some((policy, resource.to_owned())) }
    }
}

impl Read {
    fn list(kind: &str, group: Option<String>) -> Option<Self> {
        match kind {
            "virtualmachines" => Some(Self::Vms { group }),
            "virtualmachinescalesets" => Some(Self::ScaleSets { group }),
            "disks" => Some(Self::Disks { group }),
            "snapshots" => Some(Self::Snapshots { group }),
            _ => None,
        }
    }
}
