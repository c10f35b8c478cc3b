//! Which pools sleep, which of their pages have no memory, and where the contents of those are.
//!
//! Borrowers keep their pages through a sleep, and give them back as ever when blocks are freed. Only
//! the lender knows that such a page is *absent*, and then it drops the saved copy instead.
//!
//! | a sleeping pool's page | has memory | has [`Contents`] elsewhere |
//! | --- | --- | --- |
//! | not saved yet, or restored | yes | no |
//! | saved, or lent memory again | yes | yes |
//! | absent | no | yes |
//!
//! A thread that moves pages between these states has a *transit* over their pools. It copies with no
//! lock, so whatever those pools give back meanwhile stays theirs until the transit ends.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use rangemap::RangeMap;

use super::all::State;
use super::budget::{Arrival, Budget, Claim, PoolId};
use super::unfinished::User;
use crate::device::SleepFlag;
use crate::lender::need::{Refusal, total};
use crate::range_set::RangeSet;
use crate::sync::thread_number;

/// Something of the pool's, which the lender keeps for it. Only clones are equal.
#[derive(Clone)]
pub struct Token(pub Arc<dyn Any + Send + Sync>);

impl PartialEq for Token {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// What pages are to hold when they wake.
#[derive(Clone, PartialEq)]
pub enum Contents {
    Zeros,
    Saved(Token),
}

type Return = Box<dyn FnOnce(&mut State) + Send>;

struct Transit {
    top: PoolId,
    thread: u64,
    returns: Vec<Return>,
    /// The pools that have ended during it, in order.
    closed: Vec<PoolId>,
}

#[derive(Default)]
pub struct Sleep {
    /// That of every pool.
    flags: HashMap<PoolId, SleepFlag>,
    /// The sleeping pools. Those that one call has put to sleep have the same token.
    naps: BTreeMap<PoolId, Token>,
    /// The pool of each page that a borrower has.
    owners: RangeMap<usize, PoolId>,
    pub absent: RangeSet,
    contents: RangeMap<usize, Contents>,
    /// Bytes that the crate itself relies on, by their offset. They are written again after a discard.
    pub constants: BTreeMap<usize, Box<[u8]>>,
    /// The pools that others sleep in.
    pub shelves: BTreeSet<PoolId>,
    transits: Vec<Transit>,
    /// To be dropped once the lender is unlocked.
    pub(in crate::lender) unwanted: Vec<Box<dyn Send>>,
}

impl Sleep {
    pub(in crate::lender) fn open(&mut self, pool: PoolId, flag: SleepFlag) {
        self.flags.insert(pool, flag);
    }

    pub(super) fn close(&mut self, pool: PoolId) {
        self.set_nap(pool, None);
        self.flags.remove(&pool);
        self.shelves.remove(&pool);
    }

    /// `top` and its descendants, in order.
    pub(in crate::lender) fn within(
        &self,
        top: PoolId,
        budget: &Budget,
    ) -> impl Iterator<Item = PoolId> {
        let within = self.flags.keys().copied().filter(|&pool| budget.is_within(pool, top));
        BTreeSet::from_iter(within).into_iter()
    }

    pub(in crate::lender) fn hosts_another(&self, pool: PoolId) -> bool {
        self.shelves.contains(&pool) || self.flags[&pool].has_inner_pools()
    }

    pub(super) fn is_asleep(&self, pool: PoolId) -> bool {
        self.naps.contains_key(&pool)
    }

    pub fn nap(&self, pool: PoolId) -> Option<&Token> {
        self.naps.get(&pool)
    }

    /// Puts a pool to sleep, or with `None` wakes it.
    pub(in crate::lender) fn set_nap(&mut self, pool: PoolId, nap: Option<&Token>) {
        let earlier = match nap {
            Some(nap) => self.naps.insert(pool, nap.clone()),
            None => self.naps.remove(&pool),
        };
        if nap.is_some() != earlier.is_some() {
            self.flags[&pool].set(nap.is_some());
        }
        self.unwanted.extend(earlier.map(|it| Box::new(it) as _));
    }

    pub(super) fn own(&mut self, pool: PoolId, pages: &[Range<usize>]) {
        for pages in pages.iter().filter(|pages| !pages.is_empty()) {
            self.owners.insert(pages.clone(), pool);
        }
    }

    pub(super) fn disown(&mut self, pages: &[Range<usize>]) {
        for pages in pages.iter().filter(|pages| !pages.is_empty()) {
            self.owners.remove(pages.clone());
        }
    }

