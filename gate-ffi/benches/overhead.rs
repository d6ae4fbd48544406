//! What the C ABI adds: calls from C into the shared library, beside the same calls inlined in Rust.
//!
//! Run it with `make bench`. Short rounds alternate between the two, so that a change of load falls
//! on both.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};
use std::hint::black_box;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Instant;
use std::{env, fs, mem};

use anyhow::{Context, Result, ensure};
use gate_core::{Config, Gate, Reason, Verdict};
use gate_ffi::haltgate_options;

const BATCH: usize = 256;
const ROUNDS: usize = 2001;

fn main() -> Result<()> {
    let mut arguments = env::args().skip(1);
    let (caller, haltgate) = arguments.next().zip(arguments.next()).context("use `make bench`")?;
    let data = tempfile::tempdir()?;
    let (_plane, url) = serve(&haltgate, data.path())?;
    let key = create_grant(&haltgate, &url, data.path())?;
    let config = Config::new(url, fs::read_to_string(data.path().join("gate.token"))?);

    let c = Caller::connect(&caller, &config, &key)?;
    let gate = Gate::connect(config)?;
    let permits = (0..BATCH).map(|_| gate.admit(&key, "m")).collect::<Result<Vec<_>, _>>()?;
    let (permit, mut verdicts) = (&permits[0], [Verdict::Deny(Reason::Internal); BATCH]);

    println!("Medians of {ROUNDS} alternating rounds:");
    let extra_ns = compare("check", 4096, c.function(c"caller_check")?, || {
        black_box(permit).check().is_allowed()
    });
    compare("spend", 4096, c.function(c"caller_spend")?, || {
        black_box(permit).spend(1).is_allowed()
    });
    compare("batch of 256", 256, c.function(c"caller_check_batch")?, || {
        gate.check_batch(black_box(&permits), black_box(&mut verdicts))
    });
    println!("A check costs at most 3 ns more: {}", if extra_ns <= 3.0 { "met" } else { "MISSED" });
    Ok(())
}

/// Prints one row, and returns the nanoseconds that C adds to a call.
fn compare(name: &str, calls: u32, in_c: Loop, mut in_rust: impl FnMut() -> bool) -> f64 {
    let time = |run: &mut dyn FnMut() -> u32| {
        let start = Instant::now();
        assert_eq!(run(), calls, "what is timed must be the path of an Allow");
        start.elapsed().as_secs_f64() * 1e9 / f64::from(calls)
    };
    let mut rust_loop = || (0..calls).map(|_| u32::from(in_rust())).sum();
    let rounds = [(); ROUNDS].map(|()| (time(&mut || in_c(calls)), time(&mut rust_loop)));
    let median = |figure: fn((f64, f64)) -> f64| {
        *rounds.map(figure).select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1
    };
    let (c, rust, extra) = (median(|(c, _)| c), median(|(_, r)| r), median(|(c, r)| c - r));
    println!("{name:<13} C {c:>6.1} ns  Rust {rust:>6.1} ns  {extra:>+6.1} ns");
    extra
}

type Loop = extern "C" fn(calls: u32) -> u32;
type Connect = unsafe extern "C" fn(&haltgate_options, *const u8, usize) -> bool;

/// `caller.c`, with a gate of its own inside the shared library.
struct Caller(*mut c_void);

impl Caller {
    fn connect(path: &str, Config { url, token, .. }: &Config, key: &str) -> Result<Self> {
        let path = CString::new(path)?;
        // SAFETY: the path ends in a NUL, and loading the library runs none of its code.
        let caller = Self(unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) });
        ensure!(!caller.0.is_null(), "cannot load {path:?}");
        let options = haltgate_options {
            size: size_of::<haltgate_options>(),
            url: url.as_ptr().cast(),
            url_length: url.len(),
            token: token.as_ptr().cast(),
            token_length: token.len(),
            ..Default::default()
        };
        let connect = caller.symbol(c"caller_connect")?;
        // SAFETY: caller.c defines it with that type, and each pointer has its own length.
        let connected = unsafe {
            mem::transmute::<*mut c_void, Connect>(connect)(&options, key.as_ptr(), key.len())
        };
        ensure!(connected, "the C gate did not connect");
        Ok(caller)
    }

    fn function(&self, name: &CStr) -> Result<Loop> {
        // SAFETY: caller.c defines each of its loops with that type.
        Ok(unsafe { mem::transmute::<*mut c_void, Loop>(self.symbol(name)?) })
    }

    fn symbol(&self, name: &CStr) -> Result<*mut c_void> {
        // SAFETY: the handle is never closed, and the name ends in a NUL.
        let address = unsafe { libc::dlsym(self.0, name.as_ptr()) };
        ensure!(!address.is_null(), "caller.c has no {name:?}");
        Ok(address)
    }
}

struct Plane(Child);

impl Drop for Plane {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The lease is long, so that heartbeats hardly disturb the rounds.
fn serve(haltgate: &str, data: &Path) -> Result<(Plane, String)> {
    let mut command = Command::new(haltgate);
    command.args(["serve", "--listen", "127.0.0.1:0", "--lease", "30s", "--data"]).arg(data);
    let mut plane = Plane(command.stdout(Stdio::piped()).spawn()?);
    let mut line = String::new();
    BufReader::new(plane.0.stdout.as_mut().context("no pipe")?).read_line(&mut line)?;
    let url = line.split_whitespace().find(|word| word.starts_with("http://"));
    Ok((plane, url.context("the control plane did not start")?.to_owned()))
}

fn create_grant(haltgate: &str, url: &str, data: &Path) -> Result<String> {
    let created = Command::new(haltgate)
        .args(["grant", "create", "bench", "--owner", "bench", "--json"])
        .env("HALTGATE_URL", url)
        .env("HALTGATE_TOKEN", fs::read_to_string(data.join("admin.token"))?)
        .output()?;
    let created = String::from_utf8(created.stdout)?;
    Ok(created.split('"').find(|text| text.starts_with("hg_")).context("no key")?.to_owned())
}
