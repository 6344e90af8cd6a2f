"""launch.sh on one node, mostly against a stand-in for train.py."""

import itertools
import json
import os
import shutil
import signal
import socket
import sys

import pytest
from support.launch import ROOT, Project, is_alive, wait_for

from zeroloop.tools.launch.gpus import visible_gpus
from zeroloop.tools.launch.outcome import hang_timeout

TOKEN = "hf_" + "a1B2" * 9
NVIDIA_SMI_WITH_TWO_GPUS = 'echo "GPU 0: A (UUID: GPU-aaaa)"; echo "GPU 1: A (UUID: GPU-bbbb)"'
# Unsets what hides the GPUs from the tests.
WITH_GPUS = {"DS_ACCELERATOR": None, "CUDA_VISIBLE_DEVICES": None}


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "a folder")  # the space tests quoting
    yield project
    project.kill_everything()


def start_and_pause_after_step_2(project, *arguments, **options):
    """Returns once the supervisor has seen step 2. The run goes on when a file named `gate` is created."""
    command = project.launch("start", "--gate=gate", *arguments, **options).shows("step 2 on")
    wait_for(lambda: any('"step": 2' in path.read_text() for path in project.folder.glob("runs/.launch/*/state.json")))
    return command


def test_a_run_finishes_with_its_arguments_intact_and_is_not_run_again(project):
    arguments = ["--note", "two words", "", "$HOME", 'it\'s "so"', "*", "(q|k)", "%h", "--steps=2", "a\nb"]
    assert project.launch("start", *arguments).ends() == "step 1 on rank 0\nstep 2 on rank 0\n"
    assert "finished" in project.launch("resume").ends()
    assert [start["arguments"] for start in project.starts()] == [arguments]
    assert not project.processes()


def test_a_detached_run_is_shown_followed_stopped_and_resumed(project):
    (project.folder / "job.yaml").write_text("gate: gate\nsteps: '4'\n")
    project.launch("start", "job.yaml", "--detach", HF_HOME="/models").ends()
    logs = project.launch("logs").shows("step 2 on")

    def status_at_step_2():
        status = project.launch("status").ends()
        return status if "2 of 4" in status else None

    status = wait_for(status_at_step_2)
    for text in ("running (training)", "0.5000", "1,234 tokens/s", "2:00:00", "checkpoint-2", socket.gethostname()):
        assert text in status
    assert "running already" in project.launch("resume").ends()
    project.launch("start", "job.yaml").is_refused("running already")
    assert "checkpoint-3" in project.launch("stop", "out").ends()
    assert "Stopped at step 3." in logs.ends()
    assert not project.processes()

    # As at boot: from another folder and with no variable set. The recipe has been edited since the start.
    (project.folder / "job.yaml").write_text("steps: '9'\n")
    assert project.launch("resume", cwd=project.folder.parent, HF_HOME=None).ends() == "step 4 on rank 0\n"
    assert project.starts()[1]["environment"]["HF_HOME"] == "/models"


@pytest.mark.parametrize("how", ["Ctrl-C", "docker stop", "Slurm"])
def test_a_signal_saves_and_ends_every_rank(project, how):
    start = start_and_pause_after_step_2(project)
    if how == "Ctrl-C":
        os.killpg(start.process.pid, signal.SIGINT)
    elif how == "docker stop":
        start.process.terminate()
    else:  # Slurm signals every process
        for process in project.processes():
            process.terminate()
    assert "Stopped at step 3." in start.ends()
    assert not project.processes()
    assert len(project.starts()) == 1


def test_a_node_that_shuts_down_saves_and_is_started_again(project):
    start = start_and_pause_after_step_2(project)
    agent = project.processes("launch.node")[0]
    agent.terminate()
    output = start.ends()
    assert output.index("Stopped at step 3.") < output.index("is shutting down") < output.index("step 4 on")


def test_a_second_ctrl_c_does_not_wait_for_a_stuck_step(project):
    start = project.launch("start", "--faults=hang@2").shows("step 1 on")
    start.process.send_signal(signal.SIGINT)
    start.shows("Ctrl-C again").process.send_signal(signal.SIGINT)
    assert "without saving" in start.ends(1)
    assert not project.processes()


def test_a_stop_before_training_ends_it_at_once(project):
    start = project.launch("start", "--faults=hang@0")
    wait_for(project.starts)
    project.launch("stop").ends()
    assert "nothing to save" in start.ends()
    assert not project.processes()


def test_a_closed_terminal_does_not_end_the_run(project):
    start = start_and_pause_after_step_2(project)
    os.killpg(start.process.pid, signal.SIGHUP)
    start.ends(-signal.SIGHUP)
    (project.folder / "gate").touch()
    assert "step 5 on" in project.launch("logs").ends()
    assert len(project.starts()) == 1


