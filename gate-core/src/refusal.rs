//! How a refusal looks over HTTP, in one shape that the OpenAI and Anthropic clients both read.

use std::time::SystemTime;

use crate::verdict::Denied;

impl Denied {
    /// The body of the response, and the data of the `error` event that ends a stream. One line.
    pub fn to_json(self) -> String {
        let reason = self.reason();
        let kind = match reason.http_status() {
            401 => "authentication_error",
            403 => "permission_error",
            429 => "rate_limit_error",
            503 => "overloaded_error",
            _ => "api_error",
        };
        // Every part is our own text, which a test shows to need no escaping.
        let (message, time) =
            (self.message(), self.resets_at().map(humantime::format_rfc3339_seconds));
        let more = time.map(|time| format!(r#","resets_at":"{time}""#)).unwrap_or_default();
        let error = format!(
            r#"{{"type":"{kind}","code":"{reason}","message":"{message}","param":null{more}}}"#
        );
        format!(r#"{{"type":"error","error":{error}}}"#)
    }

    pub(crate) fn message(self) -> String {
        let (reason, time) =
            (self.reason(), self.resets_at().map(humantime::format_rfc3339_seconds));
        let resets = time.map(|time| format!(" It resets at {time}.")).unwrap_or_default();
        format!("Haltgate refused this request ({reason}): {}{resets}", reason.description())
    }

    /// The value of `retry-after`, in seconds, for a budget that [resets](Self::resets_at).
    pub fn retry_after(self) -> Option<u64> {
        let left = self.resets_at()?.duration_since(SystemTime::now()).unwrap_or_default();
        Some(left.as_secs() + 1)
    }

    /// The response's headers, with lower-case names, apart from its content's type and length, and
    /// from [`retry_after`](Self::retry_after).
    pub fn http_headers(self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let reason = self.reason();
        let status = reason.http_status();
        [
            Some(("x-haltgate-reason", reason.as_str())),
            // Without it, the clients repeat a 429 or a 500.
            reason.is_final().then_some(("x-should-retry", "false")),
            (status == 503).then_some(("retry-after", "1")),
            (status == 401).then_some(("www-authenticate", "Bearer")),
        ]
        .into_iter()
        .flatten()
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use crate::{Denied, Reason};

    #[test]
    fn the_body_names_the_kind_the_reason_and_its_description() {
        assert_eq!(
            Denied::from(Reason::UnknownKey).to_json(),
            concat!(
                r#"{"type":"error","error":{"type":"authentication_error","code":"unknown_key","#,
                r#""message":"Haltgate refused this request (unknown_key): "#,
                r#"No grant has this key.","param":null}}"#
            )
        );
    }

    #[test]
    fn a_budget_with_a_period_says_when_it_resets() {
        let later = SystemTime::UNIX_EPOCH + Duration::from_secs(4_102_444_800);
        let denied = Denied::exhausted_until(later);
        assert!(denied.to_json().ends_with(concat!(
            r#"It resets at 2100-01-01T00:00:00Z.","param":null,"#,
            r#""resets_at":"2100-01-01T00:00:00Z"}}"#
        )));
        assert!(denied.retry_after() > Some(86_400));
        assert_eq!(Denied::exhausted_until(SystemTime::UNIX_EPOCH).retry_after(), Some(1));
        assert_eq!(Denied::from(Reason::Exhausted).retry_after(), None);
    }

    #[test]
    fn each_status_has_its_kind_and_its_headers() {
        let never = ("x-should-retry", "false");
        for (reason, kind, advice) in [
            (
                Reason::UnknownKey,
                "authentication_error",
                &[never, ("www-authenticate", "Bearer")][..],
            ),
            (Reason::Revoked, "permission_error", &[never]),
            (Reason::Exhausted, "rate_limit_error", &[never]),
            (Reason::Internal, "api_error", &[never]),
            (Reason::Stale, "overloaded_error", &[("retry-after", "1")]),
            (Reason::Paused, "overloaded_error", &[("retry-after", "1")]),
        ] {
            let denied = Denied::from(reason);
            assert!(denied.to_json().contains(&format!(r#""error":{{"type":"{kind}","#)));
            let headers: Vec<_> = denied.http_headers().collect();
            assert_eq!(headers, [&[("x-haltgate-reason", reason.as_str())], advice].concat());
        }
    }

    #[test]
    fn no_description_needs_escaping() {
        for reason in Reason::ALL {
            let is_plain = |c: char| !c.is_control() && c != '"' && c != '\\';
            assert!(reason.description().chars().all(is_plain), "{reason}");
        }
    }
}
