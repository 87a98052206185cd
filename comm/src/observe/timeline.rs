//! The file of the timeline, which the ranks of one host write together.
//!
//! It is a JSON array with an event on each line. A writer locks it and writes over the closing bracket, so it is whole
//! between any two writes. What a writer left when it was killed is cut off by the next.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use allhands_transports::lock;

const END: &str = "]\n";
/// A rank that is stopped while it writes holds the others up for so many naps, and then only loses them events.
const PATIENCE: u32 = 2000;
const NAP: Duration = Duration::from_micros(500);

/// The first line. Its token tells this job's file from any other of the same name.
fn heading(token: u64) -> String {
    format!("[{{\"ph\":\"M\",\"name\":\"allhands\",\"pid\":1,\"args\":{{\"job\":\"{token:016x}\"}}}}\n")
}

pub(super) struct Timeline {
    file: File,
    /// The last attempt to lock it failed, so the next does not wait.
    is_held_up: bool,
}

impl Timeline {
    /// Starts the file, and gives its token. Later jobs of this process add to it.
    pub fn create(path: &Path) -> io::Result<u64> {
        static BEGUN: Mutex<BTreeMap<PathBuf, u64>> = Mutex::new(BTreeMap::new());
        let mut begun = lock(&BEGUN);
        if let Some(&token) = begun.get(path).filter(|&&token| Self::open(path, token).is_ok()) {
            return Ok(token);
        }
        // Opening a pipe would wait for its reader.
        if path.metadata().is_ok_and(|found| !found.is_file()) {
            return Err(io::Error::other("it is no regular file"));
        }
        let token = RandomState::new().hash_one(path);
        std::fs::write(path, heading(token) + END)?;
        Self::open(path, token)?.append("")?;
        begun.insert(path.into(), token);
        Ok(token)
    }

    pub fn open(path: &Path, token: u64) -> io::Result<Self> {
        let (mut file, heading) = (File::options().read(true).write(true).open(path)?, heading(token));
        let mut found = vec![0; heading.len()];
        file.read_exact(&mut found)?;
        match found == heading.as_bytes() {
            true => Ok(Self { file, is_held_up: false }),
            false => Err(io::Error::other("it is not the file that rank 0 made")),
        }
    }

    pub fn append(&mut self, lines: &str) -> io::Result<()> {
        let mut naps = if std::mem::replace(&mut self.is_held_up, true) { PATIENCE } else { 0 };
        while let Err(error) = self.file.try_lock() {
            if naps == PATIENCE || matches!(error, TryLockError::Error(_)) {
                return Err(error.into());
            }
            std::thread::sleep(NAP);
            naps += 1;
        }
        self.is_held_up = false;
        let written = self.end_of_events().and_then(|end| {
            // On a full disk, there is still room for the bracket.
            self.write_at(end, lines).inspect_err(|_| drop(self.write_at(end, "")))
        });
        self.file.unlock().and(written)
    }

    fn write_at(&mut self, position: u64, lines: &str) -> io::Result<()> {
        self.file.seek(SeekFrom::Start(position))?;
        self.file.write_all([lines, END].concat().as_bytes())?;
        self.file.set_len(position + (lines.len() + END.len()) as u64)
    }

    /// Where the last whole event ends.
    fn end_of_events(&mut self) -> io::Result<u64> {
        let len = self.file.metadata()?.len();
        let mut reach = 64;
        loop {
            let (start, mut tail) = (len.saturating_sub(reach), Vec::new());
            self.file.seek(SeekFrom::Start(start))?;
            self.file.read_to_end(&mut tail)?;
            match tail.windows(2).rposition(|pair| pair == b"}\n") {
                Some(index) => return Ok(start + index as u64 + 2),
                None if start == 0 => return Err(io::Error::other("something else has emptied it")),
                None => reach *= 16,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_an_event_is_cut_off_and_a_held_lock_is_given_up_on() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let token = Timeline::create(file.path()).unwrap();
        let mut timeline = Timeline::open(file.path(), token).unwrap();
        std::fs::write(file.path(), heading(token) + ",{}\n,{\"name\":\"" + &"x".repeat(5000)).unwrap();
        timeline.append(",{\"a\":1}\n").unwrap();
        file.as_file().lock().unwrap();
        assert!(timeline.append(",{}\n").is_err());
        assert_eq!(std::fs::read_to_string(file.path()).unwrap(), heading(token) + ",{}\n,{\"a\":1}\n]\n");
        assert!(Timeline::open(file.path(), token ^ 1).is_err());
    }
}
