//! The interface that every transport implements.

mod fault;
mod mailbox;
mod round;
mod status;
mod uplink;
mod watch;

pub use {fault::*, mailbox::*, round::*, status::*, uplink::*, watch::*};

/// One rank's end of a group of ranks. Ranks are numbered within the group.
pub trait Link: Send + Sync {
    /// This rank's number.
    fn rank(&self) -> usize;

    /// How many ranks the group has.
    fn size(&self) -> usize;

    /// Runs one round with all other ranks and returns their merged headers. No header counts as agreement.
    ///
    /// Unless the result [agrees](Header::agrees), nothing was written, and the ranks may have passed any spans at
    /// all. Peers do not touch the buffers once this returns, whatever it returns.
    ///
    /// # Safety
    /// If the headers agree, the ranks' rounds fit together: each send is as long as the receive that it meets, folds
    /// have one unit, and the spans and routes are as [`Round`], [`Shape`] and [`Route`] describe them. A rank finds
    /// its peers' data by its own round, and no rank sees enough to check that. So this does not compile:
    ///
    /// ```compile_fail,E0133
    /// use allhands_transports::{Round, Link, Watch};
    ///
    /// fn run(group: &dyn Link, round: &mut Round<'_>, watch: &dyn Watch) {
    ///     let _merged = group.round(round, watch);
    /// }
    /// ```
    unsafe fn round(&self, round: &mut Round<'_>, watch: &dyn Watch) -> Result<Header, Fault>;

    /// The group's point-to-point service. Call this once.
    fn mailbox(&self) -> Box<dyn Mailbox>;

    /// A new id, which this rank contributes to the making of a [subgroup](Self::subgroup).
    fn reserve_id(&self) -> u64;

    /// Makes a group of `members`, each given as its rank here and its [id](Self::reserve_id). Only they call this.
    fn subgroup(&self, members: &[(usize, u64)], watch: &dyn Watch) -> Result<Box<dyn Link>, Fault>;

    /// Marks the group as failed, so that peers stop waiting for this rank. Returns the first fault of any rank.
    fn fail(&self, fault: Fault) -> Fault;

    /// Lets the transport make progress while this rank waits elsewhere. It is an error if the group has failed.
    fn progress(&self) -> Result<(), Fault>;

    /// Tells the others that this rank takes no further part. Dropping the group does so too.
    fn leave(&self);

    /// Whether `rank` is known to have left or died. It may cost a system call.
    fn is_gone(&self, rank: usize) -> bool;

    /// The statuses of the job's ranks, if this transport can reach them all. By default there are none, and a
    /// deadlock ends only with the timeout.
    fn status_board(&self) -> &dyn StatusBoard {
        &()
    }

    /// Tells the whole job which call this rank is waiting in, so that a timeout can report who was where.
    fn announce(&self, text: &str);

    /// How many announcements of `rank` have arrived, and the last of them.
    fn last_announcement(&self, rank: usize) -> (u64, String);

    /// Whether threads other than the one that joined may use the group.
    fn allows_helper_threads(&self) -> bool {
        true
    }

    /// The channel that carries trace output to rank 0 of the job, if this is a network.
    fn uplink(&self) -> Option<std::sync::Arc<dyn Uplink>> {
        None
    }
}

/// Gathers one value from each rank. It serves while a job starts, before there are algorithms.
pub fn all_gather<T: bytemuck::Pod>(group: &dyn Link, own: T, watch: &dyn Watch) -> Result<Vec<T>, Fault> {
    let mut all = vec![own; group.size()];
    let receives: Vec<Span> = (0..all.len()).map(|rank| rank * size_of::<T>()..(rank + 1) * size_of::<T>()).collect();
    let round = &mut Round {
        header: Some(Header { same: size_of::<T>() as u64, sum: 0 }),
        buffers: Buffers::Separate(bytemuck::bytes_of(&own), bytemuck::cast_slice_mut(&mut all)),
        shape: Shape::Broadcast,
        sends: &vec![0..size_of::<T>(); receives.len()],
        receives: &receives,
        fold: None,
        route: Route::STAGED,
    };
    // SAFETY: the route is the same on all ranks, and the spans are disjoint. Ranks that differ in `T` disagree.
    let merged = unsafe { group.round(round, watch) }?;
    if !merged.agrees() {
        return Err(Fault::System("the ranks are at different steps of starting".into()));
    }
    Ok(all)
}
