"""Manifests, the shard index, replication between nodes, and atomic writes."""
