//! Answering Ctrl-C during work that doesn't hold the GIL.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::thread;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

/// Taking the GIL can mean waiting 5 ms for another thread, so it isn't done more often than this.
const INTERVAL: Duration = Duration::from_millis(100);

pub struct Signals {
    checked: Instant,
}

impl Signals {
    pub fn new() -> Self {
        Self { checked: Instant::now() }
    }

    /// Runs Python's signal handlers if they are due, and returns what they raise.
    pub fn check(&mut self) -> PyResult<()> {
        if self.checked.elapsed() < INTERVAL {
            return Ok(());
        }
        self.checked = Instant::now();
        Python::attach(|py| py.check_signals())
    }

    /// Waits for another thread's call to end.
    pub fn lock<'a, T>(&mut self, mutex: &'a Mutex<T>) -> PyResult<MutexGuard<'a, T>> {
        loop {
            match mutex.try_lock() {
                Ok(guard) => return Ok(guard),
                Err(TryLockError::Poisoned(_)) => return Err(PyRuntimeError::new_err("an earlier call has panicked")),
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(1)),
            }
            self.check()?;
        }
    }

    /// Waits for work that can't be stopped, such as a download. If interrupted, it leaves that to finish unseen.
    pub fn wait_for<T: Send + 'static>(&mut self, work: impl FnOnce() -> T + Send + 'static) -> PyResult<T> {
        let (sender, receiver) = channel();
        thread::Builder::new().spawn(move || sender.send(work()).is_ok())?;
        loop {
            match receiver.recv_timeout(INTERVAL) {
                Ok(result) => return Ok(result),
                Err(RecvTimeoutError::Timeout) => self.check()?,
                Err(RecvTimeoutError::Disconnected) => return Err(PyRuntimeError::new_err("the work has panicked")),
            }
        }
    }
}
