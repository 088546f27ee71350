//! Results on stdout, as tables or as JSON.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind, Write};

use serde::{Deserialize, Serialize};
use streamwire::Path;

use crate::Result;

/// Prints a document for a program or for a person. A reader that has left, as `head` does, is no error.
pub fn print(document: &(impl Serialize + Display), json: bool) -> Result<()> {
    write(&if json { serde_json::to_string_pretty(document)? + "\n" } else { document.to_string() })
}

/// Like [`print`], for text that is ready.
pub fn write(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(format!("cannot print: {error}").into()),
        _ => Ok(()),
    }
}

/// The path of a message, in words.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PathName {
    pub path: String,
    /// Why it is staged.
    pub reason: Option<String>,
}

impl From<Path> for PathName {
    fn from(path: Path) -> Self {
        match path {
            Path::Staged(reason) => Self { path: "staged".into(), reason: Some(reason.to_string()) },
            other => Self { path: other.to_string(), reason: None },
        }
    }
}

/// Aligned columns, with the reasons for staged paths as footnotes.
pub struct Table {
    rows: Vec<Vec<String>>,
    notes: Vec<String>,
}

impl Table {
    pub fn new(headings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { rows: vec![headings.into_iter().map(Into::into).collect()], notes: Vec::new() }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows.push(cells.into_iter().collect());
    }

    /// The text of a cell that holds a path.
    pub fn path(&mut self, PathName { path, reason }: &PathName) -> String {
        let Some(reason) = reason else { return path.clone() };
        let index = self.notes.iter().position(|note| note == reason).unwrap_or_else(|| {
            self.notes.push(reason.clone());
            self.notes.len() - 1
        });
        format!("{path} [{}]", index + 1)
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let column = |index: usize| self.rows.iter().map(move |row| &row[index]);
        for row in &self.rows {
            let mut line = String::new();
            for (index, cell) in row.iter().enumerate() {
                let width = column(index).map(|cell| cell.chars().count()).max().unwrap_or(0);
                let numeric =
                    column(index).skip(1).all(|cell| cell.starts_with(|c: char| c.is_ascii_digit()));
                line += &if numeric { format!("  {cell:>width$}") } else { format!("  {cell:width$}") };
            }
            writeln!(f, "{}", line.trim_end())?;
        }
        self.notes.iter().zip(1..).try_for_each(|(note, number)| writeln!(f, "  [{number}] {note}"))
    }
}
