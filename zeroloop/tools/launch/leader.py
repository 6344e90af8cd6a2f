"""The supervisor that decides for all nodes: when to start, when a run has crashed or hangs, and when to give up."""

import itertools
import signal
import time
from typing import Any

from zeroloop.config import UserError
from zeroloop.run.status import FIGURES, FINISHED, REFUSED, STOPPED
from zeroloop.tools.launch.cluster import Cluster
from zeroloop.tools.launch.connection import TICK
from zeroloop.tools.launch.processes import marked, signal_all
from zeroloop.tools.launch.supervisor import Supervisor
from zeroloop.tools.launch.environment import RETRY, seconds
from zeroloop.tools.launch.outcome import CRASHED, FAILED, HUNG, NOTHING_TO_SAVE, Ending, hang_limit, judge

FRUITLESS_STARTS = 5
LAST_WORDS_SECONDS = 3  # for the other ranks to say what they saw; they may be stuck in a collective


class Leader(Supervisor):
    def run(self) -> Ending:
        self.cluster = Cluster(self.job, self.layout)
        fruitless = hangs = furthest = 0
        for restarts in itertools.count():
            self.publish(restarts=restarts, phase="starting")
            furthest, checkpoint = max(furthest, self.state["step"] or 0), self.state["last_checkpoint"]
            pause = seconds(RETRY) * 2 ** max(0, fruitless - 1) if restarts else 0
            try:
                started = self.start(pause, patient=self.job.resumed or restarts > 0)
                # The limit doubles, so that a phase that is merely slow gets through in the end.
                ending = self.watch(patience=2**hangs) if started else NOTHING_TO_SAVE
            except UserError as error:
                ending = Ending(REFUSED, str(error))
            advanced = (self.state["step"] or 0) > furthest or self.state["last_checkpoint"] != checkpoint
            fruitless, hangs = (0, 0) if advanced else (fruitless + 1, hangs + (ending.state == HUNG))
            if not ending.is_final and self.stopping:
                ending = ending.without_saving()
            elif not ending.is_final and fruitless >= FRUITLESS_STARTS:
                cure = "Mend the cause, which the log shows, and then: bash launch.sh resume"
                ending = Ending(FAILED, f"{ending.message} {fruitless} starts in a row got no further. {cure}")
            self.dismiss(ending)
            if ending.is_final:
                break
            self.say(f"{ending.message} Restarting from the last checkpoint.")
            self.publish(message=f"Last restart: {ending.message}")
        return ending

    def tick(self) -> None:
        """Hear every node, and tell it how things stand."""
        time.sleep(TICK)
        peers = self.cluster.everyone()
        for peer in peers:
            for message in peer.link.receive():
                self.log(message.pop("output", ""), peer.prefix)
                peer.news |= message
            self.asked_to_stop |= peer.news.get("stop", False)
            self.asked_to_stop_now |= peer.news.get("stop_now", False)
        for peer in peers:
            peer.link.send(state=self.state, stop=self.stopping or any("shutting_down" in each.news for each in peers))

    def start(self, pause: float, patient: bool) -> bool:
        """Wait for every node and start the ranks. After a power cut, a node may take any time to come back."""
        cluster, began, told = self.cluster, time.monotonic(), ""
        while (missing := cluster.reach()) or time.monotonic() < began + pause:
            if self.stopping:
                return False
            if missing and not patient:
                cluster.refuse_if_hopeless(missing, waited=time.monotonic() - began)
            if (why := cluster.why_missing(missing)) and why != told:
                self.say(f"Waiting for {why}.")
                told = why
            self.publish(
                nodes={name: "not reached" if n in missing else "ready" for n, name in enumerate(cluster.names)}
            )
            self.tick()
        plan = cluster.plan()
        for node, peer in cluster.peers.items():
            peer.link.send(plan=plan | {"node": node})
        if len(cluster.names) > 1:
            self.say(f"Ranks: {', '.join(map('{} on {}'.format, plan['slots'], cluster.names))}.")
        return True

    def watch(self, patience: int) -> Ending:
        seen: list[float | None] = []
        moved = healthy = time.monotonic()  # by this machine's clock: a node's may be wrong after a power cut
        while not self.stopping_now:
            self.tick()
            now, reports = time.monotonic(), self.cluster.reports()
            statuses = [report["status"] for report in reports.values()]
            self.show(reports, statuses[0])
            if (times := [status.get("progress_time") for status in statuses]) != seen:
                seen, moved = times, now
            limit = patience * max(map(hang_limit, statuses))
            if self.stopping and any(status.get("phase", "starting") == "starting" for status in statuses):
                return NOTHING_TO_SAVE
            if not (ending := judge(reports, has_worked=bool(self.job.output_dir))):
                healthy = now
                if now > moved + limit:
                    return Ending(HUNG, f"The run has hung: no progress in {limit:.0f} s of {self.state['phase']}.")
                continue
            over = all(report["lost"] or None not in report["exits"] for report in reports.values())
            if over or now > healthy + (limit if ending.state == FINISHED else LAST_WORDS_SECONDS):
                leaving = [name for name, report in reports.items() if "shutting_down" in report]
                if leaving and ending.state == STOPPED and not self.stopping:
                    return Ending(CRASHED, f"{leaving[0]} is shutting down, so the run has saved.")
                return ending
        return Ending(FAILED, "Ended at once, without saving. To go on: bash launch.sh resume")

    def show(self, reports: dict[str, dict[str, Any]], status: dict[str, Any]) -> None:
        self.job.learn_folder(status)
        nodes = {}
        for name, report in reports.items():
            phase = "lost" if report["lost"] else report["status"].get("phase", "starting")
            nodes[name] = f"{phase} (on {report['facts']['host']})"
        known = {name: status[name] for name in (*FIGURES, "phase", "output_dir") if status.get(name) is not None}
        self.publish(**known, nodes=nodes)

    def dismiss(self, ending: Ending) -> None:
        """Each node closes its link once its last process is gone. One that cannot hear us does so by itself."""
        for peer in self.cluster.everyone():
            peer.link.send(end=ending)
        while any("facts" in peer.news and not peer.link.lost for peer in self.cluster.everyone()):
            self.tick()
        self.cluster.hang_up()
        signal_all(marked(self.job.folder), signal.SIGKILL)  # in case this machine's node was itself killed


if __name__ == "__main__":
    Leader.main()
