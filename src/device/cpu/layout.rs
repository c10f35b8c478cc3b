//! Which parts of a device's addresses may be touched, and which may be on huge pages.
//!
//! Ideally every page has the [`Access`] that suits it:
//!
//! - `Closed` if it is not held. Otherwise `mlockall` would fill it, and a core dump would cover it.
//! - `Huge` if all 2 MiB around it are held. Anywhere else, one touched byte would take 2 MiB, which
//!   is more than the device counts as held.
//! - `Small` otherwise.
//!
//! But each stretch of one access is a mapping in the kernel, and a process may have only about
//! 65,000. So a device has a budget of 256. Once that is spent, a range that should be `Closed` or
//! `Huge` is `Small` instead, which is never wrong.
//!
//! Pages that have moved count against the same budget. The kernel never merges their mapping with its
//! neighbours, so each of its ends is a *seam*, until the addresses around it are mapped anew.

#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::ops::Range;

use rangemap::RangeMap;

use crate::error::Result;

/// The mappings that a device may have for ranges of any size.
const BUDGET: usize = 256;
/// Moves leave a few of those: after a fork, the kernel merges fewer mappings than this file counts on.
#[cfg(target_os = "linux")]
const MOVING_BUDGET: usize = BUDGET - 16;
/// Ranges of `VAST` bytes matter so much more that they have a budget of their own.
const VAST_BUDGET: usize = 4096;
const VAST: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    /// Cannot be touched, locked or dumped.
    Closed,
    /// Open, on small pages.
    Small,
    /// Open, and may be on huge pages.
    Huge,
}

/// Has the system change a range from one access to another.
pub(super) trait Apply: Fn(Range<usize>, Access, Access) -> Result<()> {}
impl<F: Fn(Range<usize>, Access, Access) -> Result<()>> Apply for F {}

/// Each run of one access is one mapping, and each seam may make one more.
#[derive(Debug)]
pub(super) struct Layout {
    access: RangeMap<usize, Access>,
    seams: BTreeSet<usize>,
}

impl Layout {
    pub fn new(len: usize) -> Self {
        let access = (len > 0).then_some((0..len, Access::Closed)).into_iter().collect();
        Self { access, seams: BTreeSet::new() }
    }

    /// Gives `range` the access `to` if the budget and the system allow, and otherwise leaves it.
    /// That is for `Closed` and `Huge`, which a range can do without.
    pub fn prefer(&mut self, range: Range<usize>, to: Access, apply: &impl Apply) {
        let budget = if range.len() >= VAST { VAST_BUDGET } else { BUDGET };
        if !range.is_empty() && self.affords(&range, to, budget) {
            let _ = self.set(range, to, apply);
        }
    }

    /// Makes `Small` whatever is `from` in `range`, and its neighbours too if the budget asks.
    pub fn replace(&mut self, range: Range<usize>, from: Access, apply: &impl Apply) -> Result<()> {
        for (part, _) in self.runs(&range).into_iter().filter(|&(_, access)| access == from) {
            let wide = self.widen(part.clone());
            let closed = self.runs(&wide).into_iter().filter(|run| run.1 == Access::Closed);
            let vast = closed.map(|run| run.0.len()).sum::<usize>() >= VAST;
            let exact = vast && self.affords(&part, Access::Small, VAST_BUDGET);
            self.set(if exact { part } else { wide }, Access::Small, apply)?;
        }
        Ok(())
    }

    pub fn open_parts(&self, range: &Range<usize>) -> Vec<Range<usize>> {
        let open = self.runs(range).into_iter().filter(|run| run.1 != Access::Closed);
        open.map(|(part, _)| part).collect()
    }

    /// The least range around `range` that can be made `Small` within the budget.
    fn widen(&self, mut range: Range<usize>) -> Range<usize> {
        while !self.affords(&range, Access::Small, BUDGET) {
            let run = |at: usize| self.access.get_key_value(&at).map(|(run, _)| run.clone());
            match range.start.checked_sub(1).and_then(run) {
                Some(below) => range.start = below.start,
                None => range.end = run(range.end).map_or(range.end, |above| above.end),
            }
        }
        range
    }

    fn affords(&self, range: &Range<usize>, to: Access, budget: usize) -> bool {
        if self.access.len() + self.seams.len() + 2 <= budget {
            return true;
        }
        let sides = [range.start.checked_sub(1), Some(range.end)];
        let sides = sides.map(|at| at.and_then(|at| self.access.get(&at)));
        let after = 1 + sides.into_iter().flatten().filter(|&&access| access != to).count();
        after <= self.access.overlapping(range.start.saturating_sub(1)..range.end + 1).count()
    }

