//! From an ID to its image.

use std::sync::Arc;

use nix::errno::Errno;
use uuid::Uuid;

use super::{
    Catalog, ExistingImage, Journal, MirrorLabel, Provisioned, Record, Session, VolumeId, graph, labels, trailing_uuid,
};
use crate::{
    ceph::{ImageRef, Pool},
    config::{Cluster, Parameters, Strings, matches_pattern},
    runtime::{Error, Kind, Result, bail, error, shell_word},
};

pub struct Volume {
    pub image: ImageRef,
    /// An existing image has none.
    pub record: Option<Record>,
}

impl Volume {
    /// Refuses what only ceph-csi can hand to a workload.
    pub fn check_is_supported(&self) -> Result<()> {
        self.record.as_ref().map_or(Ok(()), Record::refuse_if_fscrypt)?;
        labels::refuse_if_restricted(&self.image)
    }
}

const ID_ADVICE: &str = "`nomad volume register` only names an image that exists, as external_id = \"pool/image\" or by \
    the ID (0001-...) that it was created with. To make a new volume, use `nomad volume create`.";

impl Catalog {
    pub fn cluster_of(&self, id: &VolumeId, context: &Strings) -> Result<Arc<Cluster>> {
        let config = self.config();
        match id {
            VolumeId::Provisioned(id) => config.cluster(Some(&id.cluster)),
            VolumeId::Unknown(text) => bail!(NotFound, "{text:?} is not a volume ID. {ID_ADVICE}"),
            VolumeId::Existing(existing) => {
                id.refuse_if_in_tree()?;
                let named = agreed("cluster", existing.cluster.as_deref(), Parameters::cluster_id(context))?;
                if named.is_none() && existing.pool.is_none() && config.clusters.len() > 1 {
                    bail!(
                        NotFound,
                        "{:?} names no cluster or pool, and there are several clusters: write cluster:pool/image. {ID_ADVICE}",
                        existing.image
                    );
                }
                config.cluster(named)
            }
        }
    }
}

/// For a volume with no record in this pool.
pub(super) fn label_of_copy(pool: &Pool, uuid: Uuid) -> Result<Option<MirrorLabel>> {
    let image = pool.find_image(&format!("{}{uuid}", Journal::Volumes.default_prefix()))?;
    image.as_ref().map_or(Ok(None), MirrorLabel::read)
}

impl Session {
    pub fn id_of(&self, pool: &Pool, record: &Record) -> Provisioned {
        record.mirrored_id.clone().unwrap_or_else(|| self.local_id(pool, record.uuid))
    }

    /// The ID that this cluster would give, whichever the volume came with.
    pub fn local_id(&self, pool: &Pool, uuid: Uuid) -> Provisioned {
        Provisioned { cluster: self.cluster.id.clone(), pool: pool.id(), uuid }
    }

    /// For a volume with no record here: says so if that is because it has not been promoted.
    pub fn check_is_no_copy(&self, pool: &Pool, id: &Provisioned) -> Result<()> {
        let Some(label) = label_of_copy(pool, id.uuid)? else { return Ok(()) };
        bail!(
            Precondition,
            "cluster {0:?} has only a mirror's copy of the volume {1:?}. Use the cluster that has the primary, or run \
             `rbd-csi mirror promote {2} --cluster {3}`.",
            self.cluster.id,
            label.name,
            shell_word(&label.id),
            shell_word(&self.cluster.id)
        )
    }

    /// An ID that finds the same image without the volume's context, for a command that a message suggests.
    pub fn full_id(&self, id: &VolumeId, image: &ImageRef) -> String {
        match id {
            VolumeId::Existing(_) => format!("{}:{image}", self.cluster.id),
            _ => id.to_string(),
        }
    }

    pub fn find_volume(&self, id: &VolumeId, context: &Strings) -> Result<Volume> {
        match id {
            VolumeId::Provisioned(id) => {
                let (image, record) = self.find(Journal::Volumes, id)?;
                Ok(Volume { image, record: Some(record) })
            }
            VolumeId::Existing(id) => Ok(Volume { image: self.find_existing(id, context)?, record: None }),
            VolumeId::Unknown(text) => bail!(NotFound, "{text:?} is not a volume ID. {ID_ADVICE}"),
        }
    }

