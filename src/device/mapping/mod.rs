//! Growth, moves and trims for any GPU whose driver can map memory into reserved addresses.

mod moving;
mod old_addresses;
mod pages;
mod virtual_memory;

pub(crate) use pages::{Mapping, Units};
pub(crate) use virtual_memory::{VirtualMemory, while_doing};
