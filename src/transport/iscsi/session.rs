//! Sessions with a target: finding, opening and closing them.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
};

use super::{Initiator, attribute, names_in, record::Record, scsi::ScsiPath};
use crate::{
    config::Login,
    runtime::{Context, Error, Missing, Result, bail, error, step, tool::Outcome},
    transport::host::boot_id,
};

const SESSIONS: &str = "/sys/class/iscsi_session";

#[derive(Clone, Debug)]
pub struct Session {
    number: u32,
    host: u32,
    target: String,
    pub portal: SocketAddr,
    interface: String,
}

impl Session {
    pub fn all() -> Vec<Self> {
        names_in(SESSIONS).iter().filter_map(|name| Self::read(name.strip_prefix("session")?.parse().ok()?)).collect()
    }

    fn read(number: u32) -> Option<Self> {
        let (own, connection) =
            (format!("{SESSIONS}/session{number}"), format!("/sys/class/iscsi_connection/connection{number}:0"));
        let device = fs::canonicalize(format!("{own}/device")).ok()?;
        let address: IpAddr = attribute(format!("{connection}/persistent_address")).parse().ok()?;
        Some(Self {
            number,
            host: device.parent()?.file_name()?.to_str()?.strip_prefix("host")?.parse().ok()?,
            target: attribute(format!("{own}/targetname")),
            portal: SocketAddr::new(address, attribute(format!("{connection}/persistent_port")).parse().ok()?),
            interface: attribute(format!("{own}/ifacename")),
        })
    }

    pub fn is_of(&self, record: &Record<'_>) -> bool {
        self.target.eq_ignore_ascii_case(record.target)
            && self.portal == record.portal
            && self.interface == record.interface
    }

    fn find(record: &Record<'_>) -> Option<Self> {
        Self::all().into_iter().find(|session| session.is_of(record))
    }

    pub fn is_ours(record: &Record<'_>) -> bool {
        boot_id().is_ok_and(|boot| attribute(record.marker("session")) == boot)
    }

    pub fn is_someone_elses(record: &Record<'_>) -> bool {
        Self::find(record).is_some() && !Self::is_ours(record)
    }

    /// A session or a record that was there before is the administrator's, and is used as it is.
    pub fn open(record: &Record<'_>, login: &Login) -> Result<Self> {
        if let Some(session) = Self::find(record) {
            return Ok(session);
        }
        if !record.is_someone_elses() {
            record.write(login)?;
        }
        step(format_args!("logging in to {} at {}", record.target, record.portal));
        fs::write(record.marker("session"), boot_id()?).cannot("note an iSCSI session")?;
        let outcome = record.iscsiadm(&["--login"])?;
        // 15 says that there is a session already, such as a killed plugin's.
        match Self::find(record).filter(|session| matches!(outcome.code, Some(0 | 15)) || session.is_up()) {
            Some(session) => Ok(session),
            None => Err(explain(record, login, &outcome)),
        }
    }

    /// Logs out of a session that we opened and that has no device left, and deletes a record that we made.
    pub fn close_if_idle(record: &Record<'_>) -> Result<()> {
        if let Some(session) = Self::find(record) {
            let devices = names_in(format!("{SESSIONS}/session{}/device/target{}:0:0", session.number, session.host));
            if !Self::is_ours(record) || devices.iter().any(|name| name.starts_with(&format!("{}:", session.host))) {
                return Ok(());
            }
            step(format_args!("logging out of {} at {}", record.target, record.portal));
            let outcome =
                Initiator::get().run("iscsiadm", &["-m", "session", "-r", &session.number.to_string(), "-u"])?;
            if Self::find(record).is_some() {
                bail!(Unavailable, "cannot log out of {} at {}: {}", record.target, record.portal, outcome.output);
            }
        }
        fs::remove_file(record.marker("session")).cannot("forget an iSCSI session").if_exists()?;
        record.delete_if_ours()
    }

    pub fn is_up(&self) -> bool {
        attribute(format!("{SESSIONS}/session{}/state", self.number)) == "LOGGED_IN"
    }

    pub fn initiator(&self) -> String {
        attribute(format!("{SESSIONS}/session{}/initiatorname", self.number))
    }

    pub fn path(&self, lun: u16) -> Option<ScsiPath> {
        ScsiPath::at(format!("{}:0:0:{lun}", self.host))
    }

    pub fn has_device(&self, lun: u16) -> bool {
        fs::exists(format!("/sys/bus/scsi/devices/{}:0:0:{lun}", self.host)).unwrap_or(false)
    }

    /// Scans one LUN alone. A wider scan would bring back devices that are on their way out.
    pub fn scan(&self, lun: u16) -> Result<()> {
        step(format_args!("scanning LUN {lun} at {}", self.portal));
        fs::write(format!("/sys/class/scsi_host/host{}/scan", self.host), format!("0 0 {lun}"))
            .cannot("scan for the LUN, which needs a privileged plugin and a writable /sys")
    }
}

fn explain(record: &Record<'_>, login: &Login, outcome: &Outcome) -> Error {
    let Record { target, portal, .. } = record;
    let name = Initiator::get().name().unwrap_or_default();
    let mut cause = match outcome.code {
        Some(18 | 20) => {
            error!(Precondition, "iscsid does not answer. On the host, run `systemctl enable --now iscsid`.")
        }
        Some(12) => error!(Precondition, "the kernel has no iSCSI transport. On the host, run `modprobe iscsi_tcp`."),
        Some(13) => error!(Precondition, "the node plugin must run as root."),
        Some(24) if login.has_chap() => {
            error!(
                Unauthenticated,
                "the target refuses the initiator {name} or its CHAP credentials. Compare them with the target's."
            )
        }
        Some(24) => error!(
            Unauthenticated,
            "the target refuses the initiator {name}. Let it in there, or give node.session.auth.username and \
             node.session.auth.password in the volume's secrets or in iscsi.chapFile."
        ),
        Some(5 | 19) => error!(
            Precondition,
            "the login failed. Check the target's name and, for mutual CHAP, node.session.auth.username_in and password_in."
        ),
        _ => error!(Unavailable, "check that this host reaches the portal ({}).", outcome.output),
    };
    if record.is_someone_elses() {
        cause.message += &format!(
            " The host has its own record of this portal, which is used as it is: correct it, or delete it with \
             `iscsiadm -m node -T {target} -p {portal} -o delete`."
        );
    }
    cause.prefixed(format_args!("cannot log in to {target} at {portal}"))
}
