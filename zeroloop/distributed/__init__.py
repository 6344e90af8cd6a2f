"""Rank and world size, launchers' environments, host-side collectives, and shutting all ranks down together."""
