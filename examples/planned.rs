//! Records one request of a small U-Net, plans it, and serves later requests from the plan.
//! Prints the memory that an arena, a pool and the plan need for the same work.

use bytesize::ByteSize;
use device_arena::{Allocator, Arena, CpuDevice, PlannedArena, Planner, Pool, Result, TensorOf};

const LARGEST_IMAGE: usize = 256;

fn main() -> Result<()> {
    let pool = Pool::new(CpuDevice::new()?)?;
    pool.start_recording();
    let expected = u_net(LARGEST_IMAGE, &pool)?;
    let plan = Planner::new().plan(&pool.finish_recording()?)?;

    let arena = Arena::new(CpuDevice::new()?);
    assert_eq!(u_net(LARGEST_IMAGE, &arena)?, expected);

    let mut planned = PlannedArena::new(CpuDevice::new()?, &plan)?;
    assert_eq!(u_net(LARGEST_IMAGE, &planned)?, expected);
    planned.finish()?;
    for side in [64, 512, 128] {
        match u_net(side, &planned).and(planned.finish()) {
            Ok(()) => println!("{side} x {side}: served"),
            Err(error) => println!("{side} x {side}: {error}"),
        }
    }

    println!("\n{} blocks for {LARGEST_IMAGE} x {LARGEST_IMAGE}", plan.trace().blocks().len());
    let needs = [
        ("arena", arena.peak_bytes()),
        ("pool", pool.stats().high_water()),
        ("plan", plan.height()),
        ("live peak", plan.lower_bound()),
    ];
    for (name, bytes) in needs {
        println!("{name:<10} {}", ByteSize(bytes as u64));
    }
    Ok(())
}

/// The same code runs on every allocator: each drops its tensors when it has done with them.
fn u_net<A: Allocator>(side: usize, memory: &A) -> Result<f32> {
    let layer = |inputs: &[&TensorOf<f32, A::Owner<'_>>], level: usize, channels: usize| {
        let dims = [channels << level, side >> level, side >> level];
        let mut output = memory.empty::<f32>(&dims)?;
        // In place of a convolution: the result depends on both ends of every input.
        let mut value = 1.0;
        for input in inputs {
            let input = input.as_slice()?;
            value += (input[0] + input[input.len() - 1]) / 4.0;
        }
        output.as_mut_slice()?.fill(value);
        Ok(output)
    };
    let (mut x, mut skips) = (layer(&[], 0, 3)?, Vec::new());
    for level in 0..4 {
        x = layer(&[&x], level, 16)?;
        let skip = layer(&[&x], level, 16)?;
        x = layer(&[&skip], level + 1, 8)?;
        skips.push(skip);
    }
    while let Some(skip) = skips.pop() {
        x = layer(&[&x], skips.len(), 16)?;
        x = layer(&[&x, &skip], skips.len(), 32)?;
        drop(skip);
        x = layer(&[&x], skips.len(), 16)?;
    }
    x.get(&[0, 0, 0]).copied()
}
