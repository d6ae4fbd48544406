#![no_main]

use fuzz_checks::Script;
use fuzz_checks::gate_state::{Step, run};

libfuzzer_sys::fuzz_target!(|script: Script<Step>| run(script));
