//! Copying many blocks from one cache to another, on any two devices.

use super::store::Store;
use crate::block::{Backing, Block, BlockView};
use crate::device::{GraphRecord, Steady, Stream};
use crate::error::{Result, error};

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
    let _steady = [from, to].map(hold_off_captures);
    from.refuse_capture()?;
    to.refuse_capture()?;
    let mut order: Vec<_> = sources.iter().copied().zip(0..).collect();
    order.sort_unstable();
    targets.sort_unstable();
    let pairs: Vec<_> = order.iter().zip(&*targets).map(|(from, &to)| (from.0, to)).collect();
    for (&(_, at), &(_, target)) in order.iter().zip(&pairs) {
        targets[at] = target;
    }

    let (stride, alike) = (to.stride(), from.stride() == to.stride());
    let runs = pairs.chunk_by(|low, high| alike && (low.0 + 1, low.1 + 1) == *high).map(|run| {
        let bytes = 0..(run.len() - 1) * stride + to.layout.block_bytes();
        // SAFETY: the caller's promise covers every block of the run.
        unsafe { (from.part(run[0].0, bytes.clone()), to.part_mut(run[0].1, bytes)) }
    });
    let mut runs: Vec<_> = runs.collect();
    if copy_with_one_wait(from, to, &mut runs)? {
        return Ok(());
    }
    runs.iter_mut().try_for_each(|(source, target)| copy_run(source, target))
}

/// As [`copy_blocks`], for an eviction. Any thread's request can cause one, and cannot know whether a
/// cache's stream is about to join a capture. So it fails while there is one in the context.
///
/// # Safety
/// As `copy_blocks`.
pub unsafe fn copy_to_evict(from: (&Store, &[u32]), to: (&Store, &mut [u32])) -> Result<()> {
    let stores = [from.0, to.0];
    let _steady = stores.map(hold_off_captures);
    if stores.iter().filter_map(|it| it.streams()).any(|it| GraphRecord::any_beside(&it.own)) {
        let id = from.0.device().id();
        return Err(error!(Capturing, "{id}: cannot move KV blocks during graph capture"));
    }
    // SAFETY: the caller's promise.
    unsafe { copy_blocks(from, to) }
}

fn hold_off_captures(store: &Store) -> Option<Steady<'_>> {
    store.streams().map(|streams| streams.own.hold_off_captures())
}

/// Between the host and a GPU, queues every run on the GPU's stream and then waits once. False if
/// the devices are of other kinds.
fn copy_with_one_wait(from: &Store, to: &Store, runs: &mut [(BlockView, Block)]) -> Result<bool> {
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