    /// The pages of each of `pools`, which are in order.
    pub(in crate::lender) fn pages_of(&self, pools: &[PoolId]) -> BTreeMap<PoolId, RangeSet> {
        let mut pages = BTreeMap::<_, RangeSet>::new();
        for (run, pool) in self.owners.iter().filter(|it| pools.binary_search(it.1).is_ok()) {
            pages.entry(*pool).or_default().insert(run.clone());
        }
        pages
    }

    /// The pages of all pools that sleep.
    pub fn pages(&self) -> RangeSet {
        let asleep = self.owners.iter().filter(|(_, pool)| self.is_asleep(**pool));
        asleep.map(|(run, _)| run.clone()).collect()
    }

    /// The parts of `pages` whose contents are not in place.
    pub fn contents(&self, pages: &Range<usize>) -> Vec<(Range<usize>, Contents)> {
        let clip = |run: &Range<usize>| run.start.max(pages.start)..run.end.min(pages.end);
        self.contents.overlapping(pages).map(|(run, it)| (clip(run), it.clone())).collect()
    }

    /// `None` says that the contents are in place, or wanted no more.
    pub fn set_contents(&mut self, pages: Range<usize>, contents: Option<Contents>) {
        let earlier = self.contents(&pages);
        self.unwanted.extend((!earlier.is_empty()).then(|| Box::new(earlier) as _));
        match contents {
            _ if pages.is_empty() => {}
            Some(contents) => self.contents.insert(pages, contents),
            None => self.contents.remove(pages),
        }
    }

    fn transit_over(&self, pool: PoolId, budget: &Budget) -> Option<usize> {
        self.transits.iter().position(|transit| budget.is_within(pool, transit.top))
    }

    /// Panics unless the pages' owners agree with the `root`'s sums.
    #[cfg(any(test, feature = "invariants"))]
    pub(in crate::lender) fn check(&self, root: &super::budget::Sums) {
        let owned: RangeSet = self.owners.iter().map(|(run, _)| run.clone()).collect();
        assert_eq!((owned.total(), self.absent.total()), (root.lent + root.absent, root.absent));
        let elsewhere: RangeSet = self.contents.iter().map(|(run, _)| run.clone()).collect();
        assert!(self.absent.iter().all(|run| elsewhere.missing(&run).is_empty()));
        for run in elsewhere.iter() {
            assert!(owned.missing(&run).is_empty());
            assert!(self.owners.overlapping(&run).all(|(_, &pool)| self.is_asleep(pool)));
        }
    }
}

impl State {
    /// The pages that have memory, of `top` and its descendants.
    pub fn awake_pages(&self, top: PoolId) -> RangeSet {
        let Sleep { owners, absent, .. } = &self.sleep;
        let within = owners.iter().filter(|(_, pool)| self.budget.is_within(**pool, top));
        within.flat_map(|(run, _)| absent.missing(run)).collect()
    }

    /// The pools within `top` that have their room, or some memory.
    pub fn not_fully_asleep(&self, top: PoolId) -> Vec<PoolId> {
        let Sleep { owners, absent, .. } = &self.sleep;
        let present = owners.iter().filter(|(run, _)| absent.count((*run).clone()) < run.len());
        let with_memory: BTreeSet<_> = present.map(|(_, &pool)| pool).collect();
        let within = self.sleep.within(top, &self.budget);
        within.filter(|pool| !self.budget.is_parked(*pool) || with_memory.contains(pool)).collect()
    }

    /// Begins this thread's transit over `top` and its descendants, unless there is one over any of them.
    pub(in crate::lender) fn begin_transit(&mut self, top: PoolId) -> bool {
        let budget = &self.budget;
        let overlaps =
            |it: &Transit| budget.is_within(top, it.top) || budget.is_within(it.top, top);
        if self.sleep.transits.iter().any(overlaps) {
            return false;
        }
        let thread = thread_number();
        self.sleep.transits.push(Transit { top, thread, returns: Vec::new(), closed: Vec::new() });
        true
    }

    /// Ends it, and takes back what was given back during it.
    pub(in crate::lender) fn end_transit(&mut self, top: PoolId) {
        for pool in self.interrupt_transit(top).closed {
            self.close(pool);
        }
    }

    /// Takes back the same, and goes on.
    pub(in crate::lender) fn renew_transit(&mut self, top: PoolId) {
        let transit = self.interrupt_transit(top);
        self.sleep.transits.push(transit);
    }

