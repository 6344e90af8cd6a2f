"""Tells one of torchrun's restarts from the next.

torchrun may keep its store over a restart, so each attempt needs keys of its own. TORCHELASTIC_RESTART_COUNT cannot
name them, because each node's agent counts only the failures that it saw itself.
"""

import time
import uuid
from datetime import timedelta

from torch.distributed import DistStoreError, PrefixStore, Store

POLL_SECONDS = 0.02


def agree_on_attempt(store: Store, rank: int, world_size: int, timeout: timedelta) -> str:
    """Returns a new name, the same on all ranks.

    Each rank asks under a random key, so it cannot read an answer that an earlier attempt left behind.
    """
    store = PrefixStore("zeroloop/attempts", store)
    own_id = uuid.uuid4().hex
    if rank != 0:
        store.set(f"question/{rank}", own_id)
        attempt = store.get(f"answer/{own_id}").decode()
        store.set(f"{attempt}/{rank}", "")
        return attempt

    deadline = time.monotonic() + timeout.total_seconds()
    for other_rank in range(1, world_size):
        while not store.check([f"{own_id}/{other_rank}"]):
            if time.monotonic() > deadline:
                raise DistStoreError(f"Rank {other_rank} did not join within {timeout}.")
            question = store.get(f"question/{other_rank}").decode()  # it may still be an earlier attempt's
            store.set(f"answer/{question}", own_id)
            time.sleep(POLL_SECONDS)
    return own_id
