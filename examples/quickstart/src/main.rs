//! Haltgate's quick start: a real model is cut off mid-sentence, first by a revocation and then by
//! the loss of the control plane. `serve` puts the same model behind an OpenAI-style API.
//!
//! To gate an engine of your own, start from `engine.rs`; for a server, from `serve/routes.rs`.

mod control_plane;
mod demo;
mod engine;
mod evidence;
mod model;
mod model_files;
mod screen;
mod serve;
mod streams;
mod threads;

use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::model::Model;
use crate::model_files::{DEFAULT_MODEL, ModelFiles};

/// Stops a real model mid-sentence with Haltgate, and fails if any token follows the stop.
#[derive(Debug, Parser)]
struct Args {
    /// A Llama-architecture chat model: its name on the Hugging Face Hub, or a folder with
    /// config.json, tokenizer.json and model.safetensors
    #[arg(long, global = true, value_name = "NAME|FOLDER", default_value = DEFAULT_MODEL)]
    model: String,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Serve the model to curl and OpenAI clients, and stop their streams yourself
    ///
    /// Uses the control plane that HALTGATE_URL and HALTGATE_TOKEN or HALTGATE_TOKEN_FILE name. With
    /// none of them set, it starts one of its own, with one grant.
    Serve {
        /// Where to serve plain HTTP. Port 0 picks a free one
        #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8000")]
        listen: SocketAddr,
    },
}

fn main() -> ExitCode {
    if serve::is_run_as_haltgate() {
        return gate_control::cli::main();
    }
    threads::restart_with_count_set();
    match run(&Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(args: &Args) -> Result<()> {
    let load = || {
        eprintln!("Loading {}", args.model.escape_debug());
        Model::load(&ModelFiles::locate(&args.model)?)
    };
    match args.command {
        None => demo::run(&load()?),
        Some(Command::Serve { listen }) => serve::run(listen, &args.model, load),
    }
}
