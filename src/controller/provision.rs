//! Giving a name exactly one image, for volumes and snapshots alike.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use uuid::Uuid;

use super::{Controller, encryption::Encryption};
use crate::{
    attachment,
    catalog::{Attempt, Entry, Journal, Link, Name, Named, Record, Reservation, Session, labels::Labels, trash},
    ceph::ImageRef,
    keys,
    runtime::{Error, Result, bail, error, wait_out},
};

/// How long another controller's attempt is left to finish. Discarding a live one is safe, only wasteful.
const GRACE: Duration = Duration::from_secs(8);

/// CSI's own limit is 128 bytes, but Nomad does not enforce that.
const LONGEST_NAME: usize = 512;

pub fn check_request_name(name: &str) -> Result<()> {
    if name.is_empty() {
        bail!(Invalid, "the request has no name");
    }
    if name.len() > LONGEST_NAME {
        bail!(Invalid, "name has {} bytes, and the limit is {LONGEST_NAME}", name.len());
    }
    if name.contains(|c: char| c.is_control() && !"\t\n\r".contains(c)) {
        bail!(Invalid, "the name {name:?} may not contain control characters");
    }
    Ok(())
}

/// What to make if the name is free.
pub struct Plan<'a> {
    pub prefix: &'a str,
    /// The volume that gets a temporary snapshot.
    pub branches: Option<ImageRef>,
    /// The ID that a volume is made from.
    pub content_source: Option<String>,
    /// The ID of the group snapshot that a snapshot is part of.
    pub group: Option<String>,
    pub encryption: Option<Encryption>,
    pub labels: Labels<'a>,
    pub build: Build<'a>,
}

/// Makes the image, given its name.
type Build<'a> = Box<dyn FnOnce(&str) -> Result<ImageRef> + 'a>;

impl<'a> Plan<'a> {
    pub fn new(prefix: &'a str, build: impl FnOnce(&str) -> Result<ImageRef> + 'a) -> Self {
        let (branches, content_source, group, encryption, labels) = Default::default();
        Self { prefix, branches, content_source, group, encryption, labels, build: Box::new(build) }
    }
}

pub struct Made {
    pub image: ImageRef,
    pub record: Record,
    pub is_new: bool,
}

