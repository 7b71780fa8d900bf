//! `/v1/responses`, without stored state. A request becomes a chat's, so both endpoints give it the same bits.

mod input;
mod reply;
mod request;

pub(super) use self::reply::ResponseReply;
pub(super) use self::request::{NAMES, into_chat};
use super::error::ApiError;
use crate::request::{Cause, Refusal};

pub(super) const NEEDS_STATE: &str = "needs stored state, and this server keeps none";

fn needs_state(parameter: &str) -> ApiError {
    let problem = format_args!("{NEEDS_STATE}; send the whole conversation as the input");
    Refusal::new(Cause::Unsupported, parameter, problem).into()
}
