"""Every case, under each library that it suits."""

import functools
import importlib.util

import pytest

import streamwire as sw
from harness import all_cases, run_cases
from kits import HAS_UCX, KITS, has_gpu

PAIRS = [
    pytest.param(name, title, id=f"{name}-{case.__module__.removeprefix('cases.')}.{title}")
    for name, kit in KITS.items()
    for title, case in all_cases().items()
    if case.suits(name, kit)
]


@functools.cache
def outcomes(session, name):
    """Run those of a kit's cases that pytest has selected."""
    selected = [
        item.callspec.params for item in session.items if getattr(item, "function", None) is test_case
    ]
    titles = [one["title"] for one in selected if one["name"] == name]
    try:
        # So that the cases reach the direct path with short messages.
        env = {"STREAMWIRE_DIRECT_FROM_HOST": "0", **KITS[name].env}
        return sw.spawn(run_cases, 2, [name, titles], env=env, timeout=300)
    except sw.Error as error:
        return error


@pytest.mark.parametrize(("name", "title"), PAIRS)
def test_case(name, title, request):
    if KITS[name].gpu and not has_gpu():
        pytest.skip("there is no GPU")
    if KITS[name].gpu and importlib.util.find_spec(KITS[name].library.split(".")[0]) is None:
        pytest.skip(f"{KITS[name].library} is not installed")
    if not KITS[name].local and not HAS_UCX:
        pytest.skip("there is no UCX")
    ranks = outcomes(request.session, name)
    failures = [str(ranks)] if isinstance(ranks, sw.Error) else [rank[title] for rank in ranks if rank[title]]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
