//! A hit at rank 4, beside a map behind a lock.

mod support;

use std::collections::HashMap;
use std::hint::black_box;
use std::sync::{Arc, RwLock};

use device_arena::{CpuDevice, DType, Shape, ShapeCache};
use support::{Table, on_threads, race};

const HITS: usize = 1_000_000;

fn main() {
    let mut table = Table::new("ns for a hit", &["ShapeCache", "RwLock map", "ratio"], 2);
    for (threads, count) in [(1, 1), (1, 64), (2, 1), (2, 64)] {
        let shapes: Vec<_> =
            (1..=count).map(|n| Shape::new(DType::F32, &[8, 12, n, 64]).unwrap()).collect();
        let cache = ShapeCache::new(CpuDevice::new().unwrap()).unwrap();
        let entry = |shape: &Shape| (shape.descriptor().to_vec(), Arc::new(shape.clone()));
        let map: RwLock<HashMap<Vec<i64>, Arc<Shape>>> =
            RwLock::new(shapes.iter().map(entry).collect());
        let keys = |thread: usize| {
            shapes.iter().cycle().skip(thread * count / 2).take(HITS).map(black_box)
        };

        let ours =
            |thread| keys(thread).for_each(|shape| _ = black_box(cache.intern(shape).unwrap()));
        let theirs = |thread| {
            keys(thread)
                .for_each(|shape| _ = black_box(map.read().unwrap()[shape.descriptor()].clone()))
        };
        let times = race(
            11,
            &mut [Box::new(|| on_threads(threads, ours)), Box::new(|| on_threads(threads, theirs))],
        );
        let each = 1e9 / HITS as f64;
        table.row(
            &format!("{threads} thread(s), {count} shape(s)"),
            vec![times[0] * each, times[1] * each, times[1] / times[0]],
        );
    }
}
