//! Checkpoints, the decoder and text.
#![cfg(feature = "engine")]

mod accuracy;
mod checkpoints;
mod decoder;
mod support;
mod templates;
mod text;
