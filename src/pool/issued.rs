//! Pool blocks for callers that free by address.

use foldhash::HashMap;

use super::block::PoolBlock;
use crate::error::{Error, Result, error};
use crate::sync::Lock;

#[derive(Default)]
pub(crate) struct Issued(Lock<HashMap<u64, PoolBlock>>);

impl Issued {
    /// Keeps `block`, which is not empty and so has an address of its own, and gives that address.
    pub fn keep(&self, block: PoolBlock) -> Result<u64> {
        let no_address =
            || error!(InvalidInput, "{}: this device's memory has no addresses", block.device_id());
        let address = block.data().address().ok_or_else(no_address)?;
        let _none = self.0.lock().insert(address, block);
        Ok(address)
    }

    /// Gives up the block that starts at `address`.
    pub fn take(&self, address: u64) -> Result<PoolBlock> {
        self.0.lock().remove(&address).ok_or_else(|| unknown(address))
    }

    /// Keeps every block live for good.
    pub fn leak(&self) {
        self.0.lock().drain().for_each(std::mem::forget);
    }

    #[cfg(feature = "capi")]
    pub fn with<R>(&self, address: u64, work: impl FnOnce(&PoolBlock) -> R) -> Result<R> {
        self.0.lock().get(&address).map(work).ok_or_else(|| unknown(address))
    }
}

fn unknown(address: u64) -> Error {
    error!(
        InvalidInput,
        "no live block starts at {address:#x}: it was freed already, or this pool never issued it"
    )
}
