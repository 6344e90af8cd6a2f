"""Rank and world size, host-side collectives, and shutdown."""
