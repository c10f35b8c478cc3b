//! Which pool each live block counts against.
//!
//! A block's *payer* is the nearest pool that all of its users are in. So a block of one request
//! counts against that request, and one that two requests share counts once, against their tenant.
//! It stays there until it is no longer live.
//!
//! ```text
//!  the cache's pool    blocks of plain lookups, those that tenants share, and what whole pages add
//!    └─ tenant         blocks that its requests share
//!         └─ request   its own blocks, and the credit that is left of its admission
//! ```

use std::sync::Arc;

use foldhash::HashMap;

use crate::lender::PoolId;
use crate::pool::PoolState;
use crate::sync::{forks, survivor, thread_number};

pub type PayerId = u32;

/// The cache's own pool.
pub const HOME: PayerId = 0;

/// What one pool pays for.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub blocks: usize,
    /// The blocks that its sequences are taking just now.
    pub promised: usize,
    /// The blocks that it has room for, whether it has them or not.
    pub admitted: usize,
    /// Bytes that whole pages added for it when the cache's pool had no room for them, and those of
    /// them that its admission added.
    pub rounding: usize,
    pub admitted_rounding: usize,
    /// Bytes that it has let go of and still pays for, since others' blocks keep those pages and the
    /// cache's pool has no room for them. And those of them that it was admitted with.
    pub kept: usize,
    pub admitted_kept: usize,
}

impl Tally {
    /// The blocks that it can still take with no further claim.
    pub fn credit(&self) -> usize {
        self.admitted.saturating_sub(self.blocks + self.promised)
    }

    pub fn bill(&self, stride: usize) -> Bill {
        Bill {
            used: (self.blocks + self.promised) * stride,
            promised: self.credit() * stride + self.rounding + self.kept,
            admitted: self.admitted * stride + self.admitted_rounding + self.admitted_kept,
        }
    }
}

/// The same in bytes, as the lender counts them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Bill {
    pub used: usize,
    pub promised: usize,
    pub admitted: usize,
}

impl Bill {
    pub fn due(self) -> usize {
        self.used + self.promised
    }
}

/// The sums over every payer but [`HOME`].
#[derive(Clone, Copy, Default)]
pub struct Guests {
    /// Their blocks, promised ones included.
    pub blocks: usize,
    pub credit: usize,
    pub admitted: usize,
    /// What they have [`kept`](Tally::kept) is included.
    pub rounding: usize,
}

#[derive(Default)]
pub struct Account {
    /// `None` for [`HOME`], and for a number that is not in use.
    pub pool: Option<Arc<PoolState>>,
    pub tally: Tally,
    /// What the lender was last told, and the blocks that the pool's figures have.
    pub billed: Bill,
    pub counted: usize,
    parent: PayerId,
    depth: u32,
    sequences: usize,
    children: usize,
    /// The thread that opened it.
    thread: u64,
    is_changed: bool,
}

pub struct Payers {
    accounts: Vec<Account>,
    unused: Vec<PayerId>,
    by_pool: HashMap<PoolId, PayerId>,
    /// Those that have changed since the last [`settle`](Self::settle).
    pub changed: Vec<PayerId>,
    pub guests: Guests,
    /// Those that have [`kept`](Tally::kept) bytes. Their accounts stay open.
    pub keepers: Vec<PayerId>,
    /// The process that the admissions were made in, as [`forks`] names it.
    process: usize,
}

impl std::ops::Index<PayerId> for Payers {
    type Output = Account;

    fn index(&self, payer: PayerId) -> &Account {
        &self.accounts[payer as usize]
    }
}

impl std::ops::IndexMut<PayerId> for Payers {
    fn index_mut(&mut self, payer: PayerId) -> &mut Account {
        &mut self.accounts[payer as usize]
    }
}

impl Payers {
    /// Whether one of `pools` has blocks, or room for some, as a guest.
    pub fn has_blocks_of(&self, pools: &[PoolId]) -> bool {
        let guests = self.by_pool.iter().filter(|(pool, _)| pools.binary_search(pool).is_ok());
        guests
            .map(|(_, &payer)| self[payer].tally)
            .any(|it| it.blocks + it.promised + it.admitted > 0)
    }

    pub fn new() -> Self {
        Self {
            accounts: vec![Account::default()],
            unused: Vec::new(),
            by_pool: HashMap::default(),
            changed: Vec::new(),
            guests: Guests::default(),
            keepers: Vec::new(),
            process: forks(),
        }
    }

    /// The account of `pool`, which is `home` or one of its descendants.
    pub fn open(&mut self, pool: &Arc<PoolState>, home: PoolId) -> PayerId {
        let Some(parent) = pool.parent.as_ref().filter(|_| pool.id != home) else { return HOME };
        if let Some(&payer) = self.by_pool.get(&pool.id) {
            return payer;
        }
        let parent = self.open(parent, home);
        self[parent].children += 1;
        let payer = self.unused.pop().unwrap_or_else(|| {
            self.accounts.push(Account::default());
            self.accounts.len() as PayerId - 1
        });
        self.by_pool.insert(pool.id, payer);
        let (pool, depth, thread) = (Some(pool.clone()), self[parent].depth + 1, thread_number());
        self[payer] = Account { pool, parent, depth, thread, ..Account::default() };
        payer
    }

