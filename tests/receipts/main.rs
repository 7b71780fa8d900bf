//! Parameters, receipts and their verification.
#![cfg(feature = "engine")]

mod draws;
mod settings;
mod structured;
mod verify;
