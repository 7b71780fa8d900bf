//! The `receipt` module.
