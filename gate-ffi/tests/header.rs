//! The committed header says what the source says.

use std::path::Path;
use std::{env, fs};

use gate_core::Reason;

const HEADER: &str = include_str!("../include/haltgate.h");

#[test]
fn header_matches_the_source() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);
    if env::var_os("HALTGATE_WRITE_HEADER").is_some() {
        return fs::write(root.join("include/haltgate.h"), generated).unwrap();
    }
    assert!(generated == HEADER.as_bytes(), "haltgate.h has drifted: `make -C gate-ffi header`");
}

#[test]
fn header_has_each_of_the_gates_reasons_under_its_code() {
    let defined = HEADER.lines().filter_map(|line| line.strip_prefix("#define HALTGATE_REASON_"));
    let define = |reason: &Reason| format!("{} {}", reason.as_str().to_uppercase(), reason.code());
    let expected = ["NONE 0".to_owned()].into_iter().chain(Reason::ALL.iter().map(define));
    assert_eq!(defined.collect::<Vec<_>>(), expected.collect::<Vec<_>>());
}
