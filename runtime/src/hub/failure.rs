//! Why an attempt failed, sorted by what can be done about it.

use std::{fmt, io};

use halfbyte_core::Error;
use ureq::Timeout;

use super::url::Url;

pub(super) enum Failure {
    /// No connection could be made.
    Unreachable(String),
    /// The server's certificate was refused, which no retry will change.
    Untrusted(String),
    /// A host that had answered no longer does, which is nearly always a network that will come back.
    Outage(String),
    /// The server is busy or the transfer broke. `wait_seconds` is the pause that the server asked for.
    Transient { cause: String, wait_seconds: Option<u32> },
    /// The same request would fail the same way, and the cache is no substitute.
    Fatal(Error),
}

impl Failure {
    pub(super) fn transient(cause: String) -> Self {
        Self::Transient { cause, wait_seconds: None }
    }

    pub(super) fn expired_link(cause: &str) -> Self {
        Self::transient(format!(
            "{cause}, so the hub's link to it has expired, or a firewall or proxy blocks that host"
        ))
    }

    pub(super) fn fatal(message: String) -> Self {
        Self::Fatal(Error::Download(message))
    }

    pub(super) fn network(url: &Url, error: ureq::Error) -> Self {
        use io::ErrorKind::{ConnectionAborted, ConnectionReset, UnexpectedEof};
        let tls = match &error {
            ureq::Error::Rustls(tls) => Some(tls),
            ureq::Error::Io(io) => io.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()),
            _ => None,
        };
        if let Some(tls @ (rustls::Error::InvalidCertificate(_) | rustls::Error::General(_))) = tls {
            return Self::Untrusted(format!("the certificate of {url} could not be verified ({tls})"));
        }
        match error {
            ureq::Error::Timeout(Timeout::Resolve | Timeout::Connect) => {
                Self::Unreachable(format!("{url} could not be reached (timed out)"))
            }
            ureq::Error::Timeout(_) => Self::transient(format!("{url} stopped answering")),
            ureq::Error::Io(io) if matches!(io.kind(), ConnectionAborted | ConnectionReset | UnexpectedEof) => {
                Self::transient(format!("the connection to {url} broke ({io})"))
            }
            ureq::Error::Io(io) => Self::Unreachable(format!("{url} could not be reached ({io})")),
            other => Self::Unreachable(format!("{url} could not be reached ({other})")),
        }
    }

    /// What a failure of the network means when its host is known to work.
    pub(super) fn into_outage(self) -> Self {
        match self {
            Self::Unreachable(cause) | Self::Transient { cause, .. } => Self::Outage(cause),
            other => other,
        }
    }

    /// The cause and the fix, for when no further attempt will be made.
    pub(super) fn with_advice(&self) -> String {
        match self {
            Self::Unreachable(cause) => format!("{cause}; check the network, HTTPS_PROXY and HF_ENDPOINT"),
            Self::Untrusted(cause) => {
                format!("{cause}; add its authority to the system's certificates or name it in SSL_CERT_FILE")
            }
            Self::Outage(cause) => format!("{cause}; check the network and try again, and the download will resume"),
            Self::Transient { cause, wait_seconds: Some(seconds) } => {
                format!("{cause}; try again in {seconds} s, as it asks, and the download will resume")
            }
            Self::Transient { cause, .. } => format!("{cause}; try again later, and the download will resume"),
            Self::Fatal(error) => error.to_string(),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unreachable(cause) | Self::Untrusted(cause) | Self::Outage(cause) | Self::Transient { cause, .. } => {
                f.write_str(cause)
            }
            Self::Fatal(error) => error.fmt(f),
        }
    }
}
