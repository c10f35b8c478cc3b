//! Continuous batching under one limit. When memory runs out, the newest request is preempted: it
//! loses its sequences, and later finds again whatever the prefix cache has kept of them.

use std::collections::VecDeque;

use device_arena::{Arena, ErrorKind, KvCache, Pool, Result, Sequence};

use crate::forward::Work;
use crate::model::Model;

/// The most requests in a step, and the most tokens of one sequence.
pub const BATCH: usize = 6;
pub const CHUNK: usize = 32;

pub struct Request {
    pub prompt: Vec<u32>,
    pub new_tokens: usize,
    /// 1 is greedy.
    pub beams: usize,
}

/// A request's candidates, best first: the tokens so far, and their log probability.
struct Job {
    id: usize,
    beams: Vec<(Vec<u32>, f32)>,
    /// One for each beam while the job runs.
    sequences: Vec<Sequence>,
}

pub struct Engine<'a> {
    pub model: &'a Model,
    pub pool: &'a Pool,
    pub cache: KvCache,
    pub prefix_cache: bool,
    pub preemptions: usize,
    pub computed_tokens: usize,
}

impl Engine<'_> {
    /// The new tokens of each request.
    pub fn serve(&mut self, requests: &[Request]) -> Result<Vec<Vec<u32>>> {
        let job = |id: usize| Job {
            id,
            beams: vec![(requests[id].prompt.clone(), 0.0)],
            sequences: vec![],
        };
        let mut waiting: VecDeque<_> = (0..requests.len()).map(job).collect();
        let (mut running, mut answers) = (Vec::new(), vec![Vec::new(); requests.len()]);
        let mut has_room = true;
        while !(waiting.is_empty() && running.is_empty()) {
            // One prompt at a time, so that the next can share what this one publishes.
            if has_room && running.len() < BATCH && running.iter().all(Job::is_decoding) {
                running.extend(waiting.pop_front().map(|job| self.admit(job)));
            }
            let logits = match self.step(&mut running) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && running.len() > 1 => {
                    let newest = running.pop().map(|job| Job { sequences: Vec::new(), ..job });
                    newest.into_iter().for_each(|job| waiting.push_front(job));
                    (has_room, self.preemptions) = (false, self.preemptions + 1);
                    continue;
                }
                other => other?,
            };
            let mut logits = logits.chunks(self.model.vocabulary());
            for job in &mut running {
                let own: Vec<_> = logits.by_ref().take(job.beams.len()).collect();
                if job.sequences[0].len() == job.beams[0].0.len() {
                    job.extend(&own, requests[job.id].beams);
                }
            }
            running.retain(|job| {
                let Request { prompt, new_tokens, .. } = &requests[job.id];
                answers[job.id] = job.beams[0].0[prompt.len()..].to_vec();
                has_room |= answers[job.id].len() == *new_tokens;
                answers[job.id].len() < *new_tokens
            });
        }
        Ok(answers)
    }

    fn admit(&self, mut job: Job) -> Job {
        // The beams go in step, so none fetches more from the lower tier than all of them have. A
        // lookup leaves its last token to compute, and finds less if there is no room for the rest.
        let prompts = job.beams.iter().map(|(tokens, _)| tokens);
        let cached = prompts.clone().map(|tokens| self.cache.peek(tokens)).min().unwrap_or(0);
        job.sequences = prompts.map(|tokens| self.cache.lookup(&tokens[..=cached])).collect();
        let common = job.sequences.iter().map(Sequence::len).min().unwrap_or(0);
        job.sequences.iter_mut().for_each(|sequence| sequence.truncate(common));
        job
    }

    /// Computes the next chunk of every sequence, or changes nothing. Gives each one's logits.
    fn step(&mut self, running: &mut [Job]) -> Result<Vec<f32>> {
        let (mut growth, mut all_tokens) = (Vec::new(), Vec::new());
        for Job { beams, sequences, .. } in running {
            for (sequence, (tokens, _)) in sequences.iter_mut().zip(&*beams) {
                let count = CHUNK.min(tokens.len() - sequence.len());
                all_tokens.push(&tokens[..sequence.len() + count]);
                growth.push((sequence, count));
            }
        }
        // The activations and the new KV blocks come out of the same limit.
        let count = growth.iter().map(|(_, count)| count).sum();
        let block = self.pool.alloc(self.model.arena_bytes(growth.len(), count))?;
        let arena = Arena::new(block.into_device()?);
        self.cache.grow(&mut growth)?;

        let batch = growth.into_iter().zip(&all_tokens);
        let mut batch: Vec<_> = batch
            .map(|((sequence, count), tokens)| Work {
                sequence,
                tokens: &tokens[tokens.len() - count..],
            })
            .collect();
        let logits = self.model.forward(&arena, &mut batch)?.to_vec();
        self.computed_tokens += count;
        if self.prefix_cache {
            batch
                .iter_mut()
                .zip(all_tokens)
                .try_for_each(|(work, all)| work.sequence.publish(all))?;
        }
        Ok(logits)
    }
}

impl Job {
    fn is_decoding(&self) -> bool {
        self.sequences[0].len() + 1 == self.beams[0].0.len()
    }

    /// Keeps the `width` likeliest continuations. Each forks the sequence that it continues.
    fn extend(&mut self, logits: &[&[f32]], width: usize) {
        let mut candidates = Vec::new();
        for (beam, logits) in logits.iter().enumerate() {
            let most = logits.iter().copied().fold(f32::MIN, f32::max);
            let total = most + logits.iter().map(|logit| (logit - most).exp()).sum::<f32>().ln();
            let scores = logits.iter().map(|logit| self.beams[beam].1 + logit - total);
            candidates.extend(scores.zip(0u32..).map(|(score, token)| (score, beam, token)));
        }
        candidates.select_nth_unstable_by(width, |a, b| b.0.total_cmp(&a.0));
        candidates[..width].sort_by(|a, b| b.0.total_cmp(&a.0));
        let continued = candidates[..width].iter().map(|&(score, beam, token)| {
            let tokens = [&self.beams[beam].0[..], &[token]].concat();
            ((tokens, score), self.sequences[beam].fork())
        });
        (self.beams, self.sequences) = continued.collect();
    }
}
