//! KV-cache operations against plain lists of tokens.
//!
//! What is stored for a token depends on its name space and on every token up to it, as keys and
//! values do, so a block that is shared wrongly shows.

use arbitrary::{Result, Unstructured};
use device_arena::{
    CpuDevice, Device, ErrorKind, KvCache, Pool, PoolBlock, Sequence, WrappedDevice,
};

const PLANES: usize = 2;

struct Live {
    sequence: Sequence,
    /// The index of the cache that it is in.
    home: usize,
    tokens: Vec<u32>,
    /// Before each token and after the last, a digest of the name space and the tokens so far.
    digests: Vec<u32>,
}

impl Live {
    fn push(&mut self, token: u32) {
        let last = self.digests[self.tokens.len()];
        self.digests.push((last ^ token).wrapping_mul(0x9e37_79b1).rotate_left(13).wrapping_add(1));
        self.tokens.push(token);
    }

    fn mark(&self, plane: usize, position: usize) -> [u8; 2] {
        ((self.digests[position + 1] >> (16 * plane)) as u16).to_le_bytes()
    }

    fn write(&mut self, position: usize) -> device_arena::Result<()> {
        for plane in 0..PLANES {
            let mark = self.mark(plane, position);
            let bytes = self.sequence.token_mut(plane, position)?.into_slice()?;
            bytes.chunks_mut(2).for_each(|pair| pair.copy_from_slice(&mark));
        }
        Ok(())
    }

    /// Writes the tokens that the sequence has just grown by.
    fn fill(&mut self, tokens: &[u32]) {
        let table = self.sequence.table().to_vec();
        for &token in tokens {
            self.push(token);
            self.write(self.tokens.len() - 1).unwrap();
        }
        assert_eq!(self.sequence.table(), table, "new tokens are the sequence's alone");
    }

    fn verify(&self) {
        let Self { sequence, tokens, .. } = self;
        assert_eq!(sequence.len(), tokens.len());
        assert!(sequence.token(0, sequence.start().wrapping_sub(1)).is_err());
        for position in sequence.start()..tokens.len() {
            for plane in 0..PLANES {
                let bytes = sequence.token(plane, position).unwrap().into_slice().unwrap();
                let ends = [&bytes[..2], &bytes[bytes.len() - 2..]];
                assert_eq!(ends, [self.mark(plane, position); 2]);
            }
        }
    }
}

struct Shadow {
    pool: Pool,
    /// Two caches in the one pool.
    caches: [KvCache; 2],
    /// How often each name space has been cleared.
    versions: [u32; 2],
    live: Vec<Live>,
    others: Vec<PoolBlock>,
}

/// Few different tokens, so that prefixes are often shared.
fn tokens(input: &mut Unstructured, most: usize) -> Result<Vec<u32>> {
    let (len, odd) = (input.int_in_range(0..=most)?, input.int_in_range(0..=most)?);
    Ok((0..len).map(|at| u32::from(at == odd)).collect())
}

