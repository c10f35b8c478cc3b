//! Cached descriptors under queued kernels and graphs, and planned blocks between streams.

use device_arena::{
    Arena, CudaDevice, DType, Lifetime, Order, PlannedArena, Planner, Pool, Shape, ShapeCache,
    Trace,
};

use crate::conformance::contents;
use crate::support::kernels::{Kernels, capture};
use crate::{driver, second_stream};

const COLUMNS: [f32; 6] = [1.0, 4.0, 2.0, 5.0, 3.0, 6.0];
const ROWS: [f32; 6] = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];

fn shape(order: Order) -> Shape {
    Shape::with_order(DType::F32, &[2, 3], order).unwrap()
}

#[test]
fn an_evicted_descriptor_is_not_reused_under_a_queued_kernel() {
    let _driver = driver();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let (kernels, stream) = (Kernels::load(arena.device().context()), arena.device().cuda_stream());
    let mut x = arena.tensor(shape(Order::ColumnMajor)).unwrap().typed().unwrap();
    x.copy_from_host(&COLUMNS).unwrap();
    // The pool's stream is not the kernels'.
    let pool = Pool::new(CudaDevice::new(0).unwrap()).unwrap();
    let new_cache = || ShapeCache::builder(&pool).bound(0).build();
    for outlives_its_cache in [false, true] {
        let (mut cache, mut y) = (new_cache(), arena.zeros::<f32>(&[2, 3]).unwrap());
        let cached = cache.intern(x.shape()).unwrap();
        if outlives_its_cache {
            cache = new_cache();
        }
        kernels.fill(stream, &mut arena.alloc(8).unwrap(), 0);
        kernels.gather(stream, &mut y, &x, &cached.block());
        let address = cached.data();
        drop(cached);
        assert_eq!(cache.intern(&shape(Order::RowMajor)).unwrap().data(), address);
        assert_eq!(y.to_vec().unwrap(), ROWS);
    }
}

#[test]
fn a_hit_works_during_capture_and_its_address_holds_for_every_replay() {
    let _driver = driver();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let (kernels, stream) = (Kernels::load(arena.device().context()), arena.device().cuda_stream());
    let cache = ShapeCache::new(CudaDevice::builder().stream(stream).build().unwrap()).unwrap();
    let mut x = arena.tensor(shape(Order::ColumnMajor)).unwrap().typed().unwrap();
    let mut y = arena.empty::<f32>(&[2, 3]).unwrap();
    cache.intern(x.shape()).unwrap();
    let (graph, _held) = capture(stream, || {
        assert!(cache.intern(y.shape()).is_err(), "a miss would have to upload");
        let cached = cache.intern(x.shape()).unwrap();
        kernels.gather(stream, &mut y, &x, &cached.block());
        cached
    });
    for scale in [1.0, 2.0] {
        cache.clear().unwrap();
        cache.intern(y.shape()).unwrap();
        x.copy_from_host(&COLUMNS.map(|value| value * scale)).unwrap();
        graph.launch().unwrap();
        assert_eq!(y.to_vec().unwrap(), ROWS.map(|value| value * scale));
    }
}

#[test]
fn a_planned_blocks_successor_waits_for_its_second_stream() {
    let _driver = driver();
    let trace = Trace::new([Lifetime::new("a", 0..1, 999), Lifetime::new("b", 1..2, 999)]).unwrap();
    let arena =
        PlannedArena::new(CudaDevice::new(0).unwrap(), &Planner::new().plan(&trace).unwrap())
            .unwrap();
    let (kernels, second) =
        (Kernels::load(arena.device().context()), second_stream(arena.device()));
    let mut a = arena.alloc(999).unwrap();
    a.use_on(&second).unwrap();
    kernels.fill(second.as_cuda().unwrap(), &mut a, 7);
    drop(a);
    let mut b = arena.alloc(999).unwrap();
    b.zero().unwrap();
    arena.device().cuda_stream().synchronize().unwrap();
    second.synchronize().unwrap();
    assert_eq!(contents(b.view()), [0; 999]);
}