impl Controller {
    /// `plan` runs only for a free name, so a repeated request succeeds even if its source is gone by now.
    pub(super) fn provision<'a>(
        &self,
        session: &Session,
        name: &Name<'_>,
        source_key: Option<String>,
        mut plan: impl FnMut() -> Result<Plan<'a>>,
    ) -> Result<Made> {
        let key =
            format!("{} name {:?} in {}:{}", name.journal.noun(), name.text, session.cluster.id, name.pool.name());
        let _turn = self.locks.take(key)?;
        let mut rival: Option<(Uuid, Instant)> = None;
        // Two slow controllers must not discard each other's work for ever.
        let mut has_tried = false;
        wait_out(|| {
            for _ in 0..4 {
                match name.look_up()? {
                    Entry::Taken { uuid, pool } => {
                        if let Some(made) = self.find_or_clear(session, name, uuid, pool)? {
                            return Ok(made);
                        }
                    }
                    Entry::Reserved(reservation) => {
                        let attempt = &reservation.attempt;
                        let seen =
                            rival.filter(|(uuid, _)| *uuid == attempt.uuid).unwrap_or((attempt.uuid, Instant::now()));
                        rival = Some(seen);
                        let age =
                            Duration::try_from(Timestamp::now().duration_since(attempt.since)).unwrap_or_default();
                        let is_overdue = !has_tried && age.max(seen.1.elapsed()) > GRACE;
                        settle(session, name, &reservation, is_overdue || attempt.owner == self.process)?;
                    }
                    Entry::Free => {
                        let _source_turn = source_key.clone().map(|key| self.locks.take(key)).transpose()?;
                        if let Some(made) = self.attempt(session, name, plan()?, &mut has_tried)? {
                            return Ok(made);
                        }
                    }
                }
            }
            Err(contended(name))
        })
    }

    /// `None` if another controller took the name or the attempt.
    fn attempt(
        &self,
        session: &Session,
        name: &Name<'_>,
        plan: Plan<'_>,
        has_tried: &mut bool,
    ) -> Result<Option<Made>> {
        let attempt = Attempt {
            source: plan.branches.as_ref().map(Link::to),
            kms: plan.encryption.as_ref().map(|encryption| encryption.kms.clone()),
            ..Attempt::new(plan.prefix, self.process)
        };
        let uuid = attempt.uuid;
        let Some(reservation) = name.reserve(attempt)? else { return Ok(None) };
        *has_tried = true;
        let built = (plan.build)(&reservation.attempt.image).and_then(|image| {
            let mut record = Record::new(name.journal, uuid, name.text, &image, name.instance);
            (record.content_source, record.group) = (plan.content_source, plan.group);
            record.owner = plan.labels.owner();
            Labels { name: Some(name.text), cluster_name: self.cluster_name.as_deref(), ..plan.labels }
                .write(&image)?;
            if let Some(encryption) = plan.encryption {
                encryption.apply(&session.id_of(name.pool, &record), &image)?;
                record.kms = Some(encryption.kms);
            }
            if name.journal == Journal::Snapshots {
                record.source_image = plan.branches.map(|source| source.name);
            }
            // Written last, so that a record proves a finished image.
            record.create(name.pool).map(|()| Made { image, record, is_new: true })
        });
        match built {
            Ok(made) if name.commit(&reservation)? => return Ok(Some(made)),
            // The cluster does not answer, so the next request cleans up.
            Err(error) if session.connection.is_stale() => return Err(error),
            Err(error) => {
                if let Some(discarded) = name.discard(&reservation)? {
                    if let Err(leftover) = clean_up(session, name, &discarded) {
                        tracing::warn!("a repeated request will remove what this one made: {leftover}");
                    }
                    return Err(name.pool.blame_fullness(error));
                }
            }
            Ok(_) => {}
        }
        // Another controller has committed this attempt, or discarded it before all of it was made. If it is still
        // reserved, ceph-csi has taken the name, and the next look-up discards it.
        if name.discard(&reservation)?.is_none() && name.target()? != Some(uuid) {
            remove_attempt(session, name, &reservation.attempt)?;
        }
        Ok(None)
    }

    /// The name's image, if it is whole. Otherwise frees the name of what a delete, or ceph-csi, left unfinished.
    fn find_or_clear(
        &self,
        session: &Session,
        name: &Name<'_>,
        uuid: Uuid,
        other_pool: Option<i64>,
    ) -> Result<Option<Made>> {
        let pool = match other_pool {
            Some(id) => session.pool_by_id(id)?,
            None => Some(name.pool.clone()),
        };
        if let Some(pool) = pool {
            let _turn = self.locks.take(uuid.to_string())?;
            match name.journal.read(&pool, uuid)? {
                Some(record) if record.name == name.text => match pool.find_image(&record.image)? {
                    Some(image) if attachment::Record::is_kept(&image)? => {
                        return Ok(Some(Made { image, record, is_new: false }));
                    }
                    None if self.is_in_someone_elses_trash(&pool, &record)? => bail!(
                        Precondition,
                        "the image of {} {:?}, {}, is in the trash, and this driver did not put it there. Bring it back \
                         with `rbd trash restore`, or delete {} to start afresh.",
                        name.journal.noun(),
                        name.text,
                        pool.spec(&record.image),
                        session.id_of(&pool, &record)
                    ),
                    _ => self.remove(session, &pool, record)?,
                },
                Some(_) => {}
                None => name.journal.remove(&pool, uuid)?,
            }
        }
        name.forget(uuid, other_pool)?;
        Ok(None)
    }
}

/// Deals with someone's earlier attempt: commits it if it is finished, and undoes it if it is not and `is_dead`.
pub(super) fn settle(session: &Session, name: &Name<'_>, reservation: &Reservation, is_dead: bool) -> Result<()> {
    let attempt = &reservation.attempt;
    if attempt.discarded {
        return clean_up(session, name, reservation);
    }
    if name.journal.read(name.pool, attempt.uuid)?.is_some() && name.commit(reservation)? {
        return Ok(());
    }
    if !is_dead {
        return Err(contended(name));
    }
    name.discard(reservation)?.map_or(Ok(()), |discarded| clean_up(session, name, &discarded))
}

fn clean_up(session: &Session, name: &Name<'_>, discarded: &Reservation) -> Result<()> {
    remove_attempt(session, name, &discarded.attempt)?;
    name.unreserve(discarded)
}

fn remove_attempt(session: &Session, name: &Name<'_>, attempt: &Attempt) -> Result<()> {
    name.journal.remove(name.pool, attempt.uuid)?;
    trash::discard(session, name.pool, &attempt.image, attempt.source.as_ref())?;
    let id = session.local_id(name.pool, attempt.uuid);
    // A passphrase that opens nothing is no reason to keep the name from use.
    if let Some(Err(error)) = attempt.kms.as_ref().map(|kms| keys::forget(&session.cluster, kms, &id.to_string())) {
        tracing::warn!("an unused passphrase for {id} may be left: {error}");
    }
    Ok(())
}

pub(super) fn contended(name: &Name<'_, impl Named>) -> Error {
    error!(Busy, "another controller is making the {} {:?}. Repeat the request.", name.journal.noun(), name.text)
}
