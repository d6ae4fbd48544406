//! A gate's settings, in a struct that can grow without breaking programs built before it did.

use std::ffi::{OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;
use std::{mem, slice};

use gate_core::{Config, ConnectError};

use crate::boundary::{HALTGATE_MAX_TEXT_BYTES, bytes};

/// A larger `size` is garbage, and not a later version's.
const MAX_SIZE: usize = 1024;

/// Where a gate connects, and as whom. Zero it and set `size`. What stays zero comes from the
/// environment variable named beside it, or else from the default. Text needs no NUL, and is copied.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct haltgate_options {
    /// `sizeof(haltgate_options)`. Fields from a later header must be zero.
    pub size: usize,
    /// HALTGATE_URL, or http://127.0.0.1:7411.
    pub url: *const c_char,
    pub url_length: usize,
    /// A token with the role `gate`: HALTGATE_TOKEN, or HALTGATE_TOKEN_FILE.
    pub token: *const c_char,
    pub token_length: usize,
    /// How receipts name this gate: HALTGATE_GATE_NAME, or host:pid.
    pub name: *const c_char,
    pub name_length: usize,
    /// The only authorities to trust, as PEM: HALTGATE_CA_FILE, or the system's.
    pub ca_file: *const c_char,
    pub ca_file_length: usize,
    /// This gate's certificate chain, for mutual TLS: HALTGATE_CERT_FILE.
    pub cert_file: *const c_char,
    pub cert_file_length: usize,
    /// The private key of that certificate: HALTGATE_KEY_FILE.
    pub key_file: *const c_char,
    pub key_file_length: usize,
    /// How long `haltgate_gate_connect` waits for the first lease: 5 s.
    pub timeout_ms: u64,
    /// How long requests outlive the lease: HALTGATE_OUTAGE_GRACE, or 3 s. A pointer, since a
    /// grace of 0 is a choice.
    pub outage_grace_ms: *const u64,
}

/// # Safety
/// `options` must be NULL, or as large as it says, with each pointer in it NULL or valid.
pub(crate) unsafe fn config(options: *const haltgate_options) -> Result<Config, ConnectError> {
    // SAFETY: the caller's promise is passed on.
    let options = unsafe { read(options) }?;
    let field = |name: &str, data: *const c_char, length| {
        // SAFETY: this is called only with the pointers of `options` and their lengths.
        match unsafe { bytes(data, length) } {
            None if !data.is_null() => {
                Err(invalid(name, &format!("is longer than {HALTGATE_MAX_TEXT_BYTES} bytes")))
            }
            None if length != 0 => Err(invalid(name, "is NULL, but has a length")),
            Some([]) => Err(invalid(name, "is not NULL, but has no length")),
            value => Ok(value),
        }
    };
    let text = |name, data, length| {
        let value = field(name, data, length)?.map(|value| String::from_utf8(value.to_vec()));
        value.transpose().map_err(|_| invalid(name, "is not UTF-8"))
    };
    let path = |name, data, length| {
        field(name, data, length).map(|value| value.map(OsStr::from_bytes).map(PathBuf::from))
    };

    let url = text("url", options.url, options.url_length)?;
    let token = text("token", options.token, options.token_length)?;
    let mut config = Config::from_env_with(url, token)?;
    config.name = text("name", options.name, options.name_length)?.unwrap_or(config.name);
    let tls = &mut config.tls;
    for (setting, given) in [
        (&mut tls.ca_file, path("ca_file", options.ca_file, options.ca_file_length)?),
        (&mut tls.cert_file, path("cert_file", options.cert_file, options.cert_file_length)?),
        (&mut tls.key_file, path("key_file", options.key_file, options.key_file_length)?),
    ] {
        *setting = given.or(mem::take(setting));
    }
    if options.timeout_ms != 0 {
        config.timeout = Duration::from_millis(options.timeout_ms);
    }
    // SAFETY: the caller promises that it is NULL or valid.
    if let Some(&grace_ms) = unsafe { options.outage_grace_ms.as_ref() } {
        config.outage_grace = Duration::from_millis(grace_ms);
    }
    Ok(config)
}

/// An option that this library would ignore is refused, since it may be a restriction.
///
/// # Safety
/// `options` must be NULL, or as large as it says.
unsafe fn read(options: *const haltgate_options) -> Result<haltgate_options, ConnectError> {
    const KNOWN: usize = size_of::<haltgate_options>();
    if options.is_null() {
        return Ok(haltgate_options::default());
    }
    // SAFETY: every version of the struct begins with its size.
    let size = unsafe { options.cast::<usize>().read() };
    if !(KNOWN..=MAX_SIZE).contains(&size) {
        return Err(invalid("size", "must be sizeof(haltgate_options)"));
    }
    // SAFETY: the struct is `size` bytes long, which covers the known fields and what follows.
    let (known, later) = unsafe {
        (options.read(), slice::from_raw_parts(options.add(1).cast::<u8>(), size - KNOWN))
    };
    if later.iter().any(|&byte| byte != 0) {
        return Err(invalid("size", "takes in options that only a newer libhaltgate knows"));
    }
    Ok(known)
}

/// Names the field and never repeats its value, which may be a token.
fn invalid(field: &str, problem: &str) -> ConnectError {
    ConnectError::Config(format!("haltgate_options.{field} {problem}"))
}
