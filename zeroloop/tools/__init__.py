"""The `zeroloop` command: cli.py dispatches to one module for each subcommand. launch/ is launch.sh's supervisor."""
