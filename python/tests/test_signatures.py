"""``help`` and the type stubs tell of the same calls."""

import ast
import inspect
from pathlib import Path

import pytest

from streamwire import _native


def stubs():
    for item in ast.parse(Path(_native.__file__).with_name("_native.pyi").read_text()).body:
        owner, members = (item.name, item.body) if isinstance(item, ast.ClassDef) else (None, [item])
        for one in members:
            if isinstance(one, ast.FunctionDef) and not one.name.startswith("__"):
                yield owner, one


def test_the_stubs_have_the_parameters_and_defaults_of_the_calls():
    for owner, stub in stubs():
        call = getattr(getattr(_native, owner) if owner else _native, stub.name)
        if inspect.isdatadescriptor(call):
            continue
        for node in ast.walk(stub.args):
            node.annotation = None
        shown = str(inspect.signature(call)).replace("self, /", "self")
        assert shown == f"({ast.unparse(stub.args)})", f"{owner}.{stub.name}"


@pytest.mark.parametrize("name", [name for name, one in vars(_native).items() if isinstance(one, type)])
def test_the_stubs_have_every_member(name):
    members = {member for member in vars(getattr(_native, name)) if not member.startswith("__")}
    assert members == {stub.name for owner, stub in stubs() if owner == name}
