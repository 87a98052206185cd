//! Passing whole arrays along an axis.

use bytemuck::Pod;

use super::array::View;
use super::copy::{Loop, LoopNest, Overwrite, dense_strides};
use super::{Array, ArrayMut, Grid, agree};
use crate::{Communicator, Result};

/// The loops between a strided array (side 0) and its cells in row-major order, unless it is in that order already.
fn packing<T>(view: &View<'_, T>) -> Option<LoopNest> {
    let (shape, strides) = view.layout.filter(|_| view.len > 0)?;
    let dense = dense_strides(shape);
    let loops = (0..shape.len()).map(|index| Loop { len: shape[index], strides: [strides[index], dense[index]] });
    (strides != dense).then(|| LoopNest::new([0, 0], loops))
}

impl Grid {
    /// Sends `send` to the rank `offset` steps along `axis`, and fills `recv` from the rank as far the other way. It
    /// is collective.
    ///
    /// At the ends of an axis that does not wrap around, `send` goes nowhere or `recv` stays as it is. A rank's two
    /// arrays may differ in length. The cells travel in row-major order.
    #[track_caller]
    pub fn shift<T: Pod>(
        &self,
        axis: usize,
        offset: isize,
        send: &(impl Array<T> + ?Sized),
        recv: &mut (impl ArrayMut<T> + ?Sized),
    ) -> Result<()> {
        let (comm, to, from) = self.agree_on_shift::<T>("the shift", axis, offset)?;
        let (send, recv) = (send.cells(), recv.cells_mut());
        let (pack, unpack) = (packing(&send), packing(&recv).filter(|_| from.is_some()));
        let staging = |nest: &Option<LoopNest>, len| bytemuck::zeroed_vec::<T>(if nest.is_some() { len } else { 0 });
        let (mut packed, mut received) = (staging(&pack, send.len), staging(&unpack, recv.len));
        // SAFETY: each staging buffer has room for its array's cells. An array with no loops is dense, and borrowed
        // as its slice is.
        unsafe {
            pack.iter().for_each(|nest| nest.apply([send.origin, packed.as_mut_ptr()], 0, Overwrite));
            let outgoing = if pack.is_some() { &packed } else { std::slice::from_raw_parts(send.origin, send.len) };
            let is_direct = unpack.is_none() && from.is_some();
            let incoming =
                if is_direct { std::slice::from_raw_parts_mut(recv.origin, recv.len) } else { &mut received };
            comm.send_recv(outgoing, to, incoming, from)?;
            unpack.iter().for_each(|nest| nest.apply([recv.origin, received.as_mut_ptr()], 1, Overwrite));
        }
        Ok(())
    }

    /// Checks that all ranks make the shift called `name`. Returns the communicator, and the ranks to and from.
    #[track_caller]
    pub(crate) fn agree_on_shift<T: 'static>(
        &self,
        name: &str,
        axis: usize,
        offset: isize,
    ) -> Result<(&Communicator, Option<usize>, Option<usize>)> {
        agree::<T>(&self.comm, name, &format_args!("{offset:+} along axis {axis}"), self.check_axes(&[axis]))?;
        Ok((&self.comm, self.rank_at_offset(axis, offset as i128), self.rank_at_offset(axis, -(offset as i128))))
    }
}
