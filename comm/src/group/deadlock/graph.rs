//! The wait-for graph of the ranks whose statuses are known.
//!
//! Statuses are taken at different times, and need not be recent. Of a set of ranks that hold each other up, the first
//! to go on would need a count to rise that only a rank of the set can raise, by going on even earlier.

use std::collections::{BTreeMap, HashMap, HashSet};

use allhands_transports::mix;

use super::status::{Kind, Need, Status, Wait};

#[derive(Clone)]
pub(super) struct Graph<'a>(pub BTreeMap<usize, &'a Status>);

/// The needs of a collective are the same for all of its ranks, and following them once saves a factor of its size.
fn common(need: &Need) -> Option<&Need> {
    matches!(need.kind, Kind::Collective | Kind::Shrink).then_some(need)
}

impl<'a> Graph<'a> {
    /// The ranks of the graph that hold `need` of `waiter` up.
    pub fn blockers(&self, waiter: usize, need: &Need) -> impl Iterator<Item = usize> {
        let status = |rank: usize| self.0.get(&rank).map(|&status| (rank, status));
        let blocks = move |&(peer, seen): &_| {
            status(peer).zip(status(waiter)).is_some_and(|(peer, waiter)| Status::holds_up(peer, waiter, need, seen))
        };
        need.peers().filter(blocks).map(|(peer, _)| peer)
    }

    fn is_blocked(&self, waiter: usize, need: &Need) -> bool {
        match need.kind {
            Kind::AnySender => self.blockers(waiter, need).count() == need.peers().count(),
            _ => self.blockers(waiter, need).next().is_some(),
        }
    }

    /// The largest set of ranks that `qualify` and whose waits can be ended only from within the set.
    fn deadlocked(&self, qualify: impl Fn(&Self, &Status) -> bool) -> Self {
        let mut set = self.clone();
        loop {
            let mut known = HashMap::new();
            let mut is_stuck = |rank: usize, status: &'a Status| {
                let is_blocked = |Wait { need, .. }: &'a Wait| match common(need) {
                    Some(need) => *known.entry(need).or_insert_with(|| set.is_blocked(rank, need)),
                    None => set.is_blocked(rank, need),
                };
                !status.waits.is_empty() && qualify(&set, status) && status.waits.iter().all(is_blocked)
            };
            let stuck = set.0.iter().map(|(&rank, &status)| (rank, status)).filter(|rank| is_stuck(rank.0, rank.1));
            let stuck = Self(stuck.collect());
            if stuck.0.len() == set.0.len() {
                return set;
            }
            set = stuck;
        }
    }

    /// The ranks that are deadlocked unless another thread of theirs makes a call.
    pub fn likely(&self) -> Self {
        self.deadlocked(|_, _| true)
    }

    /// The ranks that are deadlocked whatever their other threads do.
    pub fn certain(&self) -> Self {
        self.deadlocked(|set, status| {
            status.wakers.as_ref().is_some_and(|wakers| wakers.iter().all(|rank| set.0.contains_key(rank)))
        })
    }

    /// The ranks that are deadlocked even if those in `shrink` go on.
    pub fn apart_from_shrink(&self) -> Self {
        self.deadlocked(|_, status| !status.is_shrinking())
    }

    pub fn contains(&self, rank: usize) -> bool {
        self.0.contains_key(&rank)
    }

    /// `start` and the ranks that `next` leads to from it, nearest first, for as long as they are `admitted`.
    fn reach<I: IntoIterator<Item = usize>>(
        &self,
        start: usize,
        next: impl Fn(usize, &'a Need) -> I,
        admitted: impl Fn(usize) -> bool,
    ) -> Vec<usize> {
        let (mut ranks, mut found, mut followed) = (vec![start], HashSet::from([start]), HashSet::new());
        let mut index = 0;
        while let Some(&rank) = ranks.get(index) {
            index += 1;
            for Wait { need, .. } in self.0.get(&rank).iter().flat_map(|&&status| &status.waits) {
                if common(need).is_none_or(|need| followed.insert(need)) {
                    let new: Vec<usize> = next(rank, need).into_iter().filter(|&peer| found.insert(peer)).collect();
                    if !new.iter().copied().all(&admitted) {
                        return ranks;
                    }
                    ranks.extend(new);
                }
            }
        }
        ranks
    }

    /// `rank` and all that hold it up, directly or not.
    pub fn involved(&self, rank: usize) -> Vec<usize> {
        self.reach(rank, |rank, need| self.blockers(rank, need).collect::<Vec<_>>(), |_| true)
    }

    /// The ranks whose statuses `rank` should ask for. It leaves the search to any rank on its way that precedes it.
    ///
    /// So one rank asks for a whole collective. The order is scrambled, so that the searches along a chain of p ranks
    /// take about p log p steps together, whichever way it runs.
    pub fn to_ask(&self, rank: usize) -> Vec<usize> {
        let place = |rank: usize| mix(rank as u64 + 1);
        self.reach(rank, |_, need| need.peers().map(|peer| peer.0), |peer| place(peer) > place(rank)).split_off(1)
    }

    /// The cycle that `rank` is in or waits for, from its lowest rank on. The graph must be deadlocked.
    pub fn cycle(&self, mut rank: usize) -> Vec<(usize, &'a Wait)> {
        let mut path: Vec<(usize, &Wait)> = Vec::new();
        while path.iter().all(|step| step.0 != rank) {
            let wait = &self.0[&rank].waits[0];
            path.push((rank, wait));
            rank = self.blockers(rank, &wait.need).find(|&peer| peer != rank).unwrap_or(rank);
        }
        let mut cycle: Vec<_> = path.into_iter().skip_while(|step| step.0 != rank).collect();
        let lowest = (0..cycle.len()).min_by_key(|&index| cycle[index].0).unwrap_or(0);
        cycle.rotate_left(lowest);
        cycle
    }
}

