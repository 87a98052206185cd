//! A buffer from [`SharedAllocator`], which is not this program's global allocator, so that both can be timed.

use std::alloc::{GlobalAlloc, Layout};
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use allhands::SharedAllocator;

pub struct Block(NonNull<[f32]>, Layout);

impl Block {
    pub fn zeroed(len: usize) -> Self {
        let layout = Layout::array::<f32>(len.max(1)).expect("`alloc` has made a buffer of this length");
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { SharedAllocator.alloc_zeroed(layout) });
        let start = start.unwrap_or_else(|| std::alloc::handle_alloc_error(layout));
        Self(NonNull::slice_from_raw_parts(start.cast(), len), layout)
    }
}

impl Deref for Block {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        // SAFETY: the block owns its zeroed elements.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for Block {
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: as above.
        unsafe { self.0.as_mut() }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: it came from there with this layout.
        unsafe { SharedAllocator.dealloc(self.0.as_ptr().cast(), self.1) }
    }
}
