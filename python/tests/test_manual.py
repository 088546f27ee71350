"""The code and the links of the README and the manual.

What cannot run here is compiled or parsed, and then shows as skipped. Rust blocks run as doctests.
"""

import itertools
import os
import re
import secrets
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import streamwire as sw
from kits import has_gpu
from manual import PAGES, ROOT, Block, anchors, blocks, links

SERVER = ROOT / "crates/streamwire-topo/tests/samples/server.xml"
PREFIX = ROOT / "target/c/prefix"
CODE = {"rust", "python", "c", "cuda", "toml", "json", "sh", "console"}
PICTURES = {"text", "mermaid"}

RUNNABLE = {"streamwire", "python", "export", "cc", "mpirun"}
# Why some commands are not run. The first pattern that fits counts.
NOT_RUN = {
    r"^(pip install|cargo add|cargo install) ": "an install takes minutes; see scripts/test-packages",
    r"^srun ": "it needs Slurm; see scripts/test-slurm",
    r"^mpirun .*(-H|-host\w*|-machinefile) ": "it starts ranks on other hosts",
    r"^torchrun ": "see test_torchrun.py",
    r"^scripts/": "it is one of the repository's scripts",
    r" --mps\b| --graph\b| host-task\b": "it needs a GPU",
    r"^streamwire status": "it needs a live job",
}


class Command(NamedTuple):
    block: Block
    # The host that it is for, if the block has several.
    host: str
    text: str

    def __str__(self):
        return f"{self.block}:{self.text[:50]}"

    @property
    def is_synopsis(self):
        return bool(re.match(r"streamwire .*(\[|FILE)", self.text))

    @property
    def why_not_run(self):
        reasons = [why for pattern, why in NOT_RUN.items() if re.search(pattern, self.text)]
        reasons += ["it is a benchmark at full length"] * (self.block.page.name == "performance.md")
        return next(iter(reasons), None)


def commands(block):
    for line in block.code.replace("\\\n", "").splitlines():
        prompt, text = re.fullmatch(r"(\w*\$ )?(.*?)(?:(?:^| +)#.*)?", line).groups("")
        if text and (prompt or block.language == "sh"):
            yield Command(block, prompt.removesuffix("$ "), text)


COMMANDS = [command for block in blocks("sh", "console") for command in commands(block)]
SYNOPSES = [command for command in COMMANDS if command.is_synopsis]
PARSED = [command for command in COMMANDS if not command.is_synopsis and command.why_not_run]
RUN = [command for command in COMMANDS if command not in SYNOPSES + PARSED]


def each(*languages):
    return pytest.mark.parametrize("block", blocks(*languages), ids=str)


