//! A subscriber for the tests, and what the library tells it.

use std::fmt::{Debug, Write};
use std::sync::{Arc, Mutex};

use tracing::{Event, Metadata, Subscriber, field::Field, span};

use crate::{MIB, cpu_arena, cpu_pool};

struct Listener<F>(F);

impl<F: Fn(String) + Send + Sync + 'static> Subscriber for Listener<F> {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }
    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            write!(text, "{field}={value:?} ").unwrap()
        });
        self.0(text);
    }
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

pub fn listening(listener: impl Fn(String) + Send + Sync + 'static, work: impl FnOnce()) {
    // While there is only one subscriber, `tracing` lets a thread that has none turn an event off
    // for all.
    let _second = tracing::Dispatch::new(Listener(drop));
    tracing::subscriber::with_default(Listener(listener), work);
}

/// The events that `work` causes on this thread.
pub fn events(work: impl FnOnce()) -> Vec<String> {
    let log = Arc::new(Mutex::new(Vec::new()));
    let writer = log.clone();
    listening(move |text| writer.lock().unwrap().push(text), work);
    std::mem::take(&mut log.lock().unwrap())
}

#[test]
fn growth_trim_and_failure_are_traced() {
    let log = events(|| {
        let (mut arena, pool) = (cpu_arena(), cpu_pool(MIB));
        arena.alloc(10).unwrap();
        arena.alloc(10).unwrap();
        arena.reset();
        arena.trim().unwrap();
        arena.alloc(1 << 40).unwrap_err();
        pool.alloc(10).unwrap();
        pool.trim().unwrap();
        pool.alloc(2 * MIB).unwrap_err();
    });
    let expected = [
        "arena grew",
        "arena trimmed",
        "arena allocation failed",
        "pool grew",
        "pool trimmed",
        "pool allocation failed",
    ];
    assert!(
        log.len() == expected.len()
            && log.iter().zip(expected).all(|(event, word)| event.contains(word)),
        "{log:?}"
    );
}

#[test]
fn a_subscriber_cannot_take_the_block_that_the_arena_is_carving() {
    thread_local!(static ARENA: device_arena::Arena = cpu_arena());
    let served = Arc::new(Mutex::new(Vec::new()));
    let writer = served.clone();
    let intrude = move |_| writer.lock().unwrap().push(ARENA.with(|arena| arena.alloc(8).is_ok()));
    listening(intrude, || {
        ARENA.with(|arena| {
            [8, MIB].map(|len| arena.alloc(len).map(drop)).into_iter().for_each(Result::unwrap)
        })
    });
    assert_eq!(*served.lock().unwrap(), [false, false]);
}

#[test]
fn a_subscriber_can_read_the_statistics() {
    let pool = cpu_pool(MIB);
    let cache = Arc::new(device_arena::ShapeCache::builder(&pool).build());
    let (seen, watched) = (Arc::new(Mutex::new(Vec::new())), (pool.clone(), cache.clone()));
    let writer = seen.clone();
    let read = move |_| {
        writer.lock().unwrap().push((watched.0.stats().live_bytes(), watched.1.stats().entries()))
    };
    listening(read, || drop(cache.intern_descriptor(&[0, 0, 1, 8192, 1, 99]).unwrap()));
    assert_eq!(*seen.lock().unwrap(), [(48, 0)]);
}

#[test]
fn a_subscriber_that_panics_loses_no_memory() {
    let pool = cpu_pool(8 * MIB);
    let cache = device_arena::KvCache::builder(&pool, 2, 512).build().unwrap();
    let panic = |_| std::panic::resume_unwind(Box::new(()));
    listening(panic, || {
        pool.growable(4 * MIB).unwrap().resize(4 * MIB).unwrap();
        pool.trim().unwrap();
        cache.lookup(&[]).grow(4096).unwrap();
        pool.child().build().unwrap().alloc(8 * MIB).unwrap();
        pool.alloc(9 * MIB).unwrap_err();
        pool.set_limit(MIB).unwrap();
    });
    drop(cache);
    pool.trim().unwrap();
    assert_eq!((pool.stats().live_bytes(), pool.stats().held_bytes()), (0, 0));
    pool.check();
}
