//! Admitting requests to a KV cache, and waiting for room.

use std::ops::Range;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use device_arena::ErrorKind::{InvalidInput, OutOfMemory};
use device_arena::pool::Waiting;
use device_arena::{
    Alignment, CpuDevice, Data, Device, DeviceId, Error, KvCache, Pool, Prompt, Result, Sequence,
    WrappedDevice,
};

use crate::kv_cache::{grown, prompt, publish};
use crate::scale::scaled;
use crate::{MIB, cpu, cpu_pool, page, refused};

const BLOCK: usize = 1 << 16;

/// A cache with its null block, and room for so many `blocks` more.
fn open(blocks: usize) -> (Pool, KvCache) {
    let (pool, cache) = crate::kv_cache::open(blocks + 1);
    cache.tables(&[]).unwrap();
    (pool, cache)
}

/// A future, and how often it has been woken.
struct Task<T>(Waiting<T>, Arc<Wakes>);

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

impl<T> Task<T> {
    /// Polls it once, and asserts that it has to wait.
    #[track_caller]
    fn waiting(future: impl IntoFuture<IntoFuture = Waiting<T>>) -> Self {
        let mut task = Self(future.into_future(), Arc::default());
        assert!(task.poll().is_pending());
        task
    }

    fn poll(&mut self) -> Poll<Result<T>> {
        self.1.0.store(0, SeqCst);
        Pin::new(&mut self.0).poll(&mut Context::from_waker(&Waker::from(self.1.clone())))
    }

    /// Asserts that it has been woken, and is served.
    #[track_caller]
    fn served(mut self) -> T {
        assert!(self.1.0.load(SeqCst) > 0, "it was not woken");
        let Poll::Ready(outcome) = self.poll() else { panic!("it still waits") };
        outcome.unwrap()
    }
}

#[test]
fn a_request_gets_its_prefix_its_room_and_its_reservation_on_every_kind_of_device() {
    let wrapped = Pool::builder(WrappedDevice::from_vec(vec![0; 65 * MIB])).limit(64 * MIB);
    for pool in [cpu_pool(64 * MIB), wrapped.build().unwrap()] {
        let (cache, tokens) = (KvCache::builder(&pool, 8, 512).build().unwrap(), prompt(0, 1000));
        let (request, mut sequence) = cache.admit(&tokens, 8192).reserve(8 * MIB).build().unwrap();
        let rest = pool.alloc(pool.available()).unwrap();
        sequence.grow(8192).unwrap();
        assert_eq!((request.stats().live_bytes(), rest.len()), (32 * MIB, 24 * MIB - BLOCK));
        assert!(request.report().to_string().contains("512 blocks: \"kv cache\""));
        drop((request.alloc(8 * MIB).unwrap(), rest));
        sequence.publish(&tokens).unwrap();

        assert!(cache.admit(&tokens, 12_000).build().unwrap_err().is_temporary());
        assert!(!cache.admit(&tokens, 20_000).build().unwrap_err().is_temporary());
        assert!(!cache.admit(&tokens, usize::MAX).build().unwrap_err().is_temporary());
        let next = Task::waiting(cache.admit(&tokens, 12_000));
        drop((request, sequence));
        assert_eq!(next.served().1.len(), 992);
        pool.check();
    }
}

#[test]
fn a_refusal_changes_no_figure_and_no_order() {
    let ((pool, cache), old, new) = (open(8), prompt(0, 9), prompt(100, 9));
    publish(&cache, "", &old);
    publish(&cache, "", &new);
    let (running, before) = (pool.child().reserve(5 * BLOCK).build().unwrap(), cache.stats());
    refused(cache.admit(&old, 16).build(), OutOfMemory, &["admit", "limit"]);
    assert_eq!((cache.stats(), pool.available()), (before, 3 * BLOCK));
    drop(running);
    grown(&cache, 4 * 6);
    assert_eq!([cache.peek(&old), cache.peek(&new)], [0, 8]);
}

