//! The sums behind limits and reservations, for a tree of pools.
//!
//! A pool *claims* what its own borrowers cannot give up, plus what each child claims or has
//! reserved, whichever is more. A request fits if it takes no claim past a limit. What is *lent*
//! counts pages, cached ones included, and eviction keeps that within the limit too.
//!
//! A sleeping pool's own claim is *parked*: it goes on changing as blocks are freed, but is in no sum.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use crate::lender::need::Refusal;
use crate::sync::thread_number;

/// Names one pool of a family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PoolId(u32);

impl PoolId {
    pub const ROOT: Self = Self(0);
}

/// When some work began, counted in the requests that had begun to wait by then. A waiter's own is
/// its number, so work that began after it has a greater one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Arrival(pub u64);

impl Arrival {
    /// That of work which no waiter holds up.
    pub const RUNNING: Self = Self(0);
}

/// Later than any work.
impl Default for Arrival {
    fn default() -> Self {
        Self(u64::MAX)
    }
}

/// One pool's sums. Each includes its descendants.
#[derive(Clone, Copy, Default)]
pub struct Sums {
    parent: Option<PoolId>,
    depth: u32,
    pub limit: usize,
    /// The room that the parent keeps for this pool: what the user asked for, and what KV caches
    /// have admitted in it.
    pub reserved: usize,
    admitted: usize,
    /// The room that this very pool keeps for its borrowers. It is part of the claim.
    promised: usize,
    /// The thread that reserved or admitted, or 0.
    thread: u64,
    /// Whether that thread was lost in a fork, so that no room is kept for the pool any more.
    is_orphan: bool,
    pub claimed: usize,
    /// The part of that which is in use, and not merely kept.
    pub used: usize,
    /// The part of that which is not its descendants'.
    own_used: usize,
    pub lent: usize,
    pub lent_peak: usize,
    /// The pages that sleeping borrowers have without memory. They do not count as lent.
    pub absent: usize,
    /// Whether there have ever been any.
    pub has_slept: bool,
    /// The first of those who wait at this limit, or the default. With an `Option`, the compiled code
    /// compares bytes that are not set, and valgrind reports that to users.
    pub first_waiter: Arrival,
}

impl Sums {
    /// What the parent counts for this pool.
    fn cost(&self) -> usize {
        self.claimed.max(self.reserved + self.admitted)
    }

    pub(super) fn has_reserved_room(&self) -> bool {
        self.cost() > self.claimed
    }

    fn is_within_reservation(&self) -> bool {
        self.claimed <= self.reserved + self.admitted
    }

    fn has_waiter_before(&self, arrival: Arrival) -> bool {
        self.first_waiter < arrival
    }
}

/// A change to one pool's claim, in bytes.
#[derive(Clone, Copy, PartialEq)]
pub struct Claim {
    pub pool: PoolId,
    pub used: isize,
    /// Room that the pool itself keeps for one of its borrowers.
    pub promised: isize,
    /// See [`Sums::reserved`].
    pub reserved: isize,
    pub admitted: isize,
}

impl Claim {
    pub fn used(pool: PoolId, bytes: isize) -> Self {
        Self { pool, used: bytes, promised: 0, reserved: 0, admitted: 0 }
    }

    pub fn reserved(pool: PoolId, bytes: isize) -> Self {
        Self { reserved: bytes, ..Self::used(pool, 0) }
    }

    /// Whether it may take room from somebody.
    pub fn asks_for_more(&self) -> bool {
        self.used + self.promised > 0 || self.reserved + self.admitted > 0
    }

    /// Whether it may leave room for somebody.
    pub(super) fn lets_go(&self) -> bool {
        self.used + self.promised < 0 || self.reserved + self.admitted < 0
    }

    pub(in crate::lender) fn undone(self) -> Self {
        Self {
            pool: self.pool,
            used: -self.used,
            promised: -self.promised,
            reserved: -self.reserved,
            admitted: -self.admitted,
        }
    }
}

pub struct Budget {
    pools: Vec<Sums>,
    unused: Vec<PoolId>,
    parked: BTreeMap<PoolId, Claim>,
}

