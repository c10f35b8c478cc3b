//! The index's invariants, for tests.

use super::chain::{COMMON, GAP, ListId, NodeId, Nodes, TAKEN};
use super::classes::class_of;
use super::fit::Index;

impl Index {
    /// Panics unless every invariant holds. Gives the bytes that are not in a gap.
    pub fn check(&self) -> usize {
        let nodes = &self.chain.nodes;
        let (mut id, mut bytes, mut gaps, mut free) = (NodeId::NONE, 0, 0, 0);
        while id != NodeId::TOP {
            let below = nodes.node(id);
            let (node, range) = (nodes.node(below.above), self.range(below.above));
            assert_eq!(node.below, id, "the chain is linked both ways");
            id = below.above;
            assert!(range.start < range.end || (id == NodeId::TOP && range.start == range.end));
            assert!(node.list == TAKEN || node.list != below.list, "neighbours have merged");
            match node.list {
                GAP => assert_eq!(self.gaps.get(&range.start), Some(&id)),
                _ => bytes += range.len(),
            }
            assert!(below.list != GAP || !range.is_empty(), "no gap reaches the end");
            gaps += usize::from(node.list == GAP);
            free += usize::from(![TAKEN, GAP].contains(&node.list) && id != NodeId::TOP);
        }
        assert_eq!((gaps, nodes.node(NodeId::TOP).list), (self.gaps.len(), COMMON));

        for list in (0..=self.others.len() as u32).map(ListId) {
            let classes = self.classes(list);
            assert!(classes.descending().all(|class| classes.head(class) != NodeId::NONE));
            for id in self.ranges(list, 1) {
                let (node, size) = (nodes.node(id), self.range(id).len());
                free -= 1;
                assert_eq!(node.list, list);
                if id == classes.newest {
                    assert_eq!(size, classes.newest_size);
                    continue;
                }
                assert!(node.class as usize <= class_of(size), "no range is filed too high");
                match node.previous {
                    NodeId::NONE => assert_eq!(classes.head(node.class as usize), id),
                    previous => assert_eq!(nodes.node(previous).next, id),
                }
            }
        }
        assert_eq!(free, 0, "every free range is in a list");
        bytes
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::super::{Grid, Idle};
    use super::*;
    use crate::align::Alignment;

    const PAGE: Alignment = Alignment::from_log2(12);

    /// An index of taken ranges with these sizes.
    fn taken<const N: usize>(sizes: [usize; N]) -> (Index, [NodeId; N]) {
        let (mut index, mut end) = (Index::new(), 0);
        let nodes = sizes.map(|size| {
            end += size;
            index.adopt(end - size..end)
        });
        (index, nodes)
    }

    fn find(index: &Index, size: usize, period: usize) -> Option<usize> {
        index.find(COMMON, size, Grid::multiples_of(period)).map(|spot| spot.offset)
    }

    #[test]
    fn classes_never_fall_as_sizes_rise_and_are_narrow() {
        for size in (1..5000).chain((13..63).flat_map(|bits| [(1 << bits) - 1, 1 << bits])) {
            assert!(class_of(size) <= class_of(size + 1));
            assert!(class_of(size) < class_of(size + size / 64 + 1));
        }
    }

    #[test]
    fn the_closest_range_is_chosen_on_the_grid() {
        let (mut index, nodes) = taken([900, 1, 300, 1, 500, 1]);
        [0, 2, 4].into_iter().for_each(|at| index.free(nodes[at], COMMON));
        let found = [300, 301, 501, 901].map(|size| find(&index, size, 1));
        assert_eq!(found, [Some(901), Some(1202), Some(0), None]);
        assert_eq!(find(&index, 300, 100), Some(1300));
        assert_eq!(index.check(), 1703);
    }

    #[test]
    fn neighbours_merge_within_a_list_and_not_across_a_gap() {
        let (mut index, nodes) = taken([10; 6]);
        let other = index.add_list();
        index.disown(nodes[3]);
        for (at, list) in [(0, COMMON), (2, COMMON), (1, other), (4, COMMON)] {
            index.free(nodes[at], list);
        }
        assert_eq!((find(&index, 11, 1), index.free_runs(1).len()), (None, 3));
        assert!(index.drain(other, COMMON, 9));
        assert_eq!((find(&index, 30, 1), find(&index, 31, 1)), (Some(0), None));
        let filled = index.adopt(30..40);
        index.free(filled, COMMON);
        assert_eq!((find(&index, 50, 1), index.check()), (Some(0), 60));
    }

    #[test]
    fn the_end_comes_down_over_a_gap() {
        let (mut index, nodes) = taken([10; 4]);
        index.free(nodes[1], COMMON);
        assert_eq!([2, 3].map(|at| index.disown(nodes[at])), [20..30, 30..40]);
        assert_eq!((index.top(), index.check()), (10..20, 20));
    }

    #[test]
    fn a_range_without_a_whole_page_is_passed_over_once_and_still_serves() {
        let (mut index, nodes) = taken([100, 6000, 1]);
        index.free(nodes[1], COMMON);
        assert!(matches!(index.idle(COMMON, PAGE), Idle::NotYet));
        assert!(matches!(index.idle(COMMON, PAGE), Idle::None));
        assert_eq!((find(&index, 4000, 1), index.check()), (Some(100), 6101));
    }
}
