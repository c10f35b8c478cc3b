//! Recording what a pool serves.

use super::{Lifetime, Trace};
use crate::error::{Result, error};
use crate::pool::{Pool, Recording};

impl Pool {
    /// Starts to record the blocks served from now on, and discards any recording in progress.
    ///
    /// ```
    /// use device_arena::{CpuDevice, Pool};
    ///
    /// let pool = Pool::new(CpuDevice::new()?)?;
    /// pool.start_recording();
    /// drop(pool.request().label("scores").alloc(4096)?);
    ///
    /// let mut csv = Vec::new();
    /// pool.finish_recording()?.write(&mut csv)?;
    /// assert_eq!(csv, b"id,lower,upper,size\n0 scores,0,1,4096\n");
    /// # Ok::<(), device_arena::Error>(())
    /// ```
    pub fn start_recording(&self) {
        self.swap_recording(Some(Recording::new(Trace::MAX_BLOCKS)));
    }

    /// Ends the recording. A block that is still live lasts to the end of the trace, and a growable
    /// one has the greatest length that it reached.
    ///
    /// Blocks after the first [`Trace::MAX_BLOCKS`] are left out, with a `tracing` warning.
    ///
    /// # Errors
    /// `InvalidInput` if the pool is not recording; otherwise as [`Trace::new`].
    pub fn finish_recording(&self) -> Result<Trace> {
        let recording = self.swap_recording(None);
        let Recording { rows, clock, truncated, .. } = recording.ok_or_else(|| {
            error!(InvalidInput, "the pool is not recording; call start_recording first")
        })?;
        if truncated {
            tracing::warn!(blocks = rows.len(), "the recording has only its first blocks");
        }
        Trace::new(rows.into_iter().enumerate().map(|(at, row)| {
            let id = format!("{at} {}", row.label.as_deref().unwrap_or_default());
            let mut block = Lifetime::new(id, row.lower..row.upper.unwrap_or(clock), row.size);
            block.alignment = row.alignment;
            block
        }))
    }
}
