//! Puts the replies to our own reads and writes in the cache.
//!
//! A reply is compared with the cache by its resourceVersion. That holds only if its request was sent after the kind's last
//! list began: an earlier reply may be from before a restore of etcd, and would outrank the restored object. So the object
//! of such a reply is read again.

use diskmoor_core::objects;

use super::Cluster;
use crate::{
    api_server::{ApiError, call},
    cache::{self, Cached, ListNumber, ObjectVersion, Origin},
};

impl Cluster {
    /// What to note before a request is sent, and to hand in with its reply.
    pub(super) fn list_number<K: Cached>(&self) -> ListNumber {
        K::store(&mut self.cache.write()).list_number()
    }

    /// Takes in an object from a reply.
    pub(super) async fn ingest_reply<K: Cached>(&self, sent: ListNumber, object: K) -> Result<(), ApiError> {
        let version = readable_version(&object)?;
        let name = version.name.clone();
        match self.merge_since(Some(sent), Origin::Reply, version, Some(object)) {
            true => Ok(()),
            false => self.refresh::<K>(&name).await,
        }
    }

    /// Takes in a reply which shows that the object is gone.
    pub(super) async fn ingest_gone<K: Cached>(&self, sent: ListNumber, gone: ObjectVersion) -> Result<(), ApiError> {
        let name = gone.name.clone();
        match self.merge_since::<K>(Some(sent), Origin::NotFound, gone, None) {
            true => Ok(()),
            false => self.refresh::<K>(&name).await,
        }
    }

    /// Brings the cache up to date on one object.
    pub(crate) async fn refresh<K: Cached>(&self, full_name: &str) -> Result<(), ApiError> {
        let Some((api, name)) = self.locate::<K>(full_name) else { return Ok(()) };
        loop {
            let sent = self.list_number::<K>();
            let known = K::store(&mut self.cache.write()).version_of(full_name);
            let (origin, version, object) = match (call(api.get_opt(name)).await?, known) {
                (Some(object), Some(known)) if cache::version_of(&object).version < known.version => {
                    self.relist.note_restore();
                    return Err(ApiError::Restored);
                }
                (Some(object), _) => (Origin::Reply, readable_version(&object)?, Some(object)),
                (None, Some(known)) => (Origin::NotFound, known, None),
                (None, None) if sent == self.list_number::<K>() => return Ok(()),
                (None, None) => continue,
            };
            if self.merge_since(Some(sent), origin, version, object) {
                return Ok(());
            }
        }
    }

    /// Fails if one of our custom resources has this name although the watch has shown it to be gone, as only a restore of
    /// etcd makes it. A restore that only brings objects back shows in no version that the cache has.
    pub(super) async fn check_not_brought_back<K: Cached>(&self, name: &str) -> Result<(), ApiError> {
        let Some(absent_at) = K::store(&mut self.cache.write()).absent_at(name) else { return Ok(()) };
        let found = call(self.api::<K>().get_opt(name)).await?;
        let own = found.filter(|found| objects::belongs_to(found.meta(), &self.driver()));
        if own.is_some_and(|own| cache::version_of(&own).version <= absent_at) {
            self.relist.note_restore();
            return Err(ApiError::Restored);
        }
        Ok(())
    }
}

/// In a reply, an object that cannot be parsed is an error and not an absence.
fn readable_version<K: Cached>(object: &K) -> Result<ObjectVersion, ApiError> {
    let Some(cause) = object.parse_error() else { return Ok(cache::version_of(object)) };
    let name = format!("{} {}", K::kind(&()), object.meta().name.as_deref().unwrap_or_default());
    Err(ApiError::Unreadable { name, cause: cause.into() })
}
