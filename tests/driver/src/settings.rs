//! The `HALFBYTE_SIM_*` variables, read at `cuInit`.

use std::path::PathBuf;

use halfbyte_simulator::Device;

use crate::status::{INVALID_VALUE, Result, fail};

#[derive(Clone)]
pub struct Settings {
    /// `SM`: the compute capability, such as 75.
    pub capability: u32,
    /// `SMS`: the number of streaming multiprocessors.
    pub multiprocessors: i32,
    /// `MEMORY`, in bytes. `16e9` is accepted.
    pub memory: usize,
    /// `DRIVER`: 12040 is CUDA 12.4.
    pub driver: u32,
    /// `DEVICES`: the number of cards.
    pub devices: usize,
    /// `SEED`: orders blocks and warps.
    pub seed: u64,
    /// `FAIL_LAUNCH`: this graph launch of the last device, counted from 1, hits an illegal address.
    pub fail_launch: Option<u64>,
    /// `HANG_LAUNCH`: this graph launch of the last device, counted from 1, never ends.
    pub hang_launch: Option<u64>,
    /// `TRACE`: a file to append JSON lines to.
    pub trace: Option<PathBuf>,
}

fn variable<T: std::str::FromStr>(name: &str) -> Result<Option<T>> {
    let Ok(text) = std::env::var(format!("HALFBYTE_SIM_{name}")) else { return Ok(None) };
    text.parse().map(Some).or_else(|_| fail(INVALID_VALUE, format!("HALFBYTE_SIM_{name} cannot be `{text}`")))
}

impl Settings {
    pub fn read() -> Result<Self> {
        Ok(Self {
            capability: variable("SM")?.unwrap_or(80),
            multiprocessors: variable("SMS")?.unwrap_or(132),
            memory: variable("MEMORY")?.unwrap_or(80e9) as usize,
            driver: variable("DRIVER")?.unwrap_or(12040),
            devices: variable("DEVICES")?.unwrap_or(1),
            seed: variable("SEED")?.unwrap_or(0),
            fail_launch: variable("FAIL_LAUNCH")?,
            hang_launch: variable("HANG_LAUNCH")?,
            trace: variable("TRACE")?,
        })
    }

    pub fn device(&self) -> Result<Device> {
        let Some(mut device) = Device::new(self.capability, self.seed) else {
            return fail(INVALID_VALUE, format!("HALFBYTE_SIM_SM names no known device: {}", self.capability));
        };
        device.count = self.trace.is_some();
        Ok(device)
    }

    /// The newest PTX ISA that the driver compiles. CUDA 11.8 has 7.8, and so on, until 12.6 brought no new one.
    pub fn newest_ptx(&self) -> (u32, u32) {
        let major = self.driver / 1000;
        let minor = self.driver % 1000 / 10;
        let lags_by_one = major == 12 && minor >= 6;
        (major.saturating_sub(4), minor - u32::from(lags_by_one))
    }
}
