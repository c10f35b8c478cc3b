//! Random programs in safe Rust, on three threads that share a pool, a tight limit and a KV cache.
//!
//! Each thread keeps to its share of the limit, so no request may be refused. No program may race, ruin
//! a capture, leak, or read wrong bytes. `PROGRAMS` says how many to run, and `FIRST_SEED` from where.

use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use device_arena::interop::Graph;
use device_arena::pool::Request;
use device_arena::{
    Arena, BlockView, CpuDevice, CudaDevice, Error, ErrorKind, KvCache, Pool, PoolBlock, Result,
    Stream,
};

use crate::pool::new_stream;
use crate::support::StandIn;
use crate::support::kernels::Kernels;

const PAGE: usize = 4096;
const THREADS: usize = 3;
const STEPS: usize = 80;
/// Each thread's share of the limit, for blocks and graphs, and for one sequence.
const SHARE: usize = 24 * PAGE;
const TOKENS: usize = 4;

/// What the model knows of some memory. It counts against a thread's share until it is dropped.
struct Note {
    len: usize,
    /// The value of each byte.
    mark: AtomicU8,
    used: Arc<AtomicUsize>,
}

impl Drop for Note {
    fn drop(&mut self) {
        self.used.fetch_sub(self.len, SeqCst);
    }
}

/// In both of these, the memory is dropped before its note.
struct Marked {
    block: PoolBlock,
    /// The child that has only this block, if there is one.
    child: Option<Pool>,
    note: Arc<Note>,
}

/// A graph that copies its input to its output.
struct Copying {
    graph: Graph,
    input: Arc<Note>,
    output: Arc<Note>,
    _scratch: Arc<Note>,
}

struct Shared {
    seed: u64,
    pool: Pool,
    /// For pools to sleep in.
    far: Pool,
    cache: KvCache,
    kernels: Kernels,
    /// Whether a thread captures the cache's stream, so that others may be refused its use.
    captures_cache: bool,
    /// Blocks on their way to another thread.
    mail: Mutex<Vec<Marked>>,
}

struct Worker<'a> {
    shared: &'a Shared,
    /// The stream that it captures, and one that joins those captures.
    main: Stream,
    side: Stream,
    blocks: Vec<Marked>,
    graphs: Vec<Copying>,
    used: Arc<AtomicUsize>,
    random: fastrand::Rng,
}

fn wait(stream: &Stream, earlier: &Stream) {
    stream.as_cuda().unwrap().join(earlier.as_cuda().unwrap()).unwrap();
}

fn unless_capturing(result: Result<()>) -> Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::Capturing { Ok(()) } else { Err(error) })
}

/// Has cudarc copy on `stream`, through operands.
fn copy_as_operands(stream: &Stream, target: &mut PoolBlock, source: &PoolBlock) -> Result<()> {
    let raw = stream.as_cuda().unwrap();
    raw.memcpy_dtod(&source.cuda_operand(raw)?, &mut target.cuda_operand_mut(raw)?).unwrap();
    Ok(())
}

impl Shared {
    fn check(&self, block: BlockView<'_>, mark: u8) -> Result<()> {
        let mut bytes = vec![0; block.len()];
        block.copy_to_host(&mut bytes)?;
        assert!(bytes.iter().all(|&byte| byte == mark), "seed {}: wrong bytes", self.seed);
        Ok(())
    }

    fn fill(&self, it: &mut Marked, stream: &Stream, mark: u8) -> Result<()> {
        it.block.use_on(stream)?;
        self.kernels.fill(stream.as_cuda().unwrap(), &mut it.block, mark);
        it.note.mark.store(mark, SeqCst);
        Ok(())
    }

    fn serve(&self, mark: u8, stream: &Stream) -> Result<()> {
        let prompt = [u32::from(mark); TOKENS];
        let mut sequence = self.cache.lookup(&prompt);
        let found = sequence.len();
        (0..found).try_for_each(|at| self.check(sequence.block(0, at)?, mark))?;
        sequence.grow(TOKENS - found)?;
        self.cache.use_on(stream)?;
        for at in found..TOKENS {
            self.kernels.fill(stream.as_cuda().unwrap(), &mut sequence.block_mut(0, at)?, mark);
        }
        sequence.publish(&prompt)
    }
}

