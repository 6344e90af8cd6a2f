"""The table and the chart, from speed.py's results.

python benchmarks/report.py results.json [chart.svg]
"""

import json
import sys
from pathlib import Path
from statistics import mean, median
from typing import Any

from workloads import SHORT, WORKLOADS

TOOLS = {"zeroloop": "zeroloop", "trainer": "Trainer", "trl": "TRL + Liger", "unsloth": "Unsloth", "fp32": "In fp32"}
Results = list[dict[str, Any]]


def name_of(result: dict[str, Any]) -> str:
    return ", ".join(filter(None, (TOOLS[result["tool"]], result["label"])))


def entries(results: Results, workload: str) -> Results:
    found = [result for result in results if result["workload"] == workload]
    return sorted(found, key=lambda result: (list(TOOLS).index(result["tool"]), -median(result.get("speeds") or [0])))


def table(results: Results) -> str:
    lines = [
        "| | Tool | Tokens a second | Spread | Peak GiB | MFU | Start-up, s | Loss |",
        "|---|---" + "|--:" * 6 + "|",
    ]
    ceiling = max((result.get("peak_flops", 0) for result in results), default=0)
    for name, workload in WORKLOADS.items():
        found = entries(results, name)
        work = next((result["flops_a_token"] for result in found if "flops_a_token" in result), None)
        last = workload.fresh_steps
        for result in found:
            if "failure" in result:
                lines.append(f"| {name} | {name_of(result)} | failed | | | | | |")
                continue
            speeds, loss = result["speeds"], mean(result["losses"][last - workload.window : last])
            speed = median(speeds)
            cells = [name, name_of(result), f"{round(speed, -1):,.0f}", f"{(max(speeds) - min(speeds)) / speed:.0%}"]
            cells += [f"{result['peak_gib']:.1f}", f"{speed * work / ceiling:.0%}" if work else ""]
            lines.append(f"| {' | '.join([*cells, format(result['start_up'], '.0f'), f'{loss:.2f}'])} |")
    whole = [f"{name_of(each)}: {each['process']:.1f} s" for each in entries(results, SHORT) if "failure" not in each]
    lines += ["", f"A on 200 rows, whole process. {'; '.join(whole)}."] * bool(whole)
    return "\n".join([*lines, "", f"MFU is against {ceiling / 1e12:.0f} TFLOP/s, this GPU's measured rate."])


def chart(results: Results, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    shown = {name: [each for each in entries(results, name) if "failure" not in each] for name in WORKLOADS}
    shown = {name: found for name, found in shown.items() if found}
    heights = [len(found) for found in shown.values()]
    size = 8, 0.22 * sum(heights) + 0.35 * len(heights)
    figure, axes = plt.subplots(len(shown), figsize=size, height_ratios=heights, layout="constrained", squeeze=False)
    for (axis,), (name, found) in zip(axes, shown.items(), strict=True):
        colours = ["#1f6feb" if each["tool"] == "zeroloop" else "#aab2bd" for each in found]
        bars = axis.barh([name_of(each) for each in found], [median(each["speeds"]) for each in found], color=colours)
        axis.bar_label(bars, fmt=lambda speed: f"{round(speed, -1):,.0f}", padding=3)
        axis.set_title(f"{name}: {WORKLOADS[name].title} (tokens a second)", loc="left", fontweight="bold")
        axis.invert_yaxis()
        axis.set_xticks([])
        axis.margins(x=0.1)
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    loaded = json.loads(Path(sys.argv[1]).read_text())
    print(table(loaded))
    if sys.argv[2:]:
        chart(loaded, Path(sys.argv[2]))
