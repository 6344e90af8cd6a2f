"""srun, mpirun and the sbatch example: with their variables and signals, and with the real ones where installed."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from support.harness import final_weights
from support.launch import ROOT, Project, wait_for
from support.runs import Job, at_step

from zeroloop.distributed.schedulers import adopt_scheduler_variables, first_host

SBATCH = ROOT / "examples" / "slurm" / "train.sbatch"
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
BATCH_SCRIPT = {
    "SLURM_JOB_ID": "7",
    "SLURM_NTASKS": "5",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
}
STEP = BATCH_SCRIPT | {
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
    "SLURM_STEP_NODELIST": "gpu[07-08],big",
    "SLURM_STEP_ID": "0",
}


def open_mpi(rank, size, local_rank, local_size):
    values = {"RANK": rank, "SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_SIZE": local_size}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()}


def adopted(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", dict(variables))
    adopt_scheduler_variables()
    return [os.environ.get(name) for name in RANK_VARIABLES]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (STEP | {"SLURM_NODEID": "1", "SLURM_LOCALID": "1", "SLURM_PROCID": "4"}, ["3", "1", "5", "2", "gpu07"]),
        (STEP | {"SLURM_NODEID": "2", "MASTER_ADDR": "mine"}, ["4", "0", "5", "1", "mine"]),
        (open_mpi(1, 2, 1, 2), ["1", "1", "2", "2", "127.0.0.1"]),
        (open_mpi(3, 4, 1, 2), ["3", "1", "4", "2", None]),
        (STEP | open_mpi(3, 4, 1, 2) | {"SLURM_JOB_NODELIST": "gpu[06-08]"}, ["3", "1", "4", "2", "gpu06"]),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}, [*"1122", "127.0.0.1"]),
        (BATCH_SCRIPT, [None] * 5),
        (STEP | {"SLURM_PTY_PORT": "1"}, [None] * 5),
        (STEP | {"RANK": "9"}, ["9", None, None, None, None]),  # srun torchrun
    ],
)
def test_a_tasks_place(monkeypatch, variables, expected):
    assert adopted(monkeypatch, variables)[:5] == expected


def test_a_jobs_tasks_share_a_port_that_the_next_job_does_not(monkeypatch):
    ports = [adopted(monkeypatch, STEP | changes)[5] for changes in ({}, {"SLURM_NODEID": "1"}, {"SLURM_JOB_ID": "8"})]
    assert ports[0] == ports[1] != ports[2]


@pytest.mark.parametrize(("nodes", "first"), [("a,b", "a"), ("a[3,5-7]-ib,b", "a3-ib"), ("r[1-2]n[08-09]", "r1n08")])
def test_the_first_host_of_a_node_list(nodes, first):
    assert first_host(nodes) == first


def test_slurms_tasks_save_on_sigusr1_and_mpiruns_ranks_finish_that_run(tmp_path, models):
    def started_by(variables):
        def hook(rank):
            for name in RANK_VARIABLES[:-1]:  # the harness's port is known to be free
                os.environ.pop(name, None)
            os.environ.update(variables(rank))

        return hook

    srun = started_by(lambda rank: STEP | {"SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_LOCALID": str(rank)})
    mpirun = started_by(lambda rank: open_mpi(rank, 2, rank, 2))
    job = Job(tmp_path / "job", models(), max_steps=3)
    output = job.run(srun, at_step(2, lambda run: signal.raise_signal(signal.SIGUSR1), ranks=[1]), ranks=2)
    assert output.count("2 x CPU") == 1
    assert job.checkpoints() == [2]
    assert job.run(mpirun, ranks=2).count("2 x CPU") == 1

    alone = Job(tmp_path / "alone", models(), max_steps=3)
    alone.run()
    torch.testing.assert_close(final_weights(job.out), final_weights(alone.out))


@pytest.fixture
def project(tmp_path):
    """Its train.py is the stand-in, which first translates the variables as the real one does."""
    project = Project(tmp_path / "project")
    script = project.folder / "train.py"
    adopt = "from zeroloop.distributed.schedulers import adopt_scheduler_variables; adopt_scheduler_variables()\n"
    script.write_text(adopt + script.read_text())
    yield project
    project.kill_everything()


@pytest.fixture
def batch_job(project):
    """Runs the sbatch example with shell scripts in the place of Slurm's commands."""
    step = "SLURM_STEP_TASKS_PER_NODE=1 SLURM_NODEID=0 SLURM_LOCALID=0"
    project.program("srun", f'echo $$ >task.pid; shift 2; exec env {step} "$@"')
    project.program("scancel", 'test "$*" = "--signal=USR1 7" && kill -USR1 "$(cat task.pid)"')
    project.program("scontrol", 'echo "scontrol $*"')
    project.program("squeue", 'echo "$REASON"')
    return lambda *arguments, **variables: project.run("bash", SBATCH, *arguments, SLURM_JOB_ID=7, **variables)


