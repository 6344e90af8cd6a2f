"""Optional speed. Delete this folder, and everything still trains, on the model's own layers.

setup.py            the three calls that train.py makes
decoder.py          the fused decoder: layer.py, mlp.py and blocks.py, with their backward passes written out
flat_parameters.py  many parameters as views of a few flat ones
cuda_graphs.py      replaying the layers' passes
operations.py       the elementwise work in plain PyTorch; kernels/ has the same in Triton
vision_tower.py     shortcuts in Qwen's vision tower
"""

from zeroloop.fast.setup import fuse_layers, speed_up_step, speed_up_vision_tower

__all__ = ["fuse_layers", "speed_up_step", "speed_up_vision_tower"]
