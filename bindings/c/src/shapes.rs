//! The shape cache.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use device_arena::{CachedShape, DType, Result, Shape, ShapeCache};

use super::boundary::{address, array, cleared, given};
use super::handles::{create, destroy};
use super::pool::da_pool;
use super::status::{da_status, error, guarded};

/// Uploads each distinct shape's descriptor once. Any number of threads may use it at once.
pub struct da_shape_cache(ShapeCache);

/// One reference to a cached descriptor, whose addresses are valid until it is destroyed.
pub struct da_shape(CachedShape);

/// A cache whose device copies come from `pool`. It keeps up to `bound` shapes that are not in use;
/// 0 means 4096.
#[unsafe(no_mangle)]
pub extern "C" fn da_shape_cache_create(
    pool: Option<&da_pool>,
    bound: usize,
    cache: Option<&mut MaybeUninit<*mut da_shape_cache>>,
) -> da_status {
    guarded(|| {
        let result = cleared(cache, "cache")?;
        let builder = ShapeCache::builder(&given(pool, "pool")?.pool);
        *result =
            create(da_shape_cache(if bound > 0 { builder.bound(bound) } else { builder }.build()));
        Ok(())
    })
}

fn intern(
    shape: Option<&mut MaybeUninit<*mut da_shape>>,
    find: impl FnOnce() -> Result<CachedShape>,
) -> da_status {
    guarded(|| {
        let result = cleared(shape, "shape")?;
        *result = create(da_shape(find()?));
        Ok(())
    })
}

/// # Safety
/// As [`array`], unless `rank` is too high for any shape.
unsafe fn dimensions<'a>(dims: *const usize, rank: usize) -> Result<&'a [usize]> {
    if rank > Shape::MAX_RANK {
        let most = Shape::MAX_RANK;
        return Err(error!(InvalidInput, "rank {rank} is above the maximum of {most}"));
    }
    // SAFETY: the caller's promise.
    unsafe { array(dims, rank, "dims") }
}

/// Interns the contiguous, row-major shape of `rank` dimensions. `dtype` is DA_F32 or the like.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_shape_intern(
    cache: Option<&da_shape_cache>,
    dtype: i64,
    dims: *const usize,
    rank: usize,
    shape: Option<&mut MaybeUninit<*mut da_shape>>,
) -> da_status {
    intern(shape, || {
        let dtype = DType::from_flags(dtype)
            .ok_or_else(|| error!(InvalidInput, "{dtype} is not an element type"))?;
        // SAFETY: the header's contract.
        given(cache, "cache")?.0.intern(&Shape::new(dtype, unsafe { dimensions(dims, rank)? })?)
    })
}

/// Interns the bytes of block-quantised data whose rows are groups of `group_len` elements in
/// `group_bytes` each (32 and 18 for GGUF's Q4_0). The shape is unsigned bytes, and the last of
/// `dims` becomes two axes: the groups of a row, and the bytes of a group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_shape_intern_quantized(
    cache: Option<&da_shape_cache>,
    dims: *const usize,
    rank: usize,
    group_len: usize,
    group_bytes: usize,
    shape: Option<&mut MaybeUninit<*mut da_shape>>,
) -> da_status {
    intern(shape, || {
        // SAFETY: the header's contract.
        let dims = unsafe { dimensions(dims, rank)? };
        given(cache, "cache")?.0.intern(&Shape::quantized(dims, group_len, group_bytes)?)
    })
}

/// Interns a descriptor of `count` words: rank, dims, strides, flags, element-wise stride, order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_shape_intern_descriptor(
    cache: Option<&da_shape_cache>,
    words: *const i64,
    count: usize,
    shape: Option<&mut MaybeUninit<*mut da_shape>>,
) -> da_status {
    intern(shape, || {
        // SAFETY: the header's contract.
        given(cache, "cache")?.0.intern_descriptor(unsafe { array(words, count, "words")? })
    })
}

/// The bytes that a tensor of this shape needs.
#[unsafe(no_mangle)]
pub extern "C" fn da_shape_byte_len(
    shape: Option<&da_shape>,
    bytes: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    guarded(|| {
        let result = given(bytes, "bytes")?.write(0);
        *result = given(shape, "shape")?.0.shape().byte_len();
        Ok(())
    })
}

/// The host's copy of the descriptor, and its length in words.
#[unsafe(no_mangle)]
pub extern "C" fn da_shape_host(
    shape: Option<&da_shape>,
    words: Option<&mut MaybeUninit<*const i64>>,
    count: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    guarded(|| {
        let (words, count) =
            (given(words, "words")?.write(std::ptr::null()), given(count, "count")?);
        let host = given(shape, "shape")?.0.host();
        *words = host.as_ptr();
        count.write(host.len());
        Ok(())
    })
}

/// The copy that this device's kernels read. On a host device it is the host's.
#[unsafe(no_mangle)]
pub extern "C" fn da_shape_data(
    shape: Option<&da_shape>,
    data: Option<&mut MaybeUninit<*const c_void>>,
) -> da_status {
    guarded(|| {
        let result = given(data, "data")?.write(std::ptr::null());
        *result = address(given(shape, "shape")?.0.data())?;
        Ok(())
    })
}

/// Gives up one reference.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_shape_destroy(shape: *mut da_shape) -> da_status {
    // SAFETY: the header's contract.
    guarded(|| unsafe { destroy(shape, "shape") })
}

/// Destroys the cache. Shapes that are still in use stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_shape_cache_destroy(cache: *mut da_shape_cache) -> da_status {
    // SAFETY: the header's contract.
    guarded(|| unsafe { destroy(cache, "cache") })
}
