//! One test's share of the lab: a pool, a config.json and a directory that the guests see too.

use std::{
    fs,
    path::PathBuf,
    sync::{LazyLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
    thread,
    time::{Duration, Instant},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::*;

static TURNS: RwLock<()> = RwLock::new(());

/// The key of `client.csi`. The first use also gives the guests this build.
static KEY: LazyLock<String> = LazyLock::new(|| {
    lab(&format!("install '{BINARY}'"));
    sh("cat $LAB_DIR/ceph.key")
});

pub struct Site {
    pub pool: String,
    pub directory: PathBuf,
    /// What runs the controller and the commands.
    pub program: String,
    _turn: (Option<RwLockReadGuard<'static, ()>>, Option<RwLockWriteGuard<'static, ()>>),
}

impl Site {
    pub fn new() -> Self {
        Self::with_turn((Some(TURNS.read().unwrap_or_else(PoisonError::into_inner)), None))
    }

    /// For a test whose faults would reach other tests.
    pub fn alone() -> Self {
        Self::with_turn((None, Some(TURNS.write().unwrap_or_else(PoisonError::into_inner))))
    }

    /// On the container image's librbd, which has calls that Ceph 16's lacks.
    pub fn with_newer_librbd(mut self) -> Self {
        self.program = lab_variable("LAB_DIR") + "/in-image";
        self
    }

    fn with_turn(turn: (Option<RwLockReadGuard<'static, ()>>, Option<RwLockWriteGuard<'static, ()>>)) -> Self {
        let pool = format!("p{:08x}", fastrand::u32(..));
        let directory = PathBuf::from(lab_variable("LAB_DIR")).join("share").join(&pool);
        fs::create_dir(&directory).unwrap();
        let site = Self { pool, directory, program: BINARY.into(), _turn: turn };
        site.write("ceph.key", &KEY);
        site.configure(|_| {});
        site.add_pool("");
        site
    }

    pub fn add_pool(&self, suffix: &str) -> String {
        self.add_pool_with(suffix, 1)
    }

    pub fn add_pool_with(&self, suffix: &str, placement_groups: u32) -> String {
        let pool = format!("{}{suffix}", self.pool);
        sh(&format!("ceph osd pool create {pool} {placement_groups} && rbd pool init {pool}"));
        pool
    }

    /// Replaces a file in one step, as Nomad's templates do.
    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.directory.join("new"), text).unwrap();
        fs::rename(self.directory.join("new"), self.directory.join(name)).unwrap();
    }

    pub fn cluster_entry(&self) -> Value {
        json!({
            "clusterID": "lab",
            "monitors": [MONITOR],
            "credentials": {"userID": "csi", "keyFile": "ceph.key"},
            "rbd": {"pools": [self.pool]},
        })
    }

    pub fn configure(&self, change: impl FnOnce(&mut Value)) {
        let mut entry = self.cluster_entry();
        change(&mut entry);
        self.write("config.json", &entry.to_string());
    }

    /// As ceph-csi's config.json is.
    pub fn configure_without_key(&self) {
        self.write("config.json", &json!([{"clusterID": "lab", "monitors": [MONITOR]}]).to_string());
    }

    pub fn config(&self) -> String {
        self.directory.join("config.json").to_str().unwrap().into()
    }

    pub fn controller(&self) -> Plugin {
        self.controller_with(&[], &[])
    }

    pub fn controller_with(&self, arguments: &[&str], environment: &[(&str, &str)]) -> Plugin {
        Plugin::serve_by(&self.program, &self.config(), &[&["--controller"], arguments].concat(), environment)
    }

    pub fn node(&self, guest: Guest) -> NodePlugin {
        self.node_with(guest, "", "")
    }

    /// `prefix` is shell text before the program, such as a variable or `unshare`.
    pub fn node_with(&self, guest: Guest, prefix: &str, arguments: &str) -> NodePlugin {
        let command = format!("rbd-csi serve --node --config=/lab/{}/config.json {arguments}", self.pool);
        NodePlugin::start(self, guest, prefix, &command)
    }

    pub fn cli(&self, arguments: &[&str]) -> (i32, String) {
        outcome(rbd_csi(arguments).env("RBD_CSI_CONFIG", self.config()))
    }

    /// Runs the `rbd-csi volume fence` that a refusal suggests.
    #[track_caller]
    pub fn fence_as_advised(&self, refusal: &str) -> String {
        let command = advice(refusal, "rbd-csi volume fence").replacen("rbd-csi", BINARY, 1);
        sh(&format!("{command} --yes --config {}", self.config()))
    }

    /// Makes a Ceph user that may use one pool, and returns its secrets.
    pub fn add_user(&self, name: &str, pool: &str) -> Strings {
        let user = format!("{}-{name}", self.pool);
        let profile = format!("'profile rbd pool={pool}'");
        let key =
            sh(&format!("ceph auth get-or-create-key client.{user} mon 'profile rbd' osd {profile} mgr {profile}"));
        strings(&[("userID", &user), ("userKey", &key)])
    }

    /// Many users with `profile rbd`, in one step.
    pub fn add_users(&self, count: usize) -> Vec<Strings> {
        let user = |number: usize| {
            // Type 1, a time of zero, and 16 bytes.
            let key = [[1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 16, 0].as_slice(), &fastrand::u128(..).to_le_bytes()].concat();
            strings(&[("userID", &format!("{}-{number}", self.pool)), ("userKey", &STANDARD.encode(key))])
        };
        let users: Vec<Strings> = (0..count).map(user).collect();
        let entry = |user: &Strings| {
            let caps = "caps mon = \"profile rbd\"\ncaps osd = \"profile rbd\"";
            format!("[client.{}]\nkey = {}\n{caps}\n", user["userID"], user["userKey"])
        };
        self.write("keyring", &users.iter().map(entry).collect::<String>());
        sh(&format!("ceph auth import -i {}/keyring", self.directory.display()));
        users
    }

    pub fn secrets(&self) -> Strings {
        strings(&[("userID", "csi"), ("userKey", &KEY)])
    }

    pub fn rados(&self, command: &str) -> String {
        sh(&format!("rados -p {} {command}", self.pool))
    }

    pub fn images(&self) -> Vec<String> {
        sh(&format!("rbd ls {}", self.pool)).lines().map(Into::into).collect()
    }

    pub fn omap(&self, object: &str) -> Strings {
        let value = |key: &str| {
            let file = self.directory.join("value");
            self.rados(&format!("getomapval {object} '{key}' {}", file.display()));
            fs::read_to_string(file).unwrap()
        };
        self.rados(&format!("listomapkeys {object}")).lines().map(|key| (key.into(), value(key))).collect()
    }

    pub fn header(image: &str) -> String {
        format!("rbd_header.{}", sh_json(&format!("rbd info {image}"))["id"].as_str().unwrap())
    }

    pub fn attachment(&self, image: &str) -> Value {
        let (pool, _) = image.split_once('/').unwrap();
        match try_sh(&format!("rados -p {pool} getxattr {} rbd-csi.attachment", Self::header(image))) {
            Err(error) if error.contains("No data available") => json!({"holders": []}),
            stored => serde_json::from_str(&stored.unwrap()).unwrap(),
        }
    }

    pub fn holders(&self, volume: &Volume) -> Vec<Value> {
        self.attachment(&volume.image())["holders"].as_array().unwrap().clone()
    }

    pub fn pool_number(pool: &str) -> u64 {
        let pools = sh_json("ceph osd lspools");
        pools.as_array().unwrap().iter().find(|entry| entry["poolname"] == pool).unwrap()["poolnum"].as_u64().unwrap()
    }

    /// The kernel client of the volume's only holder.
    #[track_caller]
    pub fn holders_address(&self, volume: &Volume) -> String {
        let [holder] = self.holders(volume).try_into().unwrap();
        holder["address"].as_str().unwrap().into()
    }

    /// Everything in the pool but librbd's and the journal's own empty indexes.
    pub fn leftovers(&self) -> Vec<String> {
        let mut leftovers = Vec::new();
        for object in self.rados("ls").lines() {
            let is_directory =
                ["csi.volumes.", "csi.snaps.", "csi.groups."].iter().any(|start| object.starts_with(start));
            if is_directory || ["rbd_directory", "rbd_trash", "rbd_group_directory"].contains(&object) {
                leftovers.extend(
                    self.rados(&format!("listomapkeys {object}")).lines().map(|key| format!("{object}: {key}")),
                );
            } else if !["rbd_info", "rbd_task", "rbd_children", "rbd_namespace"].contains(&object)
                && self.exists(object)
            {
                leftovers.push(object.into());
            }
        }
        leftovers
    }

    /// A listing also shows deleted objects whose snapshots the OSD has yet to trim.
    fn exists(&self, object: &str) -> bool {
        try_sh(&format!("rados -p {} stat {object}", self.pool)).is_ok()
    }

    /// The controller removes a volume's data just after its delete. A dead client can hold that up for 30 s.
    #[track_caller]
    pub fn assert_empty(&self) {
        self.assert_empty_within(60);
    }

    /// For when the manager has been left something to purge. It backs off for up to five minutes.
    #[track_caller]
    pub fn assert_empty_soon(&self) {
        self.assert_empty_within(330);
    }

    #[track_caller]
    fn assert_empty_within(&self, seconds: u64) {
        let end = Instant::now() + Duration::from_secs(seconds);
        while Instant::now() < end {
            if self.leftovers().is_empty() {
                return;
            }
            thread::sleep(Duration::from_secs(1));
        }
        assert_eq!(self.leftovers(), Vec::<String>::new());
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        // A failed test's pool is kept for whoever looks into it.
        if !thread::panicking() {
            sh(&format!(
                "for pool in $(rados lspools | grep ^{}); do ceph osd pool rm $pool $pool --yes-i-really-really-mean-it; done",
                self.pool
            ));
        }
    }
}
