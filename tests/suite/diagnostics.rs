use device_arena::ErrorKind::InvalidInput;
use device_arena::pool::Change;
use device_arena::{Alignment, DType, Lifetime, Pool, Shape, ShapeCache, Trace};

use crate::events::events;
use crate::{MIB, cpu, cpu_pool, refused};

#[test]
fn a_report_groups_by_label_largest_first() {
    let pool = cpu_pool(MIB);
    let labelled = |label, len| pool.request().label(label).alloc(len).unwrap();
    let mut cache = pool.request().label("kv").growable(MIB).unwrap();
    cache.resize(500).unwrap();
    let _live = [
        labelled("a\nb", 10),
        labelled("kv", 100),
        pool.alloc(20).unwrap(),
        pool.alloc(30).unwrap(),
    ];
    drop(labelled("freed", 9000));
    let expected = "600 bytes in 2 blocks: \"kv\"\n50 bytes in 2 blocks: no label\n10 bytes in 1 block: \"a\\nb\"\n";
    assert_eq!(pool.report().to_string(), expected);
}

#[inline(never)]
fn the_leaky_function<T>(make: impl Fn() -> T) -> Vec<T> {
    std::hint::black_box((0..std::hint::black_box(3)).map(|_| make()).collect())
}

#[test]
fn a_tracked_pool_names_the_code_that_leaked_when_it_is_dropped() {
    let pool = Pool::builder(cpu()).tracking(true).build().unwrap();
    let _leaked = the_leaky_function(|| pool.alloc(100).unwrap());
    let _other = pool.alloc(1).unwrap();
    let report = pool.report();
    let blamed = |group: &device_arena::pool::ReportGroup| {
        group.backtrace().unwrap().contains("the_leaky_function")
    };
    let bytes = |wanted| {
        report
            .groups()
            .iter()
            .filter(|group| blamed(group) == wanted)
            .map(|group| group.bytes())
            .sum::<usize>()
    };
    assert_eq!([true, false].map(bytes), [300usize, 1]);
    assert!(!report.to_string().contains("run_test"), "{report}");
    assert_eq!(events(|| drop(pool.clone())), [""; 0]);
    let log = events(|| drop(pool));
    assert!(log.len() == 1 && log[0].contains("the_leaky_function"), "{log:?}");
}

#[test]
fn a_tracked_cache_names_the_shapes_in_use_when_it_is_dropped() {
    let pool = cpu_pool(MIB);
    let cache = ShapeCache::builder(&pool).tracking(true).build();
    cache.intern(&Shape::new(DType::I8, &[9]).unwrap()).unwrap();
    let _held =
        the_leaky_function(|| cache.intern(&Shape::new(DType::F32, &[2, 3]).unwrap()).unwrap());
    let log = events(|| drop(cache)).concat();
    assert!(
        log.contains("f32 [2, 3]") && log.contains("the_leaky_function") && !log.contains("i8 [9]"),
        "{log}"
    );
}

#[test]
fn nothing_is_reported_when_nothing_is_live() {
    let cache = ShapeCache::new(cpu()).unwrap();
    cache.intern(&Shape::new(DType::I8, &[9]).unwrap()).unwrap();
    assert_eq!(events(|| drop(cache)), [""; 0]);
}

#[test]
fn a_recording_has_what_was_served_while_it_ran() {
    let (pool, page) = (cpu_pool(MIB), Alignment::new(4096).unwrap());
    let earlier = pool.request().label("weights").alloc(1).unwrap();
    pool.start_recording();
    let first = pool.alloc(100).unwrap();
    let _still_live = pool.request().label("a,b").alignment(page).alloc(200).unwrap();
    let mut cache = pool.growable(1000).unwrap();
    cache.resize(300).unwrap();
    cache.resize(10).unwrap();
    drop((earlier, first, cache, pool.alloc(2 * MIB)));
    let expected = [
        Lifetime::new("0", 0..3, 100),
        Lifetime::new("1 a,b", 1..5, 200).with_alignment(page),
        Lifetime::new("2", 2..4, 300),
    ];
    assert_eq!(pool.finish_recording(), Trace::new(expected));
    refused(pool.finish_recording(), InvalidInput, &["not recording"]);
}

#[test]
fn a_recording_is_written_as_its_trace_would_be() {
    let pool = cpu_pool(MIB);
    let record = |blocks| {
        pool.start_recording();
        for at in 0..blocks {
            let request = pool.request().label("a,\"b\" ");
            request.alignment(Alignment::new(256 << at).unwrap()).alloc(100).unwrap();
        }
    };
    for blocks in [0, 3] {
        let (mut direct, mut from_trace) = (Vec::new(), Vec::new());
        record(blocks);
        assert_eq!(pool.write_recording(&mut direct), Ok(()));
        record(blocks);
        pool.finish_recording().unwrap().write(&mut from_trace).unwrap();
        assert_eq!(direct, from_trace);
    }
}

#[test]
fn a_watcher_hears_of_every_held_page_and_its_panics_do_no_harm() {
    let pool = cpu_pool(64 * MIB);
    let child = pool.child().build().unwrap();
    assert!(child.watch(|_, _| ()).is_err());
    let early = pool.alloc(1 << 20).unwrap();
    let (sender, changes) = std::sync::mpsc::channel();
    let watcher = move |change, pages: std::ops::Range<usize>| {
        let len = pages.len() as isize;
        sender.send(if change == Change::Committed { len } else { -len }).unwrap();
        panic!("in the watcher");
    };
    pool.watch(watcher).unwrap();
    let late = child.alloc(8 << 20).unwrap();
    drop(early);
    pool.trim().unwrap();

    let held = pool.stats().held_bytes();
    assert_eq!(changes.try_iter().sum::<isize>(), held as isize);
    assert_eq!(pool.held_pages().iter().map(|pages| pages.len()).sum::<usize>(), held);
    assert!(child.held_pages().iter().any(|pages| pages.contains(&late.offset())));
    pool.unwatch().unwrap();
    assert_eq!(changes.try_recv(), Err(std::sync::mpsc::TryRecvError::Disconnected));
}
