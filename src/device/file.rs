//! A temporary file, as a `Device`.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::ptr::NonNull;

use super::pages::check_capacity;
use super::{Data, Device, DeviceId, DeviceKind, Stream};
use crate::align::Alignment;
use crate::error::{Error, Result, Size, error};
use crate::range_set::RangeSet;
use crate::sync::{Lock, Rank};

const ID: DeviceId = DeviceId::new(DeviceKind::File, 0);
/// A block of the usual file systems.
const PAGE: Alignment = Alignment::from_log2(12);
/// The file is sparse, so this costs nothing. It is within what ext4 allows.
const CAPACITY: usize = 8 << 40;

/// A temporary file, for a pool that others [sleep](crate::Pool::sleep) in, or a KV cache's lowest
/// tier. It has no name, so it goes with the device or the process.
///
/// Its blocks have no addresses, and are reached by copies. So they take none of the process's
/// memory, and a full disk is an error. On Linux, pages that are returned go back to the file system.
/// A forked child cannot use it.
///
/// ```
/// use device_arena::{Pool, device::FileDevice};
///
/// let disk = Pool::new(FileDevice::new(std::env::temp_dir())?)?;
/// let (mut block, mut bytes) = (disk.alloc(4)?, [0; 4]);
/// block.copy_from_host(b"kept")?;
/// block.copy_to_host(&mut bytes)?;
/// assert_eq!(&bytes, b"kept");
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Debug)]
pub struct FileDevice {
    file: File,
    capacity: usize,
    held: Lock<RangeSet>,
    /// A forked child shares the file, and must leave it alone.
    process: u32,
}

impl FileDevice {
    /// An empty file in `folder`. One on `tmpfs` is in memory.
    ///
    /// # Errors
    /// `Io` if no file can be made there.
    pub fn new(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let failed = |cause| error!(Io, "cannot make a temporary file in {folder:?}: {cause}");
        let capacity = PAGE.round_down(longest_file().min(CAPACITY));
        let file = unnamed_file(folder).map_err(failed)?;
        file.set_len(capacity as u64).map_err(failed)?;
        let held = Lock::new(Rank::DevicePages, RangeSet::default());
        Ok(Self { file, capacity, held, process: std::process::id() })
    }

    fn file(&self) -> Result<&File> {
        if self.process != std::process::id() {
            return Err(error!(Unavailable, "{ID}: a forked child cannot use its parent's file"));
        }
        Ok(&self.file)
    }
}

/// A new file that only this user could open, for the moment that it has a name.
fn unnamed_file(folder: &Path) -> io::Result<File> {
    let path = folder
        .join(format!("device-arena-{:016x}", RandomState::new().hash_one(std::process::id())));
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
    std::fs::remove_file(path).map(|()| file)
}

/// `ulimit -f`, beyond which the system would kill the process.
fn longest_file() -> usize {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: it writes one `rlimit`.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    limit.rlim_cur as usize
}

fn failure(verb: &str, len: usize, cause: io::Error) -> Error {
    let text = format!("{ID}: cannot {verb} {}: {cause}", Size(len));
    match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => error!(OutOfMemory, "{text}"),
        _ => error!(Io, "{text}"),
    }
}

// SAFETY: nobody else can open the file, and it is as long as the capacity.
unsafe impl Device for FileDevice {
    fn id(&self) -> DeviceId {
        ID
    }

    /// The handle is the file's descriptor, plus 1.
    fn data(&self) -> Data {
        let number = std::num::NonZeroUsize::MIN.saturating_add(self.file.as_raw_fd() as usize);
        Data::Buffer { handle: NonNull::dangling().with_addr(number), offset: 0 }
    }

    fn size(&self) -> usize {
        self.held.lock().prefix()
    }

    fn capacity(&self) -> usize {
        self.capacity
    }

    fn page_size(&self) -> Option<Alignment> {
        cfg!(target_os = "linux").then_some(PAGE)
    }

    fn commit(&self, range: Range<usize>) -> Result<()> {
        check_capacity(ID, range.end, self.capacity)?;
        self.file()?;
        self.held.lock().insert(PAGE.outward(range));
        Ok(())
    }

    #[cfg(target_os = "linux")]
    unsafe fn release(&self, range: Range<usize>) -> Result<()> {
        let pages = PAGE.inward(range);
        let parts: Vec<_> = self.held.lock().present(pages.clone()).collect();
        for part in parts {
            let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
            let (file, start, len) = (self.file()?.as_raw_fd(), part.start, part.len());
            // SAFETY: it takes no pointer.
            if unsafe { libc::fallocate(file, mode, start as i64, len as i64) } != 0 {
                return Err(failure("return", len, io::Error::last_os_error()));
            }
            self.held.lock().remove(part);
        }
        Ok(())
    }

    unsafe fn read(&self, offset: usize, target: &mut [u8], _: Option<&Stream>) -> Result<()> {
        let done = self.file()?.read_exact_at(target, offset as u64);
        done.map_err(|cause| failure("read", target.len(), cause))
    }

    unsafe fn write(&self, offset: usize, source: &[u8], _: Option<&Stream>) -> Result<()> {
        let done = self.file()?.write_all_at(source, offset as u64);
        done.map_err(|cause| failure("write", source.len(), cause))
    }

    unsafe fn write_zeros(&self, offset: usize, len: usize, _: Option<&Stream>) -> Result<()> {
        let zeros = vec![0; len.min(1 << 20)];
        for done in (0..len).step_by(1 << 20) {
            // SAFETY: it is part of the caller's range.
            unsafe { self.write(offset + done, &zeros[..zeros.len().min(len - done)], None)? };
        }
        Ok(())
    }
}
