//! Fills and copies on any device, and their order between streams.

use super::{BlockOf, BlockView, Owner, Writable};
use crate::device::{Steady, Stream};
use crate::error::{Result, error};

impl<O: Owner> BlockOf<O> {
    /// The stream that the block belongs to, on which its fills and copies run.
    pub fn stream(&self) -> Option<&Stream> {
        self.backing().streams().map(|streams| &streams.own)
    }

    /// Prepares the block for work on another stream. Call it before queuing that work.
    ///
    /// `stream` waits for the work queued on the block so far. In turn, the block's own fills and
    /// copies, and whoever gets its memory next, wait for `stream`.
    ///
    /// # Errors
    /// `InvalidInput` for a stream of another device or context; `Capturing` or `System`.
    pub fn use_on(&self, stream: &Stream) -> Result<()> {
        Stream::check(self.stream(), stream)?;
        self.backing().device().note_stream(stream);
        let Some(streams) = self.backing().streams() else { return Ok(()) };
        if self.is_empty() {
            streams.admit_to_whole(stream)
        } else {
            streams.admit(stream).map(drop)
        }
    }

    /// Says that `stream` has work on the block, as PyTorch's method of this name does. Once the
    /// block is freed, its memory is not reused until `stream` has finished what it had then.
    ///
    /// Unlike [`use_on`](Self::use_on) it makes no stream wait now, so it is allowed in any
    /// capture, and ordering the work of the two streams is up to the caller.
    ///
    /// # Errors
    /// `InvalidInput` for a stream of another device or context.
    pub fn record_stream(&self, stream: &Stream) -> Result<()> {
        Stream::check(self.stream(), stream)?;
        self.backing().device().note_stream(stream);
        if let Some(streams) = self.backing().streams() {
            streams.remember(stream);
        }
        Ok(())
    }

    /// Copies the block into `target`, after the work queued on it.
    ///
    /// # Errors
    /// `InvalidInput` unless the lengths are equal; otherwise as
    /// [`Device::read`](crate::Device::read).
    pub fn copy_to_host(&self, target: &mut [u8]) -> Result<()> {
        if common_len(self.len, target.len())? == 0 {
            return Ok(());
        }
        let _steady = self.begin_work()?;
        // SAFETY: the block's bytes are held, and `&self` keeps writers away.
        unsafe { self.backing().device().read(self.offset(), target, self.stream()) }
    }

    /// Prepares for a fill or a copy on the block's own stream, to be queued while the result lives.
    fn begin_work(&self) -> Result<Option<Steady<'_>>> {
        self.check_awake()?;
        self.backing().streams().map(|streams| streams.admit(&streams.own)).transpose()
    }
}

impl<O: Writable> BlockOf<O> {
    /// Fills the block with zeros. On a GPU this is queued, and the host does not wait.
    ///
    /// # Errors
    /// As [`Device::write_zeros`](crate::Device::write_zeros).
    pub fn zero(&mut self) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let _steady = self.begin_work()?;
        // SAFETY: the block's bytes are held, and it has them to itself.
        unsafe { self.backing().device().write_zeros(self.offset(), self.len, self.stream()) }
    }

    /// Copies `source` into the block.
    ///
    /// # Errors
    /// `InvalidInput` unless the lengths are equal; otherwise as
    /// [`Device::write`](crate::Device::write).
    pub fn copy_from_host(&mut self, source: &[u8]) -> Result<()> {
        if common_len(source.len(), self.len)? == 0 {
            return Ok(());
        }
        let _steady = self.begin_work()?;
        // SAFETY: the block's bytes are held, and it has them to itself.
        unsafe { self.backing().device().write(self.offset(), source, self.stream()) }
    }

    /// Copies another block into this one. Within one GPU context the copy is queued, and the host
    /// does not wait.
    ///
    /// # Errors
    /// `InvalidInput` unless the lengths are equal, or between two contexts; `Capturing` or
    /// `System`.
    pub fn copy_from(&mut self, source: &BlockOf<impl Owner>) -> Result<()> {
        if common_len(source.len, self.len)? == 0 {
            return Ok(());
        }
        if source.data().host().is_some() {
            return self.copy_from_host(source.as_slice()?);
        }
        if self.data().host().is_some() {
            return source.copy_to_host(self.as_mut_slice()?);
        }
        let Some(stream) = self.stream().filter(|_| source.stream().is_some()) else {
            return self.copy_through_host(source.view());
        };
        let _steady = self.begin_work()?;
        source.use_on(stream)?;
        // SAFETY: both ranges are held, `&mut self` keeps them apart, and `use_on` has checked
        // that they share a context.
        unsafe {
            self.backing().device().write_from(self.offset(), source.data(), self.len, Some(stream))
        }
    }

    /// For a device that can only read and write, or between two contexts.
    pub(crate) fn copy_through_host(&mut self, source: BlockView<'_>) -> Result<()> {
        let mut buffer = vec![0; self.len.min(1 << 20)];
        for start in (0..self.len).step_by(buffer.len()) {
            let piece = start..self.len.min(start + buffer.len());
            let bytes = &mut buffer[..piece.len()];
            source.narrow(piece.clone())?.copy_to_host(bytes)?;
            self.view_mut().narrow(piece)?.copy_from_host(bytes)?;
        }
        Ok(())
    }
}

fn common_len(source: usize, target: usize) -> Result<usize> {
    if source != target {
        return Err(error!(
            InvalidInput,
            "cannot copy {source} bytes into {target}: the lengths must be equal"
        ));
    }
    Ok(source)
}
