//! The one loop over a box of cells in two strided arrays.

use bytemuck::Pod;

/// A run of this many bytes is packed with non-temporal stores. Its array is too large to leave the slot in cache
/// between exchanges, so ordinary stores would first fetch each line from memory or from the peer.
const BYPASS_CACHE_FROM: usize = 1 << 20;

/// The strides of a row-major array, in elements.
pub(super) fn dense_strides(shape: &[usize]) -> Vec<isize> {
    let mut strides = vec![1; shape.len()];
    for dimension in (1..shape.len()).rev() {
        strides[dimension - 1] = strides[dimension] * shape[dimension] as isize;
    }
    strides
}

/// What is done with the cells of a box.
pub(super) trait Action<T>: Copy {
    /// # Safety
    /// Both pointers are valid for `len` elements, aligned or not, which do not overlap.
    unsafe fn apply(self, from: *const T, to: *mut T, len: usize);
}

#[derive(Clone, Copy)]
pub(super) struct Overwrite;

/// Overwrites memory that another rank reads next.
#[derive(Clone, Copy)]
pub(super) struct Pack;

/// Calls a function with each value that is read and the cell that it is meant for, which may be unaligned.
#[derive(Clone, Copy)]
pub(super) struct Each<F>(pub F);

/// Zeroes the target and reads nothing.
#[derive(Clone, Copy)]
pub(super) struct Clear;

impl<T: Pod> Action<T> for Overwrite {
    #[inline(always)]
    unsafe fn apply(self, from: *const T, to: *mut T, len: usize) {
        // SAFETY: the caller vouches for both sides.
        unsafe { to.cast::<u8>().copy_from_nonoverlapping(from.cast(), len * size_of::<T>()) }
    }
}

impl<T: Pod> Action<T> for Pack {
    #[inline(always)]
    unsafe fn apply(self, from: *const T, to: *mut T, len: usize) {
        let bytes = len * size_of::<T>();
        // SAFETY: the caller vouches for both sides.
        unsafe { allhands_transports::copy(from.cast(), to.cast(), bytes, bytes >= BYPASS_CACHE_FROM) }
    }
}

impl<T: Pod, F: Fn(T, *mut T) + Copy> Action<T> for Each<F> {
    #[inline(always)]
    unsafe fn apply(self, from: *const T, to: *mut T, len: usize) {
        for index in 0..len {
            // SAFETY: the caller vouches for both sides.
            unsafe { self.0(from.add(index).read_unaligned(), to.add(index)) }
        }
    }
}

impl<T: Pod> Action<T> for Clear {
    #[inline(always)]
    unsafe fn apply(self, _: *const T, to: *mut T, len: usize) {
        // SAFETY: the caller vouches for the target, and zeros are a valid `T`.
        unsafe { to.cast::<u8>().write_bytes(0, len * size_of::<T>()) }
    }
}

/// One loop: its length, and its step on each side in elements.
#[derive(Clone, Copy)]
pub(super) struct Loop {
    pub len: usize,
    pub strides: [isize; 2],
}

/// A box as nested loops around a *run* of elements that are adjacent on both sides.
pub(super) struct LoopNest {
    offsets: [isize; 2],
    /// From the outside in. There is at least one.
    loops: Vec<Loop>,
    run: usize,
}

impl LoopNest {
    /// Orders the loops of a box by stride, and fuses an outer loop that goes on where its inner one ends.
    pub fn new(offsets: [isize; 2], loops: impl Iterator<Item = Loop>) -> Self {
        let mut loops: Vec<Loop> = loops.filter(|dimension| dimension.len != 1).collect();
        loops.sort_by_key(|Loop { strides, .. }| strides[0].unsigned_abs() + strides[1].unsigned_abs());
        loops.insert(0, Loop { len: 1, strides: [1, 1] });
        loops.dedup_by(|outer, inner| {
            let continues = outer.strides == inner.strides.map(|stride| stride * inner.len as isize);
            inner.len *= if continues { outer.len } else { 1 };
            continues
        });
        let run = loops.remove(0).len;
        loops.reverse();
        if loops.is_empty() {
            loops.push(Loop { len: 1, strides: [0, 0] });
        }
        Self { offsets, loops, run }
    }

    /// Applies `action` from the array of side `reading` to the other.
    ///
    /// # Safety
    /// Each pointer is the origin of an array that holds its side of the box. The one that is not read is writable,
    /// and no cell is on both sides.
    #[inline]
    pub unsafe fn apply<T>(&self, origins: [*mut T; 2], reading: usize, action: impl Action<T>) {
        let [from, to] = [reading, 1 - reading].map(|side| origins[side].wrapping_offset(self.offsets[side]));
        // SAFETY: the caller vouches for the box, and the walk passes the start of each of its runs. A call of
        // `memcpy` would cost more than moving the narrow runs of a halo in the last dimension.
        unsafe {
            match self.run {
                1 => walk(&self.loops, reading, from, to, &|from, to| action.apply(from, to, 1)),
                2 => walk(&self.loops, reading, from, to, &|from, to| action.apply(from, to, 2)),
                3 => walk(&self.loops, reading, from, to, &|from, to| action.apply(from, to, 3)),
                4 => walk(&self.loops, reading, from, to, &|from, to| action.apply(from, to, 4)),
                run => walk(&self.loops, reading, from, to, &|from, to| action.apply(from, to, run)),
            }
        }
    }
}

fn walk<T>(loops: &[Loop], reading: usize, from: *const T, to: *mut T, visit: &impl Fn(*const T, *mut T)) {
    let (Loop { len, strides }, inner) = (loops[0], &loops[1..]);
    let (from_stride, to_stride) = (strides[reading], strides[1 - reading]);
    let steps =
        (0..len as isize).map(|step| (from.wrapping_offset(step * from_stride), to.wrapping_offset(step * to_stride)));
    if inner.is_empty() {
        steps.for_each(|(from, to)| visit(from, to));
    } else {
        steps.for_each(|(from, to)| walk(inner, reading, from, to, visit));
    }
}
