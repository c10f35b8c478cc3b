//! Any `Device` against its contract: first its own methods, against a shadow of what is held and what
//! was written there, and then an arena or a pool on it.
//!
//! Other crates run this on their devices, so it assumes nothing that the contract does not say.

use std::ops::Range;

use arbitrary::{Result, Unstructured};
use device_arena::block::Writable;
use device_arena::{Alignment, Arena, BlockOf, Data, Device, ErrorKind, Pool};
use rangemap::RangeSet;

/// Operations stay within this many bytes of the start, or eight pages if that is more.
const WINDOW: usize = 256 << 10;

pub fn check(mut device: impl Device + 'static, input: &mut Unstructured) -> Result<()> {
    let mut shadow = Shadow::of(&device);
    shadow.observe(&device);
    for _ in 0..input.int_in_range(0..=40)? {
        shadow.step(&mut device, input)?;
        shadow.observe(&device);
    }
    shadow.compare(&device, 0..shadow.bytes.len());

    if input.arbitrary()? {
        let arena = Arena::new(device);
        shadow.use_blocks(input, |len, alignment, zeroed| {
            if zeroed {
                arena.alloc_zeroed(len, alignment)
            } else {
                arena.alloc_aligned(len, alignment)
            }
        })
    } else {
        // Under a limit, the pool has to release and move pages.
        let pool = Pool::builder(device).limit(shadow.bytes.len()).build().unwrap();
        shadow.use_blocks(input, |len, alignment, zeroed| {
            pool.request().alignment(alignment).zeroed(zeroed).alloc(len)
        })
    }
}

/// What must never change.
#[derive(Debug, PartialEq)]
struct Fixed {
    data: Data,
    capacity: usize,
    alignment: Alignment,
    page: Option<Alignment>,
}

impl Fixed {
    fn of(device: &impl Device) -> Self {
        Self {
            data: device.data(),
            capacity: device.capacity(),
            alignment: device.alignment(),
            page: device.page_size(),
        }
    }
}

struct Shadow {
    fixed: Fixed,
    /// The device holds at least these offsets.
    held: RangeSet<usize>,
    /// Those of them that have been written since, and so are as in `bytes`.
    written: RangeSet<usize>,
    bytes: Vec<u8>,
}

impl Shadow {
    fn of(device: &impl Device) -> Self {
        let fixed = Fixed::of(device);
        let page = fixed.page.map_or(1, Alignment::get);
        assert!(is_aligned(fixed.data, fixed.alignment), "`data` is not aligned");
        assert!(fixed.capacity.is_multiple_of(page), "the page size does not divide the capacity");
        let bytes = vec![0; WINDOW.max(8 * page).min(fixed.capacity)];
        Self { fixed, held: RangeSet::new(), written: RangeSet::new(), bytes }
    }

    fn page(&self) -> usize {
        self.fixed.page.map_or(1, Alignment::get)
    }

    /// Any offset in the window, but most often one at the edge of a page.
    fn offset(&self, input: &mut Unstructured) -> Result<usize> {
        let any = input.int_in_range(0..=self.bytes.len())?;
        let edge = any - any % self.page();
        let near = [any, edge, edge.saturating_sub(1), edge + 1];
        Ok(self.bytes.len().min(*input.choose(&near)?))
    }

    fn hold(&mut self, range: Range<usize>) {
        let range = range.start..range.end.min(self.bytes.len());
        if !range.is_empty() {
            self.held.insert(range);
        }
    }

    /// Gives up the whole pages inside `range`, if the device can return any.
    fn release(&mut self, range: Range<usize>) {
        let Some(page) = self.fixed.page else { return };
        let pages = range.start.next_multiple_of(page.get())..page.round_down(range.end);
        if !pages.is_empty() {
            self.held.remove(pages.clone());
            self.written.remove(pages);
        }
    }

    /// The first run of held bytes in `range`.
    fn held_within(&self, range: &Range<usize>) -> Option<Range<usize>> {
        let run = self.held.overlapping(range).next()?;
        Some(run.start.max(range.start)..run.end.min(range.end)).filter(|it| !it.is_empty())
    }

    /// Checks what the device says of itself, and takes its word for its `size`.
    fn observe(&mut self, device: &impl Device) {
        assert_eq!(Fixed::of(device), self.fixed, "the device has moved or changed");
        let (size, prefix) = (device.size(), self.held.get(&0).map_or(0, |run| run.end));
        assert!(size <= self.fixed.capacity, "`size` exceeds the capacity");
        assert!(size >= prefix, "`size` is {size}, although {prefix} bytes are held");
        self.hold(0..size);
    }

    fn compare(&self, device: &impl Device, range: Range<usize>) {
        for run in self.written.overlapping(&range) {
            let run = run.start.max(range.start)..run.end.min(range.end);
            if run.is_empty() {
                continue;
            }
            let mut found = vec![0; run.len()];
            // SAFETY: what was written is still held.
            unsafe { device.read(run.start, &mut found, None) }.unwrap();
            assert!(found == self.bytes[run.clone()], "the bytes {run:?} are not as written");
        }
    }

