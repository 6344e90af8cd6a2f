#!/usr/bin/env bash
# bash launch.sh start [recipe.yaml] [--setting value ...]   train; with no arguments, the quick start
#                resume [DIR]            continue with the saved settings; safe at boot, or at any other time
#                stop [DIR]              save at the end of the step, and end every rank; --now does not save
#                status [DIR]            step, loss, speed, time left, last checkpoint and nodes
#                logs [DIR]              follow the output
#                nsys [recipe.yaml] ...  profile five steps under Nsight Systems, without touching any run
#                prefetch [recipe.yaml]  download the model and data; needs no torch
#                setup [COMMAND]         only install what a command needs, and print the Python that has it
#                test [--all] [pytest's arguments]
#
# DIR is a run's output_dir. The default is the latest run that began training from this folder.
# start and resume also take --detach, --num_gpus N, --hostfile FILE, --master_addr A and --master_port P.
# Without ssh, set MASTER_ADDR, MASTER_PORT, NNODES, NODE_RANK and NPROC_PER_NODE, and start on each node.
#
# It uses the active Python (or $PYTHON) if that has the packages. If not, in a checkout, it makes .venv beside this file.
# With that environment active, `zeroloop` has the other commands: generate, export, evaluate, doctor, plan and init.
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd -P)
command=${1:-help}

# Prints the comment at the top of this file.
usage() {
    sed -n '2,/^set /s/^# \{0,1\}//p' "${BASH_SOURCE[0]}"
}

fail() {
    echo "error: $1" >&2
    exit 2
}

# 1. Check the command, and choose whose packages it needs.
case $command in
    start | resume | stop | status | logs | prefetch | test)
        install_for=$command
        ;;
    setup)
        install_for=${2:-start}
        ;;
    nsys)
        command -v nsys >/dev/null || fail "nsys is not on PATH. Install Nsight Systems, or use start --profile."
        install_for=start
        ;;
    help | -h | --help)
        usage
        exit
        ;;
    *)
        usage >&2
        # Only a plain word is quoted, since a misplaced argument may hold a token.
        [[ $command =~ ^[[:alnum:]./_-]{1,20}$ ]] || command="like that"
        fail "There is no command named $command. Give one of those above."
        ;;
esac
shift

# 2. Find a Python that has those packages, installing them if none has.
python=${PYTHON:-$(command -v python3 || echo python)}
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    fail "zeroloop needs Python 3.10 or later, which $python is not. Name one: PYTHON=/path/to/python bash launch.sh $command"

# In a checkout, the zeroloop package is beside this file. Beside copies of the root files, pip has installed it.
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
"$python" -c 'import zeroloop.tools.launch' 2>/dev/null ||
    fail "$python has no zeroloop. Activate the Python that has it, or install it: pip install /path/to/its/checkout"
python=$("$python" -m zeroloop.tools.launch.install "$root" "$install_for")

# 3. Run the command. zeroloop/tools/launch/__init__.py has a map of the supervisor.
case $command in
    setup)
        echo "$python"
        ;;
    nsys)
        mkdir -p profiles
        export ZEROLOOP_NSYS=1  # turns torch.profiler off, since only one profiler can trace the GPU
        exec nsys profile --trace cuda,nvtx --sample none --cpuctxsw none --output "profiles/$(date +%Y%m%d-%H%M%S)" \
            "$python" -m zeroloop.tools.launch "$root" start "$@" --profile
        ;;
    prefetch)
        exec "$python" -m zeroloop.tools.prefetch "$@"
        ;;
    test)
        [ -d "$root/tests" ] || fail "$root has no tests. Run them in zeroloop's checkout."
        cd "$root"
        # One pytest worker for each core, but at least 2 and at most 4.
        workers=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
        if ((workers < 2)); then workers=2; fi
        if ((workers > 4)); then workers=4; fi
        if [ "${1:-}" = --all ]; then
            exec "$python" -m pytest -n "$workers" "${@:2}"
        fi
        exec "$python" -m pytest -n "$workers" -m "not slow" "$@"
        ;;
    *)
        exec "$python" -m zeroloop.tools.launch "$root" "$command" "$@"
        ;;
esac
