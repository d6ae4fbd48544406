#![no_main]

use fuzz_checks::parsers::run;

libfuzzer_sys::fuzz_target!(|input: &[u8]| run(input));
