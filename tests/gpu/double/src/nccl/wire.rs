//! What NCCL's kernels do. Each message is a file, which the receiver takes away.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::{INVALID_USAGE, arithmetic};
use crate::device::POOL_ACCESS;
use crate::memory::{GARBAGE, bytes};
use crate::{Code, directory, hostname, lock, setting, violation};

pub static FOUND_DUPLICATE: AtomicBool = AtomicBool::new(false);
/// The communicators' ids and the devices of this process's ranks.
static IN_PROCESS: Mutex<Vec<(u64, usize)>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Send(usize),
    Receive(usize),
    Broadcast { root: usize },
    AllGather,
    Reduce { op: u32, root: Option<usize> },
    ReduceScatter { op: u32 },
}

#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub kind: Kind,
    pub source: usize,
    pub target: usize,
    pub count: usize,
    pub data_type: u32,
}

impl Operation {
    /// The bytes that it reads and writes, and the offset of the smaller buffer in the larger if it is in place. None
    /// if an argument is invalid.
    pub fn extent(&self, rank: usize, size: usize) -> Option<(usize, usize, usize)> {
        let len = self.count * arithmetic::size(self.data_type)?;
        let only = |condition| if condition { len } else { 0 };
        match self.kind {
            Kind::Send(peer) | Kind::Receive(peer) | Kind::Broadcast { root: peer } if peer >= size => None,
            Kind::Reduce { root: Some(root), .. } if root >= size => None,
            Kind::Reduce { op: 5.., .. } | Kind::ReduceScatter { op: 5.. } => None,
            Kind::Send(_) => Some((len, 0, 0)),
            Kind::Receive(_) => Some((0, len, 0)),
            Kind::Broadcast { root } => Some((only(root == rank), len, 0)),
            Kind::AllGather => Some((len, size * len, rank * len)),
            Kind::Reduce { root, .. } => Some((len, only(root.is_none_or(|root| root == rank)), 0)),
            Kind::ReduceScatter { .. } => Some((size * len, len, rank * len)),
        }
    }

    /// What both ends must have in common.
    fn terms(&self) -> String {
        let kind =
            if let Kind::Send(_) | Kind::Receive(_) = self.kind { "a send".into() } else { format!("{:?}", self.kind) };
        format!("{kind} of {} elements of type {}\n", self.count, self.data_type)
    }
}

pub struct Wire {
    pub rank: usize,
    pub size: usize,
    id: u64,
    device: usize,
    directory: PathBuf,
    /// How many messages have gone to each rank, and come from it.
    counts: Mutex<Vec<[u64; 2]>>,
    is_closed: AtomicBool,
}

impl Wire {
    pub fn join(id: u64, rank: usize, size: usize, device: usize) -> Self {
        let directory = directory().join(format!("nccl/{id:016x}"));
        std::fs::create_dir_all(&directory).expect("the directory can be made");
        lock(&IN_PROCESS).push((id, device));
        let wire =
            Self { rank, size, id, device, directory, counts: Mutex::new(vec![[0; 2]; size]), is_closed: false.into() };
        wire.put(&format!("rank {rank}"), format!("{} {device}", setting("NCCL_HOSTID", hostname())).as_bytes(), &[]);
        wire
    }

    pub fn have_all_joined(&self) -> Result<bool, Code> {
        let gpu = |rank| std::fs::read(self.directory.join(format!("rank {rank}")));
        match (0..self.size).map(gpu).collect::<Result<BTreeSet<_>, _>>() {
            Ok(gpus) if gpus.len() < self.size => {
                FOUND_DUPLICATE.store(true, Relaxed);
                Err(INVALID_USAGE)
            }
            gpus => Ok(gpus.is_ok()),
        }
    }

    /// NCCL connects each direction of a pair within the first group that uses it, and both ends must be in theirs.
    pub fn are_connected(&self, group: &[Operation]) -> bool {
        let mut all = true;
        for operation in group {
            let (from, to, peer) = match operation.kind {
                Kind::Send(peer) => (self.rank, peer, peer),
                Kind::Receive(peer) => (peer, self.rank, peer),
                _ => continue,
            };
            let name = |end: usize| format!("link {from} to {to} at {end}");
            if !self.directory.join(name(self.rank)).exists() {
                self.put(&name(self.rank), &[], &[]);
            }
            all &= self.directory.join(name(peer)).exists();
        }
        all
    }