impl Budget {
    pub(in crate::lender) fn new(limit: usize) -> Self {
        let pools = vec![Sums { limit, ..Sums::default() }];
        Self { pools, unused: Vec::new(), parked: BTreeMap::new() }
    }

    pub(in crate::lender) fn open(&mut self, parent: PoolId, limit: usize) -> PoolId {
        let id = self.unused.pop().unwrap_or_else(|| {
            self.pools.push(Sums::default());
            PoolId(self.pools.len() as u32 - 1)
        });
        let depth = self.of(parent).depth + 1;
        *self.of_mut(id) = Sums { parent: Some(parent), depth, limit, ..Sums::default() };
        id
    }

    /// Ends a pool that has no pages, no reservation and no children.
    pub(in crate::lender) fn close(&mut self, pool: PoolId) {
        debug_assert_eq!((self.of(pool).cost(), self.of(pool).lent), (0, 0));
        *self.of_mut(pool) = Sums::default();
        self.parked.remove(&pool);
        self.unused.push(pool);
    }

    pub fn of(&self, pool: PoolId) -> &Sums {
        &self.pools[pool.0 as usize]
    }

    pub(in crate::lender) fn of_mut(&mut self, pool: PoolId) -> &mut Sums {
        &mut self.pools[pool.0 as usize]
    }

    /// The pool and its ancestors.
    pub fn lineage(&self, pool: PoolId) -> impl Iterator<Item = PoolId> {
        std::iter::successors(Some(pool), |&pool| self.of(pool).parent)
    }

    /// Whether `pool` is `top`, or one of its descendants.
    pub fn is_within(&self, pool: PoolId, top: PoolId) -> bool {
        self.lineage(pool).any(|it| it == top)
    }

    fn each_up(&mut self, pool: PoolId, mut work: impl FnMut(&mut Sums)) {
        let mut next = Some(pool);
        while let Some(pool) = next {
            work(self.of_mut(pool));
            next = self.of(pool).parent;
        }
    }

    /// Makes a change whatever the limits say.
    pub(in crate::lender) fn apply(&mut self, mut claim: Claim) {
        let own = self.of_mut(claim.pool);
        if own.is_orphan {
            claim = Claim::used(claim.pool, claim.used);
        } else if own.reserved + own.admitted == 0 && claim.reserved + claim.admitted > 0 {
            own.thread = thread_number();
        }
        if let Some(parked) = self.parked.get_mut(&claim.pool) {
            parked.used += claim.used;
            parked.promised += claim.promised;
            parked.reserved += claim.reserved;
            parked.admitted += claim.admitted;
            return;
        }
        let add = |sum: &mut usize, change: isize| *sum = sum.wrapping_add_signed(change);
        let (mut rise, mut is_own) = (claim.used + claim.promised, true);
        self.each_up(claim.pool, |sums| {
            let cost = sums.cost();
            add(&mut sums.claimed, rise);
            add(&mut sums.used, claim.used);
            if std::mem::take(&mut is_own) {
                add(&mut sums.own_used, claim.used);
                add(&mut sums.reserved, claim.reserved);
                add(&mut sums.admitted, claim.admitted);
                add(&mut sums.promised, claim.promised);
            }
            rise = sums.cost() as isize - cost as isize;
        });
    }

    /// All that `pool` itself claims, parked or not.
    pub fn own_claim(&self, pool: PoolId) -> Claim {
        let sums = self.of(pool);
        let [used, promised, reserved, admitted] =
            [sums.own_used, sums.promised, sums.reserved, sums.admitted].map(|it| it as isize);
        let counted = Claim { pool, used, promised, reserved, admitted };
        self.parked.get(&pool).copied().unwrap_or(counted)
    }

    pub fn is_parked(&self, pool: PoolId) -> bool {
        self.parked.contains_key(&pool)
    }

    /// Takes the pool's own claim out of the sums.
    pub(super) fn park(&mut self, pool: PoolId) {
        if !self.is_parked(pool) {
            let own = self.own_claim(pool);
            self.apply(own.undone());
            self.parked.insert(pool, own);
        }
    }

