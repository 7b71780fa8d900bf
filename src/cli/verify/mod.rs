//! `samebits verify`.

mod report;
mod response;
mod saved;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use samebits::Error;
use samebits::checkpoint::{Checkpoint, RANDOM_MODELS};
use samebits::engine::Engine;
use samebits::receipt::{Receipt, Verdict, Verifier};

use self::report::Report;
use self::saved::{Found, Saved};
use super::options::{DeviceArgs, EngineArgs, ModelArgs};
use super::output::{self, Status};

/// The most models that are remembered as missing, so as not to be looked for again.
const MAX_REMEMBERED: usize = 1000;

/// Recompute stored receipts, on any device
#[derive(clap::Args)]
// Each receipt names its own profile.
#[command(mut_arg("numerics", |arg| arg.hide(true).conflicts_with("files")))]
pub struct Args {
    /// Receipts as `generate --json` writes them, or a server's responses that hold them. `-` is standard input
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// A Hugging Face id or a folder [default: the one that each receipt names]
    #[arg(long)]
    model: Option<String>,
    /// A branch, tag or commit [default: each receipt's]
    #[arg(long)]
    revision: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

/// What has to be loaded for a receipt.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Setup {
    model: String,
    revision: Option<String>,
    profile: String,
    /// Version 1 ignored an adapter beside the weights, and the like.
    is_version_1: bool,
}

pub fn run(args: Args) -> Result<Status> {
    let (mut saved, mut report) = (Saved::open(args.files.clone())?, Report::new(args.json));
    let mut unloadable = HashMap::new();
    while !output::interrupted()
        && let Some((place, found)) = saved.next(true)?
    {
        match found {
            Found::FailedPrompt => report.skip(),
            Found::Judged(verdict) => report.add(place, verdict)?,
            Found::Receipt(ref receipt, _) => match args.engine_for(receipt, &mut unloadable) {
                Ok(mut engine) => {
                    let setup = args.setup(receipt);
                    saved.put_back(place, found);
                    args.verify_stretch(&mut engine, &setup, &mut saved, &mut report)?;
                }
                Err(verdict) => report.add(place, verdict)?,
            },
        }
    }
    report.finish()
}

impl Args {
    fn setup(&self, receipt: &Receipt) -> Setup {
        let model = self.model.as_ref().unwrap_or(&receipt.model.name);
        let recorded = receipt.model.revision.clone().filter(|_| *model == receipt.model.name);
        Setup {
            model: model.clone(),
            revision: self.revision.clone().or(recorded),
            profile: receipt.numerics.profile.clone(),
            is_version_1: receipt.version == 1,
        }
    }

    /// The engine that can recompute a receipt, or the receipt's verdict if there is none.
    fn engine_for(&self, receipt: &Receipt, unloadable: &mut HashMap<Setup, Verdict>) -> Result<Engine, Verdict> {
        receipt.numerics.check_reproducible().map_err(Verdict::Failed)?;
        let setup = self.setup(receipt);
        if let Some(verdict) = unloadable.get(&setup) {
            return Err(verdict.clone());
        }
        let mut give_up = |error: anyhow::Error| {
            let verdict = Verdict::Failed(Error::Model(format!("{error:#}")));
            if unloadable.len() < MAX_REMEMBERED {
                unloadable.insert(setup.clone(), verdict.clone());
            }
            verdict
        };
        let checkpoint = self.checkpoint(&setup).map_err(&mut give_up)?;
        let checkpoint = if setup.is_version_1 { checkpoint.ignoring_overrides() } else { checkpoint };
        // Weights are fetched only for a receipt that may be theirs. A folder's are at hand, and tell more.
        if checkpoint.revision().is_some() {
            receipt.check_config(&checkpoint).map_err(Verdict::OtherModel)?;
        }
        let numerics = Some(setup.profile.parse().context("numerics.profile").map_err(&mut give_up)?);
        self.engine
            .engine(&checkpoint, &DeviceArgs { numerics, numerics_from_receipt: true, ..self.device.clone() })
            .map_err(give_up)
    }

    fn checkpoint(&self, Setup { model, revision, .. }: &Setup) -> Result<Checkpoint> {
        let args = ModelArgs { model: model.clone(), revision: revision.clone() };
        if self.model.is_some() {
            return args.checkpoint();
        }
        // A receipt with no commit is from a folder, whose name is private and means something else on the hub.
        ensure!(
            revision.is_some() || Path::new(model).exists() || RANDOM_MODELS.iter().any(|name| model.starts_with(name)),
            "the receipt's model was the file or folder {model:?}, which isn't here; give a copy of it with --model"
        );
        args.checkpoint().context("can't open the receipt's model, which --model can point to")
    }

    /// Verifies receipts until the input ends or one needs another engine.
    fn verify_stretch(&self, engine: &mut Engine, setup: &Setup, saved: &mut Saved, report: &mut Report) -> Result<()> {
        let tokenizer = engine.tokenizer().clone();
        let (mut verifier, mut needs_another) = (Verifier::new(engine)?, false);
        output::catch_interrupts();
        while !output::interrupted() && !(verifier.is_empty() && (needs_another || saved.has_ended())) {
            while !needs_another
                && verifier.has_room()
                && let Some((place, found)) = saved.next(verifier.is_empty())?
            {
                match found {
                    Found::Receipt(receipt, shown) if self.setup(&receipt) == *setup => {
                        match shown.check(&receipt, &tokenizer) {
                            Ok(()) => verifier.push(place, *receipt),
                            Err(mismatch) => verifier.push_verdict(place, Verdict::Diverged(mismatch)),
                        }
                    }
                    Found::Receipt(..) => {
                        saved.put_back(place, found);
                        needs_another = true;
                    }
                    Found::Judged(verdict) => verifier.push_verdict(place, verdict),
                    Found::FailedPrompt => report.skip(),
                }
            }
            verifier.step()?;
            while let Some((place, verdict)) = verifier.pop() {
                if verdict == Verdict::Verified {
                    report.credit(&verifier.identity().model);
                }
                report.add(place, verdict)?;
            }
        }
        Ok(())
    }
}
