//! A short exchange between all pairs of ranks, in which every word is checked.

use allhands::inspect::Setup;
use allhands::{Communicator, Op, Result};
use allhands_transports::mix;

use super::report::{Finding, plural};

/// What a rank sends to all together in the long exchange, and to its neighbour. Libraries turn to CMA, RDMA or another
/// protocol far below that.
const LONG_WORDS: usize = 1 << 17;

/// What `from` sends to `to`.
fn words(from: usize, to: usize, len: usize) -> impl Iterator<Item = u64> {
    let pair = mix(mix(from as u64 + 1) ^ to as u64);
    (0..len as u64).map(move |index| mix(pair ^ index) | 1)
}

/// The first sender whose part of `received` is not what it sends to `to`.
fn first_wrong(mut received: &[u64], to: usize, parts: impl IntoIterator<Item = (usize, usize)>) -> Option<usize> {
    let mut is_wrong = |&(from, len): &(usize, usize)| {
        !received.split_off(..len).is_some_and(|part| part.iter().copied().eq(words(from, to, len)))
    };
    parts.into_iter().find(&mut is_wrong).map(|part| part.0)
}

/// Has every pair exchange short and long data by `all_to_all`, and gives the first rank whose data came wrong.
pub(super) fn all_pairs(comm: &Communicator, all_to_all: impl Fn(&[u64]) -> Result<Vec<u64>>) -> Result<Option<usize>> {
    let (rank, size, mut wrong) = (comm.rank(), comm.size(), None);
    for len in [3, LONG_WORDS.div_ceil(size)] {
        let received = all_to_all(&(0..size).flat_map(|to| words(rank, to, len)).collect::<Vec<_>>())?;
        wrong = wrong.or(first_wrong(&received, rank, (0..size).map(|from| (from, len))));
    }
    Ok(wrong)
}

/// Exchanges host buffers, and gives the first rank whose data came wrong.
pub(super) fn on_the_host(comm: &Communicator) -> Result<Option<usize>> {
    let (rank, size) = (comm.rank(), comm.size());
    let pairs = all_pairs(comm, |send| {
        let mut received = vec![0; send.len()];
        comm.all_to_all(send, &mut received).map(|()| received)
    })?;

    let (next, previous, mut received) = ((rank + 1) % size, (rank + size - 1) % size, vec![0; LONG_WORDS]);
    comm.send_recv(&words(rank, next, LONG_WORDS).collect::<Vec<_>>(), next, &mut received, previous)?;
    let ring = first_wrong(&received, rank, [(previous, LONG_WORDS)]);

    let counts: Vec<usize> = (0..size).map(|from| from % 3 * LONG_WORDS / size + from % 2).collect();
    let mut gathered = vec![0; counts.iter().sum()];
    comm.all_gather_v(&words(rank, size, counts[rank]).collect::<Vec<_>>(), &mut gathered, &counts)?;
    let uneven = first_wrong(&gathered, size, counts.into_iter().enumerate());

    let is_summed = comm.all_reduce_one(rank + 1, Op::Sum)? == size * (size + 1) / 2;
    Ok(pairs.or(ring).or(uneven).or((!is_summed).then_some(rank)))
}

/// The verdict on an exchange in which this rank got `wrong` data. It is collective.
pub(super) fn judge(comm: &Communicator, topic: &str, wrong: Option<usize>) -> Result<Finding> {
    let senders = comm.all_gather_one(wrong.unwrap_or(usize::MAX))?;
    let victims: Vec<usize> = (0..comm.size()).filter(|&rank| senders[rank] != usize::MAX).collect();
    let Some(&first) = victims.first() else {
        let pairs = plural(comm.size() * (comm.size() - 1) / 2, "pair");
        return Ok(Finding::ok(topic, format!("short and long data arrived intact, both ways, in {pairs} of ranks")));
    };
    let name_of_host = |rank: usize| Setup::of(comm).hosts.swap_remove(comm.host_of(rank.min(comm.size() - 1))).0;
    let [to, from] = [first, senders[first]].map(|rank| format!("rank {rank} (host {})", name_of_host(rank)));
    let detail = format!("wrong data arrived, such as on {to} from {from}");
    Ok(Finding { ranks: victims, ..Finding::failed(topic, detail) }
        .advising("do not trust results that take this path."))
}

#[cfg(test)]
mod tests {
    use super::super::report::Status;
    use super::*;

    #[test]
    fn one_wrong_bit_fails_the_exchange_on_all_ranks_and_names_the_pair() {
        allhands::testing::Ranks::threads(3).run(|comm| {
            assert_eq!(judge(comm, "", on_the_host(comm)?)?.status, Status::Ok);
            let wrong = all_pairs(comm, |send| {
                let mut received = vec![0; send.len()];
                comm.all_to_all(send, &mut received)?;
                received[send.len() - 1] ^= u64::from(comm.rank() == 1 && send.len() > 100);
                Ok(received)
            })?;
            let Finding { status, ranks, detail, .. } = judge(comm, "", wrong)?;
            assert!(status == Status::Failed && ranks == [1] && detail.contains("from rank 2"), "{detail}");
            Ok(())
        });
    }
}
