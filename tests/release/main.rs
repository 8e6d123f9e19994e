//! Programs written against each release of the `halfbyte` crate. They must go on compiling, unedited.

#[path = "900f554/api.rs"]
mod release_900f554;
