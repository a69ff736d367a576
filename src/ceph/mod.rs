//! Safe librados and librbd. Each handle frees itself on drop and keeps its parent alive.

mod address;
mod allocation;
mod commands;
mod connection;
mod connections;
mod data;
mod diagnosis;
mod ffi;
mod group;
mod header;
mod image;
mod images;
mod metadata;
mod mirroring;
mod naming;
mod newer;
mod object;
mod pool;
mod reach;
mod read;
mod snapshot_number;

pub use address::ClientAddress;
pub use connection::Connection;
pub use connections::Connections;
pub use data::Transfer;
pub use group::ImageGroup;
pub use header::{Header, ParentId};
pub use image::{Image, ImageRef, SnapshotKind, Watcher};
pub use newer::{can_diff_trashed_snapshots, can_snapshot_groups};
pub use object::{Omap, Write};
pub use pool::Pool;
pub use reach::open_ports;
pub use read::Pending;
