"""What the released `Model` held as `operations`."""

from zeroloop.compat.aliases import alias
from zeroloop.model.head import score_in_torch
from zeroloop.model.log_prob_model import LogProbModel


class Operations:
    norm = alias("ops.rms_norm")
    norm_backward = alias("ops.rms_norm_backward")
    rotate = alias("ops.apply_rope")
    attention_kernel = alias("ops.attention_kernel")
    gate = alias("ops.glu")
    gate_backward = alias("ops.glu_backward")
    down = alias("ops.lora_a_forward")
    down_backward = alias("ops.lora_a_backward")

    def __init__(self, model: LogProbModel) -> None:
        # Imported here, since the released root files must also train with `fast` deleted.
        from zeroloop.fast.operations import TorchOps

        self.ops = TorchOps()
        self.score = model.head.kernel or score_in_torch
        if model.head.kernel:
            from zeroloop.fast.kernels.operations import TritonOps

            self.ops = TritonOps()
