//! Bad arguments to raw collectives.

use allhands::raw::{self, Collective, DataType, Input, Layout, Output, Reducer};
use allhands::{Communicator, Op};

/// A collective, the type and the count of its `send` unless it is in place, and the count of its `recv` of `u32`.
type Arguments<'a> = (Collective<'a>, Option<(DataType, usize)>, usize);

/// Only the last rank makes each mistake. All must get an error with the right words, and keep their outputs.
pub fn all(comm: &Communicator) {
    use Collective::*;
    let (size, last) = (comm.size(), comm.size() - 1);
    let attempt = |(collective, send, count): Arguments<'_>| {
        let (source, mut target) =
            (vec![1; send.map_or(0, |(data_type, count)| data_type.size() * count)], vec![7; 4 * count]);
        let input = send.map(|(data_type, _)| Input::new(data_type, &source).unwrap());
        let outcome = raw::collective(comm, collective, input, Output::new(DataType::U32, &mut target).unwrap());
        outcome.inspect_err(|error| assert!(target.iter().all(|&byte| byte == 7), "{error}"))
    };
    let refused = |right: Arguments<'_>, wrong: Arguments<'_>, words: &str| {
        let error = attempt(if comm.rank() == last { wrong } else { right }).expect_err(words);
        assert!(error.is_recoverable() && error.to_string().contains(words), "`{words}` is not in: {error}");
        attempt(right).unwrap();
    };
    let (whole, twos, send) = (2 * size, vec![2; size], |count| Some((DataType::U32, count)));
    let (counted, sum) = (Layout::Counts(&twos), Reducer::new(Op::Sum, DataType::U32));
    let with_last = |start| Vec::from_iter((0..last).map(|rank| 2 * rank).chain([start]));

    for (displacements, is_bad_to_read, words) in [
        (with_last(1), false, "overlap in `"),
        (with_last(whole - 1), true, "but the part of rank"),
        (with_last(usize::MAX), true, "but the part of rank"),
        // Its offset in bytes wraps to that of the right place.
        (with_last((1 << (usize::BITS - 2)) + 2 * last), true, "but the part of rank"),
        (vec![0; size + 1], true, "displacements for `"),
    ] {
        let bad = Layout::Displaced { counts: &twos, displacements: &displacements };
        let both = |make: &dyn for<'a> Fn(Layout<'a>) -> Arguments<'a>| refused(make(counted), make(bad), words);
        both(&|layout| (AllGather(layout), send(2), whole));
        both(&|layout| (AllGather(layout), None, whole));
        both(&|layout| (Gather(layout, last), send(2), whole));
        let all_to_all = |sends, receives| (AllToAll(sends, receives), send(whole), whole);
        refused(all_to_all(counted, counted), all_to_all(counted, bad), words);
        if is_bad_to_read {
            both(&|layout| (Scatter(layout, last), send(whole), 2));
            refused(all_to_all(counted, counted), all_to_all(bad, counted), words);
        }
    }

    let (starts, huge) = (with_last(2 * last), vec![usize::MAX / 2 + 3; size]);
    let displaced = Layout::Displaced { counts: &twos, displacements: &starts };
    let (gather, all_reduce) = ((AllGather(counted), send(2), whole), (AllReduce(sum), send(2), 2));
    let all_to_all = (AllToAll(counted, counted), send(whole), whole);
    refused(gather, (AllGather(Layout::Counts(&huge)), send(2), whole), "expects 92233720368547758");
    refused(gather, (AllGather(Layout::Counts(&[])), send(2), whole), "there are 0 counts");
    refused(gather, (AllGather(Layout::Even), send(2), whole), "all_gather_v at");
    refused(gather, (AllGather(displaced), send(3), whole), "sends 3 × u32");
    refused(gather, (AllGather(counted), Some((DataType::I32, 2)), whole), "`send` holds i32, but `recv` holds u32");
    refused(all_reduce, (AllReduce(sum), Some((DataType::U8, 2)), 2), "`send` holds u8");
    for other in [DataType::F32, DataType::U64, DataType::opaque("u32", 4)] {
        refused(all_reduce, (AllReduce(Reducer::new(Op::Sum, other)), send(2), 2), "made for another type");
    }
    let callback = Reducer::callback(DataType::U32, &|_, _| panic!("a refused call must not reduce"));
    refused(all_reduce, (AllReduce(callback), send(2), 2), "a closure");
    refused((Broadcast(0), None, 2), (Broadcast(0), send(2), 2), "takes one buffer");
    refused((Broadcast(0), None, 2), (Broadcast(usize::MAX), None, 2), "root 1844");
    refused((Gather(counted, 0), send(2), whole), (Gather(counted, 0), None, whole), "only the root can work in place");
    refused((Scatter(Layout::Even, 0), send(whole), 2), (Scatter(Layout::Even, 0), None, whole), "only the root");
    refused(all_to_all, (AllToAll(counted, counted), None, whole), "takes two buffers");
    refused(all_to_all, (AllToAll(counted, Layout::Even), send(whole), whole), "counts for both");
    let reduce_scatter = |layout| (ReduceScatter(sum, layout), send(whole), 2);
    refused(reduce_scatter(counted), reduce_scatter(displaced), "takes no displacements");

    // These are wrong on all ranks alike.
    for (reducer, data_type, words) in [
        (Reducer::new(Op::LogicalOr, DataType::F32), DataType::F32, "logical_or is not defined for f32"),
        (
            Reducer::new(Op::Sum, DataType::opaque("pair", 4)),
            DataType::opaque("pair", 4),
            "sum is not defined for pair",
        ),
    ] {
        let mut data = [7; 4];
        let in_call = raw::collective(comm, Scan(reducer), None, Output::new(data_type, &mut data).unwrap());
        let (operand, accumulator) = (Input::new(data_type, &[1; 4]), Output::new(data_type, &mut data));
        let alone = raw::reduce_local(operand.unwrap(), accumulator.unwrap(), reducer);
        assert!(
            [in_call, alone].map(Result::unwrap_err).iter().all(|error| error.to_string().ends_with(words))
                && data == [7; 4]
        );
    }
}