#[test]
fn a_sequence_counts_against_its_tenant_and_a_shared_block_counts_once() {
    let ((pool, cache), tokens) = (open(64), prompt(0, 17));
    let tenant = pool.child().limit(8 * BLOCK).build().unwrap();
    let admit = |tokens: &[u32], len| cache.admit(tokens, len).under(&tenant).build();
    assert!(!admit(&tokens, 33).unwrap_err().is_temporary());

    let (first, mut one) = admit(&tokens, 24).unwrap();
    one.grow(17).and_then(|()| one.publish(&tokens)).unwrap();
    let (second, mut two) = admit(&tokens, 24).unwrap();
    assert_eq!((two.len(), tenant.available(), two.room()), (16, 0, 8));
    two.grow(8).unwrap();
    let live = || [&first, &second, &tenant, &pool].map(|it| it.stats().live_bytes() / BLOCK);
    assert_eq!(live(), [1, 2, 7, 8]);
    assert!(two.grow(1).unwrap_err().is_temporary());
    assert!(!two.grow(9).unwrap_err().is_temporary());

    drop(one);
    two.grow(8).unwrap();
    assert_eq!(live(), [0, 4, 8, 9]);
    drop(two);
    assert_eq!((live(), tenant.available()), ([0, 0, 0, 1], 8 * BLOCK));
    pool.check();
}

#[test]
fn a_sequence_draws_on_a_reservation_when_nothing_else_is_left() {
    for token_bytes in [8192, 100, 5000] {
        let pool = cpu_pool(8 * MIB);
        let cache = KvCache::builder(&pool, 2, token_bytes).block_tokens(4).build().unwrap();
        let request = pool.child().reserve(6 * MIB).build().unwrap();
        let _rest = pool.alloc(pool.available()).unwrap();
        let (_, mut sequence) = cache.admit(&[], 50).under(&request).build().unwrap();
        (0..300).for_each(|_| sequence.grow(1).unwrap());
        request.alloc(request.available()).unwrap();
        pool.check();
    }
}

#[test]
fn requests_that_computed_one_prefix_at_once_need_its_room_once_afterwards() {
    let ((pool, cache), tokens) = (open(12), prompt(0, 17));
    let mut batch = [(); 2].map(|()| cache.admit(&tokens, 24).build().unwrap().1);
    for sequence in &mut batch {
        sequence.grow(17).and_then(|()| sequence.publish(&tokens)).unwrap();
        sequence.deduplicate();
    }
    let _rest = pool.alloc(4 * BLOCK).unwrap();
    let [a, b] = &mut batch;
    assert_eq!(cache.blocks_needed(&[(a, 7), (b, 7)]), Ok(0));
    cache.grow(&mut [(a, 7), (b, 7)]).unwrap();
    pool.check();
}

#[test]
fn the_first_in_line_keeps_what_is_freed_and_running_work_finishes() {
    let (pool, cache) = open(8);
    let (mut early, (_, mut admitted)) = (grown(&cache, 4), cache.admit(&[], 8).build().unwrap());
    let first = Task::waiting(cache.admit(&[], 4 * 7));
    let mut second = Task::waiting(pool.child().reserve(2 * BLOCK));
    assert!(cache.lookup(&[]).grow(1).unwrap_err().is_temporary());
    assert!(cache.admit(&[], 1).build().unwrap_err().is_temporary());
    Prompt::new(&[]).running().lookup(&cache).grow(1).unwrap();
    early.grow(4).and_then(|()| admitted.grow(12)).unwrap();

    drop((early, admitted));
    assert!(second.poll().is_pending());
    drop(first.served());
    second.served();
}

#[test]
fn a_future_that_is_dropped_leaves_the_line() {
    let (pool, cache) = open(8);
    let _running = grown(&cache, 16);
    let first = Task::waiting(cache.admit(&[], 32));
    let second = Task::waiting(cache.admit(&[], 8));
    drop(first);
    second.served();
    assert_eq!(pool.available(), 4 * BLOCK);
}

#[test]
fn a_request_waits_for_max_blocks_and_fails_once_it_could_never_fit() {
    let pool = cpu_pool(64 * BLOCK);
    let cache = KvCache::builder(&pool, 2, 8192).block_tokens(4).max_blocks(4).build().unwrap();
    let running = cache.admit(&[], 12).build().unwrap();
    assert!(!cache.admit(&[], 17).build().unwrap_err().is_temporary());
    refused(cache.lookup(&[]).grow(8), OutOfMemory, &["max_blocks"]);
    let next = Task::waiting(cache.admit(&[], 8));
    drop(running);
    let _running = next.served();

    let mut large = Task::waiting(cache.admit(&[], 4).reserve(62 * BLOCK));
    pool.set_limit(32 * BLOCK).unwrap();
    assert!(matches!(large.poll(), Poll::Ready(Err(error)) if !error.is_temporary()));
}

