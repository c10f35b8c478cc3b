//! Blocks as raw pointers, for code that frees by address.

use std::ptr::NonNull;

use super::block::PoolBlock;
use super::handle::Pool;
use crate::error::{Result, error};

impl Pool {
    /// Keeps `block` live, and gives its first byte. The memory stays valid until
    /// [`block_from_raw`](Self::block_from_raw) gives the block back, even if the pool is dropped.
    ///
    /// ```
    /// use device_arena::{CpuDevice, Pool};
    ///
    /// let pool = Pool::new(CpuDevice::new()?)?;
    /// let pointer = pool.block_into_raw(pool.alloc(100)?)?;
    /// // SAFETY: nothing else uses the pointer.
    /// assert_eq!(unsafe { pool.block_from_raw(pointer)? }.len(), 100);
    /// assert_eq!(pool.stats().live_bytes(), 0);
    /// # Ok::<(), device_arena::Error>(())
    /// ```
    ///
    /// # Errors
    /// `NotHostMemory` where the host cannot use the pointer; `InvalidInput` for an empty block,
    /// which has no address of its own. The block is then freed.
    #[inline]
    pub fn block_into_raw(&self, block: PoolBlock) -> Result<NonNull<u8>> {
        let pointer = block.host()?.cast();
        if block.is_empty() {
            return Err(error!(InvalidInput, "an empty block has no address of its own"));
        }
        self.core.family.raw.keep(block).map(|_| pointer)
    }

    /// The block that [`block_into_raw`](Self::block_into_raw) turned into `pointer`.
    ///
    /// # Errors
    /// `InvalidInput` if no pool of this family keeps such a block.
    ///
    /// # Safety
    /// The block's bytes are initialised, and nothing uses them through the pointer from now on.
    #[inline]
    pub unsafe fn block_from_raw(&self, pointer: NonNull<u8>) -> Result<PoolBlock> {
        self.core.family.raw.take(pointer.addr().get() as u64)
    }
}
