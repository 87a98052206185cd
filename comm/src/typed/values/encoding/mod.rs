//! An encoding of serde's data model that loses nothing.
//!
//! It must describe itself, or untagged enums, flattened structs and skipped fields could not be read. The usual formats
//! that do so write `Some(x)` as `x`, which turns `Some(None)` and `Some(())` into `None`.
//!
//! Each value is a [`Tag`] and its bytes. A struct is a map from its fields' names. A variant is its name, or a map from
//! that to its content. Types such as `IpAddr` get their human-readable forms, since serde reads only those inside an
//! untagged enum or a flattened struct.

mod reader;
mod writer;

use bytemuck::CheckedBitPattern;
use serde::Serialize;
use serde::de::value::Error;
use serde::de::{DeserializeOwned, Error as _};

use reader::Reader;
use writer::{Form, write};

/// The type of the next value.
#[derive(Clone, Copy, PartialEq, Eq, CheckedBitPattern)]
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

/// Fails unless the result decodes to a value that serde cannot tell from `value`.
pub(super) fn encode<T: Serialize + DeserializeOwned>(value: &T) -> Result<Vec<u8>, Error> {
    let bytes = write(value, Form::Readable)?;
    let mut reader = Reader::new(&bytes);
    let decoded = T::deserialize(&mut reader)?;
    if !reader.rest.is_empty() {
        return Err(Error::custom("the type reads less than it wrote"));
    }
    // An untagged enum writes no variant and reads the first that fits, which shows only when it is written again.
    if reader.has_read_untyped && write(&decoded, Form::Canonical)? != write(value, Form::Canonical)? {
        return Err(Error::custom(
            "it would come back changed. An untagged enum is read as the first variant that fits, so give it a tag; \
             a field that is not read must not be written either",
        ));
    }
    Ok(bytes)
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    T::deserialize(&mut Reader::new(bytes))
}
