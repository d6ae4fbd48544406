//! Haltgate's quick start: a real model is cut off mid-sentence, first by a revocation and then by
//! the loss of the control plane. To gate an engine of your own, start from `engine.rs`.

mod control_plane;
mod demo;
mod engine;
mod evidence;
mod model;
mod model_files;
mod screen;
mod streams;
mod threads;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::model::Model;
use crate::model_files::{DEFAULT_MODEL, ModelFiles};

/// Stops a real model mid-sentence with Haltgate, and fails if any token follows the stop.
#[derive(Debug, Parser)]
struct Args {
    /// A Llama-architecture chat model: its name on the Hugging Face Hub, or a folder with
    /// config.json, tokenizer.json and model.safetensors
    #[arg(long, value_name = "NAME|FOLDER", default_value = DEFAULT_MODEL)]
    model: String,
}

fn main() -> ExitCode {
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
    eprintln!("Loading {}", args.model.escape_debug());
    let model = Model::load(&ModelFiles::locate(&args.model)?)?;
    demo::run(&model)
}
