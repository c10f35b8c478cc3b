//! KV-cache operations against plain lists of tokens.
//!
//! What is stored for a token depends on its name space and on every token and key up to it, as keys
//! and values do, so a block that is shared wrongly shows.

use arbitrary::{Result, Unstructured};
use device_arena::{
    CpuDevice, Device, ErrorKind, KvCache, Pool, PoolBlock, Prompt, Sequence, WrappedDevice,
};

const PLANES: usize = 2;

struct Live {
    sequence: Sequence,
    /// The index of the cache that it is in.
    home: usize,
    tokens: Vec<u32>,
    /// Before each token and after the last, a digest of the name space and the tokens so far.
    digests: Vec<u32>,
    origin: Origin,
    /// The tokens that it has published in the first cache, and not changed since.
    published: usize,
}

/// What a sequence was looked up with.
#[derive(Clone, Copy)]
struct Origin {
    space: usize,
    version: u32,
    /// A position, and its key.
    key: Option<(usize, u8)>,
}

impl Origin {
    fn prompt(self, tokens: &[u32]) -> Prompt<'_> {
        let prompt = Prompt::new(tokens).name_space(["", "other"][self.space]);
        self.key.into_iter().fold(prompt, |prompt, (at, key)| prompt.key(at..at + 3, &[key]))
    }
}

