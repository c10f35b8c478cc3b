//! A pool's blocks, which are freed by address.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use device_arena::{Alignment, BlockView, Result, Stream};

use super::boundary::{self, SizedStruct, address, cleared, give, given};
use super::pool::da_pool;
use super::status::{da_status, error, guarded};

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct da_block_options {
    pub struct_size: usize,
    /// Raises the device's alignment.
    pub alignment: usize,
    /// As for da_pool_alloc_on.
    pub stream: *mut c_void,
    /// Names the block in reports and recordings. It is UTF-8, and is copied.
    pub label: *const c_char,
    /// If this is not 0, the block is filled with zeros, and so is whatever da_pool_resize adds. So is
    /// the padding after it, up to the next multiple of the device's alignment.
    pub zeroed: u64,
    /// If this is not 0, da_pool_resize can take the block to this size. It gets the addresses at
    /// once, but only its current size counts against the limit, on a device that can return pages.
    pub max_size: usize,
    /// If this is not null, the block starts exactly here, in free memory of a pool with
    /// `for_graphs`. That makes a graph's output live again, so that the next capture spares it.
    pub address: *mut c_void,
}

// SAFETY: it is `repr(C)`, and starts with `struct_size`.
unsafe impl SizedStruct for da_block_options {}

impl da_pool {
    /// # Safety
    /// The options' stream and label are null or valid.
    #[inline]
    unsafe fn alloc(&self, size: usize, options: da_block_options) -> Result<*mut c_void> {
        let alignment = boundary::alignment(options.alignment)?.unwrap_or(Alignment::ONE);
        // SAFETY: the caller's promise.
        let (stream, label) = unsafe {
            (
                self.family.streams.get(self.pool.device(), options.stream)?,
                boundary::text(options.label, "label")?,
            )
        };
        let request = self.pool.request().alignment(alignment).zeroed(options.zeroed != 0);
        let request = stream.as_ref().map_or(request, |stream| request.stream(stream));
        let request = label.map_or(request, |label| request.label(label));
        let start = if options.max_size > 0 {
            if !options.address.is_null() {
                return Err(error!(InvalidInput, "a block with a `max_size` takes no `address`"));
            }
            let mut block = request.growable(options.max_size)?;
            block.resize(size)?;
            self.pool.block_into_raw(block)?
        } else if options.address.is_null() {
            self.pool.block_into_raw(request.alloc(size.max(1))?)?
        } else {
            let base = address(self.pool.device().data())?;
            let offset = options.address.addr().wrapping_sub(base.addr());
            self.pool.block_into_raw(request.alloc_at(offset, size.max(1))?)?
        };
        Ok(start.as_ptr().cast())
    }

    /// Runs `prepare` on a block and on `stream`, unless the device has no streams.
    ///
    /// # Safety
    /// `stream` is null or valid, and `prepare` reads none of the block's bytes.
    unsafe fn prepare(
        &self,
        block: *mut c_void,
        stream: *mut c_void,
        prepare: impl FnOnce(BlockView<'_>, &Stream) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let stream = unsafe { self.family.streams.get(self.pool.device(), stream)? };
        let work = |block: BlockView<'_>| match stream.as_ref().or(self.pool.device().stream()) {
            Some(stream) => prepare(block, stream),
            None => Ok(()),
        };
        // SAFETY: the caller's promise.
        unsafe { self.pool.with_raw(start_of(block)?, work)? }
    }
}

#[inline]
fn start_of(block: *const c_void) -> Result<NonNull<u8>> {
    NonNull::new(block.cast_mut().cast())
        .ok_or_else(|| error!(InvalidInput, "no live block starts at 0x0: `block` is null"))
}

/// A block at `alignment` or the device's, whichever is greater. Its contents are left-overs.
/// A size of 0 counts as 1, so that the block has an address of its own.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_alloc(
    pool: Option<&da_pool>,
    size: usize,
    alignment: usize,
    block: Option<&mut MaybeUninit<*mut c_void>>,
) -> da_status {
    // SAFETY: there is no stream.
    unsafe { da_pool_alloc_on(pool, size, alignment, std::ptr::null_mut(), block) }
}

