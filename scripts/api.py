"""Write the listings of the public interface in api/, or check that they are current.

Run it through scripts/api, which installs the readers. Each line of a listing is one promise, so a line that
goes is a break, and a line that comes is an addition. docs/compatibility.md says what is promised.
"""

import argparse
import functools
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import griffe  # type: ignore[import-not-found, unused-ignore]
from cxxheaderparser.simple import parse_string  # type: ignore[import-not-found, unused-ignore]

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
TOOLCHAIN = ROOT / "api/toolchain"


def output(*command: str | Path, text: str | None = None, **variables: str) -> str:
    """Return what a command prints, or exit if it fails."""
    environment = os.environ | variables
    done = subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, cwd=ROOT, env=environment)
    if done.returncode:
        sys.exit(f"scripts/api: `{' '.join(map(str, command))}` has failed")
    return done.stdout


@functools.cache
def rustdoc_folder() -> Path:
    """Write rustdoc's JSON. For the whole workspace, cargo reuses what `cargo doc` has compiled."""
    # Cargo has to see the flags, or it would take the HTML of a plain `cargo doc` for current JSON.
    rustdoc, flags = str(ROOT / "scripts/api-rust/rustdoc"), "-Z unstable-options --output-format json"
    output(
        "cargo", "doc", "--quiet", "--locked", "--workspace", "--no-deps", RUSTDOC=rustdoc, RUSTDOCFLAGS=flags
    )
    return TARGET / "doc"


@functools.cache
def list_rust(crate: str) -> list[str]:
    """List a crate's items, with their trait implementations."""
    lister = ("--manifest-path", "scripts/api-rust/Cargo.toml", "--target-dir", TARGET / "api")
    listing = output("cargo", "run", "--quiet", "--locked", *lister, "--", rustdoc_folder(), crate)
    # Other crates' items are given by the private modules that define them, which change between releases.
    listing = re.sub(r"\b(?:std|core|alloc)(?:::[a-z_0-9]+)+::(?=[A-Z])", "", listing)
    foreign = "|".join({"bytemuck", "cudarc", "serde", "serde_core", "streamwire_topo"} - {crate})
    return re.sub(rf"\b({foreign})(?:::[a-z_0-9]+)+::(?=[A-Z])", r"\1::", listing).splitlines()


def list_settings() -> list[str]:
    """List the variable of each field of Config, and the others that the libraries read or set."""
    fields = re.findall(r"^pub streamwire::Config::(\w+):", "\n".join(list_rust("streamwire")), re.MULTILINE)
    folders = (ROOT / "crates" / crate / "src" for crate in ("streamwire", "streamwire-topo"))
    sources = "".join(path.read_text() for folder in folders for path in folder.rglob("*.rs"))
    others = re.findall(r'"STREAMWIRE_(?!TEST_)(\w+)"', sources)
    return sorted(f"STREAMWIRE_{name.upper()}" for name in fields + others)


def list_header(header: Path) -> Iterator[str]:
    """List what a header declares itself, outside the namespace sw_detail."""
    source = re.sub(r"(?m)^#include.*", "", header.read_text())
    preprocess = ("c++", "-E", "-P", "-x", "c++", "-D__device__=", "-D__noinline__=", "-")
    for macro in sorted(output(*preprocess, "-dM", text=source).splitlines()):
        # A version's value changes with each release, and a macro with no value is a guard.
        if match := re.match(r"#define SW_VERSION\w*|#define SW_\S+ \S.*", macro):
            yield match[0]
    scope = parse_string(output(*preprocess, text=source), filename=header.name).namespace
    names = {typedef.type.format(): typedef.name for typedef in scope.typedefs}
    for enum in scope.enums:
        for index, value in enumerate(enum.values):
            yield f"enum {value.name} = {value.value.format() if value.value else f'value {index}'}"
    for struct in scope.classes:
        name = names.pop(struct.class_decl.typename.format(), struct.class_decl.typename.format())
        fields = [field.type.format_decl(field.name) for field in struct.fields]
        grows = fields[:1] == ["size_t struct_size"]
        yield f"struct {name} " + ("may grow" if grows else f"ends with field {len(fields) - 1}")
        yield from (f"struct {name}, field {index}: {field}" for index, field in enumerate(fields))
    structs = {struct.class_decl.typename.format() for struct in scope.classes}
    for typedef in scope.typedefs:
        if typedef.type.format() not in structs:
            yield f"typedef {typedef.type.format_decl(typedef.name)}"
    for variable in scope.variables:
        yield variable.type.format_decl(variable.name.format())
    for function in scope.functions:
        parameters = [parameter.format() for parameter in function.parameters] + ["..."] * function.vararg
        declaration = f"{function.return_type.format()} {function.name.format()}({', '.join(parameters)})"
        yield "inline " * function.inline + declaration


def list_c() -> Iterator[str]:
    """List every header."""
    for header in sorted((ROOT / "include").iterdir()):
        yield from (f"{header.name}: {line}" for line in list_header(header))


def list_function(path: str, function: griffe.Function) -> Iterator[str]:
    """List a function with the parameters that it requires, and each other parameter on a line of its own."""
    required, optional = [], []
    parameters = [parameter for parameter in function.parameters if parameter.name not in ("self", "cls")]
    for index, parameter in enumerate(parameters):
        kind = parameter.kind.value
        text = f"{parameter.name}: {parameter.annotation}"
        if parameter.default is None:
            required.append(text if kind == "positional or keyword" else f"{text} [{kind}]")
        else:
            place = f"{kind}, at {index}" if "positional" in kind else kind
            optional.append(f"{path}(..., {text} = {parameter.default}) [{place}]")
    labels = "".join(
        f" [{label}]" for label in sorted(function.labels & {"async", "classmethod", "staticmethod"})
    )
    yield f"{path}({', '.join(required)}) -> {function.returns}{labels}"
    yield from optional


