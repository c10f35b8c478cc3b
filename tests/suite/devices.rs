use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use device_arena::ErrorKind::{InvalidInput, NotHostMemory, OutOfMemory, Overflow, Unavailable};
use device_arena::{
    Alignment, Arena, CpuDevice, Data, Device, DeviceId, Pool, WrappedDevice, open,
};

use crate::{MIB, refused};

#[repr(align(256))]
struct Aligned([u8; 2048]);

#[test]
fn ids_are_parsed_as_they_are_shown() {
    for name in ["cpu", "cuda:0", "opencl:1", "pinned:12"] {
        assert_eq!(name.parse::<DeviceId>().unwrap().to_string(), name);
    }
    for name in ["", "gpu", "cuda:", "cuda:-1", "cuda:x", "cuda:0:1"] {
        refused(open(name), InvalidInput, &["not a device"]);
    }
    refused(open("cpu:1"), Unavailable, &["cpu:1"]);
}

#[test]
#[cfg(not(any(feature = "cuda", feature = "opencl")))]
fn a_back_end_that_is_not_compiled_in_names_its_feature() {
    refused(open("cuda:0"), Unavailable, &["`cuda` feature"]);
    refused(open("opencl:1"), Unavailable, &["`opencl` feature"]);
}

#[test]
fn a_capacity_that_the_system_refuses_is_an_error() {
    refused(CpuDevice::builder().capacity(1 << 60).build(), OutOfMemory, &["refused to map"]);
    refused(CpuDevice::builder().capacity(usize::MAX).build(), Overflow, &["capacity"]);
    let huge = Alignment::new(1 << 63).unwrap();
    refused(CpuDevice::builder().alignment(huge).build(), OutOfMemory, &["refused to map"]);
}

#[test]
fn devices_without_a_byte_serve_only_empty_blocks() {
    let none: [Box<dyn Device>; 2] = [
        Box::new(CpuDevice::builder().capacity(0).build().unwrap()),
        Box::new(WrappedDevice::from_vec(vec![])),
    ];
    for device in none {
        let arena = Arena::new(device);
        assert_eq!(arena.zeros::<f64>(&[0, 3]).unwrap().as_slice().unwrap(), [0.0; 0]);
        refused(arena.alloc(1), OutOfMemory, &["1 byte"]);
        let pool = Pool::new(arena.into_device()).unwrap();
        assert_eq!(pool.zeros::<f64>(&[0]).unwrap().as_slice().unwrap(), [0.0; 0]);
        refused(pool.alloc(1), OutOfMemory, &["capacity"]);
    }
}

#[test]
fn a_wrapper_skips_to_the_first_boundary_and_is_usable_to_its_last_byte() {
    let mut buffer = Aligned([0; 2048]);
    let arena = Arena::new(WrappedDevice::from_slice(&mut buffer.0[1..1259]));
    assert_eq!(arena.device().size(), 1003);
    arena.alloc(512).unwrap();
    arena.alloc(491).unwrap().into_slice().unwrap().fill(7);
    refused(arena.alloc(1), OutOfMemory, &["1003 bytes"]);
    assert_eq!((arena.used_bytes(), arena.alloc(0).unwrap().len()), (1003, 0));
    drop(arena);
    assert_eq!(buffer.0[1257..1260], [7, 7, 0]);
}

#[test]
fn borrowed_memory_is_never_freed_and_owned_memory_exactly_once() {
    let (mut buffer, calls) = (Aligned([9; 2048]), Arc::new(AtomicUsize::new(0)));
    let start = NonNull::from(&mut buffer.0).cast();
    let owned = || {
        let calls = calls.clone();
        // SAFETY: the buffer outlives the devices, and only one of them is used at a time.
        unsafe {
            WrappedDevice::from_raw_with_deleter(start, 2048, move || {
                _ = calls.fetch_add(1, Relaxed)
            })
        }
    };
    // SAFETY: as above.
    drop(unsafe { WrappedDevice::from_raw(start, 2048) });

    let mut device = Arena::new(owned()).into_device();
    assert_eq!(calls.load(Relaxed), 0);
    device.repoint(owned());
    assert_eq!(calls.load(Relaxed), 1);
    let block = Pool::new(device).unwrap().alloc(8).unwrap();
    assert_eq!((calls.load(Relaxed), block.as_slice().unwrap()), (1, &[9; 8][..]));
    drop(block);
    assert_eq!(calls.load(Relaxed), 2);
}

#[test]
fn repointing_keeps_the_id_and_the_alignment() {
    let (mut first, mut second) = (Aligned([1; 2048]), Aligned([2; 2048]));
    let (id, alignment) = ("cpu:3".parse().unwrap(), Alignment::new(8).unwrap());
    let mut device = WrappedDevice::from_slice(&mut first.0).with_id(id).with_alignment(alignment);
    device.repoint(WrappedDevice::from_slice(&mut second.0[3..]));
    assert_eq!((device.id(), device.size()), (id, 2040));
    assert_eq!(Arena::new(&mut device).alloc(1).unwrap().as_slice().unwrap(), [2]);
}

#[test]
fn memory_with_a_gpus_id_stays_out_of_the_hosts_reach() {
    let address = NonNull::new(0x7000_0000 as *mut u8).unwrap();
    // SAFETY: it gets a GPU's id at once.
    let foreign =
        || unsafe { WrappedDevice::from_raw(address, MIB) }.with_id("cuda:1".parse().unwrap());
    let mut repointed = WrappedDevice::from_vec(vec![]);
    repointed.repoint(foreign());
    for device in [foreign(), foreign().with_id(DeviceId::CPU), repointed] {
        let arena = Arena::new(device);
        let mut block = arena.alloc(4).unwrap();
        assert_eq!(block.data(), Data::Device(0x7000_0000));
        refused(block.as_slice(), NotHostMemory, &[]);
        refused(block.copy_from_host(&[0; 4]), NotHostMemory, &[]);
        refused(arena.zeros::<u8>(&[4]), NotHostMemory, &[]);
        assert_eq!(arena.used_bytes(), 256);
    }
}

#[test]
fn an_outside_device_needs_four_methods() {
    struct Outside(Arc<()>, WrappedDevice<'static>);
    // SAFETY: the wrapped device keeps every promise.
    unsafe impl Device for Outside {
        fn id(&self) -> DeviceId {
            "other:2".parse().unwrap()
        }
        fn data(&self) -> Data {
            self.1.data()
        }
        fn size(&self) -> usize {
            self.1.size()
        }
        fn capacity(&self) -> usize {
            self.1.size()
        }
    }
    let alive = Arc::new(());
    let arena = Arena::new(Outside(alive.clone(), WrappedDevice::from_vec(vec![1; 1024])));
    assert_eq!(arena.zeros::<u8>(&[2]).unwrap().to_vec().unwrap(), [0, 0]);
    refused(arena.alloc(1024), OutOfMemory, &["other:2"]);
    drop(arena.into_device().0);
    assert_eq!(Arc::strong_count(&alive), 1);
}
