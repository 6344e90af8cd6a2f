"""Turns the nodes' facts into launch plans: how many ranks each node starts, and where they meet.

Only GPUs and the port are checked here. The ranks themselves compare code, packages, settings and data.
"""

from zeroloop.config import UserError
from zeroloop.tools.launch.layout import LOOPBACK, Layout
from zeroloop.tools.launch.protocol import LaunchPlan, NodeFacts


def plan_launch(
    layout: Layout, names: list[str], facts: list[NodeFacts], is_remote: list[bool], first_attempt: bool
) -> list[LaunchPlan]:
    """Return each node's plan. All the lists are indexed by node rank."""
    job_has_gpus = any(node["gpus"] for node in facts)
    ranks_per_node = []
    for name, node in zip(names, facts, strict=True):
        num_ranks = node["slots"] or node["gpus"] or 1
        if job_has_gpus and num_ranks > node["gpus"]:
            raise UserError(
                f"There are more ranks ({num_ranks}) than GPUs ({node['gpus']}) on {name} ({node['host']}). Lower "
                "--num_gpus, NPROC_PER_NODE or the hostfile's slots, or check nvidia-smi and CUDA_VISIBLE_DEVICES."
            )
        ranks_per_node.append(num_ranks)

    master_port = facts[0]["port"]
    if master_port is None:
        raise port_in_use_error(layout.master_port, facts[0]["host"])
    master_addr = LOOPBACK
    if layout.num_nodes > 1:
        master_addr = layout.master_addr or infer_master_addr(facts, is_remote)

    return [
        LaunchPlan(
            node=node_rank,
            slots=ranks_per_node,
            address=master_addr,
            port=str(master_port),
            hostfile=bool(layout.hosts),
            first_attempt=first_attempt,
        )
        for node_rank in range(layout.num_nodes)
    ]


def infer_master_addr(facts: list[NodeFacts], is_remote: list[bool]) -> str:
    """Node 0's address on the network that ssh took. `hostname -I`, which DeepSpeed asks, may name any network."""
    candidates = []
    for node_rank, node in enumerate(facts):
        # On this machine, SSH_CONNECTION describes the user's own login.
        if not is_remote[node_rank] or not node["route"]:
            continue
        client_address, *own_address = node["route"]
        if node_rank == 0:
            candidates += own_address
        else:
            candidates.append(client_address)  # the client is this machine, which is usually node 0
    for address in candidates:
        if not address.startswith(("127.", "::1")):
            return address
    return LOOPBACK


def port_in_use_error(port: int, host: str) -> UserError:
    return UserError(f"Port {port} on {host} is in use, or not allowed. Choose another MASTER_PORT or --master_port.")
