//! From a value to bytes.

use serde::de::value::Error;
use serde::ser::{self, Serialize, Serializer};

use super::Tag;

type Written = Result<(), Error>;
type Name = &'static str;

pub(super) struct Writer(pub Vec<u8>);

/// A sequence or a map that is being written.
pub(super) struct Compound<'a> {
    writer: &'a mut Writer,
    /// It is the content of a variant, whose map ends with it.
    is_in_variant: bool,
}

impl Writer {
    fn put(&mut self, tag: Tag, bytes: &[u8]) -> Written {
        self.0.push(tag as u8);
        self.0.extend_from_slice(bytes);
        Ok(())
    }

    fn put_with_len(&mut self, tag: Tag, bytes: &[u8]) -> Written {
        self.put(tag, &bytes.len().to_ne_bytes()).map(|()| self.0.extend_from_slice(bytes))
    }

    fn open(&mut self, tag: Tag, variant: Option<Name>) -> Result<Compound<'_>, Error> {
        if let Some(variant) = variant {
            self.put(Tag::Map, &[])?;
            self.serialize_str(variant)?;
        }
        self.put(tag, &[])?;
        Ok(Compound { writer: self, is_in_variant: variant.is_some() })
    }
}

macro_rules! plain {
    ($($method:ident($type:ty) = $tag:ident,)*) => {$(
        fn $method(self, value: $type) -> Written {
            self.put(Tag::$tag, bytemuck::bytes_of(&value))
        }
    )*};
}

impl<'a> Serializer for &'a mut Writer {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Compound<'a>;
    type SerializeTuple = Compound<'a>;
    type SerializeTupleStruct = Compound<'a>;
    type SerializeTupleVariant = Compound<'a>;
    type SerializeMap = Compound<'a>;
    type SerializeStruct = Compound<'a>;
    type SerializeStructVariant = Compound<'a>;

    plain! {
        serialize_bool(bool) = Bool,
        serialize_i8(i8) = I8,
        serialize_i16(i16) = I16,
        serialize_i32(i32) = I32,
        serialize_i64(i64) = I64,
        serialize_i128(i128) = I128,
        serialize_u8(u8) = U8,
        serialize_u16(u16) = U16,
        serialize_u32(u32) = U32,
        serialize_u64(u64) = U64,
        serialize_u128(u128) = U128,
        serialize_f32(f32) = F32,
        serialize_f64(f64) = F64,
        serialize_char(char) = Char,
    }

    fn serialize_str(self, value: &str) -> Written {
        self.put_with_len(Tag::Str, value.as_bytes())
    }

    fn serialize_bytes(self, value: &[u8]) -> Written {
        self.put_with_len(Tag::Bytes, value)
    }

    fn serialize_none(self) -> Written {
        self.put(Tag::None, &[])
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Written {
        self.put(Tag::Some, &[]).and_then(|()| value.serialize(self))
    }

    fn serialize_unit(self) -> Written {
        self.put(Tag::Unit, &[])
    }

    fn serialize_unit_struct(self, _: Name) -> Written {
        self.serialize_unit()
    }

    fn serialize_unit_variant(self, _: Name, _: u32, variant: Name) -> Written {
        self.serialize_str(variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> Written {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(self, _: Name, _: u32, variant: Name, value: &T) -> Written {
        self.collect_map([(variant, value)])
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Compound<'a>, Error> {
        self.open(Tag::Seq, None)
    }

    fn serialize_tuple(self, _: usize) -> Result<Compound<'a>, Error> {
        self.open(Tag::Seq, None)
    }

    fn serialize_tuple_struct(self, _: Name, _: usize) -> Result<Compound<'a>, Error> {
        self.open(Tag::Seq, None)
    }

    fn serialize_tuple_variant(self, _: Name, _: u32, variant: Name, _: usize) -> Result<Compound<'a>, Error> {
        self.open(Tag::Seq, Some(variant))
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Compound<'a>, Error> {
        self.open(Tag::Map, None)
    }

    fn serialize_struct(self, _: Name, _: usize) -> Result<Compound<'a>, Error> {
        self.open(Tag::Map, None)
    }

    fn serialize_struct_variant(self, _: Name, _: u32, variant: Name, _: usize) -> Result<Compound<'a>, Error> {
        self.open(Tag::Map, Some(variant))
    }
}

/// Implements serde's traits for compounds. Each method writes its arguments in order.
macro_rules! compounds {
    ($($trait:ident { $($method:ident($($name:ident)?)),+ })*) => {$(
        impl ser::$trait for Compound<'_> {
            type Ok = ();
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $($name: Name,)? value: &T) -> Written {
                $(self.writer.serialize_str($name)?;)?
                value.serialize(&mut *self.writer)
            })+

            fn end(self) -> Written {
                (0..=u8::from(self.is_in_variant)).try_for_each(|_| self.writer.put(Tag::End, &[]))
            }
        }
    )*};
}

compounds! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key(), serialize_value() }
    SerializeStruct { serialize_field(name) }
    SerializeStructVariant { serialize_field(name) }
}
