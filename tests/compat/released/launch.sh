#!/usr/bin/env bash
# bash launch.sh start [recipe.yaml] [--setting value ...]   train; with no arguments, the quick start
#                resume [DIR]            continue with the saved settings; safe at boot, or at any other time
#                stop [DIR]              save at the next step, and end every rank
#                status [DIR]            step, loss, speed, time left, last checkpoint and nodes
#                logs [DIR]              follow the output
#                nsys [recipe.yaml] ...  five steps under Nsight Systems, which touch no run
#                prefetch [recipe.yaml]  fetch the model and data; needs no torch
#                setup [COMMAND]         only install what a command needs, and print the Python that has it
#                test [--all] [pytest's arguments]
#
# DIR is a run's output_dir. Without it, the latest run started from this folder is meant.
# start and resume also take --detach, --num_gpus N, --hostfile FILE, --master_addr A and --master_port P.
# Without ssh, set MASTER_ADDR, MASTER_PORT, NNODES, NODE_RANK and NPROC_PER_NODE, and start on each node.
#
# It uses the active Python (or $PYTHON) if that has the packages. If not, in a checkout, it makes .venv beside this file.
# With that environment active, `zeroloop` has the other commands: generate, export, evaluate, doctor, plan and init.
set -euo pipefail

here=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd -P)
usage() { sed -n '2,/^set /s/^# \{0,1\}//p' "${BASH_SOURCE[0]}"; }
refuse() { echo "error: $1" >&2; exit 2; }

case ${1:-help} in
    start | resume | stop | status | logs | prefetch | setup | test) ;;
    nsys) command -v nsys >/dev/null || refuse "nsys is not on PATH. Install Nsight Systems, or use start --profile." ;;
    help | -h | --help) usage; exit ;;
    *) usage >&2; refuse "There is no command named $1. Give one of those above." ;;
esac

python=${PYTHON:-$(command -v python3 || echo python)}
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    refuse "zeroloop needs Python 3.10 or later, which $python is not. Name one: PYTHON=/path/to/python bash launch.sh $1"

# In a checkout zeroloop lies beside this file, and beside copies of the root files it is installed.
export PYTHONPATH=$here${PYTHONPATH:+:$PYTHONPATH}
"$python" -c 'import zeroloop.tools.launch' 2>/dev/null ||
    refuse "$python has no zeroloop. Activate the Python that has it, or install it: pip install /path/to/its/checkout"
if [ "$1" = setup ]; then purpose=${2:-start}; elif [ "$1" = nsys ]; then purpose=start; else purpose=$1; fi
python=$("$python" -m zeroloop.tools.launch.install "$here" "$purpose")

case $1 in
    setup) echo "$python" ;;
    nsys)
        mkdir -p profiles
        export ZEROLOOP_NSYS=1  # torch.profiler stands aside, since only one of the two can watch the GPU
        exec nsys profile --trace cuda,nvtx --sample none --cpuctxsw none --output "profiles/$(date +%Y%m%d-%H%M%S)" \
            "$python" -m zeroloop.tools.launch "$here" start "${@:2}" --profile
        ;;
    prefetch) exec "$python" -m zeroloop.tools.prefetch "${@:2}" ;;
    test)
        [ -d "$here/tests" ] || refuse "$here has no tests. Run them in zeroloop's checkout."
        cd "$here"
        cores=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
        if [ "${2:-}" = --all ]; then rest=("${@:3}"); else rest=(-m "not slow" "${@:2}"); fi
        exec "$python" -m pytest -n $((cores < 2 ? 2 : cores > 4 ? 4 : cores)) ${rest[@]+"${rest[@]}"}
        ;;
    *) exec "$python" -m zeroloop.tools.launch "$here" "$@" ;;
esac
