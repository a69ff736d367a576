//! Reading one backup, ours or `rbd`'s.

use std::{
    fmt::Display,
    io::{BufRead, BufReader, ErrorKind, Read},
    ops::Range,
};

use super::format::{
    BANNER, CHECKSUM_MARK, CHUNK, DATA, END, FROM, Heading, LONGEST_NAME, MANIFEST_MARK, SIZE, TO, VERSION, ZEROS,
    length,
};
use crate::runtime::{Context, Error, Result, bail, error};

/// librbd counts a request's length in an `int`.
const MOST_ZEROS: u64 = 1 << 30;

pub struct Reader {
    /// Of the file, for messages.
    pub(super) name: String,
    pub(super) heading: Heading,
    input: BufReader<Box<dyn Read>>,
    checksum: crc32fast::Hasher,
    position: u64,
    /// What is left of the current record.
    rest: (u8, Range<u64>),
}

#[derive(Debug, PartialEq)]
pub(super) enum Piece {
    Data(u64, Vec<u8>),
    Zeros(u64, usize),
}

impl Reader {
    /// Reads no further than the heading.
    pub fn open(name: String, input: Box<dyn Read>) -> Result<Self> {
        let (heading, checksum) = Default::default();
        let mut reader =
            Self { name, heading, input: BufReader::new(input), checksum, position: 0, rest: (DATA, 0..0) };
        if reader.array()? != *BANNER {
            bail!(
                Precondition,
                "{} is not a backup from `rbd-csi snapshot export` or `rbd export-diff`. If it is compressed, unpack it first.",
                reader.name
            );
        }
        loop {
            match reader.array()? {
                [FROM] => reader.heading.from = Some(reader.text()?),
                [TO] => match reader.text()? {
                    text if text.starts_with(MANIFEST_MARK) => reader.take_manifest(&text[MANIFEST_MARK.len()..])?,
                    // Otherwise a damaged manifest would pass for a name, and the file for one with no checksum.
                    _ if reader.heading.to.is_some() => return Err(reader.damaged("its manifest has no mark")),
                    text => reader.heading.to = Some(text),
                },
                [SIZE] => {
                    reader.heading.size = reader.number()?;
                    return Ok(reader);
                }
                _ => return Err(reader.damaged("its heading has no size")),
            }
        }
    }

    fn take_manifest(&mut self, json: &str) -> Result<()> {
        let value: serde_json::Value = serde_json::from_str(json).unwrap_or_default();
        if value["version"].as_u64().is_some_and(|version| version > VERSION.into()) {
            bail!(Precondition, "{} is from a newer rbd-csi. Upgrade this one.", self.name);
        }
        self.heading.manifest =
            Some(serde_json::from_value(value).map_err(|_| self.damaged("its manifest is unreadable"))?);
        Ok(())
    }

    /// `None` once the whole stream has proved sound. `buffer` is one that may be used for data.
    pub(super) fn next(&mut self, mut buffer: Vec<u8>) -> Result<Option<Piece>> {
        while self.rest.1.is_empty() {
            let checksum = self.checksum.clone().finalize();
            match self.array()? {
                [tag @ (DATA | ZEROS)] => {
                    let (offset, count) = (self.number()?, self.number()?);
                    let end = offset.checked_add(count).filter(|end| *end <= self.heading.size);
                    self.rest =
                        (tag, offset..end.ok_or_else(|| self.damaged("a record lies beyond the volume's end"))?);
                }
                [TO] => return self.check_trailer(checksum).and_then(|()| self.check_has_ended()).map(|()| None),
                [END] if self.heading.manifest.is_none() => return self.check_has_ended().map(|()| None),
                _ => return Err(self.damaged("a record is of no known kind")),
            }
        }
        let (tag, Range { start, end }) = self.rest.clone();
        let most = if tag == DATA { CHUNK } else { MOST_ZEROS };
        self.rest.1.start = end.min((start / most + 1).saturating_mul(most));
        let count = length(self.rest.1.start - start);
        if tag == ZEROS {
            return Ok(Some(Piece::Zeros(start, count)));
        }
        buffer.resize(count, 0);
        self.fill(&mut buffer).map(|()| Some(Piece::Data(start, buffer)))
    }

    fn check_trailer(&mut self, checksum: u32) -> Result<()> {
        if self.text()? != format!("{CHECKSUM_MARK}{checksum:08x}") {
            return Err(self.damaged("its checksum does not match"));
        }
        if self.array()? != [TO] || Some(self.text()?) != self.heading.to || self.array()? != [END] {
            return Err(self.damaged("it has no end mark"));
        }
        Ok(())
    }