    pub fn find(&self, journal: Journal, id: &Provisioned) -> Result<(ImageRef, Record)> {
        let absent = |why: &str| error!(NotFound, "{} {id} does not exist: {why}.", journal.noun());
        let pool = self.pool_by_id(id.pool)?.ok_or_else(|| absent("its pool is gone"))?;
        let Some(record) = journal.read(&pool, id.uuid)? else {
            match self.check_is_no_copy(&pool, id) {
                Err(error) if error.kind == Kind::Precondition => return Err(Error { kind: Kind::NotFound, ..error }),
                checked => checked?,
            }
            return Err(match journal {
                Journal::Volumes if Journal::Snapshots.read(&pool, id.uuid)?.is_some() => {
                    absent("that is a snapshot's ID. Make a volume from it with snapshot_id")
                }
                Journal::Snapshots if Journal::Volumes.read(&pool, id.uuid)?.is_some() => {
                    absent("that is a volume's ID. Copy it with clone_id")
                }
                _ => absent(&format!("pool {} has no record of it, so it was deleted or never created", pool.name())),
            });
        };
        let image = pool.find_image(&record.image)?.ok_or_else(|| {
            absent(&format!("its image {} was removed or renamed; see `rbd trash ls`", pool.spec(&record.image)))
        })?;
        Ok((image, record))
    }

    /// The pool that a node would look in for an existing image.
    pub fn pool_name_of<'a>(&'a self, id: &'a ExistingImage, context: &'a Strings) -> Result<&'a str> {
        let named = agreed("pool", id.pool.as_deref(), context.get("pool").map(|pool| pool.trim()))?;
        Ok(named.unwrap_or(self.cluster.default_pool()))
    }

    fn find_existing(&self, id: &ExistingImage, context: &Strings) -> Result<ImageRef> {
        let namespace = id.namespace.as_ref().unwrap_or(&self.cluster.namespace);
        let pool = match self.pool_in(self.pool_name_of(id, context)?, namespace) {
            Err(error) if error.is(Errno::ENOENT) => bail!(NotFound, "{error}"),
            opened => opened?,
        };
        let spec = pool.spec(&id.image);
        if let Some(patterns) = &self.cluster.existing_images
            && !patterns.iter().any(|pattern| matches_pattern(pattern, &spec))
        {
            bail!(
                Denied,
                "the image {spec} fits none of rbd.existingImages in config.json: have an operator add it. {ID_ADVICE}"
            );
        }
        let image = pool.find_image(&id.image)?.ok_or_else(|| self.no_such_image(id, &spec))?;

        // ceph-csi lets a static volume name a provisioned image, and always has the volume's own key.
        let is_static = Parameters::is_static(context);
        if let Some(uuid) = trailing_uuid(graph::owner_of_intermediate(&id.image))
            && (self.uses_plugins_key || !is_static)
        {
            for journal in [Journal::Volumes, Journal::Snapshots] {
                if journal.read(&pool, uuid)?.is_some() {
                    bail!(
                        Denied,
                        "the image {spec} belongs to a provisioned {}, so it opens only by its ID (0001-...), which `nomad volume status` shows.",
                        journal.noun()
                    );
                }
            }
        }
        Ok(image)
    }

    fn no_such_image(&self, id: &ExistingImage, spec: &str) -> Error {
        if id.image == self.cluster.id || self.connection.fsid().is_ok_and(|fsid| fsid == id.image) {
            error!(
                NotFound,
                "{:?} is the cluster's own ID (its fsid or clusterID), not a volume's. {ID_ADVICE}", id.image
            )
        } else {
            error!(NotFound, "there is no image {spec} in cluster {:?}. {ID_ADVICE}", self.cluster.id)
        }
    }
}

fn agreed<'a>(what: &str, in_id: Option<&'a str>, in_context: Option<&'a str>) -> Result<Option<&'a str>> {
    match (in_id, in_context) {
        (Some(one), Some(other)) if one != other => {
            bail!(Invalid, "the volume's ID names {what} {one:?}, but its context names {other:?}: remove one")
        }
        _ => Ok(in_id.or(in_context)),
    }
}
