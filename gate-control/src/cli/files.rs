//! `haltgate apply` and `haltgate grant import`, the commands that take a file of grants.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use client::import::litellm::{self, Converted, Omission};
use jiff::Timestamp;
use model::api::{Applied, ApplyOptions, Import, ImportedGrant, Step};
use model::limits::DOCUMENT_BYTES;
use model::text_file::read_bytes;
use serde::Serialize;

use super::args::{Global, Write};
use super::new_file::NewFile;
use super::outcome::{Failure, Report, Status};
use super::render;

#[derive(Args)]
pub(super) struct Source {
    /// In TOML, CSV or JSON Lines
    file: PathBuf,
    /// Read FILE as another product exports its keys
    #[arg(long, value_name = "PRODUCT")]
    from: Option<Product>,
    /// That product's teams, with their own models and limits
    #[arg(long, value_name = "FILE", requires = "from")]
    teams: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Product {
    Litellm,
}

#[derive(Args)]
pub(super) struct Apply {
    #[command(flatten)]
    source: Source,
    /// Show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Revoke the children of the file's grants that it does not list, unless an agent delegated them, and remove the labels that it leaves out
    #[arg(long)]
    prune: bool,
    /// Resume the file's grants, and extend or renew those that have lapsed
    #[arg(long)]
    revive: bool,
    /// A new file for the new keys, which only you can read [default: haltgate-keys-TIME.csv]
    #[arg(long, value_name = "FILE")]
    keys: Option<PathBuf>,
    #[command(flatten)]
    write: Write,
}

/// An answer, and what the command adds to it.
#[derive(Serialize)]
struct Told<T> {
    #[serde(flatten)]
    answer: T,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    not_carried_over: Vec<Omission>,
    #[serde(skip_serializing_if = "Option::is_none")]
    keys_file: Option<String>,
}

pub(super) fn import(
    global: &Global,
    source: &Source,
    dry_run: bool,
    write: Write,
) -> Result<Report, Failure> {
    let Converted { rows, not_carried_over } = source.read()?;
    let (import, keys_file) = (Import { rows }, None);
    if dry_run {
        return Told { answer: import, not_carried_over, keys_file }
            .report(global, |it| render::import_rows(&it.rows));
    }
    let answer = global.writer(write)?.import(&import)?;
    let complete = answer.complete;
    Ok(Told { answer, not_carried_over, keys_file }
        .report(global, render::imported)?
        .complete_if(complete))
}

pub(super) fn apply(global: &Global, apply: Apply) -> Result<Report, Failure> {
    let Apply { source, dry_run, prune, revive, keys, write } = apply;
    let Converted { rows, not_carried_over } = source.read()?;
    let path = keys.unwrap_or_else(|| {
        Timestamp::now().strftime("haltgate-keys-%Y%m%dT%H%M%S%.3fZ.csv").to_string().into()
    });
    let (import, options) =
        (Import { rows }, ApplyOptions { dry_run, prune, revive, wait_ms: None });
    let client = global.writer(write)?;
    // Opened first, since a key that cannot be written down is lost. Most runs need none.
    let creates = || {
        let plan = client.apply(&import, ApplyOptions { dry_run: true, ..options });
        plan.map(|plan| plan.differences.iter().any(|it| it.step == Step::Create))
    };
    let file = match (!dry_run).then(|| NewFile::create(&path)) {
        Some(Err(failure)) if creates()? => return Err(failure),
        file => file,
    };
    let mut answer = client.apply(&import, options)?;
    let (keys, complete) = (std::mem::take(&mut answer.keys), answer.complete);
    let file = file.filter(|_| !keys.is_empty());
    let keys_file = file.map(|file| write_keys(file, &keys, &path)).transpose()?;
    let show = |applied: &Applied| render::applied(applied, dry_run);
    Ok(Told { answer, not_carried_over, keys_file }.report(global, show)?.complete_if(complete))
}

/// No name or key needs quotes, or can begin a formula.
fn write_keys(
    file: Result<NewFile<'_>, Failure>,
    keys: &[ImportedGrant],
    path: &Path,
) -> Result<String, Failure> {
    let write = |mut file: NewFile<'_>| {
        file.append("name,key")?;
        for ImportedGrant { name, key } in keys {
            file.append(&format!("{name},{}", key.as_deref().unwrap_or_default()))?;
        }
        file.keep()
    };
    file.and_then(write).map(|()| path.display().to_string()).map_err(|_| {
        let cure = "`haltgate grant rotate` gives a grant another";
        let message = format!(
            "the file is applied, but its new keys cannot be written to {}; {cure}",
            path.display()
        );
        Failure::new(Status::Unwritten, message)
    })
}

impl Source {
    fn read(&self) -> Result<Converted, Failure> {
        let Some(Product::Litellm) = self.from else {
            return Ok(Converted {
                rows: client::import::read(&self.file)?,
                ..Converted::default()
            });
        };
        let teams = self.teams.as_ref().map(|path| read_bytes(path, DOCUMENT_BYTES)).transpose()?;
        Ok(litellm::convert(
            &read_bytes(&self.file, DOCUMENT_BYTES)?,
            teams.as_deref(),
            Timestamp::now(),
        )?)
    }
}

impl<T: Serialize> Told<T> {
    fn report(
        &self,
        global: &Global,
        for_people: impl FnOnce(&T) -> String,
    ) -> Result<Report, Failure> {
        global.report(self, |_| {
            render::with_remarks(
                for_people(&self.answer),
                &self.not_carried_over,
                self.keys_file.as_deref(),
            )
        })
    }
}
