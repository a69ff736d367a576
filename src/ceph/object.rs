//! Omaps and extended attributes of RADOS objects.

use std::{
    collections::BTreeMap,
    ffi::{CStr, c_char, c_uint},
    fmt::Display,
    ptr,
};

use ceph_sys as sys;
use jiff::Timestamp;

use super::{
    Pending, Pool,
    ffi::{c_string, with_room},
    read::Read,
};
use crate::runtime::{Missing, Result, step};

pub type Omap = BTreeMap<String, Vec<u8>>;

#[allow(clippy::cast_possible_truncation, reason = "the constant is 1")]
const EQUAL: u8 = sys::LIBRADOS_CMPXATTR_OP_EQ as u8;

/// Changes to one object that apply together or not at all. A failed expectation gives ECANCELED.
///
/// librados copies every argument as it is added, so none has to outlive its call.
pub struct Write(sys::rados_write_op_t, c_uint);

impl Write {
    /// Creates the object if it is missing.
    pub fn creating() -> Self {
        // SAFETY: the operation was just made, and librados takes null for the unused category.
        unsafe {
            let write = Self(sys::rados_create_write_op(), sys::LIBRADOS_OPERATION_FULL_TRY);
            sys::rados_write_op_create(write.0, sys::LIBRADOS_CREATE_IDEMPOTENT.cast_signed(), ptr::null());
            write
        }
    }

    /// Fails with ENOENT if the object is missing.
    pub fn existing() -> Self {
        // SAFETY: the operation was just made.
        unsafe {
            let write = Self(sys::rados_create_write_op(), sys::LIBRADOS_OPERATION_FULL_TRY);
            sys::rados_write_op_assert_exists(write.0);
            write
        }
    }

    /// Otherwise a full pool takes only what adds no object and no data.
    pub(super) fn even_if_full(mut self) -> Self {
        self.1 = sys::LIBRADOS_OPERATION_FULL_FORCE;
        self
    }

    /// An absent key equals the empty value.
    pub fn expect(self, key: &str, value: &[u8]) -> Self {
        // SAFETY: the operation is valid, and each pointer comes with its length.
        unsafe {
            sys::rados_write_op_omap_cmp2(
                self.0,
                key.as_ptr().cast(),
                EQUAL,
                value.as_ptr().cast(),
                key.len(),
                value.len(),
                ptr::null_mut(),
            );
        }
        self
    }

    pub fn set(self, key: &str, value: &[u8]) -> Self {
        let (keys, values) = ([key.as_ptr().cast::<c_char>()], [value.as_ptr().cast::<c_char>()]);
        // SAFETY: the operation is valid, and each array has the one element that the count states.
        unsafe { sys::rados_write_op_omap_set2(self.0, keys.as_ptr(), values.as_ptr(), &key.len(), &value.len(), 1) };
        self
    }

    pub fn unset(self, key: &str) -> Self {
        let keys = [key.as_ptr().cast::<c_char>()];
        // SAFETY: the operation is valid, and each array has the one element that the count states.
        unsafe { sys::rados_write_op_omap_rm_keys2(self.0, keys.as_ptr(), &key.len(), 1) };
        self
    }

    /// An absent attribute equals the empty value.
    pub fn swap_attribute(self, name: &CStr, old: &[u8], new: &[u8]) -> Self {
        // SAFETY: the operation is valid, the name is terminated, and each value comes with its length.
        unsafe {
            sys::rados_write_op_cmpxattr(self.0, name.as_ptr(), EQUAL, old.as_ptr().cast(), old.len());
            sys::rados_write_op_setxattr(self.0, name.as_ptr(), new.as_ptr().cast(), new.len());
        }
        self
    }

    /// Calls a method of the OSDs' `rbd` class.
    pub(super) fn rbd_method(self, method: &CStr, input: &[u8]) -> Self {
        // SAFETY: the operation is valid, the names are terminated, and the input comes with its length.
        unsafe {
            sys::rados_write_op_exec(
                self.0,
                c"rbd".as_ptr(),
                method.as_ptr(),
                input.as_ptr().cast(),
                input.len(),
                ptr::null_mut(),
            );
        }
        self
    }

