//! Whom a call addresses, and what it learns about a message.

use streamwire_proto::route::Path;

/// The type of [`ANY`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Any;

/// The type of [`NULL`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Null;

/// The wildcard source or tag of a receive.
pub const ANY: Any = Any;

/// The null peer: a transfer with it completes at once and moves nothing.
pub const NULL: Null = Null;

/// Where a message goes: a rank, [`NULL`], or an `Option` of a rank, in which `None` is the null peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination(pub(crate) Option<usize>);

/// Where a message may come from: whatever makes a [`Destination`], or [`ANY`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Source {
    Rank(usize),
    Any,
    Null,
}

/// Which tags a receive accepts: a `u32`, or [`ANY`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TagFilter(pub(crate) Option<u32>);

macro_rules! conversions {
    ($($from:ty => $to:ty: |$value:pat_param| $result:expr;)+) => {$(
        impl From<$from> for $to {
            fn from($value: $from) -> Self {
                $result
            }
        }
    )+};
}

conversions! {
    usize => Destination: |rank| Self(Some(rank));
    Option<usize> => Destination: |rank| Self(rank);
    Null => Destination: |_| Self(None);
    usize => Source: |rank| Self::Rank(rank);
    Option<usize> => Source: |rank| rank.map_or(Self::Null, Self::Rank);
    Null => Source: |_| Self::Null;
    Any => Source: |_| Self::Any;
    u32 => TagFilter: |tag| Self(Some(tag));
    Any => TagFilter: |_| Self(None);
}

/// What is known of a message once it is matched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The rank that sent it, or `None` for the null peer.
    pub source: Option<usize>,
    /// Its tag.
    pub tag: u32,
    /// Its length in bytes.
    pub nbytes: usize,
    /// The way that it takes, and why. A receive knows best: a send cannot see a stop that its receiver adds.
    pub path: Path,
}

impl Status {
    pub(crate) const NULL: Self = Self { source: None, tag: 0, nbytes: 0, path: Path::Null };
}
