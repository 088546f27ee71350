//! What the readers of XML share.

use std::str::FromStr;

use roxmltree::{Document, ParsingOptions};

use crate::error::{Error, Result};

const MAX_DEPTH: usize = 128;
const MAX_ELEMENTS: usize = 4_000_000;

pub(super) type Element<'a> = roxmltree::Node<'a, 'a>;

/// Gives `read` the root element.
pub(super) fn parse<T>(text: &str, read: impl FnOnce(Element<'_>) -> Result<T>) -> Result<T> {
    // hwloc's files name a DTD, but declare no entities, which could expand past any limit on size. Misspelled, the
    // keyword is an error where it would declare one, and is still only text in a comment.
    const MISSPELLED: &str = "<!entity";
    let text = &*text.replace("<!ENTITY", MISSPELLED);
    let declares =
        |row: u32| text.lines().nth(row as usize - 1).is_some_and(|line| line.contains(MISSPELLED));
    let options = ParsingOptions { allow_dtd: true, nodes_limit: MAX_ELEMENTS as u32, ..Default::default() };
    let document = Document::parse_with_options(text, options).map_err(|error| match error {
        roxmltree::Error::NodesLimitReached => Error::limit(MAX_ELEMENTS, "XML nodes"),
        roxmltree::Error::UnclosedRootNode | roxmltree::Error::UnexpectedEndOfStream => {
            Error::invalid("the XML ends before its elements are closed").at(text, text.trim_end().len())
        }
        roxmltree::Error::UnknownToken(at) if declares(at.row) => {
            Error::invalid("a topology cannot declare entities").on_line(at.row as usize)
        }
        _ => Error::invalid(format_args!("broken XML: {error}")).on_line(error.pos().row as usize),
    })?;
    if let Some(deep) = document.descendants().find(|node| node.ancestors().nth(MAX_DEPTH + 1).is_some()) {
        return Err(place(Error::limit(MAX_DEPTH, "levels of nesting"), deep));
    }
    read(document.root_element())
}

/// Puts an element's line in an error.
pub(super) fn place(error: Error, element: Element<'_>) -> Error {
    error.at(element.document().input_text(), element.range().start)
}

pub(super) fn children<'a>(parent: Element<'a>, name: &'static str) -> impl Iterator<Item = Element<'a>> {
    parent.children().filter(move |child| child.has_tag_name(name))
}

/// An attribute, unless it is missing or empty. `parse` says whether it is `expected`.
pub(super) fn attribute<T>(
    element: Element<'_>,
    name: &str,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>> {
    let text = element.attribute(name).map(str::trim).filter(|text| !text.is_empty());
    let wrong =
        |text| place(Error::invalid(format_args!("{name} must be {expected}, not {text:?}")), element);
    text.map(|text| parse(text).ok_or_else(|| wrong(text))).transpose()
}

pub(super) fn number<T: FromStr>(element: Element<'_>, name: &str) -> Result<Option<T>> {
    attribute(element, name, "a number", |text| text.parse().ok())
}

/// The members of a set that is written as 32-bit hexadecimal words, with the highest first.
pub(super) fn mask(element: Element<'_>, name: &str) -> Result<Option<Vec<u32>>> {
    attribute(element, name, "a mask of at most 65536 bits, such as 0x000000ff,0xffff0000", |text| {
        let mut members = Vec::new();
        // hwloc begins a set that has no end in this way.
        for (index, word) in text.trim_start_matches("0xf...f").rsplit(',').enumerate() {
            let digits = word.trim().trim_start_matches("0x");
            let bits = if digits.is_empty() { 0 } else { u32::from_str_radix(digits, 16).ok()? };
            let first = (index < 2048).then_some(32 * index as u32)?;
            members.extend((0..32).filter(|bit| bits >> bit & 1 == 1).map(|bit| first + bit));
        }
        Some(members)
    })
}