    pub(super) fn replace(self, content: &[u8]) -> Self {
        // SAFETY: the operation is valid, and the content comes with its length.
        unsafe { sys::rados_write_op_write_full(self.0, content.as_ptr().cast(), content.len()) };
        self
    }

    pub fn remove(self) -> Self {
        // SAFETY: the operation is valid.
        unsafe { sys::rados_write_op_remove(self.0) };
        self
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        // SAFETY: the operation has one owner, and `Pool::write` returns only when librados is done with it.
        unsafe { sys::rados_release_write_op(self.0) }
    }
}

impl Pool {
    /// `doing` words the step, as in "reserving the name db".
    pub fn write(&self, object: &str, write: Write, doing: impl Display) -> Result<()> {
        step(&doing);
        let name = c_string(object)?;
        let flags = write.1.cast_signed();
        // SAFETY: the operation, the context and the name are valid, and a null time means now.
        let code =
            unsafe { sys::rados_write_op_operate(write.0, self.handle(), name.as_ptr(), ptr::null_mut(), flags) };
        self.check(code, format_args!("finish {doing}")).map(drop)
    }

    /// Empty if the object has no such attribute, and ENOENT if there is no object.
    pub fn attribute(&self, object: &str, name: &CStr) -> Result<Vec<u8>> {
        let c_object = c_string(object)?;
        // SAFETY: the context and the names are valid, and the length is the buffer's.
        let (code, mut value) = with_room(|buffer: &mut [u8]| unsafe {
            sys::rados_getxattr(
                self.handle(),
                c_object.as_ptr(),
                name.as_ptr(),
                buffer.as_mut_ptr().cast(),
                buffer.len(),
            )
        });
        let code = if code == -libc::ENODATA { 0 } else { code };
        value.truncate(self.check(code, format_args!("read {}", self.spec(object)))?);
        Ok(value)
    }

    /// Those of `keys` that the object has. A missing object has none.
    pub fn omap_values(&self, object: &str, keys: &[&str]) -> Result<Omap> {
        self.ask_omap_values(object, keys)?()
    }

    pub fn ask_omap_values<'a>(&'a self, object: &str, keys: &[&str]) -> Result<impl Pending<Omap> + use<'a>> {
        let reply = Read::new().keys(keys).send(self, object.into())?;
        Ok(|| Ok(reply()?.unwrap_or_default().omap))
    }

    /// Every key with a prefix.
    pub fn omap_from(&self, object: &str, prefix: &str) -> Result<Omap> {
        let (prefix, mut all) = (c_string(prefix)?, Omap::new());
        loop {
            let before = all.len();
            all.extend(self.omap_page(object, &prefix, all.keys().next_back().map_or("", String::as_str), 1024)?);
            if all.len() == before {
                return Ok(all);
            }
        }
    }

    /// When the object last changed, if it exists.
    pub fn modified(&self, object: &str) -> Result<Option<Timestamp>> {
        let (name, mut size, mut time) = (c_string(object)?, 0, 0);
        // SAFETY: the context and the pointers are valid for the call.
        let code = unsafe { sys::rados_stat(self.handle(), name.as_ptr(), &raw mut size, &raw mut time) };
        let found = self.check(code, format_args!("read {}", self.spec(object))).if_exists()?;
        Ok(found.map(|_| Timestamp::from_second(time).unwrap_or_default()))
    }

    /// The OSD checks the caps before it finds that there is nothing to change.
    pub fn check_may_write(&self) -> Result<()> {
        self.write("rbd-csi.no-such-object", Write::existing().remove(), "a trial write").if_exists().map(drop)
    }

    /// Up to `most` keys with a prefix that sort after `after`. Only an empty page marks the end.
    pub(super) fn omap_page(&self, object: &str, prefix: &CStr, after: &str, most: u64) -> Result<Omap> {
        let reply = Read::new().page(prefix, &c_string(after)?, most).send(self, object.into())?;
        Ok(reply()?.unwrap_or_default().omap)
    }
}
