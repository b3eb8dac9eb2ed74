//! Allocating, copying and filling.

use super::{Out, Status, blocking, call, status};
use crate::{
    driver::{Driver, Handle},
    error::ensure,
    memory::is_on_device,
    settings::SETTINGS,
};

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) -> Status {
    call(|driver| free.set(driver.free_bytes(driver.current()?)).and(total.set(SETTINGS.memory)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<u64>, bytes: u64) -> Status {
    call(|driver| address.set(driver.allocate(bytes)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Status {
    status(blocking(Driver::drain).and_then(|()| blocking(|driver| driver.free(address))))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(address: Out<u64>, bytes: u64, _flags: u32) -> Status {
    call(|driver| address.set(driver.pin(bytes)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(address: Out<u64>, bytes: u64) -> Status {
    call(|driver| address.set(driver.pin(bytes)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostGetDevicePointer_v2(on_device: Out<u64>, address: u64, _flags: u32) -> Status {
    call(|driver| {
        ensure!(driver.memory.is_pinned(address), InvalidValue, "{address:#x} is not pinned");
        on_device.set(address)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: u64) -> Status {
    status(blocking(Driver::drain).and_then(|()| blocking(|driver| driver.unpin(address))))
}

/// Defines the synchronous and the asynchronous copy in one direction.
macro_rules! copies {
    ($synchronous:ident, $asynchronous:ident, to_device: $to_device:literal, from_device: $from_device:literal) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $synchronous(to: u64, from: u64, bytes: u64) -> Status {
            // SAFETY: the caller's promise is the same.
            unsafe { copy((to, $to_device), (from, $from_device), bytes, None) }
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $asynchronous(to: u64, from: u64, bytes: u64, stream: Handle) -> Status {
            // SAFETY: the caller's promise is the same.
            unsafe { copy((to, $to_device), (from, $from_device), bytes, Some(stream)) }
        }
    };
}

copies!(cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2, to_device: true, from_device: false);
copies!(cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2, to_device: false, from_device: true);
copies!(cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2, to_device: true, from_device: true);

/// Each address comes with whether it should be on a card.
///
/// # Safety
/// As for [`crate::driver::Driver::copy`].
unsafe fn copy(to: (u64, bool), from: (u64, bool), bytes: u64, stream: Option<Handle>) -> Status {
    call(|driver| {
        for (address, on_device) in [to, from] {
            let side = if on_device { "a device" } else { "a host" };
            ensure!(
                bytes == 0 || is_on_device(address) == on_device,
                InvalidValue,
                "{address:#x} is not {side} address"
            );
        }
        // SAFETY: as promised.
        unsafe { driver.copy(to.0, from.0, bytes, stream) }
    })
}

/// Defines the two fills with one type of value. Neither waits.
macro_rules! fills {
    ($in_legacy_stream:ident, $in_stream:ident, $value:ty) => {
        #[unsafe(no_mangle)]
        extern "C" fn $in_legacy_stream(to: u64, value: $value, count: u64) -> Status {
            $in_stream(to, value, count, Handle::NULL)
        }

        #[unsafe(no_mangle)]
        extern "C" fn $in_stream(to: u64, value: $value, count: u64, stream: Handle) -> Status {
            call(|driver| driver.fill(to, &value.to_le_bytes(), count, stream))
        }
    };
}

fills!(cuMemsetD8_v2, cuMemsetD8Async, u8);
fills!(cuMemsetD16_v2, cuMemsetD16Async, u16);
fills!(cuMemsetD32_v2, cuMemsetD32Async, u32);