impl Live {
    fn push(&mut self, token: u32) {
        let key = self.origin.key.filter(|(at, _)| *at == self.tokens.len());
        let last = self.digests[self.tokens.len()] ^ key.map_or(0, |(_, key)| 4 << key);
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
            let new = self.sequence.token(0, self.tokens.len()).unwrap().into_slice().unwrap();
            assert!(new.iter().all(|&byte| byte == 0), "new tokens read as zeros");
            self.push(token);
            self.write(self.tokens.len() - 1).unwrap();
        }
        assert_eq!(self.sequence.table(), table, "new tokens are the sequence's alone");
    }

    /// `first` tokens are kept for good.
    fn verify(&self, first: usize) {
        let Self { sequence, tokens, .. } = self;
        assert_eq!(sequence.len(), tokens.len());
        assert!(sequence.token(0, sequence.start().wrapping_sub(1)).is_err());
        let kept = (0..tokens.len()).filter(|&at| at < first || at >= sequence.start());
        let by_block = (0..sequence.table().len()).flat_map(|index| sequence.positions(index));
        assert!(by_block.eq(kept.clone()));
        for position in kept {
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
    /// Two unrelated caches in that pool. Any more are the tiers under the first.
    caches: Vec<KvCache>,
    /// The pools of those tiers, if they are not in that one too.
    lower_pools: Vec<Pool>,
    /// The window of the first cache, and the tokens that all keep for good, in whole blocks.
    window: Option<usize>,
    first: usize,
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
        let cache = &self.caches[home];
        let is_paged = self.pool.device().page_size().is_some();
        let slides = home == 0 && self.window.is_some();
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
        let others = self.caches.iter().enumerate().filter(|(at, _)| *at != home);
        let mut others = others.map(|(_, cache)| cache.stats());
        let exact = is_paged || others.all(|it| it.idle_blocks() + it.spare_blocks() == 0);
        // Nor is what a window is about to forget.
        let exact = exact && !slides;

        let mut batch: Vec<_> =
            chosen.iter_mut().map(|(it, new)| (&mut it.sequence, new.len())).collect();
        let grown = match &mut batch[..] {
            [(sequence, count)] => sequence.grow(*count),
            batch => cache.grow(batch),
        };
        // A lower tier in the same pool can take the pages of the blocks that were counted on.
        let rivals = self.caches.len() > 2 && self.lower_pools.is_empty() && home != 1;
        let excused = if grown.is_ok() { !exact } else { rivals };
        assert!(grown.is_ok() == fits || excused, "{grown:?}, {needed} needed");
        match grown {
            Ok(()) => chosen.iter_mut().for_each(|(live, new)| live.fill(new)),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::OutOfMemory);
                assert!(fits || slides || cache.stats().idle_blocks() == before.idle_blocks());
            }
        }
    }

    /// Looks a prompt up in the first cache, or in the first two at once, and computes the rest.
    fn admit(&mut self, prompt: &[u32], origin: Origin, homes: usize) {
        let (asked, caches) = (origin.prompt(prompt), &self.caches[..homes]);
        let figures = || self.caches.iter().map(KvCache::stats).collect::<Vec<_>>();
        let before = figures();
        let (peeked, room) = (asked.peek_all(caches), caches[0].available_blocks());
        assert_eq!(figures(), before);
        let found =
            if homes == 1 { vec![asked.lookup(&caches[0])] } else { asked.lookup_all(caches) };
        let (len, stats) = (found[0].len(), caches[0].stats());
        assert!(found.iter().all(|it| it.len() == len) && len < prompt.len().max(1));
        // Room counts what other caches would give up, which they do not for a restore.
        let sure = self.caches.len() == 2 || (homes == 1 && room > 100);
        assert!(len == peeked || (len < peeked && !sure), "{len} found, {peeked} peeked");
        assert_eq!(stats.hit_tokens() - before[0].hit_tokens(), len as u64);
        assert!(stats.lower_hit_tokens() <= stats.hit_tokens());
        let needed = self.window.map_or(0, |window| len.saturating_sub(window));
        assert_eq!(found[0].start(), if needed > self.first { needed } else { 0 });

        for (home, sequence) in found.into_iter().enumerate() {
            let digests = vec![2 * origin.version + origin.space as u32];
            let mut live =
                Live { sequence, home, tokens: Vec::new(), digests, origin, published: 0 };
            prompt[..len].iter().for_each(|&token| live.push(token));
            self.live.push(live);
            self.grow(home, &[(self.live.len() - 1, prompt[len..].to_vec())]);
            // If it was refused, it may go on with other tokens.
            let sequence = &mut self.live.last_mut().unwrap().sequence;
            sequence.truncate(sequence.len());
        }
    }

    /// A published prefix is found for as long as its sequence has it, and kernels find its tokens.
    fn verify(&self, live: &Live) {
        live.verify(self.first);
        let (Live { sequence, origin, .. }, cache) = (live, &self.caches[live.home]);
        let block_tokens = cache.block_tokens();
        if live.home == 0 && sequence.start() == 0 && origin.version == self.versions[origin.space]
        {
            let prompt = [&live.tokens[..live.published], &[9]].concat();
            let whole = live.published / block_tokens * block_tokens;
            assert_eq!(origin.prompt(&prompt).peek(cache), whole);
        }
        if cache.null_block().is_none() {
            return;
        }
        let tables = cache.tables(&[(sequence, 0)]).unwrap();
        if let Ok(last) = sequence.token(1, sequence.len().wrapping_sub(1)) {
            let at = tables.lengths[0] as usize - 1;
            let block = tables.padded[at / block_tokens] as usize;
            let offset = block * cache.block_stride() + at % block_tokens * last.len();
            assert!(block < cache.block_count());
            let base = cache.plane(1).unwrap().address().unwrap();
            assert_eq!(last.data().address(), Some(base + offset as u64));
        }
    }

    fn step(&mut self, input: &mut Unstructured) -> Result<()> {
        let at = input.int_in_range(0..=self.live.len().saturating_sub(1))?;
        let (position, space) = (input.int_in_range(0..=40)?, usize::from(input.ratio(1, 4)?));
        match (input.int_in_range(0..=16)?, self.live.get_mut(at)) {
            (0..=2, _) | (_, None) => {
                let key = input.ratio(1, 4)?.then_some((position % 3 * 5, position as u8 % 2));
                let origin = Origin { space, version: self.versions[space], key };
                self.admit(&tokens(input, 30)?, origin, 1 + usize::from(input.ratio(1, 5)?));
            }
            (3 | 4, Some(live)) => {
                let wish = |n| Ok((at + n, tokens(input, 9)?));
                let (home, wishes) = (live.home, (0..1 + position % 3).map(wish));
                self.grow(home, &wishes.collect::<Result<Vec<_>>>()?);
            }
            (5 | 6, Some(live)) => {
                live.sequence.publish(&live.tokens).unwrap();
                live.published = if live.home == 0 && live.sequence.start() == 0 {
                    live.tokens.len()
                } else {
                    0
                };
            }
            (7, Some(live)) => {
                let (tokens, digests) = (live.tokens.clone(), live.digests.clone());
                let twin = Live { sequence: live.sequence.fork(), tokens, digests, ..*live };
                self.live.insert(at, twin);
            }
            (8, Some(live)) => {
                live.sequence.truncate(position);
                live.published = live.published.min(position);
                live.tokens.truncate(position);
                live.digests.truncate(position + 1);
            }
            (9, Some(live)) if position % 2 == 0 => {
                live.sequence.forget_before(position / 2);
                live.published = if live.sequence.start() == 0 { live.published } else { 0 };
            }
            (9, Some(live)) => {
                // Scribbles on a token, which no other sequence may see, and mends it.
                let position = position / 2;
                if let Ok(token) = live.sequence.token_mut(0, position) {
                    token.into_slice().unwrap().fill(0xee);
                    live.published = live.published.min(position);
                    let others = self.live.iter().enumerate().filter(|(other, _)| *other != at);
                    others.for_each(|(_, live)| live.verify(self.first));
                    self.live[at].write(position).unwrap();
                }
            }
            (10, Some(live)) => {
                let home = if live.home == 0 { position % self.caches.len() } else { 0 };
                if live.sequence.move_to(&self.caches[home]).is_ok() {
                    live.home = home;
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
                2 => {
                    let pool = self.lower_pools.get(at % 3).unwrap_or(&self.pool);
                    drop(pool.alloc(pool.available()).unwrap());
                }
                _ => self.others.clear(),
            },
            (12, _) if position % 8 == 0 => {
                // This makes the null block, if there is room for it.
                let cache = &self.caches[at % 2];
                assert_eq!(cache.plane(0).is_ok(), cache.null_block().is_some());
            }
            (12, _) => self.others.extend(self.pool.alloc(1 + position * 500).ok()),
            (13, Some(live)) => drop(live.sequence.deduplicate()),
            _ => drop(self.live.swap_remove(at)),
        }
        self.live.iter().for_each(|live| self.verify(live));
        self.caches.iter().for_each(KvCache::check);
        self.pool.check();
        let in_pool = &self.caches[..self.caches.len() - self.lower_pools.len()];
        let blocks: usize = in_pool.iter().map(|cache| cache.stats().live_blocks()).sum();
        let others: usize = self.others.iter().map(PoolBlock::len).sum();
        let stats = self.pool.stats();
        assert_eq!(stats.live_bytes(), blocks * self.caches[0].block_stride() + others);
        assert!(Some(stats.held_peak()) <= self.pool.limit());
        Ok(())
    }
}

