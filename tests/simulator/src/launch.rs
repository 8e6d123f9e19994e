//! What the host gives a kernel.

/// The shape and arguments of a launch.
#[derive(Clone, Debug)]
pub struct Launch {
    /// Blocks along x, y and z.
    pub grid: [u32; 3],
    /// Threads of a block along x, y and z.
    pub block: [u32; 3],
    /// Dynamic shared memory for each block, in bytes.
    pub shared: usize,
    /// The arguments, laid out as [`Kernel::parameters`](crate::Kernel::parameters) says.
    pub parameters: Vec<u8>,
}
