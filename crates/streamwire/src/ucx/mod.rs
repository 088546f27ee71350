//! The part of UCX that the network link uses: active messages between workers.

mod context;
mod library;
mod worker;

pub(crate) use self::context::{Context, Registration, Wishes, has_rdma, network_device};
pub use self::context::{UcxInfo, ucx};
pub(crate) use self::worker::{Arrival, Connection, Extent, Offer, Request, Worker};
