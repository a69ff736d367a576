//! DeleteVolume and DeleteSnapshot. The record goes last, since a repeated request starts from it.

use super::{
    Controller, group::check_is_no_member, group_attempt::free_from_group, retention::end_undelete, sweeper::can_wait,
};
use crate::{
    attachment::{self, Fate},
    catalog::{
        Caller, Journal, Link, Name, Named, Provisioned, Record, Session, VolumeId, graph, trailing_uuid, trash,
    },
    ceph::{Image, ImageRef, Pool},
    keys,
    runtime::{Missing, Result, bail, wait_out},
};

impl Controller {
    /// Any other ID names an existing image, which the driver never deletes, or nothing.
    pub fn delete(&self, journal: Journal, id: &str, caller: &Caller) -> Result<()> {
        VolumeId::parse(id).refuse_if_in_tree()?;
        let Some(id) = Provisioned::parse(id) else { return Ok(()) };
        let (cluster, local) = self.locate(journal, &id, caller)?;
        let _turn = self.locks.take(id.uuid.to_string())?;
        self.catalog.with_session(&cluster, caller, |session| {
            let Some(pool) = session.pool_by_id(local.pool)? else { return Ok(()) };
            wait_out(|| match journal.read(&pool, id.uuid)? {
                Some(record) => check_is_no_member(session, &record)
                    .and_then(|()| session.connection.gate.pass(|| self.remove(session, &pool, record))),
                None => session.check_is_no_copy(&pool, &local),
            })
        })
    }

    /// A delete of nothing succeeds, which a person should not take for a delete of something.
    pub fn check_has_record(&self, id: &Provisioned) -> Result<()> {
        let (cluster, local) = self.locate(Journal::Volumes, id, &Caller::Plugin)?;
        self.catalog.with_session(&cluster, &Caller::Plugin, |session| match session.pool_by_id(local.pool)? {
            Some(pool) if Journal::Volumes.read(&pool, id.uuid)?.is_some() => Ok(()),
            _ => session.find(Journal::Volumes, &local).map(drop),
        })
    }

    pub fn flatten_volume(&self, id: &Provisioned) -> Result<()> {
        self.with_volume(&VolumeId::Provisioned(id.clone()), |session, volume| {
            attachment::announce_maintenance(&volume.image)?;
            volume.record.iter().try_for_each(|record| self.flatten(session, &volume.image, record.clone()))
        })
    }

    /// Makes a copy independent of its source, and removes the images that only it still needed.
    pub(super) fn flatten(&self, session: &Session, image: &ImageRef, mut record: Record) -> Result<()> {
        let (pool, open) = (&image.pool, image.inspect()?);
        if open.parent()?.is_some() {
            let mut ancestors = graph::dependencies(session, &open)?;
            if let Some(intermediate) = pool.find_image(&graph::intermediate_of(&image.name))? {
                ancestors.extend(graph::dependencies(session, &intermediate.inspect()?)?);
            }
            record.prepare_deletion(pool, Some(image), ancestors)?;
            wait_out(|| graph::flatten(image))?;
        }
        wait_out(|| {
            pool.find_image(&graph::intermediate_of(&image.name))?.iter().try_for_each(trash::put)?;
            purge_ancestors(session, pool, &record)
        })
    }

    /// Puts a clone's intermediate image in Ceph's trash, where it goes with its last descendant. Returns it and the
    /// images that may go with it.
    pub(super) fn discard_intermediate(&self, session: &Session, volume: &ImageRef) -> Result<Vec<Link>> {
        let Some(image) = volume.pool.find_image(&graph::intermediate_of(&volume.name))? else { return Ok(Vec::new()) };
        let open = image.inspect()?;
        attachment::retire(&open, &image.to_string(), session.cluster.mirror_daemons)?;
        let links = [vec![Link::to(&image)], graph::dependencies(session, &open)?].concat();
        wait_out(|| trash::put(&image)).map(|()| links)
    }

