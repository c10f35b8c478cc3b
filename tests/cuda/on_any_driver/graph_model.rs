//! Random captures over three streams, against a model of what each stream has waited for.

use std::ops::Range;

use cudarc::driver::result::memset_d8_async;
use device_arena::pool::Request;
use device_arena::{CudaDevice, Pool, PoolBlock, Result, Stream};

use crate::conformance::MIB;
use crate::{driver, second_stream};

const STREAMS: usize = 3;

/// For each stream, a number of its pieces of work.
type Clock = [usize; STREAMS];

struct Model<'a> {
    streams: &'a [Stream; STREAMS],
    /// What the next work on each stream comes after.
    passed: [Clock; STREAMS],
    /// Each block with its stream, and the last work on it.
    live: Vec<(PoolBlock, usize, Clock)>,
    freed: Vec<(Range<usize>, usize, Clock)>,
    /// The blocks that got memory which another stream had freed.
    handed_over: usize,
}

impl Model<'_> {
    fn wait(&mut self, stream: usize, earlier: usize) {
        let cudarc = |index: usize| self.streams[index].as_cuda().unwrap();
        cudarc(stream).join(cudarc(earlier)).unwrap();
        let (own, other) = (self.passed[stream], self.passed[earlier]);
        self.passed[stream] = std::array::from_fn(|index| own[index].max(other[index]));
    }

    fn work(&mut self, stream: usize, block: usize) {
        let (block, _, used) = &mut self.live[block];
        block.record_stream(&self.streams[stream]).unwrap();
        let handle = self.streams[stream].as_cuda().unwrap().cu_stream();
        // SAFETY: the byte is the block's, and the graph is never launched.
        unsafe { memset_d8_async(block.data().address().unwrap(), 0, 1, handle) }.unwrap();
        self.passed[stream][stream] += 1;
        used[stream] = self.passed[stream][stream];
    }

    fn allocate(&mut self, memory: Request<'_>, stream: usize, len: usize) -> Result<()> {
        let block = memory.stream(&self.streams[stream]).alloc(len)?;
        let overlaps =
            |range: &Range<usize>| range.start < block.offset() + len && block.offset() < range.end;
        for (range, owner, used) in self.freed.iter().filter(|(range, ..)| overlaps(range)) {
            let passed = self.passed[stream];
            assert!(
                (0..STREAMS).all(|it| used[it] <= passed[it]),
                "{range:?}: {used:?}, {passed:?}"
            );
            self.handed_over += usize::from(*owner != stream);
        }
        self.live.push((block, stream, Clock::default()));
        self.work(stream, self.live.len() - 1);
        Ok(())
    }

    fn run(&mut self, memory: Request<'_>, random: &mut fastrand::Rng) -> Result<()> {
        (1..STREAMS).for_each(|stream| self.wait(stream, 0));
        for _ in 0..300 {
            let (stream, block) = (random.usize(..STREAMS), random.usize(..8));
            match random.u8(..10) {
                0..3 => self.wait(stream, random.usize(..STREAMS)),
                _ if block >= self.live.len() => {
                    self.allocate(memory, stream, random.usize(1..5 * MIB))?;
                }
                3..5 => self.work(stream, block),
                _ => {
                    let (block, owner, used) = self.live.swap_remove(block);
                    self.freed.push((block.offset()..block.offset() + block.len(), owner, used));
                }
            }
        }
        (1..STREAMS).for_each(|stream| self.wait(0, stream));
        Ok(())
    }
}

#[test]
fn memory_is_reused_only_behind_all_the_work_on_it() {
    let _driver = driver();
    let mut handed_over = 0;
    for seed in 0..10 {
        let device = CudaDevice::new(0).unwrap();
        let streams = [(); STREAMS].map(|()| second_stream(&device));
        let (pool, mut random) = (Pool::new(device).unwrap(), fastrand::Rng::with_seed(seed));
        let shared = pool.child().for_graphs().build().unwrap();
        // The second graph starts with what the first has left waiting.
        for _ in 0..2 {
            let (passed, live, freed) = Default::default();
            let mut model = Model { streams: &streams, passed, live, freed, handed_over };
            shared.capture(&streams[0], |memory| model.run(memory, &mut random)).unwrap();
            handed_over = model.handed_over;
            pool.check();
        }
    }
    assert!(handed_over > 50, "{handed_over}");
}
