//! Allocating and freeing, in the order that the driver's own functions promise.

use std::ptr::{self, NonNull};

use super::entry::Handle;
use super::foreign::Event;
use super::pools::Served;
use super::{captures, streams};
use crate::device::Stream;
use crate::error::{ErrorKind, Result};
use crate::pool::PoolBlock;

/// A block that any stream can use at once.
pub fn alloc(served: &Served, len: usize) -> Result<u64> {
    let block = serve(|| served.pool().alloc(len))?;
    // The memory's last user may still be running, and only the block's own stream follows that.
    block.stream().map_or(Ok(()), Stream::synchronize)?;
    keep(served, block)
}

/// A block for the later work of `stream`.
pub fn alloc_on(served: &Served, len: usize, stream: &Stream) -> Result<u64> {
    let pool = captures::memory_of(served, stream)?.unwrap_or_else(|| served.pool());
    keep(served, serve(|| pool.request().stream(stream).alloc(len))?)
}

/// Makes a request, and again if a graph was destroyed meanwhile, as by a hook. That graph's memory is
/// not free yet when the pool itself tries again.
fn serve(request: impl Fn() -> Result<PoolBlock>) -> Result<PoolBlock> {
    loop {
        let destroyed = captures::destroyed();
        captures::catch_up();
        let outcome = request();
        let is_short = outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::OutOfMemory);
        if !is_short || captures::destroyed() == destroyed {
            return outcome;
        }
    }
}

fn keep(served: &Served, block: PoolBlock) -> Result<u64> {
    served.installed.keep_for_bridge(block).map(|pointer| pointer.addr().get() as u64)
}

/// The block at `address`, unless the driver has allocated that.
///
/// # Safety
/// The program has given the memory up.
pub unsafe fn take(address: u64) -> Option<(&'static Served, PoolBlock)> {
    let pointer = NonNull::new(ptr::without_provenance_mut(address as usize))?;
    // SAFETY: the caller's promise.
    Served::all().find_map(|it| Some((it, unsafe { it.installed.take_for_bridge(pointer) }?)))
}

/// Frees a block that any stream may still have work on.
pub fn free(served: &Served, block: PoolBlock) -> Result<()> {
    let Err(error) = served.installed.device().synchronize() else { return Ok(()) };
    park(block);
    if error.kind() == ErrorKind::Capturing { Ok(()) } else { Err(error) }
}

/// Frees a block after the next wait for the whole GPU.
fn park(mut block: PoolBlock) {
    block.park_when_dropped();
    drop(block);
    captures::note_parked();
}

/// Frees a block behind the work of the stream `handle`.
///
/// # Safety
/// As [`streams::find`].
pub unsafe fn free_on(served: &Served, block: PoolBlock, handle: Handle) -> Result<()> {
    // SAFETY: the caller's promise.
    let ordered = match unsafe { streams::find_in(served, handle) } {
        Ok(Some(stream)) if block.stream() == Some(&stream) => Ok(()),
        Ok(Some(stream)) => block.record_stream(&stream),
        // A pool cannot follow a stream of another context, so the host does, unless that would
        // ruin the stream's capture.
        // SAFETY: the caller's promise.
        Ok(None) => match unsafe { Event::record(block.device_id(), handle) } {
            Ok(Some(event)) => event.wait(),
            Ok(None) => {
                park(block);
                return Ok(());
            }
            Err(error) => Err(error),
        },
        Err(error) => Err(error),
    };
    if ordered.is_err() {
        park(block);
    }
    ordered
}

/// What the calling thread could allocate, on a GPU that has `free` bytes besides the pool's.
pub fn room(served: &Served, free: usize) -> usize {
    captures::catch_up();
    let pool = served.pool();
    let stats = pool.lineage().last().expect("a pool is in its own lineage").stats();
    let unused = (stats.held_bytes() + stats.sleeping_bytes()).saturating_sub(stats.live_bytes());
    pool.available().min(free + unused)
}
