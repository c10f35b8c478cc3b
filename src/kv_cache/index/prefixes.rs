//! The trees of prefixes, one for each name space.
//!
//! A node stands for a prefix of whole blocks. It lists the blocks that have the keys and values of
//! its last tokens: its *replicas*. There may be several, in one tier or in many, or none. A node
//! lives while it has a replica, a child or a pin.
//!
//! A hash finds a node, and only its parent and its words prove it the right one.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

pub type NodeId = u32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Replica {
    pub tier: u32,
    pub block: u32,
}

#[derive(Default)]
pub struct Node {
    /// Of the name space and all the words up to this node's last.
    pub hash: u64,
    /// The oldest comes first.
    pub replicas: SmallVec<[Replica; 2]>,
    /// Whether a returning sequence has used it.
    pub returning: bool,
    /// The lookups that are making room to copy it up from a lower tier.
    pub restorers: u32,
    /// The blocks in the prefix. 0 for a root.
    pub depth: u32,
    pub root: NodeId,
    /// Meaningless for a root.
    pub parent: NodeId,
    words: Box<[u32]>,
    /// The children are a linked list, so a node that once had many keeps no room for them.
    first_child: Link,
    previous: Link,
    next: Link,
    pins: usize,
}

/// An `Option<NodeId>` in half the room.
#[derive(Clone, Copy, Default, PartialEq)]
struct Link(u32);

impl Link {
    fn to(id: NodeId) -> Self {
        Self(id + 1)
    }

    fn get(self) -> Option<NodeId> {
        self.0.checked_sub(1)
    }
}

impl Node {
    /// Its oldest replica in `tier`.
    pub fn block_in(&self, tier: u32) -> Option<u32> {
        self.replicas.iter().find(|it| it.tier == tier).map(|it| it.block)
    }
}

#[derive(Default)]
pub struct Prefixes<S = foldhash::quality::RandomState> {
    nodes: Vec<Node>,
    unused: Vec<NodeId>,
    by_hash: HashMap<u64, NodeId>,
    /// The name spaces that have not been cleared, both ways round.
    roots: HashMap<Arc<str>, NodeId>,
    names: HashMap<NodeId, Arc<str>>,
    /// Goes into a root's hash, since nodes of a cleared name space stay while they are pinned.
    clears: u64,
    hasher: S,
}

impl<S> std::ops::Index<NodeId> for Prefixes<S> {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }
}

impl<S> std::ops::IndexMut<NodeId> for Prefixes<S> {
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id as usize]
    }
}

impl<S: BuildHasher> Prefixes<S> {
    fn add(&mut self) -> NodeId {
        self.unused.pop().unwrap_or_else(|| {
            self.nodes.push(Node::default());
            self.nodes.len() as NodeId - 1
        })
    }

    pub fn root(&self, name: &str) -> Option<NodeId> {
        self.roots.get(name).copied()
    }

    /// The root of a name space, pinned. Without a name, a new root under which nothing can be
    /// published, like that of a cleared name space.
    pub fn open(&mut self, name: Option<&str>) -> NodeId {
        let root = name.and_then(|name| self.root(name)).unwrap_or_else(|| {
            let (root, hash) = (self.add(), self.hasher.hash_one((name, self.clears)));
            self[root] = Node { hash, root, ..Node::default() };
            if let Some(name) = name.map(Arc::<str>::from) {
                self.roots.insert(name.clone(), root);
                self.names.insert(root, name);
            }
            root
        });
        self.pin(root)
    }

    /// Takes its name from a name space, so that no lookup reaches it. Gives its root, pinned.
    pub fn close(&mut self, name: &str) -> Option<NodeId> {
        let root = self.roots.remove(name)?;
        self.names.remove(&root);
        self.clears += 1;
        Some(self.pin(root))
    }

    /// The name space of a node, or `None` once that has been cleared.
    pub fn name(&self, id: NodeId) -> Option<&Arc<str>> {
        self.names.get(&self[id].root)
    }

    pub fn names(&self) -> Vec<Arc<str>> {
        self.roots.keys().cloned().collect()
    }

    pub fn pin(&mut self, id: NodeId) -> NodeId {
        self[id].pins += 1;
        id
    }

    pub fn unpin(&mut self, id: NodeId) {
        self[id].pins -= 1;
        self.drop_if_unused(id);
    }

    /// Moves a pin from `*pinned` to `id`.
    pub fn repin(&mut self, pinned: &mut NodeId, id: NodeId) {
        let former = std::mem::replace(pinned, self.pin(id));
        self.unpin(former);
    }

