//! Finding the longest cached prefix of a prompt, in one cache or in several at once.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::handle::{Member, Sequence};
use super::table::{NO_BLOCK, Table};
use crate::kv_cache::index::{Keys, Locked, NodeId, Text};
use crate::kv_cache::storage::{Owner, Store};
use crate::lender::{Refusal, Terms};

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
    tokens: &'a [u32],
    name_space: &'a str,
    keys: Keys,
}

/// One cache's part in a lookup, which may take several attempts.
struct Search<'a> {
    store: &'a Arc<Owner>,
    /// Known once the lookup has been counted.
    returning: Option<bool>,
    /// The index of each block that has been restored, and the tier that it came from.
    restored: Vec<(usize, u32)>,
}

/// A prefix whose blocks in the cache itself have a user for it.
struct Hit {
    /// With `NO_BLOCK` for those that are only in a lower tier.
    table: Table,
    /// The index and the node of each of those.
    missing: Vec<(usize, NodeId)>,
    /// Its last node, pinned.
    end: NodeId,
    returning: bool,
}

impl<'a> Prompt<'a> {
    /// A prompt with no keys, in the name space `""`.
    pub fn new(tokens: &'a [u32]) -> Self {
        Self { tokens, name_space: "", keys: Keys::default() }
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

    fn text(&self, store: &Store) -> Text<'_> {
        Text { tokens: self.tokens, keys: &self.keys, block_tokens: store.layout.block_tokens }
    }

    /// The nodes of its longest prefix that the tree knows.
    fn path(&self, own: &Locked<'_>, text: Text<'_>) -> Vec<NodeId> {
        let root = own.index.prefixes.root(self.name_space);
        root.map_or(Vec::new(), |root| own.index.path(root, text))
    }

    /// The most tokens that a hit may have: the last one is left to compute.
    fn most(&self) -> usize {
        self.tokens.len().saturating_sub(1)
    }

    /// The longest prefix, of at most `most` tokens, that all of `stores` can serve. With a window
    /// a cache may serve a long prefix and no shorter one, so this is not the least of the longest.
    pub(in crate::kv_cache) fn longest(&self, stores: &[&Arc<Owner>], most: usize) -> usize {
        let lengths = |store: &&Arc<Owner>| -> Vec<usize> {
            let (own, text) = (store.blocks.lock(), self.text(store));
            let path = self.path(&own, text);
            own.servable(&path, store.window, 0).map(|blocks| blocks * text.block_tokens).collect()
        };
        let (all, most) = (Vec::from_iter(stores.iter().map(lengths)), most.min(self.most()));
        let common =
            |len: &usize| *len <= most && all.iter().all(|it| it.binary_search(len).is_ok());
        all.first().and_then(|first| first.iter().copied().rfind(common)).unwrap_or(0)
    }

    /// The longest prefix that one cache has.
    pub(in crate::kv_cache) fn find(&self, store: &Arc<Owner>) -> Sequence {
        let mut search = Search::new(store);
        let sequence = search.take(self, self.most());
        search.count(self, &sequence);
        sequence
    }

    /// A sequence in each of `stores`, all of one length.
    pub(in crate::kv_cache) fn find_all(&self, stores: &[&Arc<Owner>]) -> Vec<Sequence> {
        let mut searches: Vec<_> = stores.iter().map(|store| Search::new(store)).collect();
        let mut most = self.most();
        loop {
            let len = self.longest(stores, most);
            let found: Vec<_> = searches.iter_mut().map(|search| search.take(self, len)).collect();
            // A cache gives less if it has evicted blocks meanwhile, or has no room for them.
            most = found.iter().map(Sequence::len).min().unwrap_or(len);
            if most == len {
                for (search, sequence) in searches.iter().zip(&found) {
                    search.count(self, sequence);
                }
                return found;
            }
        }
    }
}

