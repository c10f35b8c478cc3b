//! The KV cache, and batches of its sequences.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use super::boundary::{Growing, address, array, cleared, create, destroy, give, given, room, text};
use super::pool::da_pool;
use super::sequences::da_sequence;
use super::status::{da_status, guarded};
use super::streams::Known;
use crate::error::{Result, error};
use crate::kv_cache::{KvCache, Sequence};
use crate::pool::Pool;

/// The keys and values of a language model's sequences, in shared blocks under a pool's limit. Any
/// number of threads may use it at once.
pub struct da_kv_cache {
    pub(super) cache: KvCache,
    streams: Known,
    pool: Pool,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct da_kv_options {
    pub struct_size: usize,
    /// The tokens in a block; 16 by default. FlashAttention wants a multiple of 256.
    pub block_tokens: usize,
    /// The most blocks that the cache may have, cached prefixes included. Set it if the pool has no
    /// limit, or the cache will keep every prefix.
    pub max_blocks: usize,
    /// If this is not 0, each new block is filled with zeros.
    pub zeroed: u64,
    /// The cudaStream_t that the blocks belong to. It must outlive the pool and the cache.
    pub stream: *mut c_void,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct da_kv_stats {
    pub struct_size: usize,
    /// The blocks that sequences use. Only these are live bytes of the pool.
    pub live_blocks: usize,
    /// The blocks that are kept only for later lookups.
    pub idle_blocks: usize,
    /// The blocks that have memory and no contents.
    pub spare_blocks: usize,
    /// The tokens of all prompts that were looked up, and those of them that were found.
    pub prompt_tokens: u64,
    pub hit_tokens: u64,
    /// The cached blocks that were given up for memory.
    pub evictions: u64,
}

// SAFETY: five 64-bit integers and pointers.
unsafe impl Growing for da_kv_options {
    const FIRST_SIZE: usize = 40;
}

// SAFETY: seven 64-bit integers.
unsafe impl Growing for da_kv_stats {
    const FIRST_SIZE: usize = 56;
}

/// A cache in which each token has `token_bytes` in each of `planes`. A plane is one layer's keys,
/// or its values. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_kv_cache_create(
    pool: Option<&da_pool>,
    planes: usize,
    token_bytes: usize,
    options: *const da_kv_options,
    cache: Option<&mut MaybeUninit<*mut da_kv_cache>>,
) -> da_status {
    guarded(|| {
        let result = cleared(cache, "cache")?;
        let da_pool { pool, streams, .. } = given(pool, "pool")?;
        // SAFETY: the header's contract.
        let options = unsafe { da_kv_options::read_options(options)? };
        let mut builder = KvCache::builder(pool, planes, token_bytes).zeroed(options.zeroed != 0);
        if options.block_tokens > 0 {
            builder = builder.block_tokens(options.block_tokens);
        }
        if options.max_blocks > 0 {
            builder = builder.max_blocks(options.max_blocks);
        }
        // SAFETY: the contract of that option.
        if let Some(stream) = unsafe { streams.get(pool.device(), options.stream)? } {
            builder = builder.stream(&stream);
        }
        let (cache, streams, pool) = (builder.build()?, Known::default(), pool.clone());
        *result = create(da_kv_cache { cache, streams, pool });
        Ok(())
    })
}

/// A sequence with the longest cached prefix of the `len` tokens of `prompt`: whole blocks, and
/// never the last token, which is left to compute. If `len` is 0, `prompt` may be null.
///
/// Name spaces share nothing, so give one to each tenant or adapter. A name is UTF-8; null is "".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_kv_cache_lookup(
    cache: Option<&da_kv_cache>,
    name_space: *const c_char,
    prompt: *const u32,
    len: usize,
    sequence: Option<&mut MaybeUninit<*mut da_sequence>>,
) -> da_status {
    guarded(|| {
        let result = cleared(sequence, "sequence")?;
        // SAFETY: the header's contract.
        let (name, prompt) =
            unsafe { (text(name_space, "name_space")?, array(prompt, len, "prompt")?) };
        *result =
            create(da_sequence(given(cache, "cache")?.cache.lookup_in(name.unwrap_or(""), prompt)));
        Ok(())
    })
}

