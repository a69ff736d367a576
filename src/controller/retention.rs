//! Keeping deleted volumes for `trashRetention`.
//!
//! Such an image stays in the pool under another name, with its journal record in its attachment record. In Ceph's
//! own trash, ceph-csi or `rbd trash purge` could remove it.

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use uuid::Uuid;

use super::{Controller, Scope, delete::purge_if_deleted, mirror::stop_mirroring, resolve::the_one};
use crate::{
    attachment::{self, Fate, Retained},
    catalog::{Caller, Journal, Name, Named, Provisioned, Record, Session, graph, trailing_uuid, trash},
    ceph::{ImageRef, Pool},
    keys,
    runtime::{Missing, Result, bail, error, in_parallel, wait_out},
};

pub(super) const PREFIX: &str = "rbd-csi-deleted.";

#[derive(Serialize)]
pub struct TrashEntry {
    pub name: String,
    /// Only a volume that can be brought back has these two.
    pub id: Option<String>,
    pub until: Option<Timestamp>,
    pub cluster: String,
    pub image: String,
    pub size: u64,
    pub deleted: Option<Timestamp>,
    /// Why it is still there.
    pub reason: String,
    #[serde(skip)]
    pub can_purge: bool,
    #[serde(skip)]
    at: ImageRef,
    #[serde(skip)]
    retained: Option<Retained>,
}

impl TrashEntry {
    pub fn is_due(&self) -> bool {
        self.can_purge && self.until.is_none_or(|until| until <= Timestamp::now())
    }
}

fn id_of(session: &Session, pool: &Pool, retained: &Retained) -> Result<Provisioned> {
    let uuid = trailing_uuid(&retained.image)
        .ok_or_else(|| error!(Precondition, "the record of {:?} is damaged.", retained.name))?;
    let mirrored = retained.mirrored_id.as_deref().and_then(Provisioned::parse).filter(|id| id.uuid == uuid);
    Ok(mirrored.unwrap_or_else(|| session.local_id(pool, uuid)))
}

fn kept_entry(session: &Session, image: &ImageRef) -> Result<Option<TrashEntry>> {
    let Some(header) = image.header().if_exists()? else { return Ok(None) };
    let Ok(record) = attachment::Record::in_header(&header) else { return Ok(None) };
    let Some(retained) = record.retained else { return Ok(None) };
    let (reason, can_return) = match retained.fate {
        Fate::Kept if retained.until > Timestamp::now() => (format!("kept until {:.0}", retained.until), true),
        Fate::Kept => ("expired, and waiting for a controller".into(), true),
        Fate::Restoring => ("an undelete was cut short: repeat it".into(), true),
        Fate::Purging => ("being purged".into(), false),
    };
    Ok(Some(TrashEntry {
        name: retained.name.clone(),
        id: Some(id_of(session, &image.pool, &retained)?.to_string()).filter(|_| can_return),
        until: can_return.then_some(retained.until),
        cluster: session.cluster.id.clone(),
        image: image.pool.spec(&retained.image),
        size: header.size,
        deleted: Some(retained.deleted),
        reason,
        can_purge: retained.fate != Fate::Restoring,
        at: image.clone(),
        retained: Some(retained),
    }))
}

/// An image in Ceph's trash, if a driver put it there.
fn trashed_entry(session: &Session, image: &ImageRef) -> Result<Option<TrashEntry>> {
    let Some(header) = image.header().if_exists()? else { return Ok(None) };
    let Ok(record) = attachment::Record::in_header(&header) else { return Ok(None) };
    if !record.deleted && !image.name.starts_with("csi-") {
        return Ok(None);
    }
    // Its move was cut short. Only the repeated delete can take it out of the directory.
    if image.pool.find_image(&image.name)?.is_some_and(|listed| listed.id == image.id) {
        return Ok(None);
    }
    let snapshots = image.snapshots()?;
    Ok(Some(TrashEntry {
        name: image.label()?.unwrap_or_else(|| image.name.clone()),
        id: None,
        until: None,
        cluster: session.cluster.id.clone(),
        image: image.to_string(),
        size: header.size,
        deleted: record.retained.map(|retained| retained.deleted),
        reason: match (snapshots.len(), record.deleted) {
            (0, true) => "waiting for a controller or Ceph's manager to remove its data".into(),
            (0, false) => "ceph-csi or a person put it in Ceph's trash: see `rbd trash ls`".into(),
            (count, _) => format!("{count} snapshot(s) or clone(s) still share its data"),
        },
        can_purge: record.deleted && snapshots.is_empty(),
        at: image.clone(),
        retained: None,
    }))
}

