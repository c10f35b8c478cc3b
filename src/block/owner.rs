//! Owners: the part of a block that keeps its memory alive.
//!
//! An arena's block is owned by a borrow of the arena ([`Unique`], or [`Shared`] if it is read-only).
//! A pool's block is owned by a value that frees it on drop. Through its owner, any block reaches the
//! device and the streams that it needs for a copy: its [`Backing`].

use std::fmt;

use crate::device::{Data, Device, SleepFlag, Streams};

/// What a block needs from its allocator.
pub trait Backing: Sync {
    fn device(&self) -> &dyn Device;

    /// The device's `data`.
    fn data(&self) -> Data;

    /// The position of `data`.
    #[inline]
    fn base(&self) -> usize {
        self.data().position()
    }

    /// `None` if the device has no streams.
    fn streams(&self) -> Option<&Streams>;

    /// `None` if the memory is no pool's.
    #[inline]
    fn sleep_flag(&self) -> Option<&SleepFlag> {
        self.device().sleep_flag()
    }
}

/// A device in an allocator's hands, with what blocks ask most often read once.
#[derive(Debug)]
pub(crate) struct DeviceInUse<D> {
    pub data: Data,
    pub base: usize,
    pub streams: Option<Streams>,
    pub device: D,
}

impl<D: Device> DeviceInUse<D> {
    pub fn new(device: D) -> Self {
        let data = device.data();
        let streams = device.stream().map(|it| Streams::new(it).sleeping_with(device.sleep_flag()));
        Self { data, base: data.position(), streams, device }
    }
}

impl<D: Device> Backing for DeviceInUse<D> {
    fn device(&self) -> &dyn Device {
        &self.device
    }

    #[inline]
    fn data(&self) -> Data {
        self.data
    }

    #[inline]
    fn base(&self) -> usize {
        self.base
    }

    #[inline]
    fn streams(&self) -> Option<&Streams> {
        self.streams.as_ref()
    }
}

/// Keeps the set of owners closed.
pub trait Sealed {
    fn backing(&self) -> &dyn Backing;
}

/// Keeps a block's memory alive. Sealed.
pub trait Owner: Sealed + Send + Sync {}

/// An owner that has its bytes to itself, and so may write them. Sealed.
pub trait Writable: Owner {}

/// An owner that only borrows its memory, so that a block or tensor can be cut up. Sealed.
pub trait Borrowed: Owner + Duplicate {}

pub trait Duplicate: Sized {
    /// A second owner of the same memory.
    ///
    /// # Safety
    /// If the owner is [`Writable`], the two are used for different bytes.
    unsafe fn duplicate(&self) -> Self;
}

/// The owner of a [`Block`](super::Block): an exclusive borrow.
pub struct Unique<'a>(pub(crate) &'a dyn Backing);

/// The owner of a [`BlockView`](super::BlockView): a shared borrow.
#[derive(Clone, Copy)]
pub struct Shared<'a>(pub(crate) &'a dyn Backing);

macro_rules! borrowed_owner {
    ($owner:ident) => {
        impl Sealed for $owner<'_> {
            #[inline]
            fn backing(&self) -> &dyn Backing {
                self.0
            }
        }

        impl Duplicate for $owner<'_> {
            #[inline]
            unsafe fn duplicate(&self) -> Self {
                Self(self.0)
            }
        }

        impl fmt::Debug for $owner<'_> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(stringify!($owner))
            }
        }

        impl Owner for $owner<'_> {}
        impl Borrowed for $owner<'_> {}
    };
}
borrowed_owner!(Unique);
borrowed_owner!(Shared);

impl Writable for Unique<'_> {}