#[test]
fn every_refusal_of_a_pool_says_whether_it_may_pass() {
    for pool in [cpu_pool(MIB), Pool::new(WrappedDevice::from_vec(vec![0; MIB + 256])).unwrap()] {
        let child = pool.child().limit(MIB / 2).build().unwrap();
        let _most = pool.alloc(MIB - 4096).unwrap();
        let may_pass = |pool: &Pool, len| {
            let by_block = pool.alloc(len).unwrap_err().is_temporary();
            assert_eq!(pool.child().reserve(len).build().unwrap_err().is_temporary(), by_block);
            by_block
        };
        assert!(may_pass(&pool, MIB) && may_pass(&child, MIB / 2));
        assert!(!may_pass(&pool, 2 * MIB) && !may_pass(&child, MIB));
    }
    let pool = cpu_pool(MIB);
    let (mut block, _other) = (pool.growable(4 * MIB).unwrap(), pool.alloc(MIB / 4).unwrap());
    block.resize(MIB / 2).unwrap();
    assert!(block.resize(MIB).unwrap_err().is_temporary());
    assert!(!block.resize(MIB + MIB / 4).unwrap_err().is_temporary());
}

#[test]
fn mixed_layers_are_admitted_together_or_not_at_all() {
    let ((pool, full), tokens) = (open(40), prompt(0, 17));
    let local = KvCache::builder(&pool, 2, 8192).block_tokens(4).window(8).build().unwrap();
    let admit = |len| Prompt::new(&tokens).name_space("a").admit_all([&full, &local], len).build();
    let (_request, mut parts) = admit(100).unwrap();
    let _rest = pool.alloc(pool.available()).unwrap();
    for more in std::iter::once(17).chain([1; 83]) {
        Sequence::grow_all(&mut Vec::from_iter(parts.iter_mut().map(|it| (it, more)))).unwrap();
        parts.iter_mut().for_each(|part| part.publish(&tokens).unwrap());
    }
    let before = [full.stats(), local.stats()];
    assert!(admit(20).unwrap_err().is_temporary());
    assert_eq!([full.stats(), local.stats()], before);
    pool.check();

    let admit = |caches: &[&KvCache]| Prompt::new(&[]).admit_all(caches.to_vec(), 1).build();
    refused(admit(&[&full, &full]), InvalidInput, &["twice"]);
    refused(admit(&[]), InvalidInput, &["no KV cache"]);
    refused(admit(&[&full, &open(1).1]), InvalidInput, &["within"]);
}

#[test]
fn a_prefix_comes_up_from_a_lower_tier_into_the_admitted_room() {
    let ((_far, lower), pool, tokens) = (open(16), cpu_pool(6 * BLOCK), prompt(0, 17));
    let cache = KvCache::builder(&pool, 2, 8192).block_tokens(4).spill_to(&lower).build().unwrap();
    publish(&cache, "", &tokens);
    pool.alloc(6 * BLOCK).unwrap();
    let (request, mut sequence) = cache.admit(&tokens, 20).build().unwrap();
    assert_eq!((sequence.len(), cache.stats().lower_hit_tokens()), (16, 16));

    sequence.move_to(&lower).unwrap();
    assert_eq!((request.stats().live_bytes(), pool.available()), (0, 6 * BLOCK));
    sequence.move_to(&cache).unwrap();
    assert_eq!(request.stats().live_bytes(), 4 * BLOCK);
}

