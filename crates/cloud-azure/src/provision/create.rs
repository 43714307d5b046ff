//! Creating a disk, empty or as a copy.

use diskmoor_core::{
    cloud::{CloudError, Code, ErrorKind, Health},
    ids::DiskId,
    order::{Blueprint, Order},
};
use reqwest::Method;

use super::{
    design::{Design, GIB, design},
    job::{Job, never_final, uncertain},
    naming::PV_TAG,
    placement,
};
use crate::{arm::limits::Policy, models::DiskModel, resource::Kind};

impl Job<'_> {
    pub(super) async fn create(&self, order: &Order) -> Result<Blueprint, CloudError> {
        let (plain, mut pass) = (design(order, &self.provisioner.home)?, None);
        // The id has lost the case of the name.
        let spelled = Some(plain.blueprint.handle.clone()).filter(|handle| DiskId::new(handle) == self.disk.id());
        let path = spelled.unwrap_or_else(|| self.disk.path());
        loop {
            let found = self.read().await?;
            if let Some(found) = &found {
                self.check_owner(found, order)?;
                match found.health() {
                    Health::Settled => return self.adopt(found, order, &plain).map_err(never_final),
                    Health::Failed => {}
                    Health::Busy | Health::Deleting => {
                        pass = None;
                        self.wait().await?;
                        continue;
                    }
                }
            }
            let write = async {
                let fitted = self.fit_to_source(order, &plain).await?;
                let call = self.call(Method::PUT, &path, Policy::PutDisk, Some(&fitted.body));
                Ok(self.write(&call, &mut pass).await?.then_some(fitted.blueprint))
            };
            let written = write.await.map_err(|error| if found.is_some() { never_final(error) } else { error })?;
            let Some(blueprint) = written else { continue };

            // Another client can have written the same name between our read and our write.
            let found = self.read().await.map_err(uncertain)?.ok_or_else(|| self.undone())?;
            self.check_owner(&found, order)?;
            if found.health() != Health::Settled {
                self.watch().await.map_err(uncertain)?;
            }
            return Ok(Blueprint { copying: found.is_partial(), ..blueprint });
        }
    }

    /// Lack of capacity sends the pod elsewhere. That is final only once no failed disk is left in this zone.
    pub(super) async fn give_up_place(&self, order: &Order, error: CloudError) -> CloudError {
        let cleared = match self.read().await {
            Ok(None) => true,
            Ok(Some(found)) if found.health() == Health::Failed => self.delete(Some((PV_TAG, &order.pv))).await.is_ok(),
            Ok(Some(_)) | Err(_) => false,
        };
        CloudError { kind: if cleared { ErrorKind::Final } else { ErrorKind::Uncertain }, ..error }
    }

    async fn fit_to_source(&self, order: &Order, plain: &Design) -> Result<Design, CloudError> {
        let Some(source) = &plain.source else { return Ok(plain.clone()) };
        let found = self.on(source).read().await?.ok_or_else(|| self.lacks(source))?;
        if source.kind == Kind::Snapshot && !found.is_ready() {
            let why = format!("{source} is not ready; it will be tried again");
            return Err(self.refusal(ErrorKind::Retryable, Code::Unavailable, &why));
        }
        self.fit(order, plain, &found)
    }

    /// A copy is no smaller than its source, and a clone is in its source's zone. `model` is the source or the copy.
    fn fit(&self, order: &Order, plain: &Design, model: &DiskModel) -> Result<Design, CloudError> {
        let mut order = order.clone();
        order.required_bytes = order.required_bytes.max(bytes(model));
        let is_clone = plain.source.as_ref().is_some_and(|source| source.kind == Kind::Disk);
        if let Some((region, zone)) = plain.body["location"].as_str().zip(model.zone()).filter(|_| is_clone)
            && plain.zone().is_some()
        {
            order.places = vec![placement::in_zone(region, zone)];
        }
        design(&order, &self.provisioner.home)
    }

    fn check_owner(&self, found: &DiskModel, order: &Order) -> Result<(), CloudError> {
        let whose = match found.tag(PV_TAG) {
            Some(pv) if pv == order.pv => return Ok(()),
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

    /// The mark may have been set by the upstream driver, or for an earlier order of the same claim.
    fn adopt(&self, found: &DiskModel, order: &Order, plain: &Design) -> Result<Blueprint, CloudError> {
        let misfit = |how: String| {
            let message = format!(
                "{} was made earlier for this volume, and {how}; delete the claim and create it again",
                self.disk
            );
            Err(CloudError::new(ErrorKind::Final, Code::AlreadyExists, message))
        };
        let (has, wanted) = (bytes(found), plain.blueprint.bytes);
        if found.source().map(DiskId::new) != plain.source.as_ref().map(|source| source.id()) {
            return misfit("has another source".into());
        }
        if found.size_gib().is_some() && (has < wanted || order.limit_bytes.is_some_and(|it| it != 0 && has > it)) {
            return misfit(format!("has {} GiB, not {}", has / GIB, wanted / GIB));
        }
        let fitted = self.fit(order, plain, found)?;
        if found.zone() != fitted.zone() {
            let place = |zone: Option<&str>| zone.map_or("no zone".to_owned(), |number| format!("zone {number}"));
            return misfit(format!("is in {}, not in {}", place(found.zone()), place(fitted.zone())));
        }
        Ok(Blueprint { copying: found.is_partial(), ..fitted.blueprint })
    }
}

/// 0 if Azure does not say.
pub(super) fn bytes(model: &DiskModel) -> i64 {
    model.size_gib().and_then(|gib| i64::try_from(gib).ok()?.checked_mul(GIB)).unwrap_or(0)
}
