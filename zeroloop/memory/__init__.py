"""The memory estimate, and the choice of ZeRO stage, micro-batch size and recomputation."""
