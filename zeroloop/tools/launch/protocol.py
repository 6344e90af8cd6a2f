"""The messages between the leader and a node's agent. One attempt goes like this:

    leader                            agent
       | -- work ----------------------> |   what to run
       | <--------------------- facts -- |   the node's GPUs, addresses and a free port
       | -- plan ----------------------> |   sent once all nodes have answered; the agent starts its ranks
       | <-- exits, status, output ----- |   every heartbeat
       | -- state, stop ---------------> |   every heartbeat
       | -- end -----------------------> |   the agent kills what is left, and closes the connection

The keys are a wire format. Nodes with different versions of zeroloop must get as far as starting their ranks, which
compare code and packages and name what differs.
"""

from typing import TypedDict

MAX_COUNT = 2**16  # of nodes, and of a node's GPUs or ranks


class Progress(TypedDict, total=False):
    """What a run's status and a job's state have in common. zeroloop/run/status.py describes each key."""

    state: str
    message: str
    phase: str
    output_dir: str | None
    step: int | None
    total_steps: int | None
    loss: float | None
    tokens_per_second: float | None
    seconds_per_step: float | None
    seconds_left: float | None
    last_checkpoint: str | None


class RunStatus(Progress, total=False):
    """What a node's local rank 0 writes to the file that ZEROLOOP_STATUS names. Empty until train.py has loaded."""

    progress_time: float
    pids: list[int]
    nodes: list[dict[str, object]]


class JobState(Progress, total=False):
    """A job's state.json, which its supervisor writes and `status` shows."""

    nodes: dict[str, str]  # each node's name, and its phase in words
    restarts: int
    log_problem: str  # why the log is incomplete, if it is
    exit_status: int  # present only once the supervisor has ended the job


class Work(TypedDict, total=False):
    """What a node is to run. Empty when sent to a follower, which has its own."""

    root: str  # the folder of train.py
    folder: str  # the job's folder
    arguments: list[str]  # for train.py
    recipe: str | None  # the text of the settings that the run saved, once there are any
    node: int  # node rank
    nodes: int  # number of nodes
    slots: int | None  # ranks on this node; None means one per GPU
    port: int  # the MASTER_PORT that node 0 should try; 0 means any free port
    variables: dict[str, str]  # environment variables for the ranks


class NodeFacts(TypedDict):
    """An agent's answer to its work."""

    node: int  # these three are as in Work
    nodes: int
    slots: int | None
    host: str
    gpus: int
    port: int | None  # a free port for the ranks' rendezvous; None if it is busy, and on all nodes but node 0
    route: list[str]  # [the ssh client's address, this node's address], or empty without ssh


def are_valid_facts(facts: object) -> bool:
    """Whether what came through the leader's port is a follower's NodeFacts."""
    if not isinstance(facts, dict) or not facts.keys() >= NodeFacts.__required_keys__:
        return False
    counts = [facts["node"], facts["nodes"], facts["gpus"], facts["slots"] or 0]
    if not all(isinstance(count, int) and 0 <= count < MAX_COUNT for count in counts):
        return False
    has_host = isinstance(facts["host"], str) and facts["host"].isprintable()
    has_route = isinstance(facts["route"], list) and all(isinstance(address, str) for address in facts["route"])
    return has_host and has_route and 0 < facts["node"] < facts["nodes"]


class LaunchPlan(TypedDict):
    """What an agent needs to start its ranks."""

    node: int  # the receiver's node rank
    slots: list[int]  # number of ranks on each node, by node rank
    address: str  # MASTER_ADDR
    port: str  # MASTER_PORT
    hostfile: bool  # whether the nodes come from a hostfile
    first_attempt: bool  # of the job, so neither a restart nor a resume


class LeaderMessage(TypedDict, total=False):
    work: Work
    plan: LaunchPlan
    state: JobState  # a follower copies it, so that `status` works on every node
    stop: bool  # save at the end of this step, and exit
    end: list[str]  # the attempt's outcome: [state, message]


class AgentMessage(TypedDict, total=False):
    facts: NodeFacts
    exits: list[int | None]  # each child process's exit status: None while it runs, -N if signal N killed it
    status: RunStatus
    vanished: bool  # a rank's process is gone, though the status says that it is running
    output: str  # what the ranks have printed since the last message
    shutting_down: bool  # the agent got SIGTERM
    stop: bool  # the user gave `stop` on a follower's node
    stop_now: bool  # likewise `stop --now`
