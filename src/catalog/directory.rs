//! Names. `csi.volumes.<instance>`, `csi.snaps.<instance>` and `csi.groups.<instance>` map each to a UUID.
//!
//! Beside ceph-csi's key we keep one of our own while a name's image is being made. One operation trades ours for
//! ceph-csi's, and every change is a compare-and-swap, so a name gets one volume however many controllers race or die.

use std::collections::BTreeSet;

use jiff::Timestamp;
use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Journal, Link, trailing_uuid};
use crate::{
    ceph::{Pool, Write},
    runtime::{Missing, Result, error},
};

pub struct Name<'a, J = Journal> {
    pub journal: J,
    pub pool: &'a Pool,
    pub instance: &'a str,
    pub text: &'a str,
}

pub enum Entry {
    Free,
    Reserved(Reservation),
    /// `pool` is set where an old ceph-csi put the image in another pool than the directory.
    Taken {
        uuid: Uuid,
        pool: Option<i64>,
    },
}

/// One try at making a name's image, with all that is needed to undo it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub uuid: Uuid,
    pub image: String,
    /// The image that may be left with a temporary snapshot.
    pub source: Option<Link>,
    /// The KMS that may be left with a passphrase.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kms: Option<String>,
    /// Of a group snapshot, which has no image of its own: the pool of each member.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<i64>,
    /// The process that made the reservation.
    pub owner: Uuid,
    pub since: Timestamp,
    /// Once set, this attempt can never be committed.
    pub discarded: bool,
}

pub struct Reservation {
    pub attempt: Attempt,
    stored: Vec<u8>,
}

impl Reservation {
    fn new(attempt: Attempt) -> Self {
        Self { stored: serde_json::json!(attempt).to_string().into_bytes(), attempt }
    }

    fn decode(stored: Vec<u8>) -> Option<Self> {
        let attempt: Attempt = serde_json::from_slice(&stored).ok()?;
        (trailing_uuid(&attempt.image) == Some(attempt.uuid)).then_some(Self { attempt, stored })
    }
}

const RESERVED: &str = "rbd-csi.v1.reserved.";

/// A kind of thing that has names of its own.
pub trait Named: Copy {
    /// How the name of its directory begins, and how each key there does.
    fn prefixes(self) -> (&'static str, &'static str);

    fn noun(self) -> &'static str;

    /// Where the record is.
    fn object(self, uuid: Uuid) -> String {
        format!("{}{uuid}", self.prefixes().1)
    }

    fn remove(self, pool: &Pool, uuid: Uuid) -> Result<()> {
        let object = self.object(uuid);
        pool.write(&object, Write::existing().remove(), format_args!("removing the record {object}"))
            .if_exists()
            .map(drop)
    }

    /// The instance whose directory an object is.
    fn instance_of(self, object: &str) -> Option<&str> {
        object.strip_prefix(self.prefixes().0)
    }

    /// Those that are taken or reserved.
    fn names(self, pool: &Pool, instance: &str) -> Result<BTreeSet<String>> {
        let blank = Name { journal: self, pool, instance, text: "" };
        let name_in = |key: &String| key.strip_prefix(&blank.key()).or(key.strip_prefix(RESERVED)).map(Into::into);
        Ok(pool.omap_from(&blank.object(), "")?.keys().filter_map(name_in).collect())
    }
}

impl Named for Journal {
    fn prefixes(self) -> (&'static str, &'static str) {
        match self {
            Self::Volumes => ("csi.volumes.", "csi.volume."),
            Self::Snapshots => ("csi.snaps.", "csi.snap."),
        }
    }

    fn noun(self) -> &'static str {
        Journal::noun(self)
    }
}

impl Attempt {
    pub fn new(prefix: &str, owner: Uuid) -> Self {
        let (uuid, since) = (Uuid::new_v4(), Timestamp::now());
        let image = format!("{prefix}{uuid}");
        Self { uuid, image, source: None, kms: None, members: Vec::new(), owner, since, discarded: false }
    }
}

