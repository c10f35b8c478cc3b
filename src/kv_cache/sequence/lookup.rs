//! Finding the longest cached prefix of a prompt, in one cache or in several at once.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::handle::{Member, Sequence};
use super::publish::Known;
use super::table::Table;
use crate::kv_cache::index::{HOME, Keys, Locked, NodeId, Text};
use crate::kv_cache::storage::{Owner, Payer, Store};
use crate::lender::{Arrival, Refusal, Terms};

/// In a hit's table, in place of a block that has yet to come up from a lower tier.
const MISSING: u32 = u32::MAX;

/// A prompt's tokens, with all else that its keys and values depend on.
///
/// ```
/// use device_arena::{CpuDevice, KvCache, Pool, Prompt};
///
/// let cache = KvCache::builder(&Pool::new(CpuDevice::new()?)?, 2, 64).build()?;
/// let tokens = [0; 100]; // those from 40 to 80 stand for an image
/// let with = |image: &[u8]| Prompt::new(&tokens).name_space("tenant").key(40..80, image);
///
/// let mut first = with(b"a cat's hash").lookup(&cache);
/// first.grow(100)?;
/// first.publish(&tokens)?; // under the keys that it was looked up with
/// assert_eq!(with(b"a cat's hash").peek(&cache), 96);
/// assert_eq!(with(b"a dog's hash").peek(&cache), 32); // the whole blocks before the image
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Prompt<'a> {
    pub(in crate::kv_cache) tokens: &'a [u32],
    pub(in crate::kv_cache) name_space: &'a str,
    pub(in crate::kv_cache) keys: Keys,
    pub(in crate::kv_cache) is_running: bool,
}

/// One cache's part in a lookup, which may take several attempts.
pub(super) struct Search<'a> {
    store: &'a Arc<Owner>,
    /// The index of each block that has been restored, and the tier that it came from.
    restored: Vec<(usize, u32)>,
}

/// A prefix that a cache can serve.
pub(super) struct Hit {
    table: Table,
    /// Its blocks in the cache itself.
    pub present: Vec<u32>,
    /// The index and the node of each that is only in a lower tier.
    missing: Vec<(usize, NodeId)>,
}

impl Hit {
    /// The hit that has all of `path`.
    pub fn new(own: &Locked<'_>, store: &Store, path: &[NodeId]) -> Self {
        let (mut present, mut missing) = (Vec::with_capacity(path.len()), Vec::new());
        let table = Table::new(store.window, path.len(), |at| {
            let block = own.block_of(path[at]);
            match block {
                Some(block) => present.push(block),
                None => missing.push((at, path[at])),
            }
            block.unwrap_or(MISSING)
        });
        Self { table, present, missing }
    }
}

impl<'a> Prompt<'a> {
    /// A prompt with no keys, in the name space `""`.
    pub fn new(tokens: &'a [u32]) -> Self {
        Self { tokens, name_space: "", keys: Keys::default(), is_running: false }
    }

    /// Name spaces share nothing, so give one to each tenant, adapter or whatever else changes the
    /// keys and values of equal tokens.
    pub fn name_space(mut self, name: &'a str) -> Self {
        self.name_space = name;
        self
    }

    /// Says what the tokens at `positions` stand for, such as an image by its hash. From the block
    /// in which they start, the prompt shares only with those that have the same key there. The
    /// sequence that a lookup gives keeps the key, and publishes under it.
    pub fn key(mut self, positions: Range<usize>, key: &[u8]) -> Self {
        self.keys.add(positions, key);
        self
    }

    /// Says that a lookup is for work that is running already, such as a request that has its child
    /// pool. Otherwise its sequence gets no room that an earlier request is waiting for.
    pub fn running(mut self) -> Self {
        self.is_running = true;
        self
    }