    /// Counts one more sequence of `payer`.
    pub fn join(&mut self, payer: PayerId) {
        self[payer].sequences += 1;
    }

    /// Counts one fewer. Its admission ends with the last.
    pub fn leave(&mut self, payer: PayerId) {
        self[payer].sequences -= 1;
        if payer != HOME && self[payer].sequences == 0 {
            self.end_admission(payer);
        }
    }

    fn end_admission(&mut self, payer: PayerId) {
        self.update(payer, |it| (it.admitted, it.rounding, it.admitted_rounding) = (0, 0, 0));
    }

    /// A forked child keeps no room for the threads that it lacks.
    pub fn follow_fork(&mut self) {
        if std::mem::replace(&mut self.process, forks()) != forks() {
            for payer in 1..self.accounts.len() as PayerId {
                if self[payer].pool.is_some() && self[payer].thread != survivor() {
                    self.end_admission(payer);
                }
            }
        }
    }

    #[inline]
    pub fn update(&mut self, payer: PayerId, work: impl FnOnce(&mut Tally)) {
        let account = &mut self.accounts[payer as usize];
        let old = account.tally;
        work(&mut account.tally);
        if !std::mem::replace(&mut account.is_changed, true) {
            self.changed.push(payer);
        }
        if payer != HOME {
            let (new, sums) = (account.tally, &mut self.guests);
            sums.blocks = sums.blocks + new.blocks + new.promised - old.blocks - old.promised;
            sums.credit = sums.credit + new.credit() - old.credit();
            sums.admitted = sums.admitted + new.admitted - old.admitted;
            sums.rounding = sums.rounding + new.rounding + new.kept - old.rounding - old.kept;
        }
    }

    /// The nearest payer that both are in.
    #[inline]
    pub fn common(&self, mut a: PayerId, mut b: PayerId) -> PayerId {
        while a != b {
            if self[a].depth > self[b].depth {
                a = self[a].parent;
            } else {
                b = self[b].parent;
            }
        }
        a
    }

    /// Has the guests whose bills have fallen go on paying for up to `bytes` of that.
    pub fn keep(&mut self, mut bytes: usize, stride: usize) {
        for at in 0..self.changed.len() {
            let payer = self.changed[at];
            let (old, new) = (self[payer].billed, self[payer].tally.bill(stride));
            let kept = old.due().saturating_sub(new.due()).min(bytes);
            if payer != HOME && kept > 0 {
                let admitted = old.admitted.saturating_sub(new.admitted).min(kept);
                self.update(payer, |it| (it.kept, it.admitted_kept) = (kept, admitted));
                self.keepers.push(payer);
                bytes -= kept;
            }
        }
    }

    /// Takes up to `bytes` off what they have kept. Gives their earlier tallies.
    pub fn lower_kept(&mut self, mut bytes: usize) -> Vec<(PayerId, Tally)> {
        let before = Vec::from_iter(self.keepers.iter().map(|&it| (it, self[it].tally)));
        for &(payer, tally) in &before {
            let kept = tally.kept.saturating_sub(bytes);
            self.update(payer, |it| {
                (it.kept, it.admitted_kept) = (kept, it.admitted_kept.min(kept))
            });
            bytes -= tally.kept - kept;
        }
        before
    }

    /// Once the changes have been passed on: forgets them, and the accounts that nobody needs.
    pub fn settle(&mut self) {
        while let Some(mut payer) = self.changed.pop() {
            self[payer].is_changed = false;
            while let Account { pool: Some(pool), sequences: 0, children: 0, .. } = &self[payer]
                && self[payer].tally.kept == 0
            {
                let id = pool.id;
                let account = std::mem::take(&mut self[payer]);
                debug_assert_eq!((account.billed, account.counted), (Bill::default(), 0));
                self.by_pool.remove(&id);
                self.unused.push(payer);
                payer = account.parent;
                self[payer].children -= 1;
            }
        }
    }

    /// Panics unless each account has as many blocks as `of_live_blocks` names it, and has been billed.
    #[cfg(any(test, feature = "invariants"))]
    pub fn check(&self, of_live_blocks: impl Iterator<Item = PayerId>, stride: usize) {
        let mut blocks = vec![0; self.accounts.len()];
        of_live_blocks.for_each(|payer| blocks[payer as usize] += 1);
        for (account, blocks) in self.accounts.iter().zip(blocks) {
            assert_eq!((account.tally.blocks, account.counted), (blocks, blocks));
            assert_eq!(account.tally.promised, 0);
            if account.pool.is_some() {
                assert_eq!(account.billed, account.tally.bill(stride));
                assert!(account.sequences + account.children + account.tally.kept > 0);
            }
        }
    }
}
