//! The scalar definition of every op: short and slow. All other kernels must give these bits.
//!
//! The functions work on one row. `--isa scalar` runs them as a back end.

mod activation;
mod arrays;
mod attention;
mod backend;
pub(crate) mod delta_net;
mod experts;
mod integer;
mod integer_attention;
mod matmul;
mod norm;
mod paged;
mod reduce;
mod rescale;
mod rope;
pub(crate) mod sample;
mod softmax;

pub use activation::{gelu, glu, swiglu};
pub use attention::{Scoring, attend};
pub(crate) use backend::Reference;
pub use experts::route;
pub use integer_attention::{IntegerHead, attend_integers};
pub use matmul::dot;
pub use norm::{layer_norm, rms_norm};
pub(crate) use reduce::tree;
pub use reduce::{argmax, max, mean, sum, sum_of_squares};
pub use rope::rope;
pub use sample::{distribution, read_out, sample};
pub use softmax::{log_softmax, softmax};
