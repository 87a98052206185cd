//! Exact sums against big integers.

use allhands::exact::{self, Accumulator, Tally};
use num_bigint::BigInt;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::{assert_refused, on_at_least, on_ranks};

/// `value` in units of 2^-1074. Infinity counts as the next power of two, as it does in rounding.
fn units(value: f64) -> BigInt {
    let (field, fraction) = (value.to_bits() >> 52 & 0x7ff, value.to_bits() & ((1 << 52) - 1));
    let magnitude = if field == 0 { BigInt::from(fraction) } else { BigInt::from(fraction | 1 << 52) << (field - 1) };
    if value < 0.0 { -magnitude } else { magnitude }
}

/// The true sum of products, in units of 2^-2148.
fn true_dot(left: &[f64], right: impl IntoIterator<Item = f64>) -> BigInt {
    left.iter().zip(right).map(|(&left, right)| units(left) * units(right)).sum()
}

fn true_sum(values: &[f64]) -> BigInt {
    values.iter().map(|&value| units(value)).sum::<BigInt>() << 1074
}

/// Asserts that no neighbour of each rounding of `sum` is nearer to `truth`, and that a tie went to the even one.
#[track_caller]
fn assert_correct(sum: &Accumulator, truth: &BigInt) {
    let (double, single) = (sum.round::<f64>(), sum.round::<f32>());
    let widen = |value: f32| if value.is_infinite() { 2f64.powi(128).copysign(value.into()) } else { value.into() };
    let roundings = [
        ([double, double.next_down(), double.next_up()], double.to_bits() % 2 == 0),
        ([single, single.next_down(), single.next_up()].map(widen), single.to_bits() % 2 == 0),
    ];
    for (candidates, is_even) in roundings {
        assert!(!candidates[0].is_nan());
        let [own, below, above] = candidates.map(|value| ((units(value) << 1074u32) - truth).into_parts().1);
        assert!([below, above].iter().all(|other| own < *other || (own == *other && is_even)), "{candidates:?}");
    }
}

/// Values with exponent fields from `lowest` over `spread`, with random signs and some zeros.
fn random_values(random: &mut StdRng, len: usize, lowest: u64, spread: u64) -> Vec<f64> {
    let mut value = || match random.random_range(0..20) {
        0 => 0.0,
        _ => f64::from_bits(
            random.random::<u64>() & !(0x7ff << 52) | random.random_range(lowest..=lowest + spread) << 52,
        ),
    };
    (0..len).map(|_| value()).collect()
}

fn sum_of(values: &[impl exact::Float]) -> Accumulator {
    let mut sum = Accumulator::new();
    sum.add_slice(values);
    sum
}

/// Asserts that `sum` holds exactly the sum of `values`, by taking them away one at a time.
#[track_caller]
fn assert_holds(mut sum: Accumulator, values: impl Iterator<Item = f64>) {
    sum.extend(values.map(|value| -value));
    assert_eq!(sum.round::<f64>().to_bits(), 0);
}

fn share<T: Copy>(comm: &allhands::Communicator, values: &[T]) -> Vec<T> {
    // Squares make the shares uneven, and leave some empty.
    let bound = |rank: usize| values.len() * rank.saturating_sub(1).pow(2) / (comm.size() - 1).pow(2).max(1);
    if comm.size() == 1 { values.to_vec() } else { values[bound(comm.rank())..bound(comm.rank() + 1)].to_vec() }
}

#[test]
fn sums_of_every_spread_and_magnitude_are_correctly_rounded() {
    let mut random = StdRng::seed_from_u64(1);
    let edges = (1..=7).flat_map(|slices| 52 * slices - 4..52 * slices + 1);
    for spread in [0, 1, 20, 700, 2046].into_iter().chain(edges) {
        for lowest in [0, 1, (2046 - spread) / 2, 2046u64.saturating_sub(spread + 30), 2046 - spread] {
            let len = [1, 7, 100, 1024, 2500][random.random_range(0..5)];
            let values = random_values(&mut random, len, lowest.min(2046 - spread), spread);
            assert_correct(&sum_of(&values), &true_sum(&values));
            assert_holds(sum_of(&values), values.iter().copied());
            let singles: Vec<f32> =
                values.iter().map(|&value| value as f32).filter(|value| value.is_finite()).collect();
            assert_holds(sum_of(&singles), singles.iter().map(|&value| value.into()));
        }
    }
}

