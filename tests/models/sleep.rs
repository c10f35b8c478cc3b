//! A family of pools that sleep and wake at random, at a limit that makes pages move, with blocks,
//! growable blocks and admitted sequences whose every byte is known.

use arbitrary::{Result, Unstructured};
use device_arena::{
    BlockView, CpuDevice, ErrorKind, GrowableBlock, KvCache, Pool, PoolBlock, Sequence,
};

const LIMIT: usize = 512 << 10;
/// Each pool's parent. The root is its own.
const PARENTS: [usize; 5] = [0, 0, 0, 1, 3];

enum Memory {
    Plain(PoolBlock),
    Growable(GrowableBlock),
    Admitted { sequence: Sequence, _request: Pool },
}

/// Memory that is filled with its mark.
struct Live {
    pool: usize,
    mark: u8,
    memory: Memory,
}

impl Live {
    fn blocks(&self) -> device_arena::Result<Vec<BlockView<'_>>> {
        match &self.memory {
            Memory::Plain(block) => Ok(vec![block.view()]),
            Memory::Growable(block) => Ok(vec![block.view()]),
            Memory::Admitted { sequence, .. } => {
                (0..sequence.len()).map(|at| sequence.block(0, at)).collect()
            }
        }
    }

    fn check(&self, is_asleep: bool) {
        let is_intact = self.blocks().and_then(|blocks| {
            let each = blocks.iter().map(|it| Ok(it.as_slice()? == vec![self.mark; it.len()]));
            each.collect::<device_arena::Result<Vec<_>>>()
        });
        match is_intact {
            Ok(each) => assert!(!is_asleep && !each.contains(&false)),
            Err(error) => assert!(is_asleep && error.kind() == ErrorKind::Asleep, "{error}"),
        }
    }
}

struct Family {
    pools: Vec<Pool>,
    caches: Vec<KvCache>,
    /// For each sleeping pool, the number of the call that put it to sleep, and whether that discarded.
    naps: [Option<(usize, bool)>; PARENTS.len()],
    live: Vec<Live>,
    /// A roomy pool to sleep in, and one that is soon full.
    targets: [Pool; 2],
}

fn within(top: usize) -> impl Iterator<Item = usize> {
    let lineage = |pool| std::iter::successors(Some(pool), |&it| (it > 0).then(|| PARENTS[it]));
    (0..PARENTS.len()).filter(move |&pool| lineage(pool).any(|it| it == top))
}

impl Family {
    fn add(&mut self, pool: usize, mark: u8, made: device_arena::Result<Memory>) {
        match made {
            Ok(memory) => self.live.push(Live { pool, mark, memory }),
            Err(error) if self.naps[pool].is_some() => assert_eq!(error.kind(), ErrorKind::Asleep),
            Err(error) => assert_eq!(error.kind(), ErrorKind::OutOfMemory),
        }
    }

    fn admit(&self, pool: usize, mark: u8, tokens: usize) -> device_arena::Result<Memory> {
        let prompt = vec![u32::from(mark); tokens];
        let admission = self.caches[pool].admit(&prompt, tokens + 2).reserve(4096);
        let (_request, mut sequence) = admission.build()?;
        let found = sequence.len();
        sequence.grow(tokens - found).expect("it was admitted");
        for at in found..tokens {
            sequence.block_mut(0, at)?.as_mut_slice()?.fill(mark);
        }
        sequence.publish(&prompt)?;
        Ok(Memory::Admitted { sequence, _request })
    }

    /// With no `target`, it discards.
    fn sleep(&mut self, top: usize, target: Option<usize>, number: usize) {
        let pool = &self.pools[top];
        // SAFETY: no slice outlives a step.
        let slept = unsafe {
            target.map_or_else(|| pool.sleep_discarding(), |at| pool.sleep(&self.targets[at]))
        };
        if let Err(error) = slept {
            return assert!(target == Some(1) && error.kind() == ErrorKind::OutOfMemory, "{error}");
        }
        assert_eq!(pool.stats().held_bytes(), 0);
        let nap = self.naps[top];
        let has_effect = nap.is_some_and(|(_, has_discarded)| target.is_none() && !has_discarded)
            || within(top).any(|pool| self.naps[pool].is_none());
        for pool in within(top).filter(|_| has_effect) {
            if self.naps[pool].is_none() || self.naps[pool] == nap {
                self.naps[pool] = Some((number, target.is_none()));
                for live in self.live.iter_mut().filter(|it| target.is_none() && it.pool == pool) {
                    live.mark = 0;
                }
            }
        }
    }

