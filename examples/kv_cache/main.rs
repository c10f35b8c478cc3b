//! A server for a small Llama-style decoder on a paged KV cache: continuous batching with admission,
//! clients that come and go, a shared system prompt, a beam search and an arena for each step, all
//! under one limit that is tight enough to preempt.
//! Evicted blocks go to a lower tier in a second pool, as they would from a GPU to the host.

mod engine;
mod forward;
mod model;

use std::path::{Path, PathBuf};
use std::time::Instant;

use bytesize::ByteSize;
use device_arena::{Checkpoint, CpuDevice, KvCache, Pool};
use engine::{BATCH, CHUNK, Engine, Figures, Request};
use model::Model;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// What `record.py` wrote: six prompts, and transformers' greedy tokens for each.
const REFERENCE: &str = include_str!("smollm2-greedy.jsonl");
/// The limit is the weights, a step's activations, and this many KV blocks. Admission keeps one of
/// them for the null block.
const BLOCKS: usize = 11;
/// The blocks of the lower tier.
const LOWER_BLOCKS: usize = 100;

/// Where prefixes are kept.
#[derive(Clone, Copy, PartialEq)]
enum Prefixes {
    Nowhere,
    OneTier,
    TwoTiers,
}

#[cfg_attr(not(test), expect(dead_code, reason = "the tests read it"))]
struct Outcome {
    /// The new tokens of each request whose client has stayed.
    answers: Vec<Vec<u32>>,
    figures: Figures,
    restored_tokens: u64,
}

fn main() -> Result<()> {
    let arguments = xflags::parse_or_exit! {
        /// `model.safetensors` of HuggingFaceTB/SmolLM2-135M-Instruct; without it, generated weights
        optional checkpoint: PathBuf
        /// Publishes no prefix, so that every request computes its whole prompt
        optional --no-prefix-cache
        /// Drops evicted blocks, so that a preempted request computes them again
        optional --no-lower-tier
    };
    let prefixes = match (arguments.no_prefix_cache, arguments.no_lower_tier) {
        (true, _) => Prefixes::Nowhere,
        (_, true) => Prefixes::OneTier,
        _ => Prefixes::TwoTiers,
    };
    run(arguments.checkpoint.as_deref(), prefixes, BLOCKS).map(drop)
}

fn run(path: Option<&Path>, prefixes: Prefixes, blocks: usize) -> Result<Outcome> {
    let pool = Pool::new(CpuDevice::new()?)?;
    let model = match path {
        // SAFETY: nothing changes the file while the example runs.
        Some(path) => Model::smollm2(&pool, &unsafe { Checkpoint::map(path)? })?,
        None => Model::generated(&pool)?,
    };
    let (weights, planes) = (pool.stats().live_bytes(), 2 * model.config.layers);
    let mut builder = KvCache::builder(&pool, planes, model.token_bytes());
    if prefixes == Prefixes::TwoTiers {
        let far = Pool::new(CpuDevice::new()?)?;
        let lower = KvCache::builder(&far, planes, model.token_bytes()).max_blocks(LOWER_BLOCKS);
        builder = builder.spill_to(&lower.build()?);
    }
    let (cache, prefix_cache) = (builder.build()?, prefixes != Prefixes::Nowhere);
    let limit = weights + model.arena_bytes(BATCH, CHUNK) + blocks * cache.block_stride();
    pool.set_limit(limit)?;

    let (mut requests, mut expected) = (Vec::new(), Vec::new());
    for line in REFERENCE.lines() {
        let row: serde_json::Value = serde_json::from_str(line)?;
        let [prompt, greedy] =
            ["prompt", "greedy"].map(|key| serde_json::from_value(row[key].clone()));
        let (mut prompt, greedy): (Vec<u32>, Vec<u32>) = (prompt?, greedy?);
        prompt.iter_mut().for_each(|token| *token %= model.vocabulary() as u32);
        let (new_tokens, arrives) = (greedy.len(), 2 * requests.len());
        requests.push(Request { prompt, new_tokens, beams: 1, arrives, leaves: None });
        expected.push(greedy);
    }
    // A beam search, a client that leaves before its turn, and one with another system prompt that
    // leaves during its answer and comes back much later.
    let (usual, other) = (requests[0].prompt.clone(), Vec::from_iter(1..=50));
    let more = [
        (&usual, 2, 12, None),
        (&usual, 1, 3, Some(5)),
        (&other, 1, 0, Some(8)),
        (&other, 1, 200, None),
    ];
    for (prompt, beams, arrives, leaves) in more {
        requests.push(Request { prompt: prompt.clone(), new_tokens: 12, beams, arrives, leaves });
    }

    let (model, pool, started) = (&model, &pool, Instant::now());
    let mut engine = Engine { model, pool, cache, prefix_cache, figures: Figures::default() };
    let answers: Vec<_> = engine.serve(&requests)?.into_iter().flatten().collect();
    assert_eq!(pool.stats().live_bytes(), weights, "no request has left anything behind");

    let (new, stats) = (answers.concat().len(), engine.cache.stats());
    let (rate, size) =
        (new as f64 / started.elapsed().as_secs_f64(), |bytes| ByteSize(bytes as u64));
    println!("{new} new tokens for {} requests, {rate:.1} a second", answers.len());
    let Figures { steps, batched, computed_tokens, preemptions, cancellations } = engine.figures;
    let batch = batched as f64 / steps as f64;
    println!("{computed_tokens} tokens computed in {steps} steps, with a mean batch of {batch:.1}");
    println!("{preemptions} preemptions, {cancellations} cancellations");
    let (hits, asked) = (stats.hit_tokens(), stats.prompt_tokens());
    println!("{hits} of {asked} prompt tokens were cached, {} evictions", stats.evictions());
    let restored_tokens = stats.lower_hit_tokens();
    println!("{restored_tokens} of those came from the lower tier, {} spills", stats.spills());
    let held = size(pool.stats().held_peak());
    println!("at most {held} held under a limit of {}, weights {}", size(limit), size(weights));
    if path.is_some() {
        if answers[..expected.len()] != expected {
            return Err(format!("transformers gives {expected:?}, not {answers:?}").into());
        }
        println!("the greedy tokens equal those of transformers");
    }
    Ok(Outcome { answers, figures: engine.figures, restored_tokens })
}

/// Runs under the tight limit in each of the three ways, and checks that each does what it is for.
#[cfg(test)]
fn run_each_way(path: Option<&Path>) -> [Outcome; 3] {
    let ways = [Prefixes::Nowhere, Prefixes::OneTier, Prefixes::TwoTiers];
    let outcomes = ways.map(|prefixes| run(path, prefixes, BLOCKS).unwrap());
    assert!(outcomes.iter().all(|it| it.figures.preemptions > 0 && it.figures.cancellations == 2));
    assert!(outcomes[2].restored_tokens > 0);
    assert!(outcomes.is_sorted_by(|a, b| a.figures.computed_tokens > b.figures.computed_tokens));
    outcomes
}

#[test]
fn preemption_the_prefix_cache_and_the_lower_tier_change_no_token() {
    let roomy = run(None, Prefixes::Nowhere, 1000).unwrap();
    assert_eq!(roomy.figures.preemptions, 0);
    assert!(run_each_way(None).iter().all(|tight| tight.answers == roomy.answers));
}

#[test]
#[ignore = "needs SmolLM2-135M-Instruct's model.safetensors, named in SMOLLM2_SAFETENSORS"]
fn greedy_tokens_equal_those_of_transformers() {
    run_each_way(Some(Path::new(&std::env::var_os("SMOLLM2_SAFETENSORS").unwrap())));
}
