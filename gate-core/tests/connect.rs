//! Bad settings and an absent control plane each get one message, which shows no token.

use std::net::TcpListener;
use std::time::Duration;

use gate_core::{Config, ConnectError, Gate, LinkError, Reason};
use tokio::net::TcpSocket;

const TOKEN: &str = "hg_secret_token";

fn failure(config: Config) -> ConnectError {
    let error = Gate::connect(config).expect_err("a failure");
    assert!(!format!("{error} {error:?}").contains(TOKEN), "{error:?}");
    error
}

/// A loopback port that is bound, so that nothing else can take it, and refuses connections.
fn closed_port() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().expect("a socket");
    socket.bind(([127, 0, 0, 1], 0).into()).expect("a port");
    let address = socket.local_addr().expect("an address").to_string();
    (socket, address)
}

#[test]
fn debug_form_hides_the_token() {
    let text = format!("{:#?}", Config::new("http://127.0.0.1:1", TOKEN));
    assert!(text.contains("127.0.0.1:1") && !text.contains(TOKEN), "{text}");
}

#[test]
fn token_from_a_file_loses_its_newline() {
    assert_eq!(Config::new("", format!("{TOKEN}\r\n")).token, TOKEN);
}

#[test]
fn bad_url_is_explained_without_being_repeated() {
    let (_socket, address) = closed_port();
    for url in ["", "http://", "not a url", &address, &format!("ftp://{address}"), TOKEN] {
        let message = failure(Config::new(url, TOKEN)).to_string();
        assert!(message.starts_with("the URL must look like http://"), "{url}: {message}");
    }
}

#[test]
fn list_of_urls_may_be_typed_in_several_ways() {
    for list in [
        "http://a:1,https://b:2",
        " http://a:1/ , https://b:2/,\r\n",
        "http://a:1;https://b:2",
        "http://a:1\nhttps://b:2",
    ] {
        assert_eq!(Config::new(list, TOKEN).urls().unwrap(), ["http://a:1", "https://b:2"]);
    }
}

#[test]
fn one_bad_url_spoils_the_list() {
    let (_socket, address) = closed_port();
    for list in [",", &format!("http://{address},{address}"), &format!("http://{address},{TOKEN}")]
    {
        let message = failure(Config::new(list, TOKEN)).to_string();
        assert!(message.contains("with commas between"), "{message}");
    }
}

#[test]
fn token_that_cannot_be_sent_is_explained() {
    let (_socket, address) = closed_port();
    let error = failure(Config::new(format!("http://{address}"), format!("{TOKEN}\nmore")));
    assert!(error.to_string().contains("copy it again"), "{error}");
}

#[test]
fn half_a_client_identity_is_explained() {
    let (_socket, address) = closed_port();
    let mut config = Config::new(format!("https://{address}"), TOKEN);
    config.tls.cert_file = Some("gate.pem".into());
    assert!(failure(config).to_string().contains("needs both"));
}

#[test]
fn unreachable_control_plane_is_named_with_the_cure() {
    let (_socket, address) = closed_port();
    let gate = Gate::start(Config::new(format!("http://{address}"), TOKEN)).unwrap();
    let problem = loop {
        match gate.status().problem {
            Some(problem) => break problem,
            None => std::thread::yield_now(),
        }
    };
    assert!(matches!(problem, LinkError::Unreachable(_)), "{problem}");
    let message = problem.to_string();
    assert!(message.contains("refused") && message.contains("`haltgate serve`"), "{message}");
    assert_eq!(gate.admit("hg_key", "model").unwrap_err().reason(), Reason::Stale);
    gate.close();
    assert_eq!(gate.admit("hg_key", "model").unwrap_err().reason(), Reason::Closed);
}

#[test]
fn silent_control_plane_times_out_and_is_named() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let mut config = Config::new(&url, TOKEN);
    config.timeout = Duration::from_millis(50);
    let error = failure(config);
    assert!(matches!(error, ConnectError::TimedOut { cause: LinkError::Silent, .. }), "{error}");
    assert!(error.to_string().contains(&url), "{error}");
}
