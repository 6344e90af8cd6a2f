"""Triton kernels. Each has a plain PyTorch twin, and the tests in tests/gpu/ hold both against higher precision.

operations.py     `TritonOps`, which gives the fused layers the kernels of the next six files
attention.py      FlashAttention for packed sequences, on Hopper
rms_norm.py       RMSNorm's backward pass
rope.py           rotary position embedding, in place
glu.py            GeGLU, and the activation functions
lora.py           LoRA's A matmul, with dropout inside it
lora_glu.py       the MLP's activation, with the LoRA matmuls on either side of it
reduction.py      the sum of several programs' partial results
experts.py        a layer's routed experts, from the kernels of the next two files
routed_matmul.py  their grouped matmuls, with LoRA and the bias inside
routed_glu.py     their activation
delta_net.py      the gated delta net, from fla-core's kernels and the next file's
causal_conv.py    its short convolution
cross_entropy.py  the head's log-probabilities and their gradient
optimizer.py      AdamW and gradient accumulation
self_check.py     launching some of them once, before training relies on them
compiling.py      compiling several at once, which shortens a first run's start

In the kernels, `offs_*` are the indices of a tile along one axis, and BLOCK_* are its sizes, which are powers of two.
The axis m runs over tokens, and r over the LoRA rank. In attention n runs over keys, and elsewhere over features.
Tensors are contiguous unless a stride is passed. Offsets that can exceed 2**31 are computed in int64.

A new value of a constexpr compiles a new kernel, and so does an integer that is newly 1 or a multiple of 16. That must
not happen while a CUDA graph is captured. So whatever varies between micro-batches is listed in `do_not_specialize`.
"""
