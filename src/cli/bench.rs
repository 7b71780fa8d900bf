//! `samebits bench`.

use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use samebits::bench::{self, Ceilings, Heads, IntegerCeilings, Kernel, Meter, Report, Row};
use samebits::checkpoint::Config;
use samebits::engine::Engine;
use samebits::html::PageFile;
use samebits::ops::{Sampling, Shape};
use samebits::{Device, Operand};

use super::audit::terminal::table;
use super::options::{DeviceArgs, ModelArgs, count};
use super::output::{self, Status};
use super::progress::Bar;

const MAX_SIZE: u64 = 1 << 31;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Work {
    Matmul,
    Rmsnorm,
    Reduction,
    /// Decode, with a sequence for each row, and prefill, with one sequence
    Attention,
    Sampler,
    /// The engine, on one prompt as long as the batch
    Prefill,
    /// The engine, with a request for each row
    Decode,
}

/// Time kernels and the engine against batch size, and check that the bits hold
#[derive(clap::Args)]
pub struct Args {
    /// What to time [default: all]
    work: Vec<Work>,
    /// Batch sizes [default: powers of 2 up to 4096; for decode, up to 64]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = count(1 << 20))]
    batch: Vec<usize>,
    /// A matmul's weights; may be repeated [default: the model's]
    #[arg(long, value_name = "OUTPUTSxINPUTS", value_parser = sizes::<2>)]
    shape: Vec<[usize; 2]>,
    /// The length of a row for rmsnorm, reduction and sampler [default: the model's]
    #[arg(long, value_name = "N", value_parser = count(MAX_SIZE))]
    cols: Option<usize>,
    /// Attention's query heads, key heads and head size [default: the model's]
    #[arg(long, value_name = "Q,KV,DIM", value_parser = sizes::<3>)]
    heads: Option<[usize; 3]>,
    /// Cached positions of each sequence in decode attention
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = count(1 << 20))]
    depth: usize,
    /// Time the kernels on f32 operands, not bf16 or int8
    #[arg(long)]
    f32: bool,
    /// The length of each prompt in decode
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = count(1 << 20))]
    prompt_tokens: usize,
    /// The steps that are timed in decode
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = count(1 << 20))]
    max_tokens: usize,
    /// The temperature in sampler and decode [default: several in sampler; 0 in decode]
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
    /// Top-k, at that temperature
    #[arg(long, value_name = "K", default_value_t = 0, requires = "temperature")]
    top_k: u32,
    /// Top-p, at that temperature
    #[arg(long, value_name = "P", default_value_t = 1.0, requires = "temperature")]
    top_p: f64,
    /// About how long to repeat each measurement
    #[arg(long, value_name = "MS", default_value_t = 100, value_parser = count(3_600_000))]
    milliseconds: usize,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Also write the report as a self-contained page with charts
    #[arg(long, value_name = "FILE", value_parser = output::page_file())]
    html: Option<PageFile>,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

fn sizes<const N: usize>(text: &str) -> Result<[usize; N], String> {
    let size = |size: &str| size.parse().ok().filter(|&size| (1..=MAX_SIZE).contains(&(size as u64)));
    let sizes: Option<Vec<usize>> = text.split(['x', ',']).map(size).collect();
    sizes.and_then(|sizes| sizes.try_into().ok()).ok_or(format!("it must be {N} sizes, each from 1 to 2^31"))
}

impl Args {
    fn wants(&self, work: Work) -> bool {
        self.work.is_empty() || self.work.contains(&work)
    }

    fn batches(&self, most: usize) -> Vec<usize> {
        if self.batch.is_empty() { (0..=most.ilog2()).map(|power| 1 << power).collect() } else { self.batch.clone() }
    }

    fn sampling(&self) -> Option<Sampling> {
        let Self { top_k, top_p, .. } = *self;
        self.temperature.map(|temperature| Sampling { temperature, top_k, top_p, ..Sampling::default() })
    }

    /// The model is opened only if some size isn't given.
    fn kernels(&self, operand: Operand) -> Result<Vec<Kernel>> {
        let mut kernels = Vec::new();
        let cols = |of_model: fn(&Config) -> usize| -> Result<usize> {
            self.cols.map_or_else(|| Ok(of_model(self.model.checkpoint()?.config())), Ok)
        };
        if self.wants(Work::Matmul) {
            let given = self.shape.iter().map(|&[rows, cols]| Shape::new(rows, cols)).collect();
            let shapes = if self.shape.is_empty() { bench::matmul_shapes(&self.model.checkpoint()?) } else { given };
            kernels.extend(shapes.into_iter().map(|weights| Kernel::Matmul { weights, operand }));
        }
        if self.wants(Work::Rmsnorm) {
            kernels.push(Kernel::RmsNorm { cols: cols(|config| config.hidden)? });
        }
        if self.wants(Work::Reduction) {
            kernels.push(Kernel::Reduction { cols: cols(|config| config.hidden)? });
        }
        if self.wants(Work::Attention) {
            let all_heads = match self.heads {
                Some([heads, kv_heads, head_dim]) => vec![Heads { heads, kv_heads, head_dim, operand }],
                None => bench::attention_heads(&self.model.checkpoint()?, operand),
            };
            kernels.extend(all_heads.iter().map(|&heads| Kernel::Attention { heads, depth: self.depth }));
            kernels.extend(all_heads.iter().map(|&heads| Kernel::AttentionPrefill { heads }));
        }
        if self.wants(Work::Sampler) {
            let vocabulary = cols(|config| config.vocabulary)?;
            let usual = [(0.0, 0, 1.0), (0.7, 50, 0.9), (1.0, 0, 0.9)];
            let usual =
                usual.map(|(temperature, top_k, top_p)| Sampling { temperature, top_k, top_p, ..Sampling::default() });
            let samplings = self.sampling().map_or(usual.into(), |sampling| vec![sampling]);
            kernels.extend(samplings.into_iter().map(|sampling| Kernel::Sampler { vocabulary, sampling }));
        }
        Ok(kernels)
    }
}