    pub(super) fn text(&self, store: &Store) -> Text<'_> {
        Text { tokens: self.tokens, keys: &self.keys, block_tokens: store.layout.block_tokens }
    }

    /// The nodes of its longest prefix that the tree knows.
    pub(super) fn path(&self, own: &Locked<'_>, text: Text<'_>) -> Vec<NodeId> {
        let root = own.index.prefixes.root(self.name_space);
        root.map_or(Vec::new(), |root| own.index.path(root, text))
    }

    /// The most tokens that a hit may have: the last one is left to compute.
    pub(super) fn most(&self) -> usize {
        self.tokens.len().saturating_sub(1)
    }

    /// The longest prefix, of at most `most` tokens, that all of `stores` can serve. With a window
    /// a cache may serve a long prefix and no shorter one, so this is not the least of the longest.
    pub(in crate::kv_cache) fn longest(&self, stores: &[&Arc<Owner>], most: usize) -> usize {
        self.longest_down_to(stores, most, |_| 0)
    }

    /// The same with each cache's tiers down to its `lowest`.
    pub(super) fn longest_down_to(
        &self,
        stores: &[&Arc<Owner>],
        most: usize,
        lowest: impl Fn(&Store) -> u32,
    ) -> usize {
        let lengths = |store: &&Arc<Owner>| {
            let own = store.blocks.lock();
            self.lengths(&own, store, &self.path(&own, self.text(store)), lowest(store))
        };
        longest_common(&Vec::from_iter(stores.iter().map(lengths)), most.min(self.most()))
    }

    /// The lengths in tokens at which `store` can serve `path`, with the tiers down to `lowest`.
    pub(super) fn lengths(
        &self,
        own: &Locked<'_>,
        store: &Store,
        path: &[NodeId],
        lowest: u32,
    ) -> Vec<usize> {
        let blocks = own.servable(path, store.window, lowest);
        blocks.map(|blocks| blocks * store.layout.block_tokens).collect()
    }

    /// Pins the node at which a hit along `path` ends.
    pub(super) fn pin_end(&self, own: &mut Locked<'_>, path: &[NodeId]) -> NodeId {
        match path.last() {
            Some(&last) => own.index.prefixes.pin(last),
            None => own.index.prefixes.open(Some(self.name_space)),
        }
    }

    /// The longest prefix that one cache has.
    pub(in crate::kv_cache) fn find(&self, store: &Arc<Owner>) -> Sequence {
        let mut search = Search::new(store);
        let mut sequence = search.take(self, self.most());
        search.count(self, &mut sequence);
        sequence
    }

    /// A sequence in each of `stores`, all of one length.
    pub(in crate::kv_cache) fn find_all(&self, stores: &[&Arc<Owner>]) -> Vec<Sequence> {
        let mut searches: Vec<_> = stores.iter().map(|store| Search::new(store)).collect();
        let mut most = self.most();
        loop {
            let len = self.longest(stores, most);
            let mut found: Vec<_> =
                searches.iter_mut().map(|search| search.take(self, len)).collect();
            // A cache gives less if it has evicted blocks meanwhile, or has no room for them.
            most = found.iter().map(Sequence::len).min().unwrap_or(len);
            if most == len {
                for (search, sequence) in searches.iter().zip(&mut found) {
                    search.count(self, sequence);
                }
                return found;
            }
        }
    }
}

/// The greatest length, up to `most`, that is in each of these rising lists.
pub(super) fn longest_common(all: &[Vec<usize>], most: usize) -> usize {
    let common = |len: &usize| *len <= most && all.iter().all(|it| it.binary_search(len).is_ok());
    all.first().and_then(|first| first.iter().copied().rfind(common)).unwrap_or(0)
}

impl<'a> Search<'a> {
    pub fn new(store: &'a Arc<Owner>) -> Self {
        Self { store, restored: Vec::new() }
    }

    /// The longest prefix of at most `most` tokens. If not all of it can be restored, the longest
    /// that the cache itself then has.
    fn take(&mut self, prompt: &Prompt<'_>, most: usize) -> Sequence {
        let whole = self.attempt(prompt, most, 0);
        let own = || self.attempt(prompt, most, self.store.blocks.number);
        whole.or_else(own).expect("a cache's own blocks need no restoring")
    }

    /// Counts on the tiers down to `lowest`. `None` if a block could not be restored from them.
    fn attempt(&mut self, prompt: &Prompt<'_>, mut most: usize, lowest: u32) -> Option<Sequence> {
        let store = self.store;
        let arrival = if prompt.is_running { Arrival::RUNNING } else { store.slab.lender().now() };
        let payer = store.home(arrival);
        let (hit, end) = loop {
            let pin =
                |own: &mut Locked<'_>, terms| self.pin(own, prompt, &payer, most, lowest, terms);
            match store.change_if_it_fits(pin) {
                Some(pinned) => break pinned,
                None => most = self.shorten(prompt, &payer, most, lowest),
            }
        };
        self.complete(prompt, Known::new(prompt.tokens), hit, end, payer)
    }

