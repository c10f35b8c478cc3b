//! `device-arena replay`.

use std::time::Instant;

use device_arena::trace::Step;
use device_arena::{Alignment, GrowableBlock, Lifetime, Pool, PoolBlock};

use crate::arguments::Replay;
use crate::input::Input;
use crate::messages::{Result, tell};
use crate::output::{Figure, Outputs, figures};
use crate::picture::Limit;

/// Verifying goes piece by piece, so that it adds nothing to speak of to the memory measured.
const PIECE: usize = 64 << 10;

pub fn run(arguments: &Replay) -> Result<()> {
    let inputs = [Input::load(&arguments.files.trace, &arguments.files)?];
    let mut outputs = Outputs::open(&arguments.files, &inputs)?;
    let trace = &inputs[0].trace;
    let blocks = trace.allocations().blocks();
    if blocks.iter().any(|block| block.offset().is_some()) {
        tell("warning", "ignoring the column \"offset\": a pool chooses its own offsets");
    }
    if blocks.iter().any(|block| !block.gaps().is_empty()) {
        tell(
            "warning",
            "ignoring the column \"gaps\": a pool keeps a block whole until it is freed",
        );
    }
    let builder = Pool::builder(device_arena::open(&arguments.device.to_string())?);
    let pool = match arguments.limit {
        Some(bytes) => builder.limit(bytes).build()?,
        None => builder.build()?,
    };

    let origin = Origin::set_aside(&pool, blocks);
    let mut live: Vec<Option<PoolBlock>> = blocks.iter().map(|_| None).collect();
    let mut offsets = vec![None; blocks.len()];
    let mut marks = Marks::default();
    let (steps, started) = (trace.allocations().steps(), Instant::now());
    for step in steps {
        let mut take_step = || -> Result<()> {
            match step {
                Step::Alloc(at) => {
                    let mut block = match blocks[at].alignment() {
                        Some(alignment) => {
                            pool.request().alignment(alignment).alloc(blocks[at].size())?
                        }
                        None => pool.alloc(blocks[at].size())?,
                    };
                    if arguments.verify {
                        marks.fill(&mut block, at)?;
                    }
                    offsets[at] = (!block.is_empty()).then(|| block.offset());
                    live[at] = Some(block);
                }
                Step::Free(at) => match live[at].take() {
                    Some(block) if arguments.verify => marks.check(&block, at)?,
                    _ => {}
                },
            }
            Ok(())
        };
        take_step().map_err(|cause| {
            let (at, time) = match step {
                Step::Alloc(at) => (at, blocks[at].lower()),
                Step::Free(at) => (at, blocks[at].upper()),
            };
            format!("block {:?} at time {time}: {cause}", blocks[at].id())
        })?;
    }
    let seconds = started.elapsed().as_secs_f64();
    let from_origin = origin.release(offsets.iter().flatten().copied().min());
    pool.trim()?;

    if outputs.wanted() {
        let limit = arguments.limit.map(|bytes| Limit { name: "limit", bytes });
        let offset = |at| offsets[trace.allocation_of(at)].map_or(0, &from_origin);
        let offsets: Vec<_> = (0..trace.blocks().len()).map(offset).collect();
        outputs.write(&trace.with_offsets(&offsets)?, limit)?;
    }
    let stats = pool.stats();
    let mut results = vec![
        ("blocks", Figure::Count(trace.blocks().len())),
        ("live_peak", Figure::Bytes(stats.live_peak())),
        ("high_water", Figure::Bytes(from_origin(stats.high_water()))),
        ("held_peak", Figure::Bytes(stats.held_peak())),
        ("held_after_trim", Figure::Bytes(stats.held_bytes())),
    ];
    let reserved = inputs[0].pytorch_reserved;
    results.extend(reserved.map(|bytes| ("pytorch_reserved", Figure::Bytes(bytes))));
    results.push(("seconds", Figure::Seconds(seconds)));
    outputs.finish(&figures(&results, arguments.files.json))
}

/// The address that offsets are counted from.
///
/// A pool aligns addresses, and a device may start at one that is less aligned than a block asks.
/// Offsets from there would be misaligned, and differ from run to run. So they count from the first
/// address that suits every block, and the addresses before it are kept out of use.
struct Origin {
    alignment: Alignment,
    /// From the start of the device to the origin.
    distance: usize,
    _set_aside: Option<GrowableBlock>,
}

impl Origin {
    fn set_aside(pool: &Pool, blocks: &[Lifetime]) -> Self {
        let sized = blocks.iter().filter(|block| block.size() > 0);
        let alignment = sized.filter_map(Lifetime::alignment).max();
        let alignment = alignment.unwrap_or(pool.device().alignment());
        let start = pool.device().data().address().unwrap_or(0) as usize;
        let distance = start.wrapping_neg() % alignment.get();
        // Without those addresses the offsets are still right, only further apart.
        let _set_aside = (distance > 0).then(|| pool.growable(distance).ok()).flatten();
        Self { alignment, distance, _set_aside }
    }

    /// Turns the device's offsets, of which `lowest` is the least, into those from the origin.
    fn release(self, lowest: Option<usize>) -> impl Fn(usize) -> usize + use<> {
        let is_undercut = lowest.is_some_and(|lowest| lowest < self.distance);
        let (earlier, distance) =
            (if is_undercut { self.alignment.get() } else { 0 }, self.distance);
        move |offset| (offset + earlier).saturating_sub(distance)
    }
}

/// Writes and checks a word that is different for each block, and never zero.
#[derive(Default)]
struct Marks {
    expected: Vec<u8>,
    found: Vec<u8>,
}

impl Marks {
    fn expect(&mut self, at: usize, len: usize) {
        let word = (at as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        self.expected = word.to_le_bytes().repeat(len.min(PIECE).div_ceil(8));
    }

    fn fill(&mut self, block: &mut PoolBlock, at: usize) -> Result<()> {
        self.expect(at, block.len());
        for piece in pieces(block.len()) {
            block
                .view_mut()
                .narrow(piece.clone())?
                .copy_from_host(&self.expected[..piece.len()])?;
        }
        Ok(())
    }

    fn check(&mut self, block: &PoolBlock, at: usize) -> Result<()> {
        self.expect(at, block.len());
        for piece in pieces(block.len()) {
            self.found.resize(piece.len(), 0);
            block.view().narrow(piece.clone())?.copy_to_host(&mut self.found)?;
            if self.found != self.expected[..piece.len()] {
                return Err(format!("its bytes {piece:?} changed while it was live").into());
            }
        }
        Ok(())
    }
}

fn pieces(len: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    (0..len).step_by(PIECE).map(move |start| start..len.min(start + PIECE))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn verifying_notices_one_changed_byte_and_another_blocks_mark() {
        let pool = Pool::new(device_arena::open("cpu").unwrap()).unwrap();
        let (mut block, mut marks) = (pool.alloc(PIECE + 3).unwrap(), Marks::default());
        marks.fill(&mut block, 5).unwrap();
        assert!(marks.check(&block, 5).is_ok() && marks.check(&block, 6).is_err());
        block.as_mut_slice().unwrap()[PIECE + 2] ^= 1;
        assert!(marks.check(&block, 5).is_err());
    }
}
