//! An attached LUN: its paths, and the map on top of them.

use super::{
    Initiator, Note,
    multipath::Map,
    scsi::{Answer, Block, ScsiPath},
    session::Session,
};
use crate::runtime::{Result, bail, progress};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lun {
    pub note: Note,
    pub(super) paths: Vec<ScsiPath>,
    pub(super) map: Option<Map>,
    top: Block,
}

impl Lun {
    pub fn all() -> Vec<Self> {
        let notes = Note::all();
        let sessions = if notes.is_empty() { Vec::new() } else { Session::all() };
        notes.into_iter().filter_map(|note| Self::among(note, &sessions)).collect()
    }

    /// `None` if it has no device.
    pub fn of(note: Note) -> Option<Self> {
        Self::among(note, &Session::all())
    }

    fn among(note: Note, sessions: &[Session]) -> Option<Self> {
        let own = note.records().filter_map(|record| sessions.iter().find(|session| session.is_of(&record)));
        let paths: Vec<ScsiPath> = own
            .filter_map(|session| session.path(note.number))
            .filter(|path| note.wwid.is_none() || path.remembered_wwid() == note.wwid)
            .collect();
        let map = paths.iter().find_map(Map::over).or_else(|| Map::with_wwid(note.map.as_ref()?));
        let top = map.as_ref().map(|map| &map.block).or(paths.first().map(|path| &path.block))?.clone();
        Some(Self { note, paths, map, top })
    }

    pub fn name(&self) -> &str {
        &self.top.name
    }

    pub fn device(&self) -> u64 {
        self.top.device
    }

    pub fn size(&self) -> u64 {
        self.top.size()
    }

    /// Returns the paths that answer. Those that lead elsewhere by now are switched off, and once none is left, I/O
    /// no longer waits for one.
    fn verify(&self) -> Result<Vec<&ScsiPath>> {
        progress(format_args!("asking the target about {self}"));
        let (mut good, mut lost) = (Vec::new(), Vec::new());
        for path in &self.paths {
            match path.ask()? {
                Answer::Wwid(wwid) if Some(&wwid) == self.note.wwid.as_ref() => good.push(path),
                Answer::Wwid(_) => path.switch_off().map(|()| lost.push(path))?,
                Answer::Silence if !path.is_switched_off() => {}
                Answer::Silence | Answer::NoSuchLun => lost.push(path),
            }
        }
        if good.is_empty() && !lost.is_empty() {
            // Another target may bring its LUN back, but an export never returns.
            lost.into_iter().filter(|_| self.note.image.is_some()).try_for_each(ScsiPath::switch_off)?;
            self.map.iter().try_for_each(Map::stop_waiting)?;
            bail!(
                Precondition,
                "the target has taken {self} from this node, by an unpublish, a fence or a change there, so it can no \
                 longer read or write. Stop what uses the volume on this node, so that it is unstaged; then it can be \
                 attached again."
            );
        }
        Ok(good)
    }

    /// Fails unless a path leads to the LUN. Says which portals do not.
    pub fn check(&self) -> Result<Option<String>> {
        let (good, portals) = (self.verify()?.len(), self.note.portals.len());
        let advice = "Check this node's network, the target, and `iscsiadm -m session -P1`.";
        if good == 0 {
            bail!(Unavailable, "{self} gets no answer from its target. {advice}");
        }
        Ok((good < portals).then(|| format!("only {good} of the {portals} paths to {self} work. {advice}")))
    }

    /// Takes up the LUN's growth.
    pub fn refresh(&self) -> Result<()> {
        self.check()?;
        let good = self.verify()?;
        good.iter().try_for_each(|path| path.reread_size())?;
        match &self.map {
            Some(map) if good.iter().any(|path| path.block.size() > self.size()) => map.resize(),
            _ => Ok(()),
        }
    }

    fn remove_devices(&self) -> Result<()> {
        // A stage that ended before it learnt the WWID has written nothing, and never saw whose the devices are.
        let is_known = self.note.wwid.is_some();
        if !is_known && self.note.records().any(|record| Session::is_someone_elses(&record)) {
            return Ok(());
        }
        // A lost LUN is removed all the same.
        let is_reachable = is_known && self.verify().is_ok_and(|good| !good.is_empty());
        if is_reachable && !self.note.read_only {
            progress(format_args!("flushing {self}"));
            if let Err(cause) = self.top.open(0)?.sync_all() {
                tracing::warn!("cannot flush {self}: {cause}");
            }
        }
        if self.note.is_borrowed {
            return Ok(());
        }
        self.map.iter().try_for_each(Map::remove)?;
        if let Some(path) = self.paths.iter().find(|path| path.block.stays_claimed()) {
            bail!(
                Precondition,
                "{self} is still in use, so it stays attached. On the node, see `lsblk /dev/{0}` and `grep -l {0} /proc/*/mountinfo`.",
                path.block.name
            );
        }
        self.paths.iter().try_for_each(ScsiPath::delete)
    }
}

impl Note {
    /// Removes the LUN's devices, and then the sessions that only it needed.
    pub fn detach(&self) -> Result<()> {
        let _turn = Initiator::get().take_turn(&self.target)?;
        self.detach_in_turn()
    }

    pub(super) fn detach_in_turn(&self) -> Result<()> {
        let others: Vec<Self> = Self::all().into_iter().filter(|other| other.file != self.file).collect();
        if self.is_current()
            && let Some(lun) = Lun::of(self.clone())
            && !others.iter().cloned().filter_map(Lun::of).any(|other| other.top == lun.top)
        {
            lun.remove_devices()?;
        }
        for record in self.records() {
            // The volume is safe by now, and the next detach from this target tries again.
            if let Err(error) = Session::close_if_idle(&record) {
                tracing::warn!("{error}");
            }
        }
        self.remove()
    }
}

impl std::fmt::Display for Lun {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "/dev/{} ({})", self.name(), self.note)
    }
}
