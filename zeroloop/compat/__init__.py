"""The names that release 0.1.0 exported, as thin wrappers of today's. Copies of its root files import them.

Nothing else in the package uses this folder, and there is no need to read it.
"""
