//! Blocks as raw pointers, for code that frees by address.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::table::{Key, Kind, RawBlock};
use crate::block::{Backing, BlockView};
use crate::error::{Error, Result, error};
use crate::pool::{Pool, PoolBlock};

impl Pool {
    /// Keeps a [`PoolBlock`] or a [`GrowableBlock`](crate::pool::GrowableBlock) live, and gives the address
    /// of its first byte. On a GPU only the device can follow that pointer.
    ///
    /// Any pool of the family can then free the block by its address. Until one does, the memory
    /// stays valid, even if they are all dropped.
    ///
    /// ```
    /// use device_arena::{CpuDevice, Pool};
    ///
    /// let pool = Pool::new(CpuDevice::new()?)?;
    /// let fixed = pool.block_into_raw(pool.alloc(100)?)?;
    /// let growing = pool.block_into_raw(pool.growable(1 << 20)?)?;
    /// // SAFETY: nothing else uses the pointers.
    /// unsafe {
    ///     pool.resize_raw(growing, 300)?;
    ///     assert_eq!(pool.with_raw(growing, |block| block.len())?, 300);
    ///     pool.free_raw(growing)?;
    ///     assert_eq!(pool.block_from_raw(fixed)?.len(), 100);
    /// }
    /// assert_eq!(pool.stats().live_bytes(), 0);
    /// # Ok::<(), device_arena::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` for a block of another family, and for one that has no address of its own:
    /// on OpenCL, or because it is empty and cannot grow. The block is then freed.
    #[inline]
    pub fn block_into_raw(&self, block: impl Into<RawBlock>) -> Result<NonNull<u8>> {
        let mut block = block.into();
        let pointer = self.address_of(&mut block)?;
        self.core.family.raw.keep(key(pointer), block);
        Ok(pointer)
    }

    /// The `PoolBlock` that [`block_into_raw`](Self::block_into_raw) turned into `pointer`.
    ///
    /// # Errors
    /// `InvalidInput` if the family keeps no such block, or if it is growable.
    ///
    /// # Safety
    /// As [`free_raw`](Self::free_raw).
    #[inline]
    pub unsafe fn block_from_raw(&self, pointer: NonNull<u8>) -> Result<PoolBlock> {
        match self.core.family.raw.take(key(pointer)) {
            Some(RawBlock(Kind::Fixed(block))) => Ok(block),
            Some(growable) => Err(self.keep_growable(pointer, growable)),
            None => Err(unknown(pointer)),
        }
    }

    #[cold]
    fn keep_growable(&self, pointer: NonNull<u8>, block: RawBlock) -> Error {
        self.core.family.raw.keep(key(pointer), block);
        error!(InvalidInput, "the block at {pointer:p} is growable; give it to `free_raw`")
    }

    /// Frees the block of either kind that starts at `pointer`.
    ///
    /// # Errors
    /// `InvalidInput` if the family keeps no such block.
    ///
    /// # Safety
    /// The block's bytes are initialised, and nothing uses them through the pointer from now on,
    /// other than work that is queued on the block's streams.
    #[inline]
    pub unsafe fn free_raw(&self, pointer: NonNull<u8>) -> Result<()> {
        self.core.family.raw.take(key(pointer)).map(drop).ok_or_else(|| unknown(pointer))
    }

    /// Frees every raw block that this pool or one of its descendants has served. Those of a
    /// registered ONNX Runtime, or of the CUDA allocator, stay.
    ///
    /// # Safety
    /// As [`free_raw`](Self::free_raw), for each of them. A collection that has one of these pools
    /// as its allocator has such a block.
    pub unsafe fn free_all_raw(&self) {
        drop(self.core.family.raw.take_all_of(self.state().id));
    }

    /// [Resizes](crate::pool::GrowableBlock::resize) the growable block that starts at `pointer`. Other
    /// calls do not find the block meanwhile.
    ///
    /// # Errors
    /// `InvalidInput` if the family keeps no such block; otherwise as `resize`.
    ///
    /// # Safety
    /// As [`free_raw`](Self::free_raw), for the bytes that the block gives up.
    pub unsafe fn resize_raw(&self, pointer: NonNull<u8>, len: usize) -> Result<()> {
        let table = &self.core.family.raw;
        // Growing may call the hook, which may free other blocks. So the block leaves the table.
        let block = table.take(key(pointer)).ok_or_else(|| unknown(pointer))?;
        let mut block = scopeguard::guard(block, |block| table.keep(key(pointer), block));
        match &mut block.0 {
            Kind::Growable(block) => block.resize(len),
            Kind::Fixed(_) => Err(error!(InvalidInput, "the block at {pointer:p} is not growable")),
        }
    }