    /// Gives the parked claims of `pools`. The caller applies them, or [parks](Self::park_again) them again.
    pub(super) fn take_parked(&mut self, pools: &[PoolId]) -> Vec<Claim> {
        pools.iter().filter_map(|pool| self.parked.remove(pool)).collect()
    }

    pub(super) fn park_again(&mut self, claims: &[Claim]) {
        self.parked.extend(claims.iter().map(|&claim| (claim.pool, claim)));
    }

    /// What `top` would cost its parent with only the own claims of `pools`, which are in order.
    pub fn cost_of(&self, top: PoolId, pools: &[PoolId]) -> usize {
        let key = |pool: PoolId| (self.of(pool).depth, pool);
        let mut children: BTreeMap<_, isize> = pools.iter().map(|&pool| (key(pool), 0)).collect();
        while let Some(((_, pool), mut cost)) = children.pop_last() {
            if pools.binary_search(&pool).is_ok() {
                let own = self.own_claim(pool);
                cost = (cost + own.used + own.promised).max(own.reserved + own.admitted);
            }
            match self.of(pool).parent.filter(|_| pool != top) {
                Some(parent) => *children.entry(key(parent)).or_default() += cost,
                None => return cost as usize,
            }
        }
        0
    }

    /// Counts so many more of the pool's pages as absent, or fewer.
    pub(super) fn count_absent(&mut self, pool: PoolId, bytes: isize) {
        self.each_up(pool, |sums| {
            sums.absent = sums.absent.wrapping_add_signed(bytes);
            sums.has_slept = true;
        });
    }

    /// Ends the reservations and admissions of all threads but one.
    pub(super) fn keep_reservations_of(&mut self, thread: u64) {
        for pool in (0..self.pools.len() as u32).map(PoolId) {
            let sums = *self.of(pool);
            if sums.reserved + sums.admitted > 0 && sums.thread != thread {
                let [promised, reserved, admitted] =
                    [sums.promised, sums.reserved, sums.admitted].map(|bytes| bytes as isize);
                self.apply(Claim { pool, used: 0, promised, reserved, admitted }.undone());
                self.of_mut(pool).is_orphan = true;
            }
        }
    }

    /// Makes all the changes, or none if they would raise a claim past its limit, or in front of
    /// somebody who has waited since before `arrival`.
    pub(super) fn try_apply(&mut self, claims: &[Claim], arrival: Arrival) -> Result<(), Refusal> {
        let pools = claims.iter().flat_map(|claim| self.lineage(claim.pool));
        let before: SmallVec<[_; 8]> = pools.map(|pool| (pool, self.of(pool).claimed)).collect();
        for &claim in claims {
            self.apply(claim);
        }
        let risen = before.iter().filter(|&&(pool, claimed)| self.of(pool).claimed > claimed);
        let Some(refusal) = self.objection(risen.map(|&(pool, _)| pool), arrival) else {
            return Ok(());
        };
        for claim in claims.iter().rev() {
            self.apply(claim.undone());
        }
        Err(refusal)
    }

    /// The same for the claims that admit `request`. It passes no waiter even if it raises no claim
    /// there, as in the rest of a page that is claimed already, unless a reservation below holds it.
    pub(super) fn try_admit(
        &mut self,
        request: PoolId,
        claims: &[Claim],
        arrival: Arrival,
    ) -> Result<(), Refusal> {
        self.try_apply(claims, arrival)?;
        let parent = self.of(request).parent;
        let Some(line) = parent.and_then(|parent| self.line_before(parent, arrival)) else {
            return Ok(());
        };
        claims.iter().rev().for_each(|claim| self.apply(claim.undone()));
        Err(Refusal::Waiters(line))
    }

    /// The nearest pool from `pool` up at which somebody has waited since before `arrival`, unless a
    /// reservation below that one holds all that is claimed in it.
    pub fn line_before(&self, pool: PoolId, arrival: Arrival) -> Option<PoolId> {
        let decides = |pool: &PoolId| {
            let sums = self.of(*pool);
            sums.has_waiter_before(arrival) || sums.is_within_reservation()
        };
        self.lineage(pool).find(decides).filter(|&pool| self.of(pool).has_waiter_before(arrival))
    }

