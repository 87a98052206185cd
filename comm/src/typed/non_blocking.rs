//! The non-blocking form of each collective.

use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use crate::{Communicator, Reduction, Request};

/// Defines `start_x` from `x`. `[…]` holds the arguments that the request owns and gives back.
macro_rules! non_blocking {
    ($($start:ident = $call:ident [$($buffer:ident: $kind:ident: $access:ident::$slice:ident),+] ($($name:ident: $type:ty),*)
        => ($($argument:expr),*);)*) => {$(
        #[doc = concat!("Starts [`", stringify!($call), "`](Self::", stringify!($call), "). See [`Request`].")]
        #[track_caller]
        #[allow(unused_parens, reason = "a lone buffer is not a tuple")]
        pub fn $start<T: Pod, $($kind),+>(&self, $($buffer: $kind),+, $($name: $type),*) -> Request<($($kind),+)>
        where
            $($kind: $access<Target = [T]> + Send + 'static),+
        {
            self.start_task(true, ($($buffer),+), move |comm, ($($buffer),+)| {
                $(let $buffer = $access::$slice($buffer);)+
                comm.$call($($argument),*)
            })
        }
    )*};
}

impl Communicator {
    /// Starts [`barrier`](Self::barrier). See [`Request`].
    #[track_caller]
    pub fn start_barrier(&self) -> Request<()> {
        self.start_task(true, (), |comm, ()| comm.barrier())
    }

    non_blocking! {
        start_broadcast = broadcast [data: D: DerefMut::deref_mut] (root: usize) => (data, root);
        start_all_reduce = all_reduce [send: S: Deref::deref, recv: R: DerefMut::deref_mut]
            (op: impl Reduction<T> + Send + 'static) => (send, recv, op);
        start_all_reduce_in_place = all_reduce_in_place [data: D: DerefMut::deref_mut]
            (op: impl Reduction<T> + Send + 'static) => (data, op);
        start_reduce = reduce [send: S: Deref::deref, recv: R: DerefMut::deref_mut]
            (op: impl Reduction<T> + Send + 'static, root: usize) => (send, recv, op, root);
        start_reduce_scatter = reduce_scatter [send: S: Deref::deref, recv: R: DerefMut::deref_mut]
            (op: impl Reduction<T> + Send + 'static) => (send, recv, op);
        start_reduce_scatter_v = reduce_scatter_v [send: S: Deref::deref, recv: R: DerefMut::deref_mut]
            (counts: Vec<usize>, op: impl Reduction<T> + Send + 'static) => (send, &counts, recv, op);
        start_scan = scan [send: S: Deref::deref, recv: R: DerefMut::deref_mut]
            (op: impl Reduction<T> + Send + 'static) => (send, recv, op);
        start_exclusive_scan = exclusive_scan [send: S: Deref::deref, recv: R: DerefMut::deref_mut]
            (op: impl Reduction<T> + Send + 'static) => (send, recv, op);
        start_all_gather = all_gather [send: S: Deref::deref, recv: R: DerefMut::deref_mut] () => (send, recv);
        start_all_gather_v = all_gather_v [send: S: Deref::deref, recv: R: DerefMut::deref_mut]
            (counts: Vec<usize>) => (send, recv, &counts);
        start_gather = gather [send: S: Deref::deref, recv: R: DerefMut::deref_mut] (root: usize) => (send, recv, root);
        start_gather_v = gather_v [send: S: Deref::deref, recv: R: DerefMut::deref_mut]
            (counts: Vec<usize>, root: usize) => (send, recv, &counts, root);
        start_scatter = scatter [send: S: Deref::deref, recv: R: DerefMut::deref_mut]
            (root: usize) => (send, recv, root);
        start_scatter_v = scatter_v [send: S: Deref::deref, recv: R: DerefMut::deref_mut]
            (counts: Vec<usize>, root: usize) => (send, &counts, recv, root);
        start_all_to_all = all_to_all [send: S: Deref::deref, recv: R: DerefMut::deref_mut] () => (send, recv);
        start_all_to_all_v = all_to_all_v [send: S: Deref::deref, recv: R: DerefMut::deref_mut]
            (send_counts: Vec<usize>, recv_counts: Vec<usize>) => (send, &send_counts, recv, &recv_counts);
    }
}
