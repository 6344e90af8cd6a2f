"""Several nodes on loopback, with the stand-in for train.py. test_two_nodes.py has the real thing."""

import shutil
import socket
import sys

import pytest
from support.launch import Project, free_port, wait_for

from zeroloop.config import UserError
from zeroloop.config.hostfile import hostfile_in, read_hostfile
from zeroloop.tools.launch import environment as variables


@pytest.fixture
def pair(tmp_path):
    """Two folders, each with the variables of one node."""
    projects, port = [Project(tmp_path / f"node-{node}") for node in range(2)], free_port()
    for node, project in enumerate(projects):
        project.environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "NNODES": 2, "NODE_RANK": node}
    yield projects
    for project in projects:
        project.kill_everything()


def test_nodes_wait_for_each_other_restart_together_and_stop_from_any_of_them(pair):
    first, second = pair
    words = ("start", "--gate=gate", "--faults=crash@2")
    early = second.launch(*words).shows("Waiting for node 0")
    late = first.launch(*words).shows("A rank on node 1 died")
    early.shows("step 2 on rank 1")
    wait_for(lambda: second.launch("status").ends().count("training (on") == 2)
    second.launch("stop").ends()
    assert "[node 1] step 2 on rank 1" in late.ends() and "Restarting" in early.ends()

    # A resume has its variables from the start, and waits however long the other node takes.
    unset = dict.fromkeys(variables.LAYOUT) | {"ZEROLOOP_WAIT_SECONDS": 0}
    waiting = first.launch("resume", **unset).shows("Waiting for node 1")
    assert "not reached" in first.launch("status").ends()
    for project in pair:
        (project.folder / "gate").touch()
    second.launch("resume", **unset).ends()
    waiting.ends()
    for node, project in enumerate(pair):
        assert [start["rank"] for start in project.starts()] == [node] * 3
        assert (project.folder / "out" / "final").is_dir() and not project.processes()


def test_a_node_that_loses_power_is_waited_for(pair):
    first, second = pair
    leader = first.launch("start", "--gate=gate")
    second.launch("start", "--gate=gate").shows("step 2 on")
    wait_for(lambda: "training" in second.launch("status").ends())
    second.kill_everything()
    leader.shows("The link to node 1 was lost")
    assert not first.processes("train.py")
    for project in pair:
        (project.folder / "gate").touch()
    assert "step 5 on" in second.launch("resume").ends()
    leader.ends()


def test_a_mistake_on_one_node_ends_both_with_its_message(pair):
    for command in [project.launch("start", "--gate=gate", "--faults=refuse@2") for project in pair]:
        command.is_refused("No such setting.")
    assert not any(project.processes() for project in pair)


def test_nodes_that_disagree_on_their_number_are_refused(pair):
    for command in [pair[0].launch("start"), pair[1].launch("start", NNODES=3)]:
        command.is_refused("NNODES is 3", "2 on node 0")


def test_two_nodes_with_one_rank_are_refused(pair, tmp_path):
    twin = Project(tmp_path / "twin")
    twin.environment = pair[1].environment | {"NNODES": 3}
    for command in [project.launch("start", NNODES=3) for project in (*pair, twin)][:1]:
        command.is_refused("have NODE_RANK 1")


@pytest.mark.parametrize("node", [0, 1])
def test_a_node_that_never_comes_is_named(pair, node):
    pair[node].launch("start", ZEROLOOP_WAIT_SECONDS=0.3).is_refused(f"Gave up waiting for node {1 - node}")


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_busy_port_is_named(pair, nodes):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        pair[0].launch("start", "--master_port", port, NNODES=nodes).is_refused(f"Port {port}", "in use")
    assert not pair[0].starts()


@pytest.mark.skipif(not shutil.which("ssh"), reason="needs ssh")
def test_an_unreachable_node_is_named_with_the_reason(pair):
    (pair[0].folder / "hostfile").write_text("localhost slots=1\nfar slots=1\n")
    closed = f"-F /dev/null -o HostName=127.0.0.1 -p {free_port()}"
    pair[0].launch("start", NNODES=None, PDSH_SSH_ARGS_APPEND=closed).is_refused("far (ssh:", "Connection refused")
    assert not pair[0].starts() and not pair[0].processes()


