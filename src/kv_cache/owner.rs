//! The users' hold on a [`Store`].

#![forbid(unsafe_code)]

use std::ops::Deref;
use std::sync::Arc;

use super::store::Store;
use crate::pool::{Pool, Ticket, Turn};
use crate::sync::Backoff;

/// What a cache's handles and sequences share. The pool also reaches the store, from other threads,
/// when it asks for pages. The last user waits for that to end, so that nothing touches the cache's
/// stream or keeps its pool once the user has dropped them.
pub struct Owner {
    store: Arc<Store>,
    ticket: Option<Ticket>,
    /// The tier that the store spills to.
    _lower: Option<Arc<Owner>>,
    pool: Pool,
}

impl Owner {
    pub fn new(store: Store, lower: Option<Arc<Self>>, pool: Pool) -> Arc<Self> {
        let (store, account) = (Arc::new(store), pool.account());
        let register = || account.lender.register(account.id, Arc::<Store>::downgrade(&store));
        let ticket = (!account.for_graphs).then(register);
        Arc::new(Self { store, ticket, _lower: lower, pool })
    }

    pub fn store(&self) -> Arc<Store> {
        self.store.clone()
    }
}

impl Deref for Owner {
    type Target = Store;

    #[inline]
    fn deref(&self) -> &Store {
        &self.store
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.ticket.inspect(|&ticket| self.pool.account().lender.unregister(ticket));
        let mut backoff = Backoff::default();
        while Arc::strong_count(&self.store) > 1 && !Turn::is_taken() {
            backoff.pause();
        }
    }
}