impl<J: Named> Name<'_, J> {
    fn object(&self) -> String {
        format!("{}{}", self.journal.prefixes().0, self.instance)
    }

    fn key(&self) -> String {
        format!("{}{}", self.journal.prefixes().1, self.text)
    }

    fn reservation_key(&self) -> String {
        format!("{RESERVED}{}", self.text)
    }

    pub fn look_up(&self) -> Result<Entry> {
        let (key, reservation_key) = (self.key(), self.reservation_key());
        let mut values = self.pool.omap_values(&self.object(), &[&key, &reservation_key])?;
        let damaged = |key: &str| {
            error!(
                Precondition,
                "the key {key:?} of {} is damaged. Look at it with `rados getomapval`, or use another name.",
                self.pool.spec(&self.object())
            )
        };
        // If both are there, ceph-csi has served the name since our attempt died, and that attempt is cleared first.
        match (values.remove(&reservation_key), values.remove(&key)) {
            (Some(stored), _) => {
                Reservation::decode(stored).map(Entry::Reserved).ok_or_else(|| damaged(&reservation_key))
            }
            (None, Some(value)) => decode_target(&value).ok_or_else(|| damaged(&key)),
            (None, None) => Ok(Entry::Free),
        }
    }

    /// The UUID that the name has been given, whatever is reserved.
    pub fn target(&self) -> Result<Option<Uuid>> {
        let values = self.pool.omap_values(&self.object(), &[&self.key()])?;
        Ok(values.values().find_map(|value| trailing_uuid(str::from_utf8(value).ok()?)))
    }

    pub fn is_free_for(&self, wanted: Uuid) -> Result<bool> {
        Ok(match self.look_up()? {
            Entry::Free => true,
            Entry::Taken { uuid, .. } => uuid == wanted,
            Entry::Reserved(_) => false,
        })
    }

    /// For an image that has its record already. Says whether the name is now its.
    pub fn give_to(&self, uuid: Uuid) -> Result<bool> {
        let write = Write::creating().expect(&self.key(), b"").expect(&self.reservation_key(), b"");
        Ok(self.swap(write.set(&self.key(), uuid.to_string().as_bytes()), "giving out")?
            || self.target()? == Some(uuid))
    }

    /// `None` if the name is no longer free.
    pub fn reserve(&self, attempt: Attempt) -> Result<Option<Reservation>> {
        let reservation = Reservation::new(attempt);
        let key = self.reservation_key();
        let write = Write::creating().expect(&self.key(), b"").expect(&key, b"").set(&key, &reservation.stored);
        Ok(self.swap(write, "reserving")?.then_some(reservation))
    }

    /// Gives the name to the attempt's image, unless the reservation has changed hands.
    pub fn commit(&self, reservation: &Reservation) -> Result<bool> {
        let uuid = reservation.attempt.uuid.to_string();
        let write = self.holding(reservation).expect(&self.key(), b"").set(&self.key(), uuid.as_bytes());
        self.swap(write.unset(&self.reservation_key()), "committing")
    }

    /// Makes sure that the attempt is never committed. `None` if the reservation has changed meanwhile.
    pub fn discard(&self, reservation: &Reservation) -> Result<Option<Reservation>> {
        let discarded = Reservation::new(Attempt { discarded: true, ..reservation.attempt.clone() });
        let write = self.holding(reservation).set(&self.reservation_key(), &discarded.stored);
        Ok(self.swap(write, "giving up an attempt at")?.then_some(discarded))
    }

    pub fn unreserve(&self, reservation: &Reservation) -> Result<()> {
        self.swap(self.holding(reservation).unset(&self.reservation_key()), "freeing").map(drop)
    }

    /// Frees the name, unless it has come to mean another UUID.
    pub fn forget(&self, uuid: Uuid, other_pool: Option<i64>) -> Result<()> {
        let value = other_pool.map_or_else(|| uuid.to_string(), |pool| format!("{pool:016x}/{uuid}"));
        self.swap(Write::existing().expect(&self.key(), value.as_bytes()).unset(&self.key()), "removing").map(drop)
    }

    fn holding(&self, reservation: &Reservation) -> Write {
        Write::existing().expect(&self.reservation_key(), &reservation.stored)
    }

    fn swap(&self, write: Write, doing: &str) -> Result<bool> {
        let doing =
            format_args!("{doing} the {} name {:?} in pool {}", self.journal.noun(), self.text, self.pool.name());
        Ok(self.pool.write(&self.object(), write, doing).unless(&[Errno::ECANCELED, Errno::ENOENT])?.is_some())
    }
}

fn decode_target(value: &[u8]) -> Option<Entry> {
    let value = str::from_utf8(value).ok()?;
    let uuid = trailing_uuid(value)?;
    let pool = match value.split_once('/') {
        Some((pool, rest)) if pool.len() == 16 && rest.len() == 36 => Some(i64::from_str_radix(pool, 16).ok()?),
        None if value.len() == 36 => None,
        _ => return None,
    };
    Some(Entry::Taken { uuid, pool })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const UUID: &str = "1d186650-ea71-49b8-b98e-e68a22cb9f94";

    #[test]
    fn reads_a_name_whose_image_is_in_another_pool() {
        let entry = decode_target(format!("000000000000001a/{UUID}").as_bytes());
        assert!(matches!(entry, Some(Entry::Taken { pool: Some(26), .. })));
    }

    #[test]
    fn a_reservation_cannot_have_another_image_removed() {
        let stored = |image: &str| {
            format!(
                r#"{{"uuid":"{UUID}","image":"{image}","owner":"{UUID}","since":"2026-01-01T00:00:00Z","discarded":false}}"#
            )
        };
        assert!(Reservation::decode(stored(&format!("csi-vol-{UUID}")).into()).is_some());
        assert!(Reservation::decode(stored("payroll").into()).is_none());
    }

    proptest! {
        #![proptest_config(crate::fuzz())]
        #[test]
        fn only_the_two_documented_forms_are_read(value in "(/|000000000000001a|1d186650-ea71-49b8-b98e-e68a22cb9f94|.){0,4}") {
            prop_assert_eq!(decode_target(value.as_bytes()).is_some(), value == UUID || value == format!("000000000000001a/{UUID}"));
        }
    }
}
