//! The order in which qubits join the state. A qubit *joins* when it is first mixed; until then it is |0> and not
//! stored.
//!
//! Each qubit that has not joined halves the cost of every gate, so the order matters most at its end: the last to join
//! should be the one on which the fewest gates depend.

use super::placement::{cones, least_needed};
use super::schedule::Shape;
use crate::bits::{bit, ones};

/// Gates that run this many doublings before the end cost under a thousandth, so the order before that is arbitrary.
const ORDERED: usize = 10;
/// Beyond this many operations, the savings from growing are lost in the total.
const LOOKAHEAD: usize = 1 << 14;

/// The slots of `ops` outside `placed`, in the order in which they should join. Unless `thorough`, that is ascending.
pub(super) fn joining_order(ops: &[Shape], placed: u64, thorough: bool) -> Vec<u32> {
    let mut left = ops.iter().fold(0, |slots, op| slots | op.mixes | op.reads) & !placed;
    let mut latest_first = Vec::new();
    if thorough {
        let fewer = left.count_ones().saturating_sub(1);
        let mut cones = cones(ops.iter().take(LOOKAHEAD), fewer, |op| op.mixes & !placed);
        while left != 0 && (latest_first.len() < ORDERED || cones.len() > 1) {
            let last = least_needed(&cones, left, 0);
            cones.retain(|cone| cone.slots & bit(last) == 0);
            left &= !bit(last);
            latest_first.push(last);
        }
    }
    ones(left).chain(latest_first.into_iter().rev()).collect()
}
