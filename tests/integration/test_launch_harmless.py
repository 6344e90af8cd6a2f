"""The supervisor leaves a healthy run and its output alone, whatever happens to its own disk or port."""

import errno
import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress

import pytest
from support.launch import PATIENCE, Project, free_port, wait_for

from zeroloop.config.redaction import redact, secrets_in_flags
from zeroloop.tools.launch import job_log, node
from zeroloop.tools.launch.layout import Layout
from zeroloop.tools.launch.listener import MAX_STRANGERS, Listener

TOKEN = "hf_" + "e5F6" * 9
KEY = "9f8e7d6c5b4a" * 3
FACTS = {"node": 1, "nodes": 2, "slots": 1, "host": "b", "gpus": 0, "port": None, "route": []}


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project")
    yield project
    project.kill_everything()


def print_first(project, code):
    script = project.folder / "train.py"
    script.write_text(f"import os, sys\n{code}\n{script.read_text()}")


# Its disk


def test_a_run_trains_on_and_restarts_while_the_supervisors_disk_is_full(project):
    """runs/.launch is a small disk in a mount namespace of the command's own. The first start of train.py fills it."""
    namespace = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*namespace, "true"], capture_output=True).returncode:
        pytest.skip("needs mount namespaces")
    (project.folder / "runs/.launch").mkdir(parents=True)
    print_first(project, "os.system('cat /dev/zero >>runs/.launch/filler 2>/dev/null')")
    script = (
        "mount -t tmpfs -o size=64k tmpfs runs/.launch && "
        "bash launch.sh start --steps=12 --seconds=0.25 --faults=crash@2 && bash launch.sh status"
    )
    output = project.run(*namespace, "sh", "-c", script, ZEROLOOP_HANG_SECONDS=1.5).ends()
    assert (project.folder / "out/final").is_dir()
    assert len(project.starts()) == 2  # the crash, and no false hang
    assert "log is incomplete: No space left on device" in output
    assert output.count("12 of 12") == 2
    assert "killed" not in output


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_the_command_waits_for_its_run_though_its_own_output_goes_to_a_full_disk(project):
    assert project.run("sh", "-c", "bash launch.sh start --seconds=0.1 >/dev/full").ends() == ""
    assert (project.folder / "out/final").is_dir()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_the_log_catches_up_when_there_is_room_again(tmp_path):
    with open("/dev/full", "wb") as full, (tmp_path / "log").open("wb") as file:
        log = job_log.JobLog(full.fileno())
        log.add_output("one\n")
        assert log.problem == os.strerror(errno.ENOSPC)
        log.fd = file.fileno()
        log.add_output("two\n")
    assert (tmp_path / "log").read_text() == "one\ntwo\n"
    assert log.problem == ""


def test_ranks_that_cannot_write_their_status_do_not_look_hung(tmp_path, monkeypatch):
    status_file = tmp_path / "status.json"
    status_file.write_text(json.dumps({"message": "", "progress_time": 1.0}))
    agent = node.NodeAgent(connection=None)
    assert agent.read_status(status_file)["progress_time"] == 1.0
    monkeypatch.setattr(node, "is_full", lambda folder: True)
    assert agent.read_status(status_file)["progress_time"] > 1.0
    agent.output.close()


# Its port


def message(content):
    return b"zeroloop:" + json.dumps(content).encode() + b"\n"


def was_dropped(client):
    try:
        while client.recv(2**16, socket.MSG_DONTWAIT):
            pass
    except BlockingIOError:
        return False
    except ConnectionError:
        pass
    return True


@pytest.fixture
def listener():
    listener = Listener(Layout({}, 2, 0, None, "127.0.0.1", free_port()))
    yield listener
    listener.drop_all()
    listener.socket.close()


@pytest.mark.parametrize(
    "sent",
    [
        b"zeroloop:1\n",
        b"zeroloop:" + b"[" * 50_000 + b"\n",
        b"GET / HTTP/1.1\r\n\r\n",
        message({"facts": 1}),
        message({"facts": {}}),
        message({"facts": FACTS | {"node": 0}}),
        message({"facts": FACTS | {"node": 2}}),
        message({"facts": FACTS | {"slots": "many"}}),
    ],
    ids=lambda sent: str(sent[-40:]),
)
def test_a_client_that_is_no_follower_is_dropped(listener, sent):
    with socket.create_connection(listener.socket.getsockname()) as client:
        client.sendall(sent)
        for _ in range(3):
            assert listener.new_followers() == []
        assert was_dropped(client)


@pytest.mark.parametrize("chunk", [b"x" * 4096, message({}) * 400], ids=["no line's end", "empty messages"])
def test_a_client_that_sends_endless_bytes_is_dropped(listener, chunk):
    with socket.create_connection(listener.socket.getsockname()) as client, pytest.raises(ConnectionError):
        for _ in range(100):
            client.sendall(chunk)
            listener.new_followers()


def test_silent_clients_are_dropped_and_keep_no_follower_out(listener, monkeypatch):
    silent = []
    for _ in range(2 * MAX_STRANGERS):
        silent.append(socket.create_connection(listener.socket.getsockname()))
        listener.new_followers()
    assert sum(not was_dropped(client) for client in silent) == MAX_STRANGERS + 2
    with socket.create_connection(listener.socket.getsockname()) as follower:
        follower.sendall(message({"stop": False}) + message({"facts": FACTS}))
        ((connection, facts),) = listener.new_followers()
        assert facts == FACTS
        connection.close()

    monkeypatch.setenv("ZEROLOOP_SILENCE_SECONDS", "0")
    listener.new_followers()
    for client in silent:
        assert was_dropped(client)
        client.close()


