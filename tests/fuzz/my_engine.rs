//! A user's crate with a device of its own, for `tests/fuzz/run`. The host cannot reach its memory,
//! which comes in pages.

use std::ops::Range;
use std::sync::Mutex;

use device_arena::{Alignment, Data, Device, DeviceId, Error, ErrorKind, Result, Stream};

const PAGE: usize = 4096;
const PAGES: usize = 32;

pub struct MyDevice {
    pages: Mutex<Vec<Option<Vec<u8>>>>,
    /// A mistake for the fuzzer to find: `release` rounds its range outwards.
    is_faulty: bool,
}

impl MyDevice {
    pub fn open() -> Self {
        let is_faulty = std::env::var_os("MY_DEVICE_IS_FAULTY").is_some();
        Self { pages: Mutex::new(vec![None; PAGES]), is_faulty }
    }

    /// Gives `work` each page's part of the `len` bytes at `offset`, with its place among them.
    fn visit(&self, offset: usize, len: usize, mut work: impl FnMut(&mut [u8], Range<usize>)) {
        let mut pages = self.pages.lock().unwrap();
        let mut done = 0;
        while done < len {
            let (index, start) = ((offset + done) / PAGE, (offset + done) % PAGE);
            let count = (PAGE - start).min(len - done);
            let page = pages[index].get_or_insert_with(|| vec![0xff; PAGE]);
            work(&mut page[start..start + count], done..done + count);
            done += count;
        }
    }
}

// SAFETY: nothing follows the address, and a page keeps its bytes until it is released.
unsafe impl Device for MyDevice {
    fn id(&self) -> DeviceId {
        "other:0".parse().unwrap()
    }

    fn data(&self) -> Data {
        Data::Device(1 << 40)
    }

    fn size(&self) -> usize {
        self.pages.lock().unwrap().iter().take_while(|page| page.is_some()).count() * PAGE
    }

    fn capacity(&self) -> usize {
        PAGES * PAGE
    }

    fn page_size(&self) -> Option<Alignment> {
        Alignment::new(PAGE).ok()
    }

    fn commit(&self, range: Range<usize>) -> Result<()> {
        if range.end > self.capacity() {
            return Err(Error::new(ErrorKind::OutOfMemory, "beyond the capacity"));
        }
        self.visit(range.start, range.len(), |_, _| ());
        Ok(())
    }

    unsafe fn release(&self, range: Range<usize>) -> Result<()> {
        let end = if self.is_faulty { range.end.div_ceil(PAGE) } else { range.end / PAGE };
        let mut pages = self.pages.lock().unwrap();
        for index in range.start.div_ceil(PAGE)..end {
            pages[index] = None;
        }
        Ok(())
    }

    unsafe fn read(&self, offset: usize, target: &mut [u8], _: Option<&Stream>) -> Result<()> {
        self.visit(offset, target.len(), |bytes, place| target[place].copy_from_slice(bytes));
        Ok(())
    }

    unsafe fn write(&self, offset: usize, source: &[u8], _: Option<&Stream>) -> Result<()> {
        self.visit(offset, source.len(), |bytes, place| bytes.copy_from_slice(&source[place]));
        Ok(())
    }

    unsafe fn write_zeros(&self, offset: usize, len: usize, _: Option<&Stream>) -> Result<()> {
        self.visit(offset, len, |bytes, _| bytes.fill(0));
        Ok(())
    }
}
