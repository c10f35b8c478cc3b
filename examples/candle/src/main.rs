//! Stock candle on GPU 0: first on the driver's allocator, and then on a pool.
//!
//! usage: candle [--stand-in] [model.safetensors of SmolLM2-135M]
//!
//! The stand-ins' kernels compute nothing, so `--stand-in` compares nothing with stock candle.

mod model;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_core::cuda::cudarc::driver::{CudaSlice, sys};
use candle_core::op::BackpropOp;
use candle_core::{CudaStorage, Device, Shape, Storage, Tensor};
use device_arena::interop::cuda_allocator::{lend, lend_plane, take_error, with_pool};
use device_arena::{CpuDevice, CudaDevice, KvCache, Pool};

use model::{Model, Reply, bits};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const MIB: usize = 1 << 20;
const PROMPT: usize = 512;
const NEW_TOKENS: usize = 16;

fn main() -> Result {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let computes = !arguments.iter().any(|it| it == "--stand-in");
    let weights = arguments.iter().find(|it| *it != "--stand-in").map(Path::new);
    let device = Device::new_cuda(0)?;

    let stock = Model::load(weights, &device)?;
    let (expected, stock_time) = best_of_three(&stock)?;
    let stock_peak = peak_of_the_driver(&device)?;

    let pool = Pool::builder(CudaDevice::new(0)?).limit(1024 * MIB).build()?;
    device_arena::install_cuda_allocator!(&pool)?;
    drop(stock); // The driver frees what it has allocated.

    let for_weights = pool.child().build()?;
    let model = with_pool(&for_weights, || Model::load(weights, &device))??;
    let (reply, time) = best_of_three(&model)?;
    let stats = pool.stats();
    println!("{} tensors came from the pool; tokens {:?}", stats.allocations(), reply.tokens);
    let check = |reply: Reply, when: &str| {
        assert!(!computes || reply == expected, "another reply {when}: {:?}", reply.tokens);
    };
    check(reply, "on the pool");

    model.generate(4096, 1).err().ok_or("a prompt of 4,096 tokens has passed the limit")?;
    println!("refused: {}", take_error().ok_or("the pool did not refuse it")?);
    check(model.generate(PROMPT, NEW_TOKENS)?, "after a refusal");

    for reply in two_requests(&pool, &model)? {
        check(reply, "in a child pool");
    }
    let (eager, replayed) = eager_and_replayed(&pool, &model, &device)?;
    assert!(!computes || eager == replayed, "the graph gives other logits");
    lend_memory(&pool, &device)?;

    let host = Pool::new(CpuDevice::new()?)?;
    // SAFETY: the model does not run until its pool wakes.
    let slept = unsafe { for_weights.sleep(&host)? };
    let (saved, held) = (slept.saved_bytes() / MIB, pool.stats().held_bytes() / MIB);
    println!("asleep, {saved} MiB are on the host, and the pool holds {held} MiB");
    for_weights.wake()?;
    check(model.generate(PROMPT, NEW_TOKENS)?, "after a sleep");

    drop(model);
    pool.trim()?;
    assert_eq!(for_weights.stats().held_bytes(), 0);
    let [live, held, stock] = [stats.live_peak(), stats.held_peak(), stock_peak].map(|it| it / MIB);
    println!("the pool held {held} MiB at most, for a live peak of {live} MiB");
    if computes {
        println!("same tokens; pool {time:.0?}, {held} MiB; stock {stock_time:.0?}, {stock} MiB");
    }
    Ok(())
}

fn best_of_three(model: &Model) -> Result<(Reply, Duration)> {
    let timed = || -> Result<_> {
        let start = Instant::now();
        Ok((model.generate(PROMPT, NEW_TOKENS)?, start.elapsed()))
    };
    let runs = [timed()?, timed()?, timed()?];
    Ok(runs.into_iter().min_by_key(|(_, time)| *time).expect("there are three"))
}

