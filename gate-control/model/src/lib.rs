//! The words that every part of the control plane shares: ids, limits, refusals, the API's types,
//! and the rules for what users send. It knows nothing of how any of them is stored or served.

pub mod api;
pub mod ids;
pub mod import_size;
pub mod json;
pub mod limits;
pub mod loopback;
pub mod problem;
pub mod ruling;
pub mod secret;
pub mod spending;
pub mod text;
pub mod text_file;
pub mod time;
