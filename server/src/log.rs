//! What the server has to say. Its caller writes that, as text or as JSON.

use std::fmt::{self, Display};

use serde::Serialize;

/// Takes each entry of the log.
pub type Log = fn(Entry<'_>);

/// One line of the log.
pub enum Entry<'a> {
    /// How the server is doing.
    Info(&'a str),
    /// Something that its owner may want to change.
    Warning(&'a str),
    /// A request has ended.
    Request(&'a RequestEntry<'a>),
}

/// All that is logged of a request. Of the client's own text it has only the method, the path and the id.
#[derive(Serialize)]
pub struct RequestEntry<'a> {
    pub(crate) method: &'a str,
    /// Cut short, and without the query, where some clients put their key.
    pub(crate) path: &'a str,
    pub(crate) route: &'a str,
    pub(crate) status: u16,
    pub(crate) id: &'a str,
    pub(crate) ms: u128,
    #[serde(flatten)]
    pub(crate) work: Option<Work>,
    /// Why it failed, if it did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) cause: Option<&'a str>,
}

/// What the engine did for a request.
#[derive(Serialize)]
pub(crate) struct Work {
    pub first_token_ms: u128,
    pub prompt: usize,
    pub cached: usize,
    pub output: usize,
}

/// The present time, as the log gives it.
pub fn timestamp() -> impl Display {
    chrono::Utc::now().format("%FT%T%.3fZ")
}

impl RequestEntry<'_> {
    /// A refusal is a warning, and the server's own failure an error.
    pub fn level(&self) -> &'static str {
        match self.cause {
            None => "info",
            Some(_) if self.status < 500 => "warning",
            Some(_) => "error",
        }
    }
}

impl Display for RequestEntry<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { method, path, route, status, id, ms, .. } = self;
        write!(out, "{} {route} {status} id={id} ms={ms}", timestamp())?;
        if let Some(Work { first_token_ms, prompt, cached, output }) = self.work {
            write!(out, " first_token_ms={first_token_ms} prompt={prompt} cached={cached} output={output}")?;
        }
        self.cause.map_or(Ok(()), |cause| write!(out, " method={method} path={path:?} cause={cause:?}"))
    }
}
