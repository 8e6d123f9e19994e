//! What a mapping asks of the system's paging.

/// The page size to ask for. Only a hint: everything works with either.
#[derive(Clone, Copy)]
pub enum PageSize {
    Small,
    Huge,
}
