//! An image's header and object map, read as they are stored. Opening an image takes ten round trips, and this one.

use std::{
    collections::BTreeMap,
    ffi::{CStr, CString},
};

use jiff::Timestamp;

use super::{
    ImageRef, Pending, Pool,
    read::{Read, Reply},
};
use crate::{
    config::Features,
    runtime::{Missing, Result},
};

#[derive(Clone)]
pub struct Header {
    pub size: u64,
    pub features: Features,
    pub created: Timestamp,
    pub parent: Option<ParentId>,
    /// The number of the pool that holds the data, which may be the image's own.
    pub data_pool: i64,
    /// They may all have been removed since.
    pub had_snapshots: bool,
    attributes: BTreeMap<CString, Vec<u8>>,
    order: u8,
    has_object_map: bool,
}

#[derive(Clone, PartialEq, Eq)]
pub struct ParentId {
    pub pool: i64,
    pub namespace: String,
    pub id: String,
    pub snapshot: u64,
}

impl Header {
    /// Empty if there is none of that name.
    pub fn attribute(&self, name: &CStr) -> &[u8] {
        self.attributes.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn object_count(&self) -> u64 {
        self.size.div_ceil(1 << self.order)
    }

    /// Up to `most` parents, nearest first, by one read for each. `pool` is the image's own.
    pub fn ancestry(&self, pool: &Pool, most: usize) -> Result<Vec<ParentId>> {
        let mut chain: Vec<ParentId> = self.parent.iter().cloned().collect();
        while let Some(last) = chain.last().filter(|_| chain.len() < most) {
            let Some(next) = last.image(pool)?.header().if_exists()?.and_then(|header| header.parent) else { break };
            chain.push(next);
        }
        Ok(chain)
    }
}

impl ParentId {
    pub fn image(&self, childs_pool: &Pool) -> Result<ImageRef> {
        Ok(ImageRef::by_id(childs_pool.sibling(self.pool, &self.namespace)?, &self.id))
    }
}

fn number<const LENGTH: usize>(bytes: &mut &[u8]) -> Option<[u8; LENGTH]> {
    bytes.split_off(..LENGTH)?.try_into().ok()
}

fn text(bytes: &mut &[u8]) -> Option<String> {
    let length = u32::from_le_bytes(number(bytes)?).try_into().ok()?;
    Some(String::from_utf8_lossy(bytes.split_off(..length)?).into())
}

fn decode_parent(mut bytes: &[u8]) -> Option<ParentId> {
    let [version, ..] = number::<6>(&mut bytes)?;
    let pool = i64::from_le_bytes(number(&mut bytes)?);
    let namespace = if version >= 2 { text(&mut bytes)? } else { String::new() };
    let id = text(&mut bytes)?;
    Some(ParentId { pool, namespace, id, snapshot: u64::from_le_bytes(number(&mut bytes)?) }).filter(|_| pool >= 0)
}

fn decode_time(mut bytes: &[u8]) -> Option<Timestamp> {
    let seconds = u32::from_le_bytes(number(&mut bytes)?);
    Timestamp::new(seconds.into(), i32::from_le_bytes(number(&mut bytes)?)).ok()
}

impl Pool {
    /// The name of a header's data pool, unless that is this one.
    pub fn other_name(&self, id: i64) -> Result<Option<String>> {
        (id != self.id()).then(|| self.connection().pool_name(id)).transpose()
    }
}

impl ImageRef {
    /// ENOENT if the image is gone.
    pub fn header(&self) -> Result<Header> {
        self.ask_header()?()
    }

    pub fn ask_header(&self) -> Result<impl Pending<Header>> {
        let keys = ["size", "order", "features", "flags", "parent", "create_timestamp", "data_pool_id", "snap_seq"];
        let reply = Read::new().attributes().keys(&keys).send(&self.pool, self.header_object())?;
        Ok(|| self.decode_header(reply()?.unwrap_or_default()))
    }

    fn decode_header(&self, Reply { omap, attributes, .. }: Reply) -> Result<Header> {
        let value = |key: &str| omap.get(key).map_or(&[][..], Vec::as_slice);
        let integer = |key: &str| number(&mut value(key)).map(u64::from_le_bytes);
        if !omap.contains_key("size") {
            self.pool.check(-libc::ENOENT, format_args!("read image {self}"))?;
        }
        let features = Features(integer("features").unwrap_or(0));
        Ok(Header {
            size: integer("size").unwrap_or(0),
            features,
            created: decode_time(value("create_timestamp")).unwrap_or_default(),
            parent: decode_parent(value("parent")),
            data_pool: integer("data_pool_id").map_or(self.pool.id(), u64::cast_signed),
            had_snapshots: integer("snap_seq") != Some(0),
            attributes,
            order: value("order").first().map_or(22, |order| (*order).clamp(12, 25)),
            // The first flag says that the map cannot be trusted.
            has_object_map: features.has(Features::OBJECT_MAP) && integer("flags").unwrap_or(0) & 1 == 0,
        })
    }

    /// The size of the image's own objects, each counted whole. `None` if it has no object map.
    pub fn ask_allocated<'a>(&'a self, header: &Header) -> Result<impl Pending<Option<u64>> + use<'a>> {
        // A length, a version, another length and the number of entries come before the entries' two bits each.
        const START: u64 = 18;
        let (size, order) = (header.size, header.order);
        let length = usize::try_from(size.div_ceil(4 << order)).unwrap_or(usize::MAX);
        // A read of no bytes would ask for the whole object.
        let ask = || Read::new().data(START, length.max(1)).send(&self.pool, format!("rbd_object_map.{}", self.id));
        let reply = (header.has_object_map && length <= 64 << 20).then(ask).transpose()?;
        let objects = |byte: &u8| u64::from(((byte | byte >> 1) & 0x55).count_ones());
        let allocated = move |map: Reply| size.min(map.data.iter().map(objects).sum::<u64>() << order);
        Ok(move || Ok(reply.map_or(Ok(None), |reply| reply())?.map(allocated)))
    }
}
