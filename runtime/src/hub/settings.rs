//! The environment variables, with `huggingface_hub`'s names and order of precedence.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use halfbyte_core::{Error, Result};

use super::proxy::Proxies;
use super::url::Url;

/// Has no `Debug`, because it holds the token and proxy passwords.
pub(super) struct Settings {
    pub cache: PathBuf,
    pub symlinks: bool,
    pub endpoint: Url,
    pub token: Option<String>,
    pub offline: bool,
    pub proxies: Proxies,
    /// A PEM file that replaces the system's root certificates.
    pub certificates: Option<PathBuf>,
    /// How long a connection may stay silent.
    pub stall_timeout: Duration,
    /// How long the hub gets to name its commit when a cached one could be used instead.
    pub probe_timeout: Duration,
    /// The first wait before a retry, and the unit of all later ones.
    pub backoff: Duration,
    /// How long a download keeps trying without progress. It covers two of the hub's five-minute rate-limit windows.
    pub patience: Duration,
}

impl Settings {
    pub(super) fn from_env() -> Result<Self> {
        Self::read(&|name| std::env::var_os(name))
    }

    pub(super) fn read(lookup: &dyn Fn(&str) -> Option<OsString>) -> Result<Self> {
        let env = Variables(lookup);
        let home = env.path(&["HF_HOME"]).or_else(|| {
            let caches = env.path(&["XDG_CACHE_HOME"]).or_else(|| Some(env.user_home()?.join(".cache")))?;
            Some(caches.join("huggingface"))
        });
        let under_home = |name| home.as_ref().map(|home| home.join(name));
        let cache = env.path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).or_else(|| under_home("hub"));
        let endpoint = env.text(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".to_owned());
        let stall = env.text(&["HF_HUB_DOWNLOAD_TIMEOUT"]).map_or(Some(30), |text| text.parse::<u32>().ok());
        let stall = stall.filter(|&seconds| seconds > 0);
        Ok(Self {
            cache: cache.ok_or_else(|| invalid("there is no home folder to keep models in; set HF_HOME"))?,
            symlinks: !env.flag(&["HF_HUB_DISABLE_SYMLINKS"]),
            endpoint: Url::parse(&endpoint)
                .ok_or_else(|| invalid("HF_ENDPOINT is not a web address; write it like https://huggingface.co"))?,
            token: token(&env, env.path(&["HF_TOKEN_PATH"]).or_else(|| under_home("token")))?,
            offline: env.flag(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            proxies: Proxies {
                https: env.text(&["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"]),
                http: env.text(&["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"]),
                exempt: env.text(&["no_proxy", "NO_PROXY"]).unwrap_or_default(),
            },
            certificates: env.path(&["SSL_CERT_FILE"]),
            stall_timeout: stall
                .map(|seconds| Duration::from_secs(seconds.into()))
                .ok_or_else(|| invalid("HF_HUB_DOWNLOAD_TIMEOUT must be a whole number of seconds, 1 or more"))?,
            probe_timeout: Duration::from_secs(5),
            backoff: Duration::from_secs(1),
            patience: Duration::from_secs(600),
        })
    }
}

fn token(env: &Variables, file: Option<PathBuf>) -> Result<Option<String>> {
    let (token, source) = match (env.text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]), file) {
        (Some(token), _) => (token, "HF_TOKEN".to_owned()),
        // In a shared HF_HOME the file may be someone else's, and public models need no token.
        (None, Some(file)) => (fs::read_to_string(&file).unwrap_or_default(), file.display().to_string()),
        (None, None) => return Ok(None),
    };
    let token = token.trim();
    if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(invalid(&format!("{source} has characters that no token has; copy the token again")));
    }
    Ok((!token.is_empty()).then(|| token.to_owned()))
}

fn invalid(problem: &str) -> Error {
    Error::Download(problem.to_owned())
}

/// Each method takes the first of `names` that is set and not empty.
struct Variables<'a>(&'a dyn Fn(&str) -> Option<OsString>);

impl Variables<'_> {
    fn first(&self, names: &[&str]) -> Option<OsString> {
        names.iter().filter_map(|name| self.0(name)).find(|value| !value.is_empty())
    }

    fn text(&self, names: &[&str]) -> Option<String> {
        self.first(names).map(|value| value.to_string_lossy().trim().to_owned())
    }

    fn flag(&self, names: &[&str]) -> bool {
        self.text(names).is_some_and(|text| ["1", "on", "yes", "true"].contains(&text.to_lowercase().as_str()))
    }

    fn path(&self, names: &[&str]) -> Option<PathBuf> {
        let path = PathBuf::from(self.first(names)?);
        Some(shellexpand::path::tilde_with_context(&path, || self.user_home()).into_owned())
    }

    fn user_home(&self) -> Option<PathBuf> {
        self.first(if cfg!(windows) { &["USERPROFILE", "HOME"] } else { &["HOME"] }).map(PathBuf::from)
    }
}
