//! Finding the longest cached prefix of a prompt, in one cache or in several at once.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::keys::{Keys, Text};
use super::owner::Owner;
use super::sequence::{Member, Sequence};
use super::store::Store;
use super::table::{NO_BLOCK, Table};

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

    /// The most tokens that a hit may have: the last one is left to compute.
    fn most(&self) -> usize {
        self.tokens.len().saturating_sub(1)
    }

    /// The longest prefix, of at most `most` tokens, that all of `stores` can serve. With a window
    /// a cache may serve a long prefix and no shorter one, so this is not the least of the longest.
    pub(super) fn longest(&self, stores: &[&Arc<Owner>], most: usize) -> usize {
        let lengths = |store: &&Arc<Owner>| -> Vec<usize> {
            let (own, text) = (store.blocks.lock(), self.text(store));
            let root = own.index.prefixes.root(self.name_space);
            let path = root.map_or(Vec::new(), |root| own.index.path(root, text));
            own.servable(&path, store.window, 0).map(|blocks| blocks * text.block_tokens).collect()
        };
        let (all, most) = (Vec::from_iter(stores.iter().map(lengths)), most.min(self.most()));
        let common =
            |len: &usize| *len <= most && all.iter().all(|it| it.binary_search(len).is_ok());
        all.first().and_then(|first| first.iter().copied().rfind(common)).unwrap_or(0)
    }

    /// The longest prefix that one cache has.
    pub(super) fn find(&self, store: &Arc<Owner>) -> Sequence {
        let mut search = Search::new(store);
        let sequence = search.take(self, self.most());
        search.count(self, &sequence);
        sequence
    }

    /// A sequence in each of `stores`, all of one length.
    pub(super) fn find_all(&self, stores: &[&Arc<Owner>]) -> Vec<Sequence> {
        let mut searches: Vec<_> = stores.iter().map(|store| Search::new(store)).collect();
        let mut most = self.most();
        loop {
            let len = self.longest(stores, most);
            let found: Vec<_> = searches.iter_mut().map(|search| search.take(self, len)).collect();
            // A cache gives less if it has evicted blocks meanwhile, or has no room to restore them.
            most = found.iter().map(Sequence::len).min().unwrap_or(len);
            if most == len {
                searches.iter().zip(&found).for_each(|(search, it)| search.count(self, it));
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
    fn attempt(&mut self, prompt: &Prompt<'_>, most: usize, lowest: u32) -> Option<Sequence> {
        let (store, text) = (self.store, prompt.text(self.store));
        let (mut indices, mut nodes) = (Vec::new(), Vec::new());
        let (mut table, node, returning) = store.change(|own| {
            let mut node = own.index.prefixes.open(Some(prompt.name_space));
            let mut path = own.index.path(node, text);
            let noted = || own.index.note_lookup(node, &path, text);
            let returning = *self.returning.get_or_insert_with(noted);
            path.truncate(most / text.block_tokens);
            let blocks = own.servable(&path, store.window, lowest).last().unwrap_or(0);
            let table = Table::new(store.window, blocks, |at| {
                let found = own.block_of(path[at]).inspect(|&block| own.share(&[block]));
                found.unwrap_or_else(|| (indices.push(at), nodes.push(path[at]), NO_BLOCK).2)
            });
            path[..blocks].last().inspect(|&&last| own.index.prefixes.repin(&mut node, last));
            (table, node, returning)
        });
        let member = Member::new(&store.blocks, node, table.end());

        let restored = if nodes.is_empty() { Vec::new() } else { store.restore(&nodes) };
        for (&index, &(block, tier)) in indices.iter().zip(&restored) {
            let entry = table.entry(index);
            table.entries[entry] = block;
            self.restored.push((index, tier));
        }
        if restored.len() < nodes.len() {
            table.entries.retain(|&block| block != NO_BLOCK);
            store.change(|own| own.release(&table.entries, returning));
            return None;
        }
        Some(Sequence::found(store.clone(), table, member, prompt.keys.clone(), returning))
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
