//! The KV cache.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::{Arc, Weak};

use device_arena::{KvCache, Pool, Prompt};

use super::boundary::{SizedStruct, address, array, cleared, give, given, text};
use super::handles::{create, destroy};
use super::pool::{Family, da_pool};
use super::sequences::da_sequence;
use super::status::{da_status, guarded};
use super::streams::Known;

/// The keys and values of a language model's sequences, in shared blocks under a pool's limit. Any
/// number of threads may use it at once.
pub struct da_kv_cache {
    pub(super) cache: KvCache,
    streams: Known,
    pool: Pool,
    /// For the requests that it admits. The family's blocks are freed with its last pool.
    pub(super) family: Weak<Family>,
}

/// For `zeroed`: slots that no token has been written to hold left-overs, such as another tenant's keys.
pub const DA_NOT_ZEROED: u64 = 2;

/// In place of the null block's number, while there is none.
pub const DA_NO_BLOCK: u32 = 0xFFFF_FFFF;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct da_kv_options {
    pub struct_size: usize,
    /// The tokens in a block; 16 by default. FlashAttention wants a multiple of 256.
    pub block_tokens: usize,
    /// The most blocks that the cache may have, cached prefixes included. With neither this nor a
    /// limit, idle prefixes keep to a quarter of the device's memory.
    pub max_blocks: usize,
    /// New blocks, and slots that were cut off, read as zeros unless this is DA_NOT_ZEROED.
    pub zeroed: u64,
    /// The cudaStream_t that the blocks belong to. It must outlive the pool and the cache.
    pub stream: *mut c_void,
    /// The most earlier tokens that a token attends to. A hit then needs only the blocks in the
    /// window that ends there, and a sequence that grows forgets those that lie before it.
    pub window: usize,
    /// The blocks of so many tokens at the start of each sequence are never forgotten.
    pub keep_first: usize,
    /// A cache with the same planes and block tokens, to which blocks are copied before they are
    /// evicted, and from which they come back on a hit. Only one cache at a time spills to it.
    pub spill_to: *const da_kv_cache,
    /// If this is not 0, the null block is made at once, and not when a plane or a table is first
    /// asked for.
    pub null_block: u64,
    /// Where the planes differ in size, a token's bytes in each of them, in place of `token_bytes`.
    pub plane_token_bytes: *const usize,
    /// If this is not 0, idle prefixes are saved when the pool sleeps, and wake with it if there is
    /// room. By default they go to the lower tier, or are lost.
    pub save_prefixes: u64,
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
    /// Those of the hits that came from a lower tier.
    pub lower_hit_tokens: u64,
    /// The blocks that were copied to the lower tier.
    pub spills: u64,
}

// SAFETY: it is `repr(C)`, and starts with `struct_size`.
unsafe impl SizedStruct for da_kv_options {}

// SAFETY: it is `repr(C)`, and starts with `struct_size`.
unsafe impl SizedStruct for da_kv_stats {}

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
        let da_pool { pool, family } = given(pool, "pool")?;
        // SAFETY: the header's contract.
        let options = unsafe { da_kv_options::read_options(options)? };
        let listed = if options.plane_token_bytes.is_null() { 0 } else { planes };
        // SAFETY: the header's contract.
        let mut builder =
            match unsafe { array(options.plane_token_bytes, listed, "plane_token_bytes")? } {
                [] => KvCache::builder(pool, planes, token_bytes),
                [first, rest @ ..] => rest
                    .iter()
                    .fold(KvCache::builder(pool, 1, *first), |it, &size| it.more_planes(1, size)),
            };
        builder =
            builder.zeroed(options.zeroed != DA_NOT_ZEROED).null_block(options.null_block != 0);
        builder = builder.keep_first(options.keep_first).save_prefixes(options.save_prefixes != 0);
        if options.window > 0 {
            builder = builder.window(options.window);
        }
        // SAFETY: the header's contract.
        if let Some(lower) = unsafe { options.spill_to.as_ref() } {
            builder = builder.spill_to(&lower.cache);
        }
        if options.block_tokens > 0 {
            builder = builder.block_tokens(options.block_tokens);
        }
        if options.max_blocks > 0 {
            builder = builder.max_blocks(options.max_blocks);
        }
        // SAFETY: the contract of that option.
        if let Some(stream) = unsafe { family.streams.get(pool.device(), options.stream)? } {
            builder = builder.stream(&stream);
        }
        let (cache, streams, pool) = (builder.build()?, Known::default(), pool.clone());
        *result = create(da_kv_cache { cache, streams, pool, family: Arc::downgrade(family) });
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
        let prompt = Prompt::new(prompt).name_space(name.unwrap_or(""));
        *result = create(da_sequence(prompt.lookup(&given(cache, "cache")?.cache)));
        Ok(())
    })
}

/// Copies the sequence into `cache`, which has the same sizes and may be on another device, and
/// frees it where it was. Blocks that `cache` has already are shared. After an error it is as it was.
#[unsafe(no_mangle)]
pub extern "C" fn da_sequence_move_to(
    sequence: Option<&mut da_sequence>,
    cache: Option<&da_kv_cache>,
) -> da_status {
    guarded(|| given(sequence, "sequence")?.0.move_to(&given(cache, "cache")?.cache))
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

/// Where a kernel finds `plane` of block 0. Token t of block n is n times the block stride, plus t
/// times the token's bytes, further on. It never changes. The first call makes the null block, so
/// make it before the cache is full.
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

/// The count of blocks that a kernel is told: every block has a lower number. It never changes, and
/// only the blocks that are in a table need have memory.
#[unsafe(no_mangle)]
pub extern "C" fn da_kv_cache_block_count(
    cache: Option<&da_kv_cache>,
    count: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    guarded(|| give(count, "count", given(cache, "cache")?.cache.block_count()))
}

/// The number of the block of zeros, or DA_NO_BLOCK until a plane or a table has been asked for.
#[unsafe(no_mangle)]
pub extern "C" fn da_kv_cache_null_block(
    cache: Option<&da_kv_cache>,
    block: Option<&mut MaybeUninit<u32>>,
) -> da_status {
    guarded(|| {
        give(block, "block", given(cache, "cache")?.cache.null_block().unwrap_or(DA_NO_BLOCK))
    })
}

/// Prepares the whole cache for work on another stream, as da_pool_use_on does a block. Call
/// da_pool_forget_stream before you destroy the stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_kv_cache_use_on(
    cache: Option<&da_kv_cache>,
    stream: *mut c_void,
) -> da_status {
    guarded(|| {
        let da_kv_cache { cache, streams, pool, .. } = given(cache, "cache")?;
        // SAFETY: this function's contract.
        let stream = unsafe { streams.get(pool.device(), stream)? };
        stream.as_ref().or(pool.device().stream()).map_or(Ok(()), |stream| cache.use_on(stream))
    })
}

/// Forgets the prefixes of one name space in every tier; null is "". Its sequences keep their
/// blocks, but can publish no more.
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
            lower_hit_tokens: now.lower_hit_tokens(),
            spills: now.spills(),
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
