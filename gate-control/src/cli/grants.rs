//! `haltgate grant`: its arguments, and the requests that they become.

use clap::{Args, Subcommand};
use model::api::{Action, ActionRequest, GrantPage, GrantQuery, NewGrant, State};
use model::spending;
use serde::Deserialize;
use serde::de::IntoDeserializer;

use super::args::{Global, One, Target, Write, label};
use super::files::{self, Source};
use super::limits::{self, Budget, Limits, budget};
use super::outcome::{Failure, Report, Status};
use super::{render, stops};

#[derive(Subcommand)]
pub(super) enum GrantCommand {
    /// Create a grant, and print its key
    Create(Box<Create>),
    /// Change a grant's models, labels, purpose or limits. What is left out stays as it is
    Edit(Box<Edit>),
    /// Check in with a grant's own key, so that it is not held as unattended
    CheckIn,
    /// Show one grant
    Show { name: String },
    /// List grants
    List(List),
    /// Create every grant in a file, or none
    Import {
        #[command(flatten)]
        source: Source,
        /// Only read the file and print its rows
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        write: Write,
    },
    /// Replace a grant's key, ending the old key's requests and the children that it delegated
    Rotate {
        #[command(flatten)]
        one: One,
        /// Keep the children that the old key delegated
        #[arg(long)]
        keep_children: bool,
        /// Let the old key's running requests finish
        #[arg(long)]
        keep_permits: bool,
    },
    /// Change when a grant expires
    Extend {
        #[command(flatten)]
        one: One,
        /// A duration from now, a date, a timestamp, or `never`
        #[arg(long, value_name = "WHEN")]
        expires: String,
    },
    /// Record a review, and set the next
    Renew {
        #[command(flatten)]
        one: One,
        /// A duration from now, a date, a timestamp, or `never` [default: the last interval]
        #[arg(long, value_name = "WHEN")]
        review: Option<String>,
    },
    /// Add tokens to a budget: for this period only, if it has one
    TopUp {
        #[command(flatten)]
        one: One,
        #[arg(value_parser = |text: &str| spending::tokens("a top-up", text))]
        tokens: u64,
    },
    /// Replace a budget
    SetBudget {
        #[command(flatten)]
        one: One,
        /// A number, or `unlimited`
        #[arg(value_parser = budget)]
        tokens: Budget,
    },
    /// Hand a grant to a new owner
    Transfer {
        #[command(flatten)]
        one: One,
        #[arg(long, value_name = "WHO")]
        owner: String,
    },
    /// End the quarantine that follows a restore
    Release {
        #[command(flatten)]
        target: Target,
        /// Release all below the named grant too
        #[arg(long, conflicts_with_all = ["owner", "labels"])]
        tree: bool,
    },
    /// Put an ended grant away, keeping its details
    Archive(One),
    /// Remove an ended grant's stored details, for good
    Erase(One),
}

#[derive(Args)]
pub(super) struct Create {
    /// One segment, or a path whose parent exists
    pub name: String,
    /// Who answers for it. Required for a root; a child has its parent's by default
    #[arg(long, value_name = "WHO")]
    pub owner: Option<String>,
    #[arg(long, value_name = "NAME")]
    pub parent: Option<String>,
    /// What it is for
    #[arg(long, value_name = "TEXT")]
    pub purpose: Option<String>,
    /// A model that it may use; repeatable [default: its parent's, or all]
    #[arg(long = "model", value_name = "MODEL")]
    pub models: Vec<String>,
    /// Repeatable
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
    pub labels: Vec<(String, String)>,
    /// When it ends: a duration from now (2h), a date or a timestamp
    #[arg(long, value_name = "WHEN")]
    pub expires: Option<String>,
    /// When it is held until an operator renews it
    #[arg(long, value_name = "WHEN")]
    pub review: Option<String>,
    /// Adopt an existing API key, by its SHA-256
    #[arg(long, value_name = "HEX")]
    pub key_sha256: Option<String>,
    #[command(flatten)]
    pub write: Write,
    #[command(flatten)]
    pub limits: Limits,
}

#[derive(Args)]
pub(super) struct Edit {
    #[command(flatten)]
    one: One,
    /// Its whole list; repeatable. Taking a model away stops the requests that run it, below it too
    #[arg(long = "model", value_name = "MODEL")]
    models: Vec<String>,
    /// Give it whichever models its parent has, or all
    #[arg(long, conflicts_with = "models")]
    all_models: bool,
    /// Set a label, or with KEY= remove one; repeatable
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
    labels: Vec<(String, String)>,
    /// What it is for. Empty text removes that
    #[arg(long, value_name = "TEXT")]
    purpose: Option<String>,
    #[command(flatten)]
    limits: Limits,
}

