//! The commands under a cap on memory or on the size of a file.

use std::fs;

use assert_cmd::Command;

use crate::{BINARY, LLAMA, assert_refused, json_lines, run, text};

/// The command, after these commands of a shell. The count of threads is fixed, since each takes address space.
fn limited(shell: &str, arguments: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{shell}; exec \"$0\" {arguments} --device cpu --threads 1"), BINARY]);
    command.env("RAYON_NUM_THREADS", "1").env("MALLOC_ARENA_MAX", "2");
    command
}

fn in_a_gib(arguments: &str) -> Command {
    limited("ulimit -v 1048576", arguments)
}

#[test]
fn the_default_cache_fits_under_a_cap_and_a_stated_one_is_never_cut() {
    let job = "generate --model random:tiny --prompt Hi --max-tokens 4 --json";
    assert_eq!(run(&mut in_a_gib(job), 0).stdout, run(&mut limited("true", job), 0).stdout);
    assert_refused(&mut in_a_gib(&format!("{job} --cache-memory 2048")), "out of memory");
}

#[test]
fn a_model_larger_than_the_cap_is_refused() {
    assert_refused(&mut in_a_gib("generate --model random:llama-3.2-1b --prompt Hi"), "too large for memory");
}

#[test]
fn input_that_would_swell_in_memory_is_refused_before_it_does() {
    let ids = format!("{{\"token_ids\": [{}1]}}", "1,".repeat(16 << 20));
    let commas = format!("{{\"prompt\": \"\\\"{}\"}}", ",".repeat(5 << 20));
    let generate = "generate --prompts -";
    let cases = [
        (generate, &ids, "values and keys"),
        ("score --token-ids -", &ids, "values and keys"),
        ("verify -", &ids, "values and keys"),
        (generate, &commas, "bytes; the most is 4194304"),
    ];
    for (command, input, cause) in cases {
        let output = run(in_a_gib(&format!("{command} --model {LLAMA}")).write_stdin(input.as_str()), 2);
        assert!(text(&[output.stdout, output.stderr].concat()).contains(cause), "{command}");
    }
}

#[test]
fn a_disk_that_fills_leaves_only_whole_receipts() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.jsonl");
    let job = format!("generate --model {LLAMA} --prompt Hi --max-tokens 2 --n 20 --output {}", path.display());
    let output = run(&mut limited("trap '' XFSZ; ulimit -f 8", &job), 2);
    assert!(text(&output.stderr).contains("error: can't write"));
    assert!(!json_lines(&fs::read(path).unwrap()).is_empty());
}
