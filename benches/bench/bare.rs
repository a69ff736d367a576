//! The floor: the librbd calls that no driver can do without, on an open connection.

use std::{
    ffi::{CString, c_int},
    ptr,
};

use ceph_sys as sys;

use crate::{
    contender::{Contender, POOL},
    report::BARE,
    support::*,
};

/// It stays connected until the benchmark ends.
pub struct Bare(sys::rados_ioctx_t);

// SAFETY: an I/O context may be used from several threads as long as its settings do not change.
unsafe impl Sync for Bare {}

fn c_string(text: &str) -> CString {
    CString::new(text).unwrap()
}

#[track_caller]
fn check(code: c_int) {
    assert!(code >= 0, "librbd answered {code}");
}

impl Bare {
    pub fn connect(site: &Site) -> Self {
        let key = site.secrets().remove("userKey").unwrap();
        let settings = [
            ("mon_host", MONITOR),
            ("key", &key),
            ("keyring", "/dev/null"),
            ("rbd_cache", "false"),
            ("rbd_default_clone_format", "2"),
            // With more, librbd 16 can crash when images are removed at once.
            ("librados_thread_count", "1"),
        ];
        let (mut cluster, mut pool) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: each handle is used only once the call that makes it has succeeded, and every string is terminated.
        unsafe {
            check(sys::rados_create(&raw mut cluster, c"csi".as_ptr()));
            for (name, value) in settings {
                check(sys::rados_conf_set(cluster, c_string(name).as_ptr(), c_string(value).as_ptr()));
            }
            check(sys::rados_connect(cluster));
            check(sys::rados_ioctx_create(cluster, c_string(POOL).as_ptr(), &raw mut pool));
        }
        Self(pool)
    }

    /// A durable write of a key that must not exist yet, as when two controllers may want one name.
    fn claim(&self, object: &str, key: &str) {
        let (object, equal) = (c_string(object), u8::try_from(sys::LIBRADOS_CMPXATTR_OP_EQ).unwrap());
        let (text, length) = (key.as_ptr().cast(), key.len());
        // SAFETY: the operation is made, used and freed, in that order, and each pointer comes with its length.
        unsafe {
            let write = sys::rados_create_write_op();
            sys::rados_write_op_create(write, sys::LIBRADOS_CREATE_IDEMPOTENT.cast_signed(), ptr::null());
            sys::rados_write_op_omap_cmp2(write, text, equal, text, length, 0, ptr::null_mut());
            sys::rados_write_op_omap_set2(
                write,
                &raw const text,
                &raw const text,
                &raw const length,
                &raw const length,
                1,
            );
            check(sys::rados_write_op_operate(write, self.0, object.as_ptr(), ptr::null_mut(), 0));
            sys::rados_release_write_op(write);
        }
    }

    /// The floor of a create: the image, and writes that stand for its reservation, labels, record and name.
    pub fn create_with_writes(&self, name: &str) -> Volume {
        self.claim("floor", &format!("reservation.{name}"));
        let volume = self.create(name);
        self.claim(&format!("floor.labels.{name}"), "labels");
        self.claim(&format!("floor.record.{name}"), "record");
        self.claim("floor", name);
        volume
    }

    fn with_image(&self, volume: &Volume, work: impl FnOnce(sys::rbd_image_t) -> c_int) {
        let mut image = ptr::null_mut();
        // SAFETY: the context and the name are valid, and the image is closed once.
        unsafe {
            check(sys::rbd_open(self.0, c_string(&volume.id).as_ptr(), &raw mut image, ptr::null()));
            check(work(image));
            check(sys::rbd_close(image));
        }
    }

    fn with_options(work: impl FnOnce(sys::rbd_image_options_t) -> c_int) {
        let mut options = ptr::null_mut();
        // SAFETY: the options are made, used and freed, in that order.
        unsafe {
            sys::rbd_image_options_create(&raw mut options);
            check(work(options));
            sys::rbd_image_options_destroy(options);
        }
    }
}

impl Contender for Bare {
    fn name(&self) -> &str {
        BARE
    }

    fn create(&self, name: &str) -> Volume {
        // SAFETY: the context, the name and the options are valid for the call.
        Self::with_options(|options| unsafe { sys::rbd_create4(self.0, c_string(name).as_ptr(), 1 << 30, options) });
        Volume::registered(name)
    }

    fn expand(&self, volume: &Volume) {
        // SAFETY: the image is open.
        self.with_image(volume, |image| unsafe { sys::rbd_resize(image, 2 << 30) });
    }

    fn delete(&self, volume: &Volume) {
        // SAFETY: the context and the name are valid for the call.
        check(unsafe { sys::rbd_remove(self.0, c_string(&volume.id).as_ptr()) });
    }

    fn snapshot(&self, name: &str, volume: &Volume) -> String {
        // SAFETY: the image is open, and the name is valid for the call.
        self.with_image(volume, |image| unsafe { sys::rbd_snap_create(image, c_string(name).as_ptr()) });
        name.into()
    }

    fn restore(&self, name: &str, volume: &Volume, snapshot: &str) {
        let [parent, snapshot, name] = [&volume.id, snapshot, name].map(c_string);
        // SAFETY: the context, the names and the options are valid for the call.
        Self::with_options(|options| unsafe {
            sys::rbd_clone3(self.0, parent.as_ptr(), snapshot.as_ptr(), self.0, name.as_ptr(), options)
        });
    }

    fn copy(&self, name: &str, volume: &Volume) {
        self.restore(name, volume, &self.snapshot(name, volume));
    }
}
