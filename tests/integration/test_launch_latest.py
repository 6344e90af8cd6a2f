"""Which run `resume` continues, where it continues it, and with which arguments."""

import json
import shutil
from pathlib import Path

import pytest
from support.launch import Project, free_port, wait_for
from support.runs import Job, at_step, die, resume_arguments, stop_at

from zeroloop.run.latest import latest, remember_as_latest
from zeroloop.tools.launch.arguments import starts_over, trains_no_run, without_start_over


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "original")
    yield project
    project.kill_everything()


def stop_after_step_3(project, *arguments, **variables):
    command = project.launch("start", "--gate=gate", *arguments, **variables).shows("step 2 on")
    command.process.terminate()
    assert "Stopped at step 3." in command.ends()
    (project.folder / "gate").touch()


def as_release_0_1_0_left_it(folder):
    """After a resume, its runs/latest was absolute. Its jobs did not say where they were launched."""
    (folder / "runs/latest").write_text(f"{folder / 'out'}\n")
    for path in folder.glob("runs/.launch/*/job.json"):
        job = json.loads(path.read_text())
        del job["launched_from"], job["trained"]
        path.write_text(json.dumps(job))


def test_resume_in_a_copied_or_moved_project_continues_the_run_where_it_lies(project, tmp_path):
    original = project.folder
    (original / "rows.jsonl").touch()
    (original / "hub").mkdir()
    stop_after_step_3(
        project, f"--output_dir={original / 'out'}", f"--data={original / 'rows.jsonl'}", HF_HOME=original / "hub"
    )
    assert (original / "runs/latest").read_text() == "out\n"

    def resumes_in(folder):
        script = folder / "train.py"
        script.write_text(f"print('the code of {folder.name}')\n{script.read_text()}")
        output = project.run("bash", "launch.sh", "resume", cwd=folder, HF_HOME=None).ends()
        assert output == f"the code of {folder.name}\nstep 4 on rank 0\nstep 5 on rank 0\n"
        assert (folder / "out/final").is_dir()
        assert (folder / "runs/latest").read_text() == "out\n"
        start = json.loads((folder / "starts.jsonl").read_text().splitlines()[-1])
        assert start["settings"]["data"] == str(folder / "rows.jsonl")
        return start["environment"].get("HF_HOME") == str(folder / "hub")

    copy = shutil.copytree(original, tmp_path / "copy")
    assert resumes_in(copy)

    as_release_0_1_0_left_it(original)
    assert resumes_in(shutil.copytree(original, tmp_path / "released"))

    without_jobs = shutil.copytree(original, tmp_path / "without jobs")  # as if `python train.py` had started it
    shutil.rmtree(without_jobs / "runs/.launch")
    resumes_in(without_jobs)

    assert not (original / "out/checkpoint-4").exists()
    assert len(project.starts()) == 1
    assert resumes_in(original.rename(tmp_path / "moved"))
    assert not original.exists()


def test_a_start_that_never_trained_is_named_but_not_resumed(project):
    stop_after_step_3(project)
    preview = project.launch("start", "--output_dir=other", "--faults=hang@0,hang@0")
    wait_for(lambda: len(project.starts()) == 2)
    preview.process.terminate()
    preview.ends()

    output = project.launch("resume").ends()
    assert "A later `start --output_dir=other" in output
    assert output.endswith("step 4 on rank 0\nstep 5 on rank 0\n")
    assert not (project.folder / "other").exists()


def test_an_emptied_recipe_or_final_does_not_stop_resume(project):
    stop_after_step_3(project, "--steps=4")
    (project.folder / "out/recipe.yaml").write_text("")
    (project.folder / "out/final").mkdir()
    (project.folder / "runs/latest").write_text("")
    assert project.launch("resume").ends() == "step 4 on rank 0\n"  # the default is 5 steps

    (project.folder / "out/final/pytorch_model.bin").write_text("")
    assert "final is not whole: pytorch_model.bin is empty" in project.launch("status").ends()
    assert "finished" not in project.launch("resume").ends()
    assert (project.folder / "out/final/pytorch_model.bin").read_text()


