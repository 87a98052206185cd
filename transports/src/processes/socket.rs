//! Messages with a descriptor attached, over Unix sockets.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags, SocketType,
};

pub(super) const MAX_MESSAGE: usize = 1024;

/// The reading and the writing end of a new inbox.
pub(super) fn inbox() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

pub(super) fn send(socket: &OwnedFd, message: &[u8], file: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    retry_on_intr(|| rustix::net::sendmsg(socket, &[IoSlice::new(message)], &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// The next message, if one has come. A socket that has hung up gives an empty one.
pub(super) fn receive(socket: &OwnedFd) -> io::Result<Option<(Vec<u8>, Option<OwnedFd>)>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut message = vec![0; MAX_MESSAGE];
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    match rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut message)], &mut control, flags) {
        Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
        received => message.truncate(received?.bytes),
    }
    let file = control.drain().find_map(|attached| match attached {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok(Some((message, file)))
}

/// Whether the other end has been closed by all who had it, or shut down.
pub(super) fn has_hung_up(socket: &OwnedFd) -> bool {
    poll(socket, PollFlags::empty(), Duration::ZERO)
}

/// Whether one of `events` or a hang-up happens within `timeout`.
pub(super) fn poll(socket: &OwnedFd, events: PollFlags, timeout: Duration) -> bool {
    rustix::event::poll(&mut [PollFd::new(socket, events)], timeout.try_into().ok().as_ref())
        .is_ok_and(|ready| ready > 0)
}
