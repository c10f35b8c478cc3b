//! One attempt to admit a request: its prefix, its room in each cache and its reservation, in one step.
//!
//! The step takes the locks of all the caches, counts the request as if it were admitted, and asks the
//! lender for all the claims at once. Only then does a block get a user, so a refusal changes no order
//! of eviction and no figure. Blocks come up from lower tiers afterwards, into the room that was admitted.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::handle::Sequence;
use super::lookup::{Hit, Prompt, Search, longest_common};
use super::publish::Known;
use crate::error::{Error, Result, error};
use crate::kv_cache::index::{Charge, Keys, Locked, NodeId};
use crate::kv_cache::storage::{Owner, Payer, Store};
use crate::lender::{Arrival, Claim, Loan, Need, PoolId, Refusal, Terms};
use crate::pool::{Hooks, PoolState, Refused};
use crate::sync::Quiet;

/// What a request asks for. It owns all that it needs, so that it can wait.
pub struct Wish {
    pub stores: Vec<Arc<Owner>>,
    known: Known,
    name_space: String,
    keys: Keys,
    /// The length that its sequences are to reach.
    pub tokens: usize,
    /// The bytes for its activations.
    pub reserve: usize,
    /// Whether hits may count on lower tiers. A restore that fails gives its room back, which wakes
    /// the request itself, so none is tried again.
    may_restore: AtomicBool,
}

/// One cache's part in an admission that has been granted.
struct Granted {
    hit: Hit,
    end: NodeId,
    payer: Payer,
}

/// What one attempt knows besides the wish.
struct Attempt<'a> {
    wish: &'a Wish,
    prompt: &'a Prompt<'a>,
    request: &'a Arc<PoolState>,
    /// The pool of the cache whose `max_blocks` was last in the way.
    crowded: Option<PoolId>,
}

impl Wish {
    pub fn new(prompt: &Prompt<'_>, stores: Vec<Arc<Owner>>, tokens: usize) -> Self {
        Self {
            stores,
            known: Known::new(prompt.tokens),
            name_space: prompt.name_space.into(),
            keys: prompt.keys.clone(),
            tokens: tokens.max(prompt.tokens.len()),
            reserve: 0,
            may_restore: true.into(),
        }
    }

    /// Gives a sequence in each cache, for which `request`, a new child of `parent`, has room.
    pub fn attempt(
        &self,
        parent: &PoolState,
        request: &Arc<PoolState>,
        arrival: Arrival,
        mut hooks: Hooks,
    ) -> Result<Vec<Sequence>, Refused> {
        request.sleep.check()?;
        self.check_caches(parent)?;
        let (tokens, keys) = (self.known.tokens(), self.keys.clone());
        let prompt = &Prompt { tokens, name_space: &self.name_space, keys, is_running: false };
        let mut attempt = Attempt { wish: self, prompt, request, crowded: None };
        let mut searches: Vec<_> = self.stores.iter().map(Search::new).collect();
        loop {
            let granted = attempt.serve(parent, arrival, hooks)?;
            let complete = |(search, it): (&mut Search<'_>, Granted)| {
                search.complete(prompt, self.known.clone(), it.hit, it.end, it.payer)
            };
            let found: Vec<_> = searches.iter_mut().zip(granted).map(complete).collect();
            if let Some(mut sequences) = found.into_iter().collect::<Option<Vec<_>>>() {
                for (search, sequence) in searches.iter().zip(&mut sequences) {
                    search.count(prompt, sequence);
                    sequence.request = Some(request.clone());
                }
                return Ok(sequences);
            }
            request.lender.with(|state| state.unreserve(request.id, 0));
            self.may_restore.store(false, Relaxed);
            hooks = Hooks::none();
        }
    }

    fn check_caches(&self, parent: &PoolState) -> Result<()> {
        for (at, store) in self.stores.iter().enumerate() {
            store.check_awake()?;
            let is_related =
                |other: &Arc<Owner>| Arc::ptr_eq(&other.blocks.index, &store.blocks.index);
            if self.stores[..at].iter().any(is_related) {
                return Err(error!(
                    InvalidInput,
                    "cannot admit a request to one KV cache twice, or to a cache and its lower tier"
                ));
            } else if !parent.is_within(&store.slab.pool) {
                return Err(error!(
                    InvalidInput,
                    "cannot admit a request under a pool that is neither each KV cache's own nor within that"
                ));
            }
        }
        Ok(())
    }

