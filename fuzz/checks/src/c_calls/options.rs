//! Starts real gates, with their threads. The only address that they can be given is a loopback
//! port that this process holds, and on which it never answers.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::LazyLock;
use std::{env, ptr};

use arbitrary::Arbitrary;
use gate_ffi::*;

use super::memory::{Bytes, Flaw, Text, with_error};
use crate::{Below, Number, Rarely};

const TOKEN: &str = "hgt_never_shown";

pub static SILENT_PLANE: LazyLock<(TcpListener, String)> = LazyLock::new(|| {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a port");
    let url = format!("http://{}", listener.local_addr().expect("an address"));
    // SAFETY: this runs before any gate has a thread, and libFuzzer's own reads no variables.
    unsafe {
        // Without it, options that name no URL would dial the default one.
        env::set_var("HALTGATE_URL", &url);
        env::remove_var("HALTGATE_TOKEN");
        env::remove_var("HALTGATE_TOKEN_FILE");
    }
    (listener, url)
});

#[derive(Arbitrary, Debug)]
pub struct Options {
    waits: bool,
    is_null: Rarely<()>,
    /// What `size` claims, and the last byte of a struct that large.
    size: Rarely<(Below<255>, u8)>,
    url: Rarely<UrlFlaw>,
    token: Text,
    name: Text,
    /// Never opened, since the URL is not `https`.
    files: [Text; 3],
    grace_ms: Option<Number>,
}

/// None of these can make another address.
#[derive(Arbitrary, Debug)]
enum UrlFlaw {
    Null(Number),
    Overlong(Number),
    Empty,
    NotUtf8,
    TheToken,
}

impl Options {
    pub fn start(self) -> Option<Box<haltgate_gate>> {
        let url = self.url.0.map(|flaw| match flaw {
            UrlFlaw::Null(length) => Flaw::Null(length),
            UrlFlaw::Overlong(length) => Flaw::Overlong(length),
            UrlFlaw::Empty => Flaw::Cut(0),
            UrlFlaw::NotUtf8 => Flaw::Other(vec![0xff]),
            UrlFlaw::TheToken => Flaw::Other(TOKEN.into()),
        });
        let url = Bytes::new(&SILENT_PLANE.1, &Rarely(url));
        let (token, name) = (Bytes::new(TOKEN, &self.token), Bytes::new("fuzz", &self.name));
        let [ca, cert, key] = self.files.map(|file| Bytes::new("unused.pem", &file));
        let grace_ms = self.grace_ms.map(|millis| Box::new(millis.0));
        let known = size_of::<haltgate_options>();
        let (size, last) = self.size.0.map_or((known, 0), |(size, last)| (size.index(), last));
        let options = haltgate_options {
            size,
            url: url.pointer(),
            url_length: url.length,
            token: token.pointer(),
            token_length: token.length,
            name: name.pointer(),
            name_length: name.length,
            ca_file: ca.pointer(),
            ca_file_length: ca.length,
            cert_file: cert.pointer(),
            cert_file_length: cert.length,
            key_file: key.pointer(),
            key_file_length: key.length,
            timeout_ms: 1,
            outage_grace_ms: grace_ms.as_deref().map_or(ptr::null(), ptr::from_ref),
        };

        // The struct as a program built with another header would lay it out.
        let mut words = vec![0_u64; size.div_ceil(8).max(1)].into_boxed_slice();
        let (start, room) = (words.as_mut_ptr().cast::<u8>(), size_of_val(&*words));
        // SAFETY: both writes stay within `room`.
        unsafe {
            start.copy_from_nonoverlapping((&raw const options).cast(), known.min(room));
            if size > known {
                start.add(size - 1).write(last);
            }
        }
        let options =
            if self.is_null.0.is_some() { ptr::null() } else { start.cast_const().cast() };
        let call = if self.waits { haltgate_gate_connect } else { haltgate_gate_start };
        // SAFETY: the struct is as large as it says, and its texts outlive the call.
        let (gate, message) = with_error(|error| unsafe { call(options, error) });
        assert!(!message.contains(TOKEN), "the token was shown: {message}");
        assert!(gate.is_none() || !self.waits, "connected without a lease");
        assert!(gate.is_none() || size == known || (size > known && last == 0), "a size ignored");
        gate
    }
}
