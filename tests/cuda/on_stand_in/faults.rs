//! Each driver call of each operation, failed in turn.

use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUresult;
use device_arena::interop::Staging;
use device_arena::{Arena, CudaDevice, Device, DeviceKind, ErrorKind, Result, Stream};

use crate::conformance::{MIB, contents, pattern};
use crate::support::StandIn;

/// When one of these fails, what it was to free stays. That is the only leak allowed.
const FREEING: [&str; 10] = [
    "cuDevicePrimaryCtxRelease_v2",
    "cuEventDestroy_v2",
    "cuMemAddressFree",
    "cuMemFreeAsync",
    "cuMemFreeHost",
    "cuMemFree_v2",
    "cuMemRelease",
    "cuMemUnmap",
    "cuModuleUnload",
    "cuStreamDestroy_v2",
];

/// Runs `operation` on a fresh `setup` with its first call failing, then its second, and so on.
/// `check` sees the state afterwards, and whether the operation succeeded.
fn sweep<S>(
    setup: impl Fn(&StandIn) -> S,
    operation: impl Fn(&mut S) -> Result<()>,
    check: impl Fn(&mut S, bool),
) {
    let driver = StandIn::start();
    for nth in 1.. {
        driver.reset();
        let mut state = setup(&driver);
        driver.fail(None, nth, CUresult::CUDA_ERROR_UNKNOWN);
        let result = operation(&mut state);
        let Some(failed) = driver.stop_failing() else {
            assert!(nth > 1 && result.is_ok(), "{result:?}");
            return check(&mut state, true);
        };
        if let Err(error) = &result {
            assert!(error.to_string().contains("CUDA_ERROR_UNKNOWN"), "{failed}: {error}");
            assert_ne!(error.kind(), ErrorKind::InvalidInput);
        }
        check(&mut state, result.is_ok());
        drop(state);
        // A drop that could not wait has left its memory to the next wait.
        for gpu in [1, 0] {
            CudaDevice::builder().index(gpu).capacity(0).build().unwrap().synchronize().unwrap();
        }

        let leaks = driver.leaks();
        // `CudaContext::new` keeps its reference if this query, which follows it, fails.
        let in_cudarc = failed == "cuDeviceGetAttribute" && leaks == "context references: 1";
        let excused = in_cudarc || FREEING.contains(&&*failed);
        assert!(leaks.is_empty() || excused, "call {nth}, {failed}, leaked {leaks}");
        assert_eq!(driver.misuse(), "", "call {nth}, {failed}");
    }
}

/// Six MiB with a pattern at the start, and work queued at the end.
fn device(_: &StandIn) -> CudaDevice {
    let mut device = CudaDevice::new(0).unwrap();
    device.reserve(6 * MIB).unwrap();
    device.copy_from_host(0, &pattern(1, 99)).unwrap();
    device.zero(6 * MIB - 9, 9).unwrap();
    device
}

/// The pattern is there, and the device can still grow and use every page.
fn is_intact(device: &mut CudaDevice, _: bool) {
    device.reserve(12 * MIB).unwrap();
    (1..=12).for_each(|end| device.zero(end * MIB - 1, 1).unwrap());
    let mut bytes = [0; 99];
    device.copy_to_host(0, &mut bytes).unwrap();
    assert_eq!(bytes[..], pattern(1, 99));
}

#[test]
fn opening_and_dropping() {
    sweep(|_| (), |()| CudaDevice::builder().capacity(MIB).build().map(drop), |(), _| ());
    sweep(|_| (), |()| crate::support::pinned(8).map(drop), |(), _| ());
    let shared = || CudaDevice::builder().capacity(MIB).peers([1]).exportable(true).rdma(true);
    sweep(|_| (), |()| shared().build()?.reserve(1), |(), _| ());
    sweep(
        |driver| driver.set("virtual memory", 0),
        |()| CudaDevice::builder().capacity(MIB).build().map(drop),
        |(), _| (),
    );
}

#[test]
fn wrapping_a_slice() {
    sweep(
        |_| {
            let stream = CudaContext::new(0).unwrap().default_stream();
            (Some(stream.alloc_zeros(256).unwrap()), None)
        },
        |(slice, device)| {
            let slice = slice.take().unwrap();
            let builder = CudaDevice::builder().context(slice.context());
            builder.wrap_slice(slice).map(|wrapped| *device = Some(wrapped))
        },
        |_, _| (),
    );
}

