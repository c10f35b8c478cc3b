//! Finding a fit, and taking it.

use std::collections::BTreeMap;
use std::ops::Range;

use super::chain::{COMMON, Chain, Edit, ListId, NodeId, Nodes};
use super::classes::{Classes, class_of};
use super::grid::Grid;

/// How many ranges of the request's own class are tried, some of which may be too small. The
/// bound keeps the time constant; [`Index::search`] has none.
const OWN_CLASS_TRIES: usize = 8;

/// A place that starts within a free range. Good until the index next changes.
#[derive(Clone, Copy, Debug)]
pub struct Spot {
    pub node: NodeId,
    pub offset: usize,
}

pub struct Index {
    pub(super) chain: Chain,
    pub(super) common: Classes,
    /// The lists after the common one.
    pub(super) others: Vec<Classes>,
    /// The gaps below the end, by offset.
    pub(super) gaps: BTreeMap<usize, NodeId>,
}

impl Index {
    /// An index that has been given no addresses.
    pub fn new() -> Self {
        let (chain, common) = (Chain::new(), Classes::new());
        Self { chain, common, others: Vec::new(), gaps: BTreeMap::new() }
    }

    pub fn add_list(&mut self) -> ListId {
        self.others.push(Classes::new());
        ListId(self.others.len() as u32)
    }

    /// Whether the ids of nodes are about to run out.
    pub fn is_full(&self) -> bool {
        self.chain.nodes.len() > 4_000_000_000
    }

    #[inline(always)]
    pub(super) fn classes(&self, list: ListId) -> &Classes {
        if list == COMMON { &self.common } else { &self.others[list.0 as usize - 1] }
    }