    /// The most blocks that the sequence in `store` has at once, after a hit of `found` tokens. With a
    /// window that is when it has the rest of its prompt, or later when the window slides.
    fn blocks(&self, store: &Store, found: usize) -> usize {
        let (window, block_tokens) = (store.window, store.layout.block_tokens);
        let unneeded = window.unneeded(found / block_tokens).len();
        let with_prompt = self.known.tokens().len().div_ceil(block_tokens) - unneeded;
        let all = self.tokens.div_ceil(block_tokens) - unneeded;
        all.min(with_prompt.max(window.most_blocks()).saturating_add(1))
    }

    /// The lowest tier that a hit in `store` may count on.
    fn lowest_tier(&self, store: &Store) -> u32 {
        if self.may_restore.load(Relaxed) { 0 } else { store.blocks.number }
    }

    /// The reservation, in whole pages.
    fn reserved(&self, parent: &PoolState) -> usize {
        parent.lender.page().round_up(self.reserve).unwrap_or(usize::MAX)
    }

    /// The bytes that the request needs if it shares none, or the error of one that could never fit.
    fn check_size(&self, parent: &PoolState, found: usize) -> Result<usize, Error> {
        let bytes_under = |pool: &PoolState| {
            let bytes = |store: &Arc<Owner>| {
                let blocks = self.blocks(store, found);
                if !store.slab.pool.is_within(pool) {
                    return blocks.saturating_mul(store.stride());
                }
                store.bytes_alone(blocks).saturating_add(store.slab.geometry.margin())
            };
            self.stores.iter().map(bytes).fold(self.reserved(parent), usize::saturating_add)
        };
        for pool in parent.lineage() {
            // Other caches keep their null blocks for good.
            let within = self.stores.iter().filter(|store| store.slab.pool.is_within(pool));
            let others = within.fold(pool.null_bytes(), |bytes, store| {
                bytes.saturating_sub(store.null_block.bytes())
            });
            let most = pool.limit().min(pool.lender.ceiling()).saturating_sub(others);
            let bytes = bytes_under(pool);
            if bytes > most {
                return Err(parent.hopeless("admit a request of", bytes, most));
            }
        }
        for store in &self.stores {
            if self.blocks(store, found) + store.null_blocks().max(1) > store.slab.max_blocks {
                return Err(store.slab.too_many_blocks());
            }
        }
        Ok(bytes_under(parent))
    }
}

