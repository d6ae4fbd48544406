//! What processes use, as Linux's `/proc` counts it.

use std::time::Duration;
use std::{fs, io};

use serde::Serialize;

/// The unit of the times in `/proc/PID/stat`.
const TICK: Duration = Duration::from_millis(10);
/// The place of `utime` among the fields that follow the process's name. `stime` is next.
const USER_TIME_FIELD: usize = 11;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Resources {
    /// Of one core.
    pub cpu_percent: f64,
    /// At the end.
    pub resident_bytes: u64,
    /// Since the process started.
    pub peak_resident_bytes: u64,
    /// To storage, so nothing for a store in memory.
    pub written_bytes_per_second: u64,
}

/// The totals of some processes, since they started.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Reading {
    cpu_ticks: u64,
    resident_bytes: u64,
    peak_resident_bytes: u64,
    written_bytes: u64,
}

impl Reading {
    pub(super) fn of(processes: impl IntoIterator<Item = u32>) -> io::Result<Self> {
        let mut total = Self::default();
        for id in processes {
            let read = |file| {
                let path = format!("/proc/{id}/{file}");
                fs::read_to_string(&path)
                    .map_err(|error| io::Error::other(format!("cannot read {path}: {error}")))
            };
            let (stat, status) = (read("stat")?, read("status")?);
            let fields = stat.rsplit_once(") ").unwrap_or_default().1.split(' ');
            let times = fields.skip(USER_TIME_FIELD).take(2).map(number);
            total.cpu_ticks += times.sum::<io::Result<u64>>()?;
            total.resident_bytes += 1024 * field(&status, "VmRSS:")?;
            total.peak_resident_bytes += 1024 * field(&status, "VmHWM:")?;
            total.written_bytes += field(&read("io")?, "write_bytes:")?;
        }
        Ok(total)
    }

    pub(super) fn since(self, before: Self, time: Duration) -> Resources {
        let ticks = self.cpu_ticks.saturating_sub(before.cpu_ticks);
        let written = self.written_bytes.saturating_sub(before.written_bytes);
        Resources {
            cpu_percent: 100.0 * ticks as f64 * TICK.div_duration_f64(time),
            resident_bytes: self.resident_bytes,
            peak_resident_bytes: self.peak_resident_bytes,
            written_bytes_per_second: 1000 * written / model::time::millis(time).max(1),
        }
    }
}

fn field(text: &str, name: &str) -> io::Result<u64> {
    number(text.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default())
}

fn number(text: &str) -> io::Result<u64> {
    let number = text.split_whitespace().next().and_then(|word| word.parse().ok());
    number.ok_or_else(|| io::Error::other("/proc lacks a figure; has a process ended?"))
}
