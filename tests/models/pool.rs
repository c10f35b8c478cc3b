//! Pool operations against a shadow map of the live ranges.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use arbitrary::{Result, Unstructured};
use device_arena::{
    Alignment, Block, CpuDevice, Device, ErrorKind, GrowableBlock, Pool, PoolBlock, WrappedDevice,
};

const IDLE: Duration = Duration::from_millis(2);

enum Live {
    Plain(PoolBlock),
    Growable(GrowableBlock),
}

impl Live {
    fn block(&mut self) -> Block<'_> {
        match self {
            Self::Plain(block) => block.view_mut(),
            Self::Growable(block) => block.view_mut(),
        }
    }

    fn reach(&self) -> usize {
        match self {
            Self::Plain(block) => block.len(),
            Self::Growable(block) => block.max_len(),
        }
    }
}

struct Shadow {
    pool: Pool,
    limit: usize,
    /// With `trim_after`, free pages may be on their way out at any moment.
    timed: bool,
    /// How often the hook was called.
    refusals: Arc<AtomicUsize>,
    /// By offset. Each block is filled with its mark.
    live: BTreeMap<usize, (u8, Live)>,
}

impl Shadow {
    fn touched(&mut self, page: usize) -> usize {
        let blocks = self.live.iter_mut().map(|(&at, (_, live))| (at, live.block().len()));
        let pages = blocks
            .filter(|&(_, len)| len > 0)
            .flat_map(|(at, len)| at / page..(at + len).div_ceil(page));
        pages.collect::<BTreeSet<_>>().len() * page
    }

    /// The promise: a refusal means that the request really does not fit.
    fn check_refusal(&mut self, len: usize, alignment: usize) {
        let device = self.pool.device();
        if let Some(page) = device.page_size().map(Alignment::get) {
            return assert!(self.touched(page) + len.next_multiple_of(page) > self.limit);
        }
        let (base, unit) = (device.data().address().unwrap() as usize, device.alignment().get());
        let ends =
            self.live.iter().map(|(at, (_, live))| (at + live.reach()).next_multiple_of(unit));
        let starts = self.live.keys().copied().chain([self.limit.min(device.capacity())]);
        for (from, to) in [0].into_iter().chain(ends).zip(starts) {
            assert!(
                (base + from).next_multiple_of(alignment) - base + len > to,
                "{len} fits in {from}..{to}"
            );
        }
    }

    fn admit(&mut self, mut new: Live, alignment: usize, mark: u8) {
        let (reach, mut block) = (new.reach(), new.block());
        let at = block.offset();
        assert!(block.data().address().unwrap().is_multiple_of(alignment as u64));
        block.as_mut_slice().unwrap().fill(mark);
        if reach > 0 {
            assert!(at + reach <= self.pool.device().capacity());
            let below = self.live.range(..at + reach).next_back();
            assert!(below.is_none_or(|(start, (_, other))| start + other.reach() <= at));
            self.live.insert(at, (mark, new));
        }
    }

    fn remove(&mut self, at: usize) -> (u8, Live) {
        let (mark, mut live) = self.live.remove(&at).unwrap();
        let block = live.block();
        assert!(block.as_slice().unwrap() == vec![mark; block.len()]);
        (mark, live)
    }

    fn move_limit(&mut self, limit: usize) {
        let needed = match self.pool.device().page_size() {
            Some(page) => self.touched(page.get()),
            None => self.live.last_key_value().map_or(0, |(at, (_, live))| at + live.reach()),
        };
        match self.pool.set_limit(limit) {
            Ok(()) => self.limit = limit,
            // Without pages, the padding of the last block may count.
            Err(_) => assert!(self.pool.device().alignment().round_up(needed).unwrap() > limit),
        }
        assert!(needed <= self.limit && self.pool.limit() == Some(self.limit));
    }