/// Pairs distinct sequences with their numbers of tokens, and has `borrow` make the references.
///
/// # Safety
/// Each array is null, or has `count` entries.
unsafe fn batch<S>(
    sequences: *const *mut da_sequence,
    tokens: *const usize,
    count: usize,
    borrow: impl Fn(NonNull<da_sequence>) -> S,
) -> Result<Vec<(S, usize)>> {
    // SAFETY: the caller's promise.
    let (sequences, tokens) =
        unsafe { (array(sequences, count, "sequences")?, array(tokens, count, "tokens")?) };
    let mut sorted = sequences.to_vec();
    sorted.sort_unstable();
    if sorted.windows(2).any(|pair| pair[0] == pair[1] && !pair[0].is_null()) {
        return Err(error!(InvalidInput, "a sequence is in the batch twice"));
    }
    let pair =
        |(&sequence, &tokens)| Ok((borrow(given(NonNull::new(sequence), "sequences[i]")?), tokens));
    sequences.iter().zip(tokens).map(pair).collect()
}

/// # Safety
/// As [`batch`], and the sequences are null or stay unchanged for `'a`.
unsafe fn shared_batch<'a>(
    sequences: *const *mut da_sequence,
    tokens: *const usize,
    count: usize,
) -> Result<Vec<(&'a Sequence, usize)>> {
    // SAFETY: the caller's promise.
    unsafe { batch(sequences, tokens, count, |sequence| &sequence.as_ref().0) }
}

/// Grows each of `count` distinct sequences by its number of `tokens`, or none of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_kv_cache_grow(
    cache: Option<&da_kv_cache>,
    sequences: *const *mut da_sequence,
    tokens: *const usize,
    count: usize,
) -> da_status {
    guarded(|| {
        // SAFETY: the header's contract; and `batch` borrows no sequence twice.
        let mut batch = unsafe { batch(sequences, tokens, count, |mut it| &mut it.as_mut().0)? };
        given(cache, "cache")?.cache.grow(&mut batch)
    })
}

/// The blocks that da_kv_cache_grow would take. It fits exactly if that is at most what
/// da_kv_cache_available_blocks gives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_kv_cache_blocks_needed(
    cache: Option<&da_kv_cache>,
    sequences: *const *mut da_sequence,
    tokens: *const usize,
    count: usize,
    blocks: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    guarded(|| {
        // SAFETY: the header's contract.
        let batch = unsafe { shared_batch(sequences, tokens, count)? };
        give(blocks, "blocks", given(cache, "cache")?.cache.blocks_needed(&batch)?)
    })
}

/// The blocks that sequences could take now: spare ones, idle ones, and those that the pool's limit
/// leaves memory for.
#[unsafe(no_mangle)]
pub extern "C" fn da_kv_cache_available_blocks(
    cache: Option<&da_kv_cache>,
    blocks: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    guarded(|| give(blocks, "blocks", given(cache, "cache")?.cache.available_blocks()))
}

/// Describes a batch for a paged-attention kernel, which will write each sequence's last `tokens`:
/// those that it has just grown by. The three arrays are on the host, and an error leaves them
/// alone.
///
/// - `tables` has `count` rows of `width` block numbers. Padding and forgotten blocks repeat a live
///   block of the batch, so a kernel may read them but must mask them.
/// - `lengths` has `count` entries.
/// - `slots` has as many as the sum of `tokens`. Each is a new token's block times the tokens in a
///   block, plus its place there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_kv_cache_describe(
    cache: Option<&da_kv_cache>,
    sequences: *const *mut da_sequence,
    tokens: *const usize,
    count: usize,
    tables: *mut i32,
    width: usize,
    lengths: *mut i32,
    slots: *mut i64,
) -> da_status {
    guarded(|| {
        let cache = &given(cache, "cache")?.cache;
        // SAFETY: the header's contract.
        let batch = unsafe { shared_batch(sequences, tokens, count)? };
        let longest = batch.iter().map(|(it, _)| it.width()).max().unwrap_or(0);
        if width < longest {
            return Err(error!(
                InvalidInput,
                "`width` is {width}, and a table has {longest} blocks"
            ));
        }
        // SAFETY: the header's contract.
        let tables = unsafe { room(tables, count.saturating_mul(width), "tables")? };
        let (mut rows, mut lens, mut new) = (vec![0; tables.len()], vec![0; count], Vec::new());
        cache.describe(&batch, &mut rows, &mut lens, &mut new)?;
        // SAFETY: the header's contract.
        let (lengths, slots) =
            unsafe { (room(lengths, count, "lengths")?, room(slots, new.len(), "slots")?) };
        fill(tables, rows);
        fill(lengths, lens);
        fill(slots, new);
        Ok(())
    })
}

