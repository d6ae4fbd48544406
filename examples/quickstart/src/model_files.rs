//! Finds a model's files, in a folder or by name on the Hugging Face Hub.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, anyhow, bail, ensure};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError};

pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Where the three files of a model lie on disk.
#[derive(Debug)]
pub struct ModelFiles {
    pub config: PathBuf,
    pub tokenizer: PathBuf,
    pub weights: PathBuf,
}

impl ModelFiles {
    /// Reads `model` as a folder if there is one, and otherwise as `OWNER/NAME` on the hub.
    pub fn locate(model: &str) -> Result<Self> {
        let folder = Path::new(model);
        if folder.is_dir() {
            return Self::gather(|file| in_folder(folder, file));
        }
        let Some((owner, name)) = hub_name(model) else {
            bail!("{model:?} is neither a folder nor a hub name. {}", model_advice());
        };
        let hub = HFClientSync::new().map_err(|error| download_error(model, &error))?;
        let repository = hub.model(owner, name);
        Self::gather(|file| {
            let request = || repository.download_file().filename(file);
            // The cache comes first, so that a second run needs no network.
            let cached = request().local_files_only(true).send();
            cached
                .or_else(|_| request().progress(DownloadProgress::new(file)).send())
                .map_err(|error| download_error(model, &error))
        })
    }

    fn gather(find: impl Fn(&'static str) -> Result<PathBuf>) -> Result<Self> {
        Ok(Self {
            config: find("config.json")?,
            tokenizer: find("tokenizer.json")?,
            weights: find("model.safetensors")?,
        })
    }
}

/// The advice that ends every complaint about `--model`.
pub fn model_advice() -> String {
    format!(
        "Give --model the hub name of a Llama-architecture model, such as {DEFAULT_MODEL}, \
         or a folder with its config.json, tokenizer.json and model.safetensors."
    )
}

fn in_folder(folder: &Path, file: &str) -> Result<PathBuf> {
    let path = folder.join(file);
    ensure!(path.is_file(), "the folder {folder:?} has no {file}. {}", model_advice());
    Ok(path)
}

/// Splits `OWNER/NAME`. A mistyped path must not be sent to the hub as a name.
fn hub_name(model: &str) -> Option<(&str, &str)> {
    let is_word = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    model.split_once('/').filter(|(owner, name)| is_word(owner) && is_word(name))
}

fn download_error(model: &str, error: &HFError) -> anyhow::Error {
    match error {
        HFError::RepoNotFound { .. } | HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
            anyhow!(
                "{model:?} is not a folder, and the hub has no such model open to you. \
                 Check the spelling, or set HF_TOKEN if the model is private or gated."
            )
        }
        HFError::EntryNotFound { path, .. } => {
            anyhow!("the hub has no {path} for {model:?}. {}", model_advice())
        }
        HFError::Io(cause) => anyhow!(
            "cannot store {model:?}: {cause}. Set HF_HOME to a writable folder with room for it."
        ),
        _ => anyhow!(
            "cannot download {model:?}: {error}. \
             Check the network and try again, or give --model a folder that holds the model."
        ),
    }
}

/// Shows one download on standard error: in place on a terminal, and by quarters in a log.
struct DownloadProgress {
    file: &'static str,
    terminal: bool,
    next_percent: AtomicU64,
}

impl DownloadProgress {
    fn new(file: &'static str) -> Self {
        Self { file, terminal: io::stderr().is_terminal(), next_percent: AtomicU64::new(1) }
    }

    fn show(&self, done_bytes: u64, total_bytes: u64) {
        let Some(percent) = done_bytes.saturating_mul(100).checked_div(total_bytes) else { return };
        let step = if self.terminal { 1 } else { 25 };
        let next = (percent / step + 1) * step;
        if self.next_percent.fetch_max(next, Ordering::Relaxed) > percent {
            return;
        }
        let end = if self.terminal && percent < 100 { '\r' } else { '\n' };
        let size = match total_bytes {
            ..1_000_000 => format!("{} kB", total_bytes.div_ceil(1000)),
            _ => format!("{} MB", total_bytes / 1_000_000),
        };
        eprint!("Downloading {} ({size}): {percent:3}%{end}", self.file);
    }
}

impl ProgressHandler for DownloadProgress {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().for_each(|file| self.show(file.bytes_completed, file.total_bytes));
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed,
                total_bytes,
                ..
            }) => self.show(*bytes_completed, *total_bytes),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_not_taken_for_hub_names() {
        assert_eq!(hub_name(DEFAULT_MODEL), Some(("HuggingFaceTB", "SmolLM2-135M-Instruct")));
        for path in ["", "model", "./model", "../model", "/srv/model", "a/b/c", "a/", "a/b?c"] {
            assert_eq!(hub_name(path), None, "{path}");
        }
    }

    #[test]
    fn incomplete_folder_names_the_missing_file() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config.json"), "{}").unwrap();
        let error = ModelFiles::locate(folder.path().to_str().unwrap()).unwrap_err();
        assert!(error.to_string().contains("has no tokenizer.json"), "{error}");
    }
}
