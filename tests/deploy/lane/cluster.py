"""A real Slurm whose nodes are `tests/machines.py`'s: each has its own name, network and home."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support import PATIENCE, wait_until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
NODES = ("ant", "bee", "cat")
_SETTINGS = {
    "ClusterName": "lane",
    "SlurmctldHost": "head",
    "SlurmUser": "root",
    "ProctrackType": "proctrack/linuxproc",
    "TaskPlugin": "task/none",
    "MailProg": "/bin/true",
    "SlurmdParameters": "config_overrides",
    "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
    "ReturnToService": 2,
    "KillWait": 30,  # Slurm's default: from SIGTERM to SIGKILL.
}


class SlurmCluster:
    def __init__(self, lan, folder):
        self.folder, state = folder, lan.folder
        state.chmod(0o755)
        socket, key = state / "munge", state / "key"
        key.write_bytes(secrets.token_bytes(64))
        key.chmod(0o600)
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self._env = env = {"SLURM_CONF": str(state / "slurm.conf"), "PATH": path}
        settings = _SETTINGS | {
            "AuthInfo": f"socket={socket},cred_expire=5",  # How long a requeued job is held.
            "StateSaveLocation": state,
            "SlurmctldPidFile": state / "head.pid",
            "SlurmdPidFile": state / "%n.pid",
            "SlurmdSpoolDir": state / "%n",
        }
        lines = [f"{name}={value}" for name, value in settings.items()]
        lines += [f"NodeName={','.join(NODES)} CPUs=8", "PartitionName=all Nodes=ALL Default=YES"]
        (state / "slurm.conf").write_text("\n".join([*lines, ""]))
        munged = f"munged --force --key-file={key} --socket={socket} --pid-file={socket}.pid"
        munged += f" --seed-file={socket}.seed --log-file={socket}.log"
        self._head = lan.add("head", ["/bin/sh", "-c", f"{munged} && exec slurmctld -D"], env)
        self.nodes = {}
        for name in NODES:
            (state / name).mkdir()
            own_home = f"mount -t tmpfs home {state}/home && exec slurmd -D"
            self.nodes[name] = lan.add(name, ["/bin/sh", "-c", own_home], env)
        (state / "home").mkdir()
        self.own_home, self.shared_home = state / "home", folder
        machines = [self._head, *self.nodes.values()]
        for machine in machines:
            hosts = [f"{each.address} {each.name}\n" for each in machines]
            machine.hosts_file.write_text("".join(["127.0.0.1 localhost\n", *hosts]))
        self._head.boot()
        wait_until(socket.exists, PATIENCE)
        for machine in self.nodes.values():
            machine.boot()
        wait_until(lambda: self.run("sinfo", "-ht", "idle", "-o%D").stdout == "3\n", PATIENCE, 0.5)

    def run(self, *command, **env):
        """A command on the head, as a user would type it there."""
        return subprocess.run(
            [*self._head.prefix(self.folder), *map(str, command)],
            env={**os.environ, **self._env, "HOME": str(self.shared_home), **env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=3 * PATIENCE,
        )

    def submit(self, *arguments, **env):
        done = self.run("sbatch", "--parsable", *arguments, **env)
        assert done.returncode == 0, done.stdout
        return SlurmJob(self, done.stdout.strip())

    def ranks_and_agents(self):
        def name(process):
            with contextlib.suppress(psutil.NoSuchProcess):
                return process.name()

        living = [node for node in self.nodes.values() if node.is_up]
        return [p for node in living for p in node.processes() if str(name(p)).startswith("coord")]


class SlurmJob:
    def __init__(self, cluster, id):
        self._cluster, self.id = cluster, id

    @property
    def log(self):
        file = self._cluster.folder / f"slurm-{self.id}.out"
        return file.read_text() if file.exists() else ""

    def logged(self, text, times=1, limit=4 * PATIENCE):
        wait_until(lambda: self.log.count(text) >= times, limit, 0.2)

    def end(self, limit=4 * PATIENCE):
        """Waits until it has left the queue, and gives its state."""

        def squeue(*options):
            return self._cluster.run("squeue", "-hj", self.id, "-o%T", *options).stdout.strip()

        wait_until(lambda: not squeue(), limit, 0.5)
        return squeue("--states=all")


def why_not():
    missing = [each for each in PROGRAMS if not shutil.which(each)]
    return (missing or "SLURM_LANE" not in os.environ) and "needs Slurm; run .ci/lane slurm"
