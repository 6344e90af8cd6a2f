"""What the other ranks say when one dies without a word. The supervisor reads this too, so it imports no torch."""

import re

# A user who sets one of these wants torch's C++ warnings, which are otherwise hidden.
CPP_DEBUG_VARIABLES = {"TORCH_CPP_LOG_LEVEL", "TORCH_DISTRIBUTED_DEBUG", "NCCL_DEBUG"}
LOST_RANK = "Another rank has died, or its node cannot be reached. The cause is in its own output."
# What gloo, NCCL and the store raise on the ranks that are left.
LOST_RANK_ERROR = re.compile(
    r"gloo.*(Connection (closed|reset) by peer|Broken pipe)|remote process exited|Connection was likely closed"
)


def is_lost_rank_error(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(LOST_RANK_ERROR.search(str(error)))