fn fill<T>(places: &mut [MaybeUninit<T>], values: Vec<T>) {
    for (place, value) in places.iter_mut().zip(values) {
        place.write(value);
    }
}

/// Where a kernel finds `plane` of block 0. Token t of block n is n times the block stride, plus t
/// times the token's bytes, further on. It never changes.
#[unsafe(no_mangle)]
pub extern "C" fn da_kv_cache_plane(
    cache: Option<&da_kv_cache>,
    plane: usize,
    base: Option<&mut MaybeUninit<*mut c_void>>,
) -> da_status {
    guarded(|| {
        let result = cleared(base, "base")?;
        *result = address(given(cache, "cache")?.cache.plane(plane)?)?;
        Ok(())
    })
}

/// The bytes from one block to the next.
#[unsafe(no_mangle)]
pub extern "C" fn da_kv_cache_block_stride(
    cache: Option<&da_kv_cache>,
    stride: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    guarded(|| give(stride, "stride", given(cache, "cache")?.cache.block_stride()))
}

/// Prepares the whole cache for work on another stream, as da_pool_use_on does a block. The stream
/// must outlive the pool and the cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_kv_cache_use_on(
    cache: Option<&da_kv_cache>,
    stream: *mut c_void,
) -> da_status {
    guarded(|| {
        let da_kv_cache { cache, streams, pool } = given(cache, "cache")?;
        // SAFETY: this function's contract.
        let stream = unsafe { streams.get(pool.device(), stream)? };
        stream.as_ref().or(pool.device().stream()).map_or(Ok(()), |stream| cache.use_on(stream))
    })
}

/// Forgets the prefixes of one name space; null is "". Its sequences keep their blocks, but can
/// publish no more.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_kv_cache_clear_name_space(
    cache: Option<&da_kv_cache>,
    name_space: *const c_char,
) -> da_status {
    guarded(|| {
        // SAFETY: the header's contract.
        let name = unsafe { text(name_space, "name_space")? };
        given(cache, "cache").map(|cache| cache.cache.clear_name_space(name.unwrap_or("")))
    })
}

/// The same for every name space. da_pool_trim then returns their memory.
#[unsafe(no_mangle)]
pub extern "C" fn da_kv_cache_clear(cache: Option<&da_kv_cache>) -> da_status {
    guarded(|| given(cache, "cache").map(|cache| cache.cache.clear()))
}

/// The current figures.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_kv_cache_get_stats(
    cache: Option<&da_kv_cache>,
    stats: *mut da_kv_stats,
) -> da_status {
    guarded(|| {
        let now = given(cache, "cache")?.cache.stats();
        let figures = da_kv_stats {
            struct_size: 0,
            live_blocks: now.live_blocks(),
            idle_blocks: now.idle_blocks(),
            spare_blocks: now.spare_blocks(),
            prompt_tokens: now.prompt_tokens(),
            hit_tokens: now.hit_tokens(),
            evictions: now.evictions(),
        };
        // SAFETY: the header's contract.
        unsafe { figures.write(stats, "stats") }
    })
}

/// Destroys the handle. The cache goes once no sequence needs it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_kv_cache_destroy(cache: *mut da_kv_cache) -> da_status {
    // SAFETY: the header's contract.
    guarded(|| unsafe { destroy(cache, "cache") })
}