def run(*line, **options):
    done = subprocess.run(line, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
    return done.stdout


def need_the_c_library():
    if not PREFIX.exists():
        pytest.skip("scripts/test-c installs the C library")


@pytest.fixture(autouse=True)
def scene(tmp_path, monkeypatch):
    """A folder with the files that the manual's commands name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("STREAMWIRE_TIMEOUT", "60")
    monkeypatch.setenv("STREAMWIRE_SECRET", secrets.token_hex())
    for name, target in {"examples": ROOT / "examples", "dgx2.xml": SERVER}.items():
        Path(name).symlink_to(target)
    Path("program.py").write_text(blocks("python")[0].code)
    Path("solver").write_text(
        "#!/bin/sh\nexec streamwire bench jacobi --size 16 --iterations 2 --memory host\n"
    )
    Path("solver").chmod(0o755)


@pytest.fixture
def on_loopback(monkeypatch):
    """Replaces the manual's addresses with a port that only a listener with SO_REUSEADDR can take."""
    monkeypatch.setenv("STREAMWIRE_INTERFACE", "lo")
    monkeypatch.setenv("STREAMWIRE_PEER_TIMEOUT", "60")
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        holder.bind(("127.0.0.1", 0))
        yield lambda code: re.sub(r"[\w.]+:\d{4,5}\b", f"127.0.0.1:{holder.getsockname()[1]}", code)


def test_every_block_has_a_test():
    assert [str(block) for block in blocks() if block.language not in CODE | PICTURES] == []


def test_every_page_with_rust_is_a_doctest():
    sources = "".join(path.read_text() for path in ROOT.glob("crates/*/src/lib.rs"))
    listed = set(re.findall(r'^#\[doc = include_str!\("(?:\.\./)+(.*)"\)\]', sources, re.MULTILINE))
    assert {str(block.page.relative_to(ROOT)) for block in blocks("rust")} - listed == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    def is_sound(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not is_sound(link)] == []


def test_the_readme_lists_every_page():
    assert {str(page.relative_to(ROOT)) for page in PAGES[1:]} - set(links(PAGES[0])) == set()


@pytest.mark.parametrize("block", blocks("python"), ids=lambda it: f"{it}{'-gpu' * ('cupy' in it.code)}")
def test_python(block):
    """Each is a whole program, and runs on two ranks unless it starts its own."""
    compile(block.code, str(block), "exec")
    for owner, name in re.findall(r"\b(sw|comm)\.(\w+)", block.code):
        assert hasattr(sw if owner == "sw" else sw.Comm, name)
    if "cupy" in block.code and not has_gpu():
        pytest.skip("it compiles, but there is no GPU to run it on")
    Path("program.py").write_text(block.code)
    launcher = [] if "sw.spawn(" in block.code else ["streamwire", "run", "-n", "2", "--"]
    output = run(*launcher, "python", "program.py")
    assert output
    for promised in re.findall(r"print\(.*  # ([\[\d].*)", block.code):
        assert promised in output


@each("c", "cuda")
def test_c(block, on_loopback):
    """A fragment runs on two ranks. If it has two paragraphs, each rank runs one."""
    need_the_c_library()
    kernel = re.compile(r"^__global__ .*?^}$", re.MULTILINE | re.DOTALL)
    parts = on_loopback(kernel.sub("", block.code)).strip().split("\n\n")
    body = "".join(f"if (rank % {len(parts)} == {rank}) {{\n{part}\n}}\n" for rank, part in enumerate(parts))
    source = Path(f"fragment.{'cu' if block.language == 'cuda' else 'c'}")
    source.write_text("\n".join([*kernel.findall(block.code), f"void fragment(void) {{\n{body}}}\n"]))
    build = [source, "-include", Path(__file__).with_name("manual_context.h"), f"-I{PREFIX}/include"]
    c99 = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    if block.language == "cuda":
        run(ROOT / "scripts/nvcc", "-Werror", "all-warnings", "-ptx", *build)
    elif "_mpi" in block.code:
        mpicc = [ROOT / "scripts/tool", "--env", "mpich", "mpicc"]
        run(*mpicc, *c99, "-DWITH_MPI", "-c", *build, env=os.environ | {"MPICH_CC": "cc"})
    else:
        run("cc", *c99, *build, f"-L{PREFIX}/lib", "-lstreamwire", f"-Wl,-rpath,{PREFIX}/lib")
        if '"gpu0"' not in block.code or has_gpu():
            run("streamwire", "run", "-n", "2", "--", "./a.out")
            return
    pytest.skip("it compiles, but needs a GPU to run")


@each("toml", "json")
def test_files(block):
    """TOML is a compute graph, and JSON a topology."""
    name = f"file.{block.language}"
    Path(name).write_text(block.code)
    command = ["place", name, "--input", SERVER] if block.language == "toml" else ["topo", "--input", name]
    assert run("streamwire", *command)


def unknown_options(command, usage):
    options = re.findall(r"(?<![\w-])--?[a-z][\w-]*", command.text)
    return [option for option in options if not re.search(rf"(?<![\w-]){option}(?![\w-])", usage)]


@pytest.mark.parametrize("command", SYNOPSES, ids=str)
def test_synopses(command):
    assert unknown_options(command, run(*command.text.split()[:2], "--help")) == []


@pytest.mark.parametrize("command", PARSED, ids=str)
def test_commands_that_are_not_run(command):
    words = shlex.split(command.text)
    # A script that does not name the options itself is a wrapper, which passes --help on.
    if words[0].startswith("scripts/") and unknown_options(command, (ROOT / words[0]).read_text()):
        assert unknown_options(command, run(ROOT / words[0], "--help")) == []
    for _, group in itertools.groupby(words, lambda word: word == "--"):
        line = list(itertools.dropwhile(lambda word: "=" in word, group))
        if line[:1] == ["streamwire"]:
            # The arguments before --help are parsed.
            run(*itertools.takewhile(lambda word: word not in (">", "|"), line), "--help")
    pytest.skip(f"not run: {command.why_not_run}")


@pytest.mark.parametrize("block", dict.fromkeys(command.block for command in RUN), ids=str)
def test_commands(block, on_loopback, monkeypatch):
    """A block's commands run in one shell, and those of different hosts side by side."""
    openmpi = f"{ROOT}/scripts/tool --env openmpi mpirun --oversubscribe --allow-run-as-root"
    if "DIR" in block.code:
        need_the_c_library()
    script = []
    for command in RUN:
        if command.block == block:
            program = next(word for word in command.text.split() if "=" not in word)
            assert program in RUNNABLE, f"add {program} to RUNNABLE or NOT_RUN"
            line = on_loopback(command.text).replace("mpirun", openmpi)
            line = re.sub(r"\bDIR\b", str(PREFIX), line)
            script.append(f"{line} & hosts+=($!)" if command.host else line)
    monkeypatch.setenv("STREAMWIRE_DEVICE", "none")
    # So that mpirun reaches no other host, however a command names one.
    monkeypatch.setenv("PRTE_MCA_plm_ssh_agent", "false")
    run("bash", "-ec", "\n".join([*script, 'for host in "${hosts[@]}"; do wait $host; done']))
