//! Group snapshots: several volumes as they were at one moment.

use jiff::Timestamp;
use secrecy::SecretString;
use uuid::Uuid;

use super::{Controller, Origin, Scope, SnapshotInfo, create::pool_for, provision::contended, resolve::the_one};
use crate::{
    catalog::{Caller, Entry, GroupRecord, Groups, Journal, Name, Named, Provisioned, Record, Session},
    ceph::{self, Pool},
    config::Strings,
    runtime::{Kind, Result, bail, error, wait_out},
};

/// Each has a thread, and all their writers wait for the slowest.
const MOST_MEMBERS: usize = 100;

pub struct CreateGroup {
    pub name: String,
    pub volumes: Vec<Origin>,
    pub parameters: Strings,
    pub caller: Caller,
    pub passphrase: Option<SecretString>,
}

pub struct GroupInfo {
    pub id: Provisioned,
    pub name: String,
    pub created: Timestamp,
    pub members: Vec<SnapshotInfo>,
    /// Members that are gone, since a delete was cut short.
    pub missing: Vec<Provisioned>,
}

impl GroupInfo {
    fn read(session: &Session, pool: &Pool, record: GroupRecord) -> Result<Self> {
        let (mut members, mut missing) = (Vec::new(), Vec::new());
        for (id, _) in record.members {
            match session.find(Journal::Snapshots, &id) {
                Ok((image, own)) => members.extend(SnapshotInfo::new(session, &image.pool, &image.header()?, &own)),
                Err(error) if error.kind == Kind::NotFound => missing.push(id),
                Err(error) => return Err(error),
            }
        }
        Ok(Self {
            id: session.local_id(pool, record.uuid),
            name: record.name,
            created: record.created,
            members,
            missing,
        })
    }

    pub fn check_is_whole(&self) -> Result<()> {
        match self.missing.first() {
            Some(member) => bail!(
                Precondition,
                "the group snapshot {:?} has lost its member {member}. Finish deleting it, with `rbd-csi group delete {}`.",
                self.name,
                self.id
            ),
            None => Ok(()),
        }
    }

    /// A request that lists the members must list them all. It may also list none.
    pub fn check_members_are(&self, listed: &[String]) -> Result<()> {
        let own: Vec<String> =
            self.members.iter().map(|member| &member.id).chain(&self.missing).map(ToString::to_string).collect();
        if !listed.is_empty()
            && (own.iter().any(|id| !listed.contains(id)) || listed.iter().any(|id| !own.contains(id)))
        {
            bail!(
                Invalid,
                "snapshot_ids are not those of the group snapshot {}, which has {}.",
                self.id,
                own.join(", ")
            );
        }
        Ok(())
    }
}

fn find(session: &Session, id: &Provisioned) -> Result<Option<(Pool, GroupRecord)>> {
    let Some(pool) = session.pool_by_id(id.pool)? else { return Ok(None) };
    Ok(Groups.read(&pool, id.uuid)?.map(|record| (pool, record)))
}

pub(super) fn check_is_no_member(session: &Session, snapshot: &Record) -> Result<()> {
    let Some(id) = snapshot.group.as_deref().and_then(Provisioned::parse) else { return Ok(()) };
    match find(session, &id)? {
        Some((_, group)) => bail!(
            Invalid,
            "the snapshot is part of the group snapshot {:?}, which is deleted as a whole: `rbd-csi group delete {id}`.",
            group.name
        ),
        None => Ok(()),
    }
}

impl Controller {
    pub fn can_snapshot_groups() -> bool {
        ceph::can_snapshot_groups()
    }