pub fn run(mut args: Args) -> Result<Status> {
    let runs_model = args.wants(Work::Prefill) || args.wants(Work::Decode);
    let checkpoint = runs_model.then(|| args.model.checkpoint()).transpose()?;
    if let Some(checkpoint) = &checkpoint {
        args.device = args.device.for_checkpoint(checkpoint);
    }
    let operand = if args.f32 { Operand::F32 } else { args.device.options().numerics.operands()[0] };
    let kernels = args.kernels(operand)?;
    anyhow::ensure!(args.device.device.as_slice().len() == 1, "bench measures one device, so --device can't be a list");
    let mut device = Device::open(args.device.options())?;
    let mut engine = None;
    if let Some(checkpoint) = &checkpoint {
        let (model, tokenizer) = args.device.load(checkpoint)?;
        // Half of a GPU's free memory is left for the kernels' own data.
        let memory = device.free_memory()?.filter(|_| !kernels.is_empty()).map(|free| free / 2);
        engine = Some(Engine::new(model, tokenizer, memory)?);
    }
    let engine_only = engine.as_ref().filter(|_| kernels.is_empty());
    let mut ceilings = Ceilings::measure(&mut device, engine_only.map_or(operand, |engine| engine.model().operand()))?;
    let integer_ceilings = IntegerCeilings::measure(&mut device);
    // The kernels are timed on weights of 8 bits, but a GGUF's may be narrower.
    let of_model = integer_ceilings.zip(engine.as_ref()).map(|(integers, engine)| integers.of_model(engine.model()));
    let engine_ceilings = Ceilings { gflops: of_model.unwrap_or(ceilings.gflops), ..ceilings };
    if kernels.is_empty() {
        ceilings = engine_ceilings;
    }
    let meter = Meter { duration: Duration::from_millis(args.milliseconds as u64), ceilings };
    let engine_meter = Meter { ceilings: engine_ceilings, ..meter };
    let mut report = Report::new(&args.model.model, &device, ceilings);
    report.integer_ceilings = integer_ceilings;
    if args.wants(Work::Matmul) && !device.is_cpu() {
        let loaded = device.load_cublas();
        report.cublas = loaded.inspect_err(|reason| output::note(format_args!("not timing cuBLAS: {reason}"))).ok();
    }

    output::catch_interrupts();
    let bar = Bar::new(None, "measurements");
    let mut sweep = |batches: Vec<usize>, measure: &mut dyn FnMut(usize) -> samebits::Result<Row>| -> Result<()> {
        for batch in batches.into_iter().take_while(|_| !output::interrupted()) {
            let row = measure(batch)?;
            bar.inc(1);
            bar.set_message(format!("({} {})", row.kernel, row.shape));
            report.rows.push(row);
        }
        Ok(())
    };
    for kernel in &kernels {
        sweep(args.batches(4096), &mut |batch| kernel.measure(&mut device, batch, meter))?;
    }
    if let Some(engine) = engine.as_mut().filter(|_| args.wants(Work::Prefill)) {
        let longest = engine.model().config().context.saturating_sub(1).clamp(1, 4096);
        sweep(args.batches(longest), &mut |tokens| bench::prefill(engine, tokens, engine_meter))?;
    }
    if let Some(engine) = engine.as_mut().filter(|_| args.wants(Work::Decode)) {
        let (lengths, sampling) =
            ([args.prompt_tokens, args.max_tokens], args.sampling().unwrap_or_else(Sampling::greedy));
        sweep(args.batches(64), &mut |batch| bench::decode(engine, batch, lengths, &sampling, engine_meter))?;
    }
    drop(bar);

    if args.json {
        output::print_json(&report)?;
    } else {
        output::print_line(format_args!("{}\n{}", report.machine(), table(&report.table())))?;
        if let Some(explanation) = report.above_ceiling() {
            output::print_line(explanation)?;
        }
        if let Some((sentence, beside_cublas)) = report.beside_cublas() {
            output::print_line(format_args!("\n{sentence}\n{}", table(&beside_cublas)))?;
        }
    }
    if let Some(page) = &args.html {
        page.write(&report.html())?;
    }
    let status = match (report.bits_held(), output::interrupted()) {
        (false, _) => Status::Diverged,
        (true, true) => Status::Interrupted,
        (true, false) => Status::Success,
    };
    Ok(status)
}
