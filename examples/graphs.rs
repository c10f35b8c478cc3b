//! Captures one CUDA graph for each batch size, as an engine does when it starts, and replays them.
//! The graphs share their scratch memory, so together they need no more than the largest.

use bytesize::ByteSize;
use device_arena::pool::Request;
use device_arena::{CudaDevice, Pool, PoolTensor, Result};

const BATCHES: [usize; 4] = [256, 64, 8, 1];
const WIDTH: usize = 4096;

fn main() -> Result<()> {
    let pool = Pool::new(CudaDevice::new(0)?)?;
    let stream = pool.device().stream().expect("a GPU has a stream");
    let shared = pool.child().for_graphs().build()?;

    // A graph has the addresses of its input and output, so both outlive it.
    let mut input = pool.zeros::<f32>(&[BATCHES[0], WIDTH])?;
    let mut output = pool.zeros::<f32>(&[BATCHES[0], WIDTH])?;
    let mut graphs = Vec::new();
    for batch in BATCHES {
        let step = |memory: Request<'_>| forward(memory, batch, &input, &mut output);
        let (graph, ()) = shared.capture(stream, step)?;
        let held = ByteSize(graph.memory().stats().held_bytes() as u64);
        println!("captured batch {batch:>3}: the graphs hold {held}");
        graphs.push(graph);
    }

    for (graph, batch) in graphs.iter().zip(BATCHES) {
        let values = vec![batch as f32; BATCHES[0] * WIDTH];
        input.copy_from_host(&values)?;
        graph.launch()?;
        assert!(output.to_vec()?[..batch * WIDTH] == values[..batch * WIDTH]);
        println!("replayed batch {batch:>3}");
    }
    Ok(())
}

/// Copies stand for the kernels of a model's layers, each of which frees the last one's result.
fn forward(
    memory: Request<'_>,
    batch: usize,
    input: &PoolTensor<f32>,
    output: &mut PoolTensor<f32>,
) -> Result<()> {
    let mut hidden = memory.empty::<f32>(&[batch, WIDTH])?;
    hidden.copy_from(&input.view().narrow(0, 0..batch)?)?;
    for _ in 0..6 {
        let mut next = memory.empty::<f32>(hidden.dims())?;
        next.copy_from(&hidden)?;
        hidden = next;
    }
    output.view_mut().narrow(0, 0..batch)?.copy_from(&hidden)
}