#[test]
fn admitted_sequences_always_grow_whatever_shares_their_pages() {
    let page = page();
    for seed in 0..scaled(60) as u64 {
        let mut random = fastrand::Rng::with_seed(seed);
        let stride = [page / 8, page * 3 / 16, page * 11 / 16, page * 5 / 4, page * 5 / 2, page];
        let stride = stride[seed as usize % 6];
        let pool = cpu_pool(200 * stride);
        let cache = KvCache::builder(&pool, 1, stride).block_tokens(1).build().unwrap();
        let tenants = [pool.clone(), pool.child().limit(120 * stride).build().unwrap()];
        let mut running: Vec<(Pool, Sequence, Vec<u32>)> = Vec::new();
        for _ in 0..scaled(400).max(100) {
            let tokens = prompt(100 * random.u32(..12), random.u32(1..30));
            let admission = cache.admit(&tokens, 0).reserve(random.usize(..2) * page);
            match admission.under(&tenants[random.usize(..2)]).build() {
                Ok((request, sequence)) => running.push((request, sequence, tokens)),
                Err(error) => assert!(error.is_temporary()),
            }
            let _rest = pool.alloc(pool.available()).unwrap();
            for (_, sequence, tokens) in &mut running {
                sequence.grow(random.usize(..=tokens.len() - sequence.len())).unwrap();
                sequence.publish(&tokens[..sequence.len()]).unwrap();
                if random.u8(..8) == 0 {
                    sequence.deduplicate();
                }
            }
            running.retain(|_| random.u8(..20) > 0);
            pool.check();
        }
        drop(running);
        assert_eq!((pool.stats().live_bytes(), pool.available()), (0, 200 * stride / page * page));
    }
}

#[test]
fn threads_that_wait_are_all_admitted_and_never_refused_their_room() {
    let (pool, cache) = open(24);
    let work = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..300 {
            let tokens = prompt(100 * random.u32(..8), random.u32(1..50));
            let admission = cache.admit(&tokens, 0).reserve(2 * BLOCK);
            let (request, mut sequence) = admission.wait(Duration::from_secs(60)).build().unwrap();
            sequence.grow(tokens.len() - sequence.len()).unwrap();
            request.alloc(2 * BLOCK).unwrap();
            sequence.publish(&tokens).unwrap();
        }
    };
    std::thread::scope(|threads| (0..4).for_each(|seed| drop(threads.spawn(move || work(seed)))));
    assert_eq!(pool.available(), 24 * BLOCK);
    pool.check();
}

/// A cache whose blocks have one token each.
fn with_stride(pool: &Pool, stride: usize) -> KvCache {
    KvCache::builder(pool, 1, stride).block_tokens(1).build().unwrap()
}

#[test]
fn a_hit_whose_scattered_blocks_keep_too_many_pages_is_shortened() {
    let (pool, tokens) = (cpu_pool(64 * page()), prompt(0, 41));
    let cache = with_stride(&pool, page() / 8);
    let (mut sequence, mut between) = (cache.lookup(&[]), cache.lookup(&[]));
    (0..40).for_each(|_| sequence.grow(1).and_then(|()| between.grow(7)).unwrap());
    sequence.publish(&tokens[..40]).unwrap();
    drop((sequence, between));
    assert_eq!(cache.admit(&tokens, 0).build().unwrap().1.len(), 40);

    let (request, mut sequence) = cache.admit(&tokens, 0).reserve(32 * page()).build().unwrap();
    assert_eq!(sequence.len(), 20);
    sequence.grow(21).unwrap();
    drop((request.alloc(32 * page()).unwrap(), request, sequence));
    cache.admit(&tokens, 0).reserve(58 * page()).build().unwrap();
    pool.check();
}

#[test]
fn pages_that_others_keep_are_not_promised_again_within_a_reservation() {
    for shares_tenant in [true, false] {
        let pool = cpu_pool(5 * page());
        let cache = with_stride(&pool, page() / 8);
        let _first_page = (cache.tables(&[]).unwrap(), grown(&cache, 7));
        let reserve = |parent: &Pool, pages| parent.child().reserve(pages * page()).build();
        let tenant = reserve(&pool, if shares_tenant { 4 } else { 2 }).unwrap();
        let other = if shares_tenant { tenant.clone() } else { reserve(&pool, 2).unwrap() };
        let admit = |tenant| cache.admit(&[], 16).under(tenant).build().unwrap().1;
        let (mut one, mut two) = (admit(&tenant), admit(&other));
        (0..16).for_each(|_| one.grow(1).and_then(|()| two.grow(1)).unwrap());
        drop(one);
        assert!(reserve(&tenant, 2).unwrap_err().is_temporary());
        assert_eq!((tenant.available(), cache.available_blocks()), (0, 0));
        pool.check();

        // The holes serve the next request.
        admit(&tenant).grow(16).unwrap();
        let next = Task::waiting(tenant.child().reserve(2 * page()));
        drop(two);
        next.served().alloc(2 * page()).unwrap();
        drop((tenant, other));
        assert_eq!(pool.available(), 4 * page());
        pool.check();
    }
}

