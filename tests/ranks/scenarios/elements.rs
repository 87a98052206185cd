//! Every element type under every reduction that it has.

use std::cmp::Ordering;
use std::fmt::Debug;

use allhands::{Communicator, Complex, Error, Located, Number, Op, bf16, f16, reduce_local};

use crate::case::all_reduce;

/// Longer than a vector block, and not a multiple of it.
const LEN: usize = 85;

/// Reduces `value(rank, index)` and compares with `expected` of each index's values in rank order.
#[track_caller]
pub fn check<T: Number + Debug + Send>(
    comm: &Communicator,
    op: Op,
    value: impl Fn(usize, usize) -> T,
    expected: impl Fn(Vec<T>) -> T,
) {
    let own: Vec<T> = (0..LEN).map(|index| value(comm.rank(), index)).collect();
    let expected: Vec<T> =
        (0..LEN).map(|index| expected((0..comm.size()).map(|rank| value(rank, index)).collect())).collect();
    // Comparing the text makes NaN equal to itself, and the two zeros different.
    assert_eq!(format!("{:?}", all_reduce(comm, &own, op)), format!("{expected:?}"), "{op}");
}

fn fold<T>(combine: impl Fn(T, T) -> T) -> impl Fn(Vec<T>) -> T {
    move |values| values.into_iter().reduce(&combine).unwrap()
}

macro_rules! integers {
    ($comm:ident: $($type:ty)*) => {$({
        // Near both ends of the range, so that sums and products wrap.
        let value = |rank: usize, index: usize| <$type>::MAX.wrapping_add((rank * 5 + index) as $type).wrapping_sub(20);
        check($comm, Op::Sum, value, fold(<$type>::wrapping_add));
        check($comm, Op::Product, value, fold(<$type>::wrapping_mul));
        check($comm, Op::Min, value, fold(<$type>::min));
        check($comm, Op::Max, value, fold(<$type>::max));
        check($comm, Op::BitAnd, value, fold(|a, b| a & b));
        check($comm, Op::BitOr, value, fold(|a, b| a | b));
        check($comm, Op::BitXor, value, fold(|a, b| a ^ b));
        let sparse = |rank: usize, index: usize| if index >> (rank % 4) & 1 == 1 { value(rank, index) | 2 } else { 0 };
        let true_ones = |values: &[$type]| values.iter().filter(|&&value| value != 0).count();
        check($comm, Op::LogicalAnd, sparse, |values| (true_ones(&values) == values.len()).into());
        check($comm, Op::LogicalOr, sparse, |values| (true_ones(&values) > 0).into());
        check($comm, Op::LogicalXor, sparse, |values| (true_ones(&values) % 2 == 1).into());
        // The sum of these overflows the narrow types, but their average must not.
        let mean = |values: Vec<$type>| (values.iter().map(|&v| v as i128).sum::<i128>() / values.len() as i128) as $type;
        check($comm, Op::Average, |rank, index| (80 + (rank + index) % 40) as $type, mean);
        if <$type>::BITS <= 64 {
            check($comm, Op::Average, value, mean);
        }
    })*};
}

/// Values whose sums and products are exact in `f32`, in any grouping, but not in the half types.
fn floats<T: Number + Debug + Send>(comm: &Communicator, narrow: fn(f64) -> T, widen: fn(T) -> f64) {
    let through = |combine: fn(f64, f64) -> f64| {
        move |values: Vec<T>| narrow(values.into_iter().map(widen).reduce(combine).unwrap())
    };
    let value = |rank: usize, index: usize| narrow(if rank == 0 { 2048.0 } else { (index % 3) as f64 - 0.5 });
    check(comm, Op::Sum, value, through(|a, b| a + b));
    check(comm, Op::Product, value, through(|a, b| a * b));
    check(comm, Op::Min, value, through(f64::min));
    check(comm, Op::Max, value, through(f64::max));
    let size = comm.size() as f64;
    check(
        comm,
        Op::Average,
        |rank, index| narrow(size * ((rank + index) % 2) as f64),
        |values| narrow(values.into_iter().map(widen).sum::<f64>() / size),
    );
    let one_nan = |rank: usize, index: usize| narrow(if rank == index % comm.size() { f64::NAN } else { 1.0 });
    for op in [Op::Sum, Op::Min, Op::Max] {
        check(comm, op, one_nan, |_| narrow(f64::NAN));
    }
    first_zero_wins(comm, narrow);
}

