//! Element types as values.

use std::any::{TypeId, type_name};

use allhands_transports::mix;
use bytemuck::{Pod, Zeroable};

use super::digest;

/// Passes the predefined types to the macro `$user`. Programs that were built apart compare the ids, so none may change.
macro_rules! with_numbers {
    ($user:ident) => {
        $user! {
            1 U8 "u8" u8, 2 U16 "u16" u16, 3 U32 "u32" u32, 4 U64 "u64" u64, 5 U128 "u128" u128, 6 USIZE "usize" usize,
            7 I8 "i8" i8, 8 I16 "i16" i16, 9 I32 "i32" i32, 10 I64 "i64" i64, 11 I128 "i128" i128, 12 ISIZE "isize" isize,
            13 F16 "f16" half::f16, 14 BF16 "bf16" half::bf16, 15 F32 "f32" f32, 16 F64 "f64" f64,
            17 COMPLEX_F32 "Complex<f32>" num_complex::Complex<f32>,
            18 COMPLEX_F64 "Complex<f64>" num_complex::Complex<f64>,
            19 LOCATED_I32 "Located<i32>" $crate::Located<i32>, 20 LOCATED_I64 "Located<i64>" $crate::Located<i64>,
            21 LOCATED_F32 "Located<f32>" $crate::Located<f32>, 22 LOCATED_F64 "Located<f64>" $crate::Located<f64>
        }
    };
}
pub(crate) use with_numbers;

/// The type of a buffer's elements. Ranks agree on a type if its [`id`](Self::id) is equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DataType {
    pub(crate) name: &'static str,
    pub(crate) id: u64,
    pub(crate) size: usize,
}

macro_rules! constants {
    ($($id:literal $constant:ident $name:literal $type:ty),*) => {
        $(#[doc = concat!("`", $name, "`, with the id ", $id, ".")]
        pub const $constant: Self = Self { name: $name, id: $id, size: size_of::<$type>() };)*

        /// All the constants above, in the order of their ids.
        pub const PREDEFINED: &[Self] = &[$(Self::$constant),*];

        /// The type that the typed calls use for `T`: a predefined one, or else one with the compiler's name for `T`.
        #[inline]
        pub fn of<T: 'static>() -> Self {
            $(if TypeId::of::<T>() == TypeId::of::<$type>() {
                return Self::$constant;
            })*
            Self::opaque(type_name::<T>(), size_of::<T>())
        }
    };
}

impl DataType {
    /// What a call with no data has in place of a type.
    pub(crate) const NONE: Self = Self { name: "", id: 0, size: 0 };

    with_numbers!(constants);

    /// A type of `size` bytes that the library only copies, or passes to a callback. Its id is a hash of both arguments.
    #[inline]
    pub fn opaque(name: &'static str, size: usize) -> Self {
        // This runs in every typed call where the compiler does not fold it, so it takes eight bytes at a time.
        let (words, rest) = name.as_bytes().as_chunks::<8>();
        let hash = words.iter().fold(digest(rest), |hash, word| mix(hash ^ u64::from_le_bytes(*word)));
        Self { name, id: hash.wrapping_add(size as u64), size }
    }

    /// The predefined type with this `id`, if there is one.
    pub fn from_id(id: u64) -> Option<Self> {
        Self::PREDEFINED.iter().copied().find(|known| known.id == id)
    }

    /// The number that ranks compare. That of a predefined type is the same in every build and every release.
    pub fn id(self) -> u64 {
        self.id
    }

    /// What error messages call it.
    pub fn name(self) -> &'static str {
        self.name
    }

    /// The bytes of one element.
    pub fn size(self) -> usize {
        self.size
    }
}

/// A value and where it came from. [`Min`](crate::Op::Min) and [`Max`](crate::Op::Max) keep the location of the
/// winning value, and of equal values the lowest location.
///
/// ```
/// use allhands::{Located, Op};
///
/// allhands::spawn(3, |comm| {
///     let mut best = [Located::new([0.5, 0.9, 0.9][comm.rank()], comm.rank())];
///     comm.all_reduce_in_place(&mut best, Op::Max).unwrap();
///     assert_eq!((best[0].value(), best[0].location()), (0.9, 1));
/// })?;
/// # Ok::<(), allhands::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Located<T> {
    value: T,
    location: usize,
}

impl<T: Copy> Located<T> {
    /// Pairs a value with any number, such as a rank or an index.
    pub fn new(value: T, location: usize) -> Self {
        Self { value, location }
    }

    /// The value.
    pub fn value(self) -> T {
        self.value
    }

    /// Where it came from.
    pub fn location(self) -> usize {
        self.location
    }
}
