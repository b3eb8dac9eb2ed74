//! The exported C functions: a thin shell that turns pointers into values, and errors into numbers.

mod blas;
mod devices;
mod graphs;
mod kernels;
mod memory;
mod nccl;
mod streams;
mod virtual_memory;

use std::{
    mem::MaybeUninit,
    sync::{Condvar, Mutex, PoisonError},
};

use crate::{
    driver::Driver,
    error::{Code, Result},
};

/// Empty until `cuInit`. One lock serves all, and work is done under it.
static DRIVER: Mutex<Option<Driver>> = Mutex::new(None);
/// Wakes the threads that wait for another rank.
static NEWS: Condvar = Condvar::new();

/// A `CUresult`, a `cublasStatus_t` or an `ncclResult_t`.
type Status = u32;

/// Where a function leaves a result.
#[repr(transparent)]
struct Out<'a, T>(Option<&'a mut MaybeUninit<T>>);

impl<T> Out<'_, T> {
    fn set(self, value: T) -> Result {
        self.0.ok_or_else(|| Code::InvalidValue.because("a null pointer for a result"))?.write(value);
        Ok(())
    }
}

fn tell_news(driver: &mut Option<Driver>, body: impl FnOnce(&mut Driver) -> Result) -> Result {
    let driver = driver.as_mut().ok_or(Code::NotInitialized)?;
    let outcome = body(driver);
    if std::mem::take(&mut driver.has_news) {
        NEWS.notify_all();
    }
    outcome
}

/// For a function that may answer "not ready".
fn query(body: impl FnOnce(&mut Driver) -> Result) -> Status {
    status(tell_news(&mut DRIVER.lock().unwrap_or_else(PoisonError::into_inner), body))
}

fn call(body: impl FnOnce(&mut Driver) -> Result) -> Status {
    status(blocking(body))
}

/// Sleeps without the lock for as long as `body` is not ready, so that other threads go on.
fn blocking(body: impl FnOnce(&mut Driver) -> Result) -> Result {
    let mut driver = DRIVER.lock().unwrap_or_else(PoisonError::into_inner);
    let mut outcome = tell_news(&mut driver, body);
    while outcome.as_ref().is_err_and(|error| error.code == Code::NotReady) {
        driver = NEWS.wait(driver).unwrap_or_else(PoisonError::into_inner);
        outcome = tell_news(&mut driver, Driver::resume);
    }
    outcome
}

fn status(outcome: Result) -> Status {
    let Err(error) = outcome else { return 0 };
    error.explain();
    error.code as Status
}