#[test]
fn no_refusal_by_an_idle_pool_is_temporary() {
    for (quarters, pages) in (1..12).flat_map(|it| (4..12).map(move |pages| (it, pages))) {
        let cache = with_stride(&cpu_pool(pages * page()), quarters * page() / 4);
        if pages % 2 == 0 {
            cache.tables(&[]).unwrap();
        }
        let refusal = (1..).find_map(|blocks| cache.admit(&[], blocks).build().err()).unwrap();
        assert!(!refusal.is_temporary(), "{quarters} quarters, {pages} pages: {refusal}");
    }
}

#[test]
fn room_within_a_reservation_wakes_those_inside_it_wherever_they_stand() {
    let (pool, cache) = open(8);
    let tenant = pool.child().reserve(4 * BLOCK).build().unwrap();
    let admit = |tokens| cache.admit(&[], tokens).under(&tenant);
    let (_rest, running) = (pool.alloc(4 * BLOCK).unwrap(), admit(16).build().unwrap());
    let mut outside = Task::waiting(cache.admit(&[], 8));
    let (first, second) = (Task::waiting(admit(8)), Task::waiting(admit(8)));
    drop(running);
    assert!(outside.poll().is_pending());
    let _both = (first.served(), second.served());
}

#[test]
fn the_longest_in_a_batch_keeps_a_shared_block_so_that_no_token_in_it_is_cleared() {
    let (_pool, cache) = open(8);
    let mut long = grown(&cache, 3);
    let (mut short, shared) = (long.fork(), long.table()[0]);
    short.truncate(1);
    cache.grow(&mut [(&mut long, 1), (&mut short, 1)]).unwrap();
    assert!(long.table() == [shared] && short.table() != [shared]);
}

/// A device that asks a closure before it gives pages.
struct Asking<F>(CpuDevice, F);

// SAFETY: the CPU device keeps every promise.
unsafe impl<F: Fn() -> bool + Send + Sync> Device for Asking<F> {
    fn id(&self) -> DeviceId {
        self.0.id()
    }
    fn data(&self) -> Data {
        self.0.data()
    }
    fn size(&self) -> usize {
        self.0.size()
    }
    fn capacity(&self) -> usize {
        self.0.capacity()
    }
    fn page_size(&self) -> Option<Alignment> {
        self.0.page_size()
    }
    fn commit(&self, range: Range<usize>) -> Result<()> {
        if !self.1() {
            return Err(Error::new(OutOfMemory, "no pages"));
        }
        self.0.commit(range)
    }
    unsafe fn release(&self, range: Range<usize>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.release(range) }
    }
}

#[test]
fn a_waiter_whose_restore_fails_does_not_spin() {
    for (len, fits_with_no_hit) in [(41, false), (29, true)] {
        let ((_far, lower), tokens) = (open(16), prompt(0, len));
        let fails = Arc::new(AtomicBool::new(false));
        let told = fails.clone();
        let device = Asking(cpu(), move || !told.load(SeqCst));
        let pool = Pool::builder(device).limit(9 * BLOCK).build().unwrap();
        let cache = KvCache::builder(&pool, 2, 8192).block_tokens(4).window(8).spill_to(&lower);
        let cache = cache.build().unwrap();
        let mut sequence = cache.lookup(&tokens);
        for end in 1..=tokens.len() {
            sequence.grow(1).and_then(|()| sequence.publish(&tokens[..end])).unwrap();
        }
        drop(sequence);
        pool.alloc(9 * BLOCK).unwrap();
        pool.trim().unwrap();
        let running = pool.child().reserve(4 * BLOCK).build().unwrap();
        assert_eq!(cache.peek(&tokens), tokens.len() - 1);
        fails.store(true, SeqCst);

        let mut task = Task(cache.admit(&tokens, 0).into_future(), Arc::default());
        if fits_with_no_hit {
            assert!(task.poll().is_pending() && task.1.0.load(SeqCst) == 0);
            drop(running);
            assert!(task.served().1.is_empty());
        } else {
            assert!(matches!(task.poll(), Poll::Ready(Err(error)) if !error.is_temporary()));
        }
    }
}

