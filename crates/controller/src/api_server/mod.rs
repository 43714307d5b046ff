//! Talking to the API server: the client, the deadline and errors of a call, events, Secrets, and the check of the CRDs.

mod client;
mod error;
mod events;
mod lines;
pub(crate) mod preflight;
mod sanitize;
pub(crate) mod secrets;

pub use self::{
    client::connect,
    error::{ApiError, is_outage},
};
pub(crate) use self::{error::call, events::Events};
