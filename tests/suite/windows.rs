//! What Windows has committed, by its own account, is what the allocators say that they hold.

use device_arena::{Arena, CpuDevice, Device};
use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_RESERVE, MEMORY_BASIC_INFORMATION, VirtualQuery,
};

use crate::{MIB, cpu, cpu_pool};

/// The committed bytes among the device's addresses, all of which must be reserved.
fn committed(device: &dyn Device) -> usize {
    let start = device.data().host().unwrap().as_ptr();
    let (mut offset, mut total) = (0, 0);
    while offset < device.capacity() {
        let (mut region, at) = (MEMORY_BASIC_INFORMATION::default(), start.wrapping_add(offset));
        // SAFETY: the call only fills in `region`.
        assert_ne!(unsafe { VirtualQuery(at.cast(), &mut region, size_of_val(&region)) }, 0);
        let len = region.RegionSize.min(device.capacity() - offset);
        match region.State {
            MEM_COMMIT => total += len,
            state => assert_eq!(state, MEM_RESERVE),
        }
        offset += len;
    }
    total
}

#[test]
fn a_device_commits_nothing_until_it_grows_and_decommits_what_it_returns() {
    let mut device = CpuDevice::new().unwrap();
    let page = device.page_size().unwrap().get();
    assert_eq!((device.capacity(), committed(&device)), (128 << 30, 0));
    device.reserve(16 * MIB + 1).unwrap();
    assert_eq!(committed(&device), 16 * MIB + page);
    // SAFETY: nothing uses the device.
    unsafe { device.release(MIB + 1..9 * MIB).unwrap() };
    assert_eq!(committed(&device), 8 * MIB + 2 * page);
    device.trim(0).unwrap();
    assert_eq!(committed(&device), 0);
}

#[test]
fn an_arena_commits_what_it_holds() {
    let mut arena = Arena::new(cpu());
    arena.zeros::<u8>(&[9 * MIB]).unwrap();
    assert!(arena.held_bytes() >= 9 * MIB);
    assert_eq!(committed(arena.device()), arena.held_bytes());
    arena.reset();
    arena.trim_to(MIB).unwrap();
    assert_eq!((committed(arena.device()), arena.held_bytes()), (MIB, MIB));
}

#[test]
fn a_pool_at_its_limit_commits_what_it_holds_after_every_step() {
    let (pool, mut random) = (cpu_pool(8 * MIB), fastrand::Rng::with_seed(1));
    let mut blocks = Vec::new();
    for step in 0..600 {
        match pool.alloc(random.usize(..2 * MIB) >> random.u32(..6)) {
            Ok(mut block) => {
                block.as_mut_slice().unwrap().fill(1);
                blocks.push(block);
            }
            Err(_) => blocks.retain(|_| random.bool()),
        }
        if step % 50 == 0 {
            pool.trim().unwrap();
        }
        assert_eq!(committed(pool.device()), pool.stats().held_bytes(), "step {step}");
    }
    let stats = pool.stats();
    assert!(stats.high_water() > 8 * MIB && stats.held_peak() <= 8 * MIB, "{stats:?}");
    drop(blocks);
    pool.trim().unwrap();
    assert_eq!(committed(pool.device()), 0);
}
