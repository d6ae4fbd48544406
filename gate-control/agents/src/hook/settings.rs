//! Puts the hook into a host's settings, and checks it there. Both hosts describe a hook alike.

use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{self, Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use gate_core::{Config, Tls};
use model::api::{Code, Problem};
use model::limits::SETTINGS_BYTES;
use model::problem::{Result, refuse};
use model::text_file;
use serde_json::{Value, json};

use super::{GRACE, Host, claude, codex};

/// Between the hook's last moment to answer and the host's time-out.
const MARGIN: Duration = Duration::from_secs(25);

/// What a host is to run.
#[derive(Debug)]
pub struct HookCommand {
    /// The variables and the program, quoted for a shell.
    start: String,
    wait: Duration,
}

impl HookCommand {
    /// It pins the settings in use now, so that no project's variables can send the hook elsewhere.
    /// Without a `key_file`, the key is left to the host's environment.
    pub fn new(config: &Config, key_file: Option<&Path>, wait: Duration) -> Result<Self> {
        let unusable = |error| Code::Invalid.because(format!("a path cannot be used: {error}"));
        let Tls { ca_file, cert_file, key_file: tls_key, .. } = &config.tls;
        let mut words = vec![format!("HALTGATE_URL={}", quoted(Path::new(&config.url))?)];
        words.extend(key_file.map(|_| "HALTGATE_TOKEN=".to_owned()));
        for (name, file) in [
            ("TOKEN", key_file),
            ("CA", ca_file.as_deref()),
            ("CERT", cert_file.as_deref()),
            ("KEY", tls_key.as_deref()),
        ] {
            if let Some(file) = file.map(path::absolute).transpose().map_err(unusable)? {
                words.push(format!("HALTGATE_{name}_FILE={}", quoted(&file)?));
            }
        }
        words.push(quoted(&env::current_exe().map_err(unusable)?)?);
        Ok(Self { start: words.join(" "), wait })
    }

    /// The entry for that event, in the hosts' own form.
    pub(super) fn group(&self, host: Host, event: &str) -> Value {
        let (start, seconds) = (&self.start, self.wait.as_secs());
        let mut handler = if event == "PreToolUse" {
            // Any other status, such as a missing program's, would let the tool run.
            let command = format!("{start} hook {host} --wait {seconds}s || exit 2");
            json!({ "command": command, "timeout": timeout_for(self.wait), "onFailure": "block" })
        } else {
            let command = format!("{start} hook {host} --wait 0s");
            json!({ "command": command, "timeout": timeout_for(Duration::ZERO) })
        };
        handler["type"] = "command".into();
        json!({ "matcher": "*", "hooks": [handler] })
    }
}

impl Host {
    /// The user's own, which need not exist.
    pub fn settings_file(self) -> Result<PathBuf> {
        let (variable, file) = match self {
            Self::Claude => ("CLAUDE_CONFIG_DIR", "settings.json"),
            Self::Codex => ("CODEX_HOME", "config.toml"),
        };
        let named = env::var_os(variable).filter(|it| !it.is_empty()).map(PathBuf::from);
        match named.or_else(|| Some(env::home_dir()?.join(format!(".{self}")))) {
            Some(folder) => Ok(folder.join(file)),
            None => refuse!(Invalid, "there is no home folder; set {variable}"),
        }
    }

    /// An administrator's, if the hook is there, and otherwise the user's own.
    pub fn file_with_hook(self) -> Result<PathBuf> {
        let managed = Path::new(claude::MANAGED);
        let has_it = |it: Value| position_of_ours(self, &it["hooks"]["PreToolUse"]) != Ok(None);
        match read_with(managed, claude::parse).is_ok_and(has_it) {
            true => Ok(managed.to_owned()),
            false => self.settings_file(),
        }
    }

    /// Whether this user has ever run it.
    pub fn is_present(self) -> bool {
        self.settings_file().is_ok_and(|file| file.parent().is_some_and(Path::is_dir))
    }
}

/// Changes nothing else in the file, and nothing at all if it cannot be read.
pub fn install(host: Host, file: &Path, command: &HookCommand) -> Result<()> {
    match host {
        Host::Claude => edit(file, |text| claude::merge(text, command))?,
        Host::Codex => {
            edit(file, |text| codex::merge(text, command))?;
            let hooks = codex::listed_hooks()?;
            edit(file, |text| codex::trust(text, &hooks))?;
        }
    }
    check(host, file)
}

/// Fails if a tool could run unchecked in the current directory, as far as settings tell.
pub fn check(host: Host, file: &Path) -> Result<()> {
    let settings = read_with(
        file,
        match host {
            Host::Claude => claude::parse,
            Host::Codex => codex::parse,
        },
    )?;
    for event in host.events() {
        check_event(host, event, &settings["hooks"][event]).map_err(|fault| {
            let cure = format!("run `haltgate hook install {host}`");
            Code::Conflict.because(format!("{}: the {event} hook {fault}; {cure}", file.display()))
        })?;
    }
    match host {
        Host::Claude => claude::check_switches(file),
        Host::Codex => codex::check_trust(&codex::listed_hooks()?),
    }
}

fn check_event(host: Host, event: &str, groups: &Value) -> Result<(), &'static str> {
    let handlers = items(groups).iter().flat_map(|group| {
        let ours = items(&group["hooks"]).iter().filter(|it| is_ours(host, it));
        ours.map(move |handler| (group, handler))
    });
    let (group, handler) = match Vec::from_iter(handlers)[..] {
        [only] => only,
        [] => return Err("is missing"),
        _ => return Err("is there more than once"),
    };
    let words = handler["command"].as_str().and_then(shlex::split).unwrap_or_default();
    let beside = |word: &str, place: usize| {
        words.windows(2).find(|pair| pair[1 - place] == word).map(|pair| &pair[place])
    };
    let wait = beside("--wait", 1).and_then(|it| humantime::parse_duration(it).ok());
    let ends_in_time =
        wait.is_some_and(|wait| handler["timeout"].as_u64() >= Some(timeout_for(wait)));
    let blocks =
        handler["onFailure"] == "block" && words.ends_with(&["||", "exit", "2"].map(From::from));
    let is_limited =
        ["if", "async", "asyncRewake", "once"].iter().any(|it| handler.get(it).is_some());
    let faults = [
        (group["matcher"] != "*" || is_limited, "does not hold up every tool"),
        (
            !beside("hook", 0).is_some_and(|it| Path::new(it).is_file()),
            "names a program that is gone",
        ),
        (!ends_in_time, "can outlast the host's time-out"),
        (event == "PreToolUse" && !blocks, "does not block when it fails"),
    ];
    faults.into_iter().find(|(is_found, _)| *is_found).map_or(Ok(()), |(_, fault)| Err(fault))
}