#[test]
fn blocks_full_of_the_largest_slices_and_counters_that_overflow_lose_nothing() {
    for exponent in (0..420).chain([1000]) {
        for sign in [1.0, -1.0] {
            let mut values =
                vec![sign * 2f64.powi(exponent + 1).next_down(); if exponent % 50 == 0 { 9000 } else { 1024 }];
            values.iter_mut().step_by(1024).for_each(|value| *value = 1f64.next_up());
            assert_holds(sum_of(&values), values.iter().copied());
        }
    }
}

#[test]
fn rounding_is_right_at_ties_underflow_and_overflow() {
    let (half, tiny) = (f64::EPSILON / 2.0, f64::from_bits(1));
    let half_of_max = 2f64.powi(970);
    let cases: [(&[f64], f64); 12] = [
        (&[], 0.0),
        (&[-0.0, -0.0], 0.0),
        (&[1.0, half], 1.0),
        (&[1.0, half, tiny], 1f64.next_up()),
        (&[1f64.next_up(), half], 1.0 + 4.0 * half),
        (&[1f64.next_up(), half, -tiny], 1f64.next_up()),
        (&[tiny, tiny, f64::MAX, -f64::MAX], 2.0 * tiny),
        (&[f64::MIN_POSITIVE, -tiny], f64::MIN_POSITIVE.next_down()),
        (&[f64::MAX, f64::MAX, -f64::MAX], f64::MAX),
        (&[f64::MAX, half_of_max], f64::INFINITY),
        (&[f64::MAX, half_of_max, -tiny], f64::MAX),
        (&[1.0, f64::from(f32::EPSILON) / 2.0, tiny], 1.0 + f64::from(f32::EPSILON) / 2.0),
    ];
    for (values, expected) in cases {
        assert_eq!(sum_of(values).round::<f64>().to_bits(), expected.to_bits(), "{values:?}");
        let negated: Vec<f64> = values.iter().map(|value| -value).collect();
        [values, &negated].iter().for_each(|values| assert_correct(&sum_of(values), &true_sum(values)));
    }
}

