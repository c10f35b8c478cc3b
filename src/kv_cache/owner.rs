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
    /// `None` only during the drop.
    store: Option<Arc<Store>>,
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
        Arc::new(Self { store: Some(store), ticket, _lower: lower, pool })
    }

    pub fn store(&self) -> Arc<Store> {
        self.store.clone().expect("the owner is alive")
    }
}

impl Deref for Owner {
    type Target = Store;

    #[inline]
    fn deref(&self) -> &Store {
        self.store.as_ref().expect("the owner is alive")
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let mut backoff = Backoff::default();
        while let Some(store) = self.store.take() {
            // A thread that has a turn may itself be the one that is asking the store for pages.
            self.store = Arc::try_unwrap(store).err().filter(|_| !Turn::is_taken());
            self.store.iter().for_each(|_| backoff.pause());
        }
        // It has stayed listed until now, so that a request waited for its pages.
        self.ticket.inspect(|&ticket| self.pool.account().lender.unregister(ticket));
    }
}
