//! Open files and descriptor tables: what each guest process holds of the world.

pub mod blocking;
pub mod buffers;
mod context;
mod copy;
mod deadlock;
pub mod kinds;
pub mod locks;
mod open_file;
pub mod owner;
pub mod path;
mod root;
mod sigio;
pub mod sink;
mod table;
mod task;
pub mod world_file;

pub use self::context::{Files, Root};
pub use self::open_file::{FileOps, OpenFile, PlainFile};
pub use self::table::FdTable;