def is_public(scope: griffe.Module | griffe.Class, member: griffe.Object | griffe.Alias) -> bool:
    """Say whether programs may use a member. Only the package makes records, and wraps native objects."""
    if member.name == "__init__":
        wraps = any("_native." in str(parameter.annotation) for parameter in member.parameters)
        return not wraps and "dataclass" not in scope.labels
    return bool(member.is_public) and member.name not in ("__all__", "__slots__")


def list_members(path: str, scope: griffe.Module | griffe.Class) -> Iterator[str]:
    """List the public names of a module or class, by the paths that users write."""
    for name, member in sorted(scope.all_members.items()):
        if not is_public(scope, member):
            continue
        here = f"{path}.{name}"
        if member.is_module:
            yield f"module {here}"
            yield from list_members(here, member)
        elif member.is_class:
            yield f"class {here}"
            yield from (f"class {here}({base})" for base in member.bases)
            yield from list_members(here, member)
        elif member.is_function:
            for signature in member.overloads or [member]:
                yield from list_function(here, signature)
        else:
            yield f"{here}: {member.annotation}" if member.annotation else here
            if "writable" in member.labels:
                yield f"{here} [writable]"


def list_python() -> Iterator[str]:
    """List the package from its sources and the stubs of its native module, without importing it."""
    package = griffe.load("streamwire", search_paths=[ROOT / "python"], allow_inspection=False)
    for path, module in ("streamwire", package), ("streamwire.torch_backend", package["torch_backend"]):
        yield from (line.replace("_native.", "") for line in list_members(path, module))


def list_command(*words: str) -> Iterator[str]:
    """List a subcommand's arguments, flags and their choices, and then its own subcommands, from its help."""
    if not words:
        output("cargo", "build", "--quiet", "--locked", "--bin", "streamwire")
    text, path = output(TARGET / "debug/streamwire", *words, "-h"), " ".join(("streamwire", *words))
    # What the help calls a value promises nothing.
    text = re.sub(r"<[^<>\s]+>", "<>", text)
    usage = text.partition("Usage: ")[2].partition("\n")[0]
    required = re.sub(r" \[.*?\](\.\.\.)?", "", usage).removeprefix(path)
    yield path + (f" requires{required}" if required else "")
    for entry in re.split(r"\n(?= {2,6}[-<\[])", text)[1:]:
        short, _, argument = re.split(r"\s\s+", entry.strip())[0].rpartition(", ")
        yield f"{path} {argument}"
        if short:
            yield f"{path} {argument} is also {short}"
        if choices := re.search(r"\[possible values: (.*?)\]", entry):
            yield from (f"{path} {argument} = {choice}" for choice in choices[1].split(", "))
    commands = re.search(r"(?ms)^Commands:\n(.*?)^$", text)
    for name in re.findall(r"(?m)^  (?!help\b)(\S+)", commands[1] if commands else ""):
        yield from list_command(*words, name)


LISTINGS: dict[str, Callable[[], Iterable[str]]] = {
    "c": list_c,
    "python": list_python,
    "rust": lambda: list_rust("streamwire"),
    "rust-topo": lambda: list_rust("streamwire_topo"),
    "settings": list_settings,
    "command": list_command,
}


def main() -> None:
    """Show how the listings differ from the sources, and then fail or rewrite them."""
    parser = argparse.ArgumentParser(prog="scripts/api", description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="change nothing, and fail if any listing differs")
    mode.add_argument("--allow-break", action="store_true", help="rewrite listings even if they lose lines")
    parser.add_argument("listings", nargs="*", metavar="LISTING", help=f"only these of {', '.join(LISTINGS)}")
    options = parser.parse_args()
    if unknown := set(options.listings) - set(LISTINGS):
        parser.error(f"no listing is called {', '.join(sorted(unknown))}")

    changed: dict[Path, list[str]] = {}
    lost = gained = 0
    for name in options.listings or LISTINGS:
        path = ROOT / f"api/{name}.txt"
        old, new = (
            path.read_text().splitlines() if path.exists() else [],
            list(dict.fromkeys(LISTINGS[name]())),
        )
        # Order promises nothing.
        gone, come = [line for line in old if line not in new], [line for line in new if line not in old]
        if gone or come:
            changed[path] = new
            lost, gained = lost + len(gone), gained + len(come)
            lines = [f"- {line}" for line in gone] + [f"+ {line}" for line in come]
            print(f"{path.relative_to(ROOT)}:", *lines, sep="\n", flush=True)

    toolchain = output("rustc", "--version")
    has_rust = any(path.stem.startswith("rust") for path in changed)
    if has_rust and TOOLCHAIN.exists() and TOOLCHAIN.read_text() != toolchain:
        print(
            f"note: the listings are from {TOOLCHAIN.read_text().strip()}, and this is {toolchain.strip()}, "
            "which may spell the same items differently.",
            file=sys.stderr,
        )
    if lost and not options.allow_break:
        sys.exit(
            f"BREAK: promises removed or changed (-): {lost}. Restore them, and add new items beside them. "
            "If no program can notice, or they were never promised, run `scripts/api --allow-break` and "
            "commit api/."
        )
    if gained and options.check:
        sys.exit(
            f"ADDITION: new promises (+): {gained}. If they are to be kept in every later release, run "
            "`scripts/api` and commit api/. Otherwise make them private."
        )
    for path, lines in changed.items():
        path.write_text("".join(f"{line}\n" for line in lines))
    if has_rust:
        TOOLCHAIN.write_text(toolchain)


if __name__ == "__main__":
    main()
