//! Sets the stand-in driver up for one run of the binary, and reads what it recorded.

use serde_json::Value;

use crate::program::Halfbyte;

impl Halfbyte {
    /// Sets `HALFBYTE_SIM_<name>`.
    pub fn simulating(self, name: &str, value: impl ToString) -> Self {
        self.env(&format!("HALFBYTE_SIM_{name}"), value.to_string())
    }

    /// Runs with `--json`. Returns the output, and the driver's calls and kernels in order.
    pub fn traced(self) -> (Value, Vec<Value>) {
        let file = tempfile::NamedTempFile::new().unwrap();
        let result = self.simulating("TRACE", file.path().display()).json();
        let trace = std::fs::read_to_string(file).unwrap();
        (result, trace.lines().map(|line| serde_json::from_str(line).unwrap()).collect())
    }
}
