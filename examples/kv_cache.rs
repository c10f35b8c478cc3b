//! Two threads decode several requests each, under one memory limit.
//!
//! Every request has a KV cache with addresses for the longest context, which takes memory only as
//! it grows. When the limit is reached a thread sets its newest request aside, as servers do, and
//! starts it again when another has finished.

use std::collections::VecDeque;

use bytesize::ByteSize;
use device_arena::{CpuDevice, ErrorKind, GrowableBlock, Pool, Result};

const LIMIT: usize = 48 << 20;
const MAX_TOKENS: usize = 32_768;
/// Keys and values of 6 layers, 768 wide.
const FLOATS_PER_TOKEN: usize = 2 * 6 * 768;
const TOKEN_BYTES: usize = FLOATS_PER_TOKEN * size_of::<f32>();
const BATCH: usize = 3;

fn main() -> Result<()> {
    let pool = Pool::builder(CpuDevice::new()?).limit(LIMIT).build()?;
    std::thread::scope(|threads| {
        let other = threads.spawn(|| serve(&pool, "b", &[600, 250, 500, 100, 450]));
        serve(&pool, "a", &[300, 550, 600, 150, 400]).and(other.join().expect("no panic"))
    })?;
    pool.trim()?;

    let (stats, size) = (pool.stats(), |bytes| ByteSize(bytes as u64));
    println!("addresses for each cache: {}", size(MAX_TOKENS * TOKEN_BYTES));
    println!(
        "limit {}, most held {}, held now {}",
        size(LIMIT),
        size(stats.held_peak()),
        size(stats.held_bytes())
    );
    Ok(())
}

fn serve(pool: &Pool, thread: &str, lengths: &[usize]) -> Result<()> {
    let mut waiting = VecDeque::from(lengths.to_vec());
    let mut active: Vec<(usize, GrowableBlock)> = Vec::new();
    let mut batch = BATCH;
    while !(waiting.is_empty() && active.is_empty()) {
        while active.len() < batch.max(1)
            && let Some(tokens) = waiting.pop_front()
        {
            active.push((tokens, pool.request().label("kv").growable(MAX_TOKENS * TOKEN_BYTES)?));
        }
        match active.iter_mut().try_for_each(|(_, cache)| decode_one_token(cache)) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                let (tokens, _) = active.pop().expect("a request failed");
                println!("{thread}: setting aside a request of {tokens} tokens: {error}");
                waiting.push_front(tokens);
                batch = active.len();
            }
            other => other?,
        }
        for (tokens, _) in
            active.extract_if(.., |(tokens, cache)| cache.len() == *tokens * TOKEN_BYTES)
        {
            println!("{thread}: finished a request of {tokens} tokens");
            batch = BATCH;
        }
    }
    Ok(())
}

fn decode_one_token(cache: &mut GrowableBlock) -> Result<()> {
    let position = cache.len() / TOKEN_BYTES;
    cache.resize(cache.len() + TOKEN_BYTES)?;
    let history = cache.view_mut().into_tensor::<f32>(&[position + 1, FLOATS_PER_TOKEN])?;
    let (_earlier, mut newest) = history.split_at(0, position)?;
    newest.as_mut_slice()?.fill(position as f32);
    Ok(())
}
