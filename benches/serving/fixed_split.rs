//! vLLM's way: the activations of the largest request are set aside, and the rest is KV blocks. The
//! least recently used block is evicted first, and of one request's the last.

use std::collections::{BTreeMap, HashMap};

use crate::day::{BLOCK_TOKENS, KV_BYTES, Memory};

#[derive(Default)]
pub struct FixedSplit {
    /// The blocks that have no contents.
    free: usize,
    /// For each cached block, its users, and its key in `idle` if it has none.
    cached: HashMap<u32, (usize, u64)>,
    idle: BTreeMap<u64, u32>,
    clock: u64,
}

pub struct Sequence {
    ids: Vec<u32>,
    /// Its blocks that are not cached.
    own: usize,
}

impl FixedSplit {
    pub fn new(kv_bytes: usize) -> Self {
        Self { free: kv_bytes / (BLOCK_TOKENS * KV_BYTES), ..Self::default() }
    }

    fn take(&mut self) -> bool {
        if self.free > 0 {
            self.free -= 1;
            return true;
        }
        self.idle.pop_first().and_then(|(_, id)| self.cached.remove(&id)).is_some()
    }
}

impl Memory for FixedSplit {
    type Sequence = Sequence;

    fn admit(&mut self, ids: &[u32], len: usize) -> Option<(Sequence, usize)> {
        let blocks = len.div_ceil(BLOCK_TOKENS);
        let live = ids.iter().filter(|id| self.cached.get(id).is_some_and(|it| it.0 > 0)).count();
        if blocks - live > self.free + self.idle.len() {
            return None;
        }
        let found = ids.iter().take_while(|id| self.cached.contains_key(id)).count();
        let (old, new): (Vec<u32>, Vec<u32>) =
            ids.iter().partition(|id| self.cached.contains_key(id));
        for id in &old {
            let (users, key) = self.cached.get_mut(id).unwrap();
            *users += 1;
            self.idle.remove(key);
        }
        (old.len()..blocks).for_each(|_| assert!(self.take()));
        self.cached.extend(new.into_iter().map(|id| (id, (1, 0))));
        // The last token is always computed.
        let found = found.min((len - 1) / BLOCK_TOKENS) * BLOCK_TOKENS;
        Some((Sequence { ids: ids.to_vec(), own: blocks - ids.len() }, found))
    }

    fn grow(&mut self, sequence: &mut Sequence) -> bool {
        let has_room = self.take();
        sequence.own += usize::from(has_room);
        has_room
    }

    fn release(&mut self, sequence: Sequence) {
        self.free += sequence.own;
        for id in sequence.ids.into_iter().rev() {
            let (users, key) = self.cached.get_mut(&id).unwrap();
            *users -= 1;
            if *users == 0 {
                self.clock += 1;
                *key = self.clock;
                self.idle.insert(self.clock, id);
            }
        }
    }
}
