//! The raw API, as a front for another language uses it.

pub mod collectives;
pub mod front;
pub mod mistakes;

use allhands::raw::{self, Collective, DataType, Input, Layout, Output, Reducer};
use allhands::{Communicator, Complex, Error, Located, Message, Number, Op, Pod, bf16, f16};

/// Bytes of a part: empty, beside the flag, in one slot, and several chunks with a ragged end.
const LENS: [usize; 7] = [0, 1, 1, 24, 24, 5000, 150_001];

pub fn all(comm: &Communicator) {
    collectives::in_host_memory(comm, &LENS, comm.size() as u64);
    predefined_types(comm);
    raw_calls_meet_typed_ones(comm);
    messages(comm);
}

/// Many calls that are short enough to be quick on any path.
pub fn short(comm: &Communicator, seed: u64) {
    collectives::in_host_memory(comm, &[[1, 24, 300, 40_000]; 3].concat(), seed);
}

/// With parts that are longer than a segment of any algorithm.
pub fn long(comm: &Communicator) {
    collectives::in_host_memory(comm, &[1_100_003], 0);
}

fn input<T: Pod>(data: &[T]) -> Input<'_> {
    Input::new(DataType::of::<T>(), bytemuck::cast_slice(data)).unwrap()
}

fn output<T: Pod>(data: &mut [T]) -> Output<'_> {
    Output::new(DataType::of::<T>(), bytemuck::cast_slice_mut(data)).unwrap()
}

/// Each id stands for its type for good, and picks that type's arithmetic.
fn predefined_types(comm: &Communicator) {
    /// Reduces `last` from the last rank and `rest` from the others with an `op` under which `last` wins.
    fn check<T: Number>(comm: &Communicator, (id, name): (u64, &str), op: Op, [rest, last]: [T; 2]) {
        let data_type = DataType::from_id(id).unwrap();
        assert_eq!((data_type, data_type.name(), data_type.size()), (DataType::of::<T>(), name, size_of::<T>()));
        let (reducer, mut data) =
            (Reducer::new(op, data_type), [if comm.rank() + 1 == comm.size() { last } else { rest }]);
        raw::collective(comm, Collective::AllReduce(reducer), None, output(&mut data)).unwrap();
        let mut accumulator = [rest];
        raw::reduce_local(input(&[last]), output(&mut accumulator), reducer).unwrap();
        assert!(
            [data, accumulator].iter().all(|[result]| bytemuck::bytes_of(result) == bytemuck::bytes_of(&last)),
            "{name}"
        );
    }
    // As bits, the order of each pair is the opposite for the other signedness, and for an integer in place of a float.
    macro_rules! integers {
        ($($id:literal $type:ty),*) => { $(check(comm, ($id, stringify!($type)), Op::Max, [<$type>::MIN | 1, <$type>::MAX]);)* };
    }
    integers!(1 u8, 2 u16, 3 u32, 4 u64, 5 u128, 6 usize, 7 i8, 8 i16, 9 i32, 10 i64, 11 i128, 12 isize);
    check(comm, (13, "f16"), Op::Product, [1.0, 3.0].map(f16::from_f32));
    check(comm, (14, "bf16"), Op::Product, [1.0, 3.0].map(bf16::from_f32));
    check(comm, (15, "f32"), Op::Product, [1f32, 3.0]);
    check(comm, (16, "f64"), Op::Product, [1f64, 3.0]);
    check(comm, (17, "Complex<f32>"), Op::Product, [Complex::ONE, Complex::new(2f32, 3.0)]);
    check(comm, (18, "Complex<f64>"), Op::Product, [Complex::ONE, Complex::new(2f64, 3.0)]);
    check(comm, (19, "Located<i32>"), Op::Min, [-1i32, -2].map(|value| Located::new(value, 7)));
    check(comm, (20, "Located<i64>"), Op::Min, [-1i64, -2].map(|value| Located::new(value, 7)));
    check(comm, (21, "Located<f32>"), Op::Min, [-1f32, -2.0].map(|value| Located::new(value, 7)));
    check(comm, (22, "Located<f64>"), Op::Min, [-1f64, -2.0].map(|value| Located::new(value, 7)));
    assert!(DataType::PREDEFINED.iter().map(|known| known.id()).eq(1..=22) && DataType::from_id(0).is_none());

    let opaque =
        [("pair", 8), ("pair", 16), ("riap", 8), ("u64", 8)].map(|(name, size)| DataType::opaque(name, size).id());
    assert!(opaque.iter().all(|id| *id > 22 && opaque.iter().filter(|other| *other == id).count() == 1));
    assert!(Input::new(DataType::U32, &[0; 7]).is_none() && Input::new(DataType::opaque("unit", 0), &[]).is_none());
}

