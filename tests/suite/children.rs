//! Child pools: their limits, reservations and figures.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier, Mutex};
use std::time::{Duration, Instant};

use device_arena::ErrorKind::{InvalidInput, OutOfMemory};
use device_arena::{Alignment, KvCache, Pool, WrappedDevice};

use crate::scale::scaled;
use crate::{MIB, cpu, cpu_pool, refused};

const LONG: Duration = Duration::from_secs(60);

/// A pool with a limit of 64 MiB on a device with pages, and one on a device without.
fn pools() -> [Pool; 2] {
    let wrapped = Pool::builder(WrappedDevice::from_vec(vec![0; 65 * MIB])).limit(64 * MIB);
    [cpu_pool(64 * MIB), wrapped.build().unwrap()]
}

#[test]
fn a_child_has_its_own_limit_and_counts_in_its_ancestors() {
    for pool in pools() {
        let tenant = pool.child().limit(32 * MIB).build().unwrap();
        let request = tenant.child().limit(40 * MIB).build().unwrap();
        let blocks = [tenant.alloc(8 * MIB).unwrap(), request.alloc(16 * MIB).unwrap()];
        refused(tenant.alloc(9 * MIB), OutOfMemory, &["child pool's limit is 32", "2 blocks"]);
        refused(request.alloc(9 * MIB), OutOfMemory, &["a parent pool's limit is 32"]);
        let figures = [&pool, &tenant, &request].map(|it| it.stats());
        assert_eq!(figures.map(|it| it.live_bytes() / MIB), [24, 24, 16]);
        assert_eq!(figures.map(|it| (it.allocations(), it.failures())), [(2, 2), (2, 2), (1, 1)]);
        assert_eq!([tenant.stats().held_bytes(), request.available()], [24 * MIB, 8 * MIB]);

        drop((tenant, request));
        assert_eq!(pool.stats().live_blocks(), 2, "blocks keep a child alive");
        drop(blocks);
        pool.check();
        pool.alloc(64 * MIB).unwrap();
    }
}

#[test]
fn a_reservation_is_the_childs_alone_and_its_free_pages_are_anyones() {
    for pool in pools() {
        let request = pool.child().reserve(48 * MIB).build().unwrap();
        let cache = KvCache::builder(&pool, 1, 65_536).build().unwrap();
        assert_eq!((pool.available(), cache.available_blocks()), (16 * MIB, 16));
        refused(cache.lookup(&[]).grow(17 * 16), OutOfMemory, &["reserved 48"]);
        refused(pool.alloc(17 * MIB), OutOfMemory, &["reserved 48"]);
        refused(pool.set_limit(40 * MIB), OutOfMemory, &["reserved 48"]);

        drop(request.alloc(60 * MIB).unwrap());
        assert_eq!((pool.available(), request.available()), (16 * MIB, 64 * MIB));
        request.release_reservation();
        pool.alloc(64 * MIB).unwrap();
        pool.check();
    }
}

#[test]
fn a_reservation_evicts_nothing_until_it_is_used() {
    let pool = cpu_pool(64 * MIB);
    let kept = pool.child().reserve(16 * MIB).build().unwrap();
    let prompt: Vec<u32> = (0..16 * 16 + 1).collect();
    let caches = [&kept, &pool].map(|pool| KvCache::builder(pool, 1, 65_536).build().unwrap());
    for cache in &caches {
        let mut sequence = cache.lookup(&[]);
        sequence.grow(16 * 16).and_then(|()| sequence.publish(&prompt[..16 * 16])).unwrap();
    }
    assert!(pool.child().reserve(49 * MIB).build().is_err());
    assert_eq!(caches.each_ref().map(|cache| cache.peek(&prompt)), [256, 256]);
    let all = pool.child().reserve(48 * MIB).build().unwrap();
    assert_eq!(caches.each_ref().map(|cache| cache.peek(&prompt)), [256, 256]);
    let _block = all.alloc(48 * MIB).unwrap();
    assert_eq!(caches.each_ref().map(|cache| cache.peek(&prompt)), [0, 256], "the older goes");
}

