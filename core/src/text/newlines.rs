//! Line endings as Python reads them.

/// Makes every line end in `\n`, as Jinja does, and Python when it reads a text file.
pub fn with_plain_newlines(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}
