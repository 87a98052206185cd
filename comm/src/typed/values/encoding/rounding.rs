//! Finding a number that was rounded on its way through an untagged enum.
//!
//! Such an enum writes no variant and reads the first that fits, and serde lets any number fit a float. That shows only
//! when the value is written again. The two encodings may differ for good reasons too, such as the order of a `HashSet`
//! or a field that is reset on reading. So the only evidence taken is a number that is gone while its rounded value has
//! appeared under the same field names.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use serde::de::Error as _;
use serde::de::value::Error;

use super::Tag;
use super::reader::Reader;

/// Floats are held as their bits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Number {
    Integer(i128),
    Single(u32),
    Double(u64),
}

impl Number {
    /// What it becomes in each float type that cannot hold it.
    fn roundings(self) -> [Option<Self>; 2] {
        match self {
            Self::Integer(n) => [
                (n as f32 as i128 != n).then_some(Self::Single((n as f32).to_bits())),
                (n as f64 as i128 != n).then_some(Self::Double((n as f64).to_bits())),
            ],
            Self::Double(bits) => {
                let x = f64::from_bits(bits);
                [(f64::from(x as f32) != x && !x.is_nan()).then_some(Self::Single((x as f32).to_bits())), None]
            }
            Self::Single(_) => [None; 2],
        }
    }

    fn describe(self) -> String {
        match self {
            Self::Integer(n) => format!("the integer {n}"),
            Self::Single(bits) => format!("the f32 {:?}", f32::from_bits(bits)),
            Self::Double(bits) => format!("the f64 {:?}", f64::from_bits(bits)),
        }
    }
}

/// A hash of the names that lead to a value. It leaves out positions, which a set does not keep.
type Place = u64;

/// How many more of each number, and of each type, a place has after the trip than before.
#[derive(Default)]
struct Gains {
    hasher: RandomState,
    numbers: HashMap<(Place, Number), isize>,
    types: HashMap<(Place, Tag), isize>,
}

impl Gains {
    /// Passes one value, and counts each of its numbers `weight` times.
    fn count(&mut self, reader: &mut Reader, place: Place, weight: isize) -> Result<(), Error> {
        let tag = reader.plain()?;
        let number = match tag {
            Tag::I32 => Number::Integer(reader.plain::<i32>()?.into()),
            Tag::I64 => Number::Integer(reader.plain::<i64>()?.into()),
            Tag::U32 => Number::Integer(reader.plain::<u32>()?.into()),
            Tag::U64 => Number::Integer(reader.plain::<u64>()?.into()),
            Tag::F32 => Number::Single(reader.plain()?),
            Tag::F64 => Number::Double(reader.plain()?),
            Tag::Some => return self.count(reader, place, weight),
            Tag::Seq | Tag::Map => {
                while reader.peek()? != Tag::End {
                    let mut item = *reader;
                    self.count(reader, place, weight)?;
                    if tag == Tag::Map {
                        let name = (item.plain::<Tag>()? == Tag::Str).then(|| item.bytes()).transpose()?;
                        self.count(reader, self.hasher.hash_one((place, name)), weight)?;
                    }
                }
                return reader.take(1).map(drop);
            }
            // Every float holds the short integers, and serde refuses to buffer those of 128 bits.
            Tag::Unit | Tag::None | Tag::End => return Ok(()),
            Tag::Bool | Tag::I8 | Tag::U8 => return reader.take(1).map(drop),
            Tag::I16 | Tag::U16 => return reader.take(2).map(drop),
            Tag::Char => return reader.take(4).map(drop),
            Tag::I128 | Tag::U128 => return reader.take(16).map(drop),
            Tag::Str | Tag::Bytes => return reader.bytes().map(drop),
        };
        *self.numbers.entry((place, number)).or_default() += weight;
        *self.types.entry((place, tag)).or_default() += weight;
        Ok(())
    }

    /// A float that was merely reset to this value leaves its place with no more of its type.
    fn has_appeared(&self, place: Place, float: Number) -> bool {
        let tag = if matches!(float, Number::Single(_)) { Tag::F32 } else { Tag::F64 };
        self.numbers.get(&(place, float)).is_some_and(|&gain| gain > 0) && self.types[&(place, tag)] > 0
    }
}

/// Compares the encoding that was `sent` with that of the value which was `read` from it.
pub(super) fn check(sent: &[u8], read: &[u8]) -> Result<(), Error> {
    if sent == read {
        return Ok(());
    }
    let mut gains = Gains::default();
    gains.count(&mut Reader::new(sent), 0, -1)?;
    gains.count(&mut Reader::new(read), 0, 1)?;
    for (&(place, lost), _) in gains.numbers.iter().filter(|&(_, &gain)| gain < 0) {
        if let Some(float) = lost.roundings().into_iter().flatten().find(|&float| gains.has_appeared(place, float)) {
            let (lost, float) = (lost.describe(), float.describe());
            let cause = "an untagged enum reads the first variant that fits, so give it a tag";
            return Err(Error::custom(format!("{lost} would be rounded to {float}; {cause}")));
        }
    }
    Ok(())
}
