"""From what programs print to the cells of a table."""

import json

import pytest

from measure import Failed, parse
from measure.figures import Comparison, figure, on_a_line, time
from measure.probes import GPU, NCCL
from measure.sections import SECTIONS

OURS, THEIRS = figure(GPU, "x"), figure(NCCL, "x")


def runs(*triples):
    """Each is our time, and the peer's with each of its two settings."""
    return [
        {probe.name: {"x": value} for probe, value in zip([GPU, *NCCL], triple, strict=True) if value}
        for triple in triples
    ]


def document(benchmark, **fields):
    return json.dumps({"benchmark": benchmark, "memory": "cuda", "mps": True} | fields, indent=2)


@pytest.mark.parametrize(
    ("read", "text", "figures"),
    [
        (
            parse.bench,
            "UCX WARN {x}\n" + document("latency", results=[{"bytes": 16, "hop_us": 7.5}]) + "\nUCX WARN",
            {"plain 16": 7.5},
        ),
        (
            parse.bench,
            document("host-task", results=[{"call": "host_task", "graph": True, "us_per_round": 6}]),
            {"host_task graph": 6},
        ),
        (
            parse.bench,
            document("faces", results=[{"axis": 2, "layout_us": 3, "packed_us": 4}]),
            {"layout 2": 3, "packed 2": 4},
        ),
        (
            parse.bench,
            document("scatter", put_ms=2, host_ms=0.5, copy_ms=1),
            {"put": 2000, "host": 500, "copy": 1000},
        ),
        (parse.bench, document("halo", tail_us=8, alone_us=7, ratio=1.1), {"tail": 8, "alone": 7}),
        (parse.bench, document("rate", results=[{"bytes": 16, "messages_per_s": 4e6}]), {"rate 16": 0.25}),
        (
            parse.bench,
            document(
                "matching",
                results=[{"waiting": "receives", "any_source": True, "depth": 9, "us_per_message": 2}],
            ),
            {"receives any 9": 2},
        ),
        (
            parse.bench,
            document(
                "tune", results=[{"setting": "inline_limit", "times": [{"bytes": 16, "hop_us": [1, 2]}]}]
            ),
            {"inline_limit 16 0": 1, "inline_limit 16 1": 2},
        ),
        (parse.messages, "messages any 1000: 0.5000 us/message\n", {"messages any 1000": 0.5}),
        (parse.rest, "of a core: 0.210% in recv, 1.5% in a round", {"recv": 0.21, "round": 1.5}),
        (parse.bench, "", {}),
        (parse.hops, "NCCL version\ngraph, 16 B: 4.1200 us/hop\nplain, 16 B: 9.", {"graph 16": 4.12}),
        (
            parse.python_hops,
            "mpi4py     numpy      0.58 µs/hop\n"
            "mpi4py     cupy      18.00 µs/hop   35.10 host µs/round    6.90 host µs/launch\n",
            {"numpy": 0.58, "cupy": 18, "cupy launch": 6.9},
        ),
        (
            parse.partitions,
            "64 partitions of 8 B, 500 us apart: 274.00 us after the last, 32000.50 us/round, 2.00 us/pready",
            {"tail": 274, "round": 32000.5, "pready": 2},
        ),
        (
            parse.overlap,
            "a product of side 8192: 1.500 ms alone, 1.250 ms beside puts",
            {"alone": 1500, "beside": 1250},
        ),
        (parse.overlap, "Traceback", {}),
    ],
)
def test_figures_are_read_in_microseconds(read, text, figures):
    assert read(text).figures == figures


@pytest.mark.parametrize(
    "text",
    [
        '{"benchmark": "lat',
        document("latency", results=[{"bytes": 16}]),
        document("halo", tail_us=None),
        document("halo", tail_us=float("nan")),
        document("halo", tail_us=1, mps=False),
    ],
)
def test_a_document_that_cannot_be_trusted_is_a_failure(text):
    with pytest.raises(Failed):
        parse.bench(text)


def test_a_ratio_is_taken_within_each_run():
    # The ratio of the medians would be 1.
    measured = runs((1, 2, 9), (2, 9, 4), (4, 1, 9))
    assert Comparison(OURS, THEIRS).spread().show(measured) == "0.50 (0.50–4.00)"
    assert Comparison(OURS, THEIRS, is_excess=True).spread().show(measured) == "-1.00 µs more (-2.00–3.00)"


def test_a_run_that_lacks_one_side_gives_no_ratio():
    spread = Comparison(OURS, THEIRS).spread()
    assert spread.show(runs((1, None, None), (None, 2, 2))) == ""
    assert spread.show(runs((1, None, None), (3, None, 4))) == "0.75"
    assert time(THEIRS).show(runs((1, None, None))) == "not measured"


@pytest.mark.parametrize(("ours", "met"), [(90, "yes"), (90.4, "at the limit"), (91, "no")])
def test_the_median_ratio_decides_whether_a_target_is_met(ours, met):
    measured = runs((1, 100, 100), (ours, 100, 100), (500, 100, 100))
    assert Comparison(OURS, THEIRS).verdict(0.9).show(measured) == met


@pytest.mark.parametrize(
    ("value", "text"), [(0.304, "0.30"), (15.94, "15.9"), (99.96, "100"), (4764, "4,764")]
)
def test_times_are_rounded(value, text):
    assert time(OURS).show(runs((value, None, None))) == text


def test_a_line_goes_through_two_figures():
    assert on_a_line((8, OURS), (80, THEIRS), 800, " ms").show(runs((11, 20, 20))) == "110 ms"


def test_every_row_is_as_wide_as_its_header():
    assert {len(row) - len(section.header) for section in SECTIONS.values() for row in section.rows} == {0}
