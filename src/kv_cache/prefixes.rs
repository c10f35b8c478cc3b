//! The trees of cached prefixes. A hash finds a node, and only its tokens prove it the right one.

#![forbid(unsafe_code)]

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::HashMap;

pub type NodeId = u32;

/// A cached block, or the root of a name space.
#[derive(Default)]
pub struct Node {
    /// Of the name space and all the tokens up to this node's last.
    pub hash: u64,
    pub block: u32,
    /// Whether a returning sequence has used it.
    pub returning: bool,
    tokens: Vec<u32>,
    /// `None` for a root. The second number is this node's place among its parent's children.
    parent: Option<(NodeId, u32)>,
    children: Vec<NodeId>,
    /// For a root: its name until that is cleared, and the sequences that refer to it.
    name: Option<Arc<str>>,
    members: usize,
}

#[derive(Default)]
pub struct Prefixes<S = foldhash::quality::RandomState> {
    pub nodes: Vec<Node>,
    unused: Vec<NodeId>,
    by_hash: HashMap<u64, NodeId>,
    roots: HashMap<Arc<str>, NodeId>,
    hasher: S,
}

impl<S: BuildHasher> Prefixes<S> {
    pub fn node(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id as usize]
    }

    /// The number of cached blocks.
    pub fn len(&self) -> usize {
        self.by_hash.len()
    }

    fn add(&mut self) -> NodeId {
        self.unused.pop().unwrap_or_else(|| {
            self.nodes.push(Node::default());
            self.nodes.len() as NodeId - 1
        })
    }

    /// The root of a name space, with one more member.
    pub fn join(&mut self, name: &str) -> NodeId {
        let root = self.roots.get(name).copied().unwrap_or_else(|| {
            let (root, hash, name) =
                (self.add(), self.hasher.hash_one(name), Arc::<str>::from(name));
            *self.node(root) = Node { hash, name: Some(name.clone()), ..Node::default() };
            self.roots.insert(name, root);
            root
        });
        self.rejoin(root)
    }

    /// As [`join`](Self::join). Without a name, gives a new root under which nothing can be
    /// published, like that of a cleared name space.
    pub fn join_or_none(&mut self, name: Option<&str>) -> NodeId {
        name.map(|name| self.join(name)).unwrap_or_else(|| {
            let root = self.add();
            *self.node(root) = Node::default();
            self.rejoin(root)
        })
    }

    pub fn rejoin(&mut self, root: NodeId) -> NodeId {
        self.node(root).members += 1;
        root
    }

    pub fn leave(&mut self, root: NodeId) {
        self.node(root).members -= 1;
        self.drop_if_unused(root);
    }

    /// A name space that has neither sequences nor blocks costs nothing.
    fn drop_if_unused(&mut self, id: NodeId) {
        let node = self.node(id);
        if node.parent.is_none() && node.members == 0 && node.children.is_empty() {
            node.name.take().and_then(|name| self.roots.remove(&name));
            self.unused.push(id);
        }
    }

    /// `None` once the name space has been cleared.
    pub fn name(&self, root: NodeId) -> Option<&Arc<str>> {
        self.nodes[root as usize].name.as_ref()
    }

    pub fn names(&self) -> Vec<Arc<str>> {
        self.roots.keys().cloned().collect()
    }

    /// Empties a name space, and gives its blocks to `removed`. Its present members belong to no
    /// name space from now on.
    pub fn clear(&mut self, name: &str, mut removed: impl FnMut(u32)) {
        let Some(root) = self.roots.remove(name) else { return };
        self.rejoin(root);
        self.node(root).name = None;
        while let Some(&child) = self.node(root).children.last() {
            self.remove(child, &mut removed);
        }
        self.leave(root);
    }

    /// The hash of a prefix that is one block longer.
    pub fn extend(&self, hash: u64, tokens: &[u32]) -> u64 {
        self.hasher.hash_one((hash, tokens))
    }

    pub fn child(&self, parent: NodeId, hash: u64, tokens: &[u32]) -> Option<NodeId> {
        let id = *self.by_hash.get(&hash)?;
        let node = &self.nodes[id as usize];
        (node.parent?.0 == parent && node.tokens == tokens).then_some(id)
    }

    /// `None` if another prefix has the same hash.
    pub fn insert(
        &mut self,
        parent: NodeId,
        hash: u64,
        tokens: &[u32],
        block: u32,
    ) -> Option<NodeId> {
        if self.by_hash.contains_key(&hash) {
            return None;
        }
        let (id, place) = (self.add(), self.node(parent).children.len() as u32);
        self.by_hash.insert(hash, id);
        self.node(parent).children.push(id);
        let node = self.node(id);
        (node.hash, node.block, node.returning) = (hash, block, false);
        node.parent = Some((parent, place));
        tokens.clone_into(&mut node.tokens);
        Some(id)
    }

    /// Removes a node and all that only it leads to, and gives their blocks to `removed`.
    pub fn remove(&mut self, id: NodeId, mut removed: impl FnMut(u32)) {
        let (parent, place) = self.node(id).parent.expect("a root is not removed");
        let siblings = &mut self.node(parent).children;
        siblings.swap_remove(place as usize);
        if let Some(&moved) = siblings.get(place as usize) {
            self.node(moved).parent = Some((parent, place));
        }
        let mut next = self.unused.len();
        self.unused.push(id);
        while let Some(&id) = self.unused.get(next) {
            let node = &mut self.nodes[id as usize];
            self.unused.append(&mut node.children);
            self.by_hash.remove(&node.hash);
            node.parent = None;
            removed(node.block);
            next += 1;
        }
        self.drop_if_unused(parent);
    }

    /// Panics unless every node in use can be reached from a root, and by its hash.
    pub fn check(&self) {
        let (mut stack, mut reached): (Vec<_>, _) = (self.roots.values().copied().collect(), 0);
        while let Some(id) = stack.pop() {
            for (place, &child) in self.nodes[id as usize].children.iter().enumerate() {
                let node = &self.nodes[child as usize];
                assert_eq!(node.parent, Some((id, place as u32)));
                assert_eq!(self.by_hash.get(&node.hash), Some(&child));
                stack.push(child);
                reached += 1;
            }
        }
        assert_eq!(reached, self.len(), "nothing unreachable is cached");
    }
}

