//! Point-to-point calls with device buffers.

use allhands::cudarc::driver::CudaSlice;
use allhands::{Communicator, Disagreement, Error, Message, gpu};

use crate::case::inputs;
use crate::device::{self, OnGpu};

pub fn all(comm: &Communicator) {
    let (rank, size) = (comm.rank(), comm.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    for len in [0, 3, 1000, 700_001] {
        // Rank 0 sends nothing the second time, and the third time the ring is a line.
        let sent = |rank: usize, round| inputs(rank, if (rank, round) == (0, 1) { 0 } else { len });
        for round in 0..3 {
            let (to, from) = if round == 2 {
                ((next > rank).then_some(next), rank.checked_sub(1))
            } else {
                (Some(next), Some(previous))
            };
            let expected = from.map_or(vec![0; len], |from| sent(from, round));
            let mut recv = vec![0; expected.len()];
            device::call(comm, &sent(rank, round), &mut recv, false, move |comm, send, recv| {
                comm.send_recv(send, to, recv, from)
            })
            .unwrap();
            assert!(recv == expected, "{len} elements in round {round}");
        }
    }
    if size > 1 && rank < 2 {
        tags_in_any_order(comm);
    }
    if size > 2 && rank < 3 {
        passed_on_within_one_call(comm);
    }
    comm.barrier().unwrap();
}

/// One end has all messages in one call, among them one in host memory. The other takes them in another order.
fn tags_in_any_order(comm: &Communicator) {
    const TAGS: [u32; 4] = [0, 1, 1, 2];
    let (peer, stream) = (1 - comm.rank(), gpu::context(comm).unwrap().new_stream().unwrap());
    for (sender, at_once) in [(0, [true, false]), (1, [true, false]), (0, [true, true])] {
        let is_sender = comm.rank() == sender;
        let start = |number| if is_sender { inputs(number, 20_000) } else { vec![0; 20_000] };
        let mut buffers: Vec<CudaSlice<u32>> =
            (0..4).map(|number| stream.clone_htod(&start(number)).unwrap()).collect();
        let mut on_host = start(4);
        let mut messages: Vec<Option<Message<'_>>> = (buffers.iter_mut().zip(TAGS))
            .map(|(data, tag)| if is_sender { Message::send(data, peer, tag) } else { Message::recv(data, peer, tag) })
            .chain([if is_sender { Message::send(&on_host, peer, 1) } else { Message::recv(&mut on_host, peer, 1) }])
            .map(Some)
            .collect();
        let order = if comm.rank() == 0 { [0, 1, 2, 3, 4] } else { [3, 1, 0, 2, 4] };
        let messages = order.map(|number| messages[number].take().unwrap());
        match at_once[comm.rank()] {
            true => comm.exchange(messages).unwrap(),
            false => messages.into_iter().for_each(|message| comm.exchange([message]).unwrap()),
        }
        gpu::wait(comm, &stream).unwrap();
        assert!(on_host == inputs(4, 20_000));
        assert!((0..4).all(|number| stream.clone_dtoh(&buffers[number]).unwrap() == inputs(number, 20_000)));
    }
    let mut room = OnGpu::new(&[0u8; 8]);
    if comm.rank() == 0 {
        comm.send(&OnGpu::new(&[7u8; 5]).view(), 1, 3).unwrap();
    } else {
        assert_eq!(room.with_mut(|room| comm.recv_at_most(room, 0, 3)).unwrap(), 5);
        assert_eq!(room.fetch(comm).unwrap(), [7, 7, 7, 7, 7, 0, 0, 0]);
    }
}

/// Rank 0 gets its own message back, so its send must end before its receive has met a peer.
fn passed_on_within_one_call(comm: &Communicator) {
    let (rank, mut data) = (comm.rank(), OnGpu::new(&[0u32; 9000]));
    if rank == 0 {
        data.with_mut(|data| comm.send_recv(&OnGpu::new(&inputs(0, 9000)).view(), 1, data, 2)).unwrap();
    } else {
        data.with_mut(|data| comm.recv(data, rank - 1, 0)).unwrap();
        comm.send(&data.view(), (rank + 1) % 3, 0).unwrap();
    }
    assert!(data.fetch(comm).unwrap() == inputs(0, 9000));
}

/// Ranks 0 and 1 exchange messages, of which only that from rank 1 fits.
pub fn mistakes(comm: &Communicator) {
    let Some(peer) = 1usize.checked_sub(comm.rank()) else { return };
    for (sent, expected) in [(5, 4), (0, 1), (1, 0), (200_001, 200_000)] {
        let (send, mut recv) =
            if peer == 1 { (inputs(0, sent), vec![0; 9]) } else { (inputs(1, 9), vec![0; expected]) };
        let outcome =
            device::call(comm, &send, &mut recv, false, move |comm, send, recv| comm.send_recv(send, peer, recv, peer));
        let text = outcome.unwrap_err().to_string();
        assert!(text.ends_with(&format!("sends {sent} × u32, but rank 1 expects {expected} from it")), "{text}");
        assert!(recv == if peer == 1 { inputs(1, 9) } else { vec![0; expected] });
    }
    let data = OnGpu::new(&[1u8]);
    let error = if peer == 1 { comm.send(&data.view(), 1, 0) } else { comm.recv(&mut [0u8], 0, 0) }.unwrap_err();
    assert!(matches!(error, Error::Mismatch { what: Disagreement::Memory, .. }), "{error}");
    assert!(error.to_string().ends_with("sends device memory, but rank 1 expects host memory from it"), "{error}");

    let mut slice = gpu::context(comm).unwrap().new_stream().unwrap().alloc_zeros::<u8>(1).unwrap();
    let error = match peer {
        1 => comm.start_exchange(slice, |slice| vec![Message::send(slice, 1, 0)]).wait().map(drop).map_err(Error::from),
        _ => comm.recv(&mut slice, 0, 0),
    };
    assert!(matches!(error, Err(Error::InvalidArgument { rank: 0, .. })), "{error:?}");
}
