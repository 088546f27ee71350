//! Reads a text file of bounded size.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::error::{Error, Result};

/// Parses the text of a file, and puts the file's name in any error.
pub(crate) fn read<T>(path: &Path, limit: usize, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let failed = |error| Error::system("read it", error);
    let read = || {
        let (file, mut bytes) = (File::open(path).map_err(failed)?, Vec::new());
        check_size(file.metadata().map_err(failed)?.len() as usize, limit)?;
        file.take(limit as u64 + 1).read_to_end(&mut bytes).map_err(failed)?;
        check_size(bytes.len(), limit)?;
        parse(str::from_utf8(&bytes).map_err(|error| {
            let before = String::from_utf8_lossy(&bytes[..error.valid_up_to()]);
            Error::invalid("this is not UTF-8: save the file in that encoding").at(&before, before.len())
        })?)
    };
    read().map_err(|error| error.in_file(path))
}

/// The text without its byte-order mark.
pub(crate) fn content(text: &str, limit: usize) -> Result<&str> {
    check_size(text.len(), limit).map(|()| text.strip_prefix('\u{feff}').unwrap_or(text))
}

fn check_size(bytes: usize, limit: usize) -> Result<()> {
    if bytes > limit { Err(Error::limit(limit >> 20, "MiB of text")) } else { Ok(()) }
}
