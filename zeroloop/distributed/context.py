"""Joining the ranks, and what they tell each other on the host, never through the GPU."""

import importlib
import json
import logging
import os
import socket
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import deepspeed
import psutil
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.constants import default_pg_timeout

from zeroloop.config import UserError
from zeroloop.run.status import REFUSED

T = TypeVar("T")

PATIENCE = timedelta(days=1)  # one rank may download a model or tokenise a corpus while the others wait
STRANDED_SECONDS = 30.0  # how long a rank with a mistake to report waits for the others to come and hear it


class Ranks:
    def __init__(self) -> None:
        self.rank, self.count = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.node = self.rank - self.local_rank  # a node is known by its first rank
        self.store: Any = None
        self.group: Any = None  # gloo's, for what the hosts tell each other
        self.members: list[dict[str, Any]] = []

    def meet(self, problem: str | None = None, patience: timedelta = default_pg_timeout, spoke: bool = False) -> None:
        """Find the others. A rank that met a mistake beforehand comes too, or they would wait for it in vain."""
        place = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        try:
            store = dist.HashStore() if self.count == 1 else next(dist.rendezvous("env://", timeout=patience))[0]
        except ValueError as error:
            raise UserError(f"WORLD_SIZE is {self.count}: {error}. Use a launcher, or unset WORLD_SIZE.") from None
        except dist.DistNetworkError as error:
            if "EADDRINUSE" in str(error):
                raise UserError(f"The port of {place} is in use. Choose another with --master_port.") from None
            raise
        # torchrun keeps its store over a restart.
        store = dist.PrefixStore(f"zeroloop/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        store.add(f"spoke/{self.node}", int(spoke))
        address = address_towards(os.environ["MASTER_ADDR"]) if self.count > 1 else None
        me = {"host": socket.gethostname(), "pid": os.getpid(), "node": self.node, "address": address}
        store.set(f"member/{self.rank}", json.dumps(me | {"problem": problem}))
        self.members = [json.loads(store.get(f"member/{rank}")) for rank in range(self.count)]
        self.store = store
        self.raise_first([member["problem"] for member in self.members])

    def connect(self) -> torch.device:
        """Meet, choose the device, and make the engine's process group and the host's."""
        kind, gpus, problem = get_accelerator().device_name(), torch.cuda.device_count(), None
        if kind not in ("cuda", "cpu"):
            problem = f"zeroloop runs on CUDA or the CPU, and DeepSpeed chose {kind}. Set DS_ACCELERATOR=cpu."
        elif kind == "cuda" and self.local_rank >= gpus:
            problem = (
                f"There are more ranks than GPUs on {socket.gethostname()}, which shows {gpus}. "
                "Lower --num_gpus or the hostfile's slots, or check CUDA_VISIBLE_DEVICES."
            )
        self.meet(problem)
        # DeepSpeed reads these, and under plain `python` nobody has set them.
        os.environ.update(RANK=str(self.rank), LOCAL_RANK=str(self.local_rank), WORLD_SIZE=str(self.count))
        device = torch.device("cuda", self.local_rank) if kind == "cuda" else torch.device("cpu")
        if kind == "cuda":
            torch.cuda.set_device(device)
        self.keep_gloo_off_the_wrong_interface()
        backend = "nccl" if kind == "cuda" else "gloo"
        dist.init_process_group(
            backend,
            store=dist.PrefixStore("groups", self.store),
            rank=self.rank,
            world_size=self.count,
            timeout=default_pg_timeout,
            # As in DeepSpeed: a bound device makes later groups split this one, which can fail on a single rank.
            device_id=device if kind == "cuda" and self.count > 1 else None,
        )
        self.group = dist.new_group(backend="gloo", timeout=PATIENCE) if self.count > 1 else None
        skip_shared_memory_op()
        deepspeed.init_distributed(backend, auto_mpi_discovery=False)
        if kind == "cuda" and self.count == 1:
            name_the_barrier_device(device)
        return device

    def keep_gloo_off_the_wrong_interface(self) -> None:
        """Gloo listens wherever the host's name resolves, which on Debian and in containers no other node can reach."""
        address: str | None = "127.0.0.1"
        if len(self.nodes()) > 1:
            last = self.members[-1]["address"]
            address = address_towards(last) if self.node == 0 and last else self.members[self.rank]["address"]
        for interface, addresses in psutil.net_if_addrs().items():
            if any(each.address == address for each in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

    def on_node(self, node: int) -> list[int]:
        return [rank for rank, member in enumerate(self.members) if member["node"] == node]

    def nodes(self) -> list[int]:
        return sorted({member["node"] for member in self.members})

    def name(self, rank: int) -> str:
        """A rank's node, for a message."""
        member = self.members[rank]
        return f"node {self.nodes().index(member['node'])} ({member['host']})"

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raised it. This is the one message that every step costs."""
        if self.count == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MAX, group=self.group)
        return votes.bool().tolist()

    def together(self, function: Callable[..., T], *arguments: Any) -> T:
        result: Any = None
        try:
            result = function(*arguments)
        except UserError as error:
            # The others may be waiting for this rank inside the function, where only the alarm reaches them.
            alarm = threading.Timer(STRANDED_SECONDS, self.raise_alarm, (REFUSED, str(error)))
            alarm.start()
            try:
                problems = self.gather(str(error) or "A setting, file or row is wrong.")
            finally:
                alarm.cancel()
        else:
            problems = self.gather("")
        self.raise_first(problems)
        return result

    def raise_first(self, problems: list[Any]) -> None:
        for rank, problem in enumerate(problems):
            if problem:
                everywhere = all(problems[node] == problem for node in self.nodes()) or len(self.nodes()) == 1
                raise UserError(problem if everywhere else f"On {self.name(rank)}: {problem}")

    def raise_alarm(self, state: str, message: str) -> tuple[str, str]:
        """Tell every rank, wherever it is, that the run is over. The first alarm stands, and is returned."""
        state, message = json.loads(self.store.compare_set("alarm", "", json.dumps([state, message])))
        return state, message


def address_towards(host: str) -> str | None:
    """This machine's address on its route to a host. Connecting a datagram socket sends nothing."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 9))
            return probe.getsockname()[0]
    except OSError:
        return None


def skip_shared_memory_op() -> None:
    """On a CPU, DeepSpeed compiles an optional op as it starts: a minute with a compiler, and a crash without one."""
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # type: ignore[attr-defined]


def name_the_barrier_device(device: torch.device) -> None:
    """DeepSpeed's barriers name no device, so with none bound NCCL warns of a hang at the first checkpoint."""
    backend: Any = deepspeed.comm.comm.cdb
    backend.barrier = lambda group=None, async_op=False, device_ids=None: dist.barrier(group, async_op, [device.index])


def silence_libraries() -> None:
    """Leave their errors and the download bars. TRANSFORMERS_VERBOSITY brings the rest back."""
    import huggingface_hub.utils
    import transformers

    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        for library in ("DeepSpeed", "bitsandbytes"):
            logging.getLogger(library).setLevel(logging.ERROR)
        transformers.logging.set_verbosity_error()
        hidden = huggingface_hub.utils.are_progress_bars_disabled()
        transformers.logging.disable_progress_bar()
        if not hidden:
            huggingface_hub.utils.enable_progress_bars()


def measure_memory(device: torch.device, local_ranks: int) -> tuple[str, int]:
    """This rank's hardware, and the bytes that it may use."""
    host = psutil.virtual_memory()
    if device.type == "cpu":
        return f"CPU, {host.total / 2**30:.0f} GiB", host.total // local_ranks
    gpu = torch.cuda.get_device_properties(device)
    # Where memory is unified, CUDA counts the host's file cache as taken.
    free = host.available // local_ranks if gpu.is_integrated else torch.cuda.mem_get_info(device)[0]
    return f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB", free
