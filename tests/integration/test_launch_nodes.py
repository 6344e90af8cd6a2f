"""Several nodes on loopback, with the stand-in for train.py. test_two_nodes.py uses the real train.py and ssh."""

import shutil
import socket
import sys

import pytest
from support.launch import Project, free_port, wait_for

from zeroloop.config import UserError
from zeroloop.config.hostfile import read_hostfile
from zeroloop.config.redaction import redact
from zeroloop.distributed.launcher import hostfile_in
from zeroloop.tools.launch.environment import forwarded_variables, variables_to_save
from zeroloop.tools.launch.layout import LAYOUT_VARIABLES


@pytest.fixture
def nodes(tmp_path):
    """Two projects, each with the environment of one node."""
    projects = [Project(tmp_path / f"node-{node_rank}") for node_rank in range(2)]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "NNODES": 2}
    for node_rank, project in enumerate(projects):
        project.environment |= shared | {"NODE_RANK": node_rank}
    yield projects
    for project in projects:
        project.kill_everything()


def write_hostfile(project, text):
    (project.folder / "hostfile").write_text(text)


def test_nodes_wait_for_each_other_restart_together_and_stop_from_any_of_them(nodes):
    first, second = nodes
    arguments = ("start", "--gate=gate", "--faults=crash@2")
    follower = second.launch(*arguments).shows("Waiting for node 0")
    leader = first.launch(*arguments).shows("A rank on node 1 died")
    follower.shows("step 2 on rank 1")
    wait_for(lambda: second.launch("status").ends().count("training (on") == 2)
    second.launch("stop").ends()
    assert "[node 1] step 2 on rank 1" in leader.ends()
    assert "Restarting" in follower.ends()

    # A resume restores the variables of the start, and waits for the other node however short the timeout is.
    at_boot = dict.fromkeys(LAYOUT_VARIABLES, None) | {"ZEROLOOP_WAIT_SECONDS": 0}
    leader = first.launch("resume", **at_boot).shows("Waiting for node 1")
    assert "not reached" in first.launch("status").ends()
    for project in nodes:
        (project.folder / "gate").touch()
    second.launch("resume", **at_boot).ends()
    leader.ends()
    for node_rank, project in enumerate(nodes):
        assert [start["rank"] for start in project.starts()] == [node_rank] * 3
        assert (project.folder / "out" / "final").is_dir()
        assert not project.processes()


@pytest.mark.slow
def test_a_node_that_loses_power_is_waited_for(nodes):
    first, second = nodes
    leader = first.launch("start", "--gate=gate")
    second.launch("start", "--gate=gate").shows("step 2 on")
    wait_for(lambda: "training" in second.launch("status").ends())
    second.kill_everything()
    leader.shows("The link to node 1 was lost")
    assert not first.processes("train.py")
    for project in nodes:
        (project.folder / "gate").touch()
    assert "step 5 on" in second.launch("resume").ends()
    leader.ends()


def test_a_mistake_on_one_node_ends_both_with_its_message(nodes):
    commands = [project.launch("start", "--gate=gate", "--faults=refuse@2") for project in nodes]
    for command in commands:
        command.is_refused("No such setting.")
    assert not any(project.processes() for project in nodes)


def test_nodes_that_disagree_on_nnodes_are_refused(nodes):
    commands = [nodes[0].launch("start"), nodes[1].launch("start", NNODES=3)]
    for command in commands:
        command.is_refused("NNODES is 3", "2 on node 0")


def test_two_nodes_with_the_same_node_rank_are_refused(nodes, tmp_path):
    duplicate = Project(tmp_path / "duplicate")
    duplicate.environment = nodes[1].environment  # with the same mark, so the fixture cleans up after it too
    leader = nodes[0].launch("start", NNODES=3)
    nodes[1].launch("start", NNODES=3)
    duplicate.launch("start", NNODES=3)
    leader.is_refused("have NODE_RANK 1")


@pytest.mark.parametrize("node_rank", [0, 1])
def test_a_node_that_never_connects_is_named(nodes, node_rank):
    command = nodes[node_rank].launch("start", ZEROLOOP_WAIT_SECONDS=0.3)
    command.is_refused(f"Gave up waiting for node {1 - node_rank}")