    fn check_has_ended(&mut self) -> Result<()> {
        if !self.input.fill_buf().cannot(format_args!("read {}", self.name))?.is_empty() {
            bail!(Precondition, "{} goes on after its end mark. Give each backup as a file of its own.", self.name);
        }
        Ok(())
    }

    fn damaged(&self, how: impl Display) -> Error {
        error!(
            Precondition,
            "{} is damaged: {how} (seen at byte {}). Use another copy of it.", self.name, self.position
        )
    }

    fn fill(&mut self, buffer: &mut [u8]) -> Result<()> {
        match self.input.read_exact(buffer) {
            Err(cause) if cause.kind() == ErrorKind::UnexpectedEof => bail!(
                Precondition,
                "{} is truncated: it ends after byte {} with no end mark. Copy or export it again.",
                self.name,
                self.position
            ),
            outcome => outcome.cannot(format_args!("read {}", self.name))?,
        }
        self.checksum.update(buffer);
        self.position += buffer.len() as u64;
        Ok(())
    }

    fn array<const LENGTH: usize>(&mut self) -> Result<[u8; LENGTH]> {
        let mut bytes = [0; LENGTH];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn number(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn text(&mut self) -> Result<String> {
        let count = length(u32::from_le_bytes(self.array()?).into());
        if count > LONGEST_NAME {
            return Err(self.damaged("a name is too long"));
        }
        let mut bytes = vec![0; count];
        self.fill(&mut bytes).map(|()| String::from_utf8_lossy(&bytes).into())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use proptest::prelude::*;

    use super::*;
    use crate::backup::{Manifest, comparison::Change, writer::Writer};

    const STORED: &[u8] = b"rbd diff v1\nf\x01\0\0\0at\x6e\0\0\0rbd-csi manifest {\"encryption\":null,\"since\":\"mon\",\
        \"snapshot\":\"tue\",\"taken\":\"1970-01-01T00:00:00Z\",\"version\":1}t\x01\0\0\0bs\0\x01\0\0\0\0\0\0\
        w\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0hiz\x08\0\0\0\0\0\0\0\x04\0\0\0\0\0\0\0t\x16\0\0\0rbd-csi crc32 b2aafbc8t\x01\0\0\0be";

    fn read(stream: &[u8]) -> Result<(Heading, Vec<Piece>)> {
        let mut reader = Reader::open("the file".into(), Box::new(Cursor::new(stream.to_vec())))?;
        let pieces = std::iter::from_fn(|| reader.next(Vec::new()).transpose()).collect::<Result<_>>()?;
        Ok((reader.heading, pieces))
    }

    #[test]
    fn version_1_is_read_and_written_byte_for_byte() {
        let (heading, pieces) = read(STORED).unwrap();
        assert_eq!(pieces, [Piece::Data(1, b"hi".into()), Piece::Zeros(8, 4)]);
        assert!(matches!(&heading.manifest, Some(Manifest { snapshot, .. }) if snapshot == "tue"));
        let mut written = Vec::new();
        let mut writer = Writer::begin(&mut written, &heading).unwrap();
        [Change::Data(1, b"hi"), Change::Zeros(8..12)].iter().for_each(|change| writer.add(change).unwrap());
        writer.end(&heading).unwrap();
        assert_eq!(written, STORED);
    }

    #[test]
    fn every_truncation_is_called_one() {
        for end in 0..STORED.len() {
            assert!(read(&STORED[..end]).unwrap_err().message.contains("the file is truncated"), "{end}");
        }
        assert!(read(&STORED.repeat(2)).unwrap_err().message.contains("goes on after"));
    }

    #[test]
    fn a_file_without_its_checksum_is_refused_whatever_became_of_its_manifest() {
        let find = |mark: &str| STORED.windows(mark.len()).position(|window| window == mark.as_bytes()).unwrap();
        let mut cut = [&STORED[..find(CHECKSUM_MARK) - 5], &[END]].concat();
        assert!(read(&cut).unwrap_err().message.contains("is damaged: a record is of no known kind"));
        cut[find(MANIFEST_MARK)] ^= 1;
        assert!(read(&cut).unwrap_err().message.contains("is damaged: its manifest has no mark"));
    }

    proptest! {
        #![proptest_config(crate::fuzz())]
        #[test]
        fn no_changed_byte_goes_unnoticed(at in 0..STORED.len(), flipped in 1..=u8::MAX) {
            let mut damaged = STORED.to_vec();
            damaged[at] ^= flipped;
            prop_assert!(read(&damaged).is_err());
        }
    }
}
