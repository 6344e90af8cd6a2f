"""Print speed.py's results as a Markdown table, and draw them as a chart.

python benchmarks/report.py results.json [chart.svg]
"""

import argparse
import json
from pathlib import Path
from statistics import mean, median
from typing import TypedDict

from workloads import SHORT, SHORT_ROWS, WORKLOADS, Workload

TOOLS = {"zeroloop": "zeroloop", "trainer": "Trainer", "trl": "TRL + Liger", "unsloth": "Unsloth", "fp32": "In fp32"}
ZEROLOOP_COLOUR = "#1f6feb"
PEER_COLOUR = "#aab2bd"


class Result(TypedDict, total=False):
    """One entry of results.json."""

    workload: str
    tool: str
    label: str
    failure: str  # the end of its output. A failed entry has none of the keys below.
    speeds: list[float]  # real tokens a second, in each timed window
    losses: list[float]  # of every step
    peak_gib: float  # allocated by torch
    reserved_gib: float
    start_up: float  # seconds from the end of the imports to the end of the first step
    process: float  # seconds that the whole process ran
    summary: list[str]  # what train.py printed about its memory plan and its fast paths
    # Only zeroloop's entries have the rest.
    flops_a_token: float  # that the model needs; recomputation does not count
    peak_flops: float  # the GPU's FLOP/s on a large matmul
    profile: list[tuple[float, float, str]]  # each kernel's milliseconds a step, calls a step and name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, nargs="?")
    args = parser.parse_args()
    results = json.loads(args.results.read_text())
    print(table(results))
    if args.chart:
        draw_chart(results, args.chart)


def display_name(result: Result) -> str:
    tool = TOOLS[result["tool"]]
    return f"{tool}, {result['label']}" if result["label"] else tool


def speed_of(result: Result) -> float:
    return median(result.get("speeds") or [0])


def format_speed(speed: float) -> str:
    return f"{round(speed, -1):,.0f}"


def results_of(results: list[Result], workload_name: str) -> list[Result]:
    """By tool, and each tool's fastest first."""
    selected = [result for result in results if result["workload"] == workload_name]
    return sorted(selected, key=lambda result: (list(TOOLS).index(result["tool"]), -speed_of(result)))


def succeeded(results: list[Result]) -> list[Result]:
    return [result for result in results if "failure" not in result]


def table(results: list[Result]) -> str:
    lines = [
        "| | Tool | Tokens a second | Spread | Peak GiB | MFU | Start-up, s | Loss |",
        "|---|---|--:|--:|--:|--:|--:|--:|",
    ]
    peak_flops = max((result.get("peak_flops", 0) for result in results), default=0)
    for name, workload in WORKLOADS.items():
        workload_results = results_of(results, name)
        flops_counts = [result["flops_a_token"] for result in workload_results if "flops_a_token" in result]
        for result in workload_results:
            if "failure" in result:
                lines.append(f"| {name} | {display_name(result)} | failed | | | | | |")
                continue
            speed = speed_of(result)
            spread = (max(result["speeds"]) - min(result["speeds"])) / speed
            cells = [
                name,
                display_name(result),
                format_speed(speed),
                f"{spread:.0%}",
                f"{result['peak_gib']:.1f}",
                f"{speed * flops_counts[0] / peak_flops:.0%}" if flops_counts else "",
                f"{result['start_up']:.0f}",
                f"{comparable_loss(result, workload):.2f}",
            ]
            lines.append(f"| {' | '.join(cells)} |")

    short_results = succeeded(results_of(results, SHORT))
    if short_results:
        times = "; ".join(f"{display_name(result)}: {result['process']:.1f} s" for result in short_results)
        lines += ["", f"A on {SHORT_ROWS} rows, whole process. {times}."]
    lines += ["", f"MFU is against {peak_flops / 1e12:.0f} TFLOP/s, this GPU's measured rate."]
    return "\n".join(lines)


def comparable_loss(result: Result, workload: Workload) -> float:
    """The mean over the last window of steps in which the peers still get the same rows as zeroloop."""
    end = workload.distinct_steps
    return mean(result["losses"][end - workload.window_steps : end])


def draw_chart(results: list[Result], path: Path) -> None:
    """A panel for each workload, with a bar for each entry."""
    import matplotlib.pyplot as plt

    panels = {}
    for name in WORKLOADS:
        if workload_results := succeeded(results_of(results, name)):
            panels[name] = workload_results
    bar_counts = [len(workload_results) for workload_results in panels.values()]
    height_inches = 0.22 * sum(bar_counts) + 0.35 * len(panels)

    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure, axes = plt.subplots(
        len(panels), figsize=(8, height_inches), height_ratios=bar_counts, layout="constrained", squeeze=False
    )
    for axis, (name, workload_results) in zip(axes[:, 0], panels.items(), strict=True):
        bars = axis.barh(
            [display_name(result) for result in workload_results],
            [speed_of(result) for result in workload_results],
            color=[ZEROLOOP_COLOUR if result["tool"] == "zeroloop" else PEER_COLOUR for result in workload_results],
        )
        axis.bar_label(bars, fmt=format_speed, padding=3)
        axis.set_title(f"{name}: {WORKLOADS[name].title} (tokens a second)", loc="left", fontweight="bold")
        axis.invert_yaxis()
        axis.set_xticks([])
        axis.margins(x=0.1)
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