def test_other_clients_neither_stop_nor_end_a_run_on_two_nodes(project, tmp_path):
    second = Project(tmp_path / "second")
    port = free_port()
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "NNODES": 2}

    def send(data):
        client = socket.create_connection(("127.0.0.1", port), PATIENCE)
        with suppress(ConnectionError):
            client.sendall(data)
        return client

    try:
        leader = project.launch("start", "--gate=gate", NODE_RANK=0, **shared).shows("Waiting for node 1")
        clients = [send(b"zeroloop:1\n"), send(b""), send(message({"stop_now": True, "output": "intruder\n"}))]
        follower = second.launch("start", "--gate=gate", NODE_RANK=1, **shared).shows("step 2 on")
        clients += [send(b"zeroloop:1\n"), send(b""), send(message({"facts": FACTS | {"nodes": 3}}))]
        wait_for(lambda: all(was_dropped(client) for client in clients), lambda: leader.output)
        for each in (project, second):
            (each.folder / "gate").touch()
        assert "intruder" not in leader.ends()
        follower.ends()
    finally:
        second.kill_everything()
    assert len(project.starts()) == 1
    assert (project.folder / "out/final").is_dir()


# The ranks' output


def test_output_is_passed_on_as_it_is_and_only_the_real_error_goes_to_stderr(project):
    text = (
        b"row 1\nerror: in the data<|im_end|>\nerror: in the data<|im_end|>\nlatin \xe9, \x0c, \r\x1b[1m instruction\n"
        b"Connect to postgres://user:password@host/db, or get https://host/?key=abcd1234efgh\n"
    )
    print_first(project, f"os.write(1, {text!r}); print(os.environ['https_proxy'])")
    script = "bash launch.sh start --faults=refuse@0 >stdout 2>stderr"
    variables = {"EOS_TOKEN": "<|im_end|>", "TEXT_KEY": "instruction", "https_proxy": "http://me:pw@proxy.invalid"}
    project.run("sh", "-c", script, **variables).ends(2)
    assert (project.folder / "stdout").read_bytes() == text + b"http://***@proxy.invalid\n"
    assert (project.folder / "stderr").read_text() == "error: No such setting.\n"


def test_a_held_line_keeps_its_place_and_its_nodes_name(tmp_path, monkeypatch):
    with (tmp_path / "log").open("wb") as file:
        log = job_log.JobLog(file.fileno())
        log.add_output("a\x0cb\nerror: data\n", "[b] ")
        log.add_output("next\n")
        later = time.monotonic() + job_log.HOLD_SECONDS
        monkeypatch.setattr(job_log.time, "monotonic", lambda: later)
        log.add_output("")
    assert (tmp_path / "log").read_bytes() == b"[b] a\x0cb\n[b] error: data\nnext\n"


def test_a_secret_in_the_recipe_is_neither_printed_nor_saved(project):
    recipe = f"wandb_api_key: {KEY}\nhub_token: {TOKEN}\ndataset: https://example.invalid/a?sig={KEY[::-1]}\n"
    (project.folder / "job.yaml").write_text(f"faults: refuse@0\n{recipe}")
    script = project.folder / "train.py"
    script.write_text(script.read_text().replace('"No such setting."', 'open("job.yaml").read()'))
    output = project.launch("start", "job.yaml").ends(2)
    assert "wandb_api_key: ***\nhub_token: ***\ndataset: https://example.invalid/a?sig=***\n" in output
    written = output + "".join(path.read_text() for path in project.folder.glob("runs/**/*") if path.is_file())
    assert not [secret for secret in (KEY, KEY[::-1], TOKEN) if secret in written]


@pytest.mark.parametrize(
    "arguments",
    [
        ["start", "--dataset", f"https://example.invalid/a.csv?access_token={KEY}"],
        ["start", "--wandb_api_key", KEY],
        ["resume", f"--api-key={KEY}"],
        [KEY],
    ],
)
def test_a_secret_on_the_command_line_is_refused_without_being_repeated(project, arguments):
    assert KEY not in project.launch(*arguments).ends(2)
    assert not (project.folder / "runs").exists()


@pytest.mark.parametrize(
    ("name", "value", "is_masked"),
    [
        ("EOS_TOKEN", "<|im_end|>", False),
        ("PAD_TOKEN", "<|reserved200019|>", False),
        ("THINK_TOKEN", "<|begin_of_thought|>", False),
        ("TEXT_KEY", "messages_v2", False),
        ("MAX_TOKEN_COUNT", "100000000", False),
        ("HF_TOKEN", "anything-at-all", True),
        ("GITHUB_TOKEN", "ghp_" + "a1b2" * 9, True),
        ("AWS_SECRET_ACCESS_KEY", "abc/def+ghi", True),
        ("DB_PASSWORD", "<correct horse>", True),
    ],
)
def test_only_real_secrets_are_masked(monkeypatch, name, value, is_masked):
    assert secrets_in_flags([f"--{name.lower()}", value]) == [value] * is_masked
    monkeypatch.setenv(name, value)
    assert redact(f"a {value} b") == ("a *** b" if is_masked else f"a {value} b")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("http://me:p@ss@host/a", "http://***@host/a"),
        (f"https://{KEY}@host/a", "https://***@host/a"),
        (f"https://host/a?b=1&X-Amz-Signature={KEY}&c=2", "https://host/a?b=1&X-Amz-Signature=***&c=2"),
        ("https://host:8080/a@b?key=username ssh://git@host", "https://host:8080/a@b?key=username ssh://git@host"),
    ],
)
def test_an_error_message_shows_no_secret_of_a_url(text, shown):
    assert redact(text) == shown
