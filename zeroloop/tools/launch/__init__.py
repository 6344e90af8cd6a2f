"""What stands behind launch.sh. Nothing here imports torch."""
