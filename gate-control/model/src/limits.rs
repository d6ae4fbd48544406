//! Every limit on what users send. A refusal names the limit. `docs/reference/limits.md` has the main ones.

use crate::problem::{Code, Problem};

#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub name: &'static str,
    pub max: u64,
}

macro_rules! limits {
    ($($(#[$doc:meta])* $constant:ident $name:literal = $max:expr;)*) => {
        $($(#[$doc])* pub const $constant: Limit = Limit { name: $name, max: $max };)*
    };
}

limits! {
    /// One segment of a grant's name, or a token's name.
    NAME_BYTES "name_bytes" = 64;
    /// An owner, a model, or a label's key or value.
    FIELD_BYTES "field_bytes" = 256;
    /// A purpose or a reason.
    TEXT_BYTES "text_bytes" = 1024;
    LABELS "labels" = 32;
    MODELS "models" = 32;
    DEPTH "depth" = gate_protocol::MAX_DEPTH as u64;
    /// Children of one grant that have not been revoked or completed.
    CHILDREN "children" = 10_000;
    /// Grants under one root that have not ended.
    TREE_GRANTS "tree_grants" = 250_000;
    /// Past this, those that ended first leave memory and lists. They stay in the store.
    KEPT_ENDED_GRANTS "kept_ended_grants" = 10_000;
    BUDGET_TOKENS "budget_tokens" = gate_protocol::MAX_TOKENS;
    /// A budget's period, a rate's unit of time, or the interval between check-ins.
    PERIOD_SECONDS "period_seconds" = 366 * 24 * 60 * 60;
    PAUSED_MODELS "paused_models" = gate_protocol::MAX_PAUSED_MODELS as u64;
    /// Those that spent anything in the span of one report, unless it is by model.
    USAGE_GRANTS "usage_grants" = 2_000_000;
    IDEMPOTENCY_KEY_BYTES "idempotency_key_bytes" = 256;
    /// Keys within their time: of one token, of one tree's grants, and of all trees.
    TOKEN_IDEMPOTENCY_KEYS "token_idempotency_keys" = 500_000;
    TREE_IDEMPOTENCY_KEYS "tree_idempotency_keys" = 150_000;
    AGENT_IDEMPOTENCY_KEYS "agent_idempotency_keys" = 500_000;
    BODY_BYTES "body_bytes" = 64 << 10;
    /// An import's file, and its request.
    IMPORT_BYTES "import_bytes" = 128 << 20;
    IMPORT_ROWS "import_rows" = 250_000;
    /// What one `apply` changes in grants that exist. It is all in one entry of the log.
    APPLY_CHANGES "apply_changes" = 10_000;
    /// A file in TOML, or of LiteLLM's keys. Each is parsed whole.
    DOCUMENT_BYTES "document_bytes" = 32 << 20;
    TRACE_ROWS "trace_rows" = 4_000_000;
    /// One row of an import or a trace. A grant that is created alone has as much room.
    IMPORT_ROW_BYTES "import_row_bytes" = 64 << 10;
    /// The models and labels of all its rows. Each takes far more memory than its text.
    IMPORT_ITEMS "import_items" = 2_000_000;
    /// One run's grants are in one tree.
    BENCH_STOPS "bench_stops" = 200_000;
    HEADER_BYTES "header_bytes" = 64 << 10;
    /// Reads, and again writes, of one token or of all the keys of one tree.
    OPEN_REQUESTS "open_requests" = 256;
    /// Writes that wait for a gate, whether or not their callers still do.
    WAITING_WRITES "waiting_writes" = 4096;
    /// Where agents are refused already, which leaves the rest to operators.
    WAITING_AGENT_WRITES "waiting_agent_writes" = 1024;
    /// In each of three classes, apart from those that carry gates.
    CONNECTIONS "connections" = 1024;
    GATES "gates" = 10_000;
    /// These three hold the largest report that a gate makes.
    GATE_MESSAGE_BYTES "gate_message_bytes" = 512 << 10;
    REPORT_ACCOUNTS "report_accounts" = 4096;
    REPORT_IMPACTS "report_impacts" = 256;

    /// Of the JSON in an action or a stored run.
    JSON_DEPTH "json_depth" = 32;
    /// A request that stores a paused run.
    RUN_BYTES "run_bytes" = 8 << 20;
    /// How often one approval's run is replaced. Each stays in the log.
    SAVED_RUNS "saved_runs" = 16;
    /// Pending, or approved and not claimed: under one root, and in all.
    TREE_APPROVALS "tree_approvals" = 1000;
    TREE_APPROVAL_BYTES "tree_approval_bytes" = 32 << 20;
    OPEN_APPROVALS "open_approvals" = 10_000;
    OPEN_APPROVAL_BYTES "open_approval_bytes" = 128 << 20;
    /// Of each kind that has ended. Past these, the largest tree's oldest is left to the
    /// audit trail.
    KEPT_APPROVALS "kept_approvals" = 10_000;
    KEPT_APPROVAL_BYTES "kept_approval_bytes" = 32 << 20;
    /// Call ids, of the grants in one tree that have not ended.
    TREE_CLAIMS "tree_claims" = 1_000_000;
    /// A policy's deadline, and its other durations.
    WAIT_SECONDS "wait_seconds" = 30 * 24 * 60 * 60;
    POLICY_BYTES "policy_bytes" = 128 << 10;
    CONDITION_BYTES "condition_bytes" = 4096;
    CONDITION_DEPTH "condition_depth" = 32;
    /// All of a policy's regular expressions, compiled.
    PATTERN_BYTES "pattern_bytes" = 1 << 20;
    /// The work of one action's conditions. Past it, the action asks.
    RULING_STEPS "ruling_steps" = 100_000;
    /// A longer shell command is not parsed, and so asks.
    COMMAND_BYTES "command_bytes" = 8192;
    /// Those that one tool redacts, and again those that are its prose.
    REDACTED_FIELDS "redacted_fields" = 64;
    /// A coding agent's settings.
    SETTINGS_BYTES "settings_bytes" = 4 << 20;
    /// A hook's event, or an MCP message. Either can hold a tool's whole output.
    AGENT_MESSAGE_BYTES "agent_message_bytes" = 64 << 20;
    /// Under way in one `haltgate mcp`.
    MCP_CALLS "mcp_calls" = 64;
    /// The regression set. The second is also the limit of a request that changes it or the policy.
    CASES "cases" = 2000;
    CASE_BYTES "case_bytes" = 1 << 20;
}

impl Limit {
    pub fn check(self, what: &str, amount: impl TryInto<u64>) -> Result<(), Problem> {
        match amount.try_into() {
            Ok(amount) if amount <= self.max => Ok(()),
            _ => Err(self.exceeded(what)),
        }
    }

    pub fn count(self) -> usize {
        self.max.try_into().unwrap_or(usize::MAX)
    }

    /// For a limit on what is under way, which the same request may be within later.
    pub fn reached(self, what: &str) -> Problem {
        let Self { name, max } = self;
        Code::Busy.because(format!("{what} is at the limit {name} ({max}); try again shortly"))
    }

    pub fn exceeded(self, what: &str) -> Problem {
        let Self { name, max } = self;
        Code::LimitExceeded.because(format!("{what} is over the limit {name} ({max})"))
    }
}
