//! The flags that commands share.

use samebits::{DeviceOptions, Isa, Numerics, Target};

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Device")]
pub struct DeviceArgs {
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value_t)]
    pub device: Target,
    /// scalar, avx2, avx512, avx512-bf16 or neon [default: the CPU's fastest]
    #[arg(long)]
    pub isa: Option<Isa>,
    /// CPU threads [default: one for each core]
    #[arg(long)]
    pub threads: Option<usize>,
    /// portable, or hopper for an H100's tensor cores. No other device flag changes the bits
    #[arg(long, default_value_t)]
    pub numerics: Numerics,
}

impl DeviceArgs {
    pub fn options(&self) -> DeviceOptions {
        DeviceOptions { target: self.device, isa: self.isa, threads: self.threads, numerics: self.numerics }
    }
}
