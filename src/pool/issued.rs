//! Pool blocks for callers that free by address.

use std::sync::OnceLock;

use foldhash::HashMap;

use super::block::PoolBlock;
use super::heap::{MAX_THREAD_HEAPS, heap_number};
use crate::error::{Error, Result, error};
use crate::sync::{ForkDelay, Lock};

type Table = Lock<HashMap<u64, PoolBlock>>;

/// Threads that have parted for different heaps have different tables too. A thread looks in its
/// own first, since most blocks are freed where they were made.
#[derive(Default)]
pub(crate) struct Issued([OnceLock<Table>; MAX_THREAD_HEAPS]);

impl Issued {
    /// Keeps `block`, which is not empty and so has an address of its own, and gives that address.
    #[inline]
    pub fn keep(&self, block: PoolBlock) -> Result<u64> {
        let no_address =
            || error!(InvalidInput, "{}: this device's memory has no addresses", block.device_id());
        let address = block.data().address().ok_or_else(no_address)?;
        let own = &self.0[heap_number()];
        let table =
            own.get().unwrap_or_else(|| (ForkDelay::new(), own.get_or_init(<_>::default)).1);
        let _none = table.lock().insert(address, block);
        Ok(address)
    }

    fn tables(&self) -> impl Iterator<Item = &Table> {
        self.0.iter().filter_map(OnceLock::get)
    }

    /// Gives up the block that starts at `address`.
    #[inline]
    pub fn take(&self, address: u64) -> Result<PoolBlock> {
        if let Some(own) = self.0[heap_number()].get()
            && let Some(block) = own.lock().remove(&address)
        {
            return Ok(block);
        }
        self.take_from_any(address)
    }

    #[cold]
    fn take_from_any(&self, address: u64) -> Result<PoolBlock> {
        self.tables()
            .find_map(|table| table.lock().remove(&address))
            .ok_or_else(|| unknown(address))
    }

    /// Keeps every block live for good.
    pub fn leak(&self) {
        self.tables().for_each(|table| table.lock().drain().for_each(std::mem::forget));
    }

    #[cfg(feature = "capi")]
    pub fn for_each(&self, mut work: impl FnMut(&mut PoolBlock)) {
        self.tables().for_each(|table| table.lock().values_mut().for_each(&mut work));
    }

    #[cfg(feature = "capi")]
    pub fn with<R>(&self, address: u64, work: impl Fn(&PoolBlock) -> R) -> Result<R> {
        let found = self.tables().find_map(|table| table.lock().get(&address).map(&work));
        found.ok_or_else(|| unknown(address))
    }
}

fn unknown(address: u64) -> Error {
    error!(
        InvalidInput,
        "no live block starts at {address:#x}: it was freed already, or this pool never issued it"
    )
}