impl Shadow {
    /// Grows some sequences of one cache, which works exactly if the cache has said so.
    fn grow(&mut self, home: usize, wishes: &[(usize, Vec<u32>)]) {
        let (cache, is_paged) = (&self.caches[home], self.pool.device().page_size().is_some());
        let wish = |at| wishes.iter().find(|wish| wish.0 == at).map(|wish| &wish.1);
        let chosen = self.live.iter_mut().enumerate().filter(|(_, live)| live.home == home);
        let mut chosen: Vec<_> = chosen.filter_map(|(at, live)| Some((live, wish(at)?))).collect();
        let asked: Vec<_> = chosen.iter().map(|(live, new)| (&live.sequence, new.len())).collect();
        let (needed, before) = (cache.blocks_needed(&asked).unwrap(), cache.stats());
        let fits = needed <= cache.available_blocks();
        if let [(sequence, count)] = asked[..] {
            assert_eq!(count <= sequence.room(), fits);
        }
        // Without pages, what another cache could give up is not counted.
        let other = self.caches[1 - home].stats();
        let exact = is_paged || other.idle_blocks() + other.spare_blocks() == 0;

        let mut batch: Vec<_> =
            chosen.iter_mut().map(|(it, new)| (&mut it.sequence, new.len())).collect();
        let grown = match &mut batch[..] {
            [(sequence, count)] => sequence.grow(*count),
            batch => cache.grow(batch),
        };
        assert!(grown.is_ok() == fits || (grown.is_ok() && !exact), "{grown:?}, {needed} needed");
        match grown {
            Ok(()) => chosen.iter_mut().for_each(|(live, new)| live.fill(new)),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::OutOfMemory);
                assert_eq!(cache.stats().idle_blocks(), before.idle_blocks());
            }
        }
    }

    fn step(&mut self, input: &mut Unstructured) -> Result<()> {
        let at = input.int_in_range(0..=self.live.len().saturating_sub(1))?;
        let (position, space) = (input.int_in_range(0..=40)?, usize::from(input.ratio(1, 4)?));
        match (input.int_in_range(0..=15)?, self.live.get_mut(at)) {
            (0..=2, _) | (_, None) => {
                let prompt = tokens(input, 30)?;
                let sequence = self.caches[0].lookup_in(["", "other"][space], &prompt);
                let (found, rest) = prompt.split_at(sequence.len());
                assert!(prompt.is_empty() || !rest.is_empty());
                let digests = vec![2 * self.versions[space] + space as u32];
                let mut live = Live { sequence, home: 0, tokens: Vec::new(), digests };
                found.iter().for_each(|&token| live.push(token));
                self.live.push(live);
                self.grow(0, &[(self.live.len() - 1, rest.to_vec())]);
            }
            (3 | 4, Some(live)) => {
                let wish = |n| Ok((at + n, tokens(input, 9)?));
                let (home, wishes) = (live.home, (0..1 + position % 3).map(wish));
                self.grow(home, &wishes.collect::<Result<Vec<_>>>()?);
            }
            (5 | 6, Some(live)) => live.sequence.publish(&live.tokens).unwrap(),
            (7, Some(Live { sequence, home, tokens, digests })) => {
                let (tokens, digests) = (tokens.clone(), digests.clone());
                let twin = Live { sequence: sequence.fork(), home: *home, tokens, digests };
                self.live.insert(at, twin);
            }
            (8, Some(live)) => {
                live.sequence.truncate(position);
                live.tokens.truncate(position);
                live.digests.truncate(position + 1);
            }
            (9, Some(live)) if position % 2 == 0 => live.sequence.forget_before(position / 2),
            (9, Some(live)) => {
                // Scribbles on a token, which no other sequence may see, and mends it.
                let position = position / 2;
                if let Ok(token) = live.sequence.token_mut(0, position) {
                    token.into_slice().unwrap().fill(0xee);
                    let others = self.live.iter().enumerate().filter(|(other, _)| *other != at);
                    others.for_each(|(_, live)| live.verify());
                    self.live[at].write(position).unwrap();
                }
            }
            (10, Some(live)) => {
                if live.sequence.move_to(&self.caches[1 - live.home]).is_ok() {
                    live.home = 1 - live.home;
                }
            }
            (11, _) => match position % 4 {
                0 => {
                    self.caches.iter().for_each(|it| it.clear_name_space(["", "other"][space]));
                    self.versions[space] += 1;
                }
                1 => {
                    let idle = self.caches[0].stats().idle_blocks();
                    self.pool.trim().unwrap();
                    let stats = self.caches[0].stats();
                    assert_eq!((stats.idle_blocks(), stats.spare_blocks()), (idle, 0));
                }
                2 => drop(self.pool.alloc(self.pool.available()).unwrap()),
                _ => self.others.clear(),
            },
            (12, _) => self.others.extend(self.pool.alloc(1 + position * 500).ok()),
            _ => drop(self.live.swap_remove(at)),
        }
        self.live.iter().for_each(Live::verify);
        self.caches.iter().for_each(KvCache::check);
        self.pool.check();
        let blocks: usize = self.caches.iter().map(|cache| cache.stats().live_blocks()).sum();
        let others: usize = self.others.iter().map(PoolBlock::len).sum();
        let stats = self.pool.stats();
        assert_eq!(stats.live_bytes(), blocks * self.caches[0].block_stride() + others);
        assert!(Some(stats.held_peak()) <= self.pool.limit());
        Ok(())
    }
}

pub fn check(input: &mut Unstructured) -> Result<()> {
    let (token_bytes, block_tokens) =
        (2 * input.int_in_range(1..=600)?, input.int_in_range(1..=5)?);
    let limit = input.int_in_range(0..=200_000)?;
    let device: Box<dyn Device> = match input.ratio(2, 3)? {
        true => Box::new(CpuDevice::builder().capacity(1 << 28).build().unwrap()),
        false => Box::new(WrappedDevice::from_vec(vec![0; 150_001])),
    };
    let pool = Pool::builder(device).limit(limit).build().unwrap();
    let whole = pool.available();
    let open = |()| KvCache::builder(&pool, PLANES, token_bytes).block_tokens(block_tokens).build();
    let caches = [(); 2].map(open).map(|cache| cache.unwrap());
    let mut shadow =
        Shadow { pool, caches, versions: [0; 2], live: Vec::new(), others: Vec::new() };
    for _ in 0..(input.len() / 8).min(200) {
        shadow.step(input)?;
    }

    // No page has leaked, whether the caches are still there or not.
    let Shadow { pool, caches, live, others, .. } = shadow;
    drop((live, others));
    let kept = input.arbitrary::<bool>()?.then_some(caches);
    drop(pool.alloc(whole).unwrap());
    pool.trim().unwrap();
    pool.check();
    assert!(pool.device().page_size().is_none() || pool.stats().held_bytes() == 0 || whole == 0);
    drop(kept);
    Ok(())
}
