//! Counts work, and is the only place that reads the clock.

use std::time::{Duration, Instant};

/// The work between two readings of the clock: well under a millisecond of it.
const WORK_PER_READING: u64 = 1 << 16;

/// Often enough for a progress line to look alive.
const REPORT_INTERVAL: Duration = Duration::from_millis(100);

/// The deadline has passed, or the work that was allowed is done. Whatever was interrupted is in no
/// state to go on.
pub(super) struct Expired;

/// A unit of work is about one visit to a block or a section in a plain loop. The methods only
/// estimate theirs, which is enough to share the time fairly and to notice the deadline.
pub(super) struct Meter<'a> {
    work: u64,
    next_reading: u64,
    deadline: Option<Instant>,
    /// Until so much work is done, the deadline does not count.
    pub grace: u64,
    /// After so much work, it is as if the deadline had passed.
    limit: u64,
    started: Instant,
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
            grace: 0,
            limit: u64::MAX,
            started: Instant::now(),
            height: u64::MAX,
            reported: Instant::now(),
            progress,
        }
    }

    /// Runs `task` with a meter of its own, which allows it `work` and keeps its heights to itself.
    pub fn lend<R>(&mut self, work: u64, task: impl FnOnce(&mut Meter) -> R) -> R {
        self.next_reading = 0;
        let (deadline, mut tick) = (self.deadline, |_| self.tick());
        task(&mut Meter { limit: work, ..Meter::new(deadline, &mut tick) })
    }

    /// Brings the deadline forward by the time that has passed. Checking a very large plan takes
    /// about as long as preparing it did.
    pub fn save_time_to_finish(&mut self) {
        let passed = self.started.elapsed();
        self.deadline = self.deadline.map(|end| end.checked_sub(passed).unwrap_or(self.started));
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
        let now = Instant::now();
        if now.duration_since(self.reported) >= REPORT_INTERVAL {
            self.reported = now;
            self.tick();
        }
        let is_late = self.deadline.is_some_and(|deadline| now >= deadline);
        if self.work >= self.grace && (is_late || self.work >= self.limit) {
            return Err(Expired);
        }
        self.next_reading = self.work + WORK_PER_READING;
        Ok(())
    }

    /// Ends the grace, so that the very next work notices a deadline that has passed.
    pub fn end_grace(&mut self) {
        (self.grace, self.next_reading) = (0, 0);
    }

    fn tick(&mut self) {
        if self.height < u64::MAX {
            (self.progress)(self.height);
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
