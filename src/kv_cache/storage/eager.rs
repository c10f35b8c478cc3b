//! Fills and copies of KV blocks that run now, and never go into a graph.
//!
//! They usually run on the cache's stream. But while there is a capture, another thread may make that
//! stream part of it at any moment. So they then run on a stream of their own, and the host waits.

use std::ops::Range;

use super::store::Store;
use crate::block::{Backing, Block, BlockOf, BlockView, Shared, Unique};
use crate::device::{Data, Device, GraphRecord, Streams};
use crate::error::{Error, Result, error};
use crate::lender::Fence;

/// A cache's memory, on a stream that no capture gets.
pub struct Eager<'a> {
    pub store: &'a Store,
    streams: Option<&'a Streams>,
}

impl Store {
    /// Runs `work`, whose fills and copies come after the cache's earlier work and before its later
    /// work, on all of its streams. No capture begins meanwhile, so `work` must not ask the pool for memory.
    pub fn eagerly(&self, work: impl FnOnce(&Eager<'_>) -> Result<()>) -> Result<()> {
        self.check_awake()?;
        let Some(streams) = &self.streams else {
            return work(&Eager { store: self, streams: None });
        };
        let _steady = streams.own.hold_off_captures();
        self.refuse_capture()?;
        if !GraphRecord::any_can_reach(&streams.own) {
            work(&Eager { store: self, streams: Some(streams) })?;
            return streams.lead();
        }
        streams.own.aside(|aside| {
            streams.all().iter().try_for_each(|earlier| aside.follow(earlier))?;
            work(&Eager { store: self, streams: Some(&Streams::new(aside)) })
        })
    }

    /// Fails if a capture keeps anyone from waiting for the earlier work on the cache's stream.
    pub fn refuse_capture(&self) -> Result<()> {
        if self.streams.as_ref().is_some_and(|streams| streams.own.is_out_of_reach()) {
            return Err(self.captured());
        }
        Ok(())
    }

    /// Waits for the fills and copies so far.
    pub(super) fn synchronize(&self) -> Result<()> {
        let Some(streams) = &self.streams else { return Ok(()) };
        if Fence::later(streams.own.clone()).has_passed(true)? {
            Ok(())
        } else {
            Err(self.captured())
        }
    }

    fn captured(&self) -> Error {
        let id = self.device().id();
        error!(Capturing, "{id}: cannot fill or copy a KV block during graph capture")
    }
}

impl Eager<'_> {
    /// # Safety
    /// As [`Store::part`].
    pub unsafe fn part(&self, block: u32, bytes: Range<usize>) -> BlockView<'_> {
        // SAFETY: the caller's promise.
        unsafe { BlockOf::new(self.store.position(block, bytes.start), bytes.len(), Shared(self)) }
    }

    /// # Safety
    /// As [`Store::part_mut`].
    pub unsafe fn part_mut(&self, block: u32, bytes: Range<usize>) -> Block<'_> {
        // SAFETY: the caller's promise.
        unsafe { BlockOf::new(self.store.position(block, bytes.start), bytes.len(), Unique(self)) }
    }
}

impl Backing for Eager<'_> {
    fn device(&self) -> &dyn Device {
        self.store.device()
    }

    fn data(&self) -> Data {
        self.store.data()
    }

    fn streams(&self) -> Option<&Streams> {
        self.streams
    }
}
