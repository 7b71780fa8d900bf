//! Parameters, receipts and their verification.
#![cfg(feature = "engine")]

mod settings;
mod structured;
mod verify;
