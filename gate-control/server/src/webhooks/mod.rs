//! Tells a receiver of pending approvals, stops and limits, as Standard Webhooks.
//!
//! It follows the log, and notes in the data folder how far it has delivered. So an event arrives at
//! least once, always under one id, and no write ever waits for a receiver.

mod endpoint;
mod events;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use driver::Handle;
use jiff::Timestamp;
use store::Folder;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep, timeout_at};

pub(crate) use self::endpoint::Endpoint;
use self::events::{Cursor, Event};
use crate::metrics::{Delivery, Metrics};
use crate::trail::Trail;

/// Of each kind. Past it, later stops wait in the log, and the oldest other events are dropped.
const BACKLOG: usize = 10_000;
const AT_ONCE: usize = 8;
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(300);
/// A busy log is read this often, and no more.
const GATHER: Duration = Duration::from_millis(100);
/// Entries that are no events move the noted cursor only in steps of this many.
const NOTE_EVERY: u64 = 4096;

#[derive(Debug)]
pub(crate) struct WebhookSender {
    endpoint: Arc<Endpoint>,
    metrics: Metrics,
    cursor_file: PathBuf,
    noted: Option<Cursor>,
    read_to: Option<Cursor>,
    /// Apart, and first, since agents can fill the other queue with requests.
    stops: Queue,
    others: Queue,
}

/// By when each event is next tried, with its wait after a failure.
type Queue = BTreeMap<(Instant, String), (Event, Duration)>;

impl WebhookSender {
    pub(crate) fn new(endpoint: Endpoint, folder: &Folder, metrics: Metrics) -> io::Result<Self> {
        let cursor_file = folder.webhook_cursor();
        let noted = match fs::read(&cursor_file) {
            Ok(bytes) => Some(serde_json::from_slice(&bytes)?),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        let (endpoint, stops, others) = (endpoint.into(), Queue::new(), Queue::new());
        Ok(Self { endpoint, metrics, cursor_file, noted, read_to: noted, stops, others })
    }

    pub(crate) async fn run(mut self, driver: Handle, trail: Trail) {
        loop {
            let is_behind = self.stops.len() < BACKLOG && self.read(&driver, &trail).await;
            let has_tried = self.deliver().await;
            self.metrics.note_backlog(self.stops.len() + self.others.len());
            self.note_cursor(has_tried).await;
            if !is_behind && !has_tried {
                let retry = self.stops.keys().take(1).chain(self.others.keys().take(1));
                let retry = retry.map(|(at, _)| *at).min();
                let grown = driver.passed(self.read_to.map_or(0, |cursor| cursor.revision));
                _ = timeout_at(retry.unwrap_or(Instant::now() + LONGEST_RETRY), grown).await;
                sleep(GATHER).await;
            }
        }
    }

    /// Queues one page's events, and says whether the log has more.
    async fn read(&mut self, driver: &Handle, trail: &Trail) -> bool {
        let Ok(page) = events::page(driver, trail, self.read_to).await else {
            return false;
        };
        for event in page.events {
            self.enqueue(event, Instant::now(), FIRST_RETRY);
        }
        self.read_to = Some(page.end);
        page.has_more
    }

    /// Tries some of those that are due, and says whether there were any.
    async fn deliver(&mut self) -> bool {
        let (now, mut attempts) = (Instant::now(), JoinSet::new());
        for queue in [&mut self.stops, &mut self.others] {
            while attempts.len() < AT_ONCE
                && let Some(due) = queue.first_entry().filter(|due| due.key().0 <= now)
            {
                let (endpoint, (event, wait)) = (Arc::clone(&self.endpoint), due.remove());
                attempts.spawn_blocking(move || (endpoint.send(&event), event, wait));
            }
        }
        let has_tried = !attempts.is_empty();
        while let Some(attempt) = attempts.join_next().await {
            match attempt {
                Ok((Ok(()), ..)) => self.metrics.note_delivery(Delivery::Delivered),
                Ok((Err(cause), event, wait)) if event.is_worth_sending(Timestamp::now()) => {
                    tracing::warn!(id = event.id, cause, retry_in = ?wait, "a webhook failed");
                    self.metrics.note_delivery(Delivery::Failed);
                    self.enqueue(event, Instant::now() + wait, LONGEST_RETRY.min(2 * wait));
                }
                _ => self.give_up(),
            }
        }
        has_tried
    }

    fn enqueue(&mut self, event: Event, due: Instant, next_wait: Duration) {
        let queue = if event.is_stop { &mut self.stops } else { &mut self.others };
        queue.insert((due, event.id.clone()), (event, next_wait));
        // The oldest is the likeliest to be decided or, after a restart, delivered already.
        if self.others.len() > BACKLOG {
            self.others.pop_first();
            self.give_up();
        }
    }

    fn give_up(&self) {
        tracing::error!("gave up on a webhook; the audit trail has its event");
        self.metrics.note_delivery(Delivery::Dropped);
    }

    /// The next start goes on from before the oldest event that is undelivered.
    async fn note_cursor(&mut self, has_tried: bool) {
        let Some(mut cursor) = self.read_to else { return };
        let undelivered = self.stops.values().chain(self.others.values());
        cursor.revision =
            undelivered.map(|(event, _)| event.revision - 1).fold(cursor.revision, u64::min);
        let is_near = |noted: Cursor| {
            noted.history == cursor.history && cursor.revision.abs_diff(noted.revision) < NOTE_EVERY
        };
        if self.noted == Some(cursor) || (!has_tried && self.noted.is_some_and(is_near)) {
            return;
        }
        let path = self.cursor_file.clone();
        let write = move || Folder::write_line(&path, &serde_json::to_string(&cursor)?);
        match spawn_blocking(write).await.map_err(io::Error::other).flatten() {
            Ok(()) => self.noted = Some(cursor),
            Err(error) => tracing::warn!(%error, "cannot note which webhooks were delivered"),
        }
    }
}