#[test]
fn listing() {
    let driver = StandIn::start();
    for nth in 1.. {
        driver.fail(None, nth, CUresult::CUDA_ERROR_UNKNOWN);
        let mut gpus = device_arena::device::available();
        gpus.retain(|(id, _)| id.kind() == DeviceKind::Cuda);
        let failed = driver.stop_failing();
        let count = |text| gpus.iter().filter(|(_, about)| about.contains(text)).count();
        // How many GPUs are described, and how many show the error in place of a description.
        let expected = match failed.as_deref() {
            None => (2, 0),
            Some("cuInit" | "cuDeviceGetCount") => (0, 0),
            Some(_) => (1, 1),
        };
        assert_eq!((count("16.0 GiB"), count("CUDA_ERROR_UNKNOWN")), expected, "{failed:?}");
        if failed.is_none() {
            break;
        }
    }
}

#[test]
fn dropping_with_work_queued() {
    let drop = |device: &mut Option<_>| {
        *device = None;
        Ok(())
    };
    sweep(|driver| Some(device(driver)), drop, |_, _| ());
}

#[test]
fn growth_over_a_hole() {
    sweep(
        |driver| {
            let device = device(driver);
            // SAFETY: nothing uses the page.
            unsafe { device.release(2 * MIB..4 * MIB) }.unwrap();
            device
        },
        |device| device.reserve(10 * MIB),
        |device, grew| {
            assert_eq!(device.size(), if grew { 10 * MIB } else { 2 * MIB });
            is_intact(device, grew);
        },
    );
}

#[test]
fn trimming_and_waiting() {
    sweep(device, |device| device.trim(99), is_intact);
    sweep(device, |device| device.synchronize(), is_intact);
    sweep(device, |device| device.stream().unwrap().synchronize(), is_intact);
}

#[test]
fn trimming_into_a_bundle() {
    // The first bundle starts at 64 MiB.
    let (kept, last) = (68 * MIB, pattern(2, 99));
    sweep(
        |driver| {
            let mut device = device(driver);
            device.reserve(130 * MIB).unwrap();
            device.copy_from_host(kept - 99, &last).unwrap();
            device
        },
        |device| device.trim(kept),
        |device, trimmed| {
            assert!(device.size() == kept || (!trimmed && device.size() > kept));
            let mut bytes = [0; 99];
            device.copy_to_host(kept - 99, &mut bytes).unwrap();
            assert_eq!(bytes[..], last);
        },
    );
}

#[test]
fn strided_copies() {
    sweep(
        |driver| Arena::new(device(driver)),
        |arena| arena.alloc(99).and_then(|_| crate::layouts::transpose_every_way(arena, 3)),
        |arena, _| {
            arena.reset();
            assert_eq!(contents(arena.alloc(99).unwrap().view()), pattern(1, 99));
        },
    );
}

#[test]
fn fills_and_copies() {
    sweep(device, |device| device.zero(MIB, 9), is_intact);
    sweep(device, |device| device.copy_from_host(MIB, &[1; 9]), is_intact);
    sweep(device, |device| device.copy_to_host(0, &mut [0; 9]), is_intact);
}

#[test]
fn use_on_a_second_stream_and_reuse() {
    sweep(
        |driver| {
            let device = device(driver);
            let second = Stream::from_cuda(&device.context().new_stream().unwrap()).unwrap();
            (Arena::new(device), second)
        },
        |(arena, second)| {
            let (source, mut target) = (arena.alloc(9)?, arena.alloc(9)?);
            source.cuda_operand(second.as_cuda().unwrap())?;
            target.copy_from(&source)?;
            arena.reset();
            Ok(())
        },
        |(arena, _), _| {
            arena.reset();
            assert_eq!(contents(arena.alloc(99).unwrap().view()), pattern(1, 99));
        },
    );
}

#[test]
fn staging() {
    sweep(
        |driver| {
            let staging = Staging::new(crate::support::pinned(99).unwrap()).unwrap();
            (Arena::new(device(driver)), staging)
        },
        |(arena, staging)| {
            staging.download(0, &arena.alloc(99)?)?;
            staging.upload(0, &mut arena.alloc(99)?)?;
            staging.is_done()?;
            staging.wait().map(drop)
        },
        |(arena, staging), _| {
            let lent = staging.wait().unwrap().to_vec();
            arena.device().synchronize().unwrap();
            assert_eq!(staging.wait().unwrap(), lent, "a copy was still in flight");
        },
    );
}