#[cfg(test)]
mod tests {
    use std::hash::{BuildHasherDefault, Hasher};

    use super::*;

    #[derive(Default)]
    struct Colliding;

    impl Hasher for Colliding {
        fn write(&mut self, _: &[u8]) {}

        fn finish(&self) -> u64 {
            7
        }
    }

    #[test]
    fn prefixes_with_one_hash_never_get_each_others_block() {
        let mut tree = Prefixes::<BuildHasherDefault<Colliding>>::default();
        let (root, other) = (tree.join("a"), tree.join("b"));
        let node = tree.insert(root, 7, &[1, 2], 0).unwrap();
        assert_eq!((tree.extend(7, &[1, 3]), tree.child(root, 7, &[1, 2])), (7, Some(node)));
        for (parent, tokens) in [(root, [1, 3]), (other, [1, 2]), (node, [1, 2])] {
            assert_eq!(tree.child(parent, 7, &tokens), None);
            assert_eq!(tree.insert(parent, 7, &tokens, 1), None);
        }
        tree.check();
    }

    #[test]
    fn name_spaces_that_have_come_and_gone_leave_nothing() {
        let mut tree = <Prefixes>::default();
        for tenant in 0..100 {
            let root = tree.join(&tenant.to_string());
            let node = tree.insert(root, tenant, &[1], 0).unwrap();
            tree.leave(root);
            tree.remove(node, drop);
        }
        assert_eq!((tree.nodes.len(), tree.roots.len()), (2, 0));
    }
}
