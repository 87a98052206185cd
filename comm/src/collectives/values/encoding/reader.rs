//! From bytes to a value.

use bytemuck::CheckedBitPattern;
use serde::de::value::{BorrowedStrDeserializer, Error, MapAccessDeserializer};
use serde::de::{DeserializeSeed, Deserializer, Error as _, MapAccess, SeqAccess, Visitor};

use super::Tag;

/// The bytes that are left.
#[derive(Clone, Copy)]
pub(super) struct Reader<'de>(pub &'de [u8]);

impl<'de> Reader<'de> {
    fn take(&mut self, len: usize) -> Result<&'de [u8], Error> {
        self.0.split_off(..len).ok_or_else(|| Error::custom("the type reads more than it wrote"))
    }

    fn plain<T: CheckedBitPattern>(&mut self) -> Result<T, Error> {
        bytemuck::checked::try_pod_read_unaligned(self.take(size_of::<T>())?).map_err(Error::custom)
    }

    fn peek(mut self) -> Result<Tag, Error> {
        self.plain()
    }

    fn bytes(&mut self) -> Result<&'de [u8], Error> {
        self.plain().and_then(|len| self.take(len))
    }

    fn text(&mut self) -> Result<&'de str, Error> {
        str::from_utf8(self.bytes()?).map_err(Error::custom)
    }

    /// Has `visit` read the items of a sequence or a map, and passes its end.
    fn compound<T>(&mut self, visit: impl FnOnce(&mut Self) -> Result<T, Error>) -> Result<T, Error> {
        let value = visit(self)?;
        match self.plain()? {
            Tag::End => Ok(value),
            _ => Err(Error::custom("the type reads fewer items than it wrote")),
        }
    }
}

impl<'de> Deserializer<'de> for &mut Reader<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.plain()? {
            Tag::Unit => visitor.visit_unit(),
            Tag::None => visitor.visit_none(),
            Tag::Some => visitor.visit_some(self),
            Tag::Bool => visitor.visit_bool(self.plain()?),
            Tag::I8 => visitor.visit_i8(self.plain()?),
            Tag::I16 => visitor.visit_i16(self.plain()?),
            Tag::I32 => visitor.visit_i32(self.plain()?),
            Tag::I64 => visitor.visit_i64(self.plain()?),
            Tag::I128 => visitor.visit_i128(self.plain()?),
            Tag::U8 => visitor.visit_u8(self.plain()?),
            Tag::U16 => visitor.visit_u16(self.plain()?),
            Tag::U32 => visitor.visit_u32(self.plain()?),
            Tag::U64 => visitor.visit_u64(self.plain()?),
            Tag::U128 => visitor.visit_u128(self.plain()?),
            Tag::F32 => visitor.visit_f32(self.plain()?),
            Tag::F64 => visitor.visit_f64(self.plain()?),
            Tag::Char => visitor.visit_char(self.plain()?),
            Tag::Str => visitor.visit_borrowed_str(self.text()?),
            Tag::Bytes => visitor.visit_borrowed_bytes(self.bytes()?),
            Tag::Seq => self.compound(|items| visitor.visit_seq(items)),
            Tag::Map => self.compound(|entries| visitor.visit_map(entries)),
            Tag::End => Err(Error::custom("the type reads more items than it wrote")),
        }
    }

    /// A field that is skipped when it is `None` may write its value bare.
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.peek()? {
            Tag::None | Tag::Some => self.deserialize_any(visitor),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Error> {
        match self.plain()? {
            Tag::Str => visitor.visit_enum(BorrowedStrDeserializer::new(self.text()?)),
            Tag::Map => self.compound(|entry| visitor.visit_enum(MapAccessDeserializer::new(entry))),
            _ => Err(Error::custom("the type reads an enum, but did not write one")),
        }
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit unit_struct seq tuple
        tuple_struct map struct identifier ignored_any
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
