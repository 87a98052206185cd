//! Serde values of every shape.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::CString;
use std::fmt::Debug;
use std::net::IpAddr;

use allhands::{Communicator, Error};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Unit;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Newtype(Option<Unit>);

/// Defines an enum with each kind of variant, in one of serde's representations.
macro_rules! variants {
    ($name:ident $($attribute:meta)?) => {
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        $(#[$attribute])?
        enum $name {
            Unit,
            Struct { limit: Option<Option<u8>>, host: IpAddr, inner: Vec<Result<(), (u8, char)>> },
            Tuple(i8, Option<()>),
            Newtype(Vec<String>),
        }

        impl $name {
            fn all() -> Vec<Self> {
                let with_fields =
                    Self::Struct { limit: Some(None), host: [127, 0, 0, 1].into(), inner: vec![Ok(()), Err((1, 'é'))] };
                vec![Self::Unit, with_fields, Self::Tuple(-1, Some(())), Self::Newtype(vec!["\0".into()])]
            }
        }
    };
}
variants!(External);
variants!(Adjacent serde(tag = "kind", content = "content"));
variants!(Untagged serde(untagged));

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Internal {
    Settings {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        skipped: Option<u8>,
        #[serde(flatten)]
        rest: BTreeMap<String, External>,
    },
}

#[track_caller]
fn comes_back<T: Clone + Debug + PartialEq + Serialize + DeserializeOwned>(comm: &Communicator, value: T) {
    assert_eq!(comm.broadcast_value(Some(&value), 0).unwrap(), value);
    assert_eq!(comm.all_gather_values(&value).unwrap(), vec![value; comm.size()]);
}

/// Only the last rank gives `value`, and only rank 0 gathers it, but all must get the error.
#[track_caller]
fn is_refused<T: Debug + Serialize + DeserializeOwned>(comm: &Communicator, value: T, words: &str) {
    let last = comm.size() - 1;
    let own = (comm.rank() == last).then_some(value);
    for error in [
        comm.broadcast_value(Some(&own), last).unwrap_err(),
        comm.all_gather_values(&own).unwrap_err(),
        comm.gather_values(&own, 0).unwrap_err(),
    ] {
        assert!(matches!(error, Error::InvalidArgument { .. }) && error.to_string().contains(words), "{error}");
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Either<A, B> {
    First(A),
    Second(B),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Flat<T> {
    #[serde(flatten)]
    inner: T,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Tagged<T> {
    Only { value: T },
}

fn no_untagged_enum_changes_its_variant(comm: &Communicator) {
    use Either::{First, Second};
    const CHANGED: &str = "it would come back changed";
    #[derive(Debug, Serialize, Deserialize)]
    struct Feet(f64);
    #[derive(Debug, Serialize, Deserialize)]
    struct Metres(f64);
    #[derive(Debug, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Point {
        Plane { x: u8 },
        Space { x: u8, z: u8 },
    }
    is_refused(comm, Second::<f64, i64>((1 << 60) + 1), CHANGED);
    is_refused(comm, Second::<f32, i64>(3), CHANGED);
    is_refused(comm, Second::<u8, u64>(3), CHANGED);
    is_refused(comm, Second::<Feet, _>(Metres(1.0)), CHANGED);
    is_refused(comm, Second::<BTreeSet<u8>, _>(vec![2u8, 1]), CHANGED);
    is_refused(comm, Point::Space { x: 1, z: 2 }, CHANGED);
    let deep = |key: u8| (key.to_string(), (External::all(), 1u128, 1u16, vec![First(0.1f32), Second(0.1f64)]));
    is_refused(comm, (0..9).map(deep).collect::<HashMap<_, _>>(), CHANGED);

    // Neither a later variant that alone fits, nor the order of a hash table, nor a skipped field is a change.
    comes_back(comm, Second::<i64, f64>(0.1));
    let set = |key: u64| (key.to_string(), (0..20).map(|n| u64::MAX - key * n).collect::<HashSet<_>>());
    comes_back(comm, Flat { inner: (0..20).map(set).collect::<HashMap<_, _>>() });
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Cached {
        #[serde(skip)]
        cache: u64,
    }
    let cached = |cache| Tagged::Only { value: Cached { cache } };
    assert_eq!(comm.broadcast_value(Some(&cached(1)), 0).unwrap(), cached(0));
}

pub fn all(comm: &Communicator) {
    no_untagged_enum_changes_its_variant(comm);
    is_refused(comm, Either::<u128, f64>::First(1), "128");
    is_refused(comm, Flat { inner: BTreeMap::from([("wide".to_owned(), 1i128)]) }, "128");
    is_refused(comm, Tagged::Only { value: 1u128 }, "128");

    comes_back(comm, [None, Some(None), Some(Some(None)), Some(Some(Some(())))]);
    comes_back(comm, (Some(Unit), Some(Newtype(None)), Some(Newtype(Some(Unit))), [0u8; 0], CString::from(c"bytes")));
    comes_back(comm, (i8::MIN, i16::MIN, i32::MIN, i64::MIN, i128::MIN, true, char::MAX));
    comes_back(comm, (u8::MAX, u16::MAX, u32::MAX, u64::MAX, u128::MAX));
    comes_back(comm, BTreeMap::from([((None, 1), 2), ((Some(None::<u8>), 1), 3)]));
    comes_back(comm, (External::all(), Adjacent::all(), Untagged::all()));
    let rest = External::all().into_iter().map(|value| (format!("{value:?}"), value)).collect();
    comes_back(comm, Internal::Settings { skipped: None, rest });

    for bits in [0x8000_0000_0000_0000, 0x7ff0_0000_7f80_0001, 0xfff8_0000_ffc0_0123u64] {
        let (double, single) =
            comm.broadcast_value(Some(&(f64::from_bits(bits), f32::from_bits(bits as u32))), 0).unwrap();
        assert_eq!((double.to_bits(), single.to_bits()), (bits, bits as u32));
    }

    #[derive(Debug, Serialize, Deserialize)]
    struct Lopsided(u8, #[serde(skip_deserializing)] u8);
    assert!(matches!(comm.broadcast_value(Some(&Lopsided(1, 2)), 0), Err(Error::InvalidArgument { .. })));
}
