//! A network of Unix sockets that uses only public API, as "Adding a transport" in docs/architecture.md describes.

mod link;
mod node;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;

use allhands::{Builder, Communicator, Result};

use crate::job::eventually;

/// Joins the ranks that meet in `folder`. The launcher only gives them their numbers.
///
/// Unless `hosts` is empty, it has a letter for each rank, and only ranks with the same letter can share memory.
pub fn init(folder: &Path, hosts: &str) -> Result<Communicator> {
    let [rank, size] = ["ALLHANDS_RANK", "ALLHANDS_SIZE"].map(|name| std::env::var(name).unwrap().parse().unwrap());
    if let Some(host) = hosts.chars().nth(rank) {
        enter_host(&folder.join(String::from(host)), hosts.find(host) == Some(rank));
    }
    let network = link::SocketLink::new(node::Node::connect(folder, rank, size).unwrap(), rank, size);
    // SAFETY: the link does what its trait says.
    unsafe { Builder::new().init_over(Box::new(network)) }
}

/// Enters the network namespace at `path`, which the host's first rank makes. Sockets in a folder reach across those,
/// but ranks look for others to share memory with only in their own.
fn enter_host(path: &Path, is_first: bool) {
    if is_first {
        // SAFETY: it touches no memory.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
        return std::os::unix::fs::symlink(format!("/proc/{}/ns/net", std::process::id()), path).unwrap();
    }
    eventually("the host's first rank has started", Duration::from_secs(120), || path.exists());
    // SAFETY: it touches no memory.
    assert_eq!(unsafe { libc::setns(File::open(path).unwrap().as_raw_fd(), libc::CLONE_NEWNET) }, 0);
}