/// Even ranks make typed calls, and odd ranks raw ones.
fn raw_calls_meet_typed_ones(comm: &Communicator) {
    let (rank, size, is_typed) = (comm.rank(), comm.size(), comm.rank().is_multiple_of(2));
    let (counts, reversed) = (vec![1; size], Vec::from_iter((0..size).rev()));
    let (own, mut all) = ([[rank as u16; 3]], vec![[0; 3]; size]);
    if is_typed {
        comm.all_gather_v(&own, &mut all, &counts).unwrap();
    } else {
        let layout = Layout::Displaced { counts: &counts, displacements: &reversed };
        raw::collective(comm, Collective::AllGather(layout), Some(input(&own)), output(&mut all)).unwrap();
        all.reverse();
    }
    assert!(all.into_iter().eq((0..size).map(|rank| [rank as u16; 3])));

    let mut data = [rank as u8 + 1];
    let subtract = |left: &mut [u8], right: &[u8]| left[0] = left[0].wrapping_sub(right[0]);
    match is_typed {
        true => comm.all_reduce_in_place(&mut data, u8::wrapping_sub),
        false => raw::collective(
            comm,
            Collective::AllReduce(Reducer::callback(DataType::U8, &subtract)),
            None,
            output(&mut data),
        ),
    }
    .unwrap();
    assert_eq!(data, [(1..=size as u8).reduce(u8::wrapping_sub).unwrap()]);
}

fn messages(comm: &Communicator) {
    let (rank, size) = (comm.rank(), comm.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    for len in [0, 3, 100_001] {
        let list = |from: usize| Vec::from_iter((0..len).map(|index| (index + from) as u32));
        let (own, expected) = (list(rank), list(previous));
        let sends = [1, 2, 3].map(|tag| comm.start_send(own.clone(), next, tag));
        let mut bytes = vec![0; 4 * len + 5];
        let unaligned = Output::new(DataType::U32, &mut bytes[1..]).unwrap();
        assert_eq!(raw::recv_at_most(comm, unaligned, previous, 1).unwrap(), len);
        assert!(bytes[1..] == [bytemuck::cast_slice(&expected), &[0; 4]].concat());

        let mut received = Vec::<u32>::new();
        let sender = raw::recv_any(comm, DataType::U32, None, 2, |count| {
            received.resize(count, 0);
            output(&mut received)
        });
        assert!(sender == Ok(previous) && received == expected);

        // A buffer that is not the one that was asked for is an error at both ends.
        let mut too_long = vec![0u32; len + 1];
        let refused = raw::recv_any(comm, DataType::U32, Some(previous), 3, |_| output(&mut too_long));
        assert!(matches!(refused, Err(Error::Mismatch { .. })) && too_long.iter().all(|&element| element == 0));
        assert_eq!(sends.map(|send| send.wait().is_ok()), [true, true, false]);

        received.fill(0);
        let mut messages =
            [Message::send_raw(input(&own), next, 4), Message::recv_raw(output(&mut received), previous, 4)];
        comm.exchange(&mut messages).unwrap();
        assert!(received == expected);
    }
}
