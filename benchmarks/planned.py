"""The peak memory that `zeroloop plan` estimates from each workload's config, beside the one that speed.py measured.

python benchmarks/planned.py results.json
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

from report import display_name, succeeded
from workloads import LONG_CHAT_TARGET_TOKENS, WORKLOADS, Workload, as_flags

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from zeroloop.tools import cli

H200_GIB = 139.8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    results = succeeded(json.loads(parser.parse_args().results.read_text()))

    print("| | Run | Planned GiB | Measured | Error |")
    print("|---|---|--:|--:|--:|")
    for result in sorted(results, key=lambda result: result["workload"]):
        name = result["workload"]
        if result["tool"] != "zeroloop" or name not in WORKLOADS:
            continue
        planned = planned_gib(WORKLOADS[name], result["label"])
        measured = result["peak_gib"]  # 0 on a CPU
        error = f"{planned / measured - 1:+.0%}" if measured else ""
        print(f"| {name} | {display_name(result)} | {planned} | {measured:.1f} | {error} |")


def planned_gib(workload: Workload, label: str) -> float:
    (entry,) = [entry for entry in workload.entries if entry.tool == "zeroloop" and entry.label == label]
    with tempfile.TemporaryDirectory() as model_folder, contextlib.redirect_stdout(io.StringIO()) as output:
        Path(model_folder, "config.json").write_text(json.dumps(workload.model_config))
        settings = workload.zeroloop_settings(model_folder, dataset="") | entry.options
        del settings["dataset"]  # the plan reads no data
        ds_config_name = Path(settings.pop("deepspeed", "zero1.json")).stem
        settings["gpu_memory_gib"] = H200_GIB
        if workload.rows == "long_chat":
            settings["trained_tokens"] = LONG_CHAT_TARGET_TOKENS
        cli.main(["plan", *as_flags(settings)])
    # The plan's table has a line for each file in ds_configs/, which starts with its name and its peak.
    line = next(line for line in output.getvalue().splitlines() if line.startswith(f"{ds_config_name} "))
    return float(line.split()[1])


if __name__ == "__main__":
    main()
