//! `samebits serve` and `--url`, through the real command and real connections on 127.0.0.1.
#![cfg(all(feature = "cli", unix))]

mod load;
mod refusals;
mod remote;
mod stand_in;
mod support;
