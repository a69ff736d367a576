//! Taking a group snapshot, and undoing one that was cut short.
//!
//! The volumes join an RBD group for a moment. Each one's part of its snapshot is cloned into an ordinary snapshot of
//! ours, and the RBD group is removed again. Whoever removes it early only makes the attempt fail.

use jiff::Timestamp;
use nix::errno::Errno;

use super::{
    Controller, CreateGroup, Origin, Source,
    provision::{Plan, contended, settle},
};
use crate::{
    attachment,
    catalog::{Attempt, Entry, GroupRecord, Groups, Journal, Name, Named, Provisioned, Reservation, Session, graph},
    ceph::{Image, ImageGroup, Pool},
    config::{Features, Parameters},
    runtime::{Missing, Result, all_at_once, bail, error, shell_word},
};

/// How long another controller's attempt is left to finish.
const GRACE_SECONDS: u64 = 30;
const RBD_GROUP_PREFIX: &str = "rbd-csi.";

/// Its name tells its age to whoever finds a volume in it.
fn rbd_group(pool: &Pool, attempt: &Attempt) -> ImageGroup {
    ImageGroup { pool: pool.clone(), name: format!("{RBD_GROUP_PREFIX}{}.{}", attempt.since.as_second(), attempt.uuid) }
}

fn is_overdue(began: i64) -> bool {
    Timestamp::now().as_second().abs_diff(began) > GRACE_SECONDS
}

fn member_name(attempt: &Attempt, index: usize) -> String {
    format!("{}-snap-{index}", attempt.image)
}

/// An image in an RBD group can neither be removed nor join another.
pub(super) fn free_from_group(image: &Image) -> Result<()> {
    let (Some(group), at) = (image.group()?, image.at()) else { return Ok(()) };
    let spec = group.pool.spec(&group.name);
    match group.name.strip_prefix(RBD_GROUP_PREFIX).and_then(|rest| rest.split_once('.')?.0.parse().ok()) {
        Some(began) if is_overdue(began) => group.remove(),
        Some(_) => bail!(Busy, "a group snapshot of {at} is being taken. Repeat the request."),
        None => bail!(
            Precondition,
            "{at} is in an RBD group that this driver did not make. Take it out with `rbd group image remove {} {at}`.",
            shell_word(&spec)
        ),
    }
}

/// librbd stops a writer only by taking the exclusive lock from it.
fn check_can_be_held(source: &Source, open: &Image) -> Result<()> {
    let (image, name) = (&source.image, &source.record.name);
    let record = attachment::Record::read(image)?;
    let writers: Vec<_> = record.holders.iter().filter(|holder| holder.role.writes()).collect();
    if let Some(guest) = writers.iter().find(|holder| holder.is_guest()) {
        bail!(
            Precondition,
            "node {:?} writes to the volume {name:?} over iSCSI, which cannot be paused for a group snapshot. Stop its \
             workload first, or move it to a node with krbd.",
            guest.node
        );
    }
    if !open.features()?.has(Features::EXCLUSIVE_LOCK) && (!writers.is_empty() || !open.watchers()?.is_empty()) {
        bail!(
            Precondition,
            "the volume {name:?} is in use and lacks exclusive-lock, so its writers cannot be paused for a group \
             snapshot. Stop them first. To add the feature then, run `rbd feature enable {image} exclusive-lock`."
        );
    }
    Ok(())
}