fn change_fate(image: &ImageRef, allowed: impl Fn(&Retained) -> bool, fate: Fate) -> Result<bool> {
    attachment::Record::update(image, "deciding the fate of", |record| {
        Ok(record.retained.as_mut().filter(|retained| allowed(retained)).map(|retained| retained.fate = fate).is_some())
    })
}

/// Whether a deleted volume with this UUID could still come back.
pub(super) fn keeps(session: &Session, pool: &Pool, uuid: Uuid) -> Result<bool> {
    let kept = in_parallel(&pool.images_from(PREFIX)?, |image| kept_entry(session, image))?;
    Ok(kept.iter().any(|entry| trailing_uuid(&entry.image) == Some(uuid)))
}

pub(super) fn end_undelete(image: &ImageRef) -> Result<()> {
    attachment::Record::update(image, "ending the retention of", |record| {
        record.retained.take_if(|retained| retained.fate == Fate::Restoring);
        Ok(())
    })
}

impl Controller {
    /// Moves a retired image aside. The caller then frees the volume's name and record.
    pub(super) fn retain(&self, image: &ImageRef, record: &Record, time: Duration) -> Result<()> {
        // Ceph's trash would do the same. The copy could not follow the rename.
        stop_mirroring(image)?;
        let now = Timestamp::now();
        attachment::Record::update(image, "noting the retention of", |stored| {
            stored.retained.get_or_insert_with(|| Retained {
                name: record.name.clone(),
                image: record.image.clone(),
                instance: record.instance.clone().unwrap_or_else(|| self.catalog.instance.clone()),
                kms: record.kms.clone(),
                owner: record.owner.clone(),
                source: record.content_source.clone(),
                mirrored_id: record.mirrored_id.as_ref().map(ToString::to_string),
                deleted: now,
                until: now.saturating_add(time).unwrap_or(Timestamp::MAX),
                fate: Fate::Kept,
            });
            Ok(())
        })?;
        image.rename(&format!("{PREFIX}{}", image.id)).map(drop)
    }

    pub fn trash(&self, scope: &Scope) -> Result<Vec<TrashEntry>> {
        self.in_each(scope, |session| {
            let mut entries = Vec::new();
            for pool in session.pools()? {
                entries.extend(in_parallel(&pool.images_from(PREFIX)?, |image| kept_entry(session, image))?);
                entries.extend(in_parallel(&pool.trash()?, |image| trashed_entry(session, image))?);
            }
            Ok(entries)
        })
    }

    /// A deleted volume, by its name, ID or image.
    pub fn find_deleted(&self, scope: &Scope, typed: &str) -> Result<TrashEntry> {
        let is_meant = |entry: &TrashEntry| {
            entry.id.as_ref().is_some_and(|id| [id, &entry.name, &entry.image].iter().any(|known| *known == typed))
        };
        let describe = |entry: TrashEntry| {
            (
                format!("{} (deleted {:.0})", entry.id.clone().unwrap_or_default(), entry.deleted.unwrap_or_default()),
                entry,
            )
        };
        let candidates = self.trash(scope)?.into_iter().filter(is_meant).map(describe).collect();
        the_one(typed, candidates, || {
            format!(
                "no deleted volume {typed:?} is kept. See `rbd-csi trash list`; volumes are kept only with rbd.trashRetention in config.json."
            )
        })
    }

