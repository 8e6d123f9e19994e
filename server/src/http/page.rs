//! The demo's chat page. `cargo xtask web` makes its script from `web/demo/served.ts`.

use axum::Router;
use axum::http::header;
use axum::routing::get;

macro_rules! demo_file {
    ($name:literal) => {
        include_str!(concat!("../../../web/demo/static/", $name))
    };
}

const FILES: [(&str, &str, &str); 7] = [
    ("/", "text/html; charset=utf-8", demo_file!("index.html")),
    ("/main.js", "text/javascript; charset=utf-8", include_str!("../../page.js")),
    ("/icon.svg", "image/svg+xml", demo_file!("icon.svg")),
    ("/base.css", "text/css", demo_file!("base.css")),
    ("/chat.css", "text/css", demo_file!("chat.css")),
    ("/markdown.css", "text/css", demo_file!("markdown.css")),
    ("/sidebar.css", "text/css", demo_file!("sidebar.css")),
];

pub fn routes<State: Clone + Send + Sync + 'static>() -> Router<State> {
    FILES.into_iter().fold(Router::new(), |router, (path, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CACHE_CONTROL, "no-cache"),
            (header::CONTENT_SECURITY_POLICY, "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"),
        ];
        router.route(path, get(async move || (headers, text)))
    })
}
