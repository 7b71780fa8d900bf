//! Faults planted in a copy of the real kernels, each of which the simulator or the table must catch.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use super::{SIMULATOR, simulated};
use crate::{command, exits, refuses, text};

pub const DIVERGED: i32 = 1;
pub const FAULTED: i32 = 70;

pub struct Planted(TempDir);

impl Planted {
    pub fn unchanged() -> Self {
        let folder = tempfile::tempdir().unwrap();
        for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels")).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
        }
        Self(folder)
    }

    pub fn new(file: &str, right: &str, wrong: &str) -> Self {
        let planted = Self::unchanged();
        planted.replace(file, right, wrong);
        planted
    }

    /// Replaces the last `right` in `file` by `wrong`.
    pub fn replace(&self, file: &str, right: &str, wrong: &str) {
        let source = fs::read_to_string(self.0.path().join(file)).unwrap();
        let (before, after) = source.rsplit_once(right).unwrap_or_else(|| panic!("{file} no longer has {right}"));
        fs::write(self.0.path().join(file), [before, wrong, after].concat()).unwrap();
    }

    pub fn samebits(&self, words: &str) -> Command {
        let mut command = simulated(words);
        command.env("CUDA_SIM_KERNELS", self.0.path());
        command
    }

    #[track_caller]
    fn is_caught(&self, doctor_flags: &str, status: i32, message: &str) {
        is_caught(&mut self.samebits(&format!("doctor --device cuda {doctor_flags}")), status, message);
    }
}

#[track_caller]
fn is_caught(command: &mut Command, status: i32, message: &str) {
    let output = exits(command, status);
    let said = text(&[output.stdout, output.stderr].concat());
    assert!(said.contains(message), "{said}");
}

/// A file is compiled once with all its faults, and a variable says which one acts.
pub struct Fault {
    pub right: &'static str,
    /// `$` is true when this fault acts.
    pub wrong: &'static str,
    pub candidates: &'static str,
    /// Whether it shows only once a ring is full, which no quick case reaches.
    pub is_deep: bool,
    pub status: i32,
    pub message: &'static str,
}

pub const fn fault(right: &'static str, wrong: &'static str, message: &'static str) -> Fault {
    Fault { right, wrong, candidates: "", is_deep: false, status: FAULTED, message }
}

/// A fault that only the results show.
pub const fn divergence(right: &'static str, wrong: &'static str) -> Fault {
    Fault { status: DIVERGED, ..fault(right, wrong, "differs from the reference") }
}

pub fn are_caught(file: &str, doctor: &str, faults: &[Fault]) {
    let planted = Planted::unchanged();
    for (index, Fault { right, wrong, .. }) in faults.iter().enumerate() {
        let acts = format!("([] {{ static const bool acts = getenv(\"FAULT_{index}\"); return acts; }}())");
        planted.replace(file, right, &wrong.replace('$', &acts));
    }
    for (index, fault) in faults.iter().enumerate() {
        let mut doctor = planted.samebits(&format!("{doctor} {}", if fault.is_deep { "" } else { "--quick" }));
        doctor.env("SAMEBITS_CUDA_CANDIDATES", fault.candidates).env(format!("FAULT_{index}"), "1");
        is_caught(&mut doctor, fault.status, fault.message);
    }
}

#[test]
#[ignore = "uses the simulator"]
fn a_missing_barrier_and_a_copy_that_is_not_waited_for_are_caught() {
    let faults = [
        divergence("__syncthreads();\n        tile.finish", "if (!$) __syncthreads(); tile.finish"),
        divergence("wait_copies<STAGES - 2>()", "$ ? wait_copies<STAGES - 1>() : wait_copies<STAGES - 2>()"),
    ];
    are_caught("matmul_mma.cu", "doctor --device cuda --numerics hopper --op matmul", &faults);
}