    #[inline(always)]
    pub(super) fn edit(&mut self, list: ListId) -> Edit<'_> {
        let classes =
            if list == COMMON { &mut self.common } else { &mut self.others[list.0 as usize - 1] };
        self.chain.edit(list, classes)
    }

    #[inline]
    pub fn range(&self, node: NodeId) -> Range<usize> {
        self.chain.nodes.range(node)
    }

    #[inline(always)]
    fn size(&self, id: NodeId) -> usize {
        let range = self.range(id);
        range.end - range.start
    }

    #[inline(always)]
    pub fn start(&self, node: NodeId) -> usize {
        self.chain.nodes.node(node).offset
    }

    pub fn top(&self) -> Range<usize> {
        self.range(NodeId::TOP)
    }

    /// The length of the block in a taken range.
    #[inline(always)]
    pub fn block_len(&self, node: NodeId) -> usize {
        self.chain.nodes.node(node).block_len()
    }

    pub fn set_block_len(&mut self, node: NodeId, len: usize) {
        self.chain.nodes.node_mut(node).set_block_len(len);
    }

    /// The ranges in `list` of at least `size` bytes, which is not 0: the newest, and then from
    /// the largest down.
    pub fn ranges(&self, list: ListId, size: usize) -> impl Iterator<Item = NodeId> {
        let (classes, next) =
            (self.classes(list), |&id: &NodeId| Some(self.chain.nodes.node(id).next));
        let members = move |class| {
            std::iter::successors(Some(classes.head(class)), next)
                .take_while(|&id| id != NodeId::NONE)
        };
        let filed = classes
            .descending()
            .take_while(move |&class| class >= class_of(size))
            .flat_map(members);
        let newest = (classes.newest_size > 0).then_some(classes.newest);
        newest.into_iter().chain(filed).filter(move |&id| self.size(id) >= size)
    }

    pub fn is_empty(&self, list: ListId) -> bool {
        self.ranges(list, 1).next().is_none()
    }

    /// The range in `list` that fits `size` closely, in constant time.
    #[inline(always)]
    fn closest(&self, list: ListId, size: usize) -> Option<NodeId> {
        let (classes, class) = (self.classes(list), class_of(size));
        if classes.newest_size == size {
            return Some(classes.newest);
        }
        let mut filed = classes.head(class);
        if filed != NodeId::NONE && self.size(filed) < size {
            filed = self.next_that_fits(filed, size);
        }
        if filed == NodeId::NONE {
            let Some(class) = classes.above(class) else {
                return (classes.newest_size > size).then_some(classes.newest);
            };
            filed = classes.head(class);
        }
        let newest_is_closer =
            classes.newest_size > size && classes.newest_size <= self.size(filed);
        Some(if newest_is_closer { classes.newest } else { filed })
    }

    #[cold]
    fn next_that_fits(&self, mut id: NodeId, size: usize) -> NodeId {
        for _ in 1..OWN_CLASS_TRIES {
            id = self.chain.nodes.node(id).next;
            if id == NodeId::NONE || self.size(id) >= size {
                return id;
            }
        }
        NodeId::NONE
    }

    /// The usual case in one step: takes `size` bytes for a block of `len` at the start of the
    /// closest fit in `list`, or else of the top, unless the block would end after `reach`.
    #[inline(always)]
    pub fn take_closest(
        &mut self,
        list: ListId,
        (len, size): (usize, usize),
        reach: usize,
    ) -> Option<(NodeId, usize)> {
        let id = self.closest(list, size).or((list == COMMON).then_some(NodeId::TOP))?;
        let Range { start, end } = self.range(id);
        if end - start < size || !self.chain.has_spare() || start + len > reach {
            return None;
        }
        let mut edit = self.edit(list);
        let node = edit.take(id, size);
        edit.at(node).set_block_len(len);
        Some((node, start))
    }

    /// A close fit in `list`, in constant time.
    pub fn find(&self, list: ListId, size: usize, grid: Grid) -> Option<Spot> {
        let fit = |least| self.fit(self.closest(list, least)?, size, grid);
        fit(size).or_else(|| fit(size.checked_add(grid.period - 1)?))
    }

    /// Every fit in `list`, however long they take to find.
    pub fn search(&self, list: ListId, size: usize, grid: Grid) -> impl Iterator<Item = Spot> {
        self.ranges(list, size).filter_map(move |id| self.fit(id, size, grid))
    }

    /// A fit in the top. It starts in the range below if that is in one of `lists`.
    pub fn find_at_top(&self, lists: &[ListId], size: usize, grid: Grid) -> Option<Spot> {
        let below = self.chain.nodes.node(NodeId::TOP).below;
        let usable = lists.contains(&self.chain.nodes.node(below).list);
        let node = if usable { below } else { NodeId::TOP };
        let offset = grid.next(self.range(node).start)?;
        (offset.checked_add(size)? <= self.top().end).then_some(Spot { node, offset })
    }

    fn fit(&self, node: NodeId, size: usize, grid: Grid) -> Option<Spot> {
        let range = self.range(node);
        let offset = grid.next(range.start)?;
        (offset.checked_add(size)? <= range.end).then_some(Spot { node, offset })
    }

    /// Takes `size` bytes at `spot`, from its range and the free ones that follow. What is left on
    /// either side stays in its list.
    pub fn take(&mut self, Spot { mut node, offset }: Spot, size: usize) -> NodeId {
        debug_assert!(size > 0);
        while self.range(node).end <= offset {
            node = self.chain.nodes.node(node).above;
        }
        let taken = self.take_within(node, offset..offset + size);
        while self.range(taken).end < offset + size {
            let above = self.chain.nodes.node(taken).above;
            self.take_within(above, self.range(taken).end..offset + size);
            self.chain.fuse(taken);
        }
        taken
    }

    /// Takes as much of `wanted` as lies in the free range that it starts in.
    fn take_within(&mut self, node: NodeId, wanted: Range<usize>) -> NodeId {
        self.chain.stock();
        let (range, list) = (self.range(node), self.chain.nodes.node(node).list);
        let mut edit = self.edit(list);
        let padding =
            (wanted.start > range.start).then(|| edit.take(node, wanted.start - range.start));
        let taken = edit.take(node, wanted.end.min(range.end) - wanted.start);
        padding.inspect(|&padding| edit.free(padding));
        taken
    }

    /// Joins taken neighbours, given in order, into one range.
    pub fn fuse(&mut self, nodes: impl IntoIterator<Item = NodeId>) -> Option<NodeId> {
        nodes.into_iter().reduce(|low, high| {
            debug_assert_eq!(self.chain.nodes.node(low).above, high);
            self.chain.fuse(low);
            low
        })
    }

    /// Frees a taken range into `list`, merged with its neighbours there.
    #[inline(always)]
    pub fn free(&mut self, node: NodeId, list: ListId) {
        self.edit(list).free(node);
    }

    /// Moves a free range, which is not the top, into another list.
    pub fn shift(&mut self, node: NodeId, to: ListId) {
        self.edit(self.chain.nodes.node(node).list).unlink(node);
        self.free(node, to);
    }

    /// Moves up to `most` ranges of `from` into `to`. True if none is left.
    pub fn drain(&mut self, from: ListId, to: ListId, most: usize) -> bool {
        for _ in 0..most {
            let Some(node) = self.ranges(from, 1).next() else { return true };
            self.shift(node, to);
        }
        false
    }
}
