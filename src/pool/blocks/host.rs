//! A pool's block that is known to be on the host.

#![forbid(unsafe_code)]

use super::block::PoolBlock;
use crate::error::Result;

/// A [`PoolBlock`] on the host, for a library that takes any owner of bytes, as `bytes::Bytes` does.
/// It is freed when it is dropped.
///
/// While its pool [sleeps](crate::Pool::sleep) it can only be dropped: `as_ref` and `as_mut` panic.
/// A `Bytes` keeps the address that it was first given, so reading one is then a fault.
///
/// ```
/// use device_arena::{CpuDevice, Pool};
///
/// let pool = Pool::new(CpuDevice::new()?)?;
/// let mut block = pool.alloc(4)?.into_host()?;
/// block.as_mut().copy_from_slice(b"abcd");
/// let tail = bytes::Bytes::from_owner(block).slice(2..); // no copy
/// assert_eq!((&tail[..], pool.stats().live_bytes()), (&b"cd"[..], 4));
/// drop(tail);
/// assert_eq!(pool.stats().live_bytes(), 0);
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Debug)]
pub struct HostBlock(PoolBlock);

static_assertions::assert_impl_all!(HostBlock: Send, Sync);

impl PoolBlock {
    /// Turns the block into an owner of bytes: one that is `AsRef<[u8]>` and `AsMut<[u8]>`.
    ///
    /// # Errors
    /// `NotHostMemory` where the host cannot read the device; `Asleep` while its pool is. The
    /// block is then freed.
    pub fn into_host(self) -> Result<HostBlock> {
        self.host()?;
        Ok(HostBlock(self))
    }
}

impl AsRef<[u8]> for HostBlock {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self.0.as_slice().expect("the block is on the host, and is not used while it sleeps")
    }
}

impl AsMut<[u8]> for HostBlock {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        self.0.as_mut_slice().expect("the block is on the host, and is not used while it sleeps")
    }
}
