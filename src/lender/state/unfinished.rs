//! Free pages that queued work may still use.
//!
//! Pages come back from a borrower with the name of its stream, and no driver call. That stream
//! can have them again at once. An event is recorded only when another stream needs pages.

use std::ops::Range;
use std::sync::Arc;

use crate::device::{Event, GraphRecord, Stream};
use crate::lender::need::Need;
use crate::range_set::RangeSet;

/// Whose work may still use some pages.
#[derive(Clone, PartialEq)]
pub enum User {
    Stream(Stream),
    /// That of a stream and of the streams that were forked from it unseen, as PyTorch allows. They
    /// are joined before that stream uses the pages again, and only a wait for the whole GPU tells others.
    Forks(Stream),
    /// A graph's, which can be replayed on any stream.
    AnyStream,
}

impl User {
    /// Whether `need` can have its pages with no wait.
    pub(in crate::lender) fn precedes(&self, need: &Need<'_>) -> bool {
        match self {
            Self::Stream(own) => Some(own) == need.stream,
            Self::Forks(own) => Some(own) == need.stream && !need.is_for_graph,
            Self::AnyStream => false,
        }
    }

    /// Whether its pages cannot move for `need`, whose stream has no way to wait for it.
    pub(in crate::lender) fn holds_pages_in_place(&self, need: &Need<'_>) -> bool {
        *self == Self::AnyStream || need.avoid.contains(self)
    }

    /// If `need` is for a block of a graph that is being captured, and this is another stream of that
    /// capture: the capture, whose end can wait for it.
    pub(in crate::lender) fn capture_with(&self, need: &Need<'_>) -> Option<Arc<GraphRecord>> {
        match (self, need.stream) {
            (Self::Stream(earlier), Some(stream)) if need.is_for_graph && need.grid.is_some() => {
                GraphRecord::of_both(earlier, stream)
            }
            _ => None,
        }
    }

    /// Whether a capture keeps others from waiting for it. `own` is the device's stream. This asks the
    /// driver.
    pub fn is_out_of_reach(&self, own: Option<&Stream>) -> bool {
        match self {
            Self::Stream(stream) => stream.is_out_of_reach(),
            Self::Forks(_) | Self::AnyStream => own.is_some_and(Stream::is_context_out_of_reach),
        }
    }
}

/// Pages that become usable together.
pub struct Batch {
    pub id: u64,
    pub user: User,
    pub pages: RangeSet,
    /// Whether an event is being recorded or has been, so that no more pages may join.
    pub is_sealed: bool,
    /// A thread takes this out while it asks the driver. Another then records a later one.
    pub event: Option<Box<dyn Event>>,
}

#[derive(Default)]
pub struct Unfinished {
    pub batches: Vec<Batch>,
    issued: u64,
}

impl Unfinished {
    pub fn add(&mut self, user: &User, pages: &[Range<usize>]) {
        let pages = pages.iter().cloned();
        match self.batches.iter_mut().find(|batch| !batch.is_sealed && batch.user == *user) {
            Some(batch) => batch.pages.extend(pages),
            None => {
                self.issued += 1;
                self.batches.push(Batch {
                    id: self.issued,
                    user: user.clone(),
                    pages: pages.collect(),
                    is_sealed: false,
                    event: None,
                });
            }
        }
    }

    pub fn remove(&mut self, pages: &Range<usize>) {
        for batch in &mut self.batches {
            batch.pages.remove(pages.clone());
        }
    }

    pub fn position(&self, id: u64) -> Option<usize> {
        self.batches.iter().position(|batch| batch.id == id)
    }

    /// The users of any of `pages`.
    pub fn users(&self, pages: &[Range<usize>]) -> impl Iterator<Item = &User> {
        let has_some = |batch: &&Batch| pages.iter().any(|it| batch.pages.count(it.clone()) > 0);
        self.batches.iter().filter(has_some).map(|batch| &batch.user)
    }

    /// The pages of the users that `wanted` picks.
    pub fn pages_of(&self, wanted: impl Fn(&User) -> bool) -> impl Iterator<Item = Range<usize>> {
        let batches = self.batches.iter().filter(move |batch| wanted(&batch.user));
        batches.flat_map(|batch| batch.pages.iter())
    }
}
