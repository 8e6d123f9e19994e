//! One client's connection, from its first request to a close that loses no reply.
//!
//! Closing a socket with unread bytes resets it, and a client that is still sending then never sees its refusal. So the
//! rest of such a request is read and thrown away: a lingering close.

use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::http::{HeaderValue, Request, header};
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncWriteExt, copy, sink};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_io_timeout::TimeoutStream;

use super::gate::Gate;

const MAX_HEADER_BYTES: usize = 64 << 10;
/// hyper skips an unread body that its buffer holds, and keeps the connection.
const MAX_SKIPPED_BYTES: u64 = MAX_HEADER_BYTES as u64;
/// A refused client that is silent for this long has stopped sending.
const MAX_SILENCE: Duration = Duration::from_secs(5);

/// Serves requests until either side ends the connection. After `closing` has changed, the present request is the last.
pub async fn serve(stream: TcpStream, gate: Gate, client_timeout: Duration, mut closing: watch::Receiver<()>) {
    stream.set_nodelay(true).ok();
    let mut stream = TimeoutStream::new(stream);
    stream.set_write_timeout(Some(client_timeout));
    let mut stream = pin!(stream);

    let is_unread = Arc::new(AtomicBool::new(false));
    let service = service_fn(|request: Request<Incoming>| {
        let is_large = request.body().size_hint().upper().is_none_or(|bytes| bytes > MAX_SKIPPED_BYTES);
        let is_unread = Arc::clone(&is_unread);
        let response = gate.answer(request.map(|body| axum::body::Body::new(WatchedBody::new(body, &is_unread))));
        async move {
            let mut response = response.await;
            if is_large && is_unread.load(Ordering::Relaxed) {
                response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response)
        }
    });
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(client_timeout)
        .max_buf_size(MAX_HEADER_BYTES)
        .serve_connection(TokioIo::new(stream.as_mut()), service);
    let outcome = tokio::select! {
        outcome = &mut connection => outcome,
        _ = closing.changed() => {
            Pin::new(&mut connection).graceful_shutdown();
            (&mut connection).await
        }
    };
    drop(connection);

    // hyper itself refuses headers that are too long or malformed.
    if is_unread.load(Ordering::Relaxed) || outcome.is_err_and(|error| error.is_parse()) {
        stream.as_mut().set_read_timeout_pinned(Some(MAX_SILENCE));
        stream.shutdown().await.ok();
        timeout(client_timeout, copy(&mut stream, &mut sink())).await.ok();
    }
}

/// A request's body, which notes whether it has been read to its end.
struct WatchedBody {
    body: Incoming,
    is_unread: Arc<AtomicBool>,
}

impl WatchedBody {
    fn new(body: Incoming, is_unread: &Arc<AtomicBool>) -> Self {
        is_unread.store(!body.is_end_stream(), Ordering::Relaxed);
        Self { body, is_unread: Arc::clone(is_unread) }
    }
}

impl Body for WatchedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        self.is_unread.store(frame.is_some(), Ordering::Relaxed);
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
