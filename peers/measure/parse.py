"""Reads figures from what each program prints. Times come out in µs."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

from . import Failed

NUMBER = r"(-?\d+(?:\.\d+)?)"


@dataclass
class Reading:
    figures: dict[str, float]
    # Those of a solver's fields, which must be the same for every library.
    checksums: frozenset[str] = frozenset()


def bench(text: str) -> Reading:
    """Read the document of `streamwire bench --json`, past any warnings that UCX has printed round it."""
    start = re.search(r"^\{", text, re.MULTILINE)
    if not start:
        return Reading({})
    try:
        report = json.JSONDecoder().raw_decode(text, start.start())[0]
        if report["memory"] == "cuda" and not report["mps"]:
            raise Failed("its ranks were not under MPS")
        figures = {name: float(value) for name, value in bench_figures(report).items()}
    except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        raise Failed(f"its JSON is not as expected ({error!r})") from None
    if not all(map(math.isfinite, figures.values())):
        raise Failed("one of its figures is not a number")
    return Reading(figures, frozenset([report["checksum"]] if "checksum" in report else []))


def bench_figures(report: dict[str, Any]) -> dict[str, Any]:
    rows = report.get("results", [])
    match report["benchmark"]:
        case "latency":
            return {f"plain {row['bytes']}": row["hop_us"] for row in rows}
        case "rate":
            return {f"rate {row['bytes']}": 1e6 / row["messages_per_s"] for row in rows}
        case "matching":
            return {
                f"{row['waiting']} {'any' if row['any_source'] else 'named'} {row['depth']}": row[
                    "us_per_message"
                ]
                for row in rows
            }
        case "tune":
            return {
                f"{row['setting']} {times['bytes']} {side}": time
                for row in rows
                for times in row["times"]
                for side, time in enumerate(times["hop_us"])
            }
        case "allreduce":
            return {f"sum {row['bytes']}": row["us_per_sum"] for row in rows}
        case "host-task":
            return {
                f"{row['call']} {'graph' if row['graph'] else 'stream'}": row["us_per_round"] for row in rows
            }
        case "faces":
            return {f"{way} {row['axis']}": row[f"{way}_us"] for row in rows for way in ("layout", "packed")}
        case "scatter":
            return {name: report[f"{name}_ms"] * 1000 for name in ("put", "host", "copy")}
        case "jacobi":
            return {"iteration": report["us_per_iteration"]}
    return {name.removesuffix("_us"): value for name, value in report.items() if name.endswith("_us")}


def hops(text: str) -> Reading:
    lines = re.findall(rf"^(\w+), (\d+) B: {NUMBER} us/hop$", text, re.MULTILINE)
    return Reading({f"{way} {size}": float(time) for way, size, time in lines})


def messages(text: str) -> Reading:
    lines = re.findall(rf"^([\w ]+): {NUMBER} us/message$", text, re.MULTILINE)
    return Reading({name: float(time) for name, time in lines})


def python_hops(text: str) -> Reading:
    figures = {row: float(time) for row, time in re.findall(rf"(\w+) +{NUMBER} µs/hop", text)}
    launches = re.findall(rf"(\w+) +[\d.]+ µs/hop.* {NUMBER} host µs/launch", text)
    return Reading(figures | {f"{row} launch": float(time) for row, time in launches})


def solver(text: str) -> Reading:
    lines = re.findall(rf"(\w+): {NUMBER} us per iteration \(checksum (\w+)\)", text)
    return Reading({way: float(time) for way, time, _ in lines}, frozenset(line[2] for line in lines))


def partitions(text: str) -> Reading:
    return named(text, "# us after the last, # us/round, # us/pready", ["tail", "round", "pready"])


def overlap(text: str) -> Reading:
    return named(text, "# ms alone, # ms beside puts", ["alone", "beside"], scale=1000)


def startup(text: str) -> Reading:
    """Read ms and KiB."""
    return named(text, "init: # ms of CPU, # KiB of heap; peers: # KiB", ["cpu", "heap", "peers"])


def rest(text: str) -> Reading:
    """Read percentages."""
    return named(text, "of a core: #% in recv, #% in a round", ["recv", "round"])


def named(text: str, line: str, names: list[str], scale: float = 1) -> Reading:
    found = re.search(line.replace("#", NUMBER), text)
    values = [float(value) * scale for value in found.groups()] if found else []
    return Reading(dict(zip(names, values, strict=False)))