    pub fn create_group(&self, request: &CreateGroup) -> Result<GroupInfo> {
        let mut wanted: Vec<&Origin> = request.volumes.iter().collect();
        wanted.sort_by_key(|origin| origin.id.uuid);
        if !(1..=MOST_MEMBERS).contains(&wanted.len())
            || wanted.windows(2).any(|pair| pair[0].id.uuid == pair[1].id.uuid)
        {
            bail!(Invalid, "a group snapshot takes 1 to {MOST_MEMBERS} volumes, each once.");
        }
        if !Self::can_snapshot_groups() {
            bail!(
                Precondition,
                "this librbd is too old for group snapshots: it lacks rbd_clone4. Use the container image, or librbd 19 or later."
            );
        }
        let locate = |origin: &&Origin| self.locate_origin(origin, &request.parameters, &request.caller);
        let (clusters, locals): (Vec<_>, Vec<_>) = wanted.iter().map(locate).collect::<Result<_>>()?;
        let cluster = &clusters[0];
        if let Some(other) = clusters.iter().find(|other| other.id != cluster.id) {
            bail!(
                Precondition,
                "the volumes are in the clusters {:?} and {:?}, and a group must be in one.",
                cluster.id,
                other.id
            );
        }
        let parameters = cluster.defaults.with_parameters(&request.parameters)?;
        let (text, members): (_, Vec<_>) = (parameters.scoped(&request.name), wanted.into_iter().zip(locals).collect());

        self.catalog.with_session(cluster, &request.caller, |session| {
            let pool = pool_for(session, &parameters, members.first().map(|(_, local)| local))?;
            let name = Name { journal: Groups, pool: &pool, instance: &self.catalog.instance, text: &text };
            let _turn = self.locks.take(format!("group snapshot name {text:?} in {}:{}", cluster.id, pool.name()))?;
            let record = wait_out(|| {
                for _ in 0..4 {
                    match name.look_up()? {
                        Entry::Free => self.attempt_group(session, &name, (request, &parameters), &members)?,
                        Entry::Reserved(reservation) => self.settle_group(session, &name, &reservation, false)?,
                        Entry::Taken { uuid, pool: other } => match Groups.read(&pool, uuid)? {
                            Some(record) => return Ok(record),
                            None => name.forget(uuid, other)?,
                        },
                    }
                }
                Err(contended(&name))
            })?;
            let group = GroupInfo::read(session, &pool, record)?;
            group.check_is_whole()?;
            let is_wanted =
                |member: &SnapshotInfo| members.iter().any(|(origin, _)| origin.id.uuid == member.source.uuid);
            if group.members.len() != members.len() || !group.members.iter().all(is_wanted) {
                bail!(Exists, "a group snapshot named {text:?} exists, and is of other volumes. Use another name.");
            }
            Ok(group)
        })
    }

    pub fn find_group(&self, id: &Provisioned, caller: &Caller) -> Result<Option<GroupInfo>> {
        self.catalog.with_session(&self.catalog.config().cluster(Some(&id.cluster))?, caller, |session| {
            find(session, id)?.map(|(pool, record)| GroupInfo::read(session, &pool, record)).transpose()
        })
    }

    /// The record goes last, since a repeated request starts from it.
    pub fn delete_group(&self, id: &Provisioned, caller: &Caller) -> Result<()> {
        self.catalog.with_session(&self.catalog.config().cluster(Some(&id.cluster))?, caller, |session| {
            let Some((pool, record)) = find(session, id)? else { return Ok(()) };
            for (member, _) in &record.members {
                session
                    .pool_by_id(member.pool)?
                    .iter()
                    .try_for_each(|pool| self.remove_member(session, pool, member.uuid))?;
            }
            Name { journal: Groups, pool: &pool, instance: &self.catalog.instance, text: &record.name }
                .forget(id.uuid, None)?;
            Groups.remove(&pool, id.uuid)
        })
    }

    pub(super) fn remove_member(&self, session: &Session, pool: &Pool, uuid: Uuid) -> Result<()> {
        let _turn = self.locks.take(uuid.to_string())?;
        wait_out(|| Journal::Snapshots.read(pool, uuid)?.map_or(Ok(()), |record| self.remove(session, pool, record)))
    }

    /// This instance's, oldest first.
    pub fn groups(&self, scope: &Scope) -> Result<Vec<GroupInfo>> {
        let mut all = self.in_each(scope, |session| {
            let (mut groups, instance) = (Vec::new(), self.catalog.instance.as_str());
            for pool in &session.pools()? {
                for text in &Groups.names(pool, instance)? {
                    let name = Name { journal: Groups, pool, instance, text };
                    let Some(uuid) = name.target()? else { continue };
                    groups.extend(
                        Groups.read(pool, uuid)?.map(|record| GroupInfo::read(session, pool, record)).transpose()?,
                    );
                }
            }
            Ok(groups)
        })?;
        all.sort_by_key(|group| group.created);
        Ok(all)
    }

    /// `typed` is a name or an ID.
    pub fn resolve_group(&self, scope: &Scope, typed: &str) -> Result<GroupInfo> {
        let absent = || format!("there is no group snapshot {typed:?}. See `rbd-csi group list`.");
        if let Some(id) = Provisioned::parse(typed) {
            return self.find_group(&id, &Caller::Plugin)?.ok_or_else(|| error!(NotFound, "{}", absent()));
        }
        let named = self.groups(scope)?.into_iter().filter(|group| group.name == typed);
        the_one(typed, named.map(|group| (group.id.to_string(), group)).collect(), absent)
    }
}