def test_it_restarts_after_each_kind_of_crash_and_kills_only_its_own_processes(project, tmp_path):
    other = Project(tmp_path / "other")
    try:
        bystander = start_and_pause_after_step_2(other)
        output = project.launch("start", "--faults=orphan@2,vanish@3,linger@4", HF_TOKEN=TOKEN).ends()
        (other.folder / "gate").touch()
        bystander.ends()
    finally:
        other.kill_everything()
    assert len(other.starts()) == 1
    assert output.count("Restarting") == 3
    for step in range(1, 6):
        assert output.count(f"step {step} on") == 1
    assert not is_alive(int((project.folder / "orphan.pid").read_text()))

    assert project.starts()[-1]["environment"]["HF_TOKEN"] == TOKEN
    assert "a crash, with ***" in output
    assert not [path for path in project.folder.glob("runs/**/*") if path.is_file() and TOKEN in path.read_text()]


def test_a_hang_is_restarted(project):
    output = project.launch("start", "--faults=hang@3", ZEROLOOP_HANG_SECONDS=2).ends()
    assert "has hung" in output
    assert "step 5 on" in output
    assert not project.processes()


def test_the_hang_timeout_scales_with_the_step_time():
    first_step = {"phase": "training", "step": 3, "total_steps": 9}
    fast_step = first_step | {"seconds_per_step": 0.5}
    slow_step = first_step | {"seconds_per_step": 7 * 60}
    assert hang_timeout(fast_step) == 5 * 60
    assert hang_timeout(slow_step) == 70 * 60

    # Nothing says how long these take: start-up and downloads, the first step, a save, and the final generation.
    starting = {}
    saving = fast_step | {"phase": "saving"}
    after_last_step = fast_step | {"step": 9}
    for status in (starting, first_step, saving, after_last_step):
        assert hang_timeout(status) == 60 * 60


@pytest.mark.slow
def test_it_backs_off_and_gives_up_when_restarts_get_no_further(project):
    output = project.launch("start", "--faults=" + "crash@2," * 9, ZEROLOOP_RETRY_SECONDS=0.2).ends(1)
    assert "5 starts in a row got no further" in output
    times = [start["time"] for start in project.starts()]
    pauses = [later - earlier for earlier, later in itertools.pairwise(times)]
    for pause, backoff in zip(pauses, [0.2, 0.2, 0.4, 0.8, 1.6], strict=True):
        assert pause >= backoff
    assert "failed" in project.launch("status").ends()


@pytest.mark.parametrize(("fault", "exit_status"), [("refuse@0", 2), ("refuse@3", 2), ("memory@3", 3)])
def test_a_user_error_or_running_out_of_memory_is_not_retried(project, fault, exit_status):
    assert project.launch("start", f"--faults={fault}").ends(exit_status).count("error: ") == 1
    assert len(project.starts()) == 1


def test_a_script_that_does_not_load_is_not_retried(project):
    (project.folder / "train.py").write_text("def main(:\n")
    assert project.launch("start").ends(1).count("SyntaxError") == 1


@pytest.mark.slow
def test_resume_after_a_power_cut_skips_a_later_typo_and_preview(project):
    start_and_pause_after_step_2(project)
    project.kill_everything()
    assert "interrupted" in project.launch("status").ends()
    assert project.launch("start", "--preview").ends() == "a preview\n"
    assert "interrupted" in project.launch("status").ends()
    project.launch("start", "--faults=refuse@0,refuse@0,refuse@0").ends(2)
    assert "refused" in project.launch("status").ends()
    assert "interrupted" in project.launch("status", "runs/latest").ends()

    (project.folder / "gate").touch()
    concurrent_resumes = [project.launch("resume"), project.launch("resume")]
    assert "step 3 on" in "".join(resume.ends() for resume in concurrent_resumes)
    assert len(project.starts()) == 4  # the run, the preview, the typo and one of the resumes


def test_ranks_that_outlived_their_supervisor_are_killed_by_the_next(project):
    start_and_pause_after_step_2(project)
    supervisors = project.processes("zeroloop.tools.launch")
    for process in supervisors:
        process.suspend()  # so that the agent cannot kill its ranks when the leader dies
    for process in supervisors:
        process.kill()
    wait_for(lambda: not any(is_alive(process.pid) for process in supervisors))
    orphan = project.starts()[0]["pid"]
    assert is_alive(orphan)
    resume = project.launch("resume")
    wait_for(lambda: len(project.starts()) == 2, lambda: resume.output)
    assert not is_alive(orphan)
    (project.folder / "gate").touch()
    assert "step 5 on" in resume.ends()