impl Worker<'_> {
    fn has_room(&self, len: usize) -> bool {
        self.used.load(SeqCst) + len <= SHARE
    }

    fn note(&self, len: usize) -> Arc<Note> {
        self.used.fetch_add(len, SeqCst);
        Arc::new(Note { len, mark: 0.into(), used: self.used.clone() })
    }

    fn any_stream(&mut self) -> Stream {
        match self.random.u8(..3) {
            0 => self.main.clone(),
            1 => self.side.clone(),
            _ => new_stream(&self.shared.pool),
        }
    }

    fn allocate(&mut self, stream: &Stream, len: usize) -> Result<Marked> {
        let (root, note) = (&self.shared.pool, self.note(len));
        let child = match self.random.u8(..3) {
            0 => None,
            1 => Some(root.child().limit(len).build()?),
            _ => Some(root.child().reserve(len).build()?),
        };
        let block = child.as_ref().unwrap_or(root).request().stream(stream).alloc(len)?;
        let mut made = Marked { block, child: child.filter(|_| self.random.bool()), note };
        self.shared.fill(&mut made, stream, self.random.u8(..))?;
        Ok(made)
    }

    fn capture(&mut self, at: usize) -> Result<()> {
        let (shared, main, side) = (self.shared, &self.main, &self.side);
        let [forks, consumes, has_operands] = [(); 3].map(|()| self.random.bool());
        let copy = |stream: &Stream, target: &mut PoolBlock, source: &PoolBlock| {
            if has_operands {
                copy_as_operands(stream, target, source)
            } else {
                target.copy_from(source)
            }
        };
        let mut input = Some(self.blocks.swap_remove(at));
        let note = input.as_ref().unwrap().note.clone();
        let (output, scratch) = (self.note(note.len), self.note(2 * note.len));
        let (graph, block) = shared.pool.capture(main, |memory: Request<'_>| {
            let mut middle = memory.alloc(note.len)?;
            copy(main, &mut middle, &input.as_ref().unwrap().block)?;
            input.take_if(|_| consumes);
            if forks {
                wait(side, main);
                let mut branch = memory.stream(side).alloc(note.len)?;
                copy(side, &mut branch, &middle)?;
                middle = branch;
            }
            let mut block = memory.alloc(note.len)?;
            middle.use_on(main)?;
            shared.kernels.copy(main.as_cuda().unwrap(), &mut block, &middle);
            Ok::<_, Error>(block)
        })?;
        self.blocks.extend(input);
        self.blocks.push(Marked { block, child: None, note: output.clone() });
        self.graphs.push(Copying { graph, input: note, output, _scratch: scratch });
        self.replay(self.graphs.len() - 1)
    }

    fn replay(&self, at: usize) -> Result<()> {
        let Copying { graph, input, output, .. } = &self.graphs[at];
        output.mark.store(input.mark.load(SeqCst), SeqCst);
        graph.launch()
    }

    /// Replays graphs many times with no wait on the host, and changes blocks in between.
    fn replay_many(&mut self) -> Result<()> {
        for _ in 0..self.random.u8(2..8) {
            let at = self.random.usize(..self.graphs.len());
            self.replay(at)?;
            if let Some(at) = self.random.choice(0..self.blocks.len()) {
                self.change(at)?;
            }
        }
        Ok(())
    }

    /// Writes a block on any stream: with a kernel, or as an operand, alone or of a copy.
    fn change(&mut self, at: usize) -> Result<()> {
        let (stream, from) = (self.any_stream(), self.random.usize(..self.blocks.len()));
        let raw = stream.as_cuda().unwrap();
        if let Ok([target, source]) = self.blocks.get_disjoint_mut([at, from])
            && target.note.len == source.note.len
        {
            target.note.mark.store(source.note.mark.load(SeqCst), SeqCst);
            return copy_as_operands(&stream, &mut target.block, &source.block);
        }
        let it = &mut self.blocks[at];
        if self.random.bool() {
            return self.shared.fill(it, &stream, self.random.u8(..));
        }
        raw.memset_zeros(&mut it.block.cuda_operand_mut(raw)?).unwrap();
        it.note.mark.store(0, SeqCst);
        Ok(())
    }

    fn capture_in_an_arena(&self, input: &Marked) -> Result<()> {
        let (len, mark) = (input.note.len, input.note.mark.load(SeqCst));
        let _note = self.note(3 * len);
        let memory = self.shared.pool.request().stream(&self.main).alloc(3 * len)?;
        let arena = Arena::new(memory.into_device()?);
        let mut output = arena.alloc(len)?;
        let raw = self.main.as_cuda().unwrap();
        let early = input.block.cuda_operand(raw)?;
        let (graph, ()) = arena.capture(|| {
            arena.scope(|scope| {
                let mut scratch = scope.alloc(len)?;
                raw.memcpy_dtod(&early, &mut scratch.cuda_operand_mut(raw)?).unwrap();
                output.copy_from(&scratch)
            })
        })?;
        let mut later = arena.alloc(len)?;
        later.zero().and_then(|()| graph.launch())?;
        output.zero().and_then(|()| graph.launch())?;
        self.shared.check(output.view(), mark)?;
        self.shared.check(later.view(), 0)
    }

    /// Puts `pool` to sleep, serves others meanwhile, and wakes it. Either step is refused
    /// during another thread's capture.
    fn nap(&mut self, pool: &Pool) -> Result<()> {
        // SAFETY: the pool has only this thread's memory, of which no operand is left.
        let slept = unsafe { pool.sleep(&self.shared.far) }.map(drop);
        assert_eq!(pool.is_asleep(), slept.is_ok(), "seed {}: {slept:?}", self.shared.seed);
        unless_capturing(slept)?;
        for Copying { graph, .. } in self.graphs.iter().filter(|it| it.graph.memory().is_asleep()) {
            assert_eq!(graph.launch().unwrap_err().kind(), ErrorKind::Asleep);
        }
        if let Some(at) = self.random.choice(0..self.blocks.len()).filter(|_| self.random.bool()) {
            drop(self.blocks.swap_remove(at));
        }
        unless_capturing(self.shared.serve(self.random.u8(..100), &self.main))?;
        while let Err(error) = pool.wake() {
            unless_capturing(Err(error))?;
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        Ok(())
    }

    fn step(&mut self) -> Result<()> {
        let (shared, len) = (self.shared, PAGE * self.random.usize(1..6));
        let block = self.random.choice(0..self.blocks.len());
        let graph = self.random.choice(0..self.graphs.len());
        let fits_a_graph = block.is_some_and(|at| self.has_room(3 * self.blocks[at].note.len));
        match (self.random.u8(..36), block, graph) {
            (0..6, ..) if self.has_room(len) => {
                let stream = self.any_stream();
                let made = self.allocate(&stream, len)?;
                self.blocks.push(made);
            }
            (0..9, Some(at), _) => drop(self.blocks.swap_remove(at)),
            (9..12, Some(at), _) => self.change(at)?,
            (12..14, Some(at), _) => {
                let Marked { block, note, .. } = &self.blocks[at];
                shared.check(block.view(), note.mark.load(SeqCst))?;
            }
            (14..18, Some(at), _) if fits_a_graph => self.capture(at)?,
            (18, Some(at), _) if fits_a_graph => self.capture_in_an_arena(&self.blocks[at])?,
            (14..20, _, Some(at)) => drop(self.graphs.swap_remove(at)),
            (20, _, Some(at)) => self.replay(at)?,
            (21..23, _, Some(_)) => self.replay_many()?,
            (23, ..) => unless_capturing(shared.pool.trim_to(len * self.random.usize(..9)))?,
            (24, ..) if self.has_room(len) => {
                let made = self.allocate(&new_stream(&shared.pool), len)?;
                shared.mail.lock().unwrap().push(made);
            }
            (25, ..) => self.blocks.extend(shared.mail.lock().unwrap().pop()),
            (26..29, Some(at), _) => {
                self.blocks[at].child.clone().map_or(Ok(()), |child| self.nap(&child))?;
            }
            (29, _, Some(at)) => self.nap(&self.graphs[at].graph.memory().clone())?,
            _ => {
                for _ in 0..4 {
                    let served = shared.serve(self.random.u8(..100), &self.main);
                    if shared.captures_cache { unless_capturing(served)? } else { served? }
                }
            }
        }
        Ok(())
    }

    fn run(mut self) -> Result<()> {
        (0..STEPS).try_for_each(|_| self.step())?;
        let check = |it: &Marked| self.shared.check(it.block.view(), it.note.mark.load(SeqCst));
        self.blocks.iter().try_for_each(check)
    }
}