#[test]
fn reservations_are_served_in_the_order_in_which_they_wait() {
    let (pool, served) = (cpu_pool(64 * MIB), Mutex::new(Vec::new()));
    let block = pool.alloc(32 * MIB).unwrap();
    std::thread::scope(|threads| {
        let ask = |mib: usize| {
            let _child = pool.child().reserve(mib * MIB).wait(LONG).build().unwrap();
            served.lock().unwrap().push(mib);
        };
        threads.spawn(move || ask(64));
        // There is room for this one, until the other is in line.
        while pool.child().reserve(MIB).build().is_ok() {}
        refused(pool.child().reserve(MIB).build(), OutOfMemory, &["earlier reservations", "32.0"]);
        threads.spawn(move || ask(1));
        drop(block);
    });
    assert_eq!(*served.lock().unwrap(), [64, 1]);
}

#[test]
fn the_requests_of_all_tenants_wait_in_one_line_at_the_limit_that_is_in_the_way() {
    for pool in pools() {
        let [large, small] = [(); 2].map(|()| pool.child().build().unwrap());
        let running = small.child().reserve(16 * MIB).build().unwrap();
        std::thread::scope(|threads| {
            let waiter = threads.spawn(|| large.child().reserve(56 * MIB).wait(LONG).build());
            while small.child().reserve(MIB).build().is_ok() {}
            refused(small.child().reserve(MIB).build(), OutOfMemory, &["earlier reservations"]);
            // Work that is running goes on, also beyond its reservation.
            let block = running.alloc(20 * MIB).unwrap();
            drop(running);
            assert!(!waiter.is_finished());
            // Only a free tells the waiter now.
            drop(block);
            waiter.join().unwrap().unwrap();
        });
        small.child().reserve(64 * MIB).build().unwrap();
    }
}

#[test]
fn a_reservation_that_fits_is_not_refused_because_another_is_slow() {
    let (pool, in_hook) = (cpu_pool(64 * MIB), Arc::new(Barrier::new(2)));
    let (_block, meeting) = (pool.alloc(32 * MIB).unwrap(), in_hook.clone());
    pool.on_out_of_memory(move |_| {
        let _enter_and_leave = [meeting.wait(), meeting.wait()];
        false
    });
    std::thread::scope(|threads| {
        threads.spawn(|| pool.child().reserve(48 * MIB).build().unwrap_err());
        in_hook.wait();
        let meanwhile = pool.child().reserve(MIB).build();
        in_hook.wait();
        meanwhile.unwrap();
    });
}

#[test]
fn the_pages_of_a_child_that_is_being_dropped_can_be_had() {
    for pool in pools() {
        let one_at_a_time = Mutex::new(());
        let serve = |thread: usize| {
            for _ in 0..scaled(5000) {
                let guard = one_at_a_time.lock().unwrap();
                let child = pool.child().reserve(thread % 2 * 48 * MIB).build().unwrap();
                drop(child.alloc(48 * MIB).unwrap());
                child.release_reservation();
                drop((guard, child));
            }
        };
        std::thread::scope(|threads| (0..4).for_each(|it| _ = threads.spawn(move || serve(it))));
    }
}

#[test]
fn a_graphs_pages_stay_its_own_across_a_trim() {
    let pool = cpu_pool(64 * MIB);
    let graph = pool.child().for_graphs().build().unwrap();
    drop(graph.alloc(48 * MIB).unwrap());
    graph.trim().and_then(|()| pool.trim()).unwrap();
    refused(pool.alloc(17 * MIB), OutOfMemory, &["limit is 64"]);
    drop(graph);
    pool.alloc(64 * MIB).unwrap();
}

#[test]
fn a_wait_ends_with_the_figures_and_what_cannot_fit_does_not_wait() {
    let pool = cpu_pool(64 * MIB);
    let (_block, started) = (pool.alloc(40 * MIB).unwrap(), Instant::now());
    let brief = Duration::from_millis(30);
    let error = pool.child().reserve(32 * MIB).wait(brief).build().unwrap_err();
    assert!(started.elapsed() >= brief);
    assert_eq!(
        [error.requested(), error.live(), error.limit()],
        [32, 40, 64].map(|it| Some(it * MIB))
    );

    let for_ever = pool.child().wait(Duration::MAX);
    refused(for_ever.clone().reserve(65 * MIB).build(), OutOfMemory, &["ever", "64.0 MiB"]);
    refused(for_ever.clone().reserve(usize::MAX).build(), OutOfMemory, &["ever"]);
    refused(for_ever.limit(MIB).reserve(2 * MIB).build(), OutOfMemory, &["ever", "1.0 MiB"]);
}

