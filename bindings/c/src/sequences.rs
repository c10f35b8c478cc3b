//! The sequences of a KV cache.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use device_arena::Sequence;

use super::boundary::{address, array, cleared, give, given};
use super::handles::{create, destroy};
use super::status::{da_status, guarded};

/// The keys and values of one request's tokens. Any number of threads may read it at once, through
/// the functions that take it as const.
pub struct da_sequence(pub(super) Sequence);

/// The number of tokens, forgotten ones included.
#[unsafe(no_mangle)]
pub extern "C" fn da_sequence_len(
    sequence: Option<&da_sequence>,
    len: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    guarded(|| give(len, "len", given(sequence, "sequence")?.0.len()))
}

/// The position after the last token that has been forgotten, or 0.
#[unsafe(no_mangle)]
pub extern "C" fn da_sequence_start(
    sequence: Option<&da_sequence>,
    start: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    guarded(|| give(start, "start", given(sequence, "sequence")?.0.start()))
}

/// The number of each block, in order. The array is valid until the sequence is next passed to a
/// function that may change it.
#[unsafe(no_mangle)]
pub extern "C" fn da_sequence_table(
    sequence: Option<&da_sequence>,
    table: Option<&mut MaybeUninit<*const u32>>,
    len: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    guarded(|| {
        let result = given(table, "table")?.write(ptr::null());
        let blocks = given(sequence, "sequence")?.0.table();
        give(len, "len", blocks.len()).map(|()| *result = blocks.as_ptr())
    })
}

/// The tokens of the forgotten blocks that the table leaves out. A kernel finds each later token so
/// many places before its position.
#[unsafe(no_mangle)]
pub extern "C" fn da_sequence_left_out(
    sequence: Option<&da_sequence>,
    tokens: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    guarded(|| give(tokens, "tokens", given(sequence, "sequence")?.0.left_out()))
}

/// Adds `tokens` that are this sequence's alone, all or none. They read as zeros. In a cache with a
/// window, the sequence first forgets what has slid out of that.
#[unsafe(no_mangle)]
pub extern "C" fn da_sequence_grow(sequence: Option<&mut da_sequence>, tokens: usize) -> da_status {
    guarded(|| given(sequence, "sequence")?.0.grow(tokens))
}

/// The most tokens that da_sequence_grow would add now. On a device without pages it may add more,
/// since this leaves out what other caches could give up.
#[unsafe(no_mangle)]
pub extern "C" fn da_sequence_room(
    sequence: Option<&da_sequence>,
    tokens: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    guarded(|| give(tokens, "tokens", given(sequence, "sequence")?.0.room()))
}

/// A second sequence with the same tokens. It shares every block until one of them writes it.
#[unsafe(no_mangle)]
pub extern "C" fn da_sequence_fork(
    sequence: Option<&da_sequence>,
    second: Option<&mut MaybeUninit<*mut da_sequence>>,
) -> da_status {
    guarded(|| {
        let result = cleared(second, "second")?;
        *result = create(da_sequence(given(sequence, "sequence")?.0.fork()));
        Ok(())
    })
}

/// Drops the tokens from position `len` on.
#[unsafe(no_mangle)]
pub extern "C" fn da_sequence_truncate(
    sequence: Option<&mut da_sequence>,
    len: usize,
) -> da_status {
    guarded(|| given(sequence, "sequence").map(|sequence| sequence.0.truncate(len)))
}

/// Forgets the tokens before `position`, as a sliding window does. Positions stay as they are.
#[unsafe(no_mangle)]
pub extern "C" fn da_sequence_forget_before(
    sequence: Option<&mut da_sequence>,
    position: usize,
) -> da_status {
    guarded(|| given(sequence, "sequence").map(|sequence| sequence.0.forget_before(position)))
}

/// Adds `tokens` that are never written nor published, and take no memory. All earlier tokens are
/// forgotten too.
#[unsafe(no_mangle)]
pub extern "C" fn da_sequence_skip(sequence: Option<&mut da_sequence>, tokens: usize) -> da_status {
    guarded(|| given(sequence, "sequence")?.0.skip(tokens))
}

/// Lets later lookups find the whole blocks among the first `len` positions, whose `tokens` these
/// are. Their keys and values must have been written. Those blocks are read-only from now on, and
/// outlive the sequence. Tokens that differ from those that it was looked up with are an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_sequence_publish(
    sequence: Option<&mut da_sequence>,
    tokens: *const u32,
    len: usize,
) -> da_status {
    // SAFETY: the header's contract.
    guarded(|| given(sequence, "sequence")?.0.publish(unsafe { array(tokens, len, "tokens")? }))
}

/// Where another sequence published the same prefix first, takes that one's blocks and frees its
/// own. Gives the number of entries of the table that have changed.
#[unsafe(no_mangle)]
pub extern "C" fn da_sequence_deduplicate(
    sequence: Option<&mut da_sequence>,
    changed: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    guarded(|| {
        given(changed, "changed")?.write(given(sequence, "sequence")?.0.deduplicate());
        Ok(())
    })
}

/// Where one token's bytes in one plane are, to read. The later tokens of its block follow it. The
/// address is valid until the sequence is next passed to a function that may change it.
#[unsafe(no_mangle)]
pub extern "C" fn da_sequence_token(
    sequence: Option<&da_sequence>,
    plane: usize,
    position: usize,
    token: Option<&mut MaybeUninit<*const c_void>>,
) -> da_status {
    guarded(|| {
        let result = given(token, "token")?.write(ptr::null());
        *result = address(given(sequence, "sequence")?.0.token(plane, position)?.data())?;
        Ok(())
    })
}

/// The same, to write. If its block is shared, the sequence gets a copy first. The address may be
/// written until the sequence is forked, published, cut, moved or destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn da_sequence_token_mut(
    sequence: Option<&mut da_sequence>,
    plane: usize,
    position: usize,
    token: Option<&mut MaybeUninit<*mut c_void>>,
) -> da_status {
    guarded(|| {
        let result = cleared(token, "token")?;
        *result = address(given(sequence, "sequence")?.0.token_mut(plane, position)?.data())?;
        Ok(())
    })
}

/// Destroys the sequence, and frees the blocks that it alone has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_sequence_destroy(sequence: *mut da_sequence) -> da_status {
    // SAFETY: the header's contract.
    guarded(|| unsafe { destroy(sequence, "sequence") })
}
