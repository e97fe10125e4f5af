//! What a replay shows, as typed values. Nothing here prints.

mod blame;

pub use blame::{Blame, blame};
