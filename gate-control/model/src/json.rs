//! Reads JSON from users. It refuses a text that another parser could read differently, since what
//! we rule on, show and bind must be what a tool then acts on.

use std::collections::BTreeSet;
use std::fmt;

use serde::de::{
    Deserialize, DeserializeOwned, Deserializer, Error, MapAccess, SeqAccess, Visitor,
};

/// serde_json takes a key that starts so for an instruction, and reads something else, or fails.
const RESERVED: &str = "$serde_json::private::";

pub fn parse<T: DeserializeOwned>(text: &[u8]) -> serde_json::Result<T> {
    check(text)?;
    serde_json::from_slice(text)
}

/// An error quotes no value, and only the start of a key.
pub fn check(text: &[u8]) -> serde_json::Result<()> {
    serde_json::from_slice::<DistinctKeys>(text)?;
    if numbers(text).all(is_held_exactly) {
        return Ok(());
    }
    Err(Error::custom("a number has more digits than a double holds; send it as a string"))
}

/// Whether it is 2^53 or more in size, from where two integers can share a double.
pub fn is_large(number: &serde_json::Number) -> bool {
    number.as_f64().is_some_and(|it| it.abs() >= (1_u64 << f64::MANTISSA_DIGITS) as f64)
}

/// Any value in which no object repeats a key (RFC 8785, 3.1).
struct DistinctKeys;

impl<'de> Deserialize<'de> for DistinctKeys {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($method:ident($($value:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $value)?) -> Result<Self, E> {
            Ok(self)
        })*
    };
}

impl<'de> Visitor<'de> for DistinctKeys {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    accept!(visit_unit(), visit_bool(bool), visit_str(&str));
    accept!(visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self, A::Error> {
        let mut keys = BTreeSet::new();
        while let Some(key) = entries.next_key::<String>()? {
            if key.starts_with(RESERVED) {
                return Err(Error::custom(format!("no key may start with `{RESERVED}`")));
            }
            if let Some(key) = keys.replace(key) {
                return Err(Error::custom(format!("the key \"{key:.32}\" appears twice")));
            }
            entries.next_value::<Self>()?;
        }
        Ok(self)
    }
}

/// The numbers in valid JSON as they were written, which serde does not pass on.
fn numbers(text: &[u8]) -> impl Iterator<Item = &str> {
    let (mut in_string, mut is_escaped) = (false, false);
    let ends_a_token = move |byte: &u8| {
        in_string ^= *byte == b'"' && !is_escaped;
        is_escaped = *byte == b'\\' && !is_escaped;
        in_string || !matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E')
    };
    // The `e` of `true` and `false` is no number.
    let tokens = text.split(ends_a_token).filter(|token| token.iter().any(u8::is_ascii_digit));
    tokens.filter_map(|token| str::from_utf8(token).ok())
}

/// `20.0000000000000001` and `1e-999` become the doubles 20 and 0, but a tool may read decimals.
fn is_held_exactly(number: &str) -> bool {
    if number.parse::<i64>().is_ok() || number.parse::<u64>().is_ok() {
        return true;
    }
    let double = number.parse::<f64>().ok();
    let canonical = double.and_then(|it| serde_json_canonicalizer::to_string(&it).ok());
    // Rounding moves a number too little to keep its digits and change their scale.
    canonical.is_some_and(|canonical| significant_digits(&canonical) == significant_digits(number))
}

fn significant_digits(number: &str) -> String {
    let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
    mantissa.replace(['-', '.'], "").trim_matches('0').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_key_is_refused_at_any_depth_and_in_any_spelling() {
        for text in
            [r#"{"n":9,"n":5}"#, r#"[{"a":[{"n":5,"m":1,"n":5}]}]"#, r#"{"n":9,"\u006e":5}"#]
        {
            let error = check(text.as_bytes()).unwrap_err().to_string();
            assert!(error.contains("\"n\" appears twice"), "{text}: {error}");
        }
        check(br#"{"n":{"n":1},"m":[{"n":2},{"n":3}]}"#).unwrap();
    }

    #[test]
    fn a_number_that_a_double_would_round_is_refused() {
        for number in
            ["20.0000000000000001", "1e-999", "-0.10000000000000001", "18446744073709551616"]
        {
            assert!(check(format!(r#"["\\",true,{number}]"#).as_bytes()).is_err(), "{number}");
            check(format!(r#"["{number}","\" {number}"]"#).as_bytes()).unwrap();
        }
        check(b"[5, 5.0, 5e0, 500E-2, -0.0, 0e9, 0.1, 19.990, 0.30000000000000004, 5e-324, 1e+21]")
            .unwrap();
    }

    #[test]
    fn every_double_that_a_client_writes_is_accepted() {
        let mut rng = fastrand::Rng::with_seed(1);
        let doubles = Vec::from_iter((0..5000).map(|_| f64::from_bits(rng.u64(..))));
        check(&serde_json::to_vec(&doubles).unwrap()).unwrap();
    }
}
