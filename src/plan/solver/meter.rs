//! Counts work, and is the only place that reads the clock.

use std::time::{Duration, Instant};

/// The work between two readings of the clock: well under a millisecond of it.
const WORK_PER_READING: u64 = 1 << 16;

/// Often enough for a progress line to look alive.
const REPORT_INTERVAL: Duration = Duration::from_millis(100);

/// The deadline has passed. Whatever was interrupted is in no state to go on.
pub(super) struct Expired;

/// A unit of work is about one visit to a block or a section in a plain loop. The methods only
/// estimate theirs, which is enough to share the time fairly and to notice the deadline.
pub(super) struct Meter<'a> {
    work: u64,
    next_reading: u64,
    deadline: Option<Instant>,
    height: u64,
    reported: Instant,
    progress: &'a mut dyn FnMut(u64),
}

impl<'a> Meter<'a> {
    pub fn new(deadline: Option<Instant>, progress: &'a mut dyn FnMut(u64)) -> Self {
        Self {
            work: 0,
            next_reading: 0,
            deadline,
            height: u64::MAX,
            reported: Instant::now(),
            progress,
        }
    }

    /// All the work so far.
    pub fn work(&self) -> u64 {
        self.work
    }

    pub fn spend(&mut self, work: usize) -> Result<(), Expired> {
        self.work += work as u64;
        if self.work < self.next_reading {
            return Ok(());
        }
        self.next_reading = self.work + WORK_PER_READING;
        let now = Instant::now();
        if now.duration_since(self.reported) >= REPORT_INTERVAL {
            self.reported = now;
            (self.progress)(self.height);
        }
        match self.deadline {
            Some(deadline) if now >= deadline => Err(Expired),
            _ => Ok(()),
        }
    }

    /// Reports the best height, if it is news.
    pub fn report(&mut self, height: u64) {
        if height < self.height {
            self.height = height;
            (self.progress)(height);
        }
    }
}

/// The work that one element adds to a sort or a tree of `count`.
pub(super) fn depth(count: usize) -> usize {
    (count + 1).ilog2() as usize + 1
}
