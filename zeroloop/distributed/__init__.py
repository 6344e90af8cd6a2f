"""Rank and world size, launchers' environments, devices and cores, host-side collectives, and shutdown."""
