//! Compiles the CUDA kernels if nvcc can be found. Without it they are left out, and the build still succeeds.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Without optimisation each inlined copy of a function gets stack slots of its own, and the unrolled integer kernels
    // would overflow a thread's stack.
    println!("cargo::rustc-check-cfg=cfg(optimised)");
    if env::var_os("OPT_LEVEL").is_some_and(|level| level != "0") {
        println!("cargo::rustc-cfg=optimised");
    }
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return;
    }
    println!("cargo::rerun-if-env-changed=NVCC");
    println!("cargo::rerun-if-env-changed=CUDA_HOME");
    let image = Path::new(&env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("kernels.fatbin");
    fs::write(&image, []).expect("OUT_DIR is writable");

    // A compiler that was named must work. One that happens to be installed mustn't break a build for the CPU.
    if let Some(nvcc) = env::var_os("NVCC").filter(|nvcc| !nvcc.is_empty()) {
        if let Err(problem) = compile(Path::new(&nvcc), &image) {
            problem.lines().for_each(|line| println!("cargo::error={line}"));
        }
    } else if let Some(nvcc) = installed_nvcc()
        && let Err(problem) = compile(&nvcc, &image)
    {
        fs::write(&image, []).expect("OUT_DIR is writable");
        println!("cargo::warning=building without CUDA kernels, which need nvcc 12 or later");
        problem.lines().for_each(|line| println!("cargo::warning={line}"));
    }
}

fn installed_nvcc() -> Option<PathBuf> {
    let home = env::var_os("CUDA_HOME").map(|home| Path::new(&home).join("bin"));
    let path = env::var_os("PATH").unwrap_or_default();
    let name = format!("nvcc{}", env::consts::EXE_SUFFIX);
    home.into_iter().chain(env::split_paths(&path)).map(|folder| folder.join(&name)).find(|nvcc| nvcc.is_file())
}

fn compile(nvcc: &Path, image: &Path) -> Result<(), String> {
    println!("cargo::rerun-if-changed=kernels");
    let mut command = Command::new(nvcc);
    command.args(["--options-file", "kernels/nvcc.options", "kernels/module.cu", "-o"]).arg(image);
    // Without machine code of its own, Blackwell runs the PTX, which its driver must first compile.
    if env::var_os("PROFILE").is_some_and(|profile| profile == "release") && knows_blackwell(nvcc) {
        command.args(["--options-file", "kernels/blackwell.options"]);
    }
    let output = command.output().map_err(|error| format!("can't run {}: {error}", nvcc.display()))?;
    if output.status.success() {
        return Ok(());
    }
    Err(format!("{} failed:\n{}", nvcc.display(), String::from_utf8_lossy(&output.stderr)))
}

/// True from nvcc 12.8 on.
fn knows_blackwell(nvcc: &Path) -> bool {
    let targets = Command::new(nvcc).arg("--list-gpu-code").output();
    targets.is_ok_and(|targets| String::from_utf8_lossy(&targets.stdout).contains("sm_120"))
}
