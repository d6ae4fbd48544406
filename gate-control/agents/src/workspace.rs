//! Where an action would run. An approval is bound to it.

use std::path::Path;
use std::process::{Command, Stdio};

use model::api::Environment;

use crate::Refusal;

/// `host`, `directory`, `workspace` and, in a Git repository that has a commit, `revision`.
pub(crate) fn environment(directory: &Path) -> Result<Environment, Refusal> {
    let repository = directory.ancestors().find(|folder| folder.join(".git").exists());
    let revision = repository.map(revision).transpose()?.flatten();
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let text = |path: &Path| Some(path.to_string_lossy().into_owned());
    let fields = [
        ("host", Some(host)),
        ("directory", text(directory)),
        ("workspace", text(repository.unwrap_or(directory))),
        ("revision", revision),
    ];
    Ok(fields.into_iter().filter_map(|(name, it)| Some((name.to_owned(), it?.into()))).collect())
}

fn revision(repository: &Path) -> Result<Option<String>, Refusal> {
    let mut git = Command::new("git");
    // Named outright, it is read whoever owns it, and whatever GIT_DIR says.
    git.arg("--git-dir").arg(repository.join(".git"));
    git.args(["rev-parse", "--verify", "--quiet", "HEAD"]).stdin(Stdio::null());
    let unreadable = |cause: &str| {
        Refusal::Failed(format!("the revision of {} cannot be read: {cause}", repository.display()))
    };
    let output =
        git.output().map_err(|error| unreadable(&format!("git did not start ({error})")))?;
    match output.status.code() {
        Some(0) => Ok(Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())),
        // It has no commit yet.
        Some(1) => Ok(None),
        // A sandbox leaves an empty `.git` where it guards that name.
        _ if repository.join(".git").read_dir().is_ok_and(|mut it| it.next().is_none()) => Ok(None),
        _ => Err(unreadable(String::from_utf8_lossy(&output.stderr).trim())),
    }
}
