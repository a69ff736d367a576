//! A signed-in cluster handle.

use std::{
    net::{IpAddr, ToSocketAddrs},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use ceph_sys as sys;
use nix::errno::Errno;
use secrecy::{ExposeSecret, zeroize::Zeroizing};

use super::{
    ffi::{c_string, until_nul, with_room},
    open_ports,
};
use crate::{
    config::{Credentials, Features, Monitor},
    runtime::{Error, Gate, Result, all_at_once, bail, error, progress, within},
};

pub(super) const CONNECT_SECONDS: &str = "10";

/// A librados call cannot be cancelled, so each has a timeout, and a few of them fit in one call's deadline.
///
/// `rbd_blocklist_expire_seconds` must stay unset: Ceph 16 sends it in a form that its monitors refuse, and can then
/// never break a dead client's lock.
const SETTINGS: [(&str, &str); 13] = [
    ("client_mount_timeout", CONNECT_SECONDS),
    ("rados_mon_op_timeout", "10"),
    ("rados_osd_op_timeout", "20"),
    // With a second thread for callbacks, librbd 16 can use freed memory when images are closed and removed at once.
    ("librados_thread_count", "1"),
    ("rbd_op_threads", "1"),
    ("rbd_cache", "false"),
    ("rbd_concurrent_management_ops", "32"),
    ("keyring", "/dev/null"),
    ("admin_socket", ""),
    // librados would print a key that it cannot parse.
    ("log_file", "/dev/null"),
    ("log_to_file", "false"),
    ("log_to_stderr", "false"),
    ("err_to_stderr", "false"),
];

/// Over msgr v1, librados 20 misses about one rejection of a key in three. It asks again every 3 s by default.
const ASK_EVERY_SECOND: (&str, &str) = ("mon_client_hunt_interval", "1");

pub struct Connection {
    pub(super) handle: sys::rados_t,
    pub cluster_id: String,
    pub credentials: Credentials,
    pub(super) monitors: Vec<Monitor>,
    stale: AtomicBool,
    /// For creates and deletes. librbd takes most of a MiB for each.
    pub gate: Gate,
}

// SAFETY: librados locks a cluster handle internally and ties it to no thread. It is configured before it is shared.
unsafe impl Send for Connection {}
// SAFETY: as for `Send`.
unsafe impl Sync for Connection {}

impl Connection {
    pub(super) fn open(cluster_id: &str, monitors: &[Monitor], credentials: &Credentials) -> Result<Arc<Self>> {
        progress(format_args!("connecting to the monitors of cluster {cluster_id:?}"));
        let through = |chosen: &[Monitor], extra: Option<(&str, &str)>| {
            Self::sign_in(cluster_id, monitors, credentials, &resolve(cluster_id, chosen)?, extra)
        };
        through(monitors, None).or_else(|error| {
            if error.errno != Some(Errno::ETIMEDOUT) {
                return Err(error);
            }
            // librados reports a rejected key only once each monitor that it asked has answered.
            let reached = open_ports(monitors).into_iter().filter(|(_, ports)| !ports.is_empty());
            let answering: Vec<Monitor> = reached.map(|(monitor, _)| monitor.clone()).collect();
            if answering.is_empty() { Err(error) } else { through(&answering, Some(ASK_EVERY_SECOND)) }
        })
    }

    fn sign_in(
        cluster_id: &str,
        monitors: &[Monitor],
        credentials: &Credentials,
        addresses: &str,
        extra: Option<(&str, &str)>,
    ) -> Result<Arc<Self>> {
        let user = c_string(&format!("client.{}", credentials.user))?;
        let mut handle = ptr::null_mut();
        // Without a cluster name, librados would not apply the log settings until it is connected.
        // SAFETY: the pointers are valid for the call, and librados copies the names.
        let code = unsafe { sys::rados_create2(&raw mut handle, c"ceph".as_ptr(), user.as_ptr(), 0) };
        if code < 0 {
            bail!(Internal, "cannot start librados: {}", Errno::from_raw(-code));
        }
        let connection = Arc::new(Self {
            handle,
            cluster_id: cluster_id.into(),
            credentials: credentials.clone(),
            monitors: monitors.to_vec(),
            stale: AtomicBool::new(false),
            gate: Gate::default(),
        });
        for (name, value) in SETTINGS.into_iter().chain([("mon_host", addresses)]).chain(extra) {
            connection.set(name, value)?;
        }
        connection.set("key", credentials.key.base64().expose_secret())?;
        // SAFETY: the handle is valid, and no other thread has it yet.
        match unsafe { sys::rados_connect(handle) } {
            0.. => Ok(connection),
            code => {
                let errno = Errno::from_raw(-code);
                Err(Error {
                    errno: Some(errno).filter(|errno| *errno == Errno::ETIMEDOUT),
                    ..connection.sign_in_error(errno)
                })
            }
        }
    }

    fn set(&self, name: &str, value: &str) -> Result<()> {
        let (c_name, c_value) = (c_string(name)?, Zeroizing::new(c_string(value)?.into_bytes_with_nul()));
        // SAFETY: the handle is valid, and both strings are terminated and outlive the call.
        match unsafe { sys::rados_conf_set(self.handle, c_name.as_ptr(), c_value.as_ptr().cast()) } {
            0.. => Ok(()),
            code => bail!(Internal, "librados refuses its setting {name}: {}", Errno::from_raw(-code)),
        }
    }

    /// Whether a new connection might succeed where this one failed.
    pub fn is_stale(&self) -> bool {
        self.stale.load(Ordering::Relaxed)
    }

    pub(super) fn mark_stale(&self) {
        self.stale.store(true, Ordering::Relaxed);
    }

    pub fn fsid(self: &Arc<Self>) -> Result<String> {
        // SAFETY: the handle is valid, and the length is the buffer's.
        let fill = |buffer: &mut [u8]| unsafe {
            sys::rados_cluster_fsid(self.handle, buffer.as_mut_ptr().cast(), buffer.len())
        };
        let (code, buffer) = with_room(fill);
        self.check(code, "read the fsid", None).map(|_| until_nul(&buffer))
    }

    /// The number under which this client appears among an image's watchers.
    pub fn instance_id(&self) -> u64 {
        // SAFETY: the handle is valid.
        unsafe { sys::rados_get_instance_id(self.handle) }
    }

    /// The features that the cluster gives new images.
    pub fn default_features(self: &Arc<Self>) -> Result<Features> {
        // SAFETY: the handle is valid, the name is terminated, and the length is the buffer's.
        let (code, buffer) = with_room(|buffer: &mut [u8]| unsafe {
            sys::rados_conf_get(self.handle, c"rbd_default_features".as_ptr(), buffer.as_mut_ptr().cast(), buffer.len())
        });
        self.check(code, "read rbd_default_features", None)?;
        let text = until_nul(&buffer);
        text.parse().map(Features).or_else(|_| Features::parse(&text))
    }

    pub fn pool_names(self: &Arc<Self>) -> Result<Vec<String>> {
        let (code, buffer) = with_room(|buffer: &mut [u8]| {
            // SAFETY: the handle is valid, and the length is the buffer's.
            let needed = unsafe { sys::rados_pool_list(self.handle, buffer.as_mut_ptr().cast(), buffer.len()) };
            if usize::try_from(needed).is_ok_and(|needed| needed > buffer.len()) { -libc::ERANGE } else { needed }
        });
        self.check(code, "list the pools", None)?;
        Ok(buffer.split(|byte| *byte == 0).take_while(|name| !name.is_empty()).map(until_nul).collect())
    }

    pub fn pool_name(self: &Arc<Self>, id: i64) -> Result<String> {
        // SAFETY: the handle is valid, and the length is the buffer's.
        let (code, buffer) = with_room(|buffer: &mut [u8]| unsafe {
            sys::rados_pool_reverse_lookup(self.handle, id, buffer.as_mut_ptr().cast(), buffer.len())
        });
        self.check(code, format_args!("find pool number {id}"), None).map(|_| until_nul(&buffer))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // SAFETY: every pool and image holds an `Arc` of this, so none is left.
        unsafe { sys::rados_shutdown(self.handle) };
        // Its memory lay between that of other connections, where glibc would keep it: 40 KiB more for each key seen.
        #[cfg(target_env = "gnu")]
        // SAFETY: it takes the allocator's own locks, and touches only free memory.
        unsafe {
            libc::malloc_trim(0)
        };
    }
}

/// librados gives up if any one name does not resolve, and waits on the resolver without a limit.
fn resolve(cluster_id: &str, monitors: &[Monitor]) -> std::result::Result<String, Error> {
    let end = Instant::now() + Duration::from_secs(8);
    let look_up = |monitor: &Monitor| -> Vec<IpAddr> {
        let host = monitor.host.clone();
        host.parse().map(|address| vec![address]).unwrap_or_else(|_| {
            let found = within(end.saturating_duration_since(Instant::now()), || (host, 0).to_socket_addrs());
            found.into_iter().flatten().flatten().map(|socket| socket.ip()).collect()
        })
    };
    let found = all_at_once(monitors, |monitor| Ok(look_up(monitor))).into_iter().map(Result::unwrap_or_default);
    let mut resolved = Vec::new();
    for (monitor, addresses) in monitors.iter().zip(found) {
        if addresses.is_empty() {
            tracing::warn!("the name of monitor {} does not resolve", monitor.host);
        }
        resolved.extend(addresses.iter().map(|ip| Monitor { host: ip.to_string(), ..monitor.clone() }.to_string()));
    }
    if resolved.is_empty() {
        let names: Vec<&str> = monitors.iter().map(|monitor| monitor.host.as_str()).collect();
        return Err(error!(
            Unavailable,
            "no monitor name of cluster {cluster_id:?} resolves on this host ({}). Correct monitors in config.json, or \
             give addresses.",
            names.join(", ")
        ));
    }
    Ok(resolved.join(","))
}
