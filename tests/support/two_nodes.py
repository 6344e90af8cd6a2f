"""Two nodes in Linux namespaces, joined by a veth pair. Each has its own network, pids, host name, sshd and disk."""

import os
import shutil
import subprocess

import psutil

from support.launch import wait_for

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for documentation; here they exist only inside the namespaces
# Each node gets a pid namespace too, because DeepSpeed's pdsh launcher kills by name.
UNSHARE = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--net", "--uts"]
NODE_LOCAL_FOLDERS = ("out", "runs", "data")  # the rest of the project's folder is shared


def skip_reason():
    """Why this machine cannot run the two nodes, or None if it can."""
    missing = [name for name in ("ip", "ssh", "pdsh", "unshare", "nsenter") if not shutil.which(name)]
    if missing:
        return f"needs {', '.join(missing)} (iproute2, openssh-server, pdsh)"
    if not SSHD:
        return "needs sshd (openssh-server)"
    if os.geteuid() != 0 or subprocess.run([*UNSHARE, "true"], capture_output=True).returncode != 0:
        return "needs root, and the right to make namespaces"
    return None


class Node:
    def __init__(self, project, folder, node_rank):
        self.project = project
        self.name = f"node-{node_rank}"
        self.disk = folder / f"disk-{node_rank}"

        boot_script = [
            f"hostname {self.name}",
            "mount -t tmpfs none /run",
            "mkdir /run/sshd",
            "ip link set lo up",
            f"mount --bind {folder}/hosts /etc/hosts",  # like every mount here, seen only in this namespace
        ]
        for name in NODE_LOCAL_FOLDERS:
            (self.disk / name).mkdir(parents=True)
            (project.folder / name).mkdir(exist_ok=True)
            boot_script.append(f"mount --bind {self.disk / name} {project.folder / name}")
        boot_script += [
            f"{SSHD} -f {folder}/sshd_config",
            f"touch {self.disk}/up",
            "while true; do sleep 1000; done",
        ]
        self.unshare = subprocess.Popen([*UNSHARE, "bash", "-ec", "\n".join(boot_script)])
        wait_for(lambda: (self.disk / "up").exists() or self.unshare.poll() is not None)
        self.init_pid = psutil.Process(self.unshare.pid).children()[0].pid

    def ip(self, arguments):
        subprocess.run(["nsenter", "-t", str(self.init_pid), "--net", "ip", *arguments.split()], check=True)

    def run(self, *arguments, project=None, **variables):
        project = project or self.project
        nsenter = ["nsenter", "-t", self.init_pid, "--pid", "--mount", "--net", "--uts"]
        return project.run(*nsenter, "env", "-C", project.folder, *arguments, **variables)

    def launch(self, *arguments, **options):
        return self.run("bash", "launch.sh", *arguments, **options)

    def processes(self, text=""):
        """The project's processes on this node whose command line contains `text`."""
        pid_namespace = os.readlink(f"/proc/{self.init_pid}/ns/pid")
        return [
            process
            for process in self.project.processes(text)
            if os.path.realpath(f"/proc/{process.pid}/ns/pid").endswith(pid_namespace)
        ]

    def switch_off(self):
        self.unshare.kill()  # that kills the namespace's init, and with it every process inside
        self.unshare.wait()


def configure_ssh(project, folder):
    """Write keys and configs that let the nodes, and nothing else, log in to each other."""
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "sshd_config").write_text(
        f"HostKey {folder}/host_key\n"
        f"AuthorizedKeysFile {folder}/user_key.pub\n"
        "PidFile none\n"
        "StrictModes no\n"
        "PasswordAuthentication no\n"
        "KbdInteractiveAuthentication no\n"
        "UsePAM yes\n"
        f"SetEnv PYTHON_TEST_MARK={project.mark} HOME={folder} OMP_NUM_THREADS=1 DS_ACCELERATOR=cpu\n"
    )
    key_type, public_key, *_ = (folder / "host_key.pub").read_text().split()
    (folder / "known_hosts").write_text(f"node-0,node-1 {key_type} {public_key}\n")
    (folder / "ssh_config").write_text(f"IdentityFile {folder}/user_key\nUserKnownHostsFile {folder}/known_hosts\n")
    project.program("ssh", f'exec {shutil.which("ssh")} -F {folder}/ssh_config "$@"')


def start_nodes(project, folder):
    """Boot both nodes, and connect them by an interface named `cable`."""
    configure_ssh(project, folder)
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{ADDRESSES[0]} node-0\n{ADDRESSES[1]} node-1\n")
    (project.folder / "hostfile").write_text("node-0 slots=1\nnode-1 slots=1\n")

    nodes = [Node(project, folder, node_rank) for node_rank in range(2)]
    nodes[0].ip(f"link add cable type veth peer name cable netns {nodes[1].init_pid}")
    for node, address in zip(nodes, ADDRESSES, strict=True):
        node.ip(f"address add {address}/24 dev cable")
        node.ip("link set cable up")
    return nodes
