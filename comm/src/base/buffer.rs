//! Buffers whose element type is a value, in host or device memory.

use allhands_transports::{Buffers, DeviceView};
use bytemuck::Pod;

use super::DataType;

/// Some elements of one [`DataType`], borrowed for a call: an [`Input`] or an [`Output`].
///
/// Those in host memory need no alignment. Those on a GPU come from `gpu::DevicePointer`.
#[derive(derive_more::Debug)]
#[debug("{count} × {} in {}", data_type.name, memory_kind(device.is_some()))]
pub struct RawBuffer<'a, Bytes> {
    pub(crate) data_type: DataType,
    pub(crate) count: usize,
    /// All its bytes if it is in host memory, and else none.
    pub(crate) host: Bytes,
    pub(crate) device: Option<DeviceView<'a>>,
}

/// A buffer that a call reads.
pub type Input<'a> = RawBuffer<'a, &'a [u8]>;

/// A buffer that a call may write.
pub type Output<'a> = RawBuffer<'a, &'a mut [u8]>;

impl<Bytes: AsRef<[u8]> + Default> RawBuffer<'_, Bytes> {
    /// Takes `bytes` of host memory as elements of `data_type`, unless they are no whole number of those.
    pub fn new(data_type: DataType, bytes: Bytes) -> Option<Self> {
        let len = bytes.as_ref().len();
        let count = len.checked_div(data_type.size).filter(|count| count * data_type.size == len)?;
        Some(Self { data_type, count, host: bytes, device: None })
    }

    /// No elements, for an argument that this rank's call ignores.
    #[inline]
    pub fn empty(data_type: DataType) -> Self {
        Self { data_type, count: 0, host: Bytes::default(), device: None }
    }
}

impl<'a> Input<'a> {
    /// The `count` elements at `start` in host memory.
    ///
    /// # Safety
    /// Unless there are no bytes, they are as [`std::slice::from_raw_parts`] needs them for `'a`.
    #[inline]
    pub unsafe fn from_raw_parts(data_type: DataType, start: *const u8, count: usize) -> Self {
        let len = count * data_type.size;
        // SAFETY: the caller vouches for the bytes.
        let host = if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } };
        Self { data_type, count, host, device: None }
    }

    #[inline(always)]
    pub(crate) fn of<T: Pod>(data: &'a [T]) -> Self {
        Self { data_type: DataType::of::<T>(), count: data.len(), host: bytes(data), device: None }
    }
}

impl<'a> Output<'a> {
    /// The `count` elements at `start` in host memory.
    ///
    /// # Safety
    /// Unless there are no bytes, they are as [`std::slice::from_raw_parts_mut`] needs them for `'a`.
    #[inline]
    pub unsafe fn from_raw_parts(data_type: DataType, start: *mut u8, count: usize) -> Self {
        let len = count * data_type.size;
        // SAFETY: the caller vouches for the bytes.
        let host = if len == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(start, len) } };
        Self { data_type, count, host, device: None }
    }

    #[inline(always)]
    pub(crate) fn of<T: Pod>(data: &'a mut [T]) -> Self {
        Self { data_type: DataType::of::<T>(), count: data.len(), host: bytes_mut(data), device: None }
    }
}

pub(crate) fn memory_kind(on_device: bool) -> &'static str {
    if on_device { "device memory" } else { "host memory" }
}

/// Checks that the buffer called `name`, which has `len` elements, has `each` for every one of `ranks`.
#[inline]
pub(crate) fn expect_len(name: &str, len: usize, each: usize, ranks: usize) -> Result<(), String> {
    #[cold]
    fn complaint(name: &str, len: usize, each: usize, ranks: usize) -> String {
        let needed = if ranks == 1 { each.to_string() } else { format!("{ranks} ranks × {each}") };
        format!("`{name}` has {len} elements, but {needed} are needed")
    }
    if each.checked_mul(ranks) == Some(len) { Ok(()) } else { Err(complaint(name, len, each, ranks)) }
}

/// The bytes of a slice. Unlike `cast_slice`, it takes elements of no size too.
#[inline]
fn bytes<T: Pod>(data: &[T]) -> &[u8] {
    bytemuck::try_cast_slice(data).unwrap_or_default()
}

#[inline]
pub(crate) fn bytes_mut<T: Pod>(data: &mut [T]) -> &mut [u8] {
    bytemuck::try_cast_slice_mut(data).unwrap_or_default()
}

/// The buffers of an algorithm that reads `send` and writes `recv`.
#[inline]
pub(crate) fn apart<'a, T: Pod>(send: &'a [T], recv: &'a mut [T]) -> Buffers<'a> {
    Buffers::Separate(bytes(send), bytes_mut(recv))
}
