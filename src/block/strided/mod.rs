//! Copies between tensors that are not contiguous, on any device.
//!
//! A [`Walk`] lists the *runs* to copy: stretches of bytes that are contiguous on both sides. `host`
//! copies them if the host can reach both sides, and `device` otherwise.
//!
//! The bytes between the runs may belong to another tensor, in use on another thread. Nothing here
//! reads them, writes them or makes a slice over them.

mod device;
mod host;
#[cfg(target_arch = "x86_64")]
mod square;

use self::device::OnDevice;
use super::{Block, BlockView};
use crate::align::within;
use crate::error::Result;
use crate::shape::{Axis, Walk};

/// What a strided copy reads.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Block(BlockView<'a>),
    Slice(&'a [u8]),
    /// Zeros at every offset, which makes the copy a fill.
    Zeros,
}

/// What a strided copy writes.
pub(crate) enum Target<'a> {
    Block(Block<'a>),
    Slice(&'a mut [u8]),
}

/// Copies each run of `walk` from `source` to `target`.
pub(crate) fn copy_strided(source: Source<'_>, mut target: Target<'_>, walk: &Walk) -> Result<()> {
    if walk.axes.is_empty() {
        return copy_run(source, 0, &mut target, 0, walk.run);
    }
    if let Source::Block(block) = source {
        block.check_awake()?;
    }
    if let Target::Block(block) = &target {
        block.check_awake()?;
    }
    let (read, written) = walk.extents();
    let (to, room) = match &mut target {
        Target::Block(block) => (block.data().host().map(|start| start.as_ptr()), block.len()),
        Target::Slice(slice) => (Some(slice.as_mut_ptr()), slice.len()),
    };
    within(0, written, room)?;
    let from = match source {
        Source::Block(block) => {
            block.narrow(0..read)?.data().host().map(|at| at.as_ptr().cast_const())
        }
        Source::Slice(slice) => within(0, read, slice.len()).map(|_| Some(slice.as_ptr()))?,
        Source::Zeros => None,
    };
    match (source, from, to) {
        // SAFETY: the runs lie within the two sides, and the target has its own to itself.
        (_, Some(from), Some(to)) => unsafe { host::copy(from, to, walk) },
        // SAFETY: likewise.
        (Source::Zeros, _, Some(to)) => unsafe { host::zero(to, walk) },
        // SAFETY: likewise.
        _ if unsafe { copy_on_device((source, from), (&target, to), walk)? } => {}
        _ => Axis::try_for_each(&walk.axes, |from, to| {
            copy_run(source, from, &mut target, to, walk.run)
        })?,
    }
    Ok(())
}

/// For memory that the host cannot reach. Each side comes with its address if it is on the host.
/// False if the device cannot make the whole copy at once.
///
/// # Safety
/// The runs lie within the two sides, and the target has its own to itself.
unsafe fn copy_on_device(
    (source, from): (Source<'_>, Option<*const u8>),
    (target, to): (&Target<'_>, Option<*mut u8>),
    walk: &Walk,
) -> Result<bool> {
    let source = if let Source::Block(block) = source { Some(block) } else { None };
    let block = match target {
        Target::Block(block) if to.is_none() => Some(block.view()),
        _ => source,
    };
    let prepared = block.as_ref().map(|block| OnDevice::prepare(block, walk)).transpose()?;
    let Some(device) = prepared.flatten() else { return Ok(false) };
    // SAFETY: the caller's promise.
    unsafe {
        match (from, to) {
            (Some(from), _) => device.upload(from, walk),
            (_, Some(to)) => device.download(to, walk),
            (None, None) => device.write_from(source, walk),
        }
    }
}

/// Copies `len` bytes from offset `from` of `source` to offset `to` of `target`.
fn copy_run(
    source: Source<'_>,
    from: usize,
    target: &mut Target<'_>,
    to: usize,
    len: usize,
) -> Result<()> {
    let (from, to) = (from..from + len, to..to + len);
    match target {
        Target::Block(target) => {
            let mut target = target.view_mut().narrow(to)?;
            match source {
                Source::Block(source) => target.copy_from(&source.narrow(from)?),
                Source::Slice(source) => target.copy_from_host(&source[from]),
                Source::Zeros => target.zero(),
            }
        }
        Target::Slice(target) => {
            match source {
                Source::Block(source) => source.narrow(from)?.copy_to_host(&mut target[to])?,
                Source::Slice(source) => target[to].copy_from_slice(&source[from]),
                Source::Zeros => target[to].fill(0),
            }
            Ok(())
        }
    }
}