impl Attempt<'_> {
    fn serve(
        &mut self,
        parent: &PoolState,
        arrival: Arrival,
        hooks: Hooks,
    ) -> Result<Vec<Granted>, Refused> {
        let stores = Vec::from_iter(&self.wish.stores);
        // Only with a window does a hit change what the request needs.
        let is_windowed = stores.iter().any(|store| store.window.slides());
        let lowest = |store: &Store| self.wish.lowest_tier(store);
        let found =
            if is_windowed { self.prompt.longest_down_to(&stores, usize::MAX, lowest) } else { 0 };
        let bytes = self.wish.check_size(parent, found)?;

        let mut granted = Vec::new();
        let mut book = |need: &Need<'_>, terms| {
            granted = self.book(need.arrival, terms)?;
            Ok(Loan::default())
        };
        let need = Need::new(parent.id, arrival, bytes);
        match parent.try_serve("admit a request of", &need, &mut book, hooks) {
            Ok(()) => Ok(granted),
            Err(Refused { error, line, refusal }) => {
                let line = line.or(self.crowded);
                Err(Refused { error: error.temporary(line.is_some()), line, refusal })
            }
        }
    }

    /// Locks every cache, in the order of their addresses, and makes the step.
    fn book(&mut self, arrival: Arrival, terms: Terms) -> Result<Vec<Granted>, Refusal> {
        let (stores, _quiet) = (&self.wish.stores, Quiet::new());
        let mut order = Vec::from_iter(0..stores.len());
        order.sort_by_key(|&at| Arc::as_ptr(&stores[at].blocks.index));
        let mut locked: Vec<_> =
            order.into_iter().map(|at| (at, stores[at].begin_change())).collect();
        locked.sort_by_key(|&(at, _)| at);
        let mut locked: Vec<_> = locked.into_iter().map(|(at, own)| (&**stores[at], own)).collect();
        let outcome = self.step(&mut locked, arrival, terms);
        for (store, own) in &mut locked {
            store.end_change(own);
        }
        outcome
    }

    /// Admits the request with the longest hit that every cache can serve. Idle blocks that lie
    /// scattered keep more pages than new ones would, so before a limit refuses it, the hit is halved.
    fn step(
        &mut self,
        locked: &mut [(&Store, Locked<'_>)],
        arrival: Arrival,
        terms: Terms,
    ) -> Result<Vec<Granted>, Refusal> {
        let (prompt, mut paths, mut lengths) = (self.prompt, Vec::new(), Vec::new());
        for (store, own) in &*locked {
            let path = prompt.path(own, prompt.text(store));
            lengths.push(prompt.lengths(own, store, &path, self.wish.lowest_tier(store)));
            paths.push(path);
        }
        let mut found = longest_common(&lengths, prompt.most());
        let refusal = match self.admit(locked, &mut paths, found, arrival, terms) {
            Err(refusal @ Refusal::Limit { .. }) if terms >= Terms::Evict => refusal,
            outcome => return outcome,
        };
        let shares_pages = locked.iter().any(|(store, _)| !store.slab.geometry.is_uniform());
        while shares_pages && found > 0 {
            found = longest_common(&lengths, found / 2);
            if let Ok(granted) = self.admit(locked, &mut paths, found, arrival, terms) {
                return Ok(granted);
            }
        }
        self.crowded = None;
        Err(refusal)
    }

    /// Admits the request with a hit of `found` tokens, to which it cuts `paths`.
    fn admit(
        &mut self,
        locked: &mut [(&Store, Locked<'_>)],
        paths: &mut [Vec<NodeId>],
        found: usize,
        arrival: Arrival,
        terms: Terms,
    ) -> Result<Vec<Granted>, Refusal> {
        let mut counted = Vec::new();
        for ((store, own), path) in locked.iter_mut().zip(&mut *paths) {
            path.truncate(found / store.layout.block_tokens);
            counted.push(self.count(store, own, path, found));
        }
        let outcome = self.claim(locked, &counted, arrival, terms);
        let mut granted = Vec::new();
        for (((_, own), path), (hit, charge, payer)) in locked.iter_mut().zip(&*paths).zip(counted)
        {
            if outcome.is_ok() {
                own.share_charged(&hit.present);
                granted.push(Granted { hit, end: self.prompt.pin_end(own, path), payer });
            } else {
                own.uncharge(charge, payer.id);
                own.payers.leave(payer.id);
            }
        }
        outcome.map(|()| granted)
    }

    /// Counts the request in one cache, as if it were admitted with the hit along `path`.
    fn count(
        &self,
        store: &Store,
        own: &mut Locked<'_>,
        path: &[NodeId],
        found: usize,
    ) -> (Hit, Charge, Payer) {
        let (hit, payer) = (Hit::new(own, store, path), store.join(own, Some(self.request)));
        let charge = own.charge(&hit.present, payer.id, store.window.slides());
        // Others have room for the blocks that are live already, but a window slides on from those.
        let shared = hit.present.len() - charge.pinned.len();
        let blocks = self.wish.blocks(store, found);
        let all = self.wish.tokens.div_ceil(store.layout.block_tokens)
            - store.window.unneeded(path.len()).len();
        own.payers.update(payer.id, |tally| tally.admitted = blocks.min(all - shared));
        (hit, charge, payer)
    }

    fn claim(
        &mut self,
        locked: &mut [(&Store, Locked<'_>)],
        counted: &[(Hit, Charge, Payer)],
        arrival: Arrival,
        terms: Terms,
    ) -> Result<(), Refusal> {
        let crowded = locked.iter().find(|(store, own)| own.spoken_for() > store.slab.max_blocks);
        self.crowded = crowded.map(|(store, _)| store.slab.pool.id);
        if let Some((store, _)) = crowded {
            return Err(Refusal::Other(store.slab.too_many_blocks()));
        }
        let reserved = self.wish.reserved(self.request) as isize;
        let mut parts = Vec::new();
        for ((store, own), (_, _, payer)) in locked.iter_mut().zip(counted) {
            parts.push((*store, &mut **own, payer.id));
        }
        Store::try_bill(
            &mut parts,
            Some(Claim::reserved(self.request.id, reserved)),
            arrival,
            terms,
        )
    }
}
