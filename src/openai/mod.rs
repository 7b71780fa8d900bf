//! The OpenAI protocol: a server for an engine, and the client with which other servers are audited.

mod server;
pub(crate) mod wire;

pub use server::{Server, ServerOptions};
