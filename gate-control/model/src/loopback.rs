//! Which hosts may be sent secrets without TLS.

use std::net::IpAddr;

/// Takes a URL's host, with an IPv6 address still in its brackets.
pub fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse();
    host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|ip: IpAddr| ip.is_loopback())
}