    fn runs(&self, range: &Range<usize>) -> Vec<(Range<usize>, Access)> {
        let clip = |run: &Range<usize>| run.start.max(range.start)..run.end.min(range.end);
        let runs = self.access.overlapping(range).map(|(run, &access)| (clip(run), access));
        runs.filter(|(run, _)| !run.is_empty()).collect()
    }

    fn set(&mut self, range: Range<usize>, to: Access, apply: &impl Apply) -> Result<()> {
        for (run, from) in self.runs(&range).into_iter().filter(|&(_, from)| from != to) {
            apply(run.clone(), from, to)?;
            self.access.insert(run, to);
        }
        Ok(())
    }
}

#[cfg(target_os = "linux")]
impl Layout {
    /// The parts of `range` that each lie in one mapping.
    pub fn mappings(&self, range: &Range<usize>) -> Vec<(Range<usize>, Access)> {
        let mut parts = Vec::new();
        for (mut run, access) in self.runs(range) {
            for &seam in self.seams.range(run.start + 1..run.end) {
                parts.push((run.start..seam, access));
                run.start = seam;
            }
            parts.push((run, access));
        }
        parts
    }

    /// The seams after a move: at the ends of `to`, and at those of `from` if it is a whole mapping.
    /// The kernel then forgets what that was a part of.
    fn new_seams(&self, from: &Range<usize>, to: &Range<usize>) -> Vec<usize> {
        let changes_at = |at: usize| at == 0 || self.access.get(&(at - 1)) != self.access.get(&at);
        let is_end = |at: usize| self.seams.contains(&at) || changes_at(at);
        let mut seams = vec![to.start, to.end];
        if is_end(from.start) && is_end(from.end) {
            seams.extend([from.start, from.end]);
        }
        seams.retain(|seam| !self.seams.contains(seam));
        seams
    }

    pub fn affords_move(&self, from: &Range<usize>, to: &Range<usize>) -> bool {
        let (more, fewer) =
            (self.new_seams(from, to).len(), self.seams.range(to.start + 1..to.end).count());
        more <= fewer || self.access.len() + self.seams.len() + more - fewer <= MOVING_BUDGET
    }

    /// The mapping at `from`, which has the access `moved`, has taken the place of those at `to`.
    pub fn note_move(
        &mut self,
        from: &Range<usize>,
        to: Range<usize>,
        moved: Access,
        apply: &impl Apply,
    ) {
        let (wanted, seams) = (self.runs(&to), self.new_seams(from, &to));
        self.seams.extend(seams);
        self.note_mapping(to, moved);
        for (run, access) in wanted {
            // All of it is held, so either access is right.
            let _ = self.set(run, access, apply);
        }
    }

    /// Opens `range`, which has a new, closed mapping.
    pub fn reopen(&mut self, range: Range<usize>, apply: &impl Apply) -> Result<()> {
        self.seams.extend([range.start, range.end]);
        self.note_mapping(range.clone(), Access::Closed);
        self.replace(range, Access::Closed, apply)
    }

    /// The longest closed part of `hole` that starts and ends at seams, if it has any in between.
    /// The claim's ends, 0 and `len`, count as seams.
    pub fn part_to_map_anew(&self, hole: Range<usize>, len: usize) -> Option<Range<usize>> {
        let inside = || self.seams.range(hole.start..=hole.end).copied();
        let start = if hole.start == 0 { 0 } else { inside().next()? };
        let end = if hole.end == len { len } else { inside().next_back()? };
        let has_seams = inside().any(|seam| start < seam && seam < end);
        (has_seams && self.runs(&(start..end)) == [(start..end, Access::Closed)])
            .then_some(start..end)
    }

    /// `range` is one new mapping.
    pub fn note_mapping(&mut self, range: Range<usize>, access: Access) {
        self.seams.retain(|&seam| seam <= range.start || range.end <= seam);
        self.access.insert(range, access);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_must_change_does_and_the_mappings_stay_within_the_budget() {
        let (mut layout, mut random) = (Layout::new(1 << 20), fastrand::Rng::with_seed(1));
        let (apply, mut most) = (|_, _, _| Ok(()), 0);
        for _ in 0..20_000 {
            let start = random.usize(..(1 << 20) - 99);
            let range = start..start + random.usize(1..99);
            let access = random.choice([Access::Closed, Access::Huge]).unwrap();
            if random.bool() {
                layout.prefer(range, access, &apply);
            } else {
                layout.replace(range.clone(), access, &apply).unwrap();
                assert!(layout.runs(&range).iter().all(|run| run.1 != access));
            }
            most = most.max(layout.access.len());
        }
        assert!((BUDGET - 1..=BUDGET).contains(&most), "{most}");
    }
}
