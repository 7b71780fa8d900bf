//! The CUDA back end: it launches the kernels of `kernels/` through the driver, which is loaded at run time.
//!
//! Everything runs in order on one stream. Each `Args` struct here mirrors the one of its kernel, field for field.
//!
//! `Cuda` is built from `driver`, `card`, `view`, `stream`, `module`, `batch`, `graphs` and `timer`, none of which
//! knows of it. The other files are its methods.

mod arrays;
mod attention;
mod backend;
mod batch;
mod candidates;
mod card;
mod codes;
mod cublas;
mod delta_net;
mod driver;
mod experts;
mod graphs;
mod matmul;
mod module;
mod probe;
mod quantised;
mod reduce;
mod rescale;
mod rows;
mod sample;
mod stream;
mod timer;
mod view;
mod weights;
mod wgmma;

use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute as Attribute;

use candidates::{Candidate, Candidates};
pub(crate) use card::Card;
use driver::{Address, Context, Growing, Kernel};
pub(crate) use driver::{count, is_absent};
use graphs::Graphs;
use module::Module;
use stream::Stream;
use timer::Timer;

use crate::Result;
use crate::numerics::{Numerics, Order};

const WARP: usize = 32;

pub(crate) struct Cuda {
    name: String,
    card: Card,
    numerics: Numerics,
    order: Order,
    multiprocessors: usize,
    candidates: Candidates,
    graphs: Graphs,
    /// Working memory of the op that is running.
    scratch: Growing,
    /// An op's results, on their way to a quantised tensor.
    unquantised: Growing,
    timer: Option<Timer>,
    cublas: Option<cublas::Cublas>,
    /// Dropping it waits for the kernels, so it comes before their module.
    stream: Stream,
    module: Module,
    context: Arc<Context>,
}

/// Fails, without taking any of its memory, unless this build has kernels that the GPU can run in this profile.
pub(crate) fn check_usable(ordinal: usize, numerics: Numerics) -> Result<()> {
    Card::for_profile(ordinal, numerics)?;
    module::check_built()
}

/// The name of each candidate that the GPU can run in this profile, with the work of `samebits bench` that it changes.
pub(crate) fn candidates(ordinal: usize, numerics: Numerics) -> Result<Vec<(&'static str, &'static [&'static str])>> {
    candidates::available(Card::for_profile(ordinal, numerics)?.gpu, numerics)
}

impl Cuda {
    pub fn open(ordinal: usize, numerics: Numerics) -> Result<Self> {
        let card = Card::for_profile(ordinal, numerics)?;
        let gpu = card.gpu;
        let candidates = Candidates::from_environment(gpu, numerics)?;
        let context = Context::retain(gpu)?;
        Ok(Self {
            name: format!("cuda:{ordinal} ({})", card.name),
            card,
            numerics,
            order: numerics.order(),
            multiprocessors: gpu.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            graphs: Graphs::default(),
            scratch: Growing::default(),
            unquantised: Growing::default(),
            timer: None,
            cublas: None,
            module: Module::load(&context, gpu)?,
            stream: Stream::new(&context, candidates.has(Candidate::EarlyLaunch))?,
            candidates,
            context,
        })
    }

    /// Chooses tiles as if the GPU had one multiprocessor, so that small shapes reach the tiles meant for large ones.
    pub fn with_largest_tiles(self) -> Self {
        Self { name: format!("{} with its largest tiles", self.name), multiprocessors: 1, ..self }
    }

    fn kernel(&mut self, name: &'static str) -> Result<Kernel> {
        self.module.kernel(name, &mut self.stream)
    }

    /// Launches `blocks` blocks, each of enough whole warps for `threads`, up to the kernel's limit.
    fn launch<A: Copy>(&mut self, name: &'static str, blocks: usize, threads: usize, args: A) -> Result<()> {
        let kernel = self.kernel(name)?;
        self.stream.launch(kernel, blocks, threads.clamp(1, kernel.threads).next_multiple_of(WARP), args)
    }

    /// Launches a kernel whose threads share the quads of `view`, or whose warps share its segments.
    fn launch_over<A: Copy>(&mut self, name: &'static str, view: view::View, args: A) -> Result<()> {
        let threads =
            if view.grouping().is_some() { view.segments() * WARP } else { view.rows * view.cols.div_ceil(4) };
        self.launch_threads(name, threads, args)
    }

    /// Launches about this many threads, of a kernel that shares its work among however many there are.
    fn launch_threads<A: Copy>(&mut self, name: &'static str, threads: usize, args: A) -> Result<()> {
        const MOST_BLOCKS: usize = 1 << 20;
        let blocks = threads.div_ceil(self.kernel(name)?.threads).min(MOST_BLOCKS);
        self.launch(name, blocks, threads, args)
    }

    /// Regions of these sizes in bytes, which hold nothing in particular and last until the next call.
    fn scratch<const N: usize>(&mut self, sizes: [usize; N]) -> Result<[Address; N]> {
        let sizes = sizes.map(|bytes| bytes.next_multiple_of(256));
        let mut next = self.scratch.reserve(&self.context, sizes.iter().sum(), "the GPU's working memory")?;
        Ok(sizes.map(|bytes| {
            let start = next;
            next = next.offset(bytes);
            start
        }))
    }
}
