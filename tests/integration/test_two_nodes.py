"""The real train.py and the real launchers, on two nodes that share no output folder."""

import shutil

import pytest
import torch
import yaml
from support import harness, two_nodes
from support.launch import Project, wait_for

pytestmark = pytest.mark.slow

STEPS = 12
TOKEN = "hf_" + "c3D4" * 9
# Added to the copy of train.py, so that a test can act at a known step however fast the machine is. A rank waits
# while hold-<step> exists, and announces that in held-<step>-<rank>. It writes its HF_TOKEN there, reversed.
HOLD = """
def hold(step, run):
    import os, time
    while os.path.exists(f"hold-{step}") and not run.lifecycle.stop_signal.received:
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
def baseline(settings, tmp_path_factory):
    """The output_dir of the same job, run on one node without interruption."""
    folder = tmp_path_factory.mktemp("baseline")
    harness.run_train(folder, ranks=2, output_dir="out", token_cache_dir="cache", **settings).succeeded()
    return folder / "out"


@pytest.fixture
def nodes(tmp_path, settings):
    if reason := two_nodes.skip_reason():
        pytest.skip(reason)
    project = Project(tmp_path / "project", real=True)
    script = (project.folder / "train.py").read_text()
    patched = script.replace("        run.log(step,", "        hold(step, run)\n        run.log(step,")
    assert patched != script
    (project.folder / "train.py").write_text(HOLD + patched)
    (project.folder / "recipes").mkdir()
    node_local_paths = {"dataset": "data/rows.jsonl", "output_dir": "out/run", "token_cache_dir": "runs/cache"}
    (project.folder / "recipes" / "quickstart.yaml").write_text(yaml.safe_dump(settings | node_local_paths))
    machines = two_nodes.start_nodes(project, tmp_path)
    for machine in machines:
        shutil.copy(settings["dataset"], machine.disk / "data")
    yield machines
    for machine in machines:
        machine.switch_off()
    project.kill_everything()


def assert_matches(baseline, nodes, name="run"):
    expected = harness.final_weights(baseline)
    for node in nodes:
        folder = node.disk / "out" / name
        torch.testing.assert_close(harness.final_weights(folder), expected, rtol=0, atol=0)
        assert harness.logged(folder, "current_steps") == list(range(1, STEPS + 1))
        assert harness.logged(folder) == harness.logged(baseline)
    project = nodes[0].project
    wait_for(lambda: not project.processes(), lambda: [process.cmdline() for process in project.processes()])


def test_plain_deepspeed_with_a_hostfile(nodes, baseline):
    nodes[0].run("deepspeed", "--hostfile", "hostfile", "train.py").ends()
    assert_matches(baseline, nodes)


@pytest.mark.parametrize("mode", ["hostfile", "variables"])
def test_a_run_survives_a_stop_a_late_node_a_killed_rank_and_a_network_outage(nodes, baseline, tmp_path, mode):
    first, second = nodes
    folder = first.project.folder
    run_name = 'it\'s a "$run" (1|2) %h'  # no shell may interpret it
    launching_nodes = nodes if mode == "variables" else [first]
    layout = {"MASTER_ADDR": "node-0", "MASTER_PORT": 29500, "NNODES": 2, "NPROC_PER_NODE": 1}
    for step in (4, 8, 11):
        (folder / f"hold-{step}").touch()

    def wait_for_step(step, command):
        def both_ranks_are_held():
            assert command.process.poll() is None, command.output
            return all((folder / f"held-{step}-{rank}").exists() for rank in range(2))

        wait_for(both_ranks_are_held, lambda: command.output)

    # Another job on the second node, which nothing below may disturb.
    other = Project(tmp_path / "other")
    bystander = second.launch("start", "--gate=gate", project=other, ZEROLOOP_HANG_SECONDS=3600).shows("step 2 on")

    # Start, and stop at step 4. The token reaches the second node, but no command line.
    commands = []
    for node_rank, node in enumerate(launching_nodes):
        variables = layout | {"NODE_RANK": node_rank} if mode == "variables" else {}
        commands.append(node.launch("start", "--output_dir", f"out/{run_name}", HF_TOKEN=TOKEN, **variables))
    wait_for_step(4, commands[0])
    wait_for(lambda: (folder / "held-4-1").read_text() == TOKEN[::-1])
    assert not first.project.processes(TOKEN)
    assert "checkpoint-4" in launching_nodes[-1].launch("stop").ends()
    for command in commands:
        command.ends()
    assert not first.processes()
    assert not second.processes("train.py")

    # Resume while the second node is still unreachable.
    second.ip("link set cable down")
    commands = [node.launch("resume", ZEROLOOP_SILENCE_SECONDS=15) for node in launching_nodes]
    leader = commands[0]
    leader.shows("Waiting for node")
    second.ip("link set cable up")
    wait_for_step(8, leader)
    assert "checkpoint-4" in leader.output

    # Kill a rank at step 8. With a hostfile, DeepSpeed's launcher has train.py in its command line too.
    (rank,) = [process for process in second.processes("train.py") if "--world_info" not in " ".join(process.cmdline())]
    rank.kill()
    leader.shows("A rank on node")
    assert not [text for text in ("error: ", "ERROR", "Another rank", "Traceback", "frame #") if text in leader.output]
    (folder / "hold-8").unlink()
    wait_for_step(11, leader)

    # Cut the network at step 11. The second node has to kill its rank without being told to.
    second.ip("link set cable down")
    (folder / "hold-11").unlink()
    leader.shows("was lost")
    wait_for(lambda: not second.processes("train.py"))
    second.ip("link set cable up")
    for command in commands:
        command.ends()
    assert_matches(baseline, nodes, run_name)

    for node in nodes:
        for path in node.disk.rglob("*"):
            if path.is_file():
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
