//! From a value to bytes.

use std::any::type_name;

use serde::de::value::Error;
use serde::ser::{self, Serialize, Serializer};

use super::Tag;

type Written = Result<(), Error>;
type Name = &'static str;

/// What the bytes are for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    /// They can be decoded.
    Readable,
    /// They are only compared. They also hold the names of types, to tell apart more variants of an untagged enum. The
    /// items of sequences and maps are sorted, since those of a `HashSet` come back in another order.
    Canonical,
}

pub(super) fn write<T: Serialize>(value: &T, form: Form) -> Result<Vec<u8>, Error> {
    let mut writer = Writer { bytes: Vec::new(), form };
    value.serialize(&mut writer).map(|()| writer.bytes)
}

struct Writer {
    bytes: Vec<u8>,
    form: Form,
}

/// A sequence or a map that is being written.
struct Compound<'a> {
    writer: &'a mut Writer,
    /// It is the content of a variant, whose map ends with it.
    is_in_variant: bool,
    /// Where in the bytes each item starts, if the items are to be sorted.
    item_starts: Vec<usize>,
}

impl Writer {
    fn put(&mut self, tag: Tag, bytes: &[u8]) -> Written {
        self.bytes.push(tag as u8);
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    fn put_with_len(&mut self, tag: Tag, bytes: &[u8]) -> Written {
        self.put(tag, &bytes.len().to_ne_bytes()).map(|()| self.bytes.extend_from_slice(bytes))
    }

    /// Writes the name of the next value's type, if the form has names.
    fn named(&mut self, name: Name) -> &mut Self {
        if self.form == Form::Canonical {
            self.bytes.extend_from_slice(name.as_bytes());
        }
        self
    }

    fn open(&mut self, tag: Tag, variant: Option<Name>) -> Result<Compound<'_>, Error> {
        if let Some(variant) = variant {
            self.put(Tag::Map, &[])?;
            self.serialize_str(variant)?;
        }
        self.put(tag, &[])?;
        Ok(Compound { writer: self, is_in_variant: variant.is_some(), item_starts: Vec::new() })
    }
}

impl Compound<'_> {
    fn close(self) -> Written {
        if let Some(&first) = self.item_starts.first() {
            let bytes = &mut self.writer.bytes;
            let ends = self.item_starts[1..].iter().copied().chain([bytes.len()]);
            let mut items: Vec<&[u8]> = self.item_starts.iter().zip(ends).map(|(&at, end)| &bytes[at..end]).collect();
            items.sort_unstable();
            let sorted = items.concat();
            bytes[first..].copy_from_slice(&sorted);
        }
        (0..=u8::from(self.is_in_variant)).try_for_each(|_| self.writer.put(Tag::End, &[]))
    }
}

macro_rules! primitives {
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

    primitives! {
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

    fn serialize_unit_struct(self, name: Name) -> Written {
        self.named(name).serialize_unit()
    }

    fn serialize_unit_variant(self, name: Name, _: u32, variant: Name) -> Written {
        self.named(name).serialize_str(variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: Name, value: &T) -> Written {
        value.serialize(self.named(name))
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(self, name: Name, _: u32, variant: Name, value: &T) -> Written {
        self.named(name).collect_map([(variant, value)])
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Compound<'a>, Error> {
        self.open(Tag::Seq, None)
    }

    /// Collections call this. Its name tells a `Vec` from a set, whose sorted items may be the same.
    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Written {
        let mut sequence = self.named(type_name::<I>()).open(Tag::Seq, None)?;
        items.into_iter().try_for_each(|item| ser::SerializeSeq::serialize_element(&mut sequence, &item))?;
        sequence.close()
    }

    fn serialize_tuple(self, _: usize) -> Result<Compound<'a>, Error> {
        self.open(Tag::Seq, None)
    }

    fn serialize_tuple_struct(self, name: Name, _: usize) -> Result<Compound<'a>, Error> {
        self.named(name).open(Tag::Seq, None)
    }

    fn serialize_tuple_variant(self, name: Name, _: u32, variant: Name, _: usize) -> Result<Compound<'a>, Error> {
        self.named(name).open(Tag::Seq, Some(variant))
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Compound<'a>, Error> {
        self.open(Tag::Map, None)
    }

    fn serialize_struct(self, name: Name, _: usize) -> Result<Compound<'a>, Error> {
        self.named(name).open(Tag::Map, None)
    }

    fn serialize_struct_variant(self, name: Name, _: u32, variant: Name, _: usize) -> Result<Compound<'a>, Error> {
        self.named(name).open(Tag::Map, Some(variant))
    }
}

/// Implements serde's traits for compounds. Each method writes its arguments in order, and says whether it starts an
/// item that the canonical form sorts.
macro_rules! compounds {
    ($($trait:ident { $($method:ident($($name:ident)?) = $starts_item:literal),+ })*) => {$(
        impl ser::$trait for Compound<'_> {
            type Ok = ();
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $($name: Name,)? value: &T) -> Written {
                if $starts_item && self.writer.form == Form::Canonical {
                    self.item_starts.push(self.writer.bytes.len());
                }
                $(self.writer.serialize_str($name)?;)?
                value.serialize(&mut *self.writer)
            })+

            fn end(self) -> Written {
                self.close()
            }
        }
    )*};
}

compounds! {
    SerializeSeq { serialize_element() = true }
    SerializeTuple { serialize_element() = false }
    SerializeTupleStruct { serialize_field() = false }
    SerializeTupleVariant { serialize_field() = false }
    SerializeMap { serialize_key() = true, serialize_value() = false }
    SerializeStruct { serialize_field(name) = false }
    SerializeStructVariant { serialize_field(name) = false }
}
