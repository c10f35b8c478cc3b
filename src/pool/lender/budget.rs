//! The sums behind limits and reservations, for a tree of pools.
//!
//! A pool *claims* the pages that are lent to it, plus what each child claims or has reserved,
//! whichever is more. No pool may claim more than its limit.

#![forbid(unsafe_code)]

/// Names one pool of a family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolId(usize);

impl PoolId {
    pub const ROOT: Self = Self(0);
}

#[derive(Clone, Copy, Default)]
pub struct Line {
    parent: Option<PoolId>,
    pub limit: usize,
    pub reserved: usize,
    pub claimed: usize,
    /// The pages that the pool and its descendants have, and the peak of that.
    pub lent: usize,
    pub lent_peak: usize,
}

impl Line {
    /// What the parent counts for this pool if it claims `claimed`.
    fn cost(&self, claimed: usize) -> usize {
        claimed.max(self.reserved)
    }
}

/// By how much a request passes the limit of `pool`.
#[derive(Clone, Copy)]
pub struct Shortfall {
    pub pool: PoolId,
    pub bytes: usize,
}

#[derive(Clone)]
pub struct Budget {
    lines: Vec<Line>,
    unused: Vec<PoolId>,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { lines: vec![Line { limit, ..Line::default() }], unused: Vec::new() }
    }

    pub fn open(&mut self, parent: PoolId, limit: usize) -> PoolId {
        let id = self.unused.pop().unwrap_or_else(|| {
            self.lines.push(Line::default());
            PoolId(self.lines.len() - 1)
        });
        self.lines[id.0] = Line { parent: Some(parent), limit, ..Line::default() };
        id
    }

    /// Ends a pool that has no pages, no reservation and no children.
    pub fn close(&mut self, pool: PoolId) {
        self.lines[pool.0] = Line::default();
        self.unused.push(pool);
    }

    pub fn line(&self, pool: PoolId) -> &Line {
        &self.lines[pool.0]
    }

    /// The pool and its ancestors.
    pub fn lineage(&self, pool: PoolId) -> impl Iterator<Item = PoolId> {
        std::iter::successors(Some(pool), |&pool| self.line(pool).parent)
    }

    /// The limits that `bytes` more for `pool` would pass, the nearest first.
    pub fn shortfalls(&self, pool: PoolId, mut bytes: usize) -> impl Iterator<Item = Shortfall> {
        let excess = move |pool| {
            let line = self.line(pool);
            let claimed = line.claimed.saturating_add(bytes);
            bytes = line.cost(claimed) - line.cost(line.claimed);
            Shortfall { pool, bytes: claimed.saturating_sub(line.limit) }
        };
        self.lineage(pool).map(excess).filter(|short| short.bytes > 0)
    }

    pub fn is_within_limits(&self) -> bool {
        self.lines.iter().all(|line| line.claimed <= line.limit)
    }

    /// The most that `pool` can be lent.
    pub fn room(&self, pool: PoolId) -> usize {
        let (mut room, mut reserved) = (usize::MAX, 0usize);
        for line in self.lineage(pool).map(|pool| self.line(pool)) {
            room = room.min(line.limit.saturating_add(reserved).saturating_sub(line.claimed));
            reserved += line.reserved.saturating_sub(line.claimed);
        }
        room
    }

    /// Whether pages from `giver` would bring `bytes` more for `pool` any nearer. They would not
    /// if the giver has reserved them, or lies outside the limit that is in the way.
    pub fn would_help(&mut self, giver: PoolId, pool: PoolId, bytes: usize) -> bool {
        let lack = |it: &Self| it.shortfalls(pool, bytes).map(|it| it.bytes as u128).sum::<u128>();
        let (before, byte) = (lack(self), self.line(giver).claimed.min(1));
        self.claim(giver, |claimed| claimed - byte);
        let after = lack(self);
        self.claim(giver, |claimed| claimed + byte);
        after < before
    }

    pub fn lend(&mut self, pool: PoolId, bytes: usize) {
        self.claim(pool, |claimed| claimed + bytes);
        self.each_up(pool, |line| line.lent += bytes);
    }

    pub fn take_back(&mut self, pool: PoolId, bytes: usize) {
        self.claim(pool, |claimed| claimed - bytes);
        self.each_up(pool, |line| line.lent -= bytes);
    }

    /// To be called once a loan has its memory, so that one which fails leaves no peak.
    pub fn note_peaks(&mut self, pool: PoolId) {
        self.each_up(pool, |line| line.lent_peak = line.lent_peak.max(line.lent));
    }

    pub fn reset_peak(&mut self, pool: PoolId) {
        self.lines[pool.0].lent_peak = self.line(pool).lent;
    }

    pub fn set_limit(&mut self, pool: PoolId, limit: usize) {
        self.lines[pool.0].limit = limit;
    }

    pub fn set_reserved(&mut self, pool: PoolId, reserved: usize) {
        let line = &mut self.lines[pool.0];
        let before = line.cost(line.claimed);
        line.reserved = reserved;
        let after = line.cost(line.claimed);
        if let Some(parent) = line.parent {
            self.claim(parent, |claimed| claimed - before + after);
        }
    }

    /// Changes what a pool claims, and with that what its ancestors do.
    fn claim(&mut self, pool: PoolId, change: impl FnOnce(usize) -> usize) {
        let (mut before, mut next) = (self.line(pool).claimed, Some(pool));
        let mut after = change(before);
        while let Some(pool) = next {
            let line = &mut self.lines[pool.0];
            let claimed = line.claimed - before + after;
            (before, after) = (line.cost(line.claimed), line.cost(claimed));
            (line.claimed, next) = (claimed, line.parent);
        }
    }

    fn each_up(&mut self, pool: PoolId, mut work: impl FnMut(&mut Line)) {
        let mut next = Some(pool);
        while let Some(pool) = next {
            work(&mut self.lines[pool.0]);
            next = self.line(pool).parent;
        }
    }

    /// Panics unless every invariant holds.
    pub fn check(&self) {
        // What is left of each line without its children is its own pages, in both sums.
        let mut own: Vec<_> = self.lines.iter().map(|line| (line.claimed, line.lent)).collect();
        for line in &self.lines {
            if let Some(parent) = line.parent {
                own[parent.0].0 -= line.cost(line.claimed);
                own[parent.0].1 -= line.lent;
            }
        }
        assert!(own.iter().all(|(claimed, lent)| claimed == lent));
    }
}
