#![no_main]

use fuzz_checks::import::run;

libfuzzer_sys::fuzz_target!(|file: &[u8]| run(file));
