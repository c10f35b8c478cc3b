//! The streams on which a pool's graphs are replayed.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use crate::device::Streams;
use crate::lender::User;

#[derive(Default)]
pub(crate) struct Replays {
    /// Those of the graphs that `Pool::capture` has made.
    pub streams: OnceLock<Arc<Streams>>,
    /// Whether the user launches a graph, and so on any stream.
    pub are_anywhere: AtomicBool,
}

impl Replays {
    /// Whose replays may still use the pool's pages.
    pub fn users(&self) -> Vec<User> {
        match self.streams.get().filter(|_| !self.are_anywhere.load(SeqCst)) {
            Some(streams) => streams.all().into_iter().map(User::Stream).collect(),
            None => vec![User::AnyStream],
        }
    }
}
