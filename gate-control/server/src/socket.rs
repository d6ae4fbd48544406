//! A socket that follows its connection from the API's runtime to the gates'.
//!
//! Were it left with one, each message for the other would cost the waking of a second thread.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::runtime;
use tokio_util::sync::CancellationToken;

pub(super) struct Socket {
    /// Lost if a move fails.
    stream: Option<TcpStream>,
    /// When to move, and where.
    next: Option<(CancellationToken, runtime::Handle)>,
}

impl Socket {
    pub(super) fn new(stream: TcpStream, when: CancellationToken, to: runtime::Handle) -> Self {
        Self { stream: Some(stream), next: Some((when, to)) }
    }

    fn stream(&mut self, task: &Context<'_>) -> io::Result<Pin<&mut TcpStream>> {
        if let Some((_, to)) = self.next.take_if(|(when, _)| when.is_cancelled()) {
            let _context = to.enter();
            let stream = self.stream.take().map(TcpStream::into_std).transpose()?;
            self.stream = stream.map(TcpStream::from_std).transpose()?;
            // Whatever the task was waiting for, it must ask for again.
            task.waker().wake_by_ref();
        }
        self.stream.as_mut().map(Pin::new).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream(task)?.poll_read(task, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream(task)?.poll_write(task, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(task)?.poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(task)?.poll_shutdown(task)
    }
}
