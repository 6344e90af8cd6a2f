#!/usr/bin/env bash
# sbatch examples/slurm/train.sbatch recipe.yaml [--setting value ...]
#
# Submit it from the folder of train.py, with the Python environment active. Before its time is up, the job saves and
# requeues itself, until the run is finished. `bash launch.sh stop OUTPUT_DIR` saves and ends it for good.
#
# One task for each GPU. Every task must see all of its node's GPUs, so do not use --gpus-per-task.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#
# Slurm sends SIGUSR1 this many seconds before the limit. Allow time for one step and one save.
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --job-name=zeroloop
set -uo pipefail

max_starts_without_progress=5
mkdir -p runs/slurm
history=runs/slurm/$SLURM_JOB_ID.history  # a line for each start: the checkpoint at which it ended
export ZEROLOOP_STATUS=$PWD/runs/slurm/$SLURM_JOB_ID.json  # the run reports here how it ended
rm -f "$ZEROLOOP_STATUS"
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}
export TORCH_CPP_LOG_LEVEL=${TORCH_CPP_LOG_LEVEL:-ERROR}  # if a rank is killed, the others warn with pages of C++ frames

# Prints a text field of the run's status.
status() {
    sed -n "s/^ *\"$1\": \"\(.*\)\",*$/\1/p" "$ZEROLOOP_STATUS" 2>/dev/null
}

# Pass SIGUSR1 on to the ranks, which save after the current step and exit. They get SIGTERM from Slurm itself.
warned=false
terminated=false
trap 'warned=true; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
trap 'terminated=true' TERM

# The same command starts the run and resumes it. It runs in the background, or bash would put off the traps.
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "${PYTHON:-python}" -u train.py "$@" &
step=$!
while true; do
    wait "$step"  # a signal interrupts it
    exit_status=$?
    kill -0 "$step" 2>/dev/null || break
done

case $(status state) in
    finished) exit 0 ;;
    refused) exit 2 ;;
    "out of memory") exit 3 ;;
    stopped) $warned || $terminated || exit 0 ;;  # unless Slurm stopped it, the user did, or it was a dry run
    "") ((exit_status > 128)) || exit "$exit_status" ;;  # a preview, or train.py did not load; unless a signal ended it
esac

# SIGTERM comes from scancel or a preemption, which Slurm deals with, or at the time limit if the warning came too late.
if $terminated && [ "$(squeue --noheader --states=all --job "$SLURM_JOB_ID" --format=%r)" != TimeLimit ]; then
    exit 0
fi

checkpoint=$(status last_checkpoint)
checkpoint=${checkpoint:-$(tail -n 1 "$history" 2>/dev/null)}  # it ended before it had loaded one
echo "${checkpoint:-none}" >>"$history"
if (($(grep -cxF "${checkpoint:-none}" "$history") > max_starts_without_progress)); then
    echo "error: $max_starts_without_progress restarts in a row saved nothing new. Fix the cause, and submit it again." >&2
    exit 1
fi
echo "The run is not finished, so job $SLURM_JOB_ID is requeued."
scontrol requeue "$SLURM_JOB_ID"
