"""What stands behind launch.sh. Nothing here imports torch.

__main__   what the user types; it starts a supervisor in a session of its own, and reads what that writes
leader     the supervisor, one for each job: starts the run again after a crash or a hang
cluster    how it reaches the nodes, by ssh or on MASTER_PORT, and what it checks
node       one on each node: starts its ranks, reports on them, and ends them when its link closes
follower   without ssh, what runs `node` on the other nodes
"""