    /// Whether [`try_apply`](Self::try_apply) would make these changes.
    pub fn would_fit(&mut self, claims: &[Claim], arrival: Arrival) -> bool {
        let fits = self.try_apply(claims, arrival).is_ok();
        if fits {
            claims.iter().rev().for_each(|claim| self.apply(claim.undone()));
        }
        fits
    }

    /// What stands in the way, now that the claims of these pools have risen.
    fn objection(
        &self,
        risen: impl Iterator<Item = PoolId> + Clone,
        arrival: Arrival,
    ) -> Option<Refusal> {
        let depth = |pool: &PoolId| self.of(*pool).depth;
        let is_over = |pool: &PoolId| self.of(*pool).claimed > self.of(*pool).limit;
        let in_the_way = |pool: &PoolId| is_over(pool) || self.of(*pool).has_waiter_before(arrival);
        let nearest = risen.clone().filter(in_the_way).max_by_key(depth)?;
        match risen.filter(is_over).min_by_key(depth) {
            Some(highest) if !self.of(nearest).has_waiter_before(arrival) => {
                Some(Refusal::Limit { nearest, highest })
            }
            _ => Some(Refusal::Waiters(nearest)),
        }
    }

    /// The most that work which began at `arrival` can add to the claim of `pool`.
    pub fn room_to_claim(&self, pool: PoolId, arrival: Arrival) -> usize {
        // The room that is reserved below a pool does not raise that pool's claim.
        let (mut room, mut reserved_below) = (usize::MAX, 0);
        for sums in self.lineage(pool).map(|pool| self.of(pool)) {
            let own = sums.limit.saturating_sub(sums.claimed);
            let own = if sums.has_waiter_before(arrival) { 0 } else { own };
            room = room.min(own + reserved_below);
            reserved_below += sums.cost() - sums.claimed;
        }
        room
    }

    /// The most that `pool` can be lent with nothing evicted.
    pub fn room_to_lend(&self, pool: PoolId) -> usize {
        let room = |pool| self.of(pool).limit.saturating_sub(self.of(pool).lent);
        self.lineage(pool).map(room).min().unwrap_or(0)
    }

    /// The nearest pool that `more` bytes for `pool` would leave with too much lent, and by how much.
    pub(in crate::lender) fn excess(&self, pool: PoolId, more: usize) -> Option<(PoolId, usize)> {
        let excess = |pool| (pool, (self.of(pool).lent + more).saturating_sub(self.of(pool).limit));
        self.lineage(pool).map(excess).find(|&(_, bytes)| bytes > 0)
    }

    pub(super) fn lend(&mut self, pool: PoolId, bytes: usize) {
        self.each_up(pool, |sums| sums.lent += bytes);
    }

    pub(super) fn take_back(&mut self, pool: PoolId, bytes: usize) {
        self.each_up(pool, |sums| sums.lent -= bytes);
    }

    /// To be called once a loan has its memory, so that one which fails leaves no peak. Other loans
    /// may be booked beyond a limit meanwhile, which is no peak either.
    pub(super) fn note_peaks(&mut self, pool: PoolId, may_exceed: bool) {
        self.each_up(pool, |sums| {
            let lent = if may_exceed { sums.lent } else { sums.lent.min(sums.limit) };
            sums.lent_peak = sums.lent_peak.max(lent);
        });
    }

    /// Panics unless each pool's sums include those of its children.
    #[cfg(any(test, feature = "invariants"))]
    pub(in crate::lender) fn check(&self) {
        let mut own: Vec<_> = self.pools.iter().map(|it| [it.claimed, it.used, it.lent]).collect();
        for sums in &self.pools {
            if let Some(parent) = sums.parent {
                let parts = [sums.cost(), sums.used, sums.lent];
                for (own, part) in own[parent.0 as usize].iter_mut().zip(parts) {
                    *own = own.checked_sub(part).expect("a sum includes its children's");
                }
            }
        }
        assert!(own.iter().all(|[claimed, used, _]| used <= claimed));
        let root = self.of(PoolId::ROOT);
        assert!(root.used <= root.lent + root.absent, "what is in use has pages");
    }
}
