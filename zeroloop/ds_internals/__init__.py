"""All access to DeepSpeed's private parts, and nothing else. This folder is why DeepSpeed is pinned to 0.20.

docs/deepspeed.md lists each patch, why it exists and what turns it off.
"""
