"""Two machines on one: each has its own network, processes, host name, sshd and disk, and one cable joins them."""

import os
import shutil
import subprocess

import psutil

from support.launch import wait_for

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for examples, and here they exist only inside the namespaces
# A process namespace too: DeepSpeed's pdsh launch kills by name, and must see nothing but its own node.
UNSHARE = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--net", "--uts"]
PRIVATE = ("out", "runs", "data")  # folders that each node has its own of


def why_not():
    if missing := [name for name in ("ip", "ssh", "pdsh", "unshare", "nsenter") if not shutil.which(name)]:
        return f"needs {', '.join(missing)} (iproute2, openssh-server, pdsh)"
    if not SSHD:
        return "needs sshd (openssh-server)"
    if os.geteuid() or subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        return "needs root, and the right to make namespaces"
    return None


class Machine:
    def __init__(self, project, folder, number):
        self.project, self.disk, self.name = project, folder / f"disk-{number}", f"node-{number}"
        script = [f"hostname {self.name}", "mount -t tmpfs none /run", "mkdir /run/sshd", "ip link set lo up"]
        script.append(f"mount --bind {folder}/hosts /etc/hosts")  # seen only in this namespace
        for name in PRIVATE:
            (self.disk / name).mkdir(parents=True)
            (project.folder / name).mkdir(exist_ok=True)
            script.append(f"mount --bind {self.disk / name} {project.folder / name}")
        script += [f"{SSHD} -f {folder}/sshd_config", f"touch {self.disk}/up", "while true; do sleep 1000; done"]
        self.holder = subprocess.Popen([*UNSHARE, "bash", "-ec", "\n".join(script)])
        wait_for(lambda: (self.disk / "up").exists() or self.holder.poll() is not None)
        self.init = psutil.Process(self.holder.pid).children()[0].pid

    def ip(self, words):
        subprocess.run(["nsenter", "-t", str(self.init), "--net", "ip", *words.split()], check=True)

    def run(self, *words, project=None, **variables):
        project = project or self.project
        enter = ["nsenter", "-t", self.init, "--pid", "--mount", "--net", "--uts"]
        return project.run(*enter, "env", "-C", project.folder, *words, **variables)

    def launch(self, *words, **options):
        return self.run("bash", "launch.sh", *words, **options)

    def processes(self, word=""):
        mine = os.readlink(f"/proc/{self.init}/ns/pid")
        return [
            each for each in self.project.processes(word) if os.path.realpath(f"/proc/{each.pid}/ns/pid").endswith(mine)
        ]

    def switch_off(self):
        self.holder.kill()  # and with the first process of a namespace, all in it
        self.holder.wait()


def build(project, folder):
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{a} node-{n}\n" for n, a in enumerate(ADDRESSES)))
    (folder / "sshd_config").write_text(
        f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\nPidFile none\nStrictModes no\n"
        "PasswordAuthentication no\nKbdInteractiveAuthentication no\nUsePAM yes\n"
        f"SetEnv PYTHON_TEST_MARK={project.mark} HOME={folder} OMP_NUM_THREADS=1 DS_ACCELERATOR=cpu\n"
    )
    known = " ".join((folder / "host_key.pub").read_text().split()[:2])
    (folder / "known_hosts").write_text(f"node-0,node-1 {known}\n")
    (folder / "ssh_config").write_text(f"IdentityFile {folder}/user_key\nUserKnownHostsFile {folder}/known_hosts\n")
    project.program("ssh", f'exec {shutil.which("ssh")} -F {folder}/ssh_config "$@"')
    (project.folder / "hostfile").write_text("node-0 slots=1\nnode-1 slots=1\n")

    machines = [Machine(project, folder, number) for number in range(2)]
    machines[0].ip(f"link add cable type veth peer name cable netns {machines[1].init}")
    for machine, address in zip(machines, ADDRESSES, strict=True):
        machine.ip(f"address add {address}/24 dev cable")
        machine.ip("link set cable up")
    return machines
