//! What a family cannot free yet, because queued work may use it and no stream stands for that.

#![forbid(unsafe_code)]

use crate::device::Device;
use crate::error::Result;
use crate::pool::heap::Freed;
use crate::sync::{Lock, Rank};

pub(in crate::pool) struct Parking {
    /// Dropped after the next wait for the whole device.
    until_idle: Lock<Vec<Box<dyn Send>>>,
    /// The blocks of graphs whose end the family will never hear of.
    for_good: Lock<Vec<Freed>>,
}

impl Parking {
    pub fn new() -> Self {
        Self {
            until_idle: Lock::new(Rank::Captured, Vec::new()),
            for_good: Lock::new(Rank::Captured, Vec::new()),
        }
    }

    pub fn keep_until_idle(&self, remains: Box<dyn Send>) {
        self.until_idle.lock().push(remains);
    }

    /// True for the first such block.
    pub fn keep_for_good(&self, block: Freed) -> bool {
        let mut blocks = self.for_good.lock();
        blocks.push(block);
        blocks.len() == 1
    }

    /// Waits for `device` if anything is kept until then, and drops that.
    pub fn clear(&self, device: &dyn Device) -> Result<()> {
        let waiting = std::mem::take(&mut *self.until_idle.lock());
        if !waiting.is_empty()
            && let Err(error) = device.synchronize()
        {
            self.until_idle.lock().extend(waiting);
            return Err(error);
        }
        Ok(())
    }
}
