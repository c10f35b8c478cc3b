//! A cache whose pool sleeps.
//!
//! The pool saves whatever pages the cache has, so the cache first gives up all but its live blocks.
//! Asleep it finds no prefix, copies nothing, and has nothing for the lender to evict.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;

use super::store::Store;
use crate::error::Result;
use crate::kv_cache::index::{Locked, Victims};
use crate::lender::Shedding;
use crate::sync::Backoff;

impl Store {
    #[inline]
    pub fn is_asleep(&self) -> bool {
        self.slab.pool.sleep.is_set()
    }

    #[inline]
    pub fn check_awake(&self) -> Result<()> {
        self.slab.pool.sleep.check()
    }

    /// How often the cache's contents have been discarded.
    pub fn discards(&self) -> u64 {
        self.discards.load(SeqCst)
    }

    pub(super) fn shed(&self, how: Shedding) -> bool {
        let had_any = self.blocks.lock().idle.len > 0;
        match how {
            Shedding::Spill if self.saves_prefixes => {}
            Shedding::Spill => self.spill_all(),
            Shedding::Oldest => self.change(|own| own.drop_oldest(own.idle.len.div_ceil(4))),
            Shedding::Discard => {
                self.discards.fetch_add(1, SeqCst);
                // The lower tiers' too: the weights that computed them are likely to be replaced.
                for tier in self.tiers() {
                    tier.change(|own| own.forget_contents());
                }
            }
        }
        self.change(|own| self.give_back_spare(own));
        had_any
    }

    /// Evicts as many blocks as are idle now, through the lower tier.
    fn spill_all(&self) {
        let (mut left, mut backoff) = (self.blocks.lock().idle.len, Backoff::default());
        while left > 0 {
            let outcome = self.change(|own| {
                let idle = own.idle.len;
                let outcome = own.evict_for(own.spare().len() + left, Victims::Any);
                left = left.saturating_sub(idle - own.idle.len).min(own.idle.len);
                outcome
            });
            if let Err(obstacle) = outcome {
                self.overcome(obstacle, &mut backoff);
            }
        }
    }

    /// Gives back what a sleeping cache's sequences have let go of, so that its saved copy goes too.
    pub(super) fn drop_unused(&self, own: &mut Locked<'_>) {
        if !self.saves_prefixes {
            own.drop_oldest(own.idle.len);
        }
        self.give_back_spare(own);
    }

    /// Tells the lender what it may evict now. A copy that began before the sleep has marked its blocks.
    pub(super) fn follow_sleep(&self) {
        let mut backoff = Backoff::default();
        while self.change(|own| own.has_marks()) && self.is_asleep() {
            backoff.pause();
        }
    }
}
