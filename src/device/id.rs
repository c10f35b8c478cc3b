//! The names of devices.

#![forbid(unsafe_code)]

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result, error};

/// A family of devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// Host memory: `cpu`.
    Cpu,
    /// An NVIDIA GPU: `cuda`.
    Cuda,
    /// Host memory that CUDA can copy asynchronously: `pinned`.
    Pinned,
    /// An OpenCL device: `opencl`.
    OpenCl,
    /// A temporary file: `file`.
    File,
    /// A back end from outside this crate: `other`.
    Other,
}

impl DeviceKind {
    const ALL: [Self; 6] =
        [Self::Cpu, Self::Cuda, Self::Pinned, Self::OpenCl, Self::File, Self::Other];

    fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
            Self::Pinned => "pinned",
            Self::OpenCl => "opencl",
            Self::File => "file",
            Self::Other => "other",
        }
    }
}

/// A device's kind and index, parsed from and shown as `cpu`, `cuda:0` or `opencl:1`.
///
/// ```
/// use device_arena::{DeviceId, DeviceKind};
///
/// assert_eq!("opencl:1".parse(), Ok(DeviceId::new(DeviceKind::OpenCl, 1)));
/// assert_eq!("cuda".parse::<DeviceId>()?.to_string(), "cuda:0");
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DeviceId {
    kind: DeviceKind,
    index: usize,
}

impl DeviceId {
    /// The host.
    pub const CPU: Self = Self::new(DeviceKind::Cpu, 0);

    /// The device of `kind` with this index.
    pub const fn new(kind: DeviceKind, index: usize) -> Self {
        Self { kind, index }
    }

    /// The family.
    pub const fn kind(self) -> DeviceKind {
        self.kind
    }

    /// The place within the family.
    pub const fn index(self) -> usize {
        self.index
    }

    #[cold]
    pub(crate) fn not_host(self) -> Error {
        error!(NotHostMemory, "{self}: the host cannot access this memory directly")
    }
}

impl FromStr for DeviceId {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let (kind, index) = name.split_once(':').unwrap_or((name, "0"));
        let kind =
            DeviceKind::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(kind));
        match (kind, index.parse()) {
            (Some(kind), Ok(index)) => Ok(Self { kind, index }),
            _ => Err(error!(InvalidInput, "{name:?} is not a device; try cpu, cuda:N or opencl:N")),
        }
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self { kind: kind @ (DeviceKind::Cpu | DeviceKind::File), index: 0 } => {
                f.pad(kind.name())
            }
            Self { kind, index } => f.pad(&format!("{}:{index}", kind.name())),
        }
    }
}

impl fmt::Debug for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