    fn interrupt_transit(&mut self, top: PoolId) -> Transit {
        let at = self.sleep.transit_over(top, &self.budget).expect("the transit is under way");
        let mut transit = self.sleep.transits.swap_remove(at);
        for give_back in std::mem::take(&mut transit.returns) {
            give_back(self);
        }
        transit
    }

    /// True if a transit is over the pool, which then stays open until that ends.
    pub(super) fn close_after_transit(&mut self, pool: PoolId) -> bool {
        let Some(at) = self.sleep.transit_over(pool, &self.budget) else { return false };
        self.sleep.transits[at].closed.push(pool);
        true
    }

    /// After a fork. Their pools stay asleep, and whole.
    pub(super) fn end_transits_but(&mut self, thread: u64) {
        while let Some(lost) = self.sleep.transits.iter().find(|it| it.thread != thread) {
            self.end_transit(lost.top);
        }
    }

    /// Whether a thread may be copying the pool's pages.
    pub(super) fn is_in_transit(&self, pool: PoolId) -> bool {
        self.sleep.is_asleep(pool) && self.sleep.transit_over(pool, &self.budget).is_some()
    }

    pub(super) fn after_transit(
        &mut self,
        pool: PoolId,
        work: impl FnOnce(&mut Self) + Send + 'static,
    ) {
        let at = self.sleep.transit_over(pool, &self.budget).expect("the pool is in transit");
        self.sleep.transits[at].returns.push(Box::new(work));
    }

    pub(super) fn take_back_sleeping(
        &mut self,
        pool: PoolId,
        pages: &[Range<usize>],
        users: &[User],
    ) {
        if pages.is_empty() {
            return;
        }
        if self.is_in_transit(pool) {
            let (pages, users) = (pages.to_vec(), users.to_vec());
            let kept = Claim::used(pool, total(&pages) as isize);
            self.claim(&[kept]);
            return self.after_transit(pool, move |state| {
                state.take_back_sleeping(pool, &pages, &users);
                state.claim(&[kept.undone()]);
                state.sleep.unwanted.push(Box::new(users));
            });
        }
        let present: Vec<_> = pages.iter().flat_map(|it| self.sleep.absent.missing(it)).collect();
        self.note_present(pool, pages);
        for pages in pages {
            self.sleep.set_contents(pages.clone(), None);
        }
        self.sleep.disown(pages);
        self.returns += 1;
        self.make_free(pool, &present, users);
    }

    /// These pages of the pool, which count as lent no more, have no memory.
    pub(in crate::lender) fn note_absent(&mut self, pool: PoolId, pages: &[Range<usize>]) {
        self.sleep.own(pool, pages);
        self.sleep.absent.extend(pages.iter().cloned());
        self.budget.count_absent(pool, total(pages) as isize);
    }

    /// None of these is absent any more.
    pub(in crate::lender) fn note_present(&mut self, pool: PoolId, pages: &[Range<usize>]) {
        let before = self.sleep.absent.total();
        for pages in pages {
            self.sleep.absent.remove(pages.clone());
        }
        self.budget.count_absent(pool, self.sleep.absent.total() as isize - before as isize);
    }

    /// Takes the memory from a sleeping pool's `pages`, and makes it busy for release. So it does with
    /// free pages at absent ones' addresses, which a loan that failed has left. Gives all of those.
    pub(in crate::lender) fn take_memory(
        &mut self,
        pool: PoolId,
        pages: &RangeSet,
    ) -> Vec<Range<usize>> {
        let mut taken: Vec<_> =
            pages.iter().flat_map(|it| self.sleep.absent.missing(&it)).collect();
        self.budget.take_back(pool, total(&taken));
        self.note_absent(pool, &taken);
        taken.extend(pages.iter().flat_map(|it| self.space.free.present(it)));
        self.space.make_busy(&taken);
        taken
    }

    /// Gives up the room of sleeping `pools`.
    pub(in crate::lender) fn park(&mut self, pools: &[PoolId]) {
        for &pool in pools {
            self.budget.park(pool);
            self.wake(pool);
        }
        self.note_release();
    }

    /// Takes it again, together with `more`. It has to fit as if `credit` had been claimed too.
    pub(in crate::lender) fn try_unpark(
        &mut self,
        pools: &[PoolId],
        more: Claim,
        credit: Claim,
        arrival: Arrival,
    ) -> Result<(), Refusal> {
        let parked = self.budget.take_parked(pools);
        let outcome = self.budget.try_apply(&[&parked[..], &[more, credit]].concat(), arrival);
        match outcome {
            Ok(()) => self.budget.apply(credit.undone()),
            Err(_) => self.budget.park_again(&parked),
        }
        outcome
    }
}
