//! A hub with one repository, and an empty cache to fetch it into.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use halfbyte_core::Result;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use rustls::ServerConfig;
use serde_json::json;
use tempfile::TempDir;

use super::server::{Request, Response, Server};
use crate::hub::HubModel;
use crate::hub::id::ModelId;
use crate::hub::settings::Settings;
use crate::report::Report;

pub const FIRST: &str = "1111111111111111111111111111111111111111";
pub const SECOND: &str = "2222222222222222222222222222222222222222";
pub const TOKEN: &str = "hf_secret";
pub const CONFIG: &str = "config.json";
pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
pub const CONTENT: &str = "0123456789abcdefghijklmnopqrstuvwxyz";
/// The repository has the first and lacks the second.
pub const DOCUMENTS: [&str; 2] = [CONFIG, "chat_template.jinja"];

type Interceptor = Box<dyn FnMut(&Request, Response) -> Response + Send>;

struct Repo {
    head: &'static str,
    commits: HashMap<&'static str, HashMap<String, String>>,
    intercept: Interceptor,
}

pub struct Fixture {
    pub server: Server,
    pub home: TempDir,
    /// Environment variables beyond, or in place of, the usual ones.
    pub variables: Vec<(&'static str, String)>,
    pub timeout: Duration,
    pub patience: Duration,
    repo: Arc<Mutex<Repo>>,
    notices: Mutex<Vec<String>>,
}

impl Fixture {
    pub fn new() -> Self {
        Self::with_tls(None)
    }

    pub fn with_tls(tls: Option<Arc<ServerConfig>>) -> Self {
        let scheme = if tls.is_some() { "https" } else { "http" };
        let repo = Arc::new(Mutex::new(Repo { head: FIRST, commits: HashMap::new(), intercept: Box::new(|_, a| a) }));
        let shared = repo.clone();
        let server = Server::start(tls, move |request| {
            let mut repo = shared.lock().unwrap();
            let response = repo.respond(request).unwrap_or_else(|| Response::new(404, ""));
            (repo.intercept)(request, response)
        });
        let home = TempDir::new().unwrap();
        let variables = vec![
            ("HF_ENDPOINT", format!("{scheme}://{}/", server.address)),
            ("HF_HOME", home.path().display().to_string()),
            ("HF_TOKEN", TOKEN.to_owned()),
        ];
        let timeout = Duration::from_secs(20);
        let fixture = Self { server, home, variables, timeout, patience: timeout, repo, notices: Mutex::default() };
        fixture.push(FIRST, &[(CONFIG, "{}"), (WEIGHTS, CONTENT)]);
        fixture
    }

    /// Makes `commit`, with exactly these files, the head of every branch.
    pub fn push(&self, commit: &'static str, files: &[(&str, &str)]) {
        let mut repo = self.repo.lock().unwrap();
        repo.head = commit;
        repo.commits.insert(commit, files.iter().map(|&(name, text)| (name.to_owned(), text.to_owned())).collect());
    }

    /// From now on, `intercept` gets each request with the proper response and returns the one to send.
    pub fn intercept(&self, intercept: impl FnMut(&Request, Response) -> Response + Send + 'static) {
        self.repo.lock().unwrap().intercept = Box::new(intercept);
    }

    /// Intercepts only downloads of the weights.
    pub fn intercept_weights(&self, mut intercept: impl FnMut(Response) -> Response + Send + 'static) {
        self.intercept(move |request, response| if request.gets(WEIGHTS) { intercept(response) } else { response });
    }

    pub fn set(&mut self, name: &'static str, value: impl ToString) {
        self.variables.insert(0, (name, value.to_string()));
    }

    pub fn model(&self, id: &str) -> HubModel {
        let settings = settings(&self.variables).unwrap();
        HubModel {
            id: ModelId::parse(id).unwrap(),
            settings: Settings {
                backoff: Duration::from_millis(1),
                patience: self.patience,
                stall_timeout: self.timeout,
                probe_timeout: self.timeout,
                ..settings
            },
        }
    }

    pub fn fetch(&self) -> Result<PathBuf> {
        self.fetch_as("owner/name", true)
    }

    pub fn fetch_as(&self, id: &str, weights: bool) -> Result<PathBuf> {
        self.model(id).fetch(&DOCUMENTS, weights, &mut |report| {
            if let Report::Notice(notice) = report {
                self.notices.lock().unwrap().push(notice.to_owned());
            }
        })
    }

    #[track_caller]
    pub fn assert_fetches(&self) {
        assert_eq!(read(self.fetch().unwrap().join(WEIGHTS)), CONTENT);
    }

    #[track_caller]
    pub fn assert_fails(&self, words: &[&str]) {
        let message = self.fetch().unwrap_err().to_string();
        assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not all in: {message}");
        assert!(!message.contains(TOKEN) && !self.notices().contains(TOKEN));
    }

    pub fn notices(&self) -> String {
        self.notices.lock().unwrap().join("\n")
    }

    /// A path in the model's folder of the cache.
    pub fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--owner--name").join(path)
    }

    pub fn plant(&self, path: &str, text: &str) {
        fs::create_dir_all(self.cached(path).parent().unwrap()).unwrap();
        fs::write(self.cached(path), text).unwrap();
    }

    /// The `Range` of each download of the weights since the log was last taken.
    pub fn ranges(&self) -> Vec<String> {
        let downloads = self.server.take().into_iter().filter(|request| request.gets(WEIGHTS));
        downloads.map(|request| request.header("range").unwrap_or("all").to_owned()).collect()
    }
}

impl Repo {
    fn respond(&self, request: &Request) -> Option<Response> {
        let resolve = |revision: &str| if revision.len() == 40 { revision.to_owned() } else { self.head.to_owned() };
        if let Some(revision) = request.path.strip_prefix("/api/models/owner/name/revision/") {
            let commit = resolve(revision);
            let files: Vec<_> = self.commits.get(&*commit)?.keys().map(|name| json!({"rfilename": name})).collect();
            return Some(Response::new(200, json!({"sha": commit, "siblings": files}).to_string()));
        }
        let (revision, name) = request.path.split_once("/owner/name/resolve/")?.1.split_once('/')?;
        let commit = resolve(revision);
        let text = self.commits.get(&*commit)?.get(&name.replace("%20", " "))?;
        Some(content(request, text).with("etag", format!("\"{}\"", etag(name, text))).with("x-repo-commit", commit))
    }
}

/// `text`, or the range of it that was asked for.
pub fn content(request: &Request, text: &str) -> Response {
    let Some(range) = request.header("range") else { return Response::new(200, text) };
    let start: usize = range.trim_start_matches("bytes=").trim_end_matches('-').parse().unwrap();
    Response::new(206, &text[start..]).with("content-range", format!("bytes {start}-{}/{}", text.len() - 1, text.len()))
}

pub fn etag(name: &str, text: &str) -> String {
    let hash = if name.ends_with(".safetensors") {
        digest(&SHA256, text.as_bytes())
    } else {
        digest(&SHA1_FOR_LEGACY_USE_ONLY, format!("blob {}\0{text}", text.len()).as_bytes())
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn settings(variables: &[(&str, impl AsRef<str>)]) -> Result<Settings> {
    Settings::read(&|name| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.as_ref().into()))
}

pub fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

pub fn list(folder: impl AsRef<Path>) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}