    fn step(&mut self, device: &mut impl Device, input: &mut Unstructured) -> Result<()> {
        let (a, b) = (self.offset(input)?, self.offset(input)?);
        let (range, size) = (a.min(b)..a.max(b), device.size());
        match input.int_in_range(0..=10)? {
            0 => {
                if served(device.reserve(a)).is_some() {
                    self.hold(0..a);
                }
            }
            1 => {
                if served(device.commit(range.clone())).is_some() {
                    self.hold(range);
                }
            }
            2 => {
                let too_much = (self.fixed.capacity + 1).max(input.arbitrary()?);
                assert!(served(device.reserve(too_much)).is_none(), "it grew past its capacity");
                assert_eq!(device.size(), size, "a refused `reserve` has changed the size");
            }
            3 => {
                device.trim(a).unwrap();
                self.release(a..self.fixed.capacity);
                let most = self.fixed.page.map_or(size, |page| a.next_multiple_of(page.get()));
                assert!(device.size() <= most, "`trim` has kept whole pages after {a}");
            }
            4 => {
                // SAFETY: the shadow uses none of its whole pages until they are committed again.
                unsafe { device.release(range.clone()) }.unwrap();
                self.release(range);
            }
            5 => self.move_page(device, a, b),
            6 => self.compare(device, range),
            choice => {
                let Some(range) = self.held_within(&range) else { return Ok(()) };
                let (start, len) = (range.start, range.len());
                let bytes =
                    if choice > 8 { pattern(input.arbitrary()?, len) } else { vec![0; len] };
                // SAFETY: the range is held and not empty, and nothing refers to it.
                unsafe {
                    if choice > 8 {
                        device.write(start, &bytes, None).unwrap();
                    } else if choice == 7 || !device.zero_sparingly(range.clone()) {
                        device.write_zeros(start, len, None).unwrap();
                    }
                }
                self.bytes[range.clone()].copy_from_slice(&bytes);
                self.written.insert(range);
            }
        }
        Ok(())
    }

    /// Moves the page at `from` to the place of the one at `to`, if the contract allows that.
    fn move_page(&mut self, device: &impl Device, from: usize, to: usize) {
        let Some(page) = self.fixed.page else { return };
        let [from, to] = [from, to].map(|at| page.round_down(at)..page.round_down(at) + page.get());
        let is_held = self.held_within(&from) == Some(from.clone());
        if !is_held || from == to || to.end > self.bytes.len() || device.first_bundle().is_some() {
            return;
        }
        self.release(to.clone());
        device.synchronize().unwrap();
        // SAFETY: both are whole pages. No work is queued, and `to` is in no bundle, so is released.
        let moved = unsafe {
            device.release(to.clone()).unwrap();
            served(device.move_pages(std::slice::from_ref(&from), std::slice::from_ref(&to)))
        };
        if moved != Some(false) {
            self.release(from);
        }
        if moved == Some(true) {
            self.hold(to);
        }
    }

    /// Takes and drops blocks in any order. Each is aligned, and keeps what was written to it.
    fn use_blocks<O: Writable>(
        &self,
        input: &mut Unstructured,
        alloc: impl Fn(usize, Alignment, bool) -> device_arena::Result<BlockOf<O>>,
    ) -> Result<()> {
        let contents = |block: &BlockOf<O>| {
            let mut bytes = vec![1; block.len()];
            block.copy_to_host(&mut bytes).unwrap();
            bytes
        };
        let check = |(seed, block): (u8, BlockOf<O>)| {
            assert!(contents(&block) == pattern(seed, block.len()), "{block:?} is not as written");
        };
        let mut live = Vec::new();
        for _ in 0..input.int_in_range(0..=30)? {
            if !live.is_empty() && input.ratio(1, 3)? {
                check(live.swap_remove(input.choose_index(live.len())?));
                continue;
            }
            let len = self.offset(input)? >> input.int_in_range(1..=8)?;
            let alignment = Alignment::new(1 << input.int_in_range(0..=13)?).unwrap();
            let (seed, zeroed) = input.arbitrary()?;
            let Some(mut block) = served(alloc(len, alignment, zeroed)) else { continue };
            let alignment = alignment.max(self.fixed.alignment);
            assert!(is_aligned(block.data(), alignment), "{block:?} is not aligned");
            assert!(!zeroed || contents(&block) == vec![0; len], "{block:?} is not zeroed");
            block.copy_from_host(&pattern(seed, len)).unwrap();
            live.push((seed, block));
        }
        live.into_iter().for_each(check);
        Ok(())
    }
}

/// `None` for a lack of memory, which is the one error that a device may give here.
#[track_caller]
fn served<T>(result: device_arena::Result<T>) -> Option<T> {
    if let Err(error) = &result {
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    }
    result.ok()
}

fn is_aligned(data: Data, alignment: Alignment) -> bool {
    match data {
        Data::Buffer { offset, .. } => alignment.is_aligned(offset),
        _ => data.address().is_none_or(|address| alignment.is_aligned(address as usize)),
    }
}

/// Bytes that are never 0, and repeat at no power of two.
fn pattern(seed: u8, len: usize) -> Vec<u8> {
    let mut period: Vec<u8> = (1..=251).collect();
    period.rotate_left(usize::from(seed) % 251);
    let mut bytes = period.repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}
