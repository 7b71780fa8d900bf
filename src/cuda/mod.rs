//! The `cuda` module.
