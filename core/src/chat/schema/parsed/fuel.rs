//! A bound on the work that a client's schema may cause. It counts steps, so the outcome is the same on any machine.

/// The steps that are left. A step is about a table lookup, or a few bytes that are kept.
pub struct Fuel(pub usize);

#[derive(Debug)]
pub struct Exhausted;

impl Fuel {
    pub fn spend(&mut self, steps: usize) -> Result<(), Exhausted> {
        let left = self.0.checked_sub(steps);
        self.0 = left.unwrap_or(0);
        left.map(drop).ok_or(Exhausted)
    }

    /// For hashing, comparing or copying `text`.
    pub fn spend_on(&mut self, text: &str) -> Result<(), Exhausted> {
        self.spend(1 + text.len() / 16)
    }
}
