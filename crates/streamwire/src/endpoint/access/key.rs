//! The bytes by which a region is attached. They mean something only to the job that made them.

use bytemuck::{Pod, Zeroable};

use crate::endpoint::Endpoint;
use crate::error::{Error, Result};

/// The length of a region's [key](crate::Region::key).
pub const KEY_LEN: usize = size_of::<Key>();

pub(super) type Secret = [u8; 16];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Key {
    job: u64,
    pub owner: u64,
    pub region: u64,
    /// Only the owner can tell whether it is right.
    pub secret: Secret,
    /// Of all of the above.
    checksum: u64,
}

fn digest(bytes: &[u8]) -> u64 {
    bytemuck::pod_read_unaligned(&blake3::hash(bytes).as_bytes()[..8])
}

impl Key {
    pub fn new(endpoint: &Endpoint, region: u64, secret: Secret) -> Self {
        let key = Self { job: Self::job(endpoint), owner: endpoint.rank.into(), region, secret, checksum: 0 };
        Self { checksum: key.sum(), ..key }
    }

    /// Names are random.
    fn job(endpoint: &Endpoint) -> u64 {
        digest(endpoint.cards[0].name.as_bytes())
    }

    fn sum(self) -> u64 {
        digest(bytemuck::bytes_of(&Self { checksum: 0, ..self }))
    }

    pub fn read(endpoint: &Endpoint, bytes: &[u8]) -> Result<Self> {
        let wrong = |_| {
            Error::invalid(format_args!("the key is damaged: it has {} bytes, not {KEY_LEN}", bytes.len()))
        };
        let key: Self = bytemuck::try_pod_read_unaligned(bytes).map_err(wrong)?;
        if key.checksum != key.sum() {
            return Err(Error::invalid("the key is damaged: its checksum is wrong"));
        }
        let is_ours = key.job == Self::job(endpoint) && key.owner < endpoint.size() as u64;
        is_ours.then_some(key).ok_or_else(|| Error::invalid("the key belongs to another job"))
    }
}