impl<'a> Search<'a> {
    fn new(store: &'a Arc<Owner>) -> Self {
        Self { store, returning: None, restored: Vec::new() }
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
        let Hit { mut table, missing, end, returning } = loop {
            match store.change_if_it_fits(|own, terms| self.pin(own, prompt, most, lowest, terms)) {
                Some(hit) => break hit,
                None => most = self.shorten(prompt, most, lowest),
            }
        };
        let member = Member::new(&store.blocks, end, table.end());

        if !missing.is_empty() {
            let restored = store.restore(&Vec::from_iter(missing.iter().map(|&(_, node)| node)));
            for (&(index, _), &(block, tier)) in missing.iter().zip(&restored) {
                let entry = table.entry(index);
                table.entries[entry] = block;
                self.restored.push((index, tier));
            }
            if restored.len() < missing.len() {
                table.entries.retain(|&block| block != NO_BLOCK);
                store.release(&table.entries, returning);
                return None;
            }
        }
        Some(Sequence::found(store.clone(), table, member, prompt.keys.clone(), returning))
    }

    /// Finds the longest hit of at most `most` tokens. It is refused if there is no room for its idle
    /// blocks to be live.
    fn pin(
        &mut self,
        own: &mut Locked<'_>,
        prompt: &Prompt<'_>,
        most: usize,
        lowest: u32,
        terms: Terms,
    ) -> Result<Hit, Refusal> {
        let (store, text) = (self.store, prompt.text(self.store));
        let mut end = own.index.prefixes.open(Some(prompt.name_space));
        let mut path = own.index.path(end, text);
        let returning =
            *self.returning.get_or_insert_with(|| own.index.note_lookup(end, &path, text));
        path.truncate(most / text.block_tokens);
        let blocks = own.servable(&path, store.window, lowest).last().unwrap_or(0);

        let (mut present, mut missing) = (Vec::with_capacity(blocks), Vec::new());
        let table = Table::new(store.window, blocks, |at| {
            let block = own.block_of(path[at]);
            match block {
                Some(block) => present.push(block),
                None => missing.push((at, path[at])),
            }
            block.unwrap_or(NO_BLOCK)
        });
        if let Err(refusal) = store.try_share(own, &present, terms) {
            own.index.prefixes.unpin(end);
            return Err(refusal);
        }
        if let Some(&last) = path[..blocks].last() {
            own.index.prefixes.repin(&mut end, last);
        }
        Ok(Hit { table, missing, end, returning })
    }

    /// After the longest hit of at most `most` tokens was refused, a shorter length that has room.
    #[cold]
    fn shorten(&self, prompt: &Prompt<'_>, most: usize, lowest: u32) -> usize {
        let (store, text) = (self.store, prompt.text(self.store));
        store.change(|own| {
            let mut path = prompt.path(own, text);
            path.truncate(most / text.block_tokens);
            let mut lengths: Vec<_> = own.servable(&path, store.window, lowest).collect();
            lengths.pop();
            let fitting = lengths.partition_point(|&blocks| {
                let unneeded = store.window.unneeded(blocks);
                let needed = (0..blocks).filter(|at| !unneeded.contains(at));
                let present = needed.filter_map(|at| own.block_of(path[at])).collect();
                store.has_room_to_share(own, present)
            });
            lengths[..fitting].last().map_or(0, |blocks| blocks * text.block_tokens)
        })
    }

    /// Adds the lookup to the figures of the cache and its lower tiers.
    fn count(&self, prompt: &Prompt<'_>, found: &Sequence) {
        let (table, block_tokens) = (&found.table, self.store.layout.block_tokens);
        let mut used = self.restored.clone();
        used.retain(|(index, _)| *index < table.end() && !table.gap().contains(index));
        used.sort_unstable();
        used.dedup_by_key(|(index, _)| *index);
        let (mut asked, mut hits) = (prompt.tokens.len(), found.len());
        let index = &mut *self.store.blocks.lock().index;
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
