"""The real train.py and the real launchers, on two nodes that share no output folder."""

import shutil

import pytest
import torch
import yaml
from support import harness
from support import two_nodes as two_nodes_support
from support.launch import Project, wait_for

pytestmark = pytest.mark.slow

STEPS, TOKEN = 12, "hf_" + "c3D4" * 9
# Added to the copy of train.py, so that a test acts at a known step however fast the machine is.
HOLD = """
def hold(step, run):
    import os, time
    while os.path.exists(f"hold-{step}") and not run.signalled:
        Path(f"held-{step}-{run.dist.rank}").write_text(os.environ.get("HF_TOKEN", "")[::-1])
        time.sleep(0.1)
"""


@pytest.fixture(scope="module")
def settings(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    return {
        "model_name_or_path": str(models()),
        "dataset": str(harness.write_rows(folder / "rows.jsonl", harness.conversations(14))),
        "deepspeed": str(harness.write_ds_config(folder, 2)),
        "max_steps": STEPS,
        "global_batch_size": 4,
        "lora_dropout": 0.1,
        "logging_steps": 1,
        "save_steps": 3,
    }


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    harness.run_train(folder, ranks=2, output_dir="out", token_cache_dir="cache", **settings).succeeded()
    return folder / "out"


@pytest.fixture
def nodes(tmp_path, settings):
    if reason := two_nodes_support.why_not():
        pytest.skip(reason)
    project = Project(tmp_path / "project", real=True)
    script = (project.folder / "train.py").read_text()
    held = script.replace("        engine.step()\n", "        engine.step()\n        hold(step, run)\n")
    assert held != script
    (project.folder / "train.py").write_text(HOLD + held)
    (project.folder / "recipes").mkdir()
    own = {"dataset": "data/rows.jsonl", "output_dir": "out/run", "token_cache_dir": "runs/cache"}
    (project.folder / "recipes" / "quickstart.yaml").write_text(yaml.safe_dump(settings | own))
    machines = two_nodes_support.build(project, tmp_path)
    for machine in machines:
        shutil.copy(settings["dataset"], machine.disk / "data")
    yield machines
    for machine in machines:
        machine.switch_off()
    project.kill_everything()


def assert_ends_as(unbroken, nodes, name="run"):
    expected = harness.final_weights(unbroken)
    for node in nodes:
        folder = node.disk / "out" / name
        torch.testing.assert_close(harness.final_weights(folder), expected, rtol=0, atol=0)
        assert harness.logged(folder, "current_steps") == list(range(1, STEPS + 1))
        assert harness.logged(folder) == harness.logged(unbroken)
    wait_for(
        lambda: not nodes[0].project.processes(), lambda: [each.cmdline() for each in nodes[0].project.processes()]
    )


def test_deepspeed_with_a_hostfile_as_typed(nodes, unbroken):
    nodes[0].run("deepspeed", "--hostfile", "hostfile", "train.py").ends()
    assert_ends_as(unbroken, nodes)


@pytest.mark.parametrize("by", ["hostfile", "variables"])
def test_a_run_outlives_a_stop_a_late_node_a_killed_rank_and_a_cut_link(nodes, unbroken, tmp_path, by):
    first, second = nodes
    folder, name = first.project.folder, 'it\'s a "$run" (1|2) %h'
    launching = nodes if by == "variables" else nodes[:1]
    layout = {"MASTER_ADDR": "node-0", "MASTER_PORT": 29500, "NNODES": 2, "NPROC_PER_NODE": 1}
    for step in (4, 8, 11):
        (folder / f"hold-{step}").touch()

    def reach(step, command):
        def held():
            assert command.process.poll() is None, command.output
            return all((folder / f"held-{step}-{rank}").exists() for rank in range(2))

        wait_for(held, lambda: command.output)

    other = Project(tmp_path / "other")
    bystander = second.launch("start", "--gate=gate", project=other).shows("step 2 on")

    commands = []
    for rank, node in enumerate(launching):
        variables = layout | {"NODE_RANK": rank} if by == "variables" else {}
        commands.append(node.launch("start", "--output_dir", f"out/{name}", HF_TOKEN=TOKEN, **variables))
    reach(4, commands[0])
    wait_for(lambda: (folder / "held-4-1").read_text() == TOKEN[::-1])
    assert not first.project.processes(TOKEN)
    assert "checkpoint-4" in launching[-1].launch("stop").ends()
    for command in commands:
        command.ends()
    assert not first.processes() and not second.processes("train.py")

    second.ip("link set cable down")
    commands = [node.launch("resume", ZEROLOOP_SILENCE_SECONDS=15) for node in launching]
    commands[0].shows("Waiting for node")
    second.ip("link set cable up")
    reach(8, commands[0])
    assert "checkpoint-4" in commands[0].output

    (rank,) = (each for each in second.processes("train.py") if "--world_info" not in " ".join(each.cmdline()))
    rank.kill()
    commands[0].shows("A rank on node")
    (folder / "hold-8").unlink()
    reach(11, commands[0])

    second.ip("link set cable down")
    (folder / "hold-11").unlink()
    commands[0].shows("was lost")
    wait_for(lambda: not second.processes("train.py"))  # with no word from outside
    second.ip("link set cable up")
    for command in commands:
        command.ends()
    assert_ends_as(unbroken, nodes, name)

    for path in (path for node in nodes for path in node.disk.rglob("*") if path.is_file()):
        assert TOKEN.encode() not in path.read_bytes(), path
    (other.folder / "gate").touch()
    bystander.ends()
    assert len(other.starts()) == 1


def test_an_unreachable_node_and_one_with_other_data_are_named(nodes):
    first, second = nodes
    first.ip("link set cable down")
    first.launch("start").is_refused("Cannot start on node-1", "unreachable")
    first.ip("link set cable up")
    harness.write_rows(second.disk / "data" / "rows.jsonl", harness.conversations(14, seed=1))
    first.launch("start").is_refused("node 1 (node-1) differs", "training rows")
    wait_for(lambda: not first.project.processes())
