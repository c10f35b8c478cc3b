//! A family of pools with blocks, growable blocks and KV caches, against sums that are made afresh
//! from what is live.

use std::collections::BTreeSet;
use std::ops::Range;

use arbitrary::{Result, Unstructured};
use device_arena::{
    Block, BlockView, CpuDevice, Device, ErrorKind, GrowableBlock, KvCache, Pool, PoolBlock,
    Sequence, WrappedDevice,
};

const ROOT: usize = 0;
/// No limit is higher, unless it is lifted.
const MOST: usize = 256 << 10;

struct Member {
    parent: Option<usize>,
    /// `None` once it is dropped. Its blocks, caches and children live on.
    handle: Option<Pool>,
    limit: usize,
    reserved: usize,
}

enum Memory {
    Plain(PoolBlock),
    Growable(GrowableBlock),
    /// With the number of its cache.
    Sequence(Sequence, usize),
}

/// Memory that is filled with its mark.
struct Live {
    pool: usize,
    mark: u8,
    memory: Memory,
}

impl Live {
    fn blocks(&self) -> Vec<BlockView<'_>> {
        match &self.memory {
            Memory::Plain(block) => vec![block.view()],
            Memory::Growable(block) => vec![block.view()],
            Memory::Sequence(it, _) => (0..it.len()).map(|at| it.block(0, at).unwrap()).collect(),
        }
    }

    fn assert_intact(&self) {
        for block in self.blocks() {
            assert!(block.as_slice().unwrap() == vec![self.mark; block.len()]);
        }
    }
}

fn fill(mut block: Block<'_>, mark: u8) {
    block.as_mut_slice().unwrap().fill(mark);
}

struct Family {
    members: Vec<Member>,
    live: Vec<Live>,
    /// Each with its pool. A block holds one token.
    caches: Vec<Option<(usize, KvCache)>>,
    /// What counts whole against a limit: a page, or else the alignment.
    unit: usize,
    paged: bool,
}