/// The most that the driver's own pool has held.
fn peak_of_the_driver(device: &Device) -> Result<usize> {
    let gpu = device.as_cuda_device()?.cuda_stream().context().cu_device();
    let (mut pool, mut peak) = (std::ptr::null_mut(), 0usize);
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH;
    // SAFETY: the driver writes one handle, and one integer of 64 bits.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, gpu).result()?;
        sys::cuMemPoolGetAttribute(pool, attribute, (&raw mut peak).cast()).result()?;
    }
    Ok(peak)
}

/// Each request has a thread, and a child pool with a limit of its own.
///
/// A candle device has one handle of cuBLAS, which threads should not share, so they take turns.
fn two_requests(pool: &Pool, model: &Model) -> Result<Vec<Reply>> {
    let serve = || -> Result<Reply> {
        let request = pool.child().limit(128 * MIB).build()?;
        let reply = with_pool(&request, || model.generate(PROMPT, NEW_TOKENS))??;
        println!("a request had {} MiB live at most", request.stats().live_peak() / MIB);
        Ok(reply)
    };
    let on_a_thread = |_| std::thread::scope(|it| it.spawn(serve).join().expect("it has panicked"));
    (0..2).map(on_a_thread).collect()
}

/// The logits of one token: computed as usual, and by a graph that was captured for another token.
fn eager_and_replayed(pool: &Pool, model: &Model, device: &Device) -> Result<(Vec<u32>, Vec<u32>)> {
    let (gpu, mut cache) = (device.as_cuda_device()?, model.new_cache(false)?);
    let (stream, input) = (gpu.cuda_stream(), model.input(&[1000])?);
    // candle uploads its kernels' parameters in a first pass, since a capture cannot.
    let _parameters = gpu.enable_cuda_graph_htod_cache();
    let eager = bits(&model.forward(&model.input(&[2000])?, 0, &mut cache)?)?;

    let before = pool.stats().allocations();
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let logits = model.forward(&input, 0, &mut cache)?;
    let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0))?.ok_or("no graph")?;
    println!("a graph took {} tensors from the pool", pool.stats().allocations() - before);

    pool.trim()?;
    input.slice_set(&model.input(&[2000])?, 0, 0)?;
    graph.launch()?;
    Ok((eager, bits(&logits)?))
}

/// candle reads a tensor of the pool's, and a token's values in a KV cache.
fn lend_memory(pool: &Pool, device: &Device) -> Result {
    let stream = device.as_cuda_device()?.cuda_stream();
    let row = [1f32, 2.0, 3.0, 4.0];

    let mut ours = pool.empty::<f32>(&[4])?;
    ours.copy_from_host(&row)?;
    let ours = Arc::new(ours);
    assert_eq!(to_candle(lend(&ours, &stream)?, ours.dims(), device)?.to_vec1::<f32>()?, row);
    assert_eq!(ours.to_vec()?, row);

    let cache = KvCache::builder(pool, 2, 4 * size_of::<f32>()).build()?;
    let mut sequence = cache.lookup(&[]);
    sequence.grow(1)?;
    sequence.token_mut(1, 0)?.into_tensor::<f32>(&[4])?.copy_from_host(&row)?;
    // SAFETY: only the sequence's own block is used.
    let values = unsafe { lend_plane::<f32>(&cache, 1, &stream)? };
    let start = sequence.table()[0] as usize * cache.block_stride() / size_of::<f32>();
    let len = values.len();
    let token = to_candle(values, len, device)?.narrow(0, start, 4)?;
    assert_eq!(token.force_contiguous()?.to_vec1::<f32>()?, row);
    Ok(())
}

fn to_candle(slice: CudaSlice<f32>, shape: impl Into<Shape>, device: &Device) -> Result<Tensor> {
    let storage = CudaStorage::wrap_cuda_slice(slice, device.as_cuda_device()?.clone());
    Ok(Tensor::from_storage(Storage::Cuda(storage), shape, BackpropOp::none(), false))
}
