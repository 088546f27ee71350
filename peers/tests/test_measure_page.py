"""Rewriting a copy of docs/performance.md from results."""

import re
from xml.etree import ElementTree

import pytest

from measure import Error, page
from measure.results import Results
from measure.sections import SECTIONS


def results_of(*names, gpu="Mock GPU"):
    """Return two runs in which every figure of some sections is 3, and then 5."""
    results = Results("2000-01-01", {"cpu": "2 cores", "gpu": gpu, "driver": "1"}, {"streamwire": "9.9"})
    results.sections = {name: [1, 1] for name in names}
    for value in 3, 5:
        results.runs.append({})
        for probe, key in (source for name in names for source in SECTIONS[name].sources()):
            results.runs[-1].setdefault(probe.name, {})[key] = value
    return results


def without(text, name):
    span = page.between_markers(text, name)
    return text[: span.start] + text[span.stop :]


def test_only_a_measured_section_changes(mocks):
    before = mocks.page.read_text()
    results_of("solver").save(mocks.folder / "results.json")
    status, printed = mocks.run("--write", mocks.folder / "results.json")
    after = mocks.page.read_text()
    assert status == 0, printed
    assert "| 8 | 4.00 | 4.00 | 1.00 (1.00–1.00) |" in after
    assert "From 2 runs on 2000-01-01: Mock GPU (driver 1)" in after
    assert without(after, "solver") == without(before, "solver")
    assert "Left the table of tcp as it is" in printed


def test_a_run_that_stopped_early_is_not_counted_for_every_row(mocks):
    results = results_of("messages")
    del results.runs[-1]["NVSHMEM, hop"]
    page.write(results, mocks.docs)
    assert "From 1 to 2 runs on 2000-01-01" in mocks.page.read_text()


def test_every_section_is_written_and_writing_again_changes_nothing(mocks):
    page.write(results_of(*SECTIONS), mocks.docs)
    once = mocks.page.read_text()
    page.write(results_of(*SECTIONS), mocks.docs)
    assert mocks.page.read_text() == once
    assert once.count("From 2 runs on 2000-01-01") == len(SECTIONS)
    assert "not measured" not in once
    assert set(re.findall(r"\((hop-\w+\.svg)\)", once)) == {path.name for path in mocks.docs.glob("*.svg")}


def test_a_plot_has_a_line_for_each_peer_that_was_measured(mocks):
    results = results_of("messages")
    for run in results.runs:
        del run["NVSHMEM, hop"]
        run["Open MPI, GPU hop"] = dict.fromkeys(run["Open MPI, GPU hop"], 40)
    page.write(results, mocks.docs)
    svg = ElementTree.parse(mocks.docs / "hop-gpu.svg")
    words = {text.text for text in svg.iterfind("{*}text")}
    assert {"streamwire", "Open MPI", "256 MiB"} <= words
    assert "NVSHMEM" not in words
    *_, slow, ours = (float(re.split("[, ]", line.get("points"))[1]) for line in svg.iterfind("{*}polyline"))
    assert slow < ours


def test_text_from_the_machine_stays_text(mocks):
    name = "<b>*A*</b> & [x](y)\n<!-- end: messages -->"
    for _ in range(2):
        page.write(results_of("messages", gpu=name), mocks.docs)
    assert r"&lt;b&gt;\*A\*&lt;/b&gt; &amp; \[x\](y)" in mocks.page.read_text()
    texts = ElementTree.parse(mocks.docs / "hop-gpu.svg").iterfind("{*}text")
    assert any(text.text.startswith(name.replace("\n", " ")) for text in texts)


@pytest.mark.parametrize(
    "marker", ["", "<!-- end: tcp --><!-- end: tcp -->", "<!-- end: x --><!-- end: tcp -->"]
)
def test_markers_out_of_order_leave_everything_as_it_was(mocks, marker):
    broken = mocks.page.read_text().replace("<!-- end: tcp -->", marker)
    mocks.page.write_text(broken)
    with pytest.raises(Error, match="measure: tcp"):
        page.write(results_of(*SECTIONS), mocks.docs)
    assert mocks.page.read_text() == broken
    assert list(mocks.docs.iterdir()) == [mocks.page]


@pytest.mark.parametrize(
    "text",
    ["", "[]", "{}", '{"date": "", "machine": {"cpu": ""}, "versions": {}, "runs": [{"a": {"b": "c"}}]}'],
)
def test_a_file_that_is_not_results_gets_a_clear_error(mocks, text):
    before = mocks.page.read_text()
    (mocks.folder / "bad.json").write_text(text)
    status, printed = mocks.run("--write", mocks.folder / "bad.json")
    assert (status, mocks.page.read_text()) == (2, before)
    assert "bad.json is not a results file" in printed
