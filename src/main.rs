//! The `samebits` command.

fn main() {
    samebits::cli::main(std::env::args_os().collect())
}
