//! User objects with one reference, which moves to a graph that is being captured.

use crate::driver::*;

const NO_DESTRUCTOR_SYNC: u32 = 1;
const MOVE: u32 = 1;

pub struct UserObject {
    data: usize,
    destructor: extern "C" fn(usize),
}

impl Drop for UserObject {
    /// The driver is locked, so a destructor that calls it, which `cuda.h` forbids, hangs.
    fn drop(&mut self) {
        (self.destructor)(self.data);
    }
}

export! {
    fn cuUserObjectCreate(
        driver, object: *mut usize, data: usize, destructor: extern "C" fn(usize), count: u32, flags: u32,
    ) {
        require(flags == NO_DESTRUCTOR_SYNC, INVALID_VALUE)?;
        require(count == 1, NOT_SUPPORTED)?;
        *object = driver.new_handle();
        driver.user_objects.insert(*object, UserObject { data, destructor });
    }

    fn cuGraphRetainUserObject(driver, graph: usize, object: usize, count: u32, flags: u32) {
        require((count, flags) == (1, MOVE), NOT_SUPPORTED)?;
        let capture = driver.captures.get_mut(&graph).ok_or(NOT_SUPPORTED)?;
        capture.user_objects.push(driver.user_objects.remove(&object).ok_or(INVALID_VALUE)?);
    }
}