    pub(super) fn remove(&self, session: &Session, pool: &Pool, mut record: Record) -> Result<()> {
        let image = pool.find_image(&record.image)?;
        let known = image.clone().or(record.image_id.clone().map(|id| ImageRef {
            pool: pool.clone(),
            name: record.image.clone(),
            id,
        }));
        let stored = known.map(|known| attachment::Record::read(&known).if_exists()).transpose()?.flatten();
        let fate = stored.and_then(|stored| stored.retained).map(|retained| retained.fate);
        let retention = session.cluster.retention.filter(|_| record.journal == Journal::Volumes);
        // An undelete was killed at its last step, and a repeat of this delete must not take it for a running one.
        image.iter().filter(|_| fate == Some(Fate::Restoring)).try_for_each(end_undelete)?;
        let mut unpurged = None;
        match (image, fate) {
            (None, Some(Fate::Restoring)) => {
                bail!(
                    Precondition,
                    "`rbd-csi volume undelete` is at work on {:?}. If it was cut short, repeat it.",
                    record.name
                )
            }
            (None, Some(Fate::Kept | Fate::Purging)) => {}
            (Some(image), fate) if retention.is_some() || fate == Some(Fate::Kept) => {
                self.close(session, &image, &record)?;
                record.note_image(&image)?;
                self.retain(&image, &record, retention.unwrap_or_default())?;
            }
            (image, _) => unpurged = self.destroy(session, pool, image, &mut record)?,
        }

        let directory = record.directory_pool.map_or_else(|| Ok(Some(pool.clone())), |id| session.pool_by_id(id))?;
        if let Some(directory) = &directory {
            let instance = record.instance.as_ref().unwrap_or(&self.catalog.instance);
            let name = Name { journal: record.journal, pool: directory, instance, text: &record.name };
            name.forget(record.uuid, (directory.id() != pool.id()).then(|| pool.id()))?;
        }
        record.journal.remove(pool, record.uuid)?;
        unpurged.map_or(Ok(()), |image| self.purge_soon(image))
    }

    /// Closes an image to claims for good. Returns the images that its removal may set free.
    fn close(&self, session: &Session, image: &ImageRef, record: &Record) -> Result<Vec<Link>> {
        self.take_back(session, image).if_exists()?;
        let Some(open) = image.inspect().if_exists()? else { return Ok(Vec::new()) };
        check_removable(&open)?;
        attachment::retire(&open, &session.id_of(&image.pool, record).to_string(), session.cluster.mirror_daemons)
            .map_err(|error| {
                error.prefixed(format_args!("{} {:?} was not deleted", record.journal.noun(), record.name))
            })?;
        graph::dependencies(session, &open)
    }

    /// Returns the image if it is in the trash, and its purge need not be waited for.
    fn destroy(
        &self,
        session: &Session,
        pool: &Pool,
        image: Option<ImageRef>,
        record: &mut Record,
    ) -> Result<Option<ImageRef>> {
        let intermediate = match record.journal {
            Journal::Volumes => pool.find_image(&graph::intermediate_of(&record.image))?,
            Journal::Snapshots => None,
        };

        let mut ancestors: Vec<Link> = intermediate.iter().map(Link::to).collect();
        for image in image.iter().chain(&intermediate) {
            ancestors.extend(self.close(session, image, record)?);
        }
        record.prepare_deletion(pool, image.as_ref(), ancestors)?;

        image.iter().chain(&intermediate).try_for_each(trash::put_retired)?;
        let mut unpurged = None;
        match image.map_or_else(|| trashed_image(pool, record), |image| Ok(Some(image)))? {
            Some(image) if record.ancestors.is_empty() && can_wait(session, &image)? => unpurged = Some(image),
            Some(image) => trash::purge(&image)?,
            None => clear_ceph_csis_leftover(session, pool, record)?,
        }
        purge_ancestors(session, pool, record)?;
        // Only now, since a refused delete must leave the volume usable. Another cluster may share the key server.
        if let Some(kms) = &record.kms
            && record.mirrored_id.is_none()
            && !lives_on(pool, record)?
        {
            keys::forget(&session.cluster, kms, &session.id_of(pool, record).to_string())
                .map_err(|error| error.prefixed("the data is deleted, but not yet its passphrase"))?;
        }
        Ok(unpurged)
    }

