//! Batches of a KV cache's sequences: growing them, and describing them to a kernel.

use std::mem::MaybeUninit;
use std::ptr::NonNull;

use device_arena::{Result, Sequence};

use super::boundary::{SizedStruct, array, give, given, room};
use super::kv_cache::da_kv_cache;
use super::sequences::da_sequence;
use super::status::{da_status, error, guarded};

/// Arrays on the host that the caller keeps, for da_kv_cache_write_tables. Any may be null.
///
/// Each is written whole, so the sizes can be those of a captured graph. The sequences after the
/// batch's are empty, and the slots after its tokens are -1. Padding is the null block, which a
/// kernel still has to mask.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct da_kv_tables {
    pub struct_size: usize,
    /// The most sequences, blocks of one sequence, and new tokens in all that there is room for.
    pub sequences: usize,
    pub width: usize,
    pub tokens: usize,
    /// `sequences` rows of `width` block numbers.
    pub padded: *mut i32,
    /// For each of `sequences`, its length less what da_sequence_left_out gives.
    pub lengths: *mut i32,
    /// FlashInfer's form: the rows one after another, in room for `sequences` times `width`.
    pub indices: *mut i32,
    /// Where each row starts in `indices`, and where the last ends: `sequences` + 1 entries.
    pub indptr: *mut i32,
    /// For each of `sequences`, the tokens in its last block.
    pub last_page_len: *mut i32,
    /// For each of `tokens`, its block times the tokens in a block, plus its place there.
    pub slots: *mut i64,
    /// Where each sequence starts in `slots`, and where the last ends: `sequences` + 1 entries.
    pub query_indptr: *mut i32,
}

// SAFETY: it is `repr(C)`, and starts with `struct_size`.
unsafe impl SizedStruct for da_kv_tables {}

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

/// The same for sequences of any caches, such as those from da_prompt_lookup.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_sequence_grow_all(
    sequences: *const *mut da_sequence,
    tokens: *const usize,
    count: usize,
) -> da_status {
    guarded(|| {
        // SAFETY: the header's contract; and `batch` borrows no sequence twice.
        let mut batch = unsafe { batch(sequences, tokens, count, |mut it| &mut it.as_mut().0)? };
        Sequence::grow_all(&mut batch)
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

/// Describes a batch for a paged-attention kernel, which will write each sequence's last `tokens`:
/// those that it has just grown by. An error leaves the arrays of `tables` alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_kv_cache_write_tables(
    cache: Option<&da_kv_cache>,
    sequences: *const *mut da_sequence,
    tokens: *const usize,
    count: usize,
    tables: *const da_kv_tables,
) -> da_status {
    guarded(|| {
        // SAFETY: the header's contract.
        let (batch, to) = unsafe {
            (shared_batch(sequences, tokens, count)?, da_kv_tables::read(tables, "tables")?)
        };
        let made = given(cache, "cache")?.cache.tables(&batch)?;
        let made = made.pad_to(to.sequences, to.width, to.tokens)?;
        // SAFETY: each array is null or as long as the struct says, and so as what is written to it.
        unsafe {
            fill_if_given(to.padded, &made.padded)?;
            fill_if_given(to.lengths, &made.lengths)?;
            fill_if_given(to.indices, &made.indices)?;
            fill_if_given(to.indptr, &made.indptr)?;
            fill_if_given(to.last_page_len, &made.last_page_len)?;
            fill_if_given(to.slots, &made.slots)?;
            fill_if_given(to.query_indptr, &made.query_indptr)
        }
    })
}

/// # Safety
/// `start` is null, or has room for `values`.
unsafe fn fill_if_given<T: Copy>(start: *mut T, values: &[T]) -> Result<()> {
    if !start.is_null() {
        // SAFETY: the caller's promise.
        let places = unsafe { room(start, values.len(), "tables")? };
        for (place, &value) in places.iter_mut().zip(values) {
            place.write(value);
        }
    }
    Ok(())
}
