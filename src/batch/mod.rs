//! Batch jobs, as `samebits generate` and Python run them: from each entry of the input to its outputs, and from
//! those to records in a file that a later run can go on with.

mod asked;
mod origin;
mod output_file;
mod record;
mod resume;
mod seeds;
mod stored;
mod task;

pub use asked::{Asked, Entry, Stated};
pub use origin::Origin;
pub use output_file::OutputFile;
pub use record::Record;
pub use task::{Batch, DEFAULT_TOKENS, MAX_SAMPLES, Output, Outputs, Task};
