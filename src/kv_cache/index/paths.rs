//! A prompt's path through the tree: following it, and extending it.

use super::keys::Text;
use super::prefixes::NodeId;
use super::tiers::{Index, Locked};
use super::window::Window;

impl Index {
    /// The nodes of the longest prefix of `text` that the tree under `root` knows.
    pub fn path(&self, root: NodeId, text: Text<'_>) -> Vec<NodeId> {
        let (mut node, mut hash) = (root, self.prefixes[root].hash);
        let mut path = Vec::with_capacity(text.blocks());
        for block in 0..text.blocks() {
            let words = text.words(block);
            hash = self.prefixes.extend(hash, &words);
            let Some(child) = self.prefixes.child_by_hash(node, hash, &words) else { break };
            path.push(child);
            node = child;
        }
        path
    }

    /// Counts a lookup of `text`, whose hit ends at `end`. Gives whether it continues a prompt that
    /// was published earlier.
    pub fn note_lookup(&mut self, end: NodeId, text: Text<'_>) -> bool {
        self.history.now += u64::from(!text.tokens.is_empty());
        let mut returning = false;
        for node in self.prefixes.upward(end) {
            returning |= self.history.is_return(self.prefixes[node].hash);
        }
        let mut hash = self.prefixes[end].hash;
        for block in self.prefixes[end].depth as usize..text.blocks() {
            hash = self.prefixes.extend(hash, &text.words(block));
            returning |= self.history.is_return(hash);
        }
        returning
    }
}

impl Locked<'_> {
    /// The lengths in blocks at which this tier can serve `path`, in rising order. It may count on
    /// the tiers down to `lowest`.
    pub fn servable(
        &self,
        path: &[NodeId],
        window: Window,
        lowest: u32,
    ) -> impl Iterator<Item = usize> {
        window.servable(path.iter().map(move |&node| {
            let replicas = &self.index.prefixes[node].replicas;
            replicas
                .iter()
                .any(|it| (lowest..=self.tier).contains(&it.tier) && self.can_reach(it.tier))
        }))
    }

    /// The node from which to go on publishing: the last at or before `node`, and within the first
    /// `valid` blocks, that a lookup could still reach.
    pub fn resume(&self, node: NodeId, valid: usize) -> NodeId {
        let prefixes = &self.index.prefixes;
        let good = |&it: &NodeId| prefixes[it].depth as usize <= valid && self.index.leads_on(it);
        prefixes.upward(node).find(good).unwrap_or(prefixes[node].root)
    }

    /// Makes a sequence's blocks replicas of the prefixes of `text` that follow `node`. `block_at`
    /// gives each block that the sequence has. The result is the last node reached.
    pub fn publish(
        &mut self,
        mut node: NodeId,
        text: Text<'_>,
        block_at: impl Fn(usize) -> Option<u32>,
    ) -> NodeId {
        let (mut end, mut passed) = (None, Vec::new());
        for at in self.index.prefixes[node].depth as usize..text.blocks() {
            let (words, block) = (text.words(at), block_at(at));
            let child = self.index.prefixes.child(node, &words);
            let cached = child.is_some_and(|it| !self.index.prefixes[it].replicas.is_empty());
            let possible = match block.map(|block| self[block].node) {
                // A fork may have published the block as other tokens.
                Some(has) => has.is_none() || has == child,
                None => cached || self.index.windowed,
            };
            if !possible {
                break;
            }
            let Some(child) = child.or_else(|| self.index.prefixes.insert(node, &words)) else {
                break;
            };
            match block {
                Some(block) => self.attach(child, block),
                None if self.index.windowed => {}
                None => passed.extend(self.block_of(child)),
            }
            node = child;
            if !cached {
                end = Some(self.index.prefixes[child].hash);
            }
        }
        // They lead to this sequence's blocks.
        self.touch(&passed);
        if let Some(hash) = end {
            let blocks = self.index.tiers.iter().map(|tier| tier.high_water()).sum();
            self.index.history.note_end(hash, blocks);
        }
        node
    }
}
