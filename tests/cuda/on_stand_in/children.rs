//! Child pools on a GPU, with KV caches and several streams.

use std::collections::BTreeSet;
use std::time::Duration;

use device_arena::{
    Block, BlockView, CudaDevice, ErrorKind, GrowableBlock, KvCache, Pool, PoolBlock, Result,
    Sequence, Stream,
};

use crate::conformance::{MIB, contents};
use crate::pool::new_stream;
use crate::support::StandIn;
use crate::support::kernels::Kernels;

/// A GPU with pages, or one that has `capacity` in one piece.
fn gpu(driver: &StandIn, paged: bool, capacity: usize) -> CudaDevice {
    driver.set("virtual memory", usize::from(paged));
    let builder = CudaDevice::builder();
    if paged { builder } else { builder.capacity(capacity) }.build().unwrap()
}

#[test]
fn a_tenant_and_requests_share_a_gpu() {
    for paged in [true, false] {
        let driver = StandIn::start();
        let pool = Pool::builder(gpu(&driver, paged, 64 * MIB)).limit(64 * MIB).build().unwrap();
        let tenant = pool.child().limit(32 * MIB).build().unwrap();
        let weights = tenant.alloc(24 * MIB).unwrap();
        assert!(tenant.alloc(16 * MIB).is_err());
        assert_eq!([tenant.stats().live_bytes(), pool.stats().live_bytes()], [24 * MIB; 2]);

        let request = pool.child().reserve(32 * MIB).build().unwrap();
        assert_eq!(pool.available(), 8 * MIB);
        assert!(pool.child().reserve(32 * MIB).build().is_err());
        let next = pool.child().reserve(32 * MIB).wait(Duration::from_secs(60));
        let next = std::thread::spawn(move || next.build());
        drop(request.alloc(32 * MIB).unwrap());
        drop(request);
        drop((next.join().unwrap().unwrap(), weights));
        pool.alloc(64 * MIB).unwrap();
    }
}

#[test]
fn small_blocks_that_wait_for_a_second_stream_can_be_reserved() {
    let _driver = StandIn::start();
    let pool = Pool::builder(CudaDevice::new(0).unwrap()).limit(8 * MIB).build().unwrap();
    let (second, blocks) = (new_stream(&pool), [(); 8].map(|()| pool.alloc(MIB).unwrap()));
    blocks.into_iter().for_each(|block| block.use_on(&second).unwrap());
    assert_eq!(pool.available(), 8 * MIB);
    pool.child().reserve(8 * MIB).build().unwrap();
}

#[test]
fn memory_that_was_beyond_the_limit_for_a_while_still_waits_for_its_stream() {
    let driver = StandIn::start();
    let device = gpu(&driver, false, MIB);
    let (kernels, pool) = (Kernels::load(device.context()), Pool::new(device).unwrap());
    let [first, second] = [(); 2].map(|()| new_stream(&pool));
    let fill = |stream: &Stream, mark| {
        let mut block = pool.request().stream(stream).alloc(MIB).unwrap();
        kernels.fill(stream.as_cuda().unwrap(), &mut block, mark);
        block
    };
    drop(fill(&first, 1));
    for limit in [0, MIB] {
        pool.set_limit(limit).unwrap();
        pool.check();
    }
    let block = fill(&second, 2);
    second.synchronize().and_then(|()| first.synchronize()).unwrap();
    assert!(contents(block.view()) == vec![2; MIB]);
}

#[test]
fn a_graph_keeps_the_pages_of_a_growable_block_that_lived_through_a_trim() {
    let _driver = StandIn::start();
    let pool = Pool::builder(CudaDevice::new(0).unwrap()).limit(8 * MIB).build().unwrap();
    let graph = pool.child().for_graphs().build().unwrap();
    let mut block = graph.growable(6 * MIB).unwrap();
    block.resize(6 * MIB).and_then(|()| graph.trim()).unwrap();
    drop(block);
    assert_eq!((graph.stats().held_bytes(), pool.available()), (6 * MIB, 2 * MIB));
}

const PAGE: usize = 64 << 10;
const LIMIT: usize = 2 * MIB;
/// A KV block, which holds one token. Most lie across two pages.
const TOKEN_BYTES: usize = 40 << 10;

enum Live {
    Plain(PoolBlock),
    Growable(GrowableBlock),
    Sequence(Sequence),
}

impl Live {
    fn blocks(&self) -> Vec<BlockView<'_>> {
        match self {
            Self::Plain(block) => vec![block.view()],
            Self::Growable(block) => vec![block.view()],
            Self::Sequence(it) => (0..it.len()).map(|at| it.block(0, at).unwrap()).collect(),
        }
    }
}

/// Children and a KV cache come and go, and three streams fill their memory under one limit. Work
/// that ran out of order would leave a block with another's mark.
struct Churn {
    /// The root, and then its descendants.
    pools: Vec<Pool>,
    cache: KvCache,
    streams: [Stream; 3],
    live: Vec<(u8, Live)>,
    kernels: Kernels,
    random: fastrand::Rng,
}

