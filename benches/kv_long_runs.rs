//! What a KV cache costs as it ages and grows, each at one size and at ten times that. Linux only.

mod support;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use device_arena::{CpuDevice, KvCache, Pool};
use support::{MIB, Table, median, resident, seconds};

/// The smallest block that there is. Sixteen share a page of 4 KiB, as blocks of 128 KiB do on a GPU.
const STRIDE: usize = 256;

fn main() {
    let mut table = Table::new("", &["one", "ten times"], 3);
    table.row("host MiB, 1.5 million requests", host_memory());
    let sizes = [100_000, 1_000_000];
    let timed = |run: fn(usize) -> f64| {
        Vec::from(sizes.map(|size| median((0..3).map(|_| run(size) * 1e3).collect())))
    };
    table.row("ms to publish 100,000 tokens", timed(publishing));
    table.row("longest lookup in a clear, ms", timed(clearing));
    let [one, ten] = sizes.map(giving_way);
    table.row("ms to free 10% of 100,000 blocks", vec![one.0 * 1e3, ten.0 * 1e3]);
    table.row("share of the blocks lost by that", vec![one.1, ten.1]);
}

fn open(blocks: usize) -> (Pool, KvCache) {
    let pool = Pool::builder(CpuDevice::new().unwrap()).limit(blocks * STRIDE).build().unwrap();
    let cache = KvCache::builder(&pool, 1, STRIDE / 16).build().unwrap();
    (pool, cache)
}

fn compute(cache: &KvCache, prompt: &[u32]) {
    let mut sequence = cache.lookup(prompt);
    sequence.grow(prompt.len() - sequence.len()).unwrap();
    sequence.publish(prompt).unwrap();
}

/// Every request continues a system prompt, which is replaced now and then.
fn host_memory() -> Vec<f64> {
    let (before, (_pool, cache)) = (resident(), open(10_000));
    let serve = |requests: std::ops::Range<u32>| {
        for request in requests {
            compute(&cache, [[request / 20_011; 16], [request; 16]].as_flattened());
        }
        (resident() - before) as f64 / MIB as f64
    };
    vec![serve(0..1_500_000), serve(1_500_000..15_000_000)]
}

/// The seconds that all the calls take, with one after every 512 tokens.
fn publishing(tokens: usize) -> f64 {
    let ((_pool, cache), prompt) = (open(tokens), Vec::from_iter(0..tokens as u32));
    let mut sequence = cache.lookup(&[]);
    let step = |_| {
        sequence.grow(512).unwrap();
        seconds(|| sequence.publish(&prompt[..sequence.len()]).unwrap())
    };
    (0..tokens / 512).map(step).sum()
}

/// Fills a cache three times over with requests that decode side by side, and uses earlier prefixes
/// again meanwhile. So blocks of all ages come to share each page, as a server's do.
fn churned(blocks: usize) -> (Pool, KvCache) {
    let ((pool, cache), mut random) = (open(blocks), fastrand::Rng::with_seed(0));
    let prompt = |id: usize| vec![id as u32; 16 * (1 + id * 37 % 99) + 1];
    let mut running: Vec<_> = (0..32).map(|id| (cache.lookup(&[]), prompt(id))).collect();
    let mut newest = running.len();
    for step in 0..3 * blocks {
        let (sequence, tokens) = &mut running[step % 32];
        sequence.grow(16).unwrap();
        if sequence.len() + 1 == tokens.len() {
            sequence.publish(&tokens[1..]).unwrap();
            newest += 1;
            running[step % 32] = (cache.lookup(&[]), prompt(newest));
            cache.lookup(&prompt(newest.saturating_sub(random.usize(..blocks / 50))));
        }
    }
    drop(running);
    (pool, cache)
}

/// The longest that another thread's lookup takes while the cache is cleared.
fn clearing(blocks: usize) -> f64 {
    let ((_pool, cache), done) = (churned(blocks), AtomicBool::new(false));
    std::thread::scope(|threads| {
        threads.spawn(|| {
            cache.clear();
            done.store(true, Relaxed);
        });
        let lookups = std::iter::repeat_with(|| seconds(|| drop(cache.lookup(&[1; 100]))));
        let mut longest = 0f64;
        lookups.inspect(|&time| longest = longest.max(time)).find(|_| done.load(Relaxed));
        longest
    })
}

/// The seconds that a request for a tenth of the limit takes, and the share of the blocks evicted.
fn giving_way(blocks: usize) -> (f64, f64) {
    let (pool, cache) = churned(blocks);
    let before = cache.stats().idle_blocks();
    let time = seconds(|| drop(pool.alloc(blocks / 10 * STRIDE).unwrap()));
    (time, (before - cache.stats().idle_blocks()) as f64 / blocks as f64)
}
