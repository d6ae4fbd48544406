//! What this machine charges for a durable write and for a remote look-up, back to back.

use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use haltgate_benches::{Report, Row};
use lab::bench::Distribution;

use crate::Options;
use crate::peers::Valkey;

const PAGE: [u8; 4096] = [1; 4096];

pub fn run(options: &Options, report: &mut Report) -> io::Result<()> {
    let calls = options.size(5000, 200);

    // In the folder that the stores use. Overwriting spares the file system's own journal.
    let file = tempfile::tempfile()?;
    let synced = median(calls, || file.write_all_at(&PAGE, 0).and_then(|()| file.sync_data()))?;
    report.add(Row::new("floor: a 4 KiB write and fdatasync, p50", synced));

    let valkey = Valkey::start()?;
    let mut connection = valkey.connect()?;
    connection.set("grant", "active")?;
    report.add(Row::new("floor: Valkey GET, p50", median(calls, connection.getter("grant"))?));
    Ok(())
}

fn median(calls: u32, mut call: impl FnMut() -> io::Result<()>) -> io::Result<Duration> {
    let mut times = Distribution::default();
    for _ in 0..calls {
        let start = Instant::now();
        call()?;
        times.record(start.elapsed());
    }
    Ok(times.quantile(0.5))
}