fn cpu() -> CpuDevice {
    CpuDevice::builder().capacity(1 << 28).build().unwrap()
}

pub fn check(input: &mut Unstructured) -> Result<()> {
    let (token_bytes, block_tokens) =
        (2 * input.int_in_range(1..=600)?, input.int_in_range(1..=5)?);
    let limit = input.int_in_range(0..=200_000)?;
    let device: Box<dyn Device> = match input.ratio(2, 3)? {
        true => Box::new(cpu()),
        false => Box::new(WrappedDevice::from_vec(vec![0; 150_001])),
    };
    let pool = Pool::builder(device).limit(limit).build().unwrap();
    let whole = pool.available();
    let first = if input.ratio(1, 4)? { input.int_in_range(1..=6usize)? } else { 0 };
    let window = input.ratio(1, 3)?.then_some(input.int_in_range(1..=12usize)?);
    let builder = |pool: &Pool| {
        let builder = KvCache::builder(pool, 1, token_bytes).more_planes(PLANES - 1, 4);
        builder.block_tokens(block_tokens).keep_first(first)
    };

    // The tiers are built from the lowest up.
    let (mut caches, mut lower_pools, apart) = (Vec::new(), Vec::new(), input.ratio(4, 5)?);
    let above = |pool: &Pool, tiers: &[KvCache]| {
        tiers.first().into_iter().fold(builder(pool), |it, lower| it.spill_to(lower))
    };
    for _ in 0..input.int_in_range(0..=2)? {
        let own = Pool::builder(cpu()).limit(input.int_in_range(0..=100_000)?).build().unwrap();
        caches.insert(0, above(if apart { &own } else { &pool }, &caches).build().unwrap());
        lower_pools.extend(apart.then_some(own));
    }
    let top = window.into_iter().fold(above(&pool, &caches), |it, window| it.window(window));
    caches.splice(0..0, [top, builder(&pool)].map(|builder| builder.build().unwrap()));

    let whole_blocks = |tokens: usize| tokens.next_multiple_of(block_tokens);
    let (window, first) = (window.map(whole_blocks), whole_blocks(first));
    let (versions, live, others) = Default::default();
    let mut shadow = Shadow { pool, caches, lower_pools, window, first, versions, live, others };
    for _ in 0..(input.len() / 8).min(200) {
        shadow.step(input)?;
    }

    // No page has leaked, whether the caches are still there or not.
    let Shadow { pool, caches, live, others, .. } = shadow;
    drop((live, others));
    let has_null_block = caches.iter().any(|cache| cache.null_block().is_some());
    let kept = (input.arbitrary::<bool>()? && !has_null_block).then_some(caches);
    drop(pool.alloc(whole).unwrap());
    pool.trim().unwrap();
    pool.check();
    assert!(pool.device().page_size().is_none() || pool.stats().held_bytes() == 0 || whole == 0);
    drop(kept);
    Ok(())
}
