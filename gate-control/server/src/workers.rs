//! Runs work that would keep a thread of the API from a stop, a little at a time.
//!
//! Parsed JSON can take a hundred times its length in memory, a ruling takes milliseconds, and a read of
//! the store may wait for the disk. Here none of them piles up.

use std::sync::Arc;

use model::api::Code;
use model::problem::Result;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

const AT_ONCE: usize = 4;

#[derive(Clone, Debug)]
pub(crate) struct Workers(Arc<Semaphore>);

impl Default for Workers {
    fn default() -> Self {
        Self(Semaphore::new(AT_ONCE).into())
    }
}

impl Workers {
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let failed = || Code::Unavailable.because("the work failed; see the control plane's log");
        let place = Arc::clone(&self.0).acquire_owned().await.map_err(|_| failed())?;
        let done = spawn_blocking(move || {
            let _place = place;
            work()
        });
        done.await.map_err(|_| failed())?
    }
}