@pytest.mark.slow
def test_deepspeeds_launcher_does_not_kill_the_ranks_when_it_is_signalled(pair):
    project = pair[0]
    start = project.launch("start", "--hostfile", write(project, "localhost slots=1"), "--gate=gate").shows("step 2 on")
    (launcher,) = project.processes("--world_info")
    launcher.terminate()
    project.launch("status").ends()  # time enough for it to pass the signal on
    (project.folder / "gate").touch()
    assert "step 5 on" in start.ends()
    assert len(project.starts()) == 1


@pytest.mark.slow
def test_a_bare_deepspeed_refuses_a_mistyped_hostfile(tmp_path):
    project = Project(tmp_path, real=True)
    write(project, "localhost slots=1")
    command = [sys.executable, "-m", "deepspeed.launcher.runner", "--master_port", free_port(), "--num_gpus", 1]
    try:
        project.run(*command, "--hostfile", "hostfiel", "train.py").is_refused("hostfiel", "Did you mean hostfile?")
    finally:
        project.kill_everything()


@pytest.mark.slow
def test_nodes_of_unequal_size_get_their_ranks_in_order_from_a_machine_that_is_not_one(pair):
    project = pair[0]
    project.program("ssh", 'for last; do :; done; exec env -i PATH="$PATH" sh -c "$last"')
    (project.folder / "train.py").write_text(
        "import os; from zeroloop.config.hostfile import check_launcher; check_launcher()\n"
        "os.write(1, '{RANK} is {LOCAL_RANK} of {LOCAL_SIZE} with {HF_HOME}\\n'.format_map(os.environ).encode())"
    )
    output = project.launch("start", "--hostfile", write(project, "a slots=1\nb slots=2"), HF_HOME="/m").ends()
    assert {"0 is 0 of 1 with /m", "[b] 1 is 0 of 2 with /m", "[b] 2 is 1 of 2 with /m"} <= set(output.splitlines())


def write(project, text):
    (project.folder / "hostfile").write_text(text)
    return "hostfile"


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("python /bin/deepspeed --hostfile a train.py", "a"),
        ("python /bin/ds --num_gpus 2 --hostfile=a train.py", "a"),
        ("python /bin/deepspeed -H a train.py", "a"),
        ("python /bin/deepspeed -Ha train.py", "a"),
        ("python /bin/deepspeed --host a train.py", "a"),
        ("python /bin/deepspeed train.py --hostfile a", None),
        ("bash job.sh --hostfile a", None),
    ],
)
def test_the_hostfile_is_found_in_the_launchers_command(command, named):
    assert hostfile_in(command.split()) == named


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hostfile_is_read_as_people_save_it(tmp_path, encoding):
    text = "# ours\r\n\r\n b.example\tslots=8  # new\r\nme@192.0.2.1 slots = 2 max_slots=4"
    (tmp_path / "hostfile").write_bytes(text.encode(encoding))
    assert list(read_hostfile(tmp_path / "hostfile").items()) == [("b.example", 8), ("me@192.0.2.1", 2)]


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("a slots=1\nb", "line 2: 'b' is not a node"),
        ("a slots=1.5", "line 1"),
        ("-v slots=1", "line 1"),
        ("a slots=1\na slots=1", "line 2: a stands twice"),
        ("a slots=0", "no slots"),
        ("# a slots=1", "names no node"),
    ],
)
def test_a_malformed_hostfile_is_refused(tmp_path, text, phrase):
    (tmp_path / "hostfile").write_text(text)
    with pytest.raises(UserError, match=phrase):
        read_hostfile(tmp_path / "hostfile")


def test_needed_variables_travel_but_secret_ones_are_not_saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain = {"NCCL_DEBUG": "INFO", "TOKENIZERS_PARALLELISM": "false", "HF_HOME": "/m", "PYTORCH_ALLOC_CONF": "a:b"}
    secret = {"HF_TOKEN": "abcdefgh1", "WANDB_API_KEY": "abcdefgh2", "https_proxy": "http://me:pass@proxy.example"}
    for name, value in (plain | secret | {"HOME": str(tmp_path), "EDITOR": "ed"}).items():
        monkeypatch.setenv(name, value)
    (tmp_path / ".deepspeed_env").write_text("# mine\n\nexport MINE='a b'\nOTHER=x=y\n")
    assert variables.needed().items() >= (plain | secret | {"MINE": "a b", "OTHER": "x=y"}).items()
    assert variables.saved().items() >= plain.items()
    assert not variables.saved().keys() & secret.keys() and "EDITOR" not in variables.needed()
    assert variables.hide_secrets(" ".join(secret.values())) == "*** *** http://***@proxy.example"
