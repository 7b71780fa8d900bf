//! `samebits serve` and `--url`, through the real command and real connections on 127.0.0.1.
#![cfg(all(feature = "cli", unix))]

mod agents;
mod answers;
mod fairness;
mod limits;
mod load;
mod privacy;
mod refusals;
mod remote;
mod responses;
mod stand_in;
mod support;
