//! The work that all the schemas of one request may take, since a request can have thousands of them.

use super::fuel::Fuel;

const STEPS: usize = 40_000_000;

pub struct Budget(Fuel);

impl Default for Budget {
    fn default() -> Self {
        Self(Fuel(STEPS))
    }
}

impl Budget {
    pub fn spend(&mut self, steps: usize) -> Result<(), String> {
        self.0
            .spend(steps)
            .map_err(|_| "the request's schemas are too much work together; send fewer or simpler ones".into())
    }

    /// Gives `work` fuel of its own, and pays `price` steps for each that it takes.
    pub fn lend<T>(&mut self, steps: usize, price: usize, work: impl FnOnce(&mut Fuel) -> T) -> Result<T, String> {
        let mut fuel = Fuel(steps);
        let outcome = work(&mut fuel);
        self.spend(price * (steps - fuel.0)).map(|()| outcome)
    }
}
