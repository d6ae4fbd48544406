//! What the client sends, and what it concludes, against a server that follows a script.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::{self, JoinHandle};

use model::api::{Code, IDEMPOTENCY_KEY};

use super::*;

const TOKEN: &str = "a-secret-token";
const RECEIPT: &str = r#"{"id":7,"action":"revoke","at":"2027-01-31T12:00:00Z","actor":"token:a",
    "complete":true,"grants":[],"grants_affected":0,"tokens_spent":0,"gates":[]}"#;
/// Reads the request and hangs up.
const SILENCE: Option<(u16, &str)> = None;
const INCOMPLETE: &str = r#"{"id":7,"action":"revoke","at":"2027-01-31T12:00:00Z","actor":"token:a",
    "complete":false,"grants":[],"grants_affected":0,"tokens_spent":0,"gates":[]}"#;
const NOT_FOUND: &str = r#"{"error":{"code":"not_found","message":"no such grant"}}"#;
const UNAVAILABLE: &str = r#"{"error":{"code":"unavailable","message":"stopping"}}"#;

fn client_of(urls: &[&str]) -> Client {
    Client::new(&Config::new(urls.join(","), TOKEN)).unwrap()
}

/// Takes connections, and reads nothing.
fn frozen() -> (String, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    (format!("http://{}", listener.local_addr().unwrap()), listener)
}

/// Bound but not listening, so the port refuses connections and no other test can take it.
fn dead() -> (String, tokio::net::TcpSocket) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    (format!("http://{}", socket.local_addr().unwrap()), socket)
}

fn serve(script: &[Option<(u16, &'static str)>]) -> (Client, JoinHandle<Vec<String>>) {
    let (url, heads) = replica(script);
    (client_of(&[&url]), heads)
}

/// Gives each answer to one connection, then returns the head of each request.
fn replica(script: &[Option<(u16, &'static str)>]) -> (String, JoinHandle<Vec<String>>) {
    let (url, listener) = frozen();
    let script = script.to_vec();
    let answer = move |answer| {
        let (stream, head) = take_request(&listener);
        if let Some((status, body)) = answer {
            respond(stream, status, body);
        }
        head
    };
    let heads = thread::spawn(move || script.into_iter().map(answer).collect());
    (url, heads)
}

fn take_request(listener: &TcpListener) -> (TcpStream, String) {
    let mut stream = BufReader::new(listener.accept().unwrap().0);
    let mut head = String::new();
    while stream.read_line(&mut head).unwrap() > "\r\n".len() {}
    let length = header(&head, "content-length").map_or(0, |text| text.parse().unwrap());
    stream.read_exact(&mut vec![0; length]).unwrap();
    (stream.into_inner(), head)
}

fn respond(mut stream: TcpStream, status: u16, body: &str) {
    let headers = format!("connection: close\r\ncontent-length: {}", body.len());
    write!(stream, "HTTP/1.1 {status} -\r\n{headers}\r\n\r\n{body}").unwrap();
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
    let (client, _) = serve(&[Some((404, NOT_FOUND))]);
    assert_eq!(revoke(&client).unwrap_err().code(), Some(Code::NotFound));
}

#[test]
fn a_write_that_never_left_is_unreachable_and_shows_no_secret() {
    let (url, _socket) = dead();
    let client = client_of(&[&url]);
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

#[test]
fn a_write_passes_dead_unavailable_and_frozen_replicas_under_one_key() {
    let ((dead, _socket), (frozen, listener)) = (dead(), frozen());
    let (stopping, refused) = replica(&[Some((503, UNAVAILABLE))]);
    let (live, served) = replica(&[Some((200, RECEIPT)); 2]);
    let client = client_of(&[&dead, &stopping, &frozen, &live]);

    assert!(revoke(&client).unwrap().complete);
    assert_eq!(client.receipt(7).unwrap().id, 7);

    let heads = [take_request(&listener).1, refused.join().unwrap().remove(0)];
    let key = header(&served.join().unwrap()[0], IDEMPOTENCY_KEY).unwrap().to_owned();
    assert!(heads.iter().all(|head| header(head, IDEMPOTENCY_KEY) == Some(&key)), "{heads:?}");
    let probe = take_request(&listener).1;
    assert!(probe.starts_with("GET /readyz ") && !probe.contains(TOKEN), "{probe}");
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err(), "the second call began at the replica that had answered");
}

#[test]
fn a_slow_replica_is_awaited_while_it_is_ready() {
    let ((slow, listener), (other, unused)) = (frozen(), frozen());
    thread::spawn(move || {
        let (write, _) = take_request(&listener);
        (0..2).for_each(|_| respond(take_request(&listener).0, 200, "ok"));
        respond(write, 200, RECEIPT);
    });
    assert!(revoke(&client_of(&[&slow, &other])).unwrap().complete);
    unused.set_nonblocking(true).unwrap();
    assert!(unused.accept().is_err());
}

#[test]
fn replicas_that_are_all_unavailable_are_asked_again() {
    let (one, _) = replica(&[Some((503, UNAVAILABLE)), Some((200, RECEIPT))]);
    let (other, _) = replica(&[Some((503, UNAVAILABLE))]);
    assert!(revoke(&client_of(&[&one, &other])).unwrap().complete);
}

#[test]
fn one_replica_cannot_say_that_another_will_refuse() {
    let ((mute, _), (refusing, _)) = (replica(&[SILENCE]), replica(&[Some((404, NOT_FOUND)); 2]));
    let client = client_of(&[&mute, &refusing]);
    let error = revoke(&client).unwrap_err();
    assert!(matches!(error, Error::OutcomeUnknown { .. }), "{error}");
    assert!(error.to_string().contains("no such grant"), "{error}");
    assert_eq!(revoke(&client).unwrap_err().code(), Some(Code::NotFound));
}

#[test]
fn a_receipt_that_was_cut_short_is_finished_elsewhere_or_returned_as_it_is() {
    let (stopping, _) = replica(&[Some((202, INCOMPLETE)); 3]);
    let (live, _) = replica(&[Some((200, RECEIPT)), Some((404, NOT_FOUND))]);
    let client = || client_of(&[&stopping, &live]);
    assert!(!revoke(&client().with_wait(Duration::ZERO)).unwrap().complete);
    assert!(revoke(&client()).unwrap().complete);
    assert!(!revoke(&client()).unwrap().complete);
}
