"""The supervisor of a node with NODE_RANK > 0. For each attempt it connects to the leader, and runs this node's agent.

It decides nothing about restarts. It keeps a log and a state.json of its own, so that `logs`, `status` and `stop` work
on its node too.
"""

import socket
import time

from zeroloop.config import UserError
from zeroloop.tools.launch import timeouts
from zeroloop.tools.launch.connection import ConnectionToLeader
from zeroloop.tools.launch.environment import forwarded_variables
from zeroloop.tools.launch.layout import NETWORK_FIX
from zeroloop.tools.launch.node import NodeAgent
from zeroloop.tools.launch.outcome import CRASHED, STOPPED_BEFORE_TRAINING, Outcome
from zeroloop.tools.launch.protocol import AgentMessage, LeaderMessage, Work
from zeroloop.tools.launch.supervisor import Supervisor

CONNECT_TIMEOUT_SECONDS = 5
RECONNECT_SECONDS = 0.5
LEADER_LOST = Outcome(CRASHED, "The link to node 0 was lost.")


class Follower(Supervisor):
    def run(self) -> Outcome:
        layout = self.layout
        this_node = Work(
            node=layout.node_rank,
            nodes=layout.num_nodes,
            slots=layout.nproc_per_node,
            variables=forwarded_variables(),
        )
        # Only a job's first start gives up on the leader. After a power cut, node 0 may take any time to come back.
        wait_forever = self.job.resumed
        deadline = time.monotonic() + timeouts.WAIT.seconds()
        last_logged = ""
        while not self.should_stop():
            try:
                sock = socket.create_connection((layout.master_addr, layout.master_port), CONNECT_TIMEOUT_SECONDS)
            except OSError as error:
                reason = error.strerror or str(error)
            else:
                agent = NodeAgent(ConnectionToLeader.from_socket(sock), self.job.work() | this_node)
                outcome = agent.serve(self.on_heartbeat) or LEADER_LOST
                self.end_attempt_in_log(outcome, [agent.status])
                if not outcome.should_restart:
                    return outcome
                if agent.processes:  # the ranks had been started
                    if self.should_stop():
                        return outcome.stopped_without_saving()
                    self.log.add_event(f"{outcome.message} Restarting from the last checkpoint.")
                    wait_forever = True
                    last_logged = ""
                    continue
                reason = "what listens there is not waiting for this node"

            waiting_for = f"node 0 at {layout.master_addr}:{layout.master_port} ({reason})"
            if not wait_forever and time.monotonic() > deadline:
                raise UserError(f"Gave up waiting for {waiting_for}. {NETWORK_FIX}")
            if waiting_for != last_logged:
                self.log.add_event(f"Waiting for {waiting_for}.")
                self.update_state({"phase": "starting", "nodes": {"node 0": "not reached"}})
                last_logged = waiting_for
            time.sleep(RECONNECT_SECONDS)
        return STOPPED_BEFORE_TRAINING

    def on_heartbeat(self, report: AgentMessage, messages: list[LeaderMessage]) -> AgentMessage:
        """Log this node's output and copy the leader's state. Returns this node's stop requests, for the leader."""
        self.log.add_output(report.get("output", ""))
        status = report.get("status", {})
        self.record_status(status)
        for message in messages:
            changes = message.get("state", {}).copy()
            changes["output_dir"] = status.get("output_dir")  # this node's path may differ from node 0's
            self.update_state(changes)
        return {"stop": self.should_stop(), "stop_now": self.should_stop_now()}


if __name__ == "__main__":
    Follower.main()
