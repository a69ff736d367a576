//! Mirroring volumes to a second cluster, and moving the primary between the two.
//!
//! Only the cluster with the primary has a volume's record and name. Each action can be repeated after a kill.

use std::time::Duration;

use super::{Controller, Scope, inventory::record_of, resolve::the_one};
use crate::{
    attachment::{self, Work},
    catalog::{Caller, Journal, MirrorLabel, Name, Named, Provisioned, Record, Session, trailing_uuid},
    ceph::{ImageRef, Pool},
    runtime::{Kind, Result, bail, error, in_parallel, shell_word, wait_out},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MirrorAction {
    Enable(Duration),
    Disable,
    Promote { force: bool },
    Demote,
    Resync,
}

#[derive(Clone, Copy)]
pub enum Selection<'a> {
    All,
    Pool(&'a str),
    /// A name, an ID or an image.
    Volume(&'a str),
}

/// A volume or its copy, in one cluster.
pub struct Mirrored {
    pub label: MirrorLabel,
    pub(super) image: ImageRef,
}

pub(super) fn check_can_mirror(pool: &Pool) -> Result<()> {
    if !pool.is_set_up_for_mirroring()? {
        bail!(
            Precondition,
            "pool {0} has no second cluster to mirror to. In both clusters run `rbd mirror pool enable {0} image`, and \
             join them with `rbd mirror pool peer bootstrap`.",
            pool.spec("").trim_end_matches('/')
        );
    }
    Ok(())
}

/// rbd-mirror then deletes the copy.
pub(super) fn stop_mirroring(image: &ImageRef) -> Result<()> {
    if image.inspect()?.mirror_primary()?.is_some() {
        // The manager drops the schedule of an image that is no longer mirrored, so this need not wait for it.
        if let Err(error) = image.schedule_mirroring(None) {
            tracing::warn!("{error}");
        }
        attachment::announce_maintenance(image)?;
        let open = image.edit()?;
        wait_out(|| open.disable_mirroring()).and_then(|()| open.close())?;
    }
    MirrorLabel::remove(image)
}

impl Mirrored {
    fn id(&self) -> Result<Provisioned> {
        self.label
            .id_for(&self.image)
            .ok_or_else(|| error!(Precondition, "the label of {} is not its own.", self.image))
    }

    fn name(&self) -> Name<'_> {
        Name {
            journal: Journal::Volumes,
            pool: &self.image.pool,
            instance: &self.label.instance,
            text: &self.label.name,
        }
    }

    /// What is left is a copy like any other, which no ID or name leads to.
    fn forget(&self) -> Result<()> {
        let uuid = self.id()?.uuid;
        self.name().forget(uuid, None).and_then(|()| Journal::Volumes.remove(&self.image.pool, uuid))
    }
}

impl Controller {
    /// The record has the last word, where there is one.
    fn mirrored(&self, session: &Session, image: &ImageRef) -> Result<Option<Mirrored>> {
        let label = match (record_of(image)?, MirrorLabel::read(image)?) {
            (Some(record), stored) => (record.journal == Journal::Volumes).then(|| {
                let (id, interval) =
                    (session.id_of(&image.pool, &record), stored.and_then(|label| label.interval_seconds));
                MirrorLabel::new(&id, &record, &self.catalog.instance, interval)
            }),
            (None, stored) => stored,
        };
        Ok(label.map(|label| Mirrored { label, image: image.clone() }))
    }

    /// In the order of their names.
    pub(super) fn select(
        &self,
        session: &Session,
        selection: Selection<'_>,
        with_unmirrored: bool,
    ) -> Result<Vec<Mirrored>> {
        let pools = if let Selection::Pool(name) = selection { vec![session.pool(name)?] } else { session.pools()? };
        let list = |pool: &Pool| if with_unmirrored { pool.images_from("") } else { pool.mirrored_images() };
        let mut images = pools.iter().map(list).collect::<Result<Vec<_>>>()?.concat();
        images.retain(|image| trailing_uuid(&image.name).is_some());
        let mut found = in_parallel(&images, |image| match self.mirrored(session, image) {
            // One damaged record must not keep all the others from a failover.
            Err(error) if error.kind == Kind::Precondition => {
                tracing::warn!("{error}");
                Ok(None)
            }
            found => found,
        })?;
        if let Selection::Volume(typed) = selection {
            found.retain(|Mirrored { label, image }| {
                [&label.name, &label.id, &image.name, &image.to_string()].iter().any(|known| *known == typed)
            });
        }
        found.sort_by(|one, other| one.label.name.cmp(&other.label.name));
        Ok(found)
    }

    /// A volume has one name and one ID in both clusters, so an action must be told which is meant.
    pub fn select_for(&self, action: MirrorAction, scope: &Scope, selection: Selection<'_>) -> Result<Vec<Mirrored>> {
        if let [one, other, ..] = self.clusters_in(scope)?.as_slice() {
            bail!(
                Invalid,
                "config.json has several clusters, such as {:?} and {:?}. Choose one with --cluster.",
                one.id,
                other.id
            );
        }
        let with_unmirrored = matches!((action, selection), (MirrorAction::Enable(_), _) | (_, Selection::Volume(_)));
        let found = self.in_each(scope, |session| self.select(session, selection, with_unmirrored))?;
        let Selection::Volume(typed) = selection else { return Ok(found) };
        let candidates = found.into_iter().map(|volume| (format!("{} (in {})", volume.label.id, volume.image), volume));
        let absent =
            || format!("this cluster has no volume {typed:?}, and no copy of one. See `rbd-csi mirror status`.");
        the_one(typed, candidates.collect(), absent).map(|volume| vec![volume])
    }

    pub fn mirror(&self, action: MirrorAction, volume: &Mirrored) -> Result<()> {
        let cluster = self.catalog.config().cluster(Some(&volume.image.pool.connection().cluster_id))?;
        self.catalog.with_session(&cluster, &Caller::Plugin, |session| {
            let image = ImageRef { pool: session.pool(volume.image.pool.name())?, ..volume.image.clone() };
            let volume = &Mirrored { label: volume.label.clone(), image };
            let (image, name) = (&volume.image, &volume.label.name);
            match (action, image.inspect()?.mirror_primary()?) {
                (MirrorAction::Enable(_) | MirrorAction::Disable, Some(false)) => {
                    bail!(Precondition, "cluster {:?} has only the copy of {name:?}. Do this where the primary is.", cluster.id)
                }
                (MirrorAction::Enable(interval), _) => {
                    check_can_mirror(&image.pool)?;
                    let (_, record) = session.find(Journal::Volumes, &Provisioned { pool: image.pool.id(), ..volume.id()? })?;
                    self.start_mirroring(session, image, &record, interval)
                }
                (MirrorAction::Disable, _) => stop_mirroring(image),
                (_, None) => bail!(Precondition, "{name:?} is not mirrored. See `rbd-csi mirror enable`."),
                (MirrorAction::Promote { force }, Some(is_primary)) => self.promote(session, volume, is_primary, force),
                (MirrorAction::Demote, Some(is_primary)) => demote(session, volume, is_primary),
                (MirrorAction::Resync, Some(true)) => {
                    bail!(Precondition, "{name:?} is primary in cluster {:?}. To give up its data there, run `rbd-csi mirror demote` first.", cluster.id)
                }
                (MirrorAction::Resync, Some(false)) => {
                    volume.forget()?;
                    let open = image.edit()?;
                    open.request_resync().and_then(|()| open.close())
                }
            }
        })
    }

    pub(super) fn start_mirroring(
        &self,
        session: &Session,
        image: &ImageRef,
        record: &Record,
        interval: Duration,
    ) -> Result<()> {
        attachment::Record::read(image)?.check_is_open(image)?;
        attachment::announce_maintenance(image)?;
        // rbd-mirror would need every parent mirrored too.
        self.flatten(session, image, record.clone())?;
        let id = session.id_of(&image.pool, record);
        let label = MirrorLabel::new(&id, record, &self.catalog.instance, Some(interval.as_secs()));
        record.note_mirroring(&image.pool, &label.id)?;
        label.write(image)?;
        let open = image.edit()?;
        if open.mirror_primary()?.is_none() {
            wait_out(|| open.enable_mirroring())?;
        }
        open.close().and_then(|()| image.schedule_mirroring(Some(interval)))
    }

    fn promote(&self, session: &Session, volume: &Mirrored, is_primary: bool, force: bool) -> Result<()> {
        let (image, id) = (&volume.image, volume.id()?);
        let local = session.local_id(&image.pool, id.uuid);
        if !self.catalog.aliases(&id)?.contains(&local) {
            let entry = serde_json::json!([{
                "clusterIDMapping": {&id.cluster: local.cluster},
                "RBDPoolIDMapping": [{id.pool.to_string(): local.pool.to_string()}],
            }]);
            bail!(
                Precondition,
                "the ID of {:?} would not lead to this cluster. Put cluster-mapping.json beside config.json, here and for every plugin, with: {entry}",
                volume.label.name
            );
        }
        if !is_primary {
            let promote = || image.edit().and_then(|open| open.promote(force).and_then(|()| open.close()));
            wait_out(promote).map_err(|error| match error.kind {
                Kind::Held => error!(
                    Precondition,
                    "{:?} was not promoted: the other cluster has not demoted it, or rbd-mirror has yet to copy that. Run \
                     `rbd-csi mirror demote {}` there, and repeat this. If that cluster is lost, add --force.",
                    volume.label.name,
                    shell_word(&volume.label.id)
                ),
                _ => error,
            })?;
        }
        // The label may have changed with the last data that arrived.
        let volume = self
            .mirrored(session, image)?
            .unwrap_or_else(|| Mirrored { label: volume.label.clone(), image: image.clone() });
        volume.label.rebuild_record(image, &id)?;
        if !volume.name().give_to(id.uuid)? {
            tracing::warn!("another volume here is named {:?}, so only its ID leads to {id}", volume.label.name);
        }
        if attachment::Record::read(image)?.work == Some(Work::Demote) {
            Work::end(image)?;
        }
        let Some(seconds) = volume.label.interval_seconds else { return Ok(()) };
        image
            .schedule_mirroring(Some(Duration::from_secs(seconds)))
            .map_err(|error| error.prefixed("it is promoted and can be used, but is not yet copied back. Repeat this"))
    }
}

fn demote(session: &Session, volume: &Mirrored, is_primary: bool) -> Result<()> {
    let image = &volume.image;
    let has_begun = attachment::Record::read(image)?.work == Some(Work::Demote);
    if is_primary {
        if !has_begun {
            wait_out(|| Work::Demote.begin(&image.inspect()?, &volume.label.id, session.cluster.mirror_daemons))?;
        }
        volume.label.write(image)?;
        let open = image.edit()?;
        wait_out(|| open.demote()).and_then(|()| open.close())?;
    }
    volume.forget()?;
    if is_primary || has_begun { Work::end(image) } else { Ok(()) }
}
