//! Admitting a request to KV caches in one call.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use device_arena::kv_cache::Admission;
use device_arena::{Result, Sequence};

use super::boundary::{SizedStruct, array, cleared, given, room};
use super::handles::create;
use super::kv_cache::da_kv_cache;
use super::kv_prompts::{da_prompt, read};
use super::pool::{Family, da_pool};
use super::sequences::da_sequence;
use super::status::{da_status, error, guarded};
use super::waits::{Served, da_wait, da_wake};

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct da_admit_options {
    pub struct_size: usize,
    /// More room that is kept for the request's own blocks, such as activations.
    pub reserve: usize,
    /// How long to wait for room, in line with others. UINT64_MAX waits for ever.
    pub wait_ms: u64,
    /// The request's parent, such as a tenant. It is the caches' pool, as by default, or one within that.
    pub under: *const da_pool,
}

// SAFETY: it is `repr(C)`, and starts with `struct_size`.
unsafe impl SizedStruct for da_admit_options {}

/// Places for `count` sequences, which hold null until the call succeeds.
///
/// # Safety
/// As [`room`].
pub(super) unsafe fn cleared_sequences<'a>(
    sequences: *mut *mut da_sequence,
    count: usize,
) -> Result<&'a mut [MaybeUninit<*mut da_sequence>]> {
    // SAFETY: the caller's promise.
    let places = unsafe { room(sequences, count, "sequences")? };
    places.fill(MaybeUninit::new(ptr::null_mut()));
    Ok(places)
}

/// # Safety
/// The header's contract.
unsafe fn admission(
    prompt: *const da_prompt,
    caches: *const *const da_kv_cache,
    count: usize,
    tokens: usize,
    options: *const da_admit_options,
) -> Result<(Admission<Vec<Sequence>>, Arc<Family>)> {
    // SAFETY: the caller's promise covers every pointer.
    unsafe {
        let first = array(caches, count, "caches")?.first().and_then(|cache| cache.as_ref());
        let family = given(first, "caches[0]")?.family.upgrade().ok_or_else(|| {
            error!(InvalidInput, "cannot admit a request: the cache's pool has been destroyed")
        })?;
        let (prompt, caches) = read(prompt, caches, count)?;
        let options = da_admit_options::read_options(options)?;
        let mut admission = (prompt.admit_all(caches, tokens))
            .reserve(options.reserve)
            .wait(Duration::from_millis(options.wait_ms));
        if let Some(parent) = options.under.as_ref() {
            admission = admission.under(&parent.pool);
        }
        Ok((admission, family))
    }
}

/// Gives a child pool for a request, and what da_prompt_lookup would: a sequence in each of `count`
/// caches. Each has room to reach so many `tokens`, the prompt included, and its blocks count as the
/// request's. All or nothing; after a refusal, see da_last_error_is_temporary. `options` may be null.
/// The caches' pool, or another of its family, must not have been destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_prompt_admit(
    prompt: *const da_prompt,
    caches: *const *const da_kv_cache,
    count: usize,
    tokens: usize,
    options: *const da_admit_options,
    request: Option<&mut MaybeUninit<*mut da_pool>>,
    sequences: *mut *mut da_sequence,
) -> da_status {
    guarded(|| {
        let result = cleared(request, "request")?;
        // SAFETY: the header's contract.
        let (places, (admission, family)) = unsafe {
            (
                cleared_sequences(sequences, count)?,
                admission(prompt, caches, count, tokens, options)?,
            )
        };
        let (pool, sequences) = admission.build()?;
        *result = create(da_pool { family, pool });
        for (place, sequence) in places.iter_mut().zip(sequences) {
            place.write(create(da_sequence(sequence)));
        }
        Ok(())
    })
}

/// The same for an event loop: gives a wait, from which da_wait_poll gives the request and its
/// sequences. It copies the prompt, and takes no account of `wait_ms`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_prompt_begin_admission(
    prompt: *const da_prompt,
    caches: *const *const da_kv_cache,
    count: usize,
    tokens: usize,
    options: *const da_admit_options,
    wake: da_wake,
    context: *mut c_void,
    wait: Option<&mut MaybeUninit<*mut da_wait>>,
) -> da_status {
    guarded(|| {
        let result = cleared(wait, "wait")?;
        // SAFETY: the header's contract, and that of `da_wake`.
        unsafe {
            let (admission, family) = admission(prompt, caches, count, tokens, options)?;
            let waiting = admission.into_future();
            let future = async { waiting.await.map(|(pool, all)| Served::New(pool, all)) };
            *result = create(da_wait::new(future, family, count, wake, context)?);
        }
        Ok(())
    })
}
