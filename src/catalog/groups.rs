//! The record of each group snapshot: an omap on `csi.volume.group.<uuid>`. Its members are ordinary snapshots.

use jiff::Timestamp;
use uuid::Uuid;

use super::{Named, Provisioned};
use crate::{
    ceph::{Pool, Write},
    runtime::Result,
};

const NAME: &str = "csi.volname";
const INNER_NAME: &str = "csi.groupname";
const CREATED: &str = "csi.creationtime";

#[derive(Clone, Copy)]
pub struct Groups;

pub struct GroupRecord {
    pub uuid: Uuid,
    pub name: String,
    pub created: Timestamp,
    /// Each snapshot's ID and name.
    pub members: Vec<(Provisioned, String)>,
}

impl Named for Groups {
    fn prefixes(self) -> (&'static str, &'static str) {
        ("csi.groups.", "csi.volume.group.")
    }

    fn noun(self) -> &'static str {
        "group snapshot"
    }
}

impl Groups {
    /// With the group's UUID, it begins each member's name.
    pub const PREFIX: &str = "csi-vol-group-";

    /// `None` also for one of ceph-csi's groups of volumes, whose members have no names.
    pub fn read(self, pool: &Pool, uuid: Uuid) -> Result<Option<GroupRecord>> {
        let omap = pool.omap_from(&self.object(uuid), "")?;
        let text = |key: &str| omap.get(key).map(|value| String::from_utf8_lossy(value).into_owned());
        let members: Vec<_> = omap.keys().filter_map(|key| Provisioned::parse(key).zip(text(key))).collect();
        let created = text(CREATED).and_then(|time| time.parse().ok()).unwrap_or_default();
        let name = text(NAME).filter(|_| members.iter().all(|(_, name)| !name.is_empty()));
        Ok(name.map(|name| GroupRecord { uuid, name, created, members }))
    }
}

impl GroupRecord {
    /// ceph-csi takes any other key for a member, so there is none of ours.
    pub fn create(&self, pool: &Pool) -> Result<()> {
        let write = Write::creating()
            .set(NAME, self.name.as_bytes())
            .set(INNER_NAME, format!("{}{}", Groups::PREFIX, self.uuid).as_bytes())
            .set(CREATED, self.created.to_string().as_bytes());
        let write = self.members.iter().fold(write, |write, (id, name)| write.set(&id.to_string(), name.as_bytes()));
        let object = Groups.object(self.uuid);
        pool.write(&object, write, format_args!("writing the record {object}"))
    }
}