#[test]
fn hooks_are_called_from_the_child_up_to_the_limit_in_the_way() {
    let (pool, calls) = (cpu_pool(8 * MIB), Arc::new(AtomicUsize::new(0)));
    let [small, large] = [4, 16].map(|mib| pool.child().limit(mib * MIB).build().unwrap());
    for (pool, weight) in [(&pool, 10), (&small, 1), (&large, 1)] {
        let calls = calls.clone();
        pool.on_out_of_memory(move |_| calls.fetch_add(weight, Relaxed) > 99);
    }
    assert!(small.alloc(5 * MIB).is_err() && calls.swap(0, Relaxed) == 1);
    assert!(large.alloc(9 * MIB).is_err() && calls.swap(0, Relaxed) == 11);
}

#[test]
fn a_parents_report_and_recording_include_its_children() {
    let pool = cpu_pool(8 * MIB);
    let child = pool.child().build().unwrap();
    pool.start_recording();
    let _blocks = [child.request().label("scores").alloc(300), child.alloc(20), pool.alloc(100)];
    assert_eq!(
        child.report().to_string(),
        "300 bytes in 1 block: \"scores\"\n20 bytes in 1 block: no label\n"
    );
    assert_eq!(
        pool.report().to_string(),
        "300 bytes in 1 block: \"scores\"\n120 bytes in 2 blocks: no label\n"
    );
    assert_eq!(pool.finish_recording().unwrap().live_peak(), 420);
}

#[test]
fn peaks_are_exact_across_children_and_can_be_reset() {
    let pool = cpu_pool(64 * MIB);
    let child = pool.child().build().unwrap();
    let _kept = child.alloc(2 * MIB).unwrap();
    drop(pool.alloc(10 * MIB));
    drop(child.alloc(6 * MIB));
    let peaks = |pool: &Pool| [pool.stats().live_peak() / MIB, pool.stats().held_peak() / MIB];
    assert_eq!([peaks(&pool), peaks(&child)], [[12, 12], [8, 8]]);
    child.trim().unwrap();
    child.reset_peaks();
    assert_eq!([peaks(&pool), peaks(&child)], [[12, 12], [2, 2]]);
    pool.reset_peaks();
    assert_eq!(peaks(&pool), [2, 6], "a child's trim releases its own pages");
}

#[test]
fn ten_thousand_children_share_what_is_free() {
    let pool = cpu_pool(1 << 30);
    let open = |_| pool.child().limit(MIB).build().inspect(|it| drop(it.alloc(64 << 10))).unwrap();
    let children: Vec<_> = (0..scaled(10_000)).map(open).collect();
    assert!(pool.stats().held_peak() < scaled(128 * MIB), "{:?}", pool.stats());
    pool.set_limit(MIB).unwrap();
    children.iter().step_by(100).for_each(|child| drop(child.alloc(MIB).unwrap()));
    pool.check();
}

#[test]
fn without_pages_a_child_can_use_its_limit_to_the_last_byte() {
    let [_, pool] = pools();
    let child = pool.child().limit(1000).reserve(1000).build().unwrap();
    let _block = child.alloc(1000).unwrap();
    assert!(child.alloc(1).is_err() && child.stats().held_bytes() == 1000);
}

#[test]
fn a_limit_can_be_a_share_of_the_memory() {
    let pool = Pool::builder(cpu()).limit_share(0.25).build().unwrap();
    assert!(pool.device_memory() > 64 * MIB && pool.limit() == Some(pool.device_memory() / 4));
    let wrapped = Pool::builder(
        WrappedDevice::from_vec(vec![0; MIB]).with_alignment(Alignment::new(1).unwrap()),
    );
    assert_eq!(wrapped.limit_share(0.5).build().unwrap().limit(), Some(MIB / 2));
    for share in [0.0, 80.0, f64::NAN] {
        refused(Pool::builder(cpu()).limit_share(share).build(), InvalidInput, &["share"]);
    }
}
