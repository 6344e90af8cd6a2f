"""Optional speed. Delete this folder, and everything still trains, on the model's own layers.

setup.py               the three calls that train.py makes
blocks.py              the convention behind the hand-written backward passes; read it before the next three
decoder.py, layer.py   the fused decoder and its layers
attention.py, mlp.py   the two halves of a layer
linear.py, norm.py     what those are built from, with lora.py and dropout.py
operations.py          the elementwise work in plain PyTorch; kernels/ has the same in Triton
by_block.py            the same blocks inside any other architecture's own layers
module_checks.py       whether a model's modules can be fused
flat_parameters.py     many parameters as views of a few flat ones
sharded_decoder.py     the fused decoder under ZeRO-3, with layer_gather.py, sharded_flats.py and shard_layout.py
sharded_layers.py      a model's own layers under ZeRO-3, gathered in the same way
cuda_graphs.py         replaying the fused layers' passes, with graph_buckets.py
vision_tower.py        shortcuts in Qwen's vision tower
"""

from zeroloop.fast.setup import fuse_layers, speed_up_step, speed_up_vision_tower

__all__ = ["fuse_layers", "speed_up_step", "speed_up_vision_tower"]