fn run_program(seed: u64) {
    let driver = StandIn::start();
    driver.set("granularity", PAGE);
    let mut random = fastrand::Rng::with_seed(seed);
    let device = CudaDevice::new(0).unwrap();
    let kernels = Kernels::load(device.context());
    let limit = THREADS * (SHARE + TOKENS * PAGE);
    let pool = Pool::builder(device).limit(limit).build().unwrap();
    let far = if random.bool() {
        Pool::builder(CpuDevice::new().unwrap()).limit(limit).build()
    } else {
        Pool::builder(CudaDevice::new(0).unwrap()).limit(limit).build()
    };
    let open = |pool: &Pool| KvCache::builder(pool, 1, PAGE / 2).block_tokens(1);
    let far = far.unwrap();
    let lower = open(&far).build().unwrap();
    let cache = open(&pool).spill_to(&lower).build().unwrap();
    let (captures_cache, mail) = (random.bool(), Mutex::default());
    let shared = Shared { seed, pool: pool.clone(), far, cache, kernels, captures_cache, mail };
    std::thread::scope(|threads| {
        for number in 0..THREADS {
            let own = shared.cache.stream().filter(|_| captures_cache && number == 0);
            let worker = Worker {
                shared: &shared,
                main: own.cloned().unwrap_or_else(|| new_stream(&pool)),
                side: new_stream(&pool),
                blocks: Vec::new(),
                graphs: Vec::new(),
                used: Arc::default(),
                random: random.fork(),
            };
            threads.spawn(move || worker.run().unwrap_or_else(|it| panic!("seed {seed}: {it}")));
        }
    });
    pool.check();
    drop((shared, lower));
    pool.trim().unwrap();
    assert_eq!((pool.stats().live_blocks(), pool.stats().held_bytes()), (0, 0), "seed {seed}");
    assert_eq!(driver.races() + &driver.misuse(), "", "seed {seed}");
}

#[test]
fn random_programs_run_clean() {
    let setting = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let first = setting("FIRST_SEED", 0);
    (first..first + setting("PROGRAMS", 60)).for_each(run_program);
}
