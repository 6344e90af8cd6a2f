"""What `zeroloop plan` says of each workload from its config alone, beside the peak that speed.py measured.

python benchmarks/planned.py results.json
"""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

from report import name_of
from workloads import LONG_ANSWER, SHAPES, WORKLOADS, as_flags, zeroloop_settings

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from zeroloop.tools import plan

H200_GIB = 139.8


def planned_gib(name: str, label: str) -> float:
    workload = WORKLOADS[name]
    (entry,) = (each for each in workload.entries if (each.tool, each.label) == ("zeroloop", label))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as output:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[workload.shape]))
        settings = zeroloop_settings(workload, folder, "unread") | entry.options | {"gpu_memory_gib": H200_GIB}
        del settings["dataset"]
        plan.main(as_flags(settings | ({"trained_tokens": LONG_ANSWER} if workload.long else {})))
    return next(float(line.split()[1]) for line in output.getvalue().splitlines() if line.startswith("zero1 "))


if __name__ == "__main__":
    print("| | Run | Planned GiB | Measured | Error |\n|---|---|--:|--:|--:|")
    for result in sorted(json.loads(Path(sys.argv[1]).read_text()), key=lambda result: result["workload"]):
        if result["tool"] == "zeroloop" and result["workload"] in WORKLOADS and "failure" not in result:
            planned, peak = planned_gib(result["workload"], result["label"]), result["peak_gib"]
            print(f"| {result['workload']} | {name_of(result)} | {planned} | {peak:.1f} | {planned / peak - 1:+.0%} |")
