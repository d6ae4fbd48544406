//! Tells candle how many threads to compute with.
//!
//! Unless `RAYON_NUM_THREADS` is set, candle counts the cores anew for every matrix product, which
//! costs about a third of its speed. Setting a variable in place is `unsafe`, so the program
//! starts itself again with it set.

/// Call first in `main`. If the restart fails, the program carries on and is merely slower.
pub fn restart_with_count_set() {
    #[cfg(unix)]
    {
        use std::env;
        use std::os::unix::process::CommandExt;
        use std::process::Command;

        const VARIABLE: &str = "RAYON_NUM_THREADS";
        /// A model this small gains nothing from more.
        const MAX_THREADS: usize = 4;

        if env::var_os(VARIABLE).is_none()
            && let Ok(program) = env::current_exe()
        {
            let count = std::thread::available_parallelism().map_or(1, usize::from);
            let _ = Command::new(program)
                .args(env::args_os().skip(1))
                .env(VARIABLE, count.min(MAX_THREADS).to_string())
                .exec();
        }
    }
}
