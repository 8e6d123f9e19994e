//! The demo's chat page. `cargo xtask web` makes its files from `web/demo`, which is outside this crate's package.

use axum::Router;
use axum::http::header;
use axum::routing::get;

const FILES: [(&str, &str, &str); 7] = [
    ("/", "text/html; charset=utf-8", include_str!("../../static/index.html")),
    ("/main.js", "text/javascript; charset=utf-8", include_str!("../../page.js")),
    ("/icon.svg", "image/svg+xml", include_str!("../../static/icon.svg")),
    ("/base.css", "text/css", include_str!("../../static/base.css")),
    ("/chat.css", "text/css", include_str!("../../static/chat.css")),
    ("/markdown.css", "text/css", include_str!("../../static/markdown.css")),
    ("/sidebar.css", "text/css", include_str!("../../static/sidebar.css")),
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
