//! The functions of `include/streamwire_topo.h`.

// The header declares functions in this order.
mod graph;

mod parts;

mod query;

mod bind;

mod compute;

mod plan;

mod kept;

use streamwire::topo::{self, ErrorKind};

use crate::error::{
    Error, SW_ERROR_IMPOSSIBLE, SW_ERROR_INTERNAL, SW_ERROR_INVALID, SW_ERROR_LIMIT, SW_ERROR_SYSTEM,
};

impl From<topo::Error> for Error {
    fn from(error: topo::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Invalid => SW_ERROR_INVALID,
            ErrorKind::Limit => SW_ERROR_LIMIT,
            ErrorKind::Impossible => SW_ERROR_IMPOSSIBLE,
            ErrorKind::System => SW_ERROR_SYSTEM,
            _ => SW_ERROR_INTERNAL,
        };
        Self::new(code, error)
    }
}
