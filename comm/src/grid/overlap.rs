//! Which boxes of cells one rank has to give another.

use super::sharding::{Extent, Sharding};

/// The cells of a target array that an exchange fills.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fill {
    Shard,
    /// The halo cells that are outside the shard in one dimension only.
    Faces,
    WholeHalo,
}

/// The two *sides* of an exchange, as indices into pairs such as [`Span::starts`].
pub(super) const SOURCE: usize = 0;
pub(super) const TARGET: usize = 1;

/// One dimension of a box of cells that two local arrays have in common.
#[derive(Clone, Copy)]
pub(super) struct Span {
    /// The first local index on each side.
    pub starts: [usize; 2],
    pub len: usize,
    is_halo: bool,
}

/// A box of cells: a span for each dimension.
pub(super) type Cuboid = Vec<Span>;

/// Where the shard `source`, and its periodic images if the dimension wraps around, meet the local array `target`.
fn spans(source: &Extent, target: &Extent, fill: Fill) -> Vec<Span> {
    let [before, after] = if fill == Fill::Shard { [0, 0] } else { target.halo.map(|width| width as isize) };
    let (start, end) = (target.owned.start as isize, target.owned.end as isize);
    let mut spans = Vec::new();
    if source.owned.is_empty() {
        return spans;
    }
    for (wanted, is_halo) in [(start - before..start, true), (start..end, false), (end..end + after, true)] {
        let period = source.period.unwrap_or(0) as isize;
        let wraps = |index: isize| index.checked_div_euclid(period).unwrap_or(0);
        for wrap in wraps(wanted.start)..=wraps(wanted.end - 1) {
            let image = source.owned.start as isize + wrap * period;
            let common = wanted.start.max(image)..wanted.end.min(image + source.owned.len() as isize);
            if !common.is_empty() {
                let starts =
                    [common.start - image + source.halo[0] as isize, common.start - start + target.halo[0] as isize];
                spans.push(Span { starts: starts.map(|start| start as usize), len: common.len(), is_halo });
            }
        }
    }
    spans
}

/// What rank `from` gives rank `to`, in an order that both compute alike. If the array is replicated, a rank takes
/// cells only from the replica that it holds a part of.
pub(super) fn cuboids([source, target]: [&Sharding; 2], from: usize, to: usize, fill: Fill) -> Vec<Cuboid> {
    if source.replica(from) != source.replica(to) {
        return Vec::new();
    }
    let halo_dimensions = |cuboid: &Cuboid| cuboid.iter().filter(|span| span.is_halo).count();
    let mut cuboids = vec![Cuboid::new()];
    for (source, target) in source.extents(from).iter().zip(&target.extents(to)) {
        let spans = spans(source, target, fill);
        let longer = cuboids.iter().flat_map(|cuboid| spans.iter().map(|&span| [&cuboid[..], &[span]].concat()));
        cuboids = longer.filter(|cuboid| fill != Fill::Faces || halo_dimensions(cuboid) <= 1).collect();
    }
    cuboids.retain(|cuboid| fill == Fill::Shard || halo_dimensions(cuboid) > 0);
    cuboids
}

pub(super) fn volume(cuboid: &Cuboid) -> usize {
    cuboid.iter().map(|span| span.len).product()
}
