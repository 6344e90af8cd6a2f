"""Who the ranks are, how they find each other, and the collectives that they run on the host.

Host-side collectives go through a gloo group of their own. They never wait for the GPU, and they may take much longer
than NCCL's timeout allows.
"""

import json
import os
import socket
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import ParamSpec, TypedDict, TypeVar, cast

import torch
from deepspeed.constants import default_pg_timeout
from torch.distributed import DistNetworkError, HashStore, PrefixStore, ProcessGroup, ReduceOp, Store, distributed_c10d

from zeroloop.config import UserError
from zeroloop.config.exit_states import REFUSED
from zeroloop.distributed import launcher, network
from zeroloop.distributed.device import choose_device
from zeroloop.distributed.elastic import agree_on_attempt
from zeroloop.distributed.schedulers import adopt_scheduler_variables

T = TypeVar("T")
P = ParamSpec("P")

DEFAULT_TIMEOUT = timedelta(hours=2)  # under ZeRO-3, the ranks wait in a collective while one reads the weights
HOST_GROUP_TIMEOUT = timedelta(days=1)  # one rank may download a model or tokenize a corpus while the others wait
ABORT_AFTER_SECONDS = 30.0  # how long a rank with a user error waits for the others to reach the next collective
ABORT_KEY = "abort"


class RankInfo(TypedDict):
    """What each rank tells the others at the rendezvous."""

    host: str
    pid: int
    node: int
    address: str | None
    error: str | None  # a user error that it met before the rendezvous


