//! The KV cache's memory and speed. With the path of a Mooncake trace (JSON lines with
//! `input_length` and `hash_ids`) after `--`, also its hits beside those of vLLM's policy, and
//! with a lower tier.

mod support;

use std::collections::{BTreeMap, HashMap};
use std::hint::black_box;

use device_arena::{CpuDevice, KvCache, Pool, Sequence};
use support::{MIB, Spread, Table, paths, seconds};

/// SmolLM2-135M with 16-bit elements.
const PLANES: usize = 60;
const TOKEN_BYTES: usize = 384;
/// The tokens that one of the trace's ids stands for.
const TRACE_BLOCK: u64 = 512;

fn main() {
    memory();
    speed();
    paths().iter().for_each(|path| hits(&std::fs::read_to_string(path).unwrap()));
}

fn new_pool() -> Pool {
    Pool::new(CpuDevice::new().unwrap()).unwrap()
}

fn compute(cache: &KvCache, prompt: &[u32]) -> Sequence {
    let mut sequence = cache.lookup(prompt);
    sequence.grow(prompt.len() - sequence.len()).unwrap();
    sequence.publish(prompt).unwrap();
    sequence
}

fn memory() {
    let pool = new_pool();
    let cache = KvCache::builder(&pool, PLANES, TOKEN_BYTES).build().unwrap();
    let prompt = |own: u32| (0..1000).chain((0..100).map(move |at| own * 1000 + at));
    let _batch: Vec<_> =
        (1..=32).map(|own| compute(&cache, &Vec::from_iter(prompt(own)))).collect();
    let least = ((1000 + 32 * 100) * PLANES * TOKEN_BYTES) as f64 / MIB as f64;
    let held = pool.stats().held_peak() as f64 / MIB as f64;
    Table::new("MiB", &["least", "held", "ratio"], 3)
        .row("32 × (1,000 common + 100 own)", vec![least, held, held / least]);
}

fn time(name: &str, count: usize, mut work: impl FnMut()) {
    let round = |_| seconds(|| (0..count).for_each(|_| work())) * 1e9 / count as f64;
    println!("{name:<58}{:>30.1}", Spread::of((0..15).map(round).collect()));
}

fn speed() {
    println!("\nns");
    let (pool, tokens) = (new_pool(), Vec::from_iter(0..16_000));
    let wide = KvCache::builder(&pool, 1, 1).block_tokens(1 << 24).build().unwrap();
    let mut sequence = wide.lookup(&[]);
    time("grow by a token, within a block", 100_000, || black_box(&mut sequence).grow(1).unwrap());

    let cache = KvCache::builder(&pool, PLANES, TOKEN_BYTES).build().unwrap();
    let mut sequence = compute(&cache, &tokens[..1000]);
    time("fork 1,000 tokens, and drop the fork", 2000, || drop(black_box(sequence.fork())));
    time("grow by a token, on into blocks that are spare", 16_000, || {
        sequence.truncate(if sequence.len() < 2600 { usize::MAX } else { 1000 });
        sequence.grow(1).unwrap();
    });

    let lower = KvCache::builder(&pool, PLANES, TOKEN_BYTES).build().unwrap();
    let upper = KvCache::builder(&pool, PLANES, TOKEN_BYTES).max_blocks(64).spill_to(&lower);
    let upper = upper.build().unwrap();
    let mut prompts = tokens.chunks(1000).take(2).cycle();
    time("restore 1,000 tokens from a lower tier", 20, || {
        drop(compute(&upper, prompts.next().unwrap()));
    });

    let cache = KvCache::builder(&pool, 1, 16).build().unwrap();
    let _shared = compute(&cache, &tokens);
    for prompts in [0..0, 1..10_000] {
        for first in prompts {
            compute(&cache, &Vec::from_iter(first..first + 1600));
        }
        let blocks = cache.stats().idle_blocks() + cache.stats().live_blocks();
        for len in [1000, 16_000] {
            let name = format!("look up {len} tokens among {blocks} blocks, and drop");
            time(&name, 200, || drop(black_box(cache.lookup(&tokens[..len]))));
        }
    }
}

/// A request's ids, and how many of them stand for whole blocks.
type Request = (Vec<u32>, usize);

fn hits(text: &str) {
    let parse = |line| {
        let row: serde_json::Value = serde_json::from_str(line).unwrap();
        let ids: Vec<u32> = serde_json::from_value(row["hash_ids"].clone()).unwrap();
        let whole = ids.len().min((row["input_length"].as_u64().unwrap() / TRACE_BLOCK) as usize);
        (ids, whole)
    };
    let requests: Vec<Request> = text.lines().map(parse).collect();
    let total: usize = requests.iter().map(|(_, whole)| whole).sum();
    for sizes in [&[1000, 3000, 6000, 10_000][..], &[500, 2000, 15_000, 20_000, 30_000, 60_000]] {
        let mut table = Table::new("share of whole blocks found", &["ours", "vLLM's", "ratio"], 4);
        for &blocks in sizes {
            let ours = ours(&requests, &[blocks]) as f64;
            let theirs = least_recently_used(&requests, blocks) as f64;
            let shares = vec![ours / total as f64, theirs / total as f64, ours / theirs];
            table.row(&format!("{blocks} blocks"), shares);
        }
        table.mean();
    }
    let mut table = Table::new("the same with tiers", &["tiers", "lowest alone", "all in one"], 4);
    for tiers in [&[1000, 3000][..], &[1000, 9000], &[1000, 30_000], &[1000, 3000, 9000]] {
        let sizes = [tiers, &tiers[tiers.len() - 1..], &[tiers.iter().sum()]];
        let shares = sizes.map(|sizes| ours(&requests, sizes) as f64 / total as f64);
        table.row(&format!("{tiers:?}"), shares.into());
    }
}

/// Each id becomes two tokens, or one if its block is partly filled. A prompt that ends with a
/// whole block is looked up with one more token, since a lookup leaves the last to compute.
fn ours(requests: &[Request], tiers: &[usize]) -> usize {
    let tier = |blocks| KvCache::builder(&new_pool(), 1, 1).block_tokens(2).max_blocks(blocks);
    let (lowest, upper) = tiers.split_last().unwrap();
    let above = |lower, &blocks| tier(blocks).spill_to(&lower).build().unwrap();
    let cache = upper.iter().rfold(tier(*lowest).build().unwrap(), above);
    for (ids, whole) in requests {
        let prompt: Vec<u32> = ids[..*whole].iter().flat_map(|&id| [id; 2]).chain([0]).collect();
        let mut sequence = cache.lookup(&prompt);
        sequence.grow(2 * ids.len() - sequence.len()).unwrap();
        sequence.publish(&prompt[..2 * whole]).unwrap();
    }
    cache.stats().hit_tokens() as usize / 2
}

/// The least recently used block goes first, and of one request's the last.
fn least_recently_used(requests: &[Request], blocks: usize) -> usize {
    let (mut used, mut order, mut now, mut hits) = (HashMap::new(), BTreeMap::new(), 0, 0);
    for (ids, whole) in requests {
        let found = ids[..*whole].iter().map_while(|id| order.remove(&used.remove(id)?)).count();
        hits += found;
        while order.len() + ids.len() > blocks {
            used.remove(&order.pop_first().unwrap().1);
        }
        for &id in ids[..*whole].iter().rev() {
            now += 1;
            used.insert(id, now);
            order.insert(now, id);
        }
    }
    hits
}
