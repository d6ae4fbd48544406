#![no_main]

use fuzz_checks::Script;
use fuzz_checks::replica::{Step, run};

libfuzzer_sys::fuzz_target!(|script: Script<Step>| run(script));
