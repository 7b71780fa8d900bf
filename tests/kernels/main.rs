//! The kernels, through the public API.

mod cases;