#[derive(Args)]
pub(super) struct List {
    #[arg(long, value_name = "WHO")]
    pub owner: Option<String>,
    #[arg(long, value_name = "KEY=VALUE")]
    pub label: Option<String>,
    /// Such as active, paused, throttled or exhausted. Archived grants are listed only when asked for
    #[arg(long, value_parser = state)]
    pub state: Option<State>,
    /// This grant and all below it
    #[arg(long, value_name = "NAME")]
    pub under: Option<String>,
}

pub(super) fn run(global: &Global, command: GrantCommand) -> Result<Report, Failure> {
    let plain = ActionRequest::default();
    let (action, one, request) = match command {
        GrantCommand::Create(options) => return create(global, *options),
        GrantCommand::Show { name } => {
            return global.report(&global.client()?.grant(&name)?, render::grant);
        }
        GrantCommand::List(options) => return list(global, options),
        GrantCommand::Import { source, dry_run, write } => {
            return files::import(global, &source, dry_run, write);
        }
        GrantCommand::Release { target, tree } => {
            return stops::target(global, Action::Release, target, tree);
        }
        GrantCommand::CheckIn => return limits::check_in(global),
        GrantCommand::Edit(options) => return edit(global, *options),
        GrantCommand::Rotate { one, keep_children, keep_permits } => {
            (Action::Rotate, one, ActionRequest { keep_children, keep_permits, ..plain })
        }
        GrantCommand::Extend { one, expires } => {
            (Action::Extend, one, ActionRequest { expires: Some(expires), ..plain })
        }
        GrantCommand::Renew { one, review } => {
            (Action::Renew, one, ActionRequest { review, ..plain })
        }
        GrantCommand::TopUp { one, tokens } => {
            (Action::TopUp, one, ActionRequest { tokens: Some(tokens), ..plain })
        }
        GrantCommand::SetBudget { one, tokens: Budget(tokens) } => {
            (Action::SetBudget, one, ActionRequest { tokens, unlimited: tokens.is_none(), ..plain })
        }
        GrantCommand::Transfer { one, owner } => {
            (Action::Transfer, one, ActionRequest { owner: Some(owner), ..plain })
        }
        GrantCommand::Archive(one) => (Action::Archive, one, plain),
        GrantCommand::Erase(one) => (Action::Erase, one, plain),
    };
    stops::one(global, action, one, request)
}

fn create(global: &Global, options: Create) -> Result<Report, Failure> {
    let ActionRequest { budget, per, warn_at, rate, burst, check_in, .. } = options.limits.into();
    let grant = NewGrant {
        name: options.name,
        parent: options.parent,
        owner: options.owner,
        purpose: options.purpose,
        models: options.models,
        labels: stops::labels(options.labels)?,
        budget,
        per,
        warn_at,
        rate,
        burst,
        check_in,
        expires: options.expires,
        review: options.review,
        key_sha256: options.key_sha256,
        paused: false,
    };
    let created = global.writer(options.write)?.create_grant(&grant)?;
    Ok(global.report(&created, render::created)?.complete_if(created.complete))
}

fn list(global: &Global, List { owner, label, state, under }: List) -> Result<Report, Failure> {
    let query = GrantQuery { owner, label, state, under, ..GrantQuery::default() };
    let page = GrantPage { grants: global.client()?.all_grants(&query)?, next: None };
    global.report(&page, |page| render::grants(&page.grants))
}

fn edit(
    global: &Global,
    Edit { one, models, all_models, labels, purpose, limits }: Edit,
) -> Result<Report, Failure> {
    let (models, labels) =
        ((all_models || !models.is_empty()).then_some(models), stops::labels(labels)?);
    let request = ActionRequest { models, labels, purpose, ..limits.into() };
    if request == ActionRequest::default() {
        return Err(Failure::new(
            Status::Usage,
            "say what to change; `haltgate grant edit --help` lists the options",
        ));
    }
    stops::one(global, Action::Edit, one, request)
}

fn state(text: &str) -> Result<State, serde::de::value::Error> {
    State::deserialize(text.into_deserializer())
}
