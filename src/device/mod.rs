//! The kernel API: a [`Device`] checks the arguments of each op and runs it on a back end.
//!
//! Ops work on [`Tensor`](crate::ops::Tensor)s, which stay on the device between calls. [`slices`] has a one-call form
//! of each for data in host memory.

pub mod arrays;
mod attention;
pub mod cases;
mod check;
#[cfg_attr(not(feature = "engine"), expect(dead_code, reason = "only `bench` multiplies with it"))]
mod cublas;
mod delta_net;
mod memory;
mod open;
mod ops;
mod reading;
mod rescale;
pub mod slices;
mod strided;

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

pub use open::{DeviceOptions, Target, Targets};

use crate::Result;
use crate::cpu::DefaultFloats;
pub use crate::cpu::Isa;
use crate::numerics::{Numerics, Operand, Order};
use crate::ops::{Backend, Repeated};

/// A CPU or a GPU, with a numerics profile. For one profile, every device gives the same bits.
///
/// ```
/// use samebits::ops::{Format, Reduction, Shape};
///
/// let mut device = samebits::Device::cpu()?;
/// let x = device.tensor(&[1.0, 2.0, 3.0, 4.0], Shape::new(2, 2))?;
/// let mut sums = device.zeros(Shape::new(2, 1), Format::Plain)?;
/// device.reduce(&x, Reduction::Sum, &mut sums)?;
/// assert_eq!(device.to_vec(&sums)?, [3.0, 7.0]);
/// # Ok::<(), samebits::Error>(())
/// ```
pub struct Device {
    backend: Box<dyn Backend>,
    numerics: Numerics,
    /// Marks the objects that this device made. No device has the id 0.
    id: u64,
    /// A GPU's number.
    gpu: Option<usize>,
    fallback_reason: Option<String>,
}

impl Device {
    pub(crate) fn new(backend: Box<dyn Backend>, numerics: Numerics) -> Self {
        Self { backend, numerics, id: unique_id(), gpu: None, fallback_reason: None }
    }

    /// The back end, with this thread in the default floating-point environment until the end of the statement.
    fn backend(&mut self) -> Computing<'_> {
        Computing { backend: &mut self.backend, _floats: DefaultFloats::enter() }
    }

    /// The hardware and instruction set, for people.
    pub fn name(&self) -> String {
        self.backend.name()
    }

    /// The profile that defines its bits.
    pub fn numerics(&self) -> Numerics {
        self.numerics
    }

    /// Whether it computes in host memory.
    pub fn is_cpu(&self) -> bool {
        self.backend.shares_host_memory()
    }

    /// The free bytes of a GPU; `None` for a CPU.
    pub fn free_memory(&self) -> Result<Option<usize>> {
        self.backend.free_memory()
    }

    /// The CPU threads that share each op.
    pub fn threads(&self) -> usize {
        self.backend.threads()
    }

    /// Changes the number of CPU threads, which changes no bit. A GPU and the scalar reference ignore it.
    pub fn set_threads(&mut self, threads: usize) -> Result<()> {
        self.backend.set_threads(open::checked_threads(threads)?)
    }

    /// Changes where later ops cut their sums. Only the audit's control has a use for this: any order but
    /// [`Numerics::order`] gives other bits than the profile's.
    pub fn set_order(&mut self, order: Order) -> Result<()> {
        let known = order.segment != Order::UNCUT || self.numerics.order().segment == Order::UNCUT;
        check::require("set_order", known, || format!("the {} profile has no uncut order", self.numerics))?;
        self.backend.set_order(order);
        Ok(())
    }

    /// Waits until every op issued so far has finished. Reading a result does this by itself.
    pub fn synchronize(&mut self) -> Result<()> {
        self.backend.synchronize()
    }

    /// How long `ops` take: by the clock on a CPU, and on a GPU by its own events, starting from a cold cache.
    pub fn time(&mut self, ops: impl FnOnce(&mut Self) -> Result<()>) -> Result<Duration> {
        self.backend.start_timer()?;
        let start = Instant::now();
        ops(self)?;
        let elapsed = start.elapsed();
        Ok(self.backend.stop_timer()?.unwrap_or(elapsed))
    }

    /// Measures the most floating-point operations a second that the dot product's instruction can do, and the most
    /// bytes a second that can be read from memory. Only the CPU's vector kernels have such probes.
    pub fn probe_ceilings(&mut self, operand: Operand) -> Result<Option<[f64; 2]>> {
        self.backend().probe_ceilings(operand)
    }

    /// Measures the operations a second of the best exact inner loop for integer weights of `bits`, on a CPU.
    pub fn probe_integer_ceiling(&mut self, bits: usize) -> Option<f64> {
        self.backend().probe_integer_ceiling(bits)
    }

    /// Runs `ops`, which a GPU may record and later replay without calling it.
    ///
    /// Calls with one `key` must issue the same ops on the same objects, with the same shapes and order. What tensors,
    /// indices and batches hold may differ. `ops` must not allocate, upload or download.
    pub(crate) fn repeat(&mut self, key: u64, mut ops: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        let begun = self.backend.begin_repeat(key)?;
        if begun == Repeated::Replayed {
            return Ok(());
        }
        let issued = ops(self);
        let ended = self.backend.end_repeat(issued.is_ok());
        match issued.and(ended) {
            // Another thread of the host program spoils a recording by synchronising the GPU.
            Err(_) if begun == Repeated::Record => ops(self),
            result => result,
        }
    }
}

pub(crate) fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

struct Computing<'a> {
    backend: &'a mut Box<dyn Backend>,
    _floats: DefaultFloats,
}

impl Deref for Computing<'_> {
    type Target = Box<dyn Backend>;

    fn deref(&self) -> &Self::Target {
        self.backend
    }
}

impl DerefMut for Computing<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.backend
    }
}