impl Family {
    fn lineage(&self, pool: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(pool), |&pool| self.members[pool].parent)
    }

    fn children(&self, pool: usize) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(move |&child| self.members[child].parent == Some(pool))
    }

    /// Whether anything keeps a `Pool` of it, and so its reservation.
    fn is_open(&self, pool: usize) -> bool {
        let is_sequence = |live: &&Live| matches!(live.memory, Memory::Sequence(..));
        self.members[pool].handle.is_some()
            || self.caches.iter().flatten().any(|(own, _)| *own == pool)
            || self.live.iter().filter(is_sequence).any(|live| live.pool == pool)
            || self.children(pool).any(|child| self.is_open(child))
    }

    /// The start and the length of each live block of the `wanted` pools. Sequences share some.
    fn blocks(&self, wanted: impl Fn(usize) -> bool) -> BTreeSet<(usize, usize)> {
        let blocks = self.live.iter().filter(|live| wanted(live.pool)).flat_map(Live::blocks);
        blocks.map(|block| (block.offset(), block.len())).collect()
    }

    /// The bytes of the units that a pool's own blocks touch.
    fn touched(&self, pool: usize) -> usize {
        let reaches = |live: &Live| match &live.memory {
            Memory::Growable(block) if !self.paged => vec![(block.offset(), block.max_len())],
            _ => live.blocks().iter().map(|block| (block.offset(), block.len())).collect(),
        };
        let units = |(at, len): (usize, usize)| -> Range<usize> {
            at / self.unit..(at + len).div_ceil(self.unit)
        };
        let own = self.live.iter().filter(|live| live.pool == pool).flat_map(reaches);
        own.flat_map(units).collect::<BTreeSet<_>>().len() * self.unit
    }

    /// What counts against a pool's limit, if `asker` gets `more`.
    fn claim(&self, pool: usize, (asker, more): (usize, usize)) -> usize {
        let cost = |child: usize| {
            let reserved = self.members[child].reserved * usize::from(self.is_open(child));
            self.claim(child, (asker, more)).max(reserved)
        };
        let own = self.touched(pool) + if pool == asker { more } else { 0 };
        own + self.children(pool).map(cost).sum::<usize>()
    }

    fn fits(&self, asker: usize, more: usize) -> bool {
        self.lineage(asker).all(|pool| self.claim(pool, (asker, more)) <= self.members[pool].limit)
    }

    /// With pages, a refusal means that the request really does not fit.
    fn check_refusal(&self, error: &device_arena::Error, pool: usize, len: usize) {
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert!(!self.paged || !self.fits(pool, len.next_multiple_of(self.unit)), "{error}");
    }

    fn add_child(&mut self, (parent, handle): (usize, &Pool), limit: usize, reserve: usize) {
        let reserved = reserve.next_multiple_of(self.unit).min(limit).max(reserve);
        let fits = reserved <= limit && self.fits(parent, reserved);
        let handle = handle.child().limit(limit).reserve(reserve).build();
        assert_eq!(handle.is_ok(), fits, "{handle:?}");
        if fits {
            let (parent, handle) = (Some(parent), handle.ok());
            self.members.push(Member { parent, handle, limit, reserved });
        }
    }

    fn move_limit(&mut self, (pool, handle): (usize, &Pool), limit: usize) {
        let fits = self.claim(pool, (pool, 0)) <= limit;
        let moved = handle.set_limit(limit).is_ok();
        // Without pages, the root's limit is an offset that blocks may lie beyond.
        assert!(moved == fits || (fits && pool == ROOT && !self.paged));
        if moved {
            let member = &mut self.members[pool];
            (member.limit, member.reserved) = (limit, member.reserved.min(limit));
        }
    }

    fn resize(&mut self, at: usize, len: usize) {
        let Live { pool, mark, memory: Memory::Growable(block) } = &mut self.live[at] else {
            return;
        };
        let (pool, before, len) = (*pool, block.len(), len.min(block.max_len()));
        match block.resize(len) {
            Ok(()) => fill(block.view_mut().narrow(before.min(len)..len).unwrap(), *mark),
            Err(error) => {
                self.check_refusal(&error, pool, len - before.next_multiple_of(self.unit))
            }
        }
    }

    /// Serves a prompt whose tokens all equal `mark`, and leaves it cached.
    fn add_sequence(&mut self, number: usize, mark: u8, tokens: usize) {
        let Some((pool, cache)) = self.caches[number].clone() else { return };
        let prompt = vec![u32::from(mark); tokens];
        let mut sequence = cache.lookup(&prompt);
        let (found, room) = (sequence.len(), sequence.room());
        let grown = sequence.grow(tokens - found);
        // Without pages, `room` leaves out what other caches could give up.
        let is_exact = self.paged || tokens - found <= room;
        assert!(!is_exact || grown.is_ok() == (tokens - found <= room), "{grown:?}, room {room}");
        if grown.is_ok() {
            (found..tokens).for_each(|at| fill(sequence.block_mut(0, at).unwrap(), mark));
            sequence.publish(&prompt).unwrap();
        }
        self.live.push(Live { pool, mark, memory: Memory::Sequence(sequence, number) });
        if let Err(error) = grown {
            let worst = cache.block_stride().next_multiple_of(self.unit) + self.unit;
            self.check_refusal(&error, pool, (tokens - found) * worst);
        }
    }

    fn drop_cache(&mut self, number: usize, with_sequences: bool) {
        self.caches[number] = None;
        let is_its = |live: &Live| matches!(live.memory, Memory::Sequence(_, own) if own == number);
        self.live.retain(|live| !(with_sequences && is_its(live)));
    }

    fn step(&mut self, input: &mut Unstructured) -> Result<()> {
        let open = (0..self.members.len()).filter(|&pool| self.members[pool].handle.is_some());
        let open: Vec<_> = open.collect();
        let pool = *input.choose(&open)?;
        let handle = self.members[pool].handle.clone().unwrap();
        let len = (input.int_in_range(0..=80_000)? >> input.int_in_range(0..=5)?).max(1);
        let (mark, limit) = (input.int_in_range(1..=255u8)?, input.int_in_range(0..=MOST)?);
        // Without pages, a limit's last unit counts whole.
        let limit = if self.paged { limit } else { limit / self.unit * self.unit };
        let chosen = input.choose_index(self.live.len()).ok();
        let cache = input.choose_index(self.caches.len()).ok();
        match (input.int_in_range(0..=27)?, chosen, cache) {
            (0..=6, Some(at), _) => self.live.swap_remove(at).assert_intact(),
            (7..=9, Some(at), _) => self.resize(at, len),
            (10..=13, _, Some(number)) => self.add_sequence(number, 1 + mark % 3, 1 + len % 8),
            (14, _, Some(number)) if self.caches[number].is_some() && mark < 100 => {
                self.drop_cache(number, mark.is_multiple_of(2));
            }
            (14, ..) if self.caches.len() < 12 => {
                let builder = KvCache::builder(&handle, 1, (len / 8).next_multiple_of(256) + 256);
                let new = Some((pool, builder.block_tokens(1).max_blocks(400).build().unwrap()));
                self.caches.push(new);
            }
            (15..=16, ..) if open.len() < 6 => {
                let limit = if mark.is_multiple_of(3) { usize::MAX } else { limit };
                self.add_child((pool, &handle), limit, len * usize::from(mark % 2));
            }
            // The root too, as long as another handle is left.
            (17, ..) if open.len() > 1 && (pool != ROOT || mark < 30) => {
                self.members[pool].handle = None;
            }
            (18, ..) if pool == ROOT => self.move_limit((pool, &handle), limit / 256 * 256),
            (18, ..) => self.move_limit((pool, &handle), limit),
            (19, ..) if mark < 60 => {
                handle.release_reservation();
                self.members[pool].reserved = 0;
            }
            (19, ..) => handle.trim_to(len * usize::from(mark % 2)).unwrap(),
            (20, ..) => {
                let available = handle.available();
                assert!(self.fits(pool, available));
                assert!(!self.paged || !self.fits(pool, available + self.unit));
                drop(handle.alloc(available).unwrap());
            }
            (21..=22, ..) => match handle.growable(len) {
                Ok(block) => self.live.push(Live { pool, mark, memory: Memory::Growable(block) }),
                Err(error) => assert!(!self.paged, "{error}"),
            },
            _ => match handle.alloc(len) {
                Ok(mut block) => {
                    fill(block.view_mut(), mark);
                    self.live.push(Live { pool, mark, memory: Memory::Plain(block) });
                }
                Err(error) => self.check_refusal(&error, pool, len),
            },
        }
        handle.check();
        drop(handle);
        self.check_figures();
        Ok(())
    }

    fn check_figures(&self) {
        let blocks: Vec<_> = self.blocks(|_| true).into_iter().filter(|it| it.1 > 0).collect();
        assert!(blocks.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0), "an overlap");
        for (pool, Member { handle, limit, .. }) in self.members.iter().enumerate() {
            let Some(stats) = handle.as_ref().map(Pool::stats) else { continue };
            let blocks = self.blocks(|own| self.lineage(own).any(|it| it == pool));
            let bytes = blocks.iter().map(|(_, len)| len).sum();
            assert_eq!((stats.live_bytes(), stats.live_blocks()), (bytes, blocks.len()));
            assert!(bytes <= stats.live_peak() && stats.held_bytes() <= stats.held_peak());
            assert!(bytes <= stats.held_bytes() && stats.held_bytes() <= *limit);
            assert!(self.fits(pool, 0));
        }
    }
}

pub fn check(input: &mut Unstructured) -> Result<()> {
    let device: Box<dyn Device> = match input.ratio(2, 3)? {
        true => Box::new(CpuDevice::builder().capacity(1 << 28).build().unwrap()),
        false => Box::new(WrappedDevice::from_vec(vec![0; MOST + 256])),
    };
    let (page, alignment) = (device.page_size(), device.alignment());
    let root = Pool::builder(device).limit(MOST).build().unwrap();
    let mut family = Family {
        members: vec![Member { parent: None, handle: Some(root), limit: MOST, reserved: 0 }],
        live: Vec::new(),
        caches: Vec::new(),
        unit: page.unwrap_or(alignment).get(),
        paged: page.is_some(),
    };
    for _ in 0..(input.len() / 12).min(250) {
        family.step(input)?;
    }

    // Blocks outlive every handle but the root's, and then all of its room is back.
    let Family { mut members, live, caches, unit, .. } = family;
    drop((caches, members.split_off(1)));
    live.into_iter().for_each(|live| live.assert_intact());
    if let Member { handle: Some(root), limit, .. } = &members[ROOT] {
        drop(root.alloc(limit / unit * unit).unwrap());
        root.check();
    }
    Ok(())
}