    /// Makes the kernels give up. The last rank to close clears up.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
        self.put(&format!("closed {}", self.rank), &[], &[]);
        if (0..self.size).all(|rank| self.directory.join(format!("closed {rank}")).exists()) {
            let _unless_another_did = std::fs::remove_dir_all(&self.directory);
        }
    }

    fn put(&self, name: &str, head: &[u8], body: &[u8]) {
        let (file, draft) = (self.directory.join(name), self.directory.join(format!("{name}.draft")));
        let written = std::fs::write(&draft, [head, body].concat()).and_then(|()| std::fs::rename(draft, file));
        assert!(written.is_ok() || self.is_closed.load(Relaxed), "{written:?}");
    }

    /// Tells whether `is_done` came to hold before an abort.
    pub fn wait_until(&self, mut is_done: impl FnMut() -> bool) -> bool {
        let mut pause = Duration::from_micros(20);
        while !self.is_closed.load(Relaxed) {
            if is_done() {
                return true;
            }
            std::thread::sleep(pause);
            pause = (pause * 5 / 4).min(Duration::from_millis(5));
        }
        false
    }

    /// The name of the next message to or from `peer`.
    fn next(&self, peer: usize, is_send: bool) -> String {
        let count = &mut lock(&self.counts)[peer][usize::from(is_send)];
        *count += 1;
        let (from, to) = if is_send { (self.rank, peer) } else { (peer, self.rank) };
        format!("{from} to {to}, {count}")
    }

    /// Runs all sends and receives at once, and gives what was received. After an abort there is nothing.
    fn exchange(&self, sends: &[(usize, String, &[u8])], receives: &[(usize, String)]) -> Option<Vec<Vec<u8>>> {
        let post = |(to, terms, data): &(usize, String, &[u8])| {
            let name = self.next(*to, true);
            self.put(&name, terms.as_bytes(), data);
            self.directory.join(name)
        };
        let mut sent: Vec<PathBuf> = sends.iter().map(post).collect();
        let names: Vec<PathBuf> =
            receives.iter().map(|(from, _)| self.directory.join(self.next(*from, false))).collect();
        let mut received = vec![None; receives.len()];
        let is_done = || {
            for ((slot, name), (from, terms)) in received.iter_mut().zip(&names).zip(receives) {
                let Some(file) = slot.is_none().then(|| std::fs::read(name).ok()).flatten() else { continue };
                let Some(data) = file.strip_prefix(terms.as_bytes()) else {
                    let theirs = String::from_utf8_lossy(file.split(|&byte| byte == b'\n').next().unwrap_or_default());
                    violation(format!("in NCCL, rank {from} makes {theirs}, but rank {} expects {terms}", self.rank));
                };
                *slot = Some(data.to_vec());
                let _unless_all_have_closed = std::fs::remove_file(name);
            }
            sent.retain(|name| name.exists());
            sent.is_empty() && received.iter().all(Option::is_some)
        };
        self.wait_until(is_done).then(|| received.into_iter().flatten().collect())
    }

    /// The memory that `operation` reads, and that which it writes.
    fn buffers<'a>(&self, operation: &Operation) -> (&'a [u8], &'a mut [u8]) {
        let (source_len, target_len, _) = operation.extent(self.rank, self.size).expect("it has been checked");
        // SAFETY: the buffers are mapped, or else the fault is the finding.
        unsafe { (bytes(operation.source, source_len), bytes(operation.target, target_len)) }
    }

    pub fn spoil_target(&self, operation: &Operation) {
        self.buffers(operation).1.fill(GARBAGE);
    }

    /// Runs a group. One that is aborted leaves garbage in its outputs.
    pub fn run(&self, group: &[Operation]) {
        for &(_, peer) in lock(&IN_PROCESS).iter().filter(|&&(id, peer)| id == self.id && peer != self.device) {
            if !lock(&POOL_ACCESS).contains(&(self.device, peer)) {
                violation(format!("NCCL on device {peer} uses the pool of device {}, which is closed", self.device));
            }
        }
        for operation in group {
            let source = self.buffers(operation).0.to_vec();
            // A target that is also being sent from does not survive.
            self.spoil_target(operation);
            if !matches!(operation.kind, Kind::Send(_) | Kind::Receive(_)) {
                self.collective(operation, &source, self.buffers(operation).1);
            }
        }
        for distance in 0..self.size {
            let (to, from) = ((self.rank + distance) % self.size, (self.rank + self.size - distance) % self.size);
            let all = |kind| group.iter().filter(move |operation| operation.kind == kind);
            let sends: Vec<_> = all(Kind::Send(to)).map(|send| (to, send.terms(), self.buffers(send).0)).collect();
            let receives: Vec<_> = all(Kind::Receive(from)).map(|receive| (from, receive.terms())).collect();
            for (receive, data) in all(Kind::Receive(from)).zip(self.exchange(&sends, &receives).unwrap_or_default()) {
                self.buffers(receive).1.copy_from_slice(&data);
            }
        }
    }

    /// Every rank sends every other its terms, with whatever data that one needs.
    fn collective(&self, operation: &Operation, source: &[u8], target: &mut [u8]) {
        let part = |to: usize| match operation.kind {
            Kind::ReduceScatter { .. } => &source[to * target.len()..][..target.len()],
            Kind::Reduce { root: Some(root), .. } if root != to => &[],
            _ => source,
        };
        let sends: Vec<_> = (0..self.size).map(|to| (to, operation.terms(), part(to))).collect();
        let receives: Vec<_> = (0..self.size).map(|from| (from, operation.terms())).collect();
        let Some(parts) = self.exchange(&sends, &receives) else { return };
        match operation.kind {
            Kind::Reduce { op, .. } | Kind::ReduceScatter { op } => {
                arithmetic::reduce(operation.data_type, op, &parts, target)
            }
            _ => target.copy_from_slice(&parts.concat()),
        }
    }
}
