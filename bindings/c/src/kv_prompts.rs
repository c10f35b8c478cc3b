//! Prompts with keys, and lookups in several KV caches at once.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;

use device_arena::{KvCache, Prompt, Result};

use super::boundary::{SizedStruct, array, give, given, text};
use super::handles::create;
use super::kv_admission::cleared_sequences;
use super::kv_cache::da_kv_cache;
use super::sequences::da_sequence;
use super::status::{da_status, guarded};

/// What the tokens from `start` up to `end` stand for, such as an image by its hash. From the block
/// in which they start, a prompt shares only with those that have the same key there.
#[repr(C)]
pub struct da_prompt_key {
    pub start: usize,
    pub end: usize,
    /// The `len` bytes of the key.
    pub bytes: *const c_void,
    pub len: usize,
}

/// A prompt's tokens, with all else that its keys and values depend on.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct da_prompt {
    pub struct_size: usize,
    pub tokens: *const u32,
    pub len: usize,
    /// UTF-8; null is "".
    pub name_space: *const c_char,
    pub keys: *const da_prompt_key,
    pub key_count: usize,
    /// If this is not 0, a lookup is for work that is running already. Otherwise its sequence gets no
    /// room that an earlier request is waiting for.
    pub running: u64,
}

// SAFETY: it is `repr(C)`, and starts with `struct_size`.
unsafe impl SizedStruct for da_prompt {}

impl da_prompt_key {
    /// # Safety
    /// The header's contract.
    unsafe fn parts(&self) -> Result<(Range<usize>, &[u8])> {
        // SAFETY: the caller's promise.
        Ok((self.start..self.end, unsafe { array(self.bytes.cast(), self.len, "bytes")? }))
    }
}

/// # Safety
/// The header's contract, for `'a`.
pub(super) unsafe fn read<'a>(
    prompt: *const da_prompt,
    caches: *const *const da_kv_cache,
    count: usize,
) -> Result<(Prompt<'a>, Vec<&'a KvCache>)> {
    // SAFETY: the caller's promise covers every pointer.
    unsafe {
        let from = da_prompt::read(prompt, "prompt")?;
        let mut prompt = Prompt::new(array(from.tokens, from.len, "tokens")?)
            .name_space(text(from.name_space, "name_space")?.unwrap_or(""));
        if from.running != 0 {
            prompt = prompt.running();
        }
        for key in array(from.keys, from.key_count, "keys")? {
            let (positions, bytes) = key.parts()?;
            prompt = prompt.key(positions, bytes);
        }
        let cache = |it: &*const da_kv_cache| Ok(&given(it.as_ref(), "caches[i]")?.cache);
        Ok((prompt, array(caches, count, "caches")?.iter().map(cache).collect::<Result<_>>()?))
    }
}

/// Gives a sequence in each of `count` caches, all with the longest prefix that every one of them
/// can serve. A model that mixes full and windowed layers has a cache for each kind; any other has
/// one. The sequences keep the prompt's keys, and publish under them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_prompt_lookup(
    prompt: *const da_prompt,
    caches: *const *const da_kv_cache,
    count: usize,
    sequences: *mut *mut da_sequence,
) -> da_status {
    guarded(|| {
        // SAFETY: the header's contract.
        let results = unsafe { cleared_sequences(sequences, count)? };
        // SAFETY: the header's contract.
        let (prompt, caches) = unsafe { read(prompt, caches, count)? };
        for (result, sequence) in results.iter_mut().zip(prompt.lookup_all(caches)) {
            result.write(create(da_sequence(sequence)));
        }
        Ok(())
    })
}

/// The length that da_prompt_lookup would find, given room for what has to come back from a lower
/// tier. It changes no figure and no order of eviction.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_prompt_peek(
    prompt: *const da_prompt,
    caches: *const *const da_kv_cache,
    count: usize,
    len: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    guarded(|| {
        // SAFETY: the header's contract.
        let (prompt, caches) = unsafe { read(prompt, caches, count)? };
        give(len, "len", prompt.peek_all(caches))
    })
}

/// Adds a key for tokens that come after the prompt, before they are published.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_sequence_add_key(
    sequence: Option<&mut da_sequence>,
    key: Option<&da_prompt_key>,
) -> da_status {
    guarded(|| {
        // SAFETY: the header's contract.
        let (positions, bytes) = unsafe { given(key, "key")?.parts()? };
        given(sequence, "sequence")?.0.add_key(positions, bytes)
    })
}