def test_a_killed_supervisor_takes_its_ranks_with_it(project):
    start = start_and_pause_after_step_2(project)
    project.processes("launch.leader")[0].kill()
    assert "supervisor was killed" in start.ends(1)
    wait_for(lambda: not project.processes())


def test_a_run_that_was_started_without_launch_sh_is_stopped_and_resumed_after_a_move(project):
    unsupervised = project.run(sys.executable, "-u", "train.py", "--gate=gate", RANK=0, LOCAL_RANK=0, WORLD_SIZE=1)
    unsupervised.shows("step 2 on")
    assert "running (training)" in project.launch("status").ends()
    assert "stopped" in project.launch("stop").ends()
    unsupervised.ends()
    shutil.move(project.folder / "out", project.folder / "moved")
    project.launch("resume").is_refused("holds no run")
    assert project.launch("resume", "moved").ends() == "step 4 on rank 0\nstep 5 on rank 0\n"
    assert not (project.folder / "out").exists()


def test_each_gpu_gets_a_rank_and_a_run_that_loses_them_does_not_resume_on_the_cpu(project):
    project.program("nvidia-smi", NVIDIA_SMI_WITH_TWO_GPUS)
    project.launch("start", "--num_gpus", "3", **WITH_GPUS).is_refused("more ranks (3) than GPUs (2)")
    start_and_pause_after_step_2(project, **WITH_GPUS)
    wait_for(lambda: len(project.starts()) == 2)
    environments = [start["environment"] for start in project.starts()]
    ranks = sorted((env["RANK"], env["LOCAL_RANK"], env["WORLD_SIZE"]) for env in environments)
    assert ranks == [("0", "0", "2"), ("1", "1", "2")]

    project.kill_everything()
    project.program("nvidia-smi", "echo 'Failed to initialize NVML'; exit 255")
    project.launch("resume", **WITH_GPUS).is_refused("had GPUs")


@pytest.mark.parametrize(
    ("visible", "gpus"),
    [("1", ["1"]), ("1, 0", ["1", "0"]), ("", []), ("-1", []), ("0,7,1", ["0"]), ("GPU-bbbb", ["GPU-bbbb"])],
)
def test_gpus_are_counted_as_cuda_does(project, monkeypatch, visible, gpus):
    project.program("nvidia-smi", NVIDIA_SMI_WITH_TWO_GPUS)
    monkeypatch.setenv("PATH", project.environment["PATH"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.delenv("DS_ACCELERATOR")
    assert visible_gpus() == gpus


@pytest.mark.parametrize(
    ("arguments", "variables", "phrase"),
    [
        (["strat"], {}, "no command named strat"),
        (["resume"], {}, "No run was started"),
        (["resume", "--learning_rate=1"], {}, "--learning_rate"),
        (["stop", "nowhere"], {}, "holds no run"),
        (["start", "--num_gpus", "0"], {}, "at least 1"),
        (["start", "--num_gpus", "two"], {}, "'two'"),
        (["start", "--detach", "--hostfile", "typo"], {}, "Cannot read the hostfile"),
        (["start", "--hub_token", TOKEN], {}, "Set HF_TOKEN"),
        (["start"], {"NNODES": 2, "NODE_RANK": 0}, "MASTER_ADDR is not set"),
        (["start"], {"NNODES": 2, "NODE_RANK": 2, "MASTER_ADDR": "127.0.0.1"}, "from 0 to 1"),
        (["start"], {"NODE_RANK": 1}, "NNODES is not set"),
        (["start"], {"MASTER_PORT": "70000"}, "MASTER_PORT is '70000'"),
        (["start"], {"ZEROLOOP_HANG_SECONDS": "5m"}, "number of seconds"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(project, arguments, variables, phrase):
    project.launch(*arguments, **variables).is_refused(phrase)
    assert not (project.folder / "runs").exists()


def test_the_supervisor_imports_no_torch(project):
    code = (
        "import json, sys\n"
        "from zeroloop.tools.launch import __main__, follower, leader\n"
        "print(json.dumps(sorted(sys.modules)))"
    )
    output = project.run(sys.executable, "-c", code).ends()
    assert not {"torch", "deepspeed", "transformers"} & set(json.loads(output))


@pytest.mark.slow
def test_a_short_soak_ends_on_the_same_weights_as_an_uninterrupted_run(project):
    output = project.run(sys.executable, ROOT / "benchmarks" / "soak.py", "--kills=6").ends()
    assert "6 kills" in output
    assert "bit-identical" in output
    assert "FAILED" not in output
