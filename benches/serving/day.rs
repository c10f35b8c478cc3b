//! A day of a server, with the same scheduler for either way of keeping memory.
//!
//! Each client sends the trace's next request as soon as it has its last answer, and the trace starts
//! again with new conversations when it ends. Requests are admitted in order, and each prompt is
//! computed at once. Every step then gives each running request a token, and preempts the newest if
//! there is no room for that. The sizes are those of Llama 3 8B in 16 bits, without its weights.

use std::collections::VecDeque;

/// The tokens in a block, which one of the trace's ids stands for.
pub const BLOCK_TOKENS: usize = 512;
/// A token's keys and values, and its activations while its prompt is computed.
pub const KV_BYTES: usize = 128 << 10;
pub const ACTIVATION_BYTES: usize = 88 << 10;

const CLIENTS: usize = 48;
const DAY: f64 = 86_400.0;
/// The seconds of a step, and of each prompt token that is computed.
const STEP: f64 = 0.03;
const PREFILL: f64 = 1.0 / 20_000.0;

#[derive(Clone)]
pub struct Request {
    /// Those of the prompt's whole blocks.
    pub ids: Vec<u32>,
    pub prompt: usize,
    pub answer: usize,
}

impl Request {
    pub fn parse(line: &str) -> Self {
        let row: serde_json::Value = serde_json::from_str(line).unwrap();
        let [prompt, answer] =
            ["input_length", "output_length"].map(|key| row[key].as_u64().unwrap() as usize);
        let mut ids: Vec<u32> = serde_json::from_value(row["hash_ids"].clone()).unwrap();
        ids.truncate(prompt / BLOCK_TOKENS);
        Self { ids, prompt, answer }
    }
}

pub trait Memory {
    type Sequence;

    /// Computes a sequence of `len` tokens, if there is room. Also gives how many were cached.
    fn admit(&mut self, ids: &[u32], len: usize) -> Option<(Self::Sequence, usize)>;
    /// Adds a block, if there is room.
    fn grow(&mut self, sequence: &mut Self::Sequence) -> bool;
    fn release(&mut self, sequence: Self::Sequence);
}

struct Job {
    request: Request,
    len: usize,
    /// When it joined the queue.
    since: f64,
    is_preempted: bool,
}

/// The requests served, the mean batch, the percentage of prompt tokens that were cached, the
/// preemptions, and the longest time in the queue.
pub fn run<M: Memory>(trace: &[Request], mut memory: M) -> Vec<f64> {
    let span = trace.iter().flat_map(|request| &request.ids).max().unwrap() + 1;
    let mut requests = (0..).flat_map(|round| {
        let renamed = move |it: &Request| it.ids.iter().map(|id| id + round * span).collect();
        trace.iter().map(move |it| Request { ids: renamed(it), ..*it })
    });
    let mut job = |since| {
        let request = requests.next().unwrap();
        Job { len: request.prompt, request, since, is_preempted: false }
    };
    let mut queue: VecDeque<_> = (0..CLIENTS).map(|_| job(0.0)).collect();
    let mut running: Vec<(Job, M::Sequence)> = Vec::new();
    let [mut served, mut steps, mut batched, mut asked, mut hits, mut preemptions] = [0; 6];
    let (mut now, mut worst_wait, mut may_fit) = (0.0, 0f64, true);

    while now < DAY {
        while may_fit
            && let Some(first) = queue.front()
            && let Some((sequence, found)) = memory.admit(&first.request.ids, first.len)
        {
            let first = queue.pop_front().unwrap();
            worst_wait = worst_wait.max(now - first.since);
            now += (first.len - found) as f64 * PREFILL;
            if !first.is_preempted {
                (asked, hits) = (asked + first.len, hits + found);
            }
            running.push((first, sequence));
        }
        assert!(!running.is_empty(), "a request does not fit alone");
        may_fit = false;

        let mut at = 0;
        while let Some((job, sequence)) = running.get_mut(at) {
            if !job.len.is_multiple_of(BLOCK_TOKENS) || memory.grow(sequence) {
                job.len += 1;
                at += 1;
            } else {
                let (newest, sequence) = running.pop().unwrap();
                memory.release(sequence);
                queue.push_front(Job { since: now, is_preempted: true, ..newest });
                preemptions += 1;
                may_fit |= running.is_empty();
            }
        }
        (now, steps, batched) = (now + STEP, steps + 1, batched + running.len());

        let is_done = |(job, _): &mut (Job, _)| job.len >= job.request.prompt + job.request.answer;
        for (_, sequence) in running.extract_if(.., is_done) {
            memory.release(sequence);
            queue.push_back(job(now));
            (served, may_fit) = (served + 1, true);
        }
    }
    let (batch, share) = (batched as f64 / steps as f64, 100.0 * hits as f64 / asked as f64);
    vec![served as f64, batch, share, preemptions as f64, worst_wait]
}
