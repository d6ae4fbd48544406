//! How often a stream under a budget has to wait for a refill.
//!
//! One stream spends 10,000 tokens a second for ten seconds, against a real control plane and store.

use std::error::Error;
use std::time::{Duration, Instant};
use std::{fs, thread};

use gate_control::api::types::NewGrant;
use gate_control::client::Client;
use gate_control::server::{Options, Server};
use gate_core::{Config, Gate, Permit, Reason, Verdict};

const TOKENS: u32 = 100_000;
const PERIOD: Duration = Duration::from_micros(100);
const TARGET_PERCENT: f64 = 0.1;

fn main() -> Result<(), Box<dyn Error>> {
    let data = tempfile::tempdir()?;
    let mut options = Options::new(data.path());
    options.listen.set_port(0);
    let server = Server::start(options)?;
    let config =
        |name| fs::read_to_string(data.path().join(name)).map(|t| Config::new(server.url(), t));
    let grant = Client::new(&config("admin.token")?)?.create_grant(&NewGrant {
        name: "stream".to_owned(),
        owner: Some("bench".to_owned()),
        budget: Some(10 * u64::from(TOKENS)),
        ..NewGrant::default()
    })?;
    let gate = Gate::connect(config("gate.token")?)?;
    let permit = gate.admit(grant.key.ok_or("the grant has no key")?, "model")?;

    let (mut held, mut waited) = (0_u32, Duration::ZERO);
    let began = Instant::now();
    for token in 0..TOKENS {
        thread::sleep((began + PERIOD * token).saturating_duration_since(Instant::now()));
        if let Some(wait) = spend_one(&permit)? {
            held += 1;
            waited += wait;
        }
    }

    let rate = f64::from(TOKENS) / began.elapsed().as_secs_f64();
    let percent = 100.0 * f64::from(held) / f64::from(TOKENS);
    let outcome = if percent < TARGET_PERCENT { "met" } else { "MISSED" };
    println!("{TOKENS} tokens at {rate:.0} a second");
    println!("{held} waited for a refill, {waited:.1?} in all");
    println!("that is {percent:.4}%, against a target of under {TARGET_PERCENT}%: {outcome}");
    Ok(())
}

/// Spends a token, and returns how long it waited for a refill, if it had to.
fn spend_one(permit: &Permit) -> Result<Option<Duration>, Box<dyn Error>> {
    let mut held_at = None;
    loop {
        match permit.spend(1) {
            Verdict::Allow => return Ok(held_at.as_ref().map(Instant::elapsed)),
            Verdict::Hold(Reason::Refilling) => {
                held_at.get_or_insert_with(Instant::now);
                _ = permit.wait(Duration::from_secs(1));
            }
            other => return Err(format!("the stream was interrupted: {other}").into()),
        }
    }
}
