"""The supervisor of a node with a NODE_RANK above 0. It calls the leader, and calls again after every attempt."""

import socket
import time
from typing import Any

from zeroloop.config import UserError
from zeroloop.tools.launch import environment as variables
from zeroloop.tools.launch.layout import NETWORK_CURE
from zeroloop.tools.launch.connection import TICK, Link
from zeroloop.tools.launch.node import Node
from zeroloop.tools.launch.supervisor import Supervisor
from zeroloop.tools.launch.outcome import CRASHED, NOTHING_TO_SAVE, Ending


class Follower(Supervisor):
    def run(self) -> Ending:
        layout, patient, told = self.layout, self.job.resumed, ""
        own = {"node": layout.node, "nodes": layout.nodes, "slots": layout.slots, "variables": variables.needed()}
        deadline = time.monotonic() + variables.seconds(variables.WAIT)
        while not self.stopping:
            try:
                connection = socket.create_connection((layout.address, layout.port), timeout=5)
            except OSError as error:
                reason = error.strerror or str(error)
            else:
                node = Node(Link(connection.fileno(), connection.fileno(), connection.close), self.job.work() | own)
                ending = Ending(*node.serve(self.relay) or (CRASHED, "The link to node 0 was lost."))
                if ending.is_final:
                    return ending
                if node.processes and self.stopping:
                    return ending.without_saving()
                if node.processes:
                    self.say(f"{ending.message} Restarting from the last checkpoint.")
                    patient, told = True, ""
                    continue
                reason = "what listens there is not waiting for this node"
            why = f"node 0 at {layout.address}:{layout.port} ({reason})"
            if not patient and time.monotonic() > deadline:
                raise UserError(f"Gave up waiting for {why}. {NETWORK_CURE}")
            if why != told:
                self.say(f"Waiting for {why}.")
                self.publish(phase="starting", nodes={"node 0": "not reached"})
                told = why
            time.sleep(5 * TICK)
        return NOTHING_TO_SAVE

    def relay(self, report: dict[str, Any], orders: list[dict[str, Any]]) -> dict[str, Any]:
        self.log(report.get("output", ""))
        self.job.learn_folder(status := report.get("status", {}))
        for order in orders:
            self.publish(**order.get("state", {}) | {"output_dir": status.get("output_dir")})
        return {"stop": self.stopping, "stop_now": self.stopping_now}


if __name__ == "__main__":
    Follower.main()
