//! The record of each volume and snapshot: an omap on `csi.volume.<uuid>` or `csi.snap.<uuid>`.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Named, Provisioned, trailing_uuid};
use crate::{
    ceph::{ImageRef, Omap, Pending, Pool, Write},
    runtime::{Missing, Result, bail},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Journal {
    Volumes,
    Snapshots,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub journal: Journal,
    pub uuid: Uuid,
    /// What the orchestrator calls it.
    pub name: String,
    pub image: String,
    pub image_id: Option<String>,
    /// Of a snapshot: the name of the image that it was taken from.
    pub source_image: Option<String>,
    /// The pool of the name's directory, where an old ceph-csi kept that elsewhere.
    pub directory_pool: Option<i64>,
    /// Set if it is encrypted.
    pub kms: Option<String>,
    /// ceph-csi encrypted its files, not its blocks.
    uses_fscrypt: bool,
    /// The namespace of the Kubernetes claim.
    pub owner: Option<String>,
    /// Whose directory holds the name. ceph-csi does not record it.
    pub instance: Option<String>,
    /// The ID of what it was made from. ceph-csi does not record it, nor do we for a snapshot of an unmirrored volume.
    pub content_source: Option<String>,
    /// Set once a volume has been mirrored: its ID, which may name the other cluster.
    pub mirrored_id: Option<Provisioned>,
    /// The ID of the group snapshot that a snapshot is part of.
    pub group: Option<String>,
    /// Images that this one's deletion may set free, noted before it starts.
    pub ancestors: Vec<Link>,
}

/// An image that stays findable in the trash.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub pool: i64,
    pub image: String,
}

const IMAGE: &str = "csi.imagename";
const IMAGE_ID: &str = "csi.imageid";
const SOURCE_IMAGE: &str = "csi.source";
const DIRECTORY_POOL: &str = "csi.journalpool";
const KMS: &str = "csi.volume.encryptKMS";
const ENCRYPTION_TYPE: &str = "csi.volume.encryptionType";
const OWNER: &str = "csi.volume.owner";
const INSTANCE: &str = "rbd-csi.v1.instance";
const CONTENT_SOURCE: &str = "rbd-csi.v1.source";
const MIRRORED_ID: &str = "rbd-csi.v1.id";
const GROUP: &str = "csi.groupid";
/// Some releases of ceph-csi add its prefix twice.
const GROUP_DOUBLED: &str = "csi.csi.groupid";
const ANCESTORS: &str = "rbd-csi.v1.ancestors";

impl Journal {
    pub fn noun(self) -> &'static str {
        match self {
            Self::Volumes => "volume",
            Self::Snapshots => "snapshot",
        }
    }

    pub fn default_prefix(self) -> &'static str {
        match self {
            Self::Volumes => "csi-vol-",
            Self::Snapshots => "csi-snap-",
        }
    }

    /// The UUID under which an image may have a record here. One with the other journal's usual name has none.
    pub fn candidate(self, image: &str) -> Option<Uuid> {
        let other = if self == Self::Volumes { Self::Snapshots } else { Self::Volumes };
        trailing_uuid(image).filter(|uuid| image != format!("{}{uuid}", other.default_prefix()))
    }

    fn name_key(self) -> &'static str {
        match self {
            Self::Volumes => "csi.volname",
            Self::Snapshots => "csi.snapname",
        }
    }

    /// The UUID of the record that an object is.
    pub fn uuid_of(self, object: &str) -> Option<Uuid> {
        trailing_uuid(object).filter(|uuid| self.object(*uuid) == object)
    }

    pub fn modified(self, pool: &Pool, uuid: Uuid) -> Result<Option<Timestamp>> {
        pool.modified(&self.object(uuid))
    }

    pub fn read(self, pool: &Pool, uuid: Uuid) -> Result<Option<Record>> {
        self.ask(pool, uuid)?()
    }

    pub fn ask(self, pool: &Pool, uuid: Uuid) -> Result<impl Pending<Option<Record>>> {
        let keys = [
            self.name_key(),
            IMAGE,
            IMAGE_ID,
            SOURCE_IMAGE,
            DIRECTORY_POOL,
            KMS,
            ENCRYPTION_TYPE,
            OWNER,
            INSTANCE,
            CONTENT_SOURCE,
            MIRRORED_ID,
            GROUP,
            GROUP_DOUBLED,
            ANCESTORS,
        ];
        let object = self.object(uuid);
        let omap = pool.ask_omap_values(&object, &keys)?;
        Ok(move || self.decode(uuid, &omap()?).map_err(|error| error.prefixed(pool.spec(&object))))
    }

    fn decode(self, uuid: Uuid, omap: &Omap) -> Result<Option<Record>> {
        let text = |key: &str| {
            omap.get(key).filter(|value| !value.is_empty()).map(|value| String::from_utf8_lossy(value).into_owned())
        };
        let Some(name) = text(self.name_key()) else { return Ok(None) };
        let image = text(IMAGE).unwrap_or_else(|| format!("{}{uuid}", self.default_prefix()));
        // Otherwise whoever can write a record could have us mount or delete any image.
        if trailing_uuid(&image) != Some(uuid) {
            bail!(
                Precondition,
                "this journal record names the image {image:?}, which is not its own. Correct its {IMAGE} with `rados setomapval`."
            );
        }
        Ok(Some(Record {
            journal: self,
            uuid,
            name,
            image,
            image_id: text(IMAGE_ID),
            source_image: text(SOURCE_IMAGE),
            directory_pool: text(DIRECTORY_POOL).and_then(|hex| i64::from_str_radix(&hex, 16).ok()),
            kms: text(KMS),
            uses_fscrypt: text(KMS).is_some() && text(ENCRYPTION_TYPE).is_some_and(|kind| kind != "block"),
            owner: text(OWNER),
            instance: text(INSTANCE),
            content_source: text(CONTENT_SOURCE),
            mirrored_id: text(MIRRORED_ID).and_then(|id| Provisioned::parse(&id)).filter(|id| id.uuid == uuid),
            group: text(GROUP).or_else(|| text(GROUP_DOUBLED)),
            ancestors: text(ANCESTORS).and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default(),
        }))
    }
}

