//! The legacy stream, beside the blocking streams that the driver orders it with.

use cudarc::driver::result::stream::{self, StreamKind};
use cudarc::driver::{CudaContext, CudaStream};
use device_arena::{Arena, CudaDevice, ErrorKind};
use std::sync::Arc;

use crate::conformance::contents;
use crate::support::StandIn;
use crate::support::kernels::{Kernels, capture};

/// Runs `test` with an arena on the legacy stream, and each kind of blocking stream in turn.
fn beside_blocking_streams(test: impl Fn(&Arena<CudaDevice>, &Arc<CudaStream>, &Kernels)) {
    let _driver = StandIn::start();
    let context = CudaContext::new(0).unwrap();
    let device = CudaDevice::builder().stream(&context.default_stream()).build().unwrap();
    let (arena, kernels) = (Arena::new(device), Kernels::load(&context));
    let made = stream::create(StreamKind::Default).unwrap();
    // SAFETY: the stream is of this context, and is destroyed after its last use.
    unsafe {
        test(&arena, &context.wrap_borrowed_stream(made), &kernels);
        stream::destroy(made).unwrap();
    }
    test(&arena, &context.per_thread_stream(), &kernels);
}

#[test]
fn the_legacy_stream_is_ordered_with_blocking_streams() {
    beside_blocking_streams(|arena, blocking, kernels| {
        let mut block = arena.alloc(2).unwrap();
        block.zero().unwrap();
        kernels.fill(blocking, &mut block, 7);
        assert_eq!(contents(block.view()), [7, 7]);
    });
}

#[test]
fn the_legacy_stream_leaves_a_blocking_streams_capture_valid() {
    beside_blocking_streams(|arena, blocking, kernels| {
        let [mut in_graph, mut x, mut y] = [(); 3].map(|()| arena.alloc(12).unwrap());
        let mut strided = arena.empty::<u8>(&[9, 2]).unwrap();
        let (_, results) = capture(blocking, || {
            kernels.fill(blocking, &mut in_graph, 7);
            let column = strided.view_mut().narrow(1, 0..1).unwrap().zero();
            [x.zero(), y.copy_from(&x), x.copy_from_host(&[0; 12]), column]
        });
        assert_eq!(results.map(|result| result.unwrap_err().kind()), [ErrorKind::Capturing; 4]);
    });
}
