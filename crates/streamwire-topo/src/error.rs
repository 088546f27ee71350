//! The crate's one error type.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a file is wrong.
    Invalid,
    /// The input is past a stated limit.
    Limit,
    /// No placement meets the constraints.
    Impossible,
    /// The operating system or the CUDA driver has refused a call.
    System,
}

/// A failure, with the file and line that it concerns.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    cause: String,
    file: Option<PathBuf>,
    line: Option<usize>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, cause: impl Display) -> Self {
        Self { kind, cause: cause.to_string(), file: None, line: None }
    }

    pub(crate) fn invalid(cause: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, cause)
    }

    pub(crate) fn limit(most: usize, what: &str) -> Self {
        Self::new(ErrorKind::Limit, format_args!("there are more than {most} {what}, which is the limit"))
    }

    pub(crate) fn impossible(cause: impl Display) -> Self {
        Self::new(ErrorKind::Impossible, cause)
    }

    pub(crate) fn system(attempt: impl Display, cause: impl Display) -> Self {
        Self::new(ErrorKind::System, format_args!("cannot {attempt}: {cause}"))
    }

    pub(crate) fn on_line(self, line: usize) -> Self {
        Self { line: self.line.or(Some(line)), ..self }
    }

    /// Places it on the line of `text` that holds the byte at `offset`.
    pub(crate) fn at(self, text: &str, offset: usize) -> Self {
        self.on_line(text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1)
    }

    pub(crate) fn in_file(self, file: &Path) -> Self {
        Self { file: Some(file.into()), ..self }
    }

    /// Its kind.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The line of the input, counted from 1.
    pub fn line(&self) -> Option<usize> {
        self.line
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, "{}:{line}: ", file.display())?,
            (Some(file), None) => write!(f, "{}: ", file.display())?,
            (None, Some(line)) => write!(f, "line {line}: ")?,
            (None, None) => {}
        }
        f.write_str(&self.cause)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl std::error::Error for Error {}