def test_the_sbatch_example_saves_and_requeues_until_the_run_is_finished(project, batch_job):
    warned = batch_job("--gate=gate").shows("step 2 on")
    warned.process.send_signal(signal.SIGUSR1)
    assert warned.ends().endswith("scontrol requeue 7\n")
    assert "Stopped at step 3." in warned.output
    assert batch_job("--gate=gate").ends() == "step 4 on rank 0\nstep 5 on rank 0\n"


def test_the_sbatch_example_ends_for_good_when_the_user_stops_the_run(project, batch_job):
    job = batch_job("--gate=gate").shows("step 2 on")
    (project.folder / "out/stop").touch()  # as `launch.sh stop` does
    assert job.ends().endswith("Stopped at step 3.\n")


@pytest.mark.parametrize(("reason", "is_requeued"), [("TimeLimit", True), ("None", False)])
def test_the_sbatch_example_tells_the_time_limit_from_scancel(batch_job, reason, is_requeued):
    job = batch_job("--gate=gate", REASON=reason).shows("step 2 on")
    os.killpg(job.process.pid, signal.SIGTERM)
    assert "Stopped at step 3." in job.ends()
    assert ("requeue" in job.output) == is_requeued


def test_the_sbatch_example_gives_up_on_a_user_error_and_on_crashes_without_progress(project, batch_job):
    assert "requeue" not in batch_job("--faults=refuse@0").ends(2)
    (project.folder / "runs/slurm/7.history").write_text("checkpoint-1\n" * 4)
    assert "requeue" in batch_job("--faults=,crash@0").ends()
    assert "saved nothing new" in batch_job("--faults=,,crash@0").ends(1)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ompi_info"), reason="needs Open MPI")
def test_a_real_mpirun(project):
    options = ("--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo")
    project.run("mpirun", *options, "-n", 2, sys.executable, "train.py").ends()
    places = [[start["environment"][name] for name in RANK_VARIABLES] for start in project.starts()]
    port = places[0][-1]
    assert sorted(places) == [[rank, rank, "2", "2", "127.0.0.1", port] for rank in "01"]


# Slurm's daemons get namespaces of their own: they see only loopback, and end with the shell that started them.
NAMESPACES = ("unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc")
SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MpiDefault=none
NodeName=localhost CPUs=2 State=IDLE
PartitionName=all Nodes=ALL Default=YES
"""
START_SLURM = """
set -e
hostname localhost
ip link set lo up
ip address add 192.0.2.1/32 dev lo  # Slurm resolves no name on a machine that has only 127.0.0.1
cd "$(dirname "$SLURM_CONF")"
mungekey --keyfile munge.key
munged --force --key-file "$PWD/munge.key" --socket "$PWD/munge.socket" --pid-file "$PWD/munge.pid" \
    --log-file "$PWD/munge.log" --seed-file "$PWD/munge.seed"
slurmctld -D >slurmctld.log 2>&1 &
slurmd -D >slurmd.log 2>&1 &
cd - >/dev/null
until [ "$(sinfo --noheader --format=%t 2>/dev/null)" = idle ]; do sleep 0.2; done
"""


@pytest.mark.slow
def test_the_sbatch_example_on_a_real_slurm(project, tmp_path_factory):
    has_programs = all(shutil.which(name) for name in ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "ip"))
    if not has_programs or subprocess.run([*NAMESPACES, "true"], capture_output=True).returncode:
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
    (project.folder / "job.sbatch").write_text(SBATCH.read_text().replace("#SBATCH --gpus-per-node=8\n", ""))
    script = """
        sbatch --nodes=1 --ntasks-per-node=2 --cpus-per-task=1 --output=job.log job.sbatch --gate=gate --seconds=0.1
        until grep -qs 'step 2 on' job.log; do sleep 0.1; done
        scancel --batch --signal=USR1 1  # what --signal=B:USR1 sends before the time limit
        until grep -q requeued job.log; do sleep 0.1; done
        touch gate
        while [ -n "$(squeue --noheader)" ]; do sleep 0.2; done
        scontrol show job 1
    """
    output = project.run(*NAMESPACES, "bash", "-c", START_SLURM + script, SLURM_CONF=folder / "slurm.conf").ends()
    assert "JobState=COMPLETED" in output
    assert "Restarts=1" in output
    log = (project.folder / "job.log").read_text()
    assert log.index("Stopped at step 3.") < log.index("requeued") < log.index("step 4 on")
    places = [(start["rank"], start["environment"]["WORLD_SIZE"]) for start in project.starts()]
    assert sorted(places) == [(0, "2"), (0, "2"), (1, "2"), (1, "2")]
    wait_for(lambda: not project.processes())
