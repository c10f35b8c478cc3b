//! This crate's memory as cudarc's `CudaSlice`, which is what candle makes a tensor of.
//!
//! A slice always frees its address when it is dropped. That call arrives here, and only lets go of
//! the share that has kept the memory alive.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use cudarc::driver::{CudaSlice, CudaStream};

use super::pools::Served;
use crate::block::Writable;
use crate::device::cuda::{check, is_per_thread};
use crate::device::{Data, DeviceId, DeviceKind, Stream};
use crate::error::{Result, error};
use crate::kv_cache::KvCache;
use crate::sync::{Mutex, Rank};
use crate::tensor::{Element, TensorOf};

type Share = Box<dyn Send>;

/// By address, one share for each slice.
static LOANS: Mutex<BTreeMap<u64, Vec<Share>>> = Mutex::new(Rank::Leaf, BTreeMap::new());
/// Their number, so that a program without any takes no lock.
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// The elements of `tensor` as a slice on `stream`, with no copy. The slice has a share of the
/// tensor, so either can be dropped first.
///
/// `stream` waits for the tensor's earlier work, as after [`use_on`](crate::BlockOf::use_on). The
/// tensor's later copies, and whoever gets its memory next, wait for `stream`. For the per-thread stream
/// that holds on every thread.
///
/// ```no_run
/// use std::sync::Arc;
/// use device_arena::interop::cuda_allocator;
/// use device_arena::{CudaDevice, Pool};
///
/// let device = CudaDevice::new(0)?;
/// let stream = device.context().per_thread_stream();
/// let pool = Pool::new(device)?;
/// device_arena::install_cuda_allocator!(&pool)?;
///
/// let ours = Arc::new(pool.zeros::<f32>(&[3])?);
/// let mut slice = cuda_allocator::lend(&ours, &stream)?;
/// stream.memcpy_htod(&[1.0, 2.0, 3.0], &mut slice)?;
/// drop(slice);
/// assert_eq!(ours.to_vec()?, [1.0, 2.0, 3.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// `Unavailable` before [`install_cuda_allocator!`](crate::install_cuda_allocator) has succeeded for
/// some pool. `InvalidInput` unless the tensor is contiguous GPU memory of the stream's context;
/// otherwise as `use_on`.
pub fn lend<T: Element, O: Writable + 'static>(
    tensor: &Arc<TensorOf<T, O>>,
    stream: &Arc<CudaStream>,
) -> Result<CudaSlice<T>> {
    let (user, block) = (user(stream)?, tensor.block()?);
    let address = address(block.data())?;
    block.use_on(&user)?;
    // SAFETY: the share keeps the elements, of which every bit pattern is valid.
    unsafe { slice(address, tensor.len(), Box::new(tensor.clone()), stream) }
}

/// One [plane](KvCache::plane) of `cache` as a slice on `stream`, which runs from that plane of block 0
/// to the end of the last block. The slice keeps the cache alive, and none of its sequences.
///
/// This calls [`KvCache::use_on`].
///
/// # Errors
/// `InvalidInput` unless the plane and the stride are aligned for `T`; otherwise as `plane` and [`lend`].
///
/// # Safety
/// Only blocks in the tables of live sequences, and the null block, are used through the slice, and
/// only those that one sequence has to itself are written. The others may have no memory.
pub unsafe fn lend_plane<T: Element>(
    cache: &KvCache,
    plane: usize,
    stream: &Arc<CudaStream>,
) -> Result<CudaSlice<T>> {
    let user = user(stream)?;
    Stream::check(cache.stream(), &user)?;
    let (start, stride) = (address(cache.plane(plane)?)?, cache.block_stride());
    if !(start as usize | stride).is_multiple_of(size_of::<T>()) {
        return Err(error!(InvalidInput, "plane {plane} is not aligned for {}", T::DTYPE));
    }
    let bytes = cache.block_count() * stride - (start - address(cache.plane(0)?)?) as usize;
    cache.use_on(&user)?;
    // SAFETY: the share keeps the addresses, and the caller answers for their memory.
    unsafe { slice(start, bytes / size_of::<T>(), Box::new(cache.clone()), stream) }
}

/// Ends a loan of `address`. False if there is none.
pub(super) fn end(address: u64) -> bool {
    if COUNT.load(SeqCst) == 0 {
        return false;
    }
    let mut loans = LOANS.lock();
    let Some(shares) = loans.get_mut(&address) else { return false };
    let share = shares.pop();
    if shares.is_empty() {
        loans.remove(&address);
    }
    // The last share frees the memory, which takes other locks.
    drop(loans);
    COUNT.fetch_sub(1, SeqCst);
    drop(share);
    true
}

/// The stream that stands for all work through a slice on `stream`.
fn user(stream: &Arc<CudaStream>) -> Result<Stream> {
    if Served::all().next().is_none() {
        return Err(error!(
            Unavailable,
            "cannot lend memory before `install_cuda_allocator!`: cudarc would have the driver free it"
        ));
    }
    // The slice can go to any thread, and the legacy stream is ordered with the streams of them all.
    if is_per_thread(stream) {
        return Stream::from_cuda(&stream.context().default_stream());
    }
    Stream::from_cuda(stream)
}

fn address(data: Data) -> Result<u64> {
    match data {
        Data::Device(address) => Ok(address),
        _ => Err(error!(InvalidInput, "only memory of a CUDA device can be lent to cudarc")),
    }
}

/// # Safety
/// `share` keeps `len` elements at `address`, in the context of `stream`.
unsafe fn slice<T>(
    address: u64,
    len: usize,
    share: Share,
    stream: &Arc<CudaStream>,
) -> Result<CudaSlice<T>> {
    // cudarc would panic at an error that an earlier call has left in the context.
    if let Err(cause) = stream.context().bind_to_thread() {
        let id = DeviceId::new(DeviceKind::Cuda, stream.context().ordinal());
        check(id, "an earlier call of cudarc", cause.0)?;
    }
    // An empty tensor's address may be another block's. Freeing the null pointer does nothing.
    let address = if len == 0 { 0 } else { address };
    // SAFETY: the caller's promise. The slice's free finds the loan.
    let slice = unsafe { stream.upgrade_device_ptr(address, len) };
    if len > 0 {
        COUNT.fetch_add(1, SeqCst);
        LOANS.lock().entry(address).or_default().push(share);
    }
    Ok(slice)
}
