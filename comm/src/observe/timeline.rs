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
/// A rank that is stopped while it writes holds the others up for so many retries, and then only loses them events.
const MOST_RETRIES: u32 = 2000;
const RETRY_DELAY: Duration = Duration::from_micros(500);

/// The first line. Its token tells this job's file from any other of the same name.
fn heading(token: u64) -> String {
    format!("[{{\"ph\":\"M\",\"name\":\"allhands\",\"pid\":1,\"args\":{{\"job\":\"{token:016x}\"}}}}\n")
}

pub(super) struct Timeline {
    file: File,
    heading: String,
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
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        // A job that still writes to it must not be half way through a write.
        Self { file, heading: heading(token), is_held_up: false }.locked(|new| new.write_at(0, &heading(token)))?;
        begun.insert(path.into(), token);
        Ok(token)
    }

    pub fn open(path: &Path, token: u64) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        let mut timeline = Self { file, heading: heading(token), is_held_up: false };
        timeline.check_heading().map(|()| timeline)
    }

    pub fn append(&mut self, lines: &str) -> io::Result<()> {
        self.locked(|timeline| {
            timeline.check_heading()?;
            let end = timeline.end_of_events()?;
            // On a full disk, there is still room for the bracket.
            timeline.write_at(end, lines).inspect_err(|_| drop(timeline.write_at(end, "")))
        })
    }

    fn check_heading(&mut self) -> io::Result<()> {
        let mut found = Vec::new();
        self.file.rewind()?;
        (&self.file).take(self.heading.len() as u64).read_to_end(&mut found)?;
        match found == self.heading.as_bytes() {
            true => Ok(()),
            false => Err(io::Error::other("it is not the file that rank 0 made; another job may have replaced it")),
        }
    }

    fn locked(&mut self, write: impl FnOnce(&mut Self) -> io::Result<()>) -> io::Result<()> {
        let mut retries = if std::mem::replace(&mut self.is_held_up, true) { MOST_RETRIES } else { 0 };
        while let Err(error) = self.file.try_lock() {
            if retries == MOST_RETRIES || matches!(error, TryLockError::Error(_)) {
                return Err(error.into());
            }
            std::thread::sleep(RETRY_DELAY);
            retries += 1;
        }
        self.is_held_up = false;
        let written = write(self);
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

    #[test]
    fn a_job_writes_nothing_into_the_file_of_a_job_that_has_replaced_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let token = Timeline::create(file.path()).unwrap();
        let mut timeline = Timeline::open(file.path(), token).unwrap();
        let theirs = heading(token ^ 1) + END;
        std::fs::write(&file, &theirs).unwrap();
        assert!(timeline.append(",{}\n").unwrap_err().to_string().contains("another job"));
        assert_eq!(std::fs::read_to_string(&file).unwrap(), theirs);
    }
}