def test_a_preview_is_known_by_its_flag_or_its_recipe(tmp_path):
    recipe = tmp_path / "job.yaml"
    recipe.write_text("preview: 3\n")
    assert trains_no_run([str(recipe)])
    assert trains_no_run(["missing.yaml", "--dry-run"])
    assert not trains_no_run([str(recipe), "--preview", "0"])


def test_only_a_real_run_that_trains_becomes_the_latest(tmp_path, models):
    job = Job(tmp_path, models())
    record = tmp_path / "runs/latest"
    job.start(at_step(2, die))  # before its first checkpoint
    assert record.read_text() == "out\n"

    job.refused(lora_target="q_prj", output_dir="typo")
    job.refused(lora_target="q_prj")
    job.run(dry_run=True, output_dir="tried")
    assert record.read_text() == "out\n"
    assert "q_prj" not in resume_arguments(job.out)[0].read_text()

    job.run(stop_at(1), output_dir=tmp_path / "second")
    assert record.read_text() == "second\n"


def test_a_run_outside_the_project_keeps_its_absolute_path(tmp_path):
    copy, original = tmp_path / "copy", tmp_path / "original"
    for folder, started_from in ((copy, original), (original, copy)):  # the copy has trained the original on purpose
        (folder / "out").mkdir(parents=True)
        (folder / "out/run.json").write_text(json.dumps({"working_folder": str(started_from)}))
    remember_as_latest(original / "out", copy)
    assert latest(copy) == original / "out"


@pytest.mark.parametrize("content", [b"", b"\n", b"\0\0\0\0"])
def test_a_damaged_record_names_no_run(tmp_path, content):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/latest").write_bytes(content)
    assert latest(tmp_path) is None


def test_a_login_node_knows_the_latest_run_though_no_rank_writes_there(project):
    script = project.folder / "train.py"
    script.write_text(script.read_text().replace("folder.remember_as_latest(self.output_dir)", "pass"))
    command = project.launch("start", "--gate=gate")
    wait_for((project.folder / "runs/latest").exists, lambda: command.output)
    assert latest(project.folder) == project.folder / "out"


@pytest.mark.slow
def test_start_over_reaches_only_the_first_attempt_on_every_node(tmp_path):
    nodes = [Project(tmp_path / f"node-{node_rank}") for node_rank in range(2)]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "NNODES": 2}
    for node_rank, node in enumerate(nodes):
        node.environment |= shared | {"NODE_RANK": node_rank}
    arguments = ("start", "--start_over", "--gate=gate")
    try:
        leader = nodes[0].launch(*arguments)
        nodes[1].launch(*arguments).shows("step 2 on")
        wait_for((nodes[1].folder / "runs/latest").exists)
        leader.shows("[node 1] step 2")
        nodes[1].kill_everything()
        leader.shows("was lost")
        follower = nodes[1].launch(*arguments)  # as Docker's restart policy does after a power cut
        wait_for(lambda: all(len(node.starts()) == 2 for node in nodes), lambda: leader.output)
        for node in nodes:
            (node.folder / "gate").touch()
        leader.ends()
        follower.ends()
    finally:
        for node in nodes:
            node.kill_everything()
    for node in nodes:
        assert ["start_over" in start["settings"] for start in node.starts()] == [True, False]


def test_a_crash_before_start_over_took_effect_does_not_continue_the_old_run(project):
    output = project.launch("start", "--start_over", "--faults=crash@0").ends(1)
    assert "Give the same command again" in output
    project.launch("resume").is_refused("No run was started")
    assert len(project.starts()) == 1


@pytest.mark.parametrize(
    ("arguments", "later"),
    [
        ("a.yaml --start_over --seed 1", "a.yaml --seed 1"),
        ("--start-over true a.yaml", "a.yaml"),
        ("--start_over=1 a.yaml --start_over_x 2", "a.yaml --start_over_x 2"),
        ("over.yaml", "over.yaml --start_over=false"),
    ],
)
def test_every_spelling_of_start_over_is_taken_out(tmp_path, monkeypatch, arguments, later):
    monkeypatch.chdir(tmp_path)
    Path("a.yaml").write_text("# start_over: true\nstart_over: no\n")
    Path("over.yaml").write_text("seed: 1\nStart-Over: 'yes'\n")
    assert starts_over(arguments.split())
    assert without_start_over(arguments.split()) == later.split()
    assert not starts_over(later.split())
