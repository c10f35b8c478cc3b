//! A server's loop: continuous batching with admission, cancellation and preemption, under one limit.
//!
//! ```text
//!  arrives ─► queue ─► waits for room ─► running ─► done
//!               ▲                           │
//!               └──────── preempted ────────┘       a client may leave at any of these
//! ```
//!
//! A request is admitted with room for its prompt and for that prompt's activations. Its answer may
//! be short, so that grows into whatever is left. When nothing is, the newest request is preempted: it
//! loses its sequences, and later finds again whatever the prefix cache has kept of them.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use device_arena::pool::Waiting;
use device_arena::{Arena, KvCache, Pool, Result, Sequence};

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
    /// The step at which its client comes, and the one at which that leaves without the answer.
    pub arrives: usize,
    pub leaves: Option<usize>,
}

/// A request's candidates, best first: the tokens so far, and their log probability.
struct Job {
    id: usize,
    beams: Vec<(Vec<u32>, f32)>,
    /// One for each beam while the job runs.
    sequences: Vec<Sequence>,
    /// The request's pool, with room for activations, until its prompt has been computed.
    prefill: Option<Pool>,
    /// Its place in the pool's line, once it is first in the queue. Dropping it gives that up.
    admission: Option<Waiting<(Pool, Sequence)>>,
}

#[derive(Default)]
pub struct Figures {
    pub steps: usize,
    /// The requests in each step, added up.
    pub batched: usize,
    pub computed_tokens: usize,
    pub preemptions: usize,
    pub cancellations: usize,
}

pub struct Engine<'a> {
    pub model: &'a Model,
    pub pool: &'a Pool,
    pub cache: KvCache,
    pub prefix_cache: bool,
    pub figures: Figures,
}

impl Engine<'_> {
    /// The new tokens of each request, or `None` if its client has left.
    pub fn serve(&mut self, requests: &[Request]) -> Result<Vec<Option<Vec<u32>>>> {
        let (mut queue, mut running) = (VecDeque::new(), Vec::new());
        let mut answers = vec![None; requests.len()];
        for now in 0.. {
            let arrivals = (0..requests.len()).filter(|&id| requests[id].arrives == now);
            queue.extend(arrivals.map(|id| Job::new(id, requests[id].prompt.clone())));

            // To cancel a request is to drop it, whether it waits or runs.
            let before = queue.len() + running.len();
            let stays = |job: &Job| requests[job.id].leaves != Some(now);
            queue.retain(stays);
            running.retain(stays);
            self.figures.cancellations += before - queue.len() - running.len();

            self.admit(&mut queue, &mut running)?;
            if !running.is_empty() {
                let logits = self.step_or_preempt(requests, &mut queue, &mut running)?;
                self.sample(requests, &logits, &mut running);
            } else if queue.is_empty() && requests.iter().all(|request| request.arrives <= now) {
                break;
            }
            running.retain(|job| {
                let Request { prompt, new_tokens, .. } = &requests[job.id];
                let answer = &job.beams[0].0[prompt.len()..];
                answers[job.id] = (answer.len() == *new_tokens).then(|| answer.to_vec());
                answers[job.id].is_none()
            });
        }
        Ok(answers)
    }

    /// Lets the first of the queue run, if there is room for it. One prompt is computed at a time,
    /// so that the next can share what this one publishes.
    fn admit(&self, queue: &mut VecDeque<Job>, running: &mut Vec<Job>) -> Result<()> {
        let is_open = running.len() < BATCH && running.iter().all(|job| job.prefill.is_none());
        let Some(job) = queue.front_mut().filter(|_| is_open) else { return Ok(()) };
        let admission = job.admission.get_or_insert_with(|| {
            // The steps that compute its prompt have a token of every running sequence too.
            let others: usize = running.iter().map(|job| job.sequences.len()).sum();
            let (tokens, activations) =
                (&job.beams[0].0, self.model.arena_bytes(others + 1, others + CHUNK));
            self.cache.admit(tokens, tokens.len()).reserve(activations).into_future()
        });
        // This loop comes by at every step. A task of a runtime would `.await`, and be woken.
        let poll = Pin::new(admission).poll(&mut Context::from_waker(Waker::noop()));
        if let Poll::Ready(admitted) = poll {
            let (request, sequence) = admitted?;
            (job.prefill, job.sequences, job.admission) = (Some(request), vec![sequence], None);
            running.extend(queue.pop_front());
        }
        Ok(())
    }

    /// Makes a step, with as many of the oldest jobs as there is room for.
    fn step_or_preempt(
        &mut self,
        requests: &[Request],
        queue: &mut VecDeque<Job>,
        running: &mut Vec<Job>,
    ) -> Result<Vec<f32>> {
        loop {
            match self.step(running) {
                Err(error) if error.is_temporary() && running.len() > 1 => {}
                outcome => return outcome,
            }
            let Job { id, mut beams, .. } = running.remove(running.len() - 1);
            // A beam search starts again from its prompt. Any other goes on from where it was.
            let tokens =
                if beams.len() > 1 { requests[id].prompt.clone() } else { beams.remove(0).0 };
            if let Some(first) = queue.front_mut() {
                first.admission = None;
            }
            queue.push_front(Job::new(id, tokens));
            self.figures.preemptions += 1;
        }
    }

    /// Gives one more token to each job that has computed all that it has.
    fn sample(&self, requests: &[Request], logits: &[f32], running: &mut [Job]) {
        let mut logits = logits.chunks(self.model.vocabulary());
        for job in running {
            let own: Vec<_> = logits.by_ref().take(job.beams.len()).collect();
            if job.sequences[0].len() == job.beams[0].0.len() {
                job.prefill = None;
                job.extend(&own, requests[job.id].beams);
            }
        }
    }

    /// Computes the next chunk of every sequence, or changes nothing. Gives each one's logits.
    fn step(&mut self, running: &mut [Job]) -> Result<Vec<f32>> {
        let (jobs, prefill) = (running.len(), running.iter().find_map(|job| job.prefill.clone()));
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
        let bytes = self.model.arena_bytes(growth.len(), count);
        let block = prefill.as_ref().unwrap_or(self.pool).alloc(bytes)?;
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
        self.figures.steps += 1;
        self.figures.batched += jobs;
        self.figures.computed_tokens += count;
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
    fn new(id: usize, tokens: Vec<u32>) -> Self {
        Self { id, beams: vec![(tokens, 0.0)], sequences: vec![], prefill: None, admission: None }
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
