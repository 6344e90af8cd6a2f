"""All access to DeepSpeed's private parts."""