@pytest.mark.parametrize("num_nodes", [1, 2])
def test_a_busy_port_is_named(nodes, num_nodes):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        nodes[0].launch("start", "--master_port", port, NNODES=num_nodes).is_refused(f"Port {port}", "in use")
    assert not nodes[0].starts()


@pytest.mark.skipif(not shutil.which("ssh"), reason="needs ssh")
def test_an_unreachable_node_is_named_with_the_reason(nodes):
    project = nodes[0]
    write_hostfile(project, "localhost slots=1\nfar slots=1\n")
    to_a_closed_port = f"-F /dev/null -o HostName=127.0.0.1 -p {free_port()}"
    command = project.launch("start", NNODES=None, PDSH_SSH_ARGS_APPEND=to_a_closed_port)
    command.is_refused("far (ssh:", "Connection refused")
    assert not project.starts()
    assert not project.processes()


@pytest.mark.slow
def test_deepspeeds_launcher_does_not_kill_the_ranks_when_it_is_signalled(nodes):
    project = nodes[0]
    write_hostfile(project, "localhost slots=1")
    start = project.launch("start", "--hostfile", "hostfile", "--gate=gate").shows("step 2 on")
    (launcher,) = project.processes("--world_info")
    launcher.terminate()
    project.launch("status").ends()  # this takes long enough for the launcher to have passed the signal on
    (project.folder / "gate").touch()
    assert "step 5 on" in start.ends()
    assert len(project.starts()) == 1


@pytest.mark.slow
def test_plain_deepspeed_refuses_a_mistyped_hostfile(tmp_path):
    project = Project(tmp_path, real=True)
    write_hostfile(project, "localhost slots=1")
    command = [sys.executable, "-m", "deepspeed.launcher.runner", "--master_port", free_port(), "--num_gpus", 1]
    try:
        started = project.run(*command, "--hostfile", "hostfiel", "train.py", "--model_name_or_path=m", "--dataset=d")
        started.is_refused("hostfiel", "Did you mean hostfile?")
    finally:
        project.kill_everything()


@pytest.mark.slow
def test_nodes_of_unequal_size_get_their_ranks_in_order_when_started_from_a_login_node(nodes):
    project = nodes[0]
    # This ssh runs its last argument on this machine, in an empty environment.
    project.program("ssh", 'for last; do :; done; exec env -i PATH="$PATH" sh -c "$last"')
    (project.folder / "train.py").write_text(
        "import os; from zeroloop.distributed.launcher import fix_local_rank; fix_local_rank()\n"
        "os.write(1, '{RANK} is {LOCAL_RANK} of {LOCAL_SIZE} with {HF_HOME}\\n'.format_map(os.environ).encode())"
    )
    write_hostfile(project, "a slots=1\nb slots=2")
    output = project.launch("start", "--hostfile", "hostfile", HF_HOME="/m").ends()
    assert {"0 is 0 of 1 with /m", "[b] 1 is 0 of 2 with /m", "[b] 2 is 1 of 2 with /m"} <= set(output.splitlines())


@pytest.mark.parametrize(
    ("command", "hostfile"),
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
def test_the_hostfile_is_found_in_the_launchers_command(command, hostfile):
    assert hostfile_in(command.split()) == hostfile


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hostfile_is_read_in_any_common_encoding(tmp_path, encoding):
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


def test_variables_are_forwarded_but_secret_ones_are_not_saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain = {"NCCL_DEBUG": "INFO", "TOKENIZERS_PARALLELISM": "false", "HF_HOME": "/m", "PYTORCH_ALLOC_CONF": "a:b"}
    secret = {"HF_TOKEN": "abcdefgh1", "WANDB_API_KEY": "abcdefgh2", "https_proxy": "http://me:pass@proxy.example"}
    for name, value in (plain | secret | {"HOME": str(tmp_path), "EDITOR": "ed"}).items():
        monkeypatch.setenv(name, value)
    (tmp_path / ".deepspeed_env").write_text("# mine\n\nexport MINE='a #b'\nOTHER=x=y#z  # why\n")

    forwarded = forwarded_variables()
    assert forwarded.items() >= (plain | secret | {"MINE": "a #b", "OTHER": "x=y#z"}).items()
    assert "EDITOR" not in forwarded
    saved = variables_to_save()
    assert saved.items() >= plain.items()
    assert not saved.keys() & secret.keys()
    assert redact(" ".join(secret.values())) == "*** *** http://***@proxy.example"
