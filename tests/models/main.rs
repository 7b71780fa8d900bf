//! Checkpoints, the decoder and text.
#![cfg(feature = "engine")]

mod accuracy;
mod support;
