//! `api-rust FOLDER CRATE`: prints a line for each public item of a crate, from rustdoc's JSON files in a folder.

use std::collections::HashMap;
use std::error::Error;
use std::path::Path;
use std::process::ExitCode;
use std::{env, fs, iter};

use public_api::{Builder, PublicApi, PublicItem};
use rustdoc_types::{Attribute, Crate, FORMAT_VERSION, Id, Item, ItemEnum, StructKind, VariantKind};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The crate whose items are public only where another crate exports them.
const INTERNAL: &str = "streamwire_proto";
/// Traits that no program relies on. All but the first are the compiler's own, and come and go with its releases.
const UNPROMISED: [&str; 5] = ["Drop", "Freeze", "StructuralPartialEq", "TrivialClone", "UnsafeUnpin"];

struct Docs {
    tree: Crate,
    api: PublicApi,
}

impl Docs {
    fn load(folder: &Path, name: &str) -> Result<Self> {
        let path = folder.join(name).with_extension("json");
        let bytes = fs::read(&path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        let json: serde_json::Value = serde_json::from_slice(&bytes)?;
        let format = json["format_version"].clone();
        let tree = serde_json::from_value(json).map_err(|error| {
            format!(
                "this toolchain's rustdoc writes JSON format {format}, which the reader of format {FORMAT_VERSION} \
                 cannot parse ({error}). Use the toolchain in api/toolchain, or move scripts/api-rust/Cargo.toml \
                 to a release of public-api that reads format {format}."
            )
        })?;
        let api = Builder::from_rustdoc_json(path).omit_blanket_impls(true).build()?;
        Ok(Self { tree, api })
    }

    fn item(&self, id: Id) -> Option<&Item> {
        self.tree.index.get(&id)
    }

    /// The lines of `root` and of all that belongs to it.
    fn lines(&self, root: Id) -> Vec<String> {
        let parents: HashMap<_, _> =
            self.api.items().filter_map(|item| Some((item.id(), item.parent_id()?))).collect();
        let is_inside = |id| iter::successors(Some(id), |id| parents.get(id).copied()).any(|id| id == root);
        let line = |item: &PublicItem| match self.item(item.id()).and_then(|item| self.fixed_members(item)) {
            Some(members) => format!("{item} {{ {} }}", members.join(", ")),
            None => item.to_string(),
        };
        self.api.items().filter(|item| is_inside(item.id()) && self.is_promise(item)).map(line).collect()
    }

    /// Whether a program can rely on the item, and no other line implies it.
    fn is_promise(&self, item: &PublicItem) -> bool {
        let inner = |id| self.item(id).map(|item| &item.inner);
        match (inner(item.id()), item.parent_id().and_then(inner)) {
            (Some(ItemEnum::Impl(block)), _) => block.trait_.as_ref().is_some_and(|of| {
                !block.is_negative && !UNPROMISED.iter().any(|name| of.path.ends_with(name))
            }),
            (Some(ItemEnum::Function(_)), Some(ItemEnum::Impl(block))) => block.trait_.is_none(),
            _ => true,
        }
    }

    /// The members that a program names all of when it builds, matches or implements the item. They go on the item's
    /// own line, so that a new one shows as a change.
    fn fixed_members(&self, item: &Item) -> Option<Vec<&str>> {
        let members = match &item.inner {
            _ if item.attrs.contains(&Attribute::NonExhaustive) => return None,
            ItemEnum::Enum(choice) if !choice.has_stripped_variants => &choice.variants,
            ItemEnum::Struct(record) => match &record.kind {
                StructKind::Plain { fields, has_stripped_fields: false } => fields,
                _ => return None,
            },
            ItemEnum::Variant(variant) => match &variant.kind {
                VariantKind::Struct { fields, .. } => fields,
                _ => return None,
            },
            ItemEnum::Trait(contract) => &contract.items,
            _ => return None,
        };
        let is_optional = |member: &Item| matches!(&member.inner, ItemEnum::Function(f) if f.has_body);
        let members = members.iter().filter_map(|&id| self.item(id)).filter(|member| !is_optional(member));
        let mut names: Vec<_> = members.filter_map(|member| member.name.as_deref()).collect();
        names.sort_unstable();
        (!names.is_empty()).then_some(names)
    }
}

/// The crate's lines, and then those of what it exports from the internal crate, under the names that it gives them.
fn list(folder: &Path, name: &str) -> Result<String> {
    let (public, internal) = (Docs::load(folder, name)?, Docs::load(folder, INTERNAL)?);
    let mut lines = public.lines(public.tree.root);
    let mut renames = Vec::new();
    for export in public.api.items() {
        let Some(ItemEnum::Use(import)) = public.item(export.id()).map(|item| &item.inner) else { continue };
        let Some(origin) = import.id.and_then(|id| public.tree.paths.get(&id)) else { continue };
        if origin.path[0] == INTERNAL {
            let found = internal.tree.paths.iter().find(|(_, known)| known.path == origin.path);
            lines.extend(internal.lines(*found.ok_or_else(|| format!("no item for `{export}`"))?.0));
            renames.push((origin.path.join("::"), export.to_string().replace("pub use ", "")));
        }
    }
    Ok(renames.iter().fold(lines.join("\n"), |text, (from, to)| text.replace(from, to)))
}

fn main() -> ExitCode {
    let listing = match &env::args().collect::<Vec<_>>()[..] {
        [_, folder, name] => list(folder.as_ref(), name),
        _ => Err("usage: api-rust FOLDER CRATE".into()),
    };
    match listing {
        Ok(listing) => println!("{listing}"),
        Err(error) => {
            eprintln!("api-rust: {error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
