//! Reads of one object that are sent at once and waited for later, so that many can share a wait.

use std::{
    collections::BTreeMap,
    ffi::{CStr, CString, c_int},
    ptr,
};

use ceph_sys as sys;

use super::{
    Omap, Pool,
    ffi::{c_string, copy_bytes},
};
use crate::runtime::{Missing, Result};

/// Waits for the answer to a read that has been sent.
pub trait Pending<T>: FnOnce() -> Result<T> {}

impl<T, F: FnOnce() -> Result<T>> Pending<T> for F {}

#[derive(Default)]
pub(super) struct Reply {
    pub omap: Omap,
    pub attributes: BTreeMap<CString, Vec<u8>>,
    pub data: Vec<u8>,
}

/// What librados fills in, from a thread of its own.
struct Outputs {
    omap: sys::rados_omap_iter_t,
    attributes: sys::rados_xattrs_iter_t,
    data: Vec<u8>,
    length: usize,
    more: u8,
    codes: [c_int; 3],
}

/// Each kind of thing is asked for once at most. librados copies the arguments as they are added.
pub(super) struct Read {
    operation: sys::rados_read_op_t,
    /// Null until it is sent.
    completion: sys::rados_completion_t,
    /// From a `Box`, and owned.
    outputs: *mut Outputs,
}

impl Read {
    pub fn new() -> Self {
        let (omap, attributes) = (ptr::null_mut(), ptr::null_mut());
        let outputs = Box::new(Outputs { omap, attributes, data: Vec::new(), length: 0, more: 0, codes: [0; 3] });
        // SAFETY: it takes no arguments.
        let operation = unsafe { sys::rados_create_read_op() };
        Self { operation, completion: ptr::null_mut(), outputs: Box::into_raw(outputs) }
    }

    pub fn keys(self, keys: &[&str]) -> Self {
        let (pointers, lengths): (Vec<_>, Vec<_>) = keys.iter().map(|key| (key.as_ptr().cast(), key.len())).unzip();
        // SAFETY: both arrays have one element per key, and the outputs outlive the operation.
        unsafe {
            sys::rados_read_op_omap_get_vals_by_keys2(
                self.operation,
                pointers.as_ptr(),
                keys.len(),
                lengths.as_ptr(),
                &raw mut (*self.outputs).omap,
                &raw mut (*self.outputs).codes[0],
            );
        }
        self
    }

    pub fn page(self, prefix: &CStr, after: &CStr, most: u64) -> Self {
        // SAFETY: the strings are terminated, and the outputs outlive the operation.
        unsafe {
            sys::rados_read_op_omap_get_vals2(
                self.operation,
                after.as_ptr(),
                prefix.as_ptr(),
                most,
                &raw mut (*self.outputs).omap,
                &raw mut (*self.outputs).more,
                &raw mut (*self.outputs).codes[0],
            );
        }
        self
    }

    pub fn attributes(self) -> Self {
        let outputs = self.outputs;
        // SAFETY: the outputs outlive the operation.
        unsafe {
            sys::rados_read_op_getxattrs(self.operation, &raw mut (*outputs).attributes, &raw mut (*outputs).codes[1]);
        }
        self
    }

    /// What lies beyond the object's end reads as zeros.
    pub fn data(self, offset: u64, length: usize) -> Self {
        // SAFETY: nothing has been sent yet. The length is the buffer's, and the outputs outlive the operation.
        unsafe {
            (*self.outputs).data = vec![0; length];
            sys::rados_read_op_read(
                self.operation,
                offset,
                length,
                (*self.outputs).data.as_mut_ptr().cast(),
                &raw mut (*self.outputs).length,
                &raw mut (*self.outputs).codes[2],
            );
        }
        self
    }

    /// The answer is `None` if the object is missing.
    pub fn send(mut self, pool: &Pool, object: String) -> Result<impl Pending<Option<Reply>>> {
        let (name, mut completion) = (c_string(&object)?, ptr::null_mut());
        // SAFETY: the pointers are valid for each call, and librados takes null for the callback and its argument.
        // What is returned borrows the pool, and waits for the answer even if it is only dropped.
        let code = unsafe {
            match sys::rados_aio_create_completion2(ptr::null_mut(), None, &raw mut completion) {
                0.. => sys::rados_aio_read_op_operate(self.operation, pool.handle(), completion, name.as_ptr(), 0),
                code => code,
            }
        };
        if code >= 0 {
            self.completion = completion;
        } else if !completion.is_null() {
            // SAFETY: no request has this completion, so nothing else uses it.
            unsafe { sys::rados_aio_release(completion) };
        }
        Ok(move || {
            let code = if code < 0 { code } else { self.wait() };
            Ok(pool.check(code, format_args!("read {}", pool.spec(&object))).if_exists()?.map(|_| self.reply()))
        })
    }

    /// Only for one that was sent.
    fn wait(&self) -> c_int {
        // SAFETY: the completion is valid until `drop`, and after the wait librados no longer writes the outputs.
        unsafe {
            sys::rados_aio_wait_for_complete(self.completion);
            let code = sys::rados_aio_get_return_value(self.completion);
            if code < 0 { code } else { (*self.outputs).codes.into_iter().min().unwrap_or(0) }
        }
    }

    /// Only after `wait`.
    fn reply(self) -> Reply {
        let mut reply = Reply::default();
        // SAFETY: librados is done with the outputs. Each iterator is null or was made by the operation, and each
        // entry is copied before it moves on.
        unsafe {
            let Outputs { omap, attributes, data, .. } = &mut *self.outputs;
            let (mut key, mut value, mut key_length, mut length) = (ptr::null_mut(), ptr::null_mut(), 0, 0);
            while !omap.is_null()
                && sys::rados_omap_get_next2(*omap, &raw mut key, &raw mut value, &raw mut key_length, &raw mut length)
                    == 0
                && !key.is_null()
            {
                let key = String::from_utf8_lossy(&copy_bytes(key, key_length)).into();
                reply.omap.insert(key, copy_bytes(value, length));
            }
            let (mut name, mut value) = (ptr::null(), ptr::null());
            while !attributes.is_null()
                && sys::rados_getxattrs_next(*attributes, &raw mut name, &raw mut value, &raw mut length) == 0
                && !name.is_null()
            {
                reply.attributes.insert(CStr::from_ptr(name).to_owned(), copy_bytes(value, length));
            }
            reply.data = std::mem::take(data);
        }
        reply
    }
}

impl Drop for Read {
    fn drop(&mut self) {
        // SAFETY: the wait ends librados' use of the outputs. Each thing has this one owner and is released once,
        // and librados takes null for an iterator.
        unsafe {
            if !self.completion.is_null() {
                sys::rados_aio_wait_for_complete(self.completion);
                sys::rados_aio_release(self.completion);
            }
            sys::rados_release_read_op(self.operation);
            let outputs = Box::from_raw(self.outputs);
            sys::rados_omap_get_end(outputs.omap);
            sys::rados_getxattrs_end(outputs.attributes);
        }
    }
}