    /// Makes a sequence of a hit whose blocks have a user for it, whose `end` is pinned, and which
    /// `payer` counts. `None` if a block could not be restored, and all that is then undone.
    pub fn complete(
        &mut self,
        prompt: &Prompt<'_>,
        known: Known,
        Hit { mut table, missing, .. }: Hit,
        end: NodeId,
        payer: Payer,
    ) -> Option<Sequence> {
        let store = self.store;
        let member = Member::new(&store.blocks, end, table.end());
        if !missing.is_empty() {
            let nodes = Vec::from_iter(missing.iter().map(|&(_, node)| node));
            let restored = store.restore(&nodes, &payer);
            for (&(index, _), &(block, tier)) in missing.iter().zip(&restored) {
                let entry = table.entry(index);
                table.entries[entry] = block;
                self.restored.push((index, tier));
            }
            if restored.len() < missing.len() {
                table.entries.retain(|&block| block != MISSING);
                store.release_and(&table.entries, false, |own| own.payers.leave(payer.id));
                return None;
            }
        }
        Some(Sequence::found(store.clone(), table, member, prompt, known, payer))
    }

    /// Finds the longest hit of at most `most` tokens, and pins its end. It is refused if there is no
    /// room for its idle blocks to be live.
    fn pin(
        &self,
        own: &mut Locked<'_>,
        prompt: &Prompt<'_>,
        payer: &Payer,
        most: usize,
        lowest: u32,
        terms: Terms,
    ) -> Result<(Hit, NodeId), Refusal> {
        let (store, text) = (self.store, prompt.text(self.store));
        let mut path = prompt.path(own, text);
        path.truncate(most / text.block_tokens);
        path.truncate(own.servable(&path, store.window, lowest).last().unwrap_or(0));
        let hit = Hit::new(own, store, &path);
        store.try_share(own, &hit.present, payer, terms)?;
        own.payers.join(HOME);
        Ok((hit, prompt.pin_end(own, &path)))
    }

    /// After the longest hit of at most `most` tokens was refused, a shorter length that has room.
    #[cold]
    fn shorten(&self, prompt: &Prompt<'_>, payer: &Payer, most: usize, lowest: u32) -> usize {
        let (store, text) = (self.store, prompt.text(self.store));
        store.change(|own| {
            let mut path = prompt.path(own, text);
            path.truncate(most / text.block_tokens);
            let mut lengths: Vec<_> = own.servable(&path, store.window, lowest).collect();
            lengths.pop();
            let fitting = lengths.partition_point(|&blocks| {
                let hit = Hit::new(own, store, &path[..blocks]);
                store.has_room_to_share(own, &hit.present, payer)
            });
            lengths[..fitting].last().map_or(0, |blocks| blocks * text.block_tokens)
        })
    }

    /// Adds the lookup to the history, and to the figures of the cache and its lower tiers.
    pub fn count(&self, prompt: &Prompt<'_>, found: &mut Sequence) {
        let (table, block_tokens) = (&found.table, self.store.layout.block_tokens);
        let mut used = self.restored.clone();
        used.retain(|(index, _)| *index < table.end() && !table.gap().contains(index));
        used.sort_unstable();
        used.dedup_by_key(|(index, _)| *index);
        let (mut asked, mut hits) = (prompt.tokens.len(), found.len());
        let index = &mut *self.store.blocks.lock().index;
        found.returning = index.note_lookup(found.member.node, prompt.text(self.store));
        for tier in (0..=self.store.blocks.number).rev() {
            let lower = used.iter().filter(|(_, from)| *from < tier).count() * block_tokens;
            let counts = &mut index.tiers[tier as usize].counts;
            counts.prompt_tokens += asked as u64;
            counts.hit_tokens += hits as u64;
            counts.lower_hit_tokens += lower as u64;
            (asked, hits) = (asked - (hits - lower), lower);
        }
    }
}