    fn wake(&mut self, top: usize) {
        if let Err(error) = self.pools[top].wake() {
            return assert!(error.is_temporary(), "{error}");
        }
        let nap = self.naps[top];
        for pool in within(top) {
            self.naps[pool].take_if(|own| Some(*own) == nap);
        }
    }

    fn step(&mut self, input: &mut Unstructured, number: usize) -> Result<()> {
        let (pool, mark) = (input.choose_index(PARENTS.len())?, input.int_in_range(1..=3)?);
        let len = (input.int_in_range(0..=150_000)? >> input.int_in_range(0..=5)?).max(1);
        let (handle, chosen) = (&self.pools[pool], input.choose_index(self.live.len()).ok());
        match (input.int_in_range(0..=15)?, chosen) {
            (0..=3, Some(at)) => drop(self.live.swap_remove(at)),
            (4, _) => self.sleep(pool, (mark < 3).then(|| usize::from(mark) - 1), number),
            (5..=8, _) => self.wake(pool),
            (9..=11, _) => self.add(pool, mark, self.admit(pool, mark, 1 + len % 9)),
            (12, _) => {
                let made = handle.growable(len).and_then(|mut block| {
                    block.resize(len)?;
                    block.as_mut_slice()?.fill(mark);
                    Ok(Memory::Growable(block))
                });
                self.add(pool, mark, made);
            }
            (13, _) if self.naps[pool].is_none() => {
                handle.alloc(handle.available()).unwrap().as_mut_slice().unwrap().fill(9);
            }
            _ => {
                let made = handle.alloc(len).and_then(|mut block| {
                    block.as_mut_slice()?.fill(mark);
                    Ok(Memory::Plain(block))
                });
                self.add(pool, mark, made);
            }
        }
        if let Some(live) = chosen.and_then(|at| self.live.get(at)) {
            live.check(self.naps[live.pool].is_some());
        }
        assert!(self.pools.iter().map(Pool::is_asleep).eq(self.naps.map(|nap| nap.is_some())));
        self.pools[0].check();
        Ok(())
    }
}

pub fn check(input: &mut Unstructured) -> Result<()> {
    let open = |limit| {
        let device = CpuDevice::builder().capacity(1 << 28).build().unwrap();
        Pool::builder(device).limit(limit).build().unwrap()
    };
    let (mut pools, targets) = (vec![open(LIMIT)], [open(16 * LIMIT), open(LIMIT / 8)]);
    for &parent in &PARENTS[1..] {
        pools.push(
            pools[parent].child().reserve(input.int_in_range(0..=LIMIT / 8)?).build().unwrap(),
        );
    }
    let (far, mut caches) = (open(LIMIT), Vec::new());
    for pool in &pools {
        let token_bytes = 256 * input.int_in_range(1..=40)?;
        let builder = |pool| KvCache::builder(pool, 1, token_bytes).block_tokens(1).max_blocks(200);
        let (own, lower) = (builder(pool), builder(&far).build().unwrap());
        let own = if input.arbitrary()? { own.spill_to(&lower) } else { own };
        caches.push(own.save_prefixes(input.arbitrary()?).build().unwrap());
    }
    let mut family = Family { pools, caches, naps: Default::default(), live: Vec::new(), targets };
    for number in 0..(input.len() / 8).min(200) {
        family.step(input, number)?;
    }

    // With no limit all can wake. Then everything goes, asleep or not.
    family.pools[0].set_limit(usize::MAX).unwrap();
    if input.arbitrary()? {
        (0..PARENTS.len()).for_each(|pool| family.wake(pool));
        family.live.iter().for_each(|live| live.check(false));
    }
    let Family { mut pools, caches, live, targets, .. } = family;
    drop((caches, pools.split_off(1), live));
    pools[0].check();
    assert_eq!(pools[0].stats().sleeping_bytes(), 0);
    assert_eq!(targets.map(|target| target.stats().held_bytes()), [0, 0]);
    Ok(())
}