#[test]
fn a_request_that_fits_in_the_rest_of_a_page_waits_its_turn() {
    let pool = cpu_pool(8 * page());
    let cache = with_stride(&pool, page() / 8);
    let tenant = pool.child().reserve(page()).build().unwrap();
    let running = cache.admit(&[], 9).build().unwrap();
    let first = Task::waiting(cache.admit(&[], 50));
    assert!(cache.admit(&[], 1).build().unwrap_err().is_temporary());
    let second = Task::waiting(cache.admit(&[], 1));
    cache.admit(&[], 1).under(&tenant).build().unwrap();

    drop(running);
    let _both = (first.served(), second.served());
    pool.check();
}

#[test]
fn a_later_lookup_gets_no_block_on_the_pages_that_a_waiter_needs() {
    let (pool, tokens) = (cpu_pool(8 * page()), prompt(0, 3));
    let cache = with_stride(&pool, page() / 8);
    publish(&cache, "", &tokens);
    let mut running = grown(&cache, 1);
    let first = Task::waiting(pool.child().reserve(8 * page()));
    let mut later = cache.lookup(&tokens);
    assert_eq!((later.len(), later.room()), (0, 0));
    assert!(later.grow(1).unwrap_err().is_temporary());
    running.grow(1).unwrap();

    drop(running);
    drop(first.served());
    later.grow(1).unwrap();
    pool.check();
}

#[test]
fn a_later_lookup_shares_no_live_block_that_a_waiter_needs() {
    let (pool, tokens) = (cpu_pool(8 * page()), prompt(0, 3));
    let cache = with_stride(&pool, page() / 8);
    let running = publish(&cache, "", &tokens);
    assert_eq!(cache.lookup(&tokens).len(), 2);
    let first = Task::waiting(pool.child().reserve(8 * page()));
    let later = cache.lookup(&tokens);
    assert_eq!(later.len(), 0);
    drop(running);
    drop(first.served());
    pool.check();
}

#[test]
fn a_null_block_that_the_system_refuses_asks_the_hook_and_counts_as_a_failure() {
    let gives = Arc::new(AtomicBool::new(true));
    let told = gives.clone();
    let device = Asking(cpu(), move || told.load(SeqCst));
    let pool = Pool::builder(device).limit(4 * BLOCK).build().unwrap();
    let cache = with_stride(&pool, BLOCK);
    let _admitted = cache.admit(&[], 3).build().unwrap();
    pool.trim().unwrap();
    gives.store(false, SeqCst);
    refused(cache.plane(0), OutOfMemory, &["no pages"]);
    assert_eq!(pool.stats().failures(), 1);
    pool.on_out_of_memory(move |_| !gives.swap(true, SeqCst));
    cache.plane(0).unwrap();
    assert_eq!(pool.stats().failures(), 1);
    pool.check();
}

#[test]
fn threads_whose_hook_makes_room_for_one_null_block_all_get_it() {
    let pool = cpu_pool(4 * BLOCK);
    let cache = with_stride(&pool, BLOCK);
    let (_running, victim) = (grown(&cache, 3), Mutex::new(Some(grown(&cache, 1))));
    let both = Barrier::new(2);
    pool.on_out_of_memory(move |_| {
        both.wait();
        victim.lock().unwrap().take().is_some()
    });
    std::thread::scope(|threads| {
        threads.spawn(|| cache.tables(&[]).unwrap());
        cache.plane(0).unwrap();
    });
    assert_eq!(pool.stats().failures(), 0);
    pool.check();
}

#[test]
fn threads_that_ask_a_full_cache_for_its_first_table_at_once_all_get_one() {
    let slowly = || {
        std::thread::sleep(Duration::from_millis(50));
        true
    };
    for is_admitted in [false, true] {
        let pool = Pool::builder(Asking(cpu(), slowly)).limit(4 * BLOCK).build().unwrap();
        let cache = with_stride(&pool, BLOCK);
        let _admitted = is_admitted.then(|| cache.admit(&[], 3).build().unwrap());
        let _plain = grown(&cache, if is_admitted { 0 } else { 3 });
        std::thread::scope(|threads| {
            threads.spawn(|| cache.tables(&[]).unwrap());
            cache.plane(0).unwrap();
        });
        assert_eq!((cache.available_blocks(), pool.stats().failures()), (0, 0));
        pool.check();
    }
}