/// Where the entry of an earlier installation stands, among an event's. It refuses to replace one
/// that the user has written or added to.
pub(super) fn position_of_ours(host: Host, groups: &Value) -> Result<Option<usize>> {
    let has_ours = |group: &Value| items(&group["hooks"]).iter().any(|it| is_ours(host, it));
    let places = Vec::from_iter((0..items(groups).len()).filter(|at| has_ours(&groups[at])));
    match places[..] {
        [] => Ok(None),
        [at] if matches!(items(&groups[at]["hooks"]), [only] if is_as_installed(only)) => {
            Ok(Some(at))
        }
        _ => refuse!(
            Conflict,
            "a hook of your own runs `haltgate hook {host}`, or shares its entry; take that command \
             out, and install again"
        ),
    }
}

fn is_as_installed(handler: &Value) -> bool {
    let command = handler["command"].as_str().unwrap_or_default();
    let words = shlex::split(command.trim_end_matches(" || exit 2")).unwrap_or_default();
    let rest = Vec::from_iter(words.iter().skip_while(|word| word.starts_with("HALTGATE_")));
    matches!(rest[..], [_, hook, _, wait, _] if hook == "hook" && wait == "--wait")
}

pub(super) fn is_ours(host: Host, handler: &Value) -> bool {
    let command = handler["command"].as_str().unwrap_or_default();
    command.to_lowercase().contains("haltgate") && command.contains(&format!(" hook {host}"))
}

pub(super) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// A file that does not exist is read as an empty one.
pub(super) fn read_with<T>(file: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let text =
        if file.exists() { text_file::read(file, SETTINGS_BYTES) } else { Ok(String::new()) };
    let located = |it: Problem| it.code.because(format!("{}: {it}", file.display()));
    text.and_then(|text| parse(&text)).map_err(located)
}

fn edit(file: &Path, change: impl FnOnce(&str) -> Result<String>) -> Result<()> {
    let text = read_with(file, change)?;
    let replace = || -> io::Result<()> {
        // A link stays one, as where settings are kept in a repository.
        let file = fs::canonicalize(file).or_else(|_| path::absolute(file))?;
        let folder = file.parent().unwrap_or(&file);
        fs::create_dir_all(folder)?;
        // Less the umask, as any new file: an administrator's must be readable by every user.
        let usual = fs::Permissions::from_mode(0o644);
        let mut draft = tempfile::Builder::new().permissions(usual).tempfile_in(folder)?;
        if let Ok(old) = fs::metadata(&file) {
            draft.as_file().set_permissions(old.permissions())?;
            fchown(draft.as_file(), Some(old.uid()), Some(old.gid()))?;
        }
        draft.write_all(text.as_bytes())?;
        draft.as_file().sync_all()?;
        Ok(draft.persist(&file).map(drop)?)
    };
    replace().map_err(|it| Code::Invalid.because(format!("cannot write {}: {it}", file.display())))
}

fn timeout_for(wait: Duration) -> u64 {
    wait.saturating_add(GRACE + MARGIN).as_secs()
}

fn quoted(path: &Path) -> Result<String> {
    match path.to_str().map(shlex::try_quote) {
        Some(Ok(word)) => Ok(word.into_owned()),
        _ => refuse!(Invalid, "{} cannot be written in a command", path.display()),
    }
}
