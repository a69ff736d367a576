//! Finding a volume whose ID names the cluster that it was mirrored from.

use std::{fmt::Display, sync::Arc};

use super::{Caller, Catalog, Journal, Provisioned, Session, VolumeId, lookup::label_of_copy};
use crate::{
    ceph::ImageRef,
    config::{Cluster, Parameters, Strings},
    runtime::{Kind, Result, bail},
};

impl Catalog {
    /// The volume's cluster, and its ID there. Only with a `cluster-mapping.json` can they differ from what `id` says.
    pub fn locate(&self, id: &VolumeId, context: &Strings, caller: &Caller) -> Result<(Arc<Cluster>, VolumeId)> {
        match id {
            VolumeId::Provisioned(id) => {
                self.locate_provisioned(id, caller).map(|(cluster, id)| (cluster, VolumeId::Provisioned(id)))
            }
            VolumeId::Existing(existing) => {
                let (config, own) = (self.config(), self.cluster_of(id, context));
                let named = existing.cluster.as_deref().or(Parameters::cluster_id(context));
                let counterparts = named.map_or(Ok(Vec::new()), |named| config.counterparts(named))?;
                // As in ceph-csi, the other cluster comes first for a static volume.
                let clusters =
                    counterparts.iter().map(|other| config.cluster(Some(&other.cluster))).chain([own.clone()]);
                let candidates = clusters.flatten().map(|cluster| (cluster, id.clone())).collect();
                let standing =
                    |session: &Session, id: &VolumeId| Standing::of(&session.find_volume(id, context)?.image);
                let found = self.choose(id, candidates, caller, standing)?;
                found.map_or_else(|| Ok((own?, id.clone())), Ok)
            }
            VolumeId::Unknown(_) => Ok((self.cluster_of(id, context)?, id.clone())),
        }
    }

    /// The ID itself, and what `cluster-mapping.json` makes of it in other clusters.
    pub fn aliases(&self, id: &Provisioned) -> Result<Vec<Provisioned>> {
        let mut ids = vec![id.clone()];
        for other in self.config().counterparts(&id.cluster)? {
            for pool in other.pools_for(id.pool) {
                let alias = Provisioned { cluster: other.cluster.clone(), pool, uuid: id.uuid };
                ids.extend((!ids.contains(&alias)).then_some(alias));
            }
        }
        Ok(ids)
    }

    pub fn locate_provisioned(&self, id: &Provisioned, caller: &Caller) -> Result<(Arc<Cluster>, Provisioned)> {
        let config = self.config();
        let configured = |id: Provisioned| Some((config.cluster(Some(&id.cluster)).ok()?, id));
        let standing = |session: &Session, id: &Provisioned| {
            let Some(pool) = session.pool_by_id(id.pool)? else { return Ok(Standing::Absent) };
            match Journal::Volumes.read(&pool, id.uuid)? {
                Some(record) => pool.find_image(&record.image)?.as_ref().map_or(Ok(Standing::Alone), Standing::of),
                None => Ok(label_of_copy(&pool, id.uuid)?.map_or(Standing::Absent, |_| Standing::Copy)),
            }
        };
        let found =
            self.choose(id, self.aliases(id)?.into_iter().filter_map(configured).collect(), caller, standing)?;
        found.map_or_else(|| Ok((config.cluster(Some(&id.cluster))?, id.clone())), Ok)
    }

    /// The one that has the volume. Failing that, one that surely lacks it, so that the call can say so. A silent
    /// cluster may still have it, and is an error; one that turns this key away does not hold this caller's volume.
    fn choose<T>(
        &self,
        volume: impl Display,
        mut candidates: Vec<(Arc<Cluster>, T)>,
        caller: &Caller,
        standing: impl Fn(&Session, &T) -> Result<Standing>,
    ) -> Result<Option<(Arc<Cluster>, T)>> {
        if candidates.len() < 2 {
            return Ok(candidates.pop());
        }
        let (mut found, mut failure) = (Vec::new(), None);
        for (cluster, id) in candidates {
            let standing = match self.with_session(&cluster, caller, |session| standing(session, &id)) {
                Ok(Standing::Alone) if !found.iter().any(|(known, _)| *known == Standing::Primary) => {
                    return Ok(Some((cluster, id)));
                }
                // Where mirroring was ended on one side only, each side claims the volume.
                Ok(Standing::Alone) => Standing::Primary,
                Ok(standing) => standing,
                Err(error) if matches!(error.kind, Kind::Denied | Kind::Unauthenticated) => Standing::Closed,
                Err(error) if error.kind == Kind::NotFound => Standing::Absent,
                Err(error) => {
                    failure = failure.or(Some(error));
                    continue;
                }
            };
            found.push((standing, (cluster, id)));
        }
        found.sort_by_key(|(standing, _)| *standing);
        match (found.as_slice(), failure) {
            ([(Standing::Primary, (one, _)), (Standing::Primary, (other, _)), ..], _) => bail!(
                Precondition,
                "volume {volume} is primary in both {:?} and {:?}, as it is after a forced promotion. In the cluster \
                 whose data you give up, run `rbd-csi mirror demote` and then `rbd-csi mirror resync`.",
                one.id,
                other.id
            ),
            ([(Standing::Primary, _), ..], _) | (_, None) => Ok(found.into_iter().next().map(|(_, place)| place)),
            (_, Some(failure)) => Err(failure),
        }
    }
}

/// What a cluster has of a volume, the best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    /// It is not mirrored.
    Alone,
    Primary,
    Copy,
    Absent,
    Closed,
}

impl Standing {
    fn of(image: &ImageRef) -> Result<Self> {
        Ok(match image.inspect()?.mirror_primary()? {
            None => Self::Alone,
            Some(true) => Self::Primary,
            Some(false) => Self::Copy,
        })
    }
}
