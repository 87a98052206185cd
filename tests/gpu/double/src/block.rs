//! Running a grid: one block after another, with a fibre for each thread.
//!
//! A lane runs alone up to its next barrier, and a warp up to the block's next one. So whatever the order, a missing
//! barrier makes some thread read too early.

use std::cell::RefCell;
use std::sync::LazyLock;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};

use crate::kernel::Function;
use crate::memory::{GARBAGE, Guarded, bytes};
use crate::{setting, violation};

const STACK_BYTES: usize = 128 << 10;
const WARP: usize = 32;
/// Where a thread stands, if not at the block's barrier on some line.
const AT_WARP_BARRIER: u32 = 0;
const ENDED: u32 = u32::MAX;

static ORDER: LazyLock<String> = LazyLock::new(|| setting("GPU_DOUBLE_ORDER", "0".into()));

thread_local! {
    static STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

/// As in prelude.h, with one more field.
#[repr(C)]
pub struct Block {
    thread: [u32; 3],
    block: [u32; 3],
    block_dim: [u32; 3],
    grid_dim: [u32; 3],
    linear_thread: u32,
    pause: unsafe extern "C" fn(*mut Block, u32),
    lanes: [u64; 1024],
    yielders: [*const Yielder<(), u32>; 1024],
}

unsafe extern "C" fn pause(block: *mut Block, site: u32) {
    // SAFETY: the running thread stored its yielder when it started.
    unsafe { (*(*block).yielders[(*block).linear_thread as usize]).suspend(site) };
}

pub struct Launch {
    pub function: &'static Function,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared: usize,
    pub arguments: Vec<Vec<u128>>,
}

fn ordered(count: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..count).collect();
    match ORDER.as_str() {
        "forward" => {}
        "reverse" => order.reverse(),
        seed => fastrand::Rng::with_seed(seed.parse().expect("GPU_DOUBLE_ORDER")).shuffle(&mut order),
    }
    order
}

fn coordinates(index: usize, dims: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = dims.map(|dim| dim as usize);
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}

/// This thread's copy of the thread-local variables of `library`, which it has used before.
fn thread_locals(library: usize) -> &'static mut [u8] {
    unsafe extern "C" fn measure(info: *mut libc::dl_phdr_info, _: usize, found: *mut libc::c_void) -> i32 {
        // SAFETY: the loader describes one object, and `found` is the pair below.
        unsafe {
            let (info, found) = (&*info, &mut *found.cast::<[usize; 2]>());
            let headers = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            if info.dlpi_tls_data as usize == found[0] {
                found[1] =
                    headers.iter().find(|header| header.p_type == libc::PT_TLS).map_or(0, |tls| tls.p_memsz as usize);
            }
        }
        0
    }
    let mut found = [0usize; 2];
    // SAFETY: the library is open, and the loader says where the variables are and how long.
    unsafe {
        libc::dlinfo(library as _, libc::RTLD_DI_TLS_DATA, found.as_mut_ptr().cast());
        libc::dl_iterate_phdr(Some(measure), found.as_mut_ptr().cast());
        bytes(found[0], found[1])
    }
}

impl Launch {
    pub fn run(&self) {
        let mut block = Box::new(Block {
            thread: [0; 3],
            block: [0; 3],
            block_dim: self.block,
            grid_dim: self.grid,
            linear_thread: 0,
            pause,
            lanes: [u64::MAX; 1024],
            yielders: [std::ptr::null(); 1024],
        });
        let block: *mut Block = &mut *block;
        let shared = Guarded::new(self.shared, 16, None);
        // SAFETY: it only stores the pointers.
        let enter = move || unsafe { (self.function.enter)(block, shared.start as *mut u8) };
        enter();
        let statics = thread_locals(self.function.library);
        let arguments: Vec<*const u8> = self.arguments.iter().map(|argument| argument.as_ptr().cast()).collect();
        let threads = self.block.iter().product::<u32>() as usize;
        let warp = |warp: usize| {
            let lanes = ordered(WARP.min(threads - warp * WARP)).into_iter().map(|lane| warp * WARP + lane);
            lanes.map(|thread| (thread, coordinates(thread, self.block))).collect()
        };
        let warps: Vec<Vec<(usize, [u32; 3])>> = ordered(threads.div_ceil(WARP)).into_iter().map(warp).collect();
        for index in ordered(self.grid.iter().map(|&dim| dim as usize).product()) {
            shared.spoil();
            statics.fill(GARBAGE);
            enter();
            // SAFETY: no thread is running.
            unsafe { (*block).block = coordinates(index, self.grid) };
            STACKS.with_borrow_mut(|stacks| self.run_block(block, &warps, arguments.as_ptr(), stacks));
        }
    }

    fn run_block(
        &self,
        block: *mut Block,
        warps: &[Vec<(usize, [u32; 3])>],
        arguments: *const *const u8,
        stacks: &mut Vec<DefaultStack>,
    ) {
        let call = self.function.kernel.call;
        // SAFETY: the block and the arguments outlive the fibres, of which one runs at a time.
        let body = move |yielder: &Yielder<(), u32>, ()| unsafe {
            (*block).yielders[(*block).linear_thread as usize] = yielder;
            call(arguments);
        };
        let mut fibres: Vec<Option<Coroutine<(), u32, ()>>> = warps.iter().flatten().map(|_| None).collect();
        let mut resume = |&(thread, coordinates): &(usize, [u32; 3])| {
            let mut stack = || stacks.pop().unwrap_or_else(|| DefaultStack::new(STACK_BYTES).expect("there is memory"));
            let fibre = fibres[thread].get_or_insert_with(|| Coroutine::with_stack(stack(), body));
            // SAFETY: no thread is running.
            unsafe { ((*block).linear_thread, (*block).thread) = (thread as u32, coordinates) };
            match fibre.resume(()) {
                CoroutineResult::Yield(site) => site,
                CoroutineResult::Return(()) => {
                    stacks.extend(fibres[thread].take().map(Coroutine::into_stack));
                    ENDED
                }
            }
        };
        let mut run_warp = |lanes: &Vec<_>| loop {
            match self.common(lanes.iter().map(&mut resume)) {
                AT_WARP_BARRIER => {}
                site => break site,
            }
        };
        while self.common(warps.iter().map(&mut run_warp)) != ENDED {}
    }

    /// The place at which all of some threads have stopped.
    fn common(&self, sites: impl Iterator<Item = u32>) -> u32 {
        let describe = |site| match site {
            AT_WARP_BARRIER => "waits for its warp".into(),
            ENDED => "has returned".into(),
            line => format!("is at the __syncthreads of line {line}"),
        };
        let same = |one, other| match one == other {
            true => one,
            false => violation(format!(
                "in {}, one thread {} and another {}",
                self.function.name,
                describe(one),
                describe(other)
            )),
        };
        sites.reduce(same).unwrap_or(ENDED)
    }
}
