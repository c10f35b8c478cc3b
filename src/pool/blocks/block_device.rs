//! A pool's block as a device.

use std::ops::Range;

use super::block::PoolBlock;
use crate::align::Alignment;
use crate::device::strided::StridedCopy;
use crate::device::{Data, Device, DeviceId, SleepFlag, Stream};
use crate::error::Result;

/// A [`PoolBlock`] as a device of fixed capacity: one pool, and an arena for each request.
///
/// ```
/// use device_arena::{Arena, CpuDevice, Pool};
///
/// let pool = Pool::new(CpuDevice::new()?)?;
/// let arena = Arena::new(pool.alloc(1 << 20)?.into_device()?);
/// arena.zeros::<f32>(&[512, 512])?;
/// drop(arena);
/// assert_eq!(pool.stats().live_bytes(), 0);
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Debug)]
pub struct BlockDevice(PoolBlock);

impl PoolBlock {
    /// Turns the block into a device on the block's stream, after the work queued on the block.
    ///
    /// # Errors
    /// `Capturing` or `System` if that stream cannot wait for another that used the block, and
    /// `Asleep`. The block is then freed.
    pub fn into_device(self) -> Result<BlockDevice> {
        self.check_awake()?;
        self.stream().map_or(Ok(()), |own| self.use_on(own))?;
        Ok(BlockDevice(self))
    }
}

impl BlockDevice {
    fn inner(&self) -> &dyn Device {
        self.0.backing().device()
    }

    /// The same, for a transfer.
    fn awake(&self) -> Result<&dyn Device> {
        self.0.check_awake().map(|()| self.inner())
    }
}

// SAFETY: the block is aligned, held and this device's alone. Each transfer goes to the pool's
// device, shifted by the block's offset, and by default on the block's stream. What concerns all of
// that device, such as its pages and its peers, is declined.
unsafe impl Device for BlockDevice {
    fn id(&self) -> DeviceId {
        self.0.device_id()
    }

    fn data(&self) -> Data {
        self.0.data()
    }

    fn size(&self) -> usize {
        self.0.len()
    }

    fn capacity(&self) -> usize {
        self.0.len()
    }

    fn alignment(&self) -> Alignment {
        self.inner().alignment()
    }

    fn stream(&self) -> Option<&Stream> {
        self.0.stream()
    }

    /// The block is then freed after that stream, whatever becomes of the allocator inside it.
    fn note_stream(&self, stream: &Stream) {
        if let Some(streams) = self.0.backing().streams() {
            streams.remember(stream);
        }
        self.inner().note_stream(stream);
    }

    fn prepare_for_capture(&self) {
        self.0.owner.prepare_for_capture();
    }

    fn sleep_flag(&self) -> Option<&SleepFlag> {
        self.0.backing().sleep_flag()
    }

    fn synchronize(&self) -> Result<()> {
        self.inner().synchronize()
    }

    unsafe fn read(&self, offset: usize, target: &mut [u8], stream: Option<&Stream>) -> Result<()> {
        // SAFETY: the caller's promise covers the same bytes.
        unsafe { self.awake()?.read(self.0.offset() + offset, target, stream.or(self.stream())) }
    }

    unsafe fn write(&self, offset: usize, source: &[u8], stream: Option<&Stream>) -> Result<()> {
        // SAFETY: as in `read`.
        unsafe { self.awake()?.write(self.0.offset() + offset, source, stream.or(self.stream())) }
    }

    unsafe fn write_zeros(&self, offset: usize, len: usize, stream: Option<&Stream>) -> Result<()> {
        // SAFETY: as in `read`.
        unsafe {
            self.awake()?.write_zeros(self.0.offset() + offset, len, stream.or(self.stream()))
        }
    }

    unsafe fn write_from(
        &self,
        offset: usize,
        source: Data,
        len: usize,
        stream: Option<&Stream>,
    ) -> Result<()> {
        // SAFETY: as in `read`.
        unsafe {
            self.awake()?.write_from(
                self.0.offset() + offset,
                source,
                len,
                stream.or(self.stream()),
            )
        }
    }

    unsafe fn zero_sparingly(&self, range: Range<usize>) -> bool {
        let start = self.0.offset();
        // SAFETY: as in `read`.
        self.awake()
            .is_ok_and(|it| unsafe { it.zero_sparingly(start + range.start..start + range.end) })
    }

    unsafe fn copy_strided(&self, copy: StridedCopy<'_>) -> Result<bool> {
        // SAFETY: the caller's promise. The copy names its memory and its stream, and so needs no
        // shift.
        unsafe { self.awake()?.copy_strided(copy) }
    }
}
