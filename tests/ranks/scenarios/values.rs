//! Serde values of every shape.

use std::collections::BTreeMap;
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

pub fn all(comm: &Communicator) {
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
