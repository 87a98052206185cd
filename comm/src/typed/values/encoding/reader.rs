//! From bytes to a value.

use bytemuck::CheckedBitPattern;
use serde::de::value::{BorrowedStrDeserializer, Error, MapAccessDeserializer};
use serde::de::{DeserializeSeed, Deserializer, Error as _, MapAccess, SeqAccess, Visitor};

use super::Tag;

#[derive(Clone, Copy)]
pub(super) struct Reader<'de> {
    pub rest: &'de [u8],
    /// The type has asked for a value without saying of what type, as an untagged enum does.
    pub has_read_untyped: bool,
}

impl<'de> Reader<'de> {
    pub fn new(bytes: &'de [u8]) -> Self {
        Self { rest: bytes, has_read_untyped: false }
    }

    fn take(&mut self, len: usize) -> Result<&'de [u8], Error> {
        self.rest.split_off(..len).ok_or_else(|| Error::custom("the type reads more than it wrote"))
    }

    fn primitive<T: CheckedBitPattern>(&mut self) -> Result<T, Error> {
        bytemuck::checked::try_pod_read_unaligned(self.take(size_of::<T>())?).map_err(Error::custom)
    }

    fn peek(mut self) -> Result<Tag, Error> {
        self.primitive()
    }

    fn bytes(&mut self) -> Result<&'de [u8], Error> {
        self.primitive().and_then(|len| self.take(len))
    }

    fn text(&mut self) -> Result<&'de str, Error> {
        str::from_utf8(self.bytes()?).map_err(Error::custom)
    }

    /// Has `visit` read the items of a sequence or a map, and then reads its `End`.
    fn compound<T>(&mut self, visit: impl FnOnce(&mut Self) -> Result<T, Error>) -> Result<T, Error> {
        let value = visit(self)?;
        match self.primitive()? {
            Tag::End => Ok(value),
            _ => Err(Error::custom("the type reads fewer items than it wrote")),
        }
    }

    /// Gives `visitor` the next value, as the type that was written.
    fn visit<V: Visitor<'de>>(&mut self, visitor: V) -> Result<V::Value, Error> {
        match self.primitive()? {
            Tag::Unit => visitor.visit_unit(),
            Tag::None => visitor.visit_none(),
            Tag::Some => visitor.visit_some(self),
            Tag::Bool => visitor.visit_bool(self.primitive()?),
            Tag::I8 => visitor.visit_i8(self.primitive()?),
            Tag::I16 => visitor.visit_i16(self.primitive()?),
            Tag::I32 => visitor.visit_i32(self.primitive()?),
            Tag::I64 => visitor.visit_i64(self.primitive()?),
            Tag::I128 => visitor.visit_i128(self.primitive()?),
            Tag::U8 => visitor.visit_u8(self.primitive()?),
            Tag::U16 => visitor.visit_u16(self.primitive()?),
            Tag::U32 => visitor.visit_u32(self.primitive()?),
            Tag::U64 => visitor.visit_u64(self.primitive()?),
            Tag::U128 => visitor.visit_u128(self.primitive()?),
            Tag::F32 => visitor.visit_f32(self.primitive()?),
            Tag::F64 => visitor.visit_f64(self.primitive()?),
            Tag::Char => visitor.visit_char(self.primitive()?),
            Tag::Str => visitor.visit_borrowed_str(self.text()?),
            Tag::Bytes => visitor.visit_borrowed_bytes(self.bytes()?),
            Tag::Seq => self.compound(|items| visitor.visit_seq(items)),
            Tag::Map => self.compound(|entries| visitor.visit_map(entries)),
            Tag::End => Err(Error::custom("the type reads more items than it wrote")),
        }
    }
}

/// Implements the methods by which the caller says what type it expects. They ignore that, since each value has a tag.
macro_rules! typed {
    ($($method:ident($($hint:ty),*))*) => {$(
        fn $method<V: Visitor<'de>>(self, $(_: $hint,)* visitor: V) -> Result<V::Value, Error> {
            self.visit(visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut Reader<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.has_read_untyped = true;
        self.visit(visitor)
    }

    /// A field that is skipped when it is `None` may have been written without a `Some`.
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.peek()? {
            Tag::None | Tag::Some => self.visit(visitor),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Error> {
        match self.primitive()? {
            Tag::Str => visitor.visit_enum(BorrowedStrDeserializer::new(self.text()?)),
            Tag::Map => self.compound(|entry| visitor.visit_enum(MapAccessDeserializer::new(entry))),
            _ => Err(Error::custom("the type reads an enum, but did not write one")),
        }
    }

    typed! {
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_bool() deserialize_f32() deserialize_f64() deserialize_char() deserialize_str() deserialize_string()
        deserialize_bytes() deserialize_byte_buf() deserialize_unit() deserialize_unit_struct(&str) deserialize_seq()
        deserialize_tuple(usize) deserialize_tuple_struct(&str, usize) deserialize_map()
        deserialize_struct(&str, &[&str]) deserialize_identifier() deserialize_ignored_any()
    }
}

impl<'de> SeqAccess<'de> for Reader<'de> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        (self.peek()? != Tag::End).then(|| seed.deserialize(self)).transpose()
    }
}

impl<'de> MapAccess<'de> for Reader<'de> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self)
    }
}
