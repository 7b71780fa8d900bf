//! The engine, on the tiny checkpoints.
#![cfg(feature = "engine")]

mod ahead;
mod bench;
mod devices;
mod faults;
mod new_weights;
mod scheduling;
mod simulation;
mod state;
mod support;
mod weights;
