"""What the released `Run` held as `peers`, `ending` and `skips`."""

from zeroloop.compat.aliases import alias
from zeroloop.distributed.context import DistContext
from zeroloop.distributed.shutdown import Shutdown
from zeroloop.run.lifecycle import Lifecycle


class Peers:
    rank = alias("dist.rank")
    count = alias("dist.world_size")
    local_rank = alias("dist.local_rank")
    node = alias("dist.node")
    store = alias("dist.store")
    group = alias("dist.host_group")
    members = alias("dist.rank_infos")
    on_node = alias("dist.ranks_on")
    name = alias("dist.node_name")
    gather = alias("dist.all_gather_object")
    any = alias("dist.any_rank")
    together = alias("dist.raise_on_all_ranks")
    raise_first = alias("dist.raise_first_error")
    raise_alarm = alias("dist.request_abort")

    def __init__(self, dist: DistContext) -> None:
        self.dist = dist

    def nodes(self) -> list[int]:
        return self.dist.nodes


class Ending:
    dismiss = alias("shutdown.stop_watcher")
    leave = alias("shutdown.abort")

    def __init__(self, shutdown: Shutdown) -> None:
        self.shutdown = shutdown


class Skips:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self.lifecycle = lifecycle

    def counts(self) -> tuple[int, int]:
        metrics = self.lifecycle.metrics
        if metrics is None:
            return 0, 0
        return metrics.skipped.total, metrics.skipped.consecutive

    @property
    def total(self) -> int:
        return self.counts()[0]

    @property
    def in_a_row(self) -> int:
        return self.counts()[1]

    def reach(self, in_a_row: int) -> bool:
        return self.in_a_row >= in_a_row