    fn step(&mut self, input: &mut Unstructured) -> Result<()> {
        let len = input.int_in_range(0..=60_000)? >> input.int_in_range(0..=8)?;
        let (mark, unit) = (input.int_in_range(1..=255u8)?, self.pool.device().alignment().get());
        let page = self.pool.device().page_size().map(Alignment::get);
        let (hooked, held_peak) = (self.refusals.load(Relaxed), self.pool.stats().held_peak());
        let chosen = self.live.keys().nth(input.int_in_range(0..=self.live.len())?).copied();
        if self.timed && mark.is_multiple_of(16) {
            std::thread::sleep(IDLE);
        }
        match (input.int_in_range(0..=18)?, chosen) {
            (0..=4, Some(at)) => drop(self.remove(at)),
            (5..=7, Some(at)) => {
                let (mark, mut live) = self.remove(at);
                let mut refused = 0;
                if let Live::Growable(block) = &mut live {
                    let (before, len) = (block.len(), len.min(block.max_len()));
                    if block.resize(len).is_err() {
                        refused = len.next_multiple_of(page.unwrap())
                            - before.next_multiple_of(page.unwrap());
                    }
                    let kept = before.min(block.len());
                    assert!(
                        block.offset() == at
                            && block.as_slice().unwrap()[..kept] == vec![mark; kept]
                    );
                    assert_eq!(block.len() == before, refused > 0 || len == before);
                }
                self.admit(live, unit, mark);
                if refused > 0 {
                    self.check_refusal(refused, unit);
                }
            }
            (8, _) => {
                let (keep, before) = (len * usize::from(mark % 2), self.pool.stats().held_bytes());
                self.pool.trim_to(keep).unwrap();
                let expected = page.map_or(before, |page| {
                    self.touched(page).max(keep.next_multiple_of(page).min(before))
                });
                assert!(self.timed || self.pool.stats().held_bytes() == expected);
            }
            (9, _) => match self.pool.growable(len) {
                Ok(block) => self.admit(Live::Growable(block), unit, mark),
                Err(_) => self.check_refusal(len, unit),
            },
            (10, _) => assert!(self.pool.alloc(input.arbitrary::<usize>()? | 1 << 40).is_err()),
            (16, _) => self.move_limit(input.int_in_range(0..=200_000)?),
            (17, _) => {
                let available = self.pool.available();
                if let Some(page) = page {
                    let room = (self.limit - self.touched(page)) / page * page;
                    assert!(available == room || (self.timed && available < room));
                }
                drop(self.pool.alloc(available).unwrap());
            }
            (18, _) => {
                let start = input.int_in_range(0..=200_000)?;
                if let Err(error) = self.pool.device().commit(start..start + len) {
                    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
                }
            }
            (choice, _) => {
                let alignment =
                    if choice == 11 { unit.max(1 << input.int_in_range(0..=15)?) } else { unit };
                let request = self.pool.request().alignment(Alignment::new(alignment).unwrap());
                match if alignment == unit { self.pool.alloc(len) } else { request.alloc(len) } {
                    Ok(block) => {
                        assert_eq!(block.len(), len);
                        self.admit(Live::Plain(block), alignment, mark);
                    }
                    Err(error) => {
                        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
                        assert_eq!(error.requested(), Some(len));
                        assert_eq!(self.refusals.load(Relaxed), hooked + 1);
                        self.check_refusal(len, alignment);
                    }
                }
            }
        }
        let stats = self.pool.stats();
        let live: usize = self.live.values_mut().map(|(_, live)| live.block().len()).sum();
        assert_eq!((stats.live_bytes(), stats.live_blocks()), (live, self.live.len()));
        assert!(live <= stats.held_bytes() && stats.held_bytes() <= self.limit);
        assert!(stats.held_peak() <= held_peak.max(self.limit));
        self.pool.check();
        Ok(())
    }
}

pub fn check(input: &mut Unstructured) -> Result<()> {
    let alignment = Alignment::new(1 << input.int_in_range(0..=10)?).unwrap();
    let limit = input.int_in_range(0..=200_000)?;
    let device: Box<dyn Device> = match input.ratio(2, 3)? {
        true => {
            Box::new(CpuDevice::builder().capacity(1 << 26).alignment(alignment).build().unwrap())
        }
        false => Box::new(WrappedDevice::from_vec(vec![0; 150_001]).with_alignment(alignment)),
    };
    let (builder, timed) = (Pool::builder(device).limit(limit), input.int_in_range(0..=15)? == 15);
    let pool = if timed { builder.trim_after(IDLE) } else { builder }.build().unwrap();
    let refusals = Arc::new(AtomicUsize::new(0));
    let counter = refusals.clone();
    // Having freed nothing, it is not called twice for one request, whatever it says.
    pool.on_out_of_memory(move |_| counter.fetch_add(1, Relaxed).is_multiple_of(2));
    let mut shadow = Shadow { pool, limit, timed, refusals, live: BTreeMap::new() };
    for _ in 0..(input.len() / 8).min(400) {
        shadow.step(input)?;
    }
    while let Some(&at) = shadow.live.keys().next() {
        shadow.remove(at);
    }
    // Everything has merged again.
    let (device, limit) = (shadow.pool.device(), shadow.limit);
    let all =
        device.page_size().map_or(limit.min(device.capacity()), |page| page.round_down(limit));
    assert_eq!(shadow.pool.alloc(all).unwrap().len(), all);
    Ok(())
}
