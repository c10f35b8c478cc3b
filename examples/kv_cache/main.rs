//! A small Llama-style decoder on a paged KV cache: continuous batching, a shared system prompt, a
//! beam search and an arena for each step, all under one limit that is tight enough to preempt.

mod engine;
mod forward;
mod model;

use std::path::{Path, PathBuf};
use std::time::Instant;

use bytesize::ByteSize;
use clap::Parser;
use device_arena::{Checkpoint, CpuDevice, KvCache, Pool};
use engine::{BATCH, CHUNK, Engine, Request};
use model::Model;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// What `record.py` wrote: six prompts, and transformers' greedy tokens for each.
const REFERENCE: &str = include_str!("smollm2-greedy.jsonl");
/// The limit is the weights, a step's activations, and this many KV blocks.
const BLOCKS: usize = 10;

#[derive(Parser)]
struct Arguments {
    /// `model.safetensors` of HuggingFaceTB/SmolLM2-135M-Instruct; without it, generated weights
    checkpoint: Option<PathBuf>,
    /// Publishes no prefix, so that every request computes its whole prompt
    #[arg(long)]
    no_prefix_cache: bool,
}

fn main() -> Result<()> {
    let Arguments { checkpoint, no_prefix_cache } = Arguments::parse();
    run(checkpoint.as_deref(), !no_prefix_cache, BLOCKS).map(drop)
}

/// Each request's new tokens, and the number of preemptions.
fn run(path: Option<&Path>, prefix_cache: bool, blocks: usize) -> Result<(Vec<Vec<u32>>, usize)> {
    let pool = Pool::new(CpuDevice::new()?)?;
    let model = match path {
        // SAFETY: nothing changes the file while the example runs.
        Some(path) => Model::smollm2(&pool, &unsafe { Checkpoint::map(path)? })?,
        None => Model::generated(&pool)?,
    };
    let (weights, planes) = (pool.stats().live_bytes(), 2 * model.config.layers);
    let cache = KvCache::builder(&pool, planes, model.token_bytes()).build()?;
    let limit = weights + model.arena_bytes(BATCH, CHUNK) + blocks * cache.block_stride();
    pool.set_limit(limit)?;

    let (mut requests, mut expected) = (Vec::new(), Vec::new());
    for line in REFERENCE.lines() {
        let row: serde_json::Value = serde_json::from_str(line)?;
        let [prompt, greedy] =
            ["prompt", "greedy"].map(|key| serde_json::from_value(row[key].clone()));
        let (mut prompt, greedy): (Vec<u32>, Vec<u32>) = (prompt?, greedy?);
        prompt.iter_mut().for_each(|token| *token %= model.vocabulary() as u32);
        requests.push(Request { prompt, new_tokens: greedy.len(), beams: 1 });
        expected.push(greedy);
    }
    requests.push(Request { prompt: requests[0].prompt.clone(), new_tokens: 12, beams: 2 });

    let (model, pool, started) = (&model, &pool, Instant::now());
    let mut engine =
        Engine { model, pool, cache, prefix_cache, preemptions: 0, computed_tokens: 0 };
    let answers = engine.serve(&requests)?;

    let (new, stats) = (answers.concat().len(), engine.cache.stats());
    let (rate, size) =
        (new as f64 / started.elapsed().as_secs_f64(), |bytes| ByteSize(bytes as u64));
    println!("{new} new tokens for {} requests, {rate:.1} a second", requests.len());
    println!("{} tokens computed, {} preemptions", engine.computed_tokens, engine.preemptions);
    let (hits, asked) = (stats.hit_tokens(), stats.prompt_tokens());
    println!("{hits} of {asked} prompt tokens were cached, {} evictions", stats.evictions());
    let held = size(pool.stats().held_peak());
    println!("at most {held} held under a limit of {}, weights {}", size(limit), size(weights));
    if path.is_some() {
        if answers[..expected.len()] != expected {
            return Err(format!("transformers gives {expected:?}, not {answers:?}").into());
        }
        println!("the greedy tokens equal those of transformers");
    }
    Ok((answers, engine.preemptions))
}

#[test]
fn preemption_and_the_prefix_cache_change_no_token() {
    let (roomy, preemptions) = run(None, false, 1000).unwrap();
    assert_eq!(preemptions, 0);
    for prefix_cache in [false, true] {
        let (tight, preemptions) = run(None, prefix_cache, BLOCKS).unwrap();
        assert!(tight == roomy && preemptions > 0, "{preemptions}");
    }
}

#[test]
#[ignore = "needs SmolLM2-135M-Instruct's model.safetensors, named in SMOLLM2_SAFETENSORS"]
fn greedy_tokens_equal_those_of_transformers() {
    let path = PathBuf::from(std::env::var_os("SMOLLM2_SAFETENSORS").unwrap());
    for prefix_cache in [false, true] {
        assert!(run(Some(&path), prefix_cache, BLOCKS).unwrap().1 > 0, "the limit preempts");
    }
}