impl Churn {
    fn open_cache(pool: &Pool, stream: &Stream) -> KvCache {
        let builder = KvCache::builder(pool, 1, TOKEN_BYTES).block_tokens(1);
        builder.max_blocks(64).stream(stream).build().unwrap()
    }

    fn step(&mut self) -> Result<()> {
        let Self { pools, cache, streams, live, kernels, random } = self;
        let [own, user] = [(); 2].map(|()| &streams[random.usize(..3)]);
        let (at, len, mark) =
            (random.usize(..pools.len()), random.usize(1..200_000), random.u8(..));
        let pool = pools[at].clone();
        let fill = |mut block: Block<'_>, mark| {
            block.use_on(user).map(|()| kernels.fill(user.as_cuda().unwrap(), &mut block, mark))
        };
        match random.u8(..40) {
            0 => pool.trim_to(random.usize(..LIMIT))?,
            1 => pools[0].set_limit(random.usize(LIMIT / 2..=LIMIT))?,
            2 => *cache = Self::open_cache(&pool, own),
            3..6 if pools.len() < 5 => {
                let child = pool.child().limit(random.usize(len..=LIMIT));
                pools.push(child.reserve(len * random.usize(..2)).build()?);
            }
            3..8 if at > 0 => drop(pools.swap_remove(at)),
            8..24 if !live.is_empty() => drop(live.swap_remove(random.usize(..live.len()))),
            24..29 => {
                let (mark, tokens) = (mark % 6, 1 + len % 5);
                let prompt = vec![u32::from(mark); tokens];
                let mut sequence = cache.lookup(&prompt);
                let found = sequence.len();
                sequence.grow(tokens - found)?;
                (found..tokens).try_for_each(|at| fill(sequence.block_mut(0, at)?, mark))?;
                sequence.publish(&prompt)?;
                live.push((mark, Live::Sequence(sequence)));
            }
            29..32 => {
                let mut block = pool.request().stream(own).growable(len)?;
                block.resize(len)?;
                fill(block.view_mut(), mark)?;
                block.resize(random.usize(..=len))?;
                live.push((mark, Live::Growable(block)));
            }
            _ => {
                let available = pool.available();
                let block = pool.request().stream(own).alloc(len);
                assert!(block.is_ok() || len > available, "{block:?} with {available} available");
                let mut block = block?;
                fill(block.view_mut(), mark)?;
                live.push((mark, Live::Plain(block)));
            }
        }
        Ok(())
    }

    /// Lets the streams finish in any order, and reads every live block.
    fn is_intact(&mut self) -> bool {
        self.random.shuffle(&mut self.streams);
        self.streams.iter().for_each(|stream| stream.synchronize().unwrap());
        self.live.iter().all(|(mark, live)| {
            live.blocks().into_iter().all(|block| vec![*mark; block.len()] == contents(block))
        })
    }

    fn live_bytes(&self) -> usize {
        let blocks = self.live.iter().flat_map(|(_, live)| live.blocks());
        let distinct: BTreeSet<_> = blocks.map(|block| (block.offset(), block.len())).collect();
        distinct.iter().map(|(_, len)| len).sum()
    }
}

fn churn(seed: u64, paged: bool) {
    let driver = StandIn::start();
    driver.set("granularity", PAGE);
    let device = gpu(&driver, paged, LIMIT);
    let kernels = Kernels::load(device.context());
    let root = Pool::builder(device).limit(LIMIT).build().unwrap();
    let streams = [(); 3].map(|()| new_stream(&root));
    let (cache, random) = (Churn::open_cache(&root, &streams[0]), fastrand::Rng::with_seed(seed));
    let (pools, live) = (vec![root.clone()], Vec::new());
    let mut churn = Churn { pools, cache, streams, live, kernels, random };
    for step in 1..=400 {
        if let Err(error) = churn.step() {
            assert_eq!(error.kind(), ErrorKind::OutOfMemory, "seed {seed}: {error}");
        }
        root.check();
        assert_eq!(root.stats().live_bytes(), churn.live_bytes(), "seed {seed}");
        assert!(driver.count("bytes") <= LIMIT, "seed {seed}");
        assert!(step % 20 != 0 || churn.is_intact(), "seed {seed}, step {step}");
    }
    drop(churn);
    root.set_limit(LIMIT).unwrap();
    drop(root.alloc(LIMIT).unwrap());
    root.trim().unwrap();
    assert!(!paged || driver.count("bytes") == 0, "seed {seed}");
}

#[test]
fn children_and_a_cache_on_three_streams_never_run_out_of_order() {
    (0..12).for_each(|seed| churn(seed, true));
}

#[test]
fn nor_do_they_without_pages() {
    (0..6).for_each(|seed| churn(seed, false));
}