    /// Lends `work` the block that starts at `pointer`, to learn its length or to call
    /// [`use_on`](crate::BlockOf::use_on). The table is locked meanwhile, so `work` should be short.
    /// If it uses the pool, the process hangs or aborts.
    ///
    /// # Errors
    /// `InvalidInput` if the family keeps no such block.
    ///
    /// # Safety
    /// If `work` reads the bytes, they are initialised, and nothing writes them meanwhile.
    pub unsafe fn with_raw<R>(
        &self,
        pointer: NonNull<u8>,
        work: impl FnOnce(BlockView<'_>) -> R,
    ) -> Result<R> {
        let found = self.core.family.raw.with(key(pointer), |block| work(block.view()));
        found.ok_or_else(|| unknown(pointer))
    }

    #[inline]
    fn address_of(&self, block: &mut RawBlock) -> Result<NonNull<u8>> {
        let (position, max_len) = match &block.0 {
            Kind::Fixed(block) => (block.position, block.len()),
            Kind::Growable(block) => (block.position, block.max_len()),
        };
        let owner = block.pooled();
        if !Arc::ptr_eq(&owner.heap().pool.lender, &self.state().lender) {
            return Err(error!(InvalidInput, "the block is not of this pool or its family"));
        }
        if max_len == 0 {
            return Err(error!(InvalidInput, "an empty block has no address of its own"));
        }
        let address = owner.data().offset_by(position - owner.base()).address();
        match address.and_then(|it| NonNull::new(ptr::with_exposed_provenance_mut(it as usize))) {
            Some(pointer) => Ok(pointer),
            None => {
                let id = self.device().id();
                Err(error!(InvalidInput, "{id}: this device's memory has no addresses"))
            }
        }
    }
}

/// The same table for this crate's bridges, whose blocks the methods above do not find.
#[allow(dead_code, reason = "only an optional bridge calls these")]
impl Pool {
    #[inline]
    pub(crate) fn keep_for_bridge(&self, block: PoolBlock) -> Result<NonNull<u8>> {
        let mut block = RawBlock::from(block);
        let pointer = self.address_of(&mut block)?;
        self.core.family.raw.keep(bridge_key(pointer), block);
        Ok(pointer)
    }

    /// # Safety
    /// As [`free_raw`](Self::free_raw).
    #[inline]
    pub(crate) unsafe fn free_for_bridge(&self, pointer: NonNull<u8>) -> Result<()> {
        let block = self.core.family.raw.take(bridge_key(pointer));
        block.map(drop).ok_or_else(|| unknown(pointer))
    }

    /// # Safety
    /// As [`free_raw`](Self::free_raw), once the result is dropped.
    #[inline]
    pub(crate) unsafe fn take_for_bridge(&self, pointer: NonNull<u8>) -> Option<PoolBlock> {
        match self.core.family.raw.take(bridge_key(pointer))? {
            RawBlock(Kind::Fixed(block)) => Some(block),
            RawBlock(Kind::Growable(_)) => unreachable!("a bridge keeps no growable block"),
        }
    }

    /// The pool itself, and then its ancestors.
    pub(crate) fn lineage(&self) -> impl Iterator<Item = Self> {
        let cores = std::iter::successors(Some(self.core.clone()), |core| core.parent.clone());
        cores.map(|core| Self { core })
    }

    /// Frees what a capture has kept from being freed, which takes a wait for the device.
    pub(crate) fn free_parked(&self) -> Result<()> {
        self.core.family.parking.clear(self.device())
    }
}

#[inline]
fn key(pointer: NonNull<u8>) -> Key {
    Key { address: pointer.addr().get(), is_of_bridge: false }
}

#[inline]
fn bridge_key(pointer: NonNull<u8>) -> Key {
    Key { address: pointer.addr().get(), is_of_bridge: true }
}

#[cold]
fn unknown(pointer: NonNull<u8>) -> Error {
    error!(
        InvalidInput,
        "no live block starts at {pointer:p}: it was freed already, or this pool never issued it"
    )
}
