//! Copying many blocks from one cache to another, on any two devices.

use super::eager::Eager;
use super::store::Store;
use crate::block::{Backing, Block, BlockView};
use crate::device::Stream;
use crate::error::Result;

/// Copies each of `sources` to one of `targets`, and reorders `targets` to match. Neighbours go to
/// neighbours where they can, since those take one copy together.
///
/// # Safety
/// The caches have one layout. Nobody writes the sources, and the targets are the caller's alone.
pub unsafe fn copy_blocks(
    (from, sources): (&Store, &[u32]),
    (to, targets): (&Store, &mut [u32]),
) -> Result<()> {
    if sources.is_empty() {
        return Ok(());
    }
    let mut order: Vec<_> = sources.iter().copied().zip(0..).collect();
    order.sort_unstable();
    targets.sort_unstable();
    let pairs: Vec<_> = order.iter().zip(&*targets).map(|(from, &to)| (from.0, to)).collect();
    for (&(_, at), &(_, target)) in order.iter().zip(&pairs) {
        targets[at] = target;
    }

    // SAFETY: the caller's promise.
    from.eagerly(|from| to.eagerly(|to| unsafe { copy_pairs(from, to, &pairs) }))
}

/// # Safety
/// As [`copy_blocks`], for each source and its target.
unsafe fn copy_pairs(from: &Eager<'_>, to: &Eager<'_>, pairs: &[(u32, u32)]) -> Result<()> {
    let (stride, alike) = (to.store.stride(), from.store.stride() == to.store.stride());
    let runs = pairs.chunk_by(|low, high| alike && (low.0 + 1, low.1 + 1) == *high).map(|run| {
        let bytes = 0..(run.len() - 1) * stride + to.store.layout.block_bytes();
        // SAFETY: the caller's promise covers every block of the run.
        unsafe { (from.part(run[0].0, bytes.clone()), to.part_mut(run[0].1, bytes)) }
    });
    let mut runs: Vec<_> = runs.collect();
    if copy_with_one_wait(from, to, &mut runs)? {
        return Ok(());
    }
    runs.iter_mut().try_for_each(|(source, target)| copy_run(source, target))
}

/// Between the host and a GPU, queues every run on the GPU's stream and then waits once. False if
/// the devices are of other kinds.
fn copy_with_one_wait(
    from: &Eager<'_>,
    to: &Eager<'_>,
    runs: &mut [(BlockView, Block)],
) -> Result<bool> {
    let (upload, download) = (from.data().host().is_some(), to.data().host().is_some());
    let gpu = if upload { to } else { from };
    let (Some(streams), true) = (gpu.streams(), upload || download) else {
        return Ok(false);
    };
    let (device, stream) = (gpu.device(), Some(streams.join()?));
    let runs = runs.iter_mut();
    if upload {
        let runs = runs.map(|(source, target)| Ok((target.offset(), source.as_slice()?)));
        // SAFETY: each range is a writable block's, and the stream is behind all work on them.
        unsafe { device.write_many(&runs.collect::<Result<Vec<_>>>()?, stream)? };
    } else {
        let runs = runs.map(|(source, target)| Ok((source.offset(), target.as_mut_slice()?)));
        // SAFETY: each range is a view's, and the stream is behind all work on them.
        unsafe { device.read_many(&mut runs.collect::<Result<Vec<_>>>()?, stream)? };
    }
    Ok(true)
}

/// As `copy_from`, which does not reach from one GPU context to another.
fn copy_run(source: &BlockView, target: &mut Block) -> Result<()> {
    match source.stream().zip(target.stream()) {
        Some((from, to)) if Stream::check(Some(from), to).is_err() => {
            target.copy_through_host(*source)
        }
        _ => target.copy_from(source),
    }
}
