//! Finding a fit, and taking it.

use std::ops::Range;

use super::chain::{COMMON, Chain, Edit, ListId, NodeId, Nodes};
use super::classes::{Classes, class_of};
use crate::align::Alignment;

/// How many ranges of the request's own class are tried, some of which may be too small. The
/// bound keeps the time constant; [`Index::search`] has none.
const OWN_CLASS_TRIES: usize = 8;

/// A place for a request that starts within a free range. Good until the index next changes.
#[derive(Clone, Copy, Debug)]
pub struct Spot {
    node: NodeId,
    pub offset: usize,
}

impl Spot {
    pub fn is_at_top(self) -> bool {
        self.node == NodeId::TOP
    }
}

pub struct Index {
    chain: Chain,
    common: Classes,
    /// The lists after the common one.
    others: Vec<Classes>,
    /// The position of offset 0, since alignment is absolute.
    base: usize,
}

impl Index {
    /// An index of the offsets below `size`, all free.
    pub fn new(base: usize, size: usize) -> Self {
        Self { chain: Chain::new(size), common: Classes::new(), others: Vec::new(), base }
    }

    pub fn add_list(&mut self) -> ListId {
        self.others.push(Classes::new());
        ListId(self.others.len() as u32)
    }

    #[inline(always)]
    fn classes(&self, list: ListId) -> &Classes {
        if list == COMMON { &self.common } else { &self.others[list.0 as usize - 1] }
    }

    #[inline(always)]
    fn edit(&mut self, list: ListId) -> Edit<'_> {
        let classes =
            if list == COMMON { &mut self.common } else { &mut self.others[list.0 as usize - 1] };
        self.chain.edit(list, classes)
    }

    #[inline]
    pub fn range(&self, node: NodeId) -> Range<usize> {
        self.chain.nodes.range(node)
    }

    pub fn top(&self) -> Range<usize> {
        self.range(NodeId::TOP)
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

    #[inline(always)]
    fn size(&self, id: NodeId) -> usize {
        let range = self.range(id);
        range.end - range.start
    }

    /// The usual case in one step: takes `size` bytes at the start of the closest common fit, or
    /// of the top, if `accept` allows their offset.
    #[inline(always)]
    pub fn take_common(
        &mut self,
        size: usize,
        accept: impl FnOnce(usize) -> bool,
    ) -> Option<(NodeId, usize)> {
        let id = self.closest(COMMON, size).unwrap_or(NodeId::TOP);
        let Range { start, end } = self.range(id);
        if end - start < size || !self.chain.has_spare() || !accept(start) {
            return None;
        }
        Some((self.edit(COMMON).take(id, size), start))
    }

    /// A close fit in `list`, in constant time.
    pub fn find(&self, list: ListId, size: usize, alignment: Alignment) -> Option<Spot> {
        let fit = |least| self.fit(self.closest(list, least)?, size, alignment);
        fit(size).or_else(|| fit(size.checked_add(alignment.get() - 1)?))
    }

    /// Any fit in `list`, however long it takes to find.
    pub fn search(&self, list: ListId, size: usize, alignment: Alignment) -> Option<Spot> {
        self.ranges(list, size).find_map(|id| self.fit(id, size, alignment))
    }

    pub fn find_at_top(&self, size: usize, alignment: Alignment) -> Option<Spot> {
        self.fit(NodeId::TOP, size, alignment)
    }

    /// A fit that starts in a range of `list` which is too short, and runs on into the top.
    pub fn find_into_top(&self, list: ListId, size: usize, alignment: Alignment) -> Option<Spot> {
        let node = self.chain.nodes.node(NodeId::TOP).below;
        let Range { start: offset, end } = self.range(node);
        let fits = (end - offset + 1..=self.top().end - offset).contains(&size);
        let usable =
            self.chain.nodes.node(node).list == list && alignment.is_aligned(self.base + offset);
        (fits && usable).then_some(Spot { node, offset })
    }

    fn fit(&self, node: NodeId, size: usize, alignment: Alignment) -> Option<Spot> {
        let range = self.range(node);
        let padding = alignment.padding(self.base + range.start);
        (range.len().checked_sub(size)? >= padding)
            .then(|| Spot { node, offset: range.start + padding })
    }

    /// Prepares for one [`Index::take`]. False if the index can have no more ranges.
    pub fn stock(&mut self) -> bool {
        self.chain.stock()
    }

    /// Takes `size` bytes at `spot`. What is left on either side stays in its list.
    pub fn take(&mut self, spot: Spot, size: usize) -> NodeId {
        let (range, list) = (self.range(spot.node), self.chain.nodes.node(spot.node).list);
        if size > range.len() {
            // Into the top, with any common range below, and then out of it again.
            self.edit(list).unlink(spot.node);
            self.free(spot.node, COMMON);
            return self.take(Spot { node: NodeId::TOP, ..spot }, size);
        }
        let mut edit = self.edit(list);
        let padding =
            (spot.offset > range.start).then(|| edit.take(spot.node, spot.offset - range.start));
        let taken = edit.take(spot.node, size);
        padding.inspect(|&padding| edit.free(padding));
        taken
    }

    /// Frees a taken range into `list`, merged with its neighbours there.
    #[inline(always)]
    pub fn free(&mut self, node: NodeId, list: ListId) {
        self.edit(list).free(node);
    }

    /// Moves every range of `from` into `to`.
    pub fn drain(&mut self, from: ListId, to: ListId) {
        loop {
            let Some(node) = self.ranges(from, 1).next() else { return };
            self.edit(from).unlink(node);
            self.free(node, to);
        }
    }
}
