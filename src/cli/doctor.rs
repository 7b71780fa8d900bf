//! `samebits doctor`.

use anyhow::{Result, ensure};
use comfy_table::{Table, presets};
use samebits::device::cases::{Candidate, Finding, Survey};
use samebits::{Isa, Numerics, Target};
use serde_json::{Value, json};

use super::output::{self, Status};
use super::progress::Bar;

/// One wrong instruction can fail hundreds of cases. `--json` has them all.
const FAILURES_SHOWN: usize = 5;

/// List this machine's back ends, and check each against the scalar reference, bit for bit
#[derive(clap::Args)]
pub struct Args {
    /// Only cpu, cuda or cuda:N; auto checks them all
    #[arg(long, default_value_t)]
    device: Target,
    /// Only this instruction set: scalar, avx2, avx-vnni, avx512, avx512-bf16, neon or neon-dot
    #[arg(long)]
    isa: Option<Isa>,
    /// CPU threads [default: one for each core]
    #[arg(long)]
    threads: Option<usize>,
    /// Only this profile: portable, hopper, ampere or int8
    #[arg(long)]
    numerics: Option<Numerics>,
    /// Only these ops, such as matmul,attend; ptx checks a GPU's instructions one by one
    #[arg(long, value_delimiter = ',')]
    op: Vec<String>,
    /// Only the few small cases that opening a GPU runs
    #[arg(long)]
    quick: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Check nothing, and print NAME PROFILE WORK,... for each candidate kernel that the GPU can run
    #[arg(long, conflicts_with_all = ["op", "quick", "json"])]
    list_candidates: bool,
}

pub fn run(Args { device, isa, threads, numerics, op, quick, json, list_candidates }: Args) -> Result<Status> {
    let survey = Survey { target: device, isa, threads, numerics, ops: op, quick };
    if list_candidates {
        for Candidate { name, numerics, work } in survey.candidates()? {
            output::print_line(format_args!("{name} {numerics} {}", work.join(",")))?;
        }
        return Ok(Status::Success);
    }
    let bar = Bar::new(Some(0), "cases");
    let findings = survey.run(|done, total| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    })?;
    drop(bar);
    ensure!(findings.iter().any(|finding| finding.cases > 0), "no case fits these flags, so nothing was checked");

    let identical = findings.iter().all(|finding| finding.failures.is_empty());
    if json {
        let back_ends: Vec<Value> = findings.iter().map(to_json).collect();
        output::print_json(
            &json!({ "verdict": if identical { "identical" } else { "diverged" }, "back_ends": back_ends }),
        )?;
    } else {
        print(&findings, identical)?;
    }
    Ok(if identical { Status::Success } else { Status::Diverged })
}

fn to_json(finding: &Finding) -> Value {
    json!({
        "device": finding.target.to_string(),
        "isa": finding.isa.map(Isa::name),
        "numerics": finding.numerics.name(),
        "name": finding.name.as_ref().ok(),
        "unavailable": finding.name.as_ref().err().map(ToString::to_string),
        "cases": finding.cases,
        "failures": finding.failures,
    })
}

fn print(findings: &[Finding], identical: bool) -> Result<()> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(["back end", "numerics", "cases", "result"]);
    let mut notes = Vec::new();
    for Finding { target, numerics, name, cases, failures, .. } in findings {
        let (name, result) = match name {
            Ok(name) if failures.is_empty() => {
                (name.clone(), if *cases > 0 { "same bits" } else { "not checked" }.into())
            }
            Ok(name) => (name.clone(), format!("{} FAILED", failures.len())),
            Err(reason) => {
                notes.push(format!("{target}: {reason}"));
                (target.to_string(), "unavailable".into())
            }
        };
        table.add_row([name, numerics.to_string(), cases.to_string(), result]);
        notes.extend(failures.iter().take(FAILURES_SHOWN).cloned());
    }
    notes.dedup();
    notes.push(
        if identical {
            "Every back end that ran gives the reference's bits."
        } else {
            "A back end gives other bits than the reference."
        }
        .into(),
    );
    output::print_line(format_args!("{}\n\n{}", table.trim_fmt(), notes.join("\n")))
}