#[test]
fn infinities_and_nan_give_what_ieee_addition_does() {
    let specials = [0.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
    let same = |a: f64, b: f64| a == b || (a.is_nan() && b.is_nan());
    on_ranks(move |comm| {
        for (first, last) in specials.iter().flat_map(|&first| specials.map(|last| (first, last))) {
            for len in [2, 6000] {
                let mut values = vec![0.0; len];
                (values[0], values[len - 1]) = (first, last);
                let own = share(comm, &values);
                assert!(same(exact::sum(comm, &own)?, first + last));
                assert!(same(exact::dot(comm, &own, &vec![-2.0; own.len()])?, -2.0 * (first + last)));
                assert!(same(exact::dot(comm, &own, &vec![0.0; own.len()])?, 0.0 * first + 0.0 * last));
                let mut tally = Tally::new(2);
                own.iter().for_each(|&value| tally.add(1, value));
                let totals = tally.all_reduce::<f64>(comm)?;
                assert!(totals[0] == 0.0 && same(totals[1], first + last));
            }
        }
        Ok(())
    });
}

#[test]
fn twelve_numbers_sum_to_21_on_any_number_of_ranks() {
    let values = [1e16, 1.0, 1.0, -1e16, 3.0, 1e17, 5.0, -1e17, 7.0, 1e15, 4.0, -1e15];
    on_ranks(move |comm| {
        let own = &values[12 * comm.rank() / comm.size()..12 * (comm.rank() + 1) / comm.size()];
        assert_eq!(exact::sum(comm, own)?, 21.0);
        assert_eq!(exact::sum(comm, &own.iter().map(|&value| value as f32).collect::<Vec<_>>())?, 21.0);
        assert_eq!(sum_of(own).all_reduce(comm)?.round::<f64>(), 21.0);
        Ok(())
    });
}

#[test]
fn dot_products_are_correctly_rounded_even_where_products_underflow_or_overflow() {
    let mut random = StdRng::seed_from_u64(2);
    let ranges = [(1020, 5), (900, 200), (470, 40), (505, 45), (0, 600), (1500, 40), (0, 2046)];
    let cases = ranges.map(|(lowest, spread)| {
        let [mut left, mut right] = [(); 2].map(|()| random_values(&mut random, 1500, lowest, spread));
        // Taking away the rounded products leaves their errors, which a merely accurate sum gets wrong.
        for index in 0..1490 {
            let product = left[index] * right[index];
            left.push(if product.is_finite() { -product } else { -left[index] });
            right.push(if product.is_finite() { 1.0 } else { right[index] });
        }
        left.drain(1490..1500);
        right.drain(1490..1500);
        let mut sum = Accumulator::new();
        left.iter().zip(&right).for_each(|(&left, &right)| sum.add_product(left, right));
        assert_correct(&sum, &true_dot(&left, right.iter().copied()));
        (left, right, sum.round::<f64>())
    });
    on_ranks(move |comm| {
        for (left, right, expected) in &cases {
            assert_eq!(exact::dot(comm, &share(comm, left), &share(comm, right))?.to_bits(), expected.to_bits());
        }
        let (left, right) = ([f32::MAX, 3.0, f32::MAX], [f32::MAX, 0.5, -f32::MAX]);
        assert_eq!(exact::dot(comm, &share(comm, &left), &share(comm, &right))?, 1.5);
        Ok(())
    });
}

#[test]
fn tallies_and_merges_equal_one_accumulator_per_bin() {
    on_ranks(|comm| {
        let mut random = StdRng::seed_from_u64(3);
        for (lowest, spread) in [(1000, 3), (0, 100), (1946, 100), (0, 2046)] {
            let mut scores = random_values(&mut random, 600, lowest, spread);
            scores.sort_by_key(|score| score.abs().to_bits());
            let scores: Vec<(usize, f64)> =
                scores.into_iter().map(|score| (random.random_range(1..7), score)).collect();
            let of_bin = |bin| scores.iter().filter(move |score| score.0 == bin).map(|score| score.1);
            let expected: Vec<f64> = (0..7).map(|bin| of_bin(bin).collect::<Accumulator>().round()).collect();
            let (mut tally, mut other) = (Tally::new(7), Tally::new(7));
            for (bin, score) in share(comm, &scores) {
                if score < 0.0 { &mut tally } else { &mut other }.add(bin, score);
            }
            tally.merge(&other);
            assert_eq!(tally.all_reduce::<f64>(comm)?, expected);
            assert!(comm.size() > 1 || tally.round::<f64>()? == expected);
        }
        assert!(Tally::new(0).all_reduce::<f32>(comm)?.is_empty());
        Ok(())
    });
}

#[test]
fn an_accumulator_can_be_merged_with_itself_again_and_again() {
    let mut sum = sum_of(&[-0.1]);
    (0..900).for_each(|_| sum.merge(&sum.clone()));
    assert_eq!(sum.round::<f64>(), -0.1 * 2f64.powi(900));
}

#[test]
fn mistakes_of_one_rank_are_errors_on_all() {
    on_at_least(2, |comm| {
        let is_odd = comm.rank() == 1;
        assert_refused(
            exact::dot(comm, &[1.0], &[1.0, 2.0][..1 + usize::from(is_odd)]),
            "`right` has 2 elements, but 1",
        );
        assert_refused(
            if is_odd { exact::sum(comm, &[1f32]).map(drop) } else { exact::sum(comm, &[1f64]).map(drop) },
            "f32",
        );
        assert_refused(if is_odd { exact::sum(comm, &[1.0]) } else { exact::dot(comm, &[1.0], &[1.0]) }, "dot product");
        assert_refused(Tally::new(3 + usize::from(is_odd)).all_reduce::<f64>(comm), "4 × f64");
        let mut tally = Tally::new(3);
        tally.add(2 + usize::from(is_odd), 1.0);
        assert_refused(tally.all_reduce::<f64>(comm), "adds to bin 3, but the tally has 3 bins");
        let mut tally = Tally::new(3);
        tally.merge(&Tally::new(2));
        assert_refused(tally.round::<f64>(), "merges 2 bins");
        assert_eq!(exact::sum(comm, &[1.0])?, comm.size() as f64);
        Ok(())
    });
}