#[cfg(test)]
mod tests {
    use super::super::status::Counts;
    use super::*;

    fn waiting(kind: Kind, peers: impl IntoIterator<Item = usize>) -> Status {
        let need = Need::new(0, kind, peers.into_iter().map(|peer| (peer, 0)));
        let counts = Counts { collectives: (kind == Kind::Collective).into(), ..Counts::default() };
        let waits = vec![Wait { need, text: String::new() }];
        Status { waits, counts: vec![counts], wakers: Some(Vec::new()), verdict: None }
    }

    fn graph(statuses: &[Status]) -> Graph<'_> {
        Graph(statuses.iter().enumerate().collect())
    }

    fn certain(statuses: &[Status]) -> Vec<usize> {
        graph(statuses).certain().0.into_keys().collect()
    }

    #[test]
    fn an_envelope_on_its_way_is_no_deadlock() {
        let mut ranks = [waiting(Kind::Receive, [1]), waiting(Kind::Receive, [0])];
        assert_eq!(certain(&ranks), [0, 1]);
        ranks[1].counts[0].envelopes.push((0, 1));
        assert_eq!(certain(&ranks), []);
    }

    #[test]
    fn an_envelope_that_a_started_receive_has_yet_to_read_is_no_deadlock() {
        let mut ranks = [waiting(Kind::Send, [1]), waiting(Kind::Collective, 0..2)];
        (ranks[0].counts[0].envelopes, ranks[1].counts[0].taken) = (vec![(1, 1)], vec![(0, 0)]);
        assert_eq!(certain(&ranks), []);
        ranks[1].counts[0].taken = vec![(0, 1)];
        assert_eq!(certain(&ranks), [0, 1]);
    }

    #[test]
    fn a_rank_that_is_through_a_collective_does_not_hold_it_up() {
        let mut ranks = [waiting(Kind::Collective, 0..2), waiting(Kind::Receive, [0])];
        assert_eq!(certain(&ranks), [0, 1]);
        ranks[1].counts[0].collectives = 1;
        assert_eq!(certain(&ranks), []);
    }

    #[test]
    fn one_busy_rank_frees_a_receive_from_any_but_no_other() {
        for (kind, expected) in [(Kind::AnySender, &[][..]), (Kind::Receive, &[0, 1])] {
            assert_eq!(certain(&[waiting(kind, 1..3), waiting(Kind::Receive, [0]), Status::default()]), expected);
        }
    }

    #[test]
    fn long_waits_do_not_ask_all_pairs() {
        const SIZE: usize = 512;
        let barrier = (0..SIZE).map(|_| waiting(Kind::Collective, 0..SIZE)).collect();
        let rising = (0..SIZE).map(|rank| waiting(Kind::Receive, [(rank + 1) % SIZE])).collect();
        let falling = (0..SIZE).map(|rank| waiting(Kind::Receive, [(rank + SIZE - 1) % SIZE])).collect();
        for (statuses, most) in [(barrier, SIZE), (rising, 10 * SIZE), (falling, 10 * SIZE)] {
            let statuses: Vec<Status> = statuses;
            let graph = graph(&statuses);
            let asked: Vec<usize> = (0..SIZE).map(|rank| graph.to_ask(rank).len()).collect();
            assert!(asked.contains(&(SIZE - 1)) && asked.iter().sum::<usize>() <= most);
        }
    }
}