#[test]
#[ignore = "uses the simulator"]
fn a_pointer_that_is_used_on_another_gpu_is_caught() {
    for (way, message) in [("fill", "memory of cuda:0 is used in the context of cuda:1"), ("launch", "of this GPU")] {
        let mut misuse = command(SIMULATOR, &format!("python3 tests/cuda/wrong_gpu.py {way}"));
        let output = exits(misuse.env("CUDA_SIM_GPU", "h100,h100"), FAULTED);
        assert_eq!(text(&output.stdout), "cuda:0 used it\n");
        assert!(text(&output.stderr).contains(message), "{}", text(&output.stderr));
    }
}

#[test]
#[ignore = "uses the simulator"]
fn a_race_that_one_schedule_hides_is_caught_by_another() {
    // Thread 0 finds the bin, and the others read it without waiting.
    let planted = Planted::new(
        "sample.cu",
        "__syncthreads();\n        return found;",
        "const Found f = found; __syncthreads(); return f;",
    );
    let doctor = || planted.samebits("doctor --device cuda --quick --numerics portable --op read_out");
    exits(doctor().env("CUDA_SIM_SCHEDULE", "forward"), 0);
    let status = doctor().env("CUDA_SIM_SCHEDULE", "reverse").output().unwrap().status.code().unwrap();
    assert!([DIVERGED, FAULTED].contains(&status), "{status}");
}

#[test]
#[ignore = "uses the simulator"]
fn a_read_of_the_last_kernel_s_output_before_the_wait_is_caught() {
    let prefetch = "prefetch(args.gain + threadIdx.x * LINE);";
    let planted = Planted::new("norm.cu", prefetch, &format!("if (*args.x.row(blockIdx.x) != 0.0f) {prefetch}"));
    let doctor = || planted.samebits("doctor --device cuda --quick --numerics portable --op norm");
    exits(&mut doctor(), 0);
    let said = text(&exits(doctor().env("SAMEBITS_CUDA_CANDIDATES", "early-launch"), FAULTED).stderr);
    assert!(said.contains("_norm touches memory before it waits"), "{said}");
}

#[test]
#[ignore = "uses the simulator"]
fn an_overrun_is_caught() {
    let planted = Planted::new("rope.cu", "args.out.store(row, first,", "args.out.store(row + 3, first,");
    planted.is_caught("--quick --op rope", FAULTED, "access outside any allocation");
}

#[test]
#[ignore = "uses the simulator"]
fn a_misaligned_load_is_caught() {
    let planted = Planted::new("softmax.cu", "args.x.row(row) + col", "args.x.row(row) + col + 1");
    planted.is_caught("--quick --op softmax", FAULTED, "misaligned access");
}

#[test]
#[ignore = "uses the simulator"]
fn a_divergent_shuffle_is_caught() {
    let planted = Planted::new("reduce.cu", "total += across(", "if (lane_id() < 16) total += across(");
    planted.is_caught("--op reduce", FAULTED, "deadlock");
}

#[test]
#[ignore = "uses the simulator"]
fn zero_times_a_value_that_is_not_finite_is_caught() {
    let planted = Planted::new("heads.cuh", ", value[j] = 0.0f;", ";");
    planted.is_caught("--op attend --numerics portable", DIVERGED, "values: Special");
}

#[test]
#[ignore = "uses the simulator"]
fn an_instruction_with_another_layout_is_named() {
    let planted = Planted::new("probe.cu", "load_matrices_transposed(", "load_matrices(");
    planted.is_caught("--op ptx --numerics portable", DIVERGED, "ldmatrix.x4.trans gives lane 0");
}

#[test]
#[ignore = "uses the simulator"]
fn a_gpu_that_rounds_in_another_order_is_refused() {
    let planted = Planted::new("norm.cu", "scaled * gain.at[i];", "v.at[i] * (scale * gain.at[i]);");
    let mut generate = planted.samebits("generate --device cuda --model random:tiny --prompt a");
    refuses(&mut generate, "differs from the reference in norm");
}

#[test]
#[ignore = "uses the simulator"]
fn a_gpu_that_misreads_arrays_is_refused_when_it_is_opened() {
    let planted = Planted::new("arrays.cu", "args.values.load(value_start, i)", "-args.values.load(value_start, i)");
    let mut generate = planted.samebits("generate --device cuda --model random:tiny --prompt a");
    refuses(&mut generate, "differs from the reference in arrays");
}
