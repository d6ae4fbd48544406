//! What the client sends, and what it concludes, against a server that follows a script.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread::{self, JoinHandle};

use super::*;
use crate::api::types::{Code, IDEMPOTENCY_KEY};

const TOKEN: &str = "a-secret-token";
const RECEIPT: &str = r#"{"id":7,"action":"revoke","at":"2027-01-31T12:00:00Z","actor":"token:a",
    "complete":true,"grants":[],"grants_affected":0,"tokens_spent":0,"gates":[]}"#;
/// Reads the request and hangs up.
const SILENCE: Option<(u16, &str)> = None;

/// Gives each answer to one connection, then returns the head of each request.
fn serve(script: &[Option<(u16, &'static str)>]) -> (Client, JoinHandle<Vec<String>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let script = script.to_vec();
    let answer = move |answer| {
        let mut stream = BufReader::new(listener.accept().unwrap().0);
        let mut head = String::new();
        while stream.read_line(&mut head).unwrap() > "\r\n".len() {}
        let length = header(&head, "content-length").map_or(0, |text| text.parse().unwrap());
        stream.read_exact(&mut vec![0; length]).unwrap();
        if let Some((status, body)) = answer {
            let length = str::len(body);
            let headers = format!("connection: close\r\ncontent-length: {length}");
            write!(stream.get_mut(), "HTTP/1.1 {status} -\r\n{headers}\r\n\r\n{body}").unwrap();
        }
        head
    };
    let heads = thread::spawn(move || script.into_iter().map(answer).collect());
    (Client::new(&Config::new(url, TOKEN)).unwrap(), heads)
}

fn header<'a>(head: &'a str, name: &str) -> Option<&'a str> {
    head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
}

fn revoke(client: &Client) -> Result<Receipt, Error> {
    client.act("team/a b", Action::Revoke, &ActionRequest::default())
}

#[test]
fn a_lost_answer_is_asked_for_again_under_the_same_key() {
    let (client, heads) = serve(&[SILENCE, Some((200, RECEIPT)), Some((200, RECEIPT))]);
    assert_eq!(revoke(&client.with_wait(Duration::from_secs(2))).unwrap().id, 7);
    revoke(&client).unwrap();
    let heads = heads.join().unwrap();
    assert!(heads[0].starts_with("POST /v1/grants/team%2Fa%20b/revoke?wait_ms=2000 "), "{heads:?}");
    let keys: Vec<_> = heads.iter().map(|head| header(head, IDEMPOTENCY_KEY).unwrap()).collect();
    assert_eq!(keys[0], keys[1]);
    assert_ne!(keys[1], keys[2]);
}

#[test]
fn a_write_that_was_sent_is_never_reported_as_not_made() {
    let unauthenticated = r#"{"error":{"code":"unauthenticated","message":"revoked token"}}"#;
    for script in [&[SILENCE; 4][..], &[SILENCE, Some((401, unauthenticated))]] {
        let (client, _) = serve(script);
        match revoke(&client.with_idempotency_key("k-1")) {
            Err(Error::OutcomeUnknown { idempotency_key, .. }) => {
                assert_eq!(idempotency_key, "k-1")
            }
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn a_refusal_is_final() {
    let (client, _) = serve(&[Some((404, r#"{"error":{"code":"not_found","message":"no"}}"#))]);
    assert_eq!(revoke(&client).unwrap_err().code(), Some(Code::NotFound));
}

#[test]
fn a_write_that_never_left_is_unreachable_and_shows_no_secret() {
    // Bound but not listening, so the port refuses connections and no other test can take it.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    let client = Client::new(&Config::new(url, TOKEN)).unwrap();
    let error = revoke(&client).unwrap_err();
    assert!(matches!(error, Error::Unreachable { .. }), "{error}");
    assert!(!format!("{error} {error:?} {client:?}").contains(TOKEN));
}

#[test]
fn a_list_goes_on_past_an_empty_page() {
    let (client, heads) = serve(&[
        Some((200, r#"{"grants":[],"next":"a/b+c"}"#)),
        Some((200, r#"{"grants":[],"next":null}"#)),
    ]);
    assert!(client.all_grants(&GrantQuery::default()).unwrap().is_empty());
    assert!(heads.join().unwrap()[1].starts_with("GET /v1/grants?after=a%2Fb%2Bc "));
}
