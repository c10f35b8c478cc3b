//! Capturing requests into graphs, and what is refused meanwhile.

use device_arena::interop::Staging;
use device_arena::{Arena, CudaDevice, DType, Device, ErrorKind, Order, Shape};

use crate::conformance::{MIB, contents};
use crate::support::kernels::{Kernels, capture};
use crate::{driver, second_stream};

#[test]
fn a_graph_replays_on_the_captured_addresses_after_growth() {
    let _driver = driver();
    let mut arena = Arena::new(CudaDevice::new(0).unwrap());
    let stream = arena.device().cuda_stream().clone();
    let kernels = Kernels::load(stream.context());
    let shapes = Arena::new(CudaDevice::builder().stream(&stream).build().unwrap());
    let shape = Shape::with_order(DType::F32, &[2, 3], Order::ColumnMajor).unwrap();
    let descriptor = shapes.shape_block(&shape).unwrap();

    let x = arena.tensor(shape.clone()).unwrap().typed::<f32>().unwrap();
    let (graph, captured) = capture(&stream, || {
        let mut y = arena.zeros::<f32>(&[2, 3]).unwrap();
        let scratch = arena.scope(|scope| {
            let mut scratch = scope.zeros::<f32>(&[2, 3])?;
            kernels.gather(&stream, &mut scratch, &x, &descriptor.block()?);
            y.copy_from(&scratch)
        });
        scratch.map(|()| (x.data(), y.data())).unwrap()
    });

    for scale in [1.0, 10.0] {
        arena.reset();
        let mut x = arena.tensor(shape.clone()).unwrap().typed::<f32>().unwrap();
        let y = arena.empty::<f32>(&[2, 3]).unwrap();
        assert_eq!((x.data(), y.data()), captured);
        arena.alloc(arena.held_bytes() + 64 * MIB).unwrap();
        x.copy_from_host(&[1.0, 4.0, 2.0, 5.0, 3.0, 6.0].map(|value| value * scale)).unwrap();
        graph.launch().unwrap();
        assert_eq!(y.to_vec().unwrap(), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0].map(|value| value * scale));
    }
}

#[test]
fn an_arena_grows_during_a_capture() {
    let _driver = driver();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let stream = arena.device().cuda_stream();
    let kernels = Kernels::load(stream.context());
    let (graph, block) = capture(stream, || {
        let mut block = arena.alloc(5 * MIB).unwrap();
        kernels.fill(stream, &mut block, 3);
        block
    });
    graph.launch().unwrap();
    assert_eq!(contents(block.view()), vec![3; 5 * MIB]);
}

#[test]
fn what_a_graph_cannot_hold_is_refused_and_the_capture_survives() {
    let _driver = driver();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let (stream, second) = (arena.device().cuda_stream(), second_stream(arena.device()));
    let mut staging = Staging::new(crate::support::pinned(8).unwrap()).unwrap();
    let mut block = arena.alloc(8).unwrap();
    block.copy_from_host(&[1; 8]).unwrap();
    arena.scope(|scope| scope.alloc(4 * MIB).map(drop)).unwrap();

    let (graph, results) = capture(stream, || {
        block.zero().unwrap();
        [
            arena.trim(),
            arena.shape_block(&Shape::new(DType::F32, &[1]).unwrap()).map(drop),
            arena.device().synchronize(),
            block.stream().unwrap().synchronize(),
            block.copy_from_host(&[2; 8]),
            block.copy_to_host(&mut [0; 8]),
            block.use_on(&second),
            staging.upload(0, &mut block),
            staging.download(0, &block),
        ]
    });
    assert_eq!(
        results.map(|result| result.map_err(|error| error.kind())),
        [Err(ErrorKind::Capturing); 9]
    );
    assert_eq!(contents(block.view()), [1; 8]);
    graph.launch().unwrap();
    assert_eq!(contents(block.view()), [0; 8]);
}

#[test]
fn other_devices_of_the_context_leave_a_capture_intact() {
    let _driver = driver();
    let captured = Arena::new(CudaDevice::new(0).unwrap());
    let mut block = captured.alloc(8).unwrap();
    let (graph, ()) = capture(captured.device().cuda_stream(), || {
        block.zero().unwrap();
        let mut other = Arena::new(CudaDevice::new(0).unwrap());
        assert_eq!(other.zeros::<u8>(&[9]).unwrap().to_vec().unwrap(), [0; 9]);
        other.reset();
        assert_eq!(other.trim().unwrap_err().kind(), ErrorKind::Capturing);
    });
    graph.launch().unwrap();
    assert_eq!(contents(block.view()), [0; 8]);
}

#[test]
fn a_stream_that_has_joined_the_capture_may_use_its_blocks() {
    let _driver = driver();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let (stream, second) = (arena.device().cuda_stream(), second_stream(arena.device()));
    let kernels = Kernels::load(stream.context());
    let mut result = arena.alloc(8).unwrap();
    let (graph, ()) = capture(stream, || {
        second.as_cuda().unwrap().join(stream).unwrap();
        let forked = arena.scope(|scope| {
            let mut scratch = scope.alloc(8)?;
            scratch.use_on(&second)?;
            kernels.fill(second.as_cuda().unwrap(), &mut scratch, 5);
            result.copy_from(&scratch)
        });
        forked.unwrap();
    });
    graph.launch().unwrap();
    assert_eq!(contents(result.view()), [5; 8]);
}