/// As da_pool_alloc, for use on `stream`, a cudaStream_t. Once freed, the memory serves that stream
/// at once, and others when the GPU has passed the free.
///
/// Here and in every other function, a null stream is the legacy default stream, however the
/// program was compiled. With `--default-stream per-thread`, pass cudaStreamPerThread instead: it
/// is the calling thread's default stream. On a device without streams, pass null.
///
/// The pool goes on using the stream. Call da_pool_forget_stream before you destroy that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_alloc_on(
    pool: Option<&da_pool>,
    size: usize,
    alignment: usize,
    stream: *mut c_void,
    block: Option<&mut MaybeUninit<*mut c_void>>,
) -> da_status {
    let options = da_block_options { alignment, stream, ..Default::default() };
    guarded(|| {
        let result = cleared(block, "block")?;
        // SAFETY: this function's contract.
        *result = unsafe { given(pool, "pool")?.alloc(size, options)? };
        Ok(())
    })
}

/// As da_pool_alloc, with more to choose. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_alloc_with(
    pool: Option<&da_pool>,
    size: usize,
    options: *const da_block_options,
    block: Option<&mut MaybeUninit<*mut c_void>>,
) -> da_status {
    guarded(|| {
        let result = cleared(block, "block")?;
        // SAFETY: the header's contract.
        *result =
            unsafe { given(pool, "pool")?.alloc(size, da_block_options::read_options(options)?)? };
        Ok(())
    })
}

/// Changes the size of a block that was made with a `max_size`. It does not move, and the bytes
/// that stay are unchanged. After an error it is as it was. No other thread may pass the block to
/// the pool meanwhile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_resize(
    pool: Option<&da_pool>,
    block: *mut c_void,
    size: usize,
) -> da_status {
    // SAFETY: the caller gives up the bytes beyond `size`.
    guarded(|| unsafe { given(pool, "pool")?.pool.resize_raw(start_of(block)?, size) })
}

/// The size that a live block was asked for with, or has been resized to.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_get_block_size(
    pool: Option<&da_pool>,
    block: *const c_void,
    size: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    guarded(|| {
        let pool = &given(pool, "pool")?.pool;
        // SAFETY: no byte is read.
        let len = unsafe { pool.with_raw(start_of(block)?, |block| block.len())? };
        give(size, "size", len)
    })
}

/// Prepares a block for work on another stream, which then waits for the block's earlier work.
/// The memory is not reused until that stream too has passed the free. The stream must live as
/// long as for da_pool_alloc_on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_use_on(
    pool: Option<&da_pool>,
    block: *mut c_void,
    stream: *mut c_void,
) -> da_status {
    // SAFETY: this function's contract.
    guarded(|| unsafe { given(pool, "pool")?.prepare(block, stream, |it, on| it.use_on(on)) })
}

/// Says that `stream` has work on a block, as PyTorch's record_stream does. Once the block is
/// freed, its memory is not reused until that stream has finished what it had then. Unlike
/// da_pool_use_on it makes no stream wait, and is allowed in any capture.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_record_stream(
    pool: Option<&da_pool>,
    block: *mut c_void,
    stream: *mut c_void,
) -> da_status {
    // SAFETY: the contract of da_pool_use_on.
    guarded(|| unsafe {
        given(pool, "pool")?.prepare(block, stream, |it, on| it.record_stream(on))
    })
}

/// Frees a block, in order on its stream. Null, a block that is already free and an address that
/// no pool of this family issued are errors that change nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_free(pool: Option<&da_pool>, block: *mut c_void) -> da_status {
    // SAFETY: the caller gives up the block.
    guarded(|| unsafe { given(pool, "pool")?.pool.free_raw(start_of(block)?) })
}

/// Frees every block that this pool or one of its descendants has served, as after a batch. Destroying
/// a child does not. KV caches, cached shapes and ONNX Runtime keep their blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_free_all(pool: Option<&da_pool>) -> da_status {
    // SAFETY: the caller gives up the blocks.
    guarded(|| given(pool, "pool").map(|pool| unsafe { pool.pool.free_all_raw() }))
}
