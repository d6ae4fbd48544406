//! What to type in the second terminal.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result};
use serde_json::json;
use shlex::try_quote as quote;

use crate::control_plane::ControlPlane;

const GRANT: &str = "demo";
const COMMAND: &str = "haltgate";

/// Through a link of that name, this program is the `haltgate` command, which it contains anyway.
/// That spares a newcomer a second build.
pub fn is_run_as_haltgate() -> bool {
    env::args_os().next().is_some_and(|program| Path::new(&program).ends_with(COMMAND))
}

/// Creates the grant, and a script that sets a shell up, so that no secret is printed.
pub fn to_own_plane(plane: &ControlPlane, url: &str, model: &str) -> Result<String> {
    let key = plane.create_grant(GRANT, model)?;
    let folder = plane.folder().to_str().context("TMPDIR is not UTF-8")?;
    let (bin, script) = (format!("{folder}/bin"), format!("{folder}/env"));
    fs::create_dir(&bin)?;
    symlink(env::current_exe()?, Path::new(&bin).join(COMMAND))?;
    let mut exports = format!("export PATH={}:\"$PATH\"\n", quote(&bin)?);
    for (name, value) in [
        ("HALTGATE_URL", plane.url()),
        ("HALTGATE_TOKEN", ""),
        ("HALTGATE_TOKEN_FILE", &format!("{folder}/admin.token")),
        ("OPENAI_BASE_URL", &format!("{url}/v1")),
        ("OPENAI_API_KEY", &key),
    ] {
        exports += &format!("export {name}={}\n", quote(value)?);
    }
    fs::write(&script, exports)?;
    Ok(format!(
        "Serving at {url}, with a control plane of its own and one grant, `{GRANT}`.\n\
         Ctrl-C stops both, and keeps nothing.\n\n\
         In another terminal, get the `haltgate` command, its settings and the grant's key:\n\n  \
         . {}\n\n{}",
        quote(&script)?,
        example_commands(url, model)?
    ))
}

pub fn to_operators_plane(url: &str, model: &str) -> Result<String> {
    Ok(format!(
        "Serving at {url}, under your control plane. Ctrl-C stops it.\n\n\
         In another terminal, with an admin token in HALTGATE_TOKEN_FILE, create a grant:\n\n  \
         haltgate grant create {GRANT} --owner me\n  \
         export OPENAI_BASE_URL={url}/v1 OPENAI_API_KEY=the_key_that_it_printed\n\n{}",
        example_commands(url, model)?
    ))
}

fn example_commands(url: &str, model: &str) -> Result<String> {
    let body = format!(
        r#"{{"model": {}, "stream": true, "ignore_eos": true,
         "messages": [{{"role": "user", "content": "Tell me a long story."}}]}}"#,
        json!(model)
    );
    // In single quotes, which keep it readable, unless the model's name has one.
    let body = if body.contains('\'') { quote(&body)?.into_owned() } else { format!("'{body}'") };
    Ok(format!(
        r#"Then paste this. It starts a stream, pauses it, resumes it, and revokes it mid-sentence:

  curl -sSN {url}/v1/chat/completions -H "Authorization: Bearer $OPENAI_API_KEY" \
    -d {body} &
  sleep 3; haltgate pause {GRANT}
  sleep 3; haltgate resume {GRANT}
  sleep 2; haltgate revoke {GRANT}

The `openai` client works in that terminal too. A revocation is final, so for a new key, here with
a budget of 100 tokens:

  haltgate grant create capped --owner me --budget 100"#
    ))
}
