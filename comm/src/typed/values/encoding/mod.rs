//! An encoding of serde's data model that loses nothing.
//!
//! It must describe itself, or untagged enums, flattened structs and skipped fields could not be read. The usual formats
//! that do so write `Some(x)` as `x`, which turns `Some(None)` and `Some(())` into `None`.
//!
//! Each value is a [`Tag`] and its bytes. A struct is a map from its fields' names. A variant is its name, or a map from
//! that to its content. Types get their human-readable forms, which serde expects in whatever it has had to buffer.

mod reader;
mod rounding;
mod writer;

use bytemuck::CheckedBitPattern;
use serde::Serialize;
use serde::de::value::Error;
use serde::de::{DeserializeOwned, Error as _};

#[derive(Clone, Copy, PartialEq, Eq, Hash, CheckedBitPattern)]
#[repr(u8)]
enum Tag {
    Unit,
    None,
    /// A value follows.
    Some,
    Bool,
    I8,
    I16,
    I32,
    I64,
    I128,
    U8,
    U16,
    U32,
    U64,
    U128,
    F32,
    F64,
    Char,
    /// A length and so many bytes follow.
    Str,
    Bytes,
    /// Values follow, up to an `End`.
    Seq,
    /// Keys and values follow, up to an `End`.
    Map,
    End,
}

pub(super) fn encode<T: Serialize>(value: &T) -> Result<Vec<u8>, Error> {
    let mut writer = writer::Writer(Vec::new());
    value.serialize(&mut writer).map(|()| writer.0)
}

pub(super) fn decode<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    let mut reader = reader::Reader::new(bytes);
    let value = T::deserialize(&mut reader)?;
    if !reader.rest.is_empty() {
        return Err(Error::custom("the type reads less than it wrote"));
    }
    if reader.has_read_untyped
        && let Ok(again) = encode(&value)
    {
        rounding::check(bytes, &again)?;
    }
    Ok(value)
}
