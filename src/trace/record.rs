//! Recording what a pool serves.

use std::io::Write;

use super::file::{Used, write_blocks};
use super::{Lifetime, Trace};
use crate::error::{Error, Result, error};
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
    /// # Errors
    /// `InvalidInput` if the pool is not recording. `Overflow` if the recording stopped after
    /// [`Trace::MAX_BLOCKS`] blocks; it has ended then too. Otherwise as [`Trace::new`].
    pub fn finish_recording(&self) -> Result<Trace> {
        let recording = self.take_recording()?;
        if recording.truncated {
            return Err(cut_short("record less, or save that many with write_recording"));
        }
        Trace::new(blocks(&recording))
    }

    /// Ends the recording and writes it as CSV, a block at a time. For a long recording that takes
    /// far less memory than [`finish_recording`](Self::finish_recording) and [`Trace::write`].
    ///
    /// ```
    /// use device_arena::{CpuDevice, Pool};
    ///
    /// let pool = Pool::new(CpuDevice::new()?)?;
    /// pool.start_recording();
    /// drop(pool.alloc(4096)?);
    ///
    /// let mut csv = Vec::new(); // or a file
    /// pool.write_recording(&mut csv)?;
    /// assert_eq!(csv, b"id,lower,upper,size\n0,0,1,4096\n");
    /// # Ok::<(), device_arena::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if the pool is not recording. `Io` if `target` fails. `Overflow` if the
    /// recording stopped after [`Trace::MAX_BLOCKS`] blocks: those have been written, as a valid
    /// trace. The recording has ended in each case.
    pub fn write_recording(&self, target: impl Write) -> Result<()> {
        let recording = self.take_recording()?;
        let alignment = recording.has_alignments();
        let used = Used { alignment, offset: recording.is_empty(), ..Used::default() };
        write_blocks(blocks(&recording), &used, target)?;
        if recording.truncated {
            return Err(cut_short("those are written, and later ones are left out"));
        }
        Ok(())
    }

    fn take_recording(&self) -> Result<Recording> {
        self.swap_recording(None).ok_or_else(|| {
            error!(InvalidInput, "the pool is not recording; call start_recording first")
        })
    }
}

fn cut_short(sequel: &str) -> Error {
    error!(Overflow, "the recording stopped after {} blocks; {sequel}", Trace::MAX_BLOCKS)
}

fn blocks(recording: &Recording) -> impl Iterator<Item = Lifetime> {
    recording.blocks().enumerate().map(|(at, (lifetime, size, options))| {
        let id = format!("{at} {}", options.label.as_deref().unwrap_or_default());
        let mut block = Lifetime::new(id, lifetime, size);
        block.alignment = options.alignment;
        block
    })
}
