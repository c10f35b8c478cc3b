//! A pool behind the runtime's `OrtAllocator` table.

use std::ffi::c_void;
use std::mem::transmute;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};

use foldhash::HashSet;
use ort::sys::{OrtAllocator, OrtAllocatorType, OrtMemType, OrtMemoryInfo};
use scopeguard::ScopeGuard;

use super::loops::Loops;
use super::runtime::{Runtime, check, owned};
use crate::align::Alignment;
use crate::error::{Result, error};
use crate::pool::{Pool, Request};
use crate::sync::Mutex;

/// What the runtime's kernels assume of every buffer.
const ALIGNMENT: Alignment = Alignment::from_log2(6);
/// How far the runtime's kernels may read past the end of a buffer. Its quantised matrix product
/// does so on 64-bit Arm, and its own allocator leaves as much there.
const OVERREAD: usize = 30;
/// A size that no system can supply.
const IMPOSSIBLE: usize = 1 << 62;

#[repr(C)]
struct Allocator {
    table: OrtAllocator,
    info: *const OrtMemoryInfo,
    pool: Pool,
    loops: Loops,
    /// The runtime's own allocator, and the addresses that were taken from it.
    heap: *mut OrtAllocator,
    on_heap: Mutex<HashSet<usize>>,
}

/// `OrtAllocator::Alloc` as the runtime really treats it: a C++ function, which may throw.
type Alloc = unsafe extern "system-unwind" fn(*mut OrtAllocator, usize) -> *mut c_void;
/// The same, as `ort` declares it.
type DeclaredAlloc = unsafe extern "system" fn(*mut OrtAllocator, usize) -> *mut c_void;

/// As [`register`](super::register), for any environment.
pub(super) fn install(runtime: Runtime<'_>, pool: &Pool) -> Result<()> {
    let (Runtime { api, environment }, device) = (runtime, pool.device());
    device.data().host().ok_or_else(|| device.id().not_host())?;
    if device.alignment() < ALIGNMENT {
        return Err(error!(
            InvalidInput,
            "ONNX Runtime needs alignment {ALIGNMENT}, and the device has {}",
            device.alignment()
        ));
    }
    if cfg!(panic = "abort") {
        return Err(error!(
            Unavailable,
            "a refusal reaches ONNX Runtime as an exception, which would abort this program; \
             build it with `panic = \"unwind\"`"
        ));
    }
    let loops = Loops::find(runtime).map_err(|cause| {
        error!(
            Unavailable,
            "cannot tell when this ONNX Runtime is in a parallel loop, where a refusal would crash \
             it; leave it on its own allocator: {cause}"
        )
    })?;
    // The runtime keeps the `Arena` type for allocators of its own.
    let (kind, memory) = (OrtAllocatorType::OrtDeviceAllocator, OrtMemType::OrtMemTypeDefault);
    let mut heap = ptr::null_mut();
    // SAFETY: each call writes one pointer. The default allocator is the runtime's for good.
    let info = unsafe {
        check(api, (api.GetAllocatorWithDefaultOptions)(&mut heap))?;
        owned(api, |out| (api.CreateCpuMemoryInfo)(kind, memory, out), api.ReleaseMemoryInfo)?
    };
    // SAFETY: only the runtime calls it, and that expects exceptions.
    let alloc = unsafe { transmute::<Alloc, DeclaredAlloc>(alloc) };
    let table = OrtAllocator {
        Alloc: Some(alloc),
        Free: Some(free),
        Info: Some(describe),
        // SAFETY: the runtime tests every function but these three for null, `Reserve` too.
        ..unsafe { OrtAllocator::default() }
    };
    let (pool, on_heap) = (pool.clone(), Mutex::default());
    let allocator = Allocator { table, info: *info, pool, loops, heap, on_heap };
    let (environment, allocator) = (ptr::from_ref(environment), Box::into_raw(Box::new(allocator)));
    // SAFETY: the table is the allocator's first field. After an error the runtime has not kept it.
    unsafe {
        check(api, (api.RegisterAllocator)(environment.cast_mut(), allocator.cast()))
            .inspect_err(|_| drop(Box::from_raw(allocator)))?;
    }
    // Neither is ever freed: sessions and their outputs use them for as long as they live.
    ScopeGuard::into_inner(info);
    Ok(())
}

/// What is to become of a request.
enum Answer {
    Served(NonNull<u8>),
    /// The request must not fail, and even the capacity of the pool's device has no room for it.
    FromHeap,
    Refused,
}

impl Allocator {
    fn answer(&self, len: usize) -> Answer {
        let len = len.saturating_add(OVERREAD);
        let serve = |request: Request<'_>| {
            self.pool.keep_for_bridge(request.alloc(len)?).map(Answer::Served)
        };
        match serve(self.pool.request()) {
            Ok(served) => served,
            Err(_) if self.loops.has_this_thread() => {
                serve(self.pool.request().beyond_limit()).unwrap_or(Answer::FromHeap)
            }
            Err(_) => Answer::Refused,
        }
    }

    /// Throws `std::bad_alloc` if the system has no such memory.
    fn ask_heap(&self, len: usize) -> *mut c_void {
        // SAFETY: the runtime's allocator is for any thread. The two types of function differ only
        // in whether Rust allows for an exception.
        unsafe {
            let alloc = (*self.heap).Alloc.map(|alloc| transmute::<DeclaredAlloc, Alloc>(alloc));
            alloc.map_or(ptr::null_mut(), |alloc| alloc(self.heap, len))
        }
    }

    fn free(&self, pointer: NonNull<c_void>) {
        // SAFETY: the runtime has finished with the memory.
        let Err(error) = (unsafe { self.pool.free_for_bridge(pointer.cast()) }) else { return };
        let pointer = pointer.as_ptr();
        if !self.on_heap.lock().remove(&pointer.addr()) {
            return tracing::error!(%error, "ONNX Runtime freed memory that is not the pool's");
        }
        // SAFETY: the memory came from this allocator, and is freed once.
        unsafe { (*self.heap).Free.into_iter().for_each(|free| free(self.heap, pointer)) };
    }
}

unsafe extern "system-unwind" fn alloc(this: *mut OrtAllocator, len: usize) -> *mut c_void {
    // SAFETY: the runtime passes back the pointer that was registered.
    let this = unsafe { &*this.cast::<Allocator>() };
    // No panic may reach the runtime.
    match catch_unwind(AssertUnwindSafe(|| this.answer(len))).unwrap_or(Answer::Refused) {
        Answer::Served(pointer) => pointer.as_ptr().cast(),
        Answer::FromHeap => {
            let pointer = this.ask_heap(len);
            this.on_heap.lock().insert(pointer.addr());
            pointer
        }
        // The runtime does not check every allocation for null, and would write through one. What
        // it does handle is the exception that its own allocator throws.
        Answer::Refused => this.ask_heap(IMPOSSIBLE),
    }
}

unsafe extern "system" fn free(this: *mut OrtAllocator, pointer: *mut c_void) {
    // SAFETY: as in `alloc`.
    let this = unsafe { &*this.cast::<Allocator>() };
    if let Some(pointer) = NonNull::new(pointer) {
        // No panic may reach the runtime.
        let _ = catch_unwind(AssertUnwindSafe(|| this.free(pointer)));
    }
}

unsafe extern "system" fn describe(this: *const OrtAllocator) -> *const OrtMemoryInfo {
    // SAFETY: as in `alloc`.
    unsafe { &*this.cast::<Allocator>() }.info
}
