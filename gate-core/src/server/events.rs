//! How far an event stream has got, and the event with which a refusal ends it.

use bytes::Bytes;
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};

use crate::Denied;

const EVENT_ENDS: [&[u8]; 3] = [b"\n\n", b"\r\n\r\n", b"\r\r"];

/// The API that a request speaks, as far as its error events differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Api {
    /// OpenAI's, whose events are numbered, and whose errors have their fields at the top.
    Responses,
    Other,
}

pub(super) struct EventStream {
    api: Api,
    last_part: Bytes,
}

impl Denied {
    /// The server-sent event that ends a stream. Send no `[DONE]` after it.
    pub fn to_event(self) -> String {
        format!("event: error\ndata: {}\n\n", self.to_json())
    }
}

impl Api {
    pub(super) fn of(path: &str) -> Self {
        if path.split('/').any(|it| it == "responses") { Self::Responses } else { Self::Other }
    }
}

impl EventStream {
    pub(super) fn new(api: Api) -> Self {
        Self { api, last_part: Bytes::from_static(EVENT_ENDS[0]) }
    }

    /// Whether a plain-text event can be appended to a response with these headers.
    pub(super) fn is_described_by(headers: &HeaderMap) -> bool {
        let kind = headers.get(CONTENT_TYPE).and_then(|it| it.as_bytes().get(..17));
        kind.is_some_and(|it| it.eq_ignore_ascii_case(b"text/event-stream"))
            && !headers.contains_key(CONTENT_ENCODING)
            && !headers.contains_key(CONTENT_LENGTH)
    }

    pub(super) fn note(&mut self, part: &Bytes) {
        if !part.is_empty() && !self.is_only_comments(part) {
            self.last_part = part.clone();
        }
    }

    pub(super) fn is_between_events(&self) -> bool {
        ends_event(&self.last_part)
    }

    /// Whether that part, written next, would be whole comments and nothing else.
    pub(super) fn is_only_comments(&self, part: &[u8]) -> bool {
        let mut lines = part.split(|byte| matches!(byte, b'\r' | b'\n'));
        lines.all(|line| matches!(line, [] | [b':', ..]))
            && ends_event(part)
            && self.is_between_events()
    }

    pub(super) fn ending(&self, denied: Denied) -> String {
        let (gap, mut json) =
            (if self.is_between_events() { "" } else { "\n\n" }, denied.to_json());
        if self.api == Api::Responses {
            let (code, message) = (denied.reason(), denied.message());
            let number = self.last_number().map_or(0, |last| u64::from(last) + 1);
            json.pop();
            json += &format!(
                r#","code":"{code}","message":"{message}","param":null,"sequence_number":{number}}}"#
            );
        }
        format!("{gap}event: error\ndata: {json}\n\n")
    }

    fn last_number(&self) -> Option<u32> {
        let text = String::from_utf8_lossy(&self.last_part);
        let after = text.rsplit_once(r#""sequence_number":"#)?.1.trim_start();
        after.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()
    }
}

fn ends_event(part: &[u8]) -> bool {
    EVENT_ENDS.iter().any(|end| part.ends_with(end))
}
