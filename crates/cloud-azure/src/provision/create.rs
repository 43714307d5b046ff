//! Creating a disk, empty or as a copy.

use diskmoor_types::{CloudError, Code, DiskId, ErrorKind, ProvisioningState, Topology, VolumeRequest, VolumeSpec};
use reqwest::Method;

use super::{
    disk_operation::{DiskOperation, never_final, uncertain},
    naming::{self, Mark},
    placement,
    spec::{DiskSpec, GIB, spec},
};
use crate::{arm::limits::Policy, models::DiskModel, resource::Kind};

impl DiskOperation<'_> {
    pub(super) async fn create(&self, request: &VolumeRequest) -> Result<VolumeSpec, CloudError> {
        let (handle, mut admission) = (spec(request, &self.provisioner.home)?.volume_spec.handle, None);
        // The id has lost the case of the name.
        let spelled = Some(handle).filter(|handle| DiskId::new(handle) == self.disk.id());
        let path = spelled.unwrap_or_else(|| self.disk.path());
        loop {
            let found = self.read().await?;
            let request = &self.begun_request(request, found.as_ref());
            let plain = spec(request, &self.provisioner.home)?;
            if let Some(found) = &found {
                self.check_owner(found, request)?;
                match found.provisioning_state() {
                    ProvisioningState::Succeeded => return self.adopt(found, request, &plain).map_err(never_final),
                    ProvisioningState::Failed => {}
                    ProvisioningState::Updating | ProvisioningState::Deleting => {
                        admission = None;
                        self.wait().await?;
                        continue;
                    }
                }
            }
            let write = async {
                let fitted = self.fit_to_source(request, &plain).await?;
                let call = self.call(Method::PUT, &path, Policy::PutDisk, Some(&fitted.body));
                Ok(self.write(&call, &mut admission).await?.then_some(fitted.volume_spec))
            };
            let written = write.await.map_err(|error| if found.is_some() { never_final(error) } else { error })?;
            let Some(volume_spec) = written else { continue };

            // Another client can have written the same name between our read and our write.
            let found = self.read().await.map_err(uncertain)?.ok_or_else(|| self.undone())?;
            self.check_owner(&found, request)?;
            if found.provisioning_state() != ProvisioningState::Succeeded {
                self.watch().await.map_err(uncertain)?;
            }
            return Ok(VolumeSpec { copying: found.is_partial(), ..volume_spec });
        }
    }

    /// The request, narrowed to the zone of a disk that was begun for it, if the request allows that zone.
    fn begun_request(&self, request: &VolumeRequest, found: Option<&DiskModel>) -> VolumeRequest {
        let Some(found) = found else { return request.clone() };
        let only =
            |topology: &Topology| VolumeRequest { topology_requirement: vec![topology.clone()], ..request.clone() };
        let is_there =
            |it: &VolumeRequest| spec(it, &self.provisioner.home).is_ok_and(|spec| spec.zone() == found.zone());
        request.topology_requirement.iter().map(only).find(is_there).unwrap_or_else(|| request.clone())
    }

    /// Lack of capacity sends the pod elsewhere. That is final only once no failed disk is left in this zone.
    pub(super) async fn leave_zone(&self, request: &VolumeRequest, error: CloudError) -> CloudError {
        let cleared = match self.read().await {
            Ok(None) => true,
            Ok(Some(found)) if found.provisioning_state() == ProvisioningState::Failed => {
                self.delete(Some(Mark::MadeFor(&request.pv))).await.is_ok()
            }
            Ok(Some(_)) | Err(_) => false,
        };
        CloudError { kind: if cleared { ErrorKind::Final } else { ErrorKind::Uncertain }, ..error }
    }

    async fn fit_to_source(&self, request: &VolumeRequest, plain: &DiskSpec) -> Result<DiskSpec, CloudError> {
        let Some(source) = &plain.source else { return Ok(plain.clone()) };
        let found = self.on(source).read().await?.ok_or_else(|| self.lacks(source))?;
        if source.kind == Kind::Snapshot && !found.is_ready() {
            let why = format!("{source} is not ready; it will be tried again");
            return Err(self.refusal(ErrorKind::Retryable, Code::Unavailable, &why));
        }
        let mut fitted = self.fit(request, plain, &found)?;
        // An imported source can have a few bytes beyond its GiB. Without a size, Azure takes the source's.
        if found.size_bytes() > Some(fitted.volume_spec.bytes)
            && let Some(properties) = fitted.body["properties"].as_object_mut()
        {
            properties.remove("diskSizeGB");
        }
        Ok(fitted)
    }

    /// A copy is no smaller than its source, and a clone is in its source's zone. `model` is the source or the copy.
    fn fit(&self, request: &VolumeRequest, plain: &DiskSpec, model: &DiskModel) -> Result<DiskSpec, CloudError> {
        let mut request = request.clone();
        request.required_bytes = request.required_bytes.max(bytes(model));
        let is_clone = plain.source.as_ref().is_some_and(|source| source.kind == Kind::Disk);
        if let Some((region, zone)) = plain.body["location"].as_str().zip(model.zone()).filter(|_| is_clone)
            && plain.zone().is_some()
        {
            request.topology_requirement = vec![placement::in_zone(region, zone)];
        }
        spec(&request, &self.provisioner.home)
    }

    fn check_owner(&self, found: &DiskModel, request: &VolumeRequest) -> Result<(), CloudError> {
        let whose = match naming::made_for(found) {
            Some(pv) if pv == request.pv => return Ok(()),
            Some(pv) => format!("was made for volume {pv}"),
            None => "was not made for this volume".to_owned(),
        };
        let message = format!(
            "{} already exists in resource group {} and {whose}; use a StorageClass whose diskName holds \
             ${{pv.metadata.name}}, or write a PersistentVolume for that disk",
            self.disk, self.disk.group.name
        );
        Err(CloudError::new(ErrorKind::Final, Code::AlreadyExists, message))
    }

    /// Takes over a disk that exists and has the request's mark, which the upstream driver or an earlier request for
    /// the same claim may have set.
    fn adopt(&self, found: &DiskModel, request: &VolumeRequest, plain: &DiskSpec) -> Result<VolumeSpec, CloudError> {
        let mismatch = |how: String| {
            let message = format!(
                "{} was made earlier for this volume, and {how}; delete the claim and create it again",
                self.disk
            );
            Err(CloudError::new(ErrorKind::Final, Code::AlreadyExists, message))
        };
        let (has, wanted) = (bytes(found), plain.volume_spec.bytes);
        if found.source().map(DiskId::new) != plain.source.as_ref().map(|source| source.id()) {
            return mismatch("has another source".into());
        }
        if found.size_gib().is_some() && (has < wanted || request.limit_bytes.is_some_and(|it| it != 0 && has > it)) {
            return mismatch(format!("has {} GiB, not {}", has / GIB, wanted / GIB));
        }
        let fitted = self.fit(request, plain, found)?;
        if found.zone() != fitted.zone() {
            let place = |zone: Option<&str>| zone.map_or("no zone".to_owned(), |number| format!("zone {number}"));
            return mismatch(format!("is in {}, not in {}", place(found.zone()), place(fitted.zone())));
        }
        Ok(VolumeSpec { copying: found.is_partial(), ..fitted.volume_spec })
    }
}

/// 0 if Azure does not say.
pub(super) fn bytes(model: &DiskModel) -> i64 {
    model.size_gib().and_then(|gib| i64::try_from(gib).ok()?.checked_mul(GIB)).unwrap_or(0)
}
