//! Log in, scan one LUN, and check each path before anything reads it.

use std::net::SocketAddr;

use uuid::Uuid;

use super::{
    Initiator, Lun, Note,
    multipath::{self, Map},
    record::{Record, usual_interface},
    scsi::{Answer, Block, ScsiPath},
    session::Session,
    settle,
};
use crate::{
    config::Login,
    runtime::{Kind, Result, bail, error},
    transport::host::boot_id,
};

pub struct LunRequest<'a> {
    pub volume: String,
    /// The image and its WWID, if the LUN is the gateway's export of one.
    pub export: Option<(&'a str, &'a str)>,
    pub target: &'a str,
    pub portals: Vec<SocketAddr>,
    pub interface: Option<&'a str>,
    pub number: u16,
    pub login: Login,
    pub read_only: bool,
    /// Refuses a WWID that this volume may not have.
    pub admit: &'a dyn Fn(&str) -> Result<()>,
    /// Whether a device, by name and number, is in the mount table. A bound device node does not show as a claim.
    pub is_mounted: &'a dyn Fn(&str, u64) -> bool,
}

impl LunRequest<'_> {
    /// What a failure leaves is removed by [`Note::detach`].
    pub fn attach(&self) -> Result<Lun> {
        let initiator = Initiator::get();
        initiator.check_can_log_in()?;
        self.clear_earlier_notes()?;
        let _turn = initiator.take_turn(self.target)?;
        let earlier = Note::of(&self.volume);
        let is_repeat = earlier.as_ref().is_some_and(|note| note.wwid.is_some());
        let mut note = earlier.map_or_else(|| self.new_note(), Ok)?;
        if note.read_only && !self.read_only {
            bail!(
                Precondition,
                "{note} is attached read-only on this node, so it cannot also be staged for writing. Stop its readers here first."
            );
        }
        note.save("noting the attachment of")?;

        let wants_all = note.portals.len() > 1 && multipath::is_running();
        let (mut paths, mut failure) = (Vec::new(), None);
        for portal in note.portals.clone() {
            let interface = note.interface.clone();
            match self.reach(&Record { target: self.target, portal, interface: &interface }, &mut note, is_repeat) {
                Ok(path) => paths.push(path),
                Err(error) if matches!(error.kind, Kind::Unavailable | Kind::Unauthenticated | Kind::NotFound) => {
                    tracing::warn!("{error}");
                    failure = failure.or(Some(error));
                    continue;
                }
                Err(error) => return Err(error),
            }
            if !wants_all {
                if note.portals.len() > 1 {
                    tracing::warn!("multipathd does not run on this host, so {note} has one path, through {portal}");
                    self.keep_only(portal, &mut note)?;
                }
                break;
            }
        }
        if paths.is_empty() {
            return Err(failure.unwrap_or_else(|| error!(Invalid, "{note} has no portal")));
        }
        let map = if wants_all { Some(Map::join(&paths)?) } else { paths.iter().find_map(Map::over) };
        note.map = map.map(|map| map.wwid);
        note.save("noting the map of")?;
        let lun = Lun::of(note)
            .ok_or_else(|| error!(Unavailable, "the LUN's device vanished at once. Repeat the request."))?;
        if lun.note.points.is_empty() && self.is_in_use(lun.name()) {
            // Nobody else may have an export, so this is a stale device that someone's rescan has renamed.
            lun.paths.iter().filter(|_| self.export.is_some()).try_for_each(ScsiPath::switch_off)?;
            Note { is_borrowed: true, ..lun.note.clone() }.save("noting the other user of")?;
            bail!(
                Precondition,
                "{lun} is already in use on this host, outside this volume. See `lsblk /dev/{}`.",
                lun.name()
            );
        }
        Ok(lun)
    }

    fn new_note(&self) -> Result<Note> {
        Ok(Note {
            file: format!("{}.json", Uuid::new_v4().simple()),
            boot: boot_id()?,
            volume: self.volume.clone(),
            image: self.export.map(|(image, _)| image.into()),
            wwid: self.export.map(|(_, wwid)| wwid.into()),
            target: self.target.into(),
            portals: self.portals.clone(),
            interface: self.interface.map_or_else(usual_interface, Into::into),
            number: self.number,
            read_only: self.read_only,
            ..Note::default()
        })
    }

    /// Clears what earlier boots left, and this volume's own LUN if it has since become another.
    fn clear_earlier_notes(&self) -> Result<()> {
        for note in Note::stored() {
            let is_same = note.target == self.target
                && note.number == self.number
                && self.export.is_none_or(|(_, wwid)| note.wwid.as_deref() == Some(wwid));
            if !note.is_current() {
                let _ = note.detach().inspect_err(|error| tracing::warn!("{error}"));
            } else if note.volume == self.volume && !is_same {
                if let Some(lun) = Lun::of(note.clone()).filter(|lun| self.is_in_use(lun.name())) {
                    bail!(
                        Precondition,
                        "{lun} is from an earlier attachment of this volume, and is still in use. Stop what uses it on \
                         this node, so that it is unstaged; then it can be staged again."
                    );
                }
                note.detach()?;
            }
        }
        Ok(())
    }

    fn keep_only(&self, portal: SocketAddr, note: &mut Note) -> Result<()> {
        note.records()
            .filter(|record| record.portal != portal)
            .try_for_each(|record| Session::close_if_idle(&record))?;
        note.portals = vec![portal];
        Ok(())
    }

    fn is_in_use(&self, name: &str) -> bool {
        Block::named(name).is_some_and(|block| (self.is_mounted)(name, block.device) || block.stays_claimed())
    }

    /// Returns the path through one portal, known to lead to the note's WWID.
    fn reach(&self, record: &Record<'_>, note: &mut Note, is_repeat: bool) -> Result<ScsiPath> {
        let (session, portal, number) = (Session::open(record, &self.login)?, record.portal, self.number);
        let silent =
            || error!(Unavailable, "{} does not answer at {portal}. See `iscsiadm -m session -P1`.", self.target);
        if !session.is_up() {
            return Err(silent());
        }
        if let Some(found) = session.path(number) {
            let is_sound = match found.ask()? {
                Answer::Silence if !found.is_switched_off() => return Err(silent()),
                Answer::Wwid(wwid) => Some(wwid) == found.remembered_wwid(),
                _ => false,
            };
            if !is_sound {
                self.clear_stale(&found)?;
            } else if !is_repeat && self.export.is_none() {
                note.is_borrowed |= !Session::is_ours(record);
            }
        }
        let is_new = session.path(number).is_none();
        if is_new {
            session.scan(number)?;
        }
        let absent = || {
            let cure = match self.export {
                Some(_) => "The export has been taken back: detach the volume and attach it again",
                None => "Check lun in the volume's context, and the target's list of initiators",
            };
            error!(
                NotFound,
                "{} at {portal} shows no disk as LUN {number} to {}. {cure}.",
                self.target,
                session.initiator()
            )
        };
        // The disk's driver attaches a moment after the scan.
        let path = settle(if session.has_device(number) { 20 } else { 0 }, || session.path(number).ok_or_else(absent))?;
        // And it shows in sysfs before it can be opened, by several round trips to a target that may be busy.
        let answer = settle(if is_new { 20 } else { 0 }, || match path.ask()? {
            Answer::Silence => Err(silent()),
            answer => Ok(answer),
        })?;
        let Answer::Wwid(wwid) = answer else {
            bail!(
                Precondition,
                "LUN {number} of {} gives no WWID, so it cannot be told from another disk.",
                self.target
            )
        };
        let checked = self.check_identity(&wwid, note, portal);
        if checked.is_err() && is_new {
            Map::over(&path).filter(|map| !self.is_in_use(&map.block.name)).iter().try_for_each(Map::remove)?;
            path.delete()?;
        }
        checked?;
        note.wwid = Some(wwid);
        note.save("noting the WWID of").map(|()| path)
    }

    fn check_identity(&self, wwid: &str, note: &Note, portal: SocketAddr) -> Result<()> {
        if let Some(expected) = note.wwid.as_ref().filter(|expected| *expected != wwid) {
            bail!(
                Precondition,
                "LUN {} at {portal} is the disk {wwid}, but {note} is {expected}, so nothing was read or written. {}",
                self.number,
                match self.export {
                    Some(_) => "The export has been taken back: detach the volume and attach it again.",
                    None => "Check that all of its portals belong to one target.",
                }
            );
        }
        (self.admit)(wwid)?;
        match Note::all().iter().find(|other| other.file != note.file && other.wwid.as_deref() == Some(wwid)) {
            Some(other) => bail!(
                Precondition,
                "{note} is already attached on this node, as the volume {:?}. Use that one.",
                other.volume
            ),
            None => Ok(()),
        }
    }

    /// A device that is left from a LUN with the same number would send the old disk's writes to the new one.
    fn clear_stale(&self, path: &ScsiPath) -> Result<()> {
        let (map, top) = (Map::over(path), top_of(path));
        // The map would go on through its other paths.
        map.iter().flat_map(Map::paths).chain([path.clone()]).try_for_each(|path| path.switch_off())?;
        map.iter().try_for_each(Map::stop_waiting)?;
        if self.is_in_use(&top) {
            bail!(
                Precondition,
                "/dev/{top} is left from another disk that was LUN {} of {}, and is still in use. It has been switched \
                 off. Stop what uses it on this node; then this volume can be staged.",
                self.number,
                self.target
            );
        }
        map.iter().try_for_each(Map::remove)?;
        path.delete()
    }
}

fn top_of(path: &ScsiPath) -> String {
    Map::over(path).map_or_else(|| path.block.name.clone(), |map| map.block.name)
}
