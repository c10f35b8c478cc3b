//! Recording what a pool serves.

use std::io::Write;

use super::file::{Used, write_blocks};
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

    /// As [`start_recording`](Self::start_recording), but the recording starts with what is live
    /// already, so that its peak is the pool's.
    ///
    /// Each [raw](Self::block_into_raw) block gets a row, and so does each of ONNX Runtime's. The
    /// pool cannot reach the other blocks, so they share one row, "already live", which lasts to
    /// the end.
    pub fn start_recording_with_live(&self) {
        self.start_recording();
        self.record_already_live();
    }

    /// Ends the recording. A block that is still live lasts to the end of the trace, and a growable
    /// one has the greatest length that it reached.
    ///
    /// A recording stops after [`Trace::MAX_BLOCKS`] blocks. The trace's
    /// [`warnings`](Trace::warnings) then say so, and so does `tracing`.
    ///
    /// # Errors
    /// `InvalidInput` if the pool is not recording; otherwise as [`Trace::new`].
    pub fn finish_recording(&self) -> Result<Trace> {
        let recording = self.take_recording()?;
        let warning = recording.truncated.then(stopped);
        let mut trace = Trace::new(blocks(&recording))?;
        trace.warnings.extend(warning);
        Ok(trace)
    }

    /// Ends the recording and writes it as CSV, a block at a time. For a long recording that takes
    /// far less memory than [`finish_recording`](Self::finish_recording) and [`Trace::write`].
    ///
    /// Returns whether the recording is complete. It is not if it stopped after
    /// [`Trace::MAX_BLOCKS`] blocks.
    ///
    /// ```
    /// use device_arena::{CpuDevice, Pool};
    ///
    /// let pool = Pool::new(CpuDevice::new()?)?;
    /// pool.start_recording();
    /// drop(pool.alloc(4096)?);
    ///
    /// let mut csv = Vec::new(); // or a file
    /// let is_complete = pool.write_recording(&mut csv)?;
    /// assert!(is_complete && csv == b"id,lower,upper,size\n0,0,1,4096\n");
    /// # Ok::<(), device_arena::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if the pool is not recording. `Io` if `target` fails, and the recording has
    /// ended then too.
    pub fn write_recording(&self, target: impl Write) -> Result<bool> {
        let recording = self.take_recording()?;
        let is_complete = !recording.truncated;
        let alignment = recording.has_alignments();
        let used = Used { alignment, offset: recording.is_empty(), ..Used::default() };
        write_blocks(blocks(&recording), &used, target)?;
        Ok(is_complete)
    }

    fn take_recording(&self) -> Result<Recording> {
        let recording = self.swap_recording(None).ok_or_else(|| {
            error!(InvalidInput, "the pool is not recording; call start_recording first")
        })?;
        if recording.truncated {
            tracing::warn!("{}", stopped());
        }
        Ok(recording)
    }
}

fn stopped() -> String {
    format!("the recording stopped after {} blocks; later ones are left out", Trace::MAX_BLOCKS)
}

fn blocks(recording: &Recording) -> impl Iterator<Item = Lifetime> {
    recording.blocks().enumerate().map(|(at, (lifetime, size, options))| {
        let id = format!("{at} {}", options.label.as_deref().unwrap_or_default());
        let mut block = Lifetime::new(id, lifetime, size);
        block.alignment = options.alignment;
        block
    })
}