    fn with_entry<T>(&self, entry: &TrashEntry, work: impl Fn(&Session, &ImageRef) -> Result<T>) -> Result<T> {
        self.catalog.with_session(&self.catalog.config().cluster(Some(&entry.cluster))?, &Caller::Plugin, |session| {
            work(session, &ImageRef { pool: session.pool(entry.at.pool.name())?, ..entry.at.clone() })
        })
    }

    /// Returns its ID. `new_name` is for a volume whose own has been given to another.
    pub fn undelete(&self, entry: &TrashEntry, new_name: Option<&str>) -> Result<Provisioned> {
        let too_late = || error!(NotFound, "{:?} is being purged, and cannot be brought back.", entry.name);
        let retained = entry.retained.as_ref().ok_or_else(too_late)?;
        self.with_entry(entry, |session, image| {
            let (pool, id) = (&image.pool, id_of(session, &image.pool, retained)?);
            let text = new_name.unwrap_or(&retained.name);
            let name = Name { journal: Journal::Volumes, pool, instance: &retained.instance, text };
            let reused = || error!(Exists, "the name {text:?} now belongs to another volume. Delete that one, or give this one another with --name.");
            if !name.is_free_for(id.uuid)? {
                return Err(reused());
            }
            if !change_fate(image, |retained| retained.fate != Fate::Purging, Fate::Restoring)? {
                return Err(too_late());
            }
            let mut record = Record::new(Journal::Volumes, id.uuid, text, &image.named(&retained.image), &retained.instance);
            (record.kms, record.owner, record.content_source) = (retained.kms.clone(), retained.owner.clone(), retained.source.clone());
            record.mirrored_id = retained.mirrored_id.as_ref().map(|_| id.clone());
            record.create(pool)?;
            if !name.give_to(id.uuid)? {
                Journal::Volumes.remove(pool, id.uuid)?;
                return change_fate(image, |_| true, Fate::Kept).and(Err(reused()));
            }
            image.set_label(text)?;
            // Once it has its name again, nothing finds it here, so it must be usable by then.
            attachment::Record::update(image, "reopening", |record| {
                record.deleted = false;
                Ok(())
            })?;
            end_undelete(&image.rename(&retained.image)?).map(|()| id)
        })
    }

    pub fn purge(&self, entry: &TrashEntry) -> Result<()> {
        self.with_entry(entry, |session, image| {
            let mut ancestors =
                image.inspect().and_then(|open| graph::dependencies(session, &open)).if_exists()?.unwrap_or_default();
            if let Some(retained) = &entry.retained {
                // It may have been brought back, and even deleted anew, since it was listed.
                let is_same = |now: &Retained| now.fate != Fate::Restoring && now.deleted == retained.deleted;
                match change_fate(image, is_same, Fate::Purging).if_exists()? {
                    Some(true) => {}
                    Some(false) => bail!(Precondition, "{:?} was not purged: it has been undeleted.", entry.name),
                    None => return Ok(()),
                }
                let id = id_of(session, &image.pool, retained)?;
                // A delete that was cut short may have left these.
                let name = Name {
                    journal: Journal::Volumes,
                    pool: &image.pool,
                    instance: &retained.instance,
                    text: &retained.name,
                };
                name.forget(id.uuid, None)?;
                Journal::Volumes.remove(&image.pool, id.uuid)?;
                let unshared = retained.kms.as_ref().filter(|_| retained.mirrored_id.is_none());
                unshared.into_iter().try_for_each(|kms| keys::forget(&session.cluster, kms, &id.to_string()))?;
                ancestors.extend(self.discard_intermediate(session, &image.named(&retained.image))?);
                wait_out(|| trash::put(image))?;
            }
            wait_out(|| trash::purge(image))?;
            ancestors.iter().try_for_each(|link| purge_if_deleted(session, link, None))
        })
    }
}
