//! Which blocks are fused into which.
//!
//! A fused block is a tree, whose children are the two stacks that it was made of and whose leaves are
//! real blocks. The *roots* are the blocks that are left to plan.

use super::super::meter::{Expired, Meter, depth};
use super::super::random::Random;
use super::seams::{self, Root};

/// The work of a stack for each level of the sort.
const SORT_WORK: usize = 2;

/// Nodes are only ever added, so a list of roots is a whole state that can be kept or dropped. The
/// first nodes are the part's blocks, and are not stored.
pub(super) struct Forest {
    blocks: usize,
    /// For each further node, the stack before its seam and then the stack after it.
    fused: Vec<Box<[Root]>>,
}

impl Forest {
    pub fn new(blocks: usize) -> Self {
        Self { blocks, fused: Vec::new() }
    }

    pub fn nodes(&self) -> usize {
        self.blocks + self.fused.len()
    }

    /// Forgets all but the first `nodes`.
    pub fn truncate(&mut self, nodes: usize) {
        self.fused.truncate(nodes - self.blocks);
    }

    /// What `root` was fused from: nothing, if it is one of the part's blocks.
    pub fn members(&self, root: Root) -> &[Root] {
        (root.node as usize).checked_sub(self.blocks).map_or(&[], |at| &self.fused[at])
    }

    /// The moment of the seam of a fused root.
    pub fn seam(&self, root: Root) -> Option<u32> {
        self.members(root).first().map(|first| first.span.end)
    }

    /// Whether there is a seam at `moment` anywhere inside `root`.
    pub fn has_seam(&self, root: Root, moment: u32, meter: &mut Meter) -> Result<bool, Expired> {
        let crosses = |root: &&Root| root.span.start < moment && moment < root.span.end;
        let mut waiting: Vec<&Root> = [&root].into_iter().filter(crosses).collect();
        while let Some(&root) = waiting.pop() {
            meter.spend(self.members(root).len())?;
            if self.seam(root) == Some(moment) {
                return Ok(true);
            }
            waiting.extend(self.members(root).iter().filter(crosses));
        }
        Ok(false)
    }

    /// Fuses `roots` until none match, and leaves them sorted. Each round makes one in `caution` of
    /// the possible seams, and the first makes none at the moment and size that are `barred`.
    pub fn fuse(
        &mut self,
        roots: &mut Vec<Root>,
        caution: usize,
        mut barred: Option<(u32, u64)>,
        random: &mut Random,
        meter: &mut Meter,
    ) -> Result<(), Expired> {
        loop {
            roots.sort();
            let stacks = seams::stacks(roots);
            meter.spend(SORT_WORK * (1 + stacks.len()) * depth(stacks.len()))?;
            let seams = seams::seams(&stacks, random);
            if seams.is_empty() {
                return Ok(());
            }
            let mut is_loose = vec![true; roots.len()];
            for [before, after] in &seams[..seams.len().div_ceil(caution)] {
                let members = before.roots().chain(after.roots());
                if barred == Some((before.moment, before.size))
                    || !members.clone().all(|at| is_loose[at])
                {
                    continue;
                }
                members.clone().for_each(|at| is_loose[at] = false);
                let members: Box<[Root]> = members.map(|at| roots[at]).collect();
                let span = members[0].span.hull(members[members.len() - 1].span);
                roots.push(Root { span, size: before.size, node: self.nodes() as u32 });
                self.fused.push(members);
            }
            let mut is_loose = is_loose.into_iter();
            roots.retain(|_| is_loose.next().unwrap_or(true));
            barred = None;
        }
    }

    /// Writes the offsets of the blocks in `root`, given its own.
    pub fn place(&self, root: Root, offset: u64, offsets: &mut [u64]) {
        let mut waiting = vec![(root, offset)];
        while let Some((root, offset)) = waiting.pop() {
            if let Some(block) = offsets.get_mut(root.node as usize) {
                *block = offset;
            }
            for stack in self.members(root).chunk_by(|a, b| a.span == b.span) {
                let mut next = offset;
                for &member in stack {
                    waiting.push((member, next));
                    next += member.size;
                }
            }
        }
    }
}
