//! Cuts a growing text before its first stop string.

/// Passes text through, holding back whatever may still turn out to begin a stop string.
pub(super) struct StopFilter {
    stops: Vec<String>,
    /// Text that is not yet shown. Between calls it is shorter than the longest stop string, which bounds the work.
    held: String,
    /// The stop string that ended the text.
    pub matched: Option<String>,
    /// Whether the text ends after the stop string, and not before it.
    pub shows_match: bool,
}

impl StopFilter {
    pub fn new(stops: &[String]) -> Self {
        let stops = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        Self { stops, held: String::new(), matched: None, shows_match: false }
    }

    /// Takes more text and returns what is safe to show. `last` says that none follows.
    ///
    /// The match that starts first wins, even over one that ends sooner, so the cut does not depend on how the text was
    /// divided into tokens.
    pub fn push(&mut self, text: &str, last: bool) -> String {
        if self.matched.is_some() {
            return String::new();
        }
        self.held.push_str(text);
        let mut safe = self.held.len();
        for (start, _) in self.held.char_indices() {
            let rest = &self.held[start..];
            let shortest_match = self.stops.iter().filter(|stop| rest.starts_with(*stop)).min_by_key(|stop| stop.len());
            if let Some(stop) = shortest_match {
                self.matched = Some(stop.clone());
                safe = if self.shows_match { start + stop.len() } else { start };
                break;
            }
            let may_become_match = !last && self.stops.iter().any(|stop| stop.starts_with(rest));
            if may_become_match {
                safe = start;
                break;
            }
        }
        self.held.drain(..safe).collect()
    }

    pub fn has(&self, stop: &str) -> bool {
        self.stops.iter().any(|own| own == stop)
    }
}
