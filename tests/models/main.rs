//! Checkpoints, the decoder and text.
#![cfg(feature = "engine")]

mod accuracy;
#[cfg(all(feature = "cli", feature = "hub"))]
mod adapters;
mod checkpoints;
mod decoder;
mod families;
mod support;
mod templates;
mod text;