#[test]
fn the_null_blocks_of_other_caches_are_not_waited_for() {
    let cases = [(4096, MIB / 2, 512), (4096, MIB / 2, 600), (2 * MIB, 16 * MIB, 12_000)];
    for (page, limit, token_bytes) in cases {
        let device = CpuDevice::builder().alignment(Alignment::new(page).unwrap()).build().unwrap();
        let pool = Pool::builder(device).limit(limit).build().unwrap();
        let build = |pool: &Pool| KvCache::builder(pool, 2, token_bytes).null_block(true).build();
        let cache = build(&pool).unwrap();
        let first_refused = |caches: &[&KvCache], reserve| {
            let admit = |len| Prompt::new(&[]).admit_all(caches.to_vec(), len).reserve(reserve);
            let refused = |len| Some((len, admit(len).build().err()?));
            let (len, error) = (16..).step_by(16).find_map(refused).unwrap();
            assert!(!error.is_temporary(), "{len} tokens of {token_bytes}: {error}");
            len
        };
        let alone = first_refused(&[&cache], 0);
        first_refused(&[&cache], page + 1);

        let other = build(&pool.child().build().unwrap()).unwrap();
        assert!(first_refused(&[&cache], 0) < alone);
        first_refused(&[&cache], page + 1);
        first_refused(&[&cache, &other], 0);
        drop(other);
        assert_eq!(first_refused(&[&cache], 0), alone);
    }
}

#[test]
fn a_request_with_no_room_for_a_copy_takes_its_published_block_back() {
    let ((pool, cache), tokens) = (open(8), prompt(0, 17));
    for (admitted, still_cached) in [(20, 16), (16, 12)] {
        cache.clear();
        let (_request, mut sequence) = cache.admit(&tokens[..16], admitted).build().unwrap();
        sequence.grow(16).unwrap();
        (12..16).for_each(|at| sequence.token_mut(0, at).unwrap().as_mut_slice().unwrap().fill(7));
        sequence.publish(&tokens[..16]).unwrap();
        let _rest = pool.alloc(pool.available()).unwrap();
        sequence.truncate(14);
        if admitted == 16 {
            let other = cache.lookup(&tokens);
            assert!(sequence.grow(2).unwrap_err().is_temporary());
            drop(other);
            assert_eq!((sequence.room(), cache.blocks_needed(&[(&sequence, 2)])), (2, Ok(0)));
        }
        sequence.grow(2).unwrap();
        let first_byte = |at| sequence.token(0, at).unwrap().as_slice().unwrap()[0];
        assert_eq!(([13, 14].map(first_byte), cache.peek(&tokens)), ([7, 0], still_cached));

        let other = [&tokens[..14], &[99; 3]].concat();
        sequence.publish(&other[..16]).unwrap();
        assert_eq!(cache.peek(&other), 16);
        pool.check();
    }
}

#[test]
fn admissions_that_fill_a_cache_leave_room_for_its_null_block() {
    let strides = [page() / 8, page() * 3 / 16, page(), page() * 5 / 4];
    let bounds = ["limit", "max_blocks", "reservation"];
    for (stride, bound) in strides.into_iter().flat_map(|it| bounds.map(|bound| (it, bound))) {
        for grows_first in [false, true] {
            let pool = cpu_pool(16 * page());
            let cache = KvCache::builder(&pool, 1, stride).block_tokens(1);
            let cache = if bound == "max_blocks" { cache.max_blocks(7) } else { cache };
            let cache = cache.build().unwrap();
            let reserved = if bound == "reservation" { 16 * page() } else { 0 };
            let tenant = pool.child().reserve(reserved).build().unwrap();
            let admit = || cache.admit(&[], 1).under(&tenant).build().ok();
            let mut running = Vec::from_iter(std::iter::from_fn(admit));
            assert!(running.len() >= 6, "{stride} bytes, {bound}");
            let (mut plain, rest) = (cache.lookup(&[]), pool.alloc(pool.available()).unwrap());
            plain.grow(plain.room()).unwrap();
            assert!(plain.grow(1).is_err());

            if !grows_first {
                cache.plane(0).unwrap();
            }
            running.iter_mut().for_each(|(_, sequence)| sequence.grow(1).unwrap());
            cache.tables(&[(&running[0].1, 1)]).unwrap();
            pool.check();
            drop((running, plain, tenant, cache));
            assert_eq!(pool.stats().live_bytes(), rest.len());
        }
    }
}
