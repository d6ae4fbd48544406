//! Approvals for agents whose code is not ours: a hook for Claude Code and Codex, and a relay in
//! front of an MCP server. Both let a tool run only after a claim, and know only the API.

mod claim;
pub mod hook;
pub mod mcp;
mod workspace;

pub use self::claim::Refusal;