/// Each rank in turn has the first zero, and all later ranks have the other zero.
fn first_zero_wins<T: Number + Debug + Send>(comm: &Communicator, narrow: impl Fn(f64) -> T) {
    let (me, size) = (comm.rank(), comm.size());
    let winner = |index: usize| if (index / size).is_multiple_of(2) { 0.0 } else { -0.0 };
    for (op, loser) in [(Op::Min, 1.0), (Op::Max, -1.0)] {
        let value = |rank: usize, index: usize| match rank.cmp(&(index % size)) {
            Ordering::Less => narrow(loser),
            Ordering::Equal => narrow(winner(index)),
            Ordering::Greater => narrow(-winner(index)),
        };
        check(comm, op, value, |values| values.into_iter().find(|value| !is_same(value, &narrow(loser))).unwrap());
        let (own, mut part): (Vec<T>, _) = ((0..size).map(|index| value(me, index)).collect(), [narrow(loser)]);
        comm.reduce_scatter(&own, &mut part, op).unwrap();
        assert!(is_same(&part[0], &narrow(winner(me))), "{op} gives {part:?}");
    }
}

fn is_same<T: Number>(a: &T, b: &T) -> bool {
    bytemuck::bytes_of(a) == bytemuck::bytes_of(b)
}

pub fn all(comm: &Communicator) {
    integers!(comm: u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize);
    floats(comm, f16::from_f64, f16::to_f64);
    floats(comm, bf16::from_f64, bf16::to_f64);
    floats(comm, |value| value as f32, f64::from);
    floats(comm, |value| value, |value| value);

    let complex = |rank: usize, index: usize| Complex::new(1.0 + (index % 2) as f64, 1.0 + (rank % 3) as f64);
    check(comm, Op::Product, complex, fold(|a, b| a * b));
    check(comm, Op::Average, complex, |values| values.iter().sum::<Complex<f64>>() / values.len() as f64);
    check(comm, Op::Sum, |rank, index| Complex::new(rank as f32, index as f32), fold(|a, b| a + b));

    // Locations fall as ranks rise, so that a tie is not simply won by the first rank.
    let located = |rank: usize, index: usize| Located::new(((rank + index) % 3) as f32, 100 - rank);
    let by_value = |sign: i32| {
        move |values: Vec<Located<f32>>| {
            values.into_iter().min_by_key(|v| (sign * v.value() as i32, v.location())).unwrap()
        }
    };
    check(comm, Op::Min, located, by_value(1));
    check(comm, Op::Max, located, by_value(-1));
    first_zero_wins(comm, |value| Located::new(value, 0));

    let refused = comm.all_reduce_one(1.0f32, Op::BitOr).unwrap_err();
    assert!(
        matches!(refused, Error::InvalidArgument { .. })
            && refused.to_string().ends_with("bit_or is not defined for f32")
    );
    odd_elements(comm);
    repeatable_floats(comm);
    let mut accumulator = [10, 20];
    reduce_local(&[1, 2], &mut accumulator, |a: i32, b: i32| a - b).unwrap();
    assert_eq!(accumulator, [9, 18]);
    assert!(reduce_local(&[1], &mut accumulator, Op::Sum).is_err());
}

/// Elements whose size divides no chunk, up to the largest, and of no size.
fn odd_elements(comm: &Communicator) {
    fn sums<const N: usize>(comm: &Communicator, len: usize) {
        let own: Vec<[u8; N]> = (0..len).map(|index| std::array::from_fn(|byte| (index + byte) as u8)).collect();
        let add = |a: [u8; N], b: [u8; N]| std::array::from_fn(|byte| a[byte].wrapping_add(b[byte]));
        let expected: Vec<[u8; N]> =
            own.iter().map(|element| element.map(|byte| byte.wrapping_mul(comm.size() as u8))).collect();
        assert!(all_reduce(comm, &own, add) == expected);
    }
    sums::<3>(comm, 100_003);
    sums::<1000>(comm, 301);
    assert!(comm.all_reduce_one([0u8; 1025], |a: [u8; 1025], _: [u8; 1025]| a).unwrap_err().is_recoverable());
    assert_eq!(comm.all_gather_vec(&[(); 3]).unwrap().len(), 3 * comm.size());
    let reentered = comm.all_reduce_one(0u8, |_: u8, _: u8| comm.barrier().is_err().into()).unwrap();
    assert_eq!(reentered, u8::from(comm.size() > 1));
}

/// Sums that round give the same bits on every rank and every time.
fn repeatable_floats(comm: &Communicator) {
    for len in [5, 90_000] {
        let own: Vec<f32> = (0..len).map(|index| ((index + 7 * comm.rank()) as f32).sin() * 1e3).collect();
        let bits = || bytemuck::cast_vec::<f32, u32>(all_reduce(comm, &own, Op::Sum));
        let first = bits();
        assert!(first == bits() && first == comm.broadcast_vec(&first, 0).unwrap());
    }
}