impl Record {
    pub fn new(journal: Journal, uuid: Uuid, name: &str, image: &ImageRef, instance: &str) -> Self {
        Self {
            journal,
            uuid,
            name: name.into(),
            image: image.name.clone(),
            image_id: Some(image.id.clone()),
            source_image: None,
            directory_pool: None,
            kms: None,
            uses_fscrypt: false,
            owner: None,
            instance: Some(instance.into()),
            content_source: None,
            mirrored_id: None,
            group: None,
            ancestors: Vec::new(),
        }
    }

    /// Writes a new record, whole, in one operation.
    pub fn create(&self, pool: &Pool) -> Result<()> {
        let encryption_type = self.kms.as_ref().map(|_| "block".to_owned());
        let mirrored_id = self.mirrored_id.as_ref().map(ToString::to_string);
        let values = [
            (KMS, self.kms.as_ref()),
            (ENCRYPTION_TYPE, encryption_type.as_ref()),
            (OWNER, self.owner.as_ref()),
            (self.journal.name_key(), Some(&self.name)),
            (IMAGE, Some(&self.image)),
            (IMAGE_ID, self.image_id.as_ref()),
            (SOURCE_IMAGE, self.source_image.as_ref()),
            (INSTANCE, self.instance.as_ref()),
            (CONTENT_SOURCE, self.content_source.as_ref()),
            (MIRRORED_ID, mirrored_id.as_ref()),
            (GROUP, self.group.as_ref()),
        ];
        let present = values.into_iter().filter_map(|(key, value)| Some((key, value?)));
        let write = present.fold(Write::creating(), |write, (key, value)| write.set(key, value.as_bytes()));
        let object = self.journal.object(self.uuid);
        pool.write(&object, write, format_args!("writing the record {object}"))
    }

    pub fn note_mirroring(&self, pool: &Pool, id: &str) -> Result<()> {
        let object = self.journal.object(self.uuid);
        pool.write(
            &object,
            Write::existing().set(MIRRORED_ID, id.as_bytes()),
            format_args!("updating the record {object}"),
        )
    }

    pub fn note_image(&mut self, image: &ImageRef) -> Result<()> {
        self.prepare_deletion(&image.pool, Some(image), Vec::new())
    }

    /// Notes what a repeated delete needs to know once the image has left the directory.
    pub fn prepare_deletion(&mut self, pool: &Pool, image: Option<&ImageRef>, ancestors: Vec<Link>) -> Result<()> {
        let before = self.clone();
        self.image_id = image.map(|image| image.id.clone()).or(self.image_id.take());
        for link in ancestors {
            if !self.ancestors.contains(&link) {
                self.ancestors.push(link);
            }
        }
        if *self == before {
            return Ok(());
        }
        let write = Write::existing()
            .set(IMAGE_ID, self.image_id.as_deref().unwrap_or_default().as_bytes())
            .set(ANCESTORS, serde_json::json!(self.ancestors).to_string().as_bytes());
        let object = self.journal.object(self.uuid);
        pool.write(&object, write, format_args!("updating the record {object}")).if_exists().map(drop)
    }

    pub fn refuse_if_fscrypt(&self) -> Result<()> {
        if self.uses_fscrypt {
            bail!(
                Precondition,
                "{} {:?} is encrypted with fscrypt (encryptionType file), which rbd-csi does not support. Use it through ceph-csi.",
                self.journal.noun(),
                self.name
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_old_record_with_only_a_name_finds_its_image() {
        let omap = Omap::from([("csi.volname".into(), b"db".to_vec())]);
        let record = Journal::Volumes.decode(Uuid::nil(), &omap).unwrap().unwrap();
        assert_eq!(record.image, "csi-vol-00000000-0000-0000-0000-000000000000");
    }

    proptest! {
        #![proptest_config(crate::fuzz())]
        #[test]
        fn no_record_points_at_another_image(omap in proptest::collection::btree_map(
            proptest::sample::select(vec!["csi.volname", IMAGE, DIRECTORY_POOL, ANCESTORS]).prop_map(String::from),
            proptest::string::bytes_regex(r#"(?s-u:.){0,40}(00000000-0000-0000-0000-00000000000[01])?"#).unwrap(),
            0..5,
        )) {
            if let Ok(Some(record)) = Journal::Volumes.decode(Uuid::nil(), &omap) {
                prop_assert!(record.image.ends_with(&Uuid::nil().to_string()));
            }
        }
    }
}
