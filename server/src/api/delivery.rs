//! Sends an answer's text in pieces, each of which is written only when the client has room for it.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{once, unfold};
use futures_util::{Stream, StreamExt};
use tokio::task::yield_now;

use super::lazy_json::LazyJson;

/// An answer up to this size is written at once, and sent with its length.
const MAX_UNCHUNKED_BYTES: usize = 1 << 20;
/// Pieces are written by the threads that serve all connections, so each is little work.
const PIECE_BYTES: usize = 16 << 10;

/// Some of a stream's text, in fragments.
pub type Events = Box<dyn Iterator<Item = String> + Send>;

#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    Whole,
    Stream,
}

pub fn no_events() -> Events {
    Box::new(std::iter::empty())
}

/// `held` is dropped once all of the text is written.
pub fn whole(mut json: LazyJson, held: impl Send + 'static) -> Response {
    let start = take_piece(&mut json, MAX_UNCHUNKED_BYTES);
    let body = if start.len() < MAX_UNCHUNKED_BYTES {
        Body::from(start)
    } else {
        let rest = pieces(json).inspect(move |_| {
            let _held = &held;
        });
        Body::from_stream(once(async { start }).chain(rest).map(Ok::<_, Infallible>))
    };
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}

pub fn stream(events: impl Stream<Item = Events> + Send + 'static) -> Response {
    // The last header keeps nginx from collecting events.
    let headers = [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];
    (headers, Body::from_stream(events.flat_map(pieces).map(Ok::<_, Infallible>))).into_response()
}

/// A server-sent event, whose data has no line end.
pub fn event(data: impl IntoIterator<Item = String>) -> impl Iterator<Item = String> {
    ["data: ".to_owned()].into_iter().chain(data).chain(["\n\n".to_owned()])
}

pub fn named_event<Data: IntoIterator<Item = String>>(
    name: &str,
    data: Data,
) -> impl Iterator<Item = String> + use<Data> {
    [format!("event: {name}\n")].into_iter().chain(event(data))
}

/// A comment, which keeps the connection of a queued request open.
pub fn keep_alive() -> Events {
    Box::new([":\n\n".to_owned()].into_iter())
}

fn pieces(fragments: impl Iterator<Item = String>) -> impl Stream<Item = String> {
    unfold(fragments.fuse(), |mut fragments| async move {
        let piece = take_piece(&mut fragments, PIECE_BYTES);
        if piece.len() >= PIECE_BYTES {
            yield_now().await;
        }
        (!piece.is_empty()).then_some((piece, fragments))
    })
}

/// Joins fragments until they have `bytes`, or there are no more.
fn take_piece(fragments: &mut impl Iterator<Item = String>, bytes: usize) -> String {
    let mut piece = String::new();
    while piece.len() < bytes
        && let Some(fragment) = fragments.next()
    {
        piece += &fragment;
    }
    piece
}