impl Controller {
    /// Commits the name, unless another controller comes between. `members` are in the order of their UUIDs.
    pub(super) fn attempt_group(
        &self,
        session: &Session,
        name: &Name<'_, Groups>,
        settings: (&CreateGroup, &Parameters),
        members: &[(&Origin, Provisioned)],
    ) -> Result<()> {
        let turns = members.iter().map(|(_, local)| self.locks.take(local.uuid.to_string()));
        let _turns: Vec<_> = turns.collect::<Result<_>>()?;
        let sources: Vec<Source> =
            members.iter().map(|(origin, local)| origin.open(session, local)).collect::<Result<_>>()?;
        for source in &sources {
            let open = source.image.inspect()?;
            check_can_be_held(source, &open).and_then(|()| free_from_group(&open))?;
        }

        let pools = sources.iter().map(|source| source.image.pool.id()).collect();
        let attempt = Attempt { members: pools, ..Attempt::new(Groups::PREFIX, self.process) };
        let Some(reservation) = name.reserve(attempt)? else { return Ok(()) };
        let taken = self.take_group(session, name, &reservation.attempt, settings, &sources);
        if (taken.is_ok() && name.commit(&reservation)?) || (taken.is_err() && session.connection.is_stale()) {
            return taken;
        }
        // Unless another controller has committed it, nobody was given its ID.
        let discarded = name.discard(&reservation)?;
        if name.target()? != Some(reservation.attempt.uuid) {
            self.undo_group(session, name, &reservation.attempt)?;
        }
        discarded.map_or(Ok(()), |discarded| name.unreserve(&discarded).and(taken))
    }

    fn take_group(
        &self,
        session: &Session,
        name: &Name<'_, Groups>,
        attempt: &Attempt,
        (request, parameters): (&CreateGroup, &Parameters),
        sources: &[Source],
    ) -> Result<()> {
        let (group, id) = (&rbd_group(name.pool, attempt), session.local_id(name.pool, attempt.uuid));
        group.create()?;
        for source in sources {
            let rival =
                || error!(Busy, "another group snapshot of {} has just begun. Repeat the request.", source.image);
            group.add(&source.image).unless(&[Errno::EEXIST])?.ok_or_else(rival)?;
        }
        group.snapshot()?;
        let created = Timestamp::now();
        // A node may have come meanwhile.
        sources.iter().try_for_each(|source| check_can_be_held(source, &source.image.inspect()?))?;

        let numbered: Vec<(usize, &Source)> = sources.iter().enumerate().collect();
        let members = all_at_once(&numbered, |(index, source)| {
            let (text, pool) = (member_name(attempt, *index), &source.image.pool);
            let own = Name { journal: Journal::Snapshots, pool, instance: name.instance, text: &text };
            let made = self.provision(session, &own, None, || {
                let (settings, secret) = ((&request.parameters, parameters), request.passphrase.as_ref());
                let plan = source.plan_snapshot(session, settings, secret, |volume, name| {
                    graph::snapshot_from(group, volume, name)
                })?;
                Ok(Plan { group: Some(id.to_string()), ..plan })
            })?;
            Ok((session.id_of(pool, &made.record), text))
        });
        let members = members.into_iter().collect::<Result<_>>()?;
        group.remove()?;
        GroupRecord { uuid: attempt.uuid, name: name.text.into(), created, members }.create(name.pool)
    }

    /// Commits someone's earlier attempt if it is finished, and undoes it if its owner is taken for dead.
    pub(super) fn settle_group(
        &self,
        session: &Session,
        name: &Name<'_, Groups>,
        reservation: &Reservation,
        is_dead: bool,
    ) -> Result<()> {
        let attempt = &reservation.attempt;
        if !attempt.discarded {
            if Groups.read(name.pool, attempt.uuid)?.is_some() && name.commit(reservation)? {
                return Ok(());
            }
            if !is_dead && attempt.owner != self.process && !is_overdue(attempt.since.as_second()) {
                return Err(contended(name));
            }
        }
        let Some(discarded) = name.discard(reservation)? else { return Ok(()) };
        self.undo_group(session, name, attempt).and_then(|()| name.unreserve(&discarded))
    }

    fn undo_group(&self, session: &Session, name: &Name<'_, Groups>, attempt: &Attempt) -> Result<()> {
        Groups.remove(name.pool, attempt.uuid)?;
        rbd_group(name.pool, attempt).remove()?;
        for (index, pool) in attempt.members.iter().enumerate() {
            let (Some(pool), text) = (session.pool_by_id(*pool)?, member_name(attempt, index)) else { continue };
            let own = Name { journal: Journal::Snapshots, pool: &pool, instance: name.instance, text: &text };
            if let Entry::Reserved(reservation) = own.look_up()? {
                settle(session, &own, &reservation, true)?;
            }
            own.target()?.into_iter().try_for_each(|uuid| self.remove_member(session, &pool, uuid))?;
        }
        Ok(())
    }
}