    /// Drops a node that nothing needs, and then the ancestors that only it needed.
    pub fn drop_if_unused(&mut self, mut id: NodeId) {
        loop {
            let Node { hash, depth, parent, first_child, previous, next, pins, .. } = self[id];
            if pins > 0 || first_child.get().is_some() || !self[id].replicas.is_empty() {
                return;
            }
            self.unused.push(id);
            self[id].replicas.shrink_to_fit();
            if depth == 0 {
                if let Some(name) = self.names.remove(&id) {
                    self.roots.remove(&name);
                }
                return;
            }
            self.by_hash.remove(&hash);
            match previous.get() {
                Some(previous) => self[previous].next = next,
                None => self[parent].first_child = next,
            }
            if let Some(next) = next.get() {
                self[next].previous = previous;
            }
            id = parent;
        }
    }

    /// The hash of a prefix that is one block longer.
    pub fn extend(&self, hash: u64, words: &[u32]) -> u64 {
        self.hasher.hash_one((hash, words))
    }

    pub fn child(&self, parent: NodeId, words: &[u32]) -> Option<NodeId> {
        self.child_by_hash(parent, self.extend(self[parent].hash, words), words)
    }

    /// The same for a caller that knows the hash, and so need not wait for the parent to be read.
    pub fn child_by_hash(&self, parent: NodeId, hash: u64, words: &[u32]) -> Option<NodeId> {
        let id = *self.by_hash.get(&hash)?;
        (self[id].parent == parent && self.has_words(id, words)).then_some(id)
    }

    fn has_words(&self, id: NodeId, words: &[u32]) -> bool {
        *self[id].words == *words
    }

    /// A new child, which the caller gives a replica, a child or a pin. `None` if another prefix
    /// has the same hash.
    pub fn insert(&mut self, parent: NodeId, words: &[u32]) -> Option<NodeId> {
        let hash = self.extend(self[parent].hash, words);
        if self.by_hash.contains_key(&hash) {
            return None;
        }
        let id = self.add();
        self.by_hash.insert(hash, id);
        let next = std::mem::replace(&mut self[parent].first_child, Link::to(id));
        if let Some(next) = next.get() {
            self[next].previous = Link::to(id);
        }
        let mut own = std::mem::take(&mut self[id].words);
        if own.len() == words.len() {
            own.copy_from_slice(words);
        } else {
            own = words.into();
        }
        let (depth, root) = (self[parent].depth + 1, self[parent].root);
        self[id] = Node { hash, depth, root, parent, words: own, next, ..Node::default() };
        Some(id)
    }

    /// `id` and its ancestors, short of the root.
    pub fn upward(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        let path = std::iter::successors(Some(id), |&id| Some(self[id].parent));
        path.take(self[id].depth as usize)
    }

    /// The node after `id` in a walk of the tree under `top`, which visits parents first. Unless
    /// it is to `descend`, the walk passes over the nodes under `id`.
    pub fn after(&self, mut id: NodeId, top: NodeId, descend: bool) -> Option<NodeId> {
        let mut next = self[id].first_child.get().filter(|_| descend);
        while next.is_none() && id != top {
            (next, id) = (self[id].next.get(), self[id].parent);
        }
        next
    }

    /// Panics unless every node in use is needed, and can be reached from a root and by its hash.
    /// Gives them all.
    #[cfg(any(test, feature = "invariants"))]
    pub fn check(&self) -> Vec<NodeId> {
        let unused: foldhash::HashSet<_> = self.unused.iter().copied().collect();
        let used = (0..self.nodes.len() as NodeId).filter(|id| !unused.contains(id));
        let roots: Vec<_> = used.filter(|&id| self[id].depth == 0).collect();
        let tree = |&root| std::iter::successors(Some(root), move |&id| self.after(id, root, true));
        let reached: Vec<_> = roots.iter().flat_map(tree).collect();
        assert_eq!(reached.len() + self.unused.len(), self.nodes.len());
        assert_eq!(reached.len(), self.by_hash.len() + roots.len());
        for &id in &reached {
            let node = &self[id];
            assert!(node.pins > 0 || node.first_child.get().is_some() || !node.replicas.is_empty());
            assert!(node.depth == 0 || self.child(node.parent, &node.words) == Some(id));
        }
        reached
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
        let (root, other) = (tree.open(Some("a")), tree.open(Some("b")));
        let node = tree.insert(root, &[1, 2]).map(|node| tree.pin(node)).unwrap();
        assert_eq!((tree.extend(7, &[1, 3]), tree.child(root, &[1, 2])), (7, Some(node)));
        for (parent, words) in [(root, [1, 3]), (other, [1, 2]), (node, [1, 2])] {
            assert_eq!((tree.child(parent, &words), tree.insert(parent, &words)), (None, None));
        }
        tree.check();
    }

    #[test]
    fn name_spaces_that_have_come_and_gone_leave_nothing() {
        let mut tree = <Prefixes>::default();
        for tenant in 0..100 {
            let mut pinned = tree.open(Some(&tenant.to_string()));
            let node = tree.insert(pinned, &[1]).unwrap();
            tree.repin(&mut pinned, node);
            tree.unpin(pinned);
        }
        assert_eq!((tree.nodes.len(), tree.roots.len(), tree.names.len()), (2, 0, 0));
    }
}
