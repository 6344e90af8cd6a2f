"""The supervisor behind launch.sh: it starts train.py on every node, and restarts it after a crash or a hang.

Nothing here imports torch. A job is one `launch.sh start` with all its restarts and resumes. An attempt is one
launch of the ranks. These processes take part:

    launch.sh -> command line -> supervisor -> one agent per node -> that node's ranks

The command line
    install             finds a Python that has the packages, or builds .venv
    __main__, commands  start, resume, stop, status and logs
    job, job_lookup     a job's files under runs/.launch/, and which job a command means
    relocation          follows a project that was copied or moved
    display, log_tail   what `status` and `logs` print

The supervisor, a background process
    supervisor          base class: state.json and stop requests
    job_log             writes the log
    leader              the restart loop, one per job. Start reading here.
    follower            without a hostfile, runs the agent on each node with NODE_RANK > 0
    cluster             the leader's connections to the agents
    listener            the leader's port: lets followers in, and drops other clients
    rendezvous          decides each node's number of ranks, MASTER_ADDR and MASTER_PORT
    outcome             decides how an attempt ended

On each node
    node                the agent, like torchrun's: starts the ranks, reports on them and kills them
    attempt_folder      where the ranks write their status for the agent
    ranks               the ranks' environment and processes
    deepspeed_launcher  DeepSpeed's per-node launcher, which starts the ranks if there is a hostfile
    processes, gpus     finds a job's processes; counts the GPUs

Shared
    protocol            the messages between the leader and an agent
    connection, ssh     how those travel
    layout              the nodes, from the hostfile or from NNODES and NODE_RANK
    arguments           what the supervisor reads from train.py's arguments, such as --start_over
    environment         the variables that are forwarded to the nodes and saved for `resume`
    timeouts            the ZEROLOOP_*_SECONDS variables
"""