class DistContext:
    """This process's place among the ranks. Every rank must call the collective methods in the same order."""

    def __init__(self, rank: int = 0, world_size: int = 1, local_rank: int = 0) -> None:
        self.rank = rank
        self.world_size = world_size
        self.local_rank = local_rank
        self.node = rank - local_rank  # a node is identified by its first rank
        self.device = torch.device("cpu")
        # How long a rank waits for the others, at the rendezvous and in a collective.
        self.timeout = default_pg_timeout if "DEEPSPEED_TIMEOUT" in os.environ else DEFAULT_TIMEOUT
        self.store: Store | None = None
        self.host_group: ProcessGroup | None = None
        self.rank_infos: list[RankInfo] = []
        self.heartbeat: Callable[[], None] = lambda: None  # called when the ranks have met, as a sign of progress

    @classmethod
    def from_environment(cls, timeout_seconds: float | None = None) -> "DistContext":
        """From the variables that `deepspeed`, `torchrun`, `srun` or `mpirun` set. Plain `python` has one rank."""
        adopt_scheduler_variables()
        launcher.fix_local_rank()
        dist = cls(
            rank=int(os.environ.get("RANK", 0)),
            world_size=int(os.environ.get("WORLD_SIZE", 1)),
            local_rank=int(os.environ.get("LOCAL_RANK", 0)),
        )
        if timeout_seconds:
            dist.timeout = timedelta(seconds=timeout_seconds)
        return dist

    # Joining

    def rendezvous(self) -> Store:
        """Choose this rank's device and meet the other ranks. Returns the store for `init_process_group`."""
        error = None
        try:
            launcher.check_hostfile()
            self.device = choose_device(self.local_rank)
        except UserError as caught:
            error = str(caught)
        # A short ddp_timeout is meant for collectives. Ranks may need longer than that just to start.
        store = self.exchange_rank_infos(error, max(self.timeout, default_pg_timeout))
        self.check_ranks_are_consecutive()
        set_timeout_of_later_groups(self.timeout)

        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        address = self.reachable_address()
        network.bind_gloo_to(address)
        if len(self.nodes) > 1:
            network.bind_nccl_to(address)
        # DeepSpeed reads these, and under plain `python` nothing has set them.
        os.environ.update(RANK=str(self.rank), LOCAL_RANK=str(self.local_rank), WORLD_SIZE=str(self.world_size))
        return PrefixStore("groups", store)

    def create_host_group(self) -> None:
        """Call it after `init_process_group`."""
        if self.world_size > 1:
            timeout = max(self.timeout, HOST_GROUP_TIMEOUT)
            self.host_group = cast(ProcessGroup, torch.distributed.new_group(backend="gloo", timeout=timeout))

    def exchange_rank_infos(
        self, error: str | None, timeout: timedelta = default_pg_timeout, error_printed: bool = False
    ) -> Store:
        """A rank that has already met a user `error` comes too, so that all ranks raise it and none waits in vain."""
        store = self.connect_to_store(timeout)
        attempt = "0"
        if "TORCHELASTIC_RESTART_COUNT" in os.environ:
            attempt = agree_on_attempt(store, self.rank, self.world_size, timeout)
        store = PrefixStore(f"zeroloop/{attempt}", store)
        store.add(f"printed/{self.node}", int(error_printed))

        address = network.address_towards(os.environ["MASTER_ADDR"]) if self.world_size > 1 else None
        info = RankInfo(host=socket.gethostname(), pid=os.getpid(), node=self.node, address=address, error=error)
        store.set(f"rank/{self.rank}", json.dumps(info))
        self.rank_infos = [json.loads(store.get(f"rank/{rank}")) for rank in range(self.world_size)]
        self.store = store
        self.raise_first_error([info["error"] for info in self.rank_infos])
        return store

    def connect_to_store(self, timeout: timedelta) -> Store:
        if self.world_size == 1:
            return HashStore()  # in this process, so it opens no port
        try:
            store, _, _ = next(torch.distributed.rendezvous("env://", timeout=timeout))
        except ValueError as error:
            raise UserError(
                f"WORLD_SIZE is {self.world_size}: {error}. Use a launcher, or unset WORLD_SIZE. Under mpirun, pass "
                "the first node's address to every rank: -x MASTER_ADDR=..."
            ) from None
        except DistNetworkError as error:
            if "EADDRINUSE" not in str(error):
                raise
            endpoint = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
            raise UserError(f"The port of {endpoint} is in use. Choose another with --master_port.") from None
        return store

    def check_ranks_are_consecutive(self) -> None:
        """A node is known by its first rank, so each rank must be on that one's host."""
        for rank, info in enumerate(self.rank_infos):
            if info["node"] < 0 or self.rank_infos[info["node"]]["host"] != info["host"]:
                raise UserError(
                    f"Rank {rank} is on {info['host']}, apart from the ranks before it on its node. Number the ranks "
                    "node by node, as mpirun's --map-by slot does."
                )

    def reachable_address(self) -> str | None:
        """The address at which the other ranks can reach this one."""
        if len(self.nodes) == 1:
            return network.LOOPBACK
        last_address = self.rank_infos[-1]["address"]
        if self.node == 0 and last_address:  # its route to MASTER_ADDR, which is itself, may be loopback
            return network.address_towards(last_address)
        return self.rank_infos[self.rank]["address"]

    # Nodes

    @property
    def nodes(self) -> list[int]:
        return sorted({info["node"] for info in self.rank_infos})

    def ranks_on(self, node: int) -> list[int]:
        return [rank for rank, info in enumerate(self.rank_infos) if info["node"] == node]

    def node_name(self, rank: int) -> str:
        """The node of a rank, as messages name it."""
        info = self.rank_infos[rank]
        return f"node {self.nodes.index(info['node'])} ({info['host']})"

    # Host-side collectives

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            torch.distributed.all_gather_object(values, value, group=self.host_group)
        return values

    def broadcast_object(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        return self.all_gather_object(value)[0]

    def first_not_none(self, value: T | None) -> T | None:
        """The value of the lowest rank that has one, on every rank."""
        return next((gathered for gathered in self.all_gather_object(value) if gathered is not None), None)

    def barrier(self) -> None:
        self.all_gather_object(None)

    def any_rank(self, *flags: bool) -> list[bool]:
        """For each flag, whether it is true on any rank. It is cheap enough to call at every step."""
        if self.world_size == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        torch.distributed.all_reduce(votes, ReduceOp.MAX, group=self.host_group)
        return votes.bool().tolist()

    def raise_on_all_ranks(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `function` on every rank. If it raises UserError on any rank, all ranks raise that error."""
        try:
            result = function(*args, **kwargs)
        except UserError as error:
            # The other ranks may be blocked in a collective inside `function`, where only an abort reaches them.
            abort = threading.Timer(ABORT_AFTER_SECONDS, self.request_abort, (REFUSED, str(error)))
            abort.start()
            try:
                errors = self.all_gather_object(str(error) or "A setting, file or row is wrong.")
            finally:
                abort.cancel()
        else:
            errors = self.all_gather_object("")
        self.raise_first_error(errors)
        self.heartbeat()
        return result

    def local_rank0_first(self, function: Callable[..., T], *args: object) -> T:
        """Like `raise_on_all_ranks`, but each node's local rank 0 goes first and fills the caches for the others."""
        if self.local_rank == 0:
            result = self.raise_on_all_ranks(function, *args)
            self.raise_on_all_ranks(lambda: None)
            return result
        self.raise_on_all_ranks(lambda: None)
        return self.raise_on_all_ranks(function, *args)

    def raise_first_error(self, errors: Sequence[str | None]) -> None:
        """`errors` has an entry for each rank. The message names the node, unless all nodes have the same error."""
        for rank, error in enumerate(errors):
            if not error:
                continue
            if len(self.nodes) <= 1 or all(errors[node] == error for node in self.nodes):
                raise UserError(error)
            raise UserError(f"On {self.node_name(rank)}: {error}")

    def request_abort(self, state: str, message: str) -> tuple[str, str]:
        """Tell every rank through the store that the run is over. Returns the first request, which is the one kept."""
        assert self.store is not None
        state, message = json.loads(self.store.compare_set(ABORT_KEY, "", json.dumps([state, message])))
        return state, message


def set_timeout_of_later_groups(timeout: timedelta) -> None:
    """DeepSpeed trains on a copy of the world's group, which it makes with torch's default timeout, not with ours."""
    vars(distributed_c10d).update(default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)