    /// Whether a person moved the image to the trash, and may want it back.
    pub(super) fn is_in_someone_elses_trash(&self, pool: &Pool, record: &Record) -> Result<bool> {
        trashed_image(pool, record)?.map_or(Ok(false), |image| attachment::Record::is_kept(&image))
    }
}

/// Whether a person renamed the record's image, which still needs its passphrase.
pub(super) fn lives_on(pool: &Pool, record: &Record) -> Result<bool> {
    let Some(id) = &record.image_id else { return Ok(false) };
    let image = ImageRef { pool: pool.clone(), name: record.image.clone(), id: id.clone() };
    attachment::Record::is_kept(&image)
}

pub(super) fn check_removable(image: &Image) -> Result<()> {
    let at = image.at();
    if image.mirror_primary()? == Some(false) {
        bail!(Precondition, "{at} is a mirror's copy. Delete the volume on the primary cluster.");
    }
    free_from_group(image)?;
    // Ours are named after an image, and so end in a UUID.
    let snapshots = image.snapshots()?;
    let is_foreign = |name: &str| trailing_uuid(graph::owner_of_intermediate(name)).is_none();
    if let Some(snapshot) = snapshots.iter().find(|snapshot| snapshot.is_ordinary() && is_foreign(&snapshot.name)) {
        bail!(
            Precondition,
            "{at} was not deleted: it has the snapshot {:?}, which this driver did not make. If none is needed, run `rbd snap purge {at}`, and delete again.",
            snapshot.name
        );
    }
    Ok(())
}

/// The stored image ID is believed only if the trash has it under the record's own image name.
fn trashed_image(pool: &Pool, record: &Record) -> Result<Option<ImageRef>> {
    let candidates = match &record.image_id {
        Some(id) => pool.find_in_trash(id)?.into_iter().collect(),
        None => pool.trash()?,
    };
    Ok(candidates.into_iter().find(|image| image.name == record.image))
}

/// ceph-csi writes a snapshot's record first, so it can die with only the source's temporary snapshot made.
fn clear_ceph_csis_leftover(session: &Session, pool: &Pool, record: &Record) -> Result<()> {
    match record.source_image.as_deref().filter(|_| record.image_id.is_none()).map(|name| pool.find_image(name)) {
        Some(source) => trash::discard(session, pool, &record.image, source?.as_ref().map(Link::to).as_ref()),
        None => Ok(()),
    }
}

fn purge_ancestors(session: &Session, pool: &Pool, record: &Record) -> Result<()> {
    record.ancestors.iter().try_for_each(|link| {
        let is_own = link.pool == pool.id() && record.journal == Journal::Volumes;
        purge_if_deleted(session, link, is_own.then(|| graph::intermediate_of(&record.image)))
    })
}

/// Purges an ancestor that we deleted earlier, and that was only kept for its clones.
pub(super) fn purge_if_deleted(session: &Session, link: &Link, own_intermediate: Option<String>) -> Result<()> {
    let purge = |is_own: &mut bool| -> Result<()> {
        let Some(pool) = session.pool_by_id(link.pool)? else { return Ok(()) };
        let Some(image) = pool.find_in_trash(&link.image)? else { return Ok(()) };
        *is_own = own_intermediate.as_ref() == Some(&image.name);
        let is_free =
            || -> Result<bool> { Ok(attachment::Record::read(&image)?.deleted && image.snapshots()?.is_empty()) };
        if *is_own || is_free().if_exists()?.unwrap_or(true) { trash::purge(&image) } else { Ok(()) }
    };
    let mut is_own = false;
    match purge(&mut is_own) {
        // Its own deletion left it to the manager too, so it need not fail this one.
        Err(error) if !is_own && !session.connection.is_stale() => {
            tracing::warn!("leaving a deleted ancestor in the trash: {error}");
            Ok(())
        }
        result => result,
    }
}
