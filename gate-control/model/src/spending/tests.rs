use super::*;

#[test]
fn a_rate_is_read_as_people_type_it() {
    for text in [
        "60000/min",
        "60k/min",
        " 60K / Minute ",
        "60,000/m",
        "60 000 tokens per minute",
        "60_000/60s",
        "0.06M/1min",
        "60k TPM",
    ] {
        assert_eq!(Rate::parse(text), Ok(Rate { tokens: 60_000, seconds: 60, burst: 60_000 }));
    }
    for (text, shown, burst) in [
        ("1000/sec", "1000/s", 60_000),
        ("1.5m/hour", "1500000/h", 25_000),
        ("10/day", "10/d", 1),
        ("50/10 seconds", "50/10s", 300),
    ] {
        let rate = Rate::parse(text).unwrap();
        assert_eq!((rate.to_string(), rate.burst), (shown.to_owned(), burst));
        assert_eq!(Rate::parse(shown), Ok(rate));
    }
}

#[test]
fn a_period_is_read_as_people_type_it() {
    for (period, texts) in [
        (Period::Day, &["day", "Daily", "1d", "24h", "per day", "/day"][..]),
        (Period::Week, &["week", "WEEKLY", "1w", "every week"]),
        (Period::Month, &["month", "monthly", "1 month", "1mo", "Per Month"]),
        (Period::Seconds(3600), &["hourly", "hour", "1h", "60m"]),
        (Period::Seconds(7 * 86_400), &["7d", "7 days"]),
    ] {
        for text in texts.iter().copied().chain([period.to_string().as_str()]) {
            assert_eq!(Period::parse(text), Ok(period), "{text}");
        }
    }
}

#[test]
fn a_percentage_is_read_as_spreadsheets_save_it() {
    assert_eq!(["90", "90 %", "90.0", "90,00%"].map(warn_at), [const { Ok(90) }; 4]);
}

#[test]
fn a_period_ends_on_the_utc_calendar_or_a_multiple_from_the_epoch() {
    for (period, time, end) in [
        (Period::Day, "2027-01-31T00:00:00Z", "2027-02-01T00:00:00Z"),
        (Period::Day, "2027-01-31T23:59:59.9Z", "2027-02-01T00:00:00Z"),
        (Period::Week, "2027-01-03T12:00:00Z", "2027-01-04T00:00:00Z"),
        (Period::Week, "2027-01-04T00:00:00Z", "2027-01-11T00:00:00Z"),
        (Period::Month, "2028-02-29T12:00:00Z", "2028-03-01T00:00:00Z"),
        (Period::Month, "2027-12-31T23:00:00Z", "2028-01-01T00:00:00Z"),
        (Period::Seconds(7 * 86_400), "2027-01-04T00:00:00Z", "2027-01-07T00:00:00Z"),
    ] {
        assert_eq!(period.end_after(time.parse().unwrap()).to_string(), end);
    }
}

#[test]
fn zero_overflow_and_nonsense_are_refused_by_the_option_s_name() {
    type Read = fn(&str) -> Result<()>;
    let rates = [
        "",
        "60000",
        "0/min",
        "-5/s",
        "1.000/min",
        "1,5k/min",
        "0.5/s",
        "5/0s",
        "5/100ms",
        "5/month",
        "5/fortnight",
        "/min",
        "99999999999999999999999/s",
        "9007199254740991/s",
    ];
    let cases: [(&str, Read, &[&str]); 5] = [
        ("rate", |it| Rate::parse(it).map(drop), &rates),
        ("per", |it| Period::parse(it).map(drop), &["", "0s", "30", "1M", "3 months", "1500ms"]),
        ("check-in", |it| check_in(it).map(drop), &["0", "30", "0s", "500ms", "999d", "1y", "é"]),
        ("warn-at", |it| warn_at(it).map(drop), &["0", "101%", "0.8", "most"]),
        ("burst", |it| tokens("burst", it).map(drop), &["", "k", "1e6", "12,34", "9999999b"]),
    ];
    for (option, read, texts) in cases {
        for text in texts {
            let problem = read(text).expect_err(text);
            assert!(problem.message.contains(option), "{text:?}: {problem}");
        }
    }
}
