"""A real SLURM with two nodes on this machine, kept in one scratch folder."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

PROGRAMS = ["mungekey", "munged", "slurmctld", "slurmd", "sbatch"]
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
PATIENCE = 600  # seconds; only a broken test waits this long

# n1 and n2 do not resolve, as on many clusters. Their GPUs are empty files.
CONF = """
ClusterName=loopback
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
# cred_expire is also how long a requeued job waits.
AuthInfo=socket={root}/munge.socket,cred_expire=10
StateSaveLocation={root}/state
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/%n.pid
SlurmdSpoolDir={root}/%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
MessageTimeout=60
KillWait=120
MinJobAge=7200
# The rendezvous port follows from the job id, and another test run may share this machine.
FirstJobId={ports[0]}
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 Gres=gpu:2
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 Gres=gpu:2
PartitionName=DEFAULT Nodes=n1,n2
PartitionName=main Default=YES
PartitionName=graceful GraceTime=600
PartitionName=urgent PriorityTier=2
"""


def unavailable():
    """Why no cluster can start here, or an empty string."""
    if not all(shutil.which(program, path=PATH) for program in PROGRAMS):
        return "needs SLURM: apt-get install slurmctld slurmd slurm-client munge"
    return "SLURM's daemons need root" if os.geteuid() else ""


def environment(**changes):
    """This process's, without any cluster's settings."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM", "SBATCH", "MASTER"))}
    return kept | {"PATH": PATH, "GLOO_SOCKET_IFNAME": "lo"} | changes


class Cluster:
    """Submits from the folder `home`, where the jobs' logs go too."""

    def __init__(self, root, home):
        self.root, self.home = root, home
        self.env = environment(SLURM_CONF=str(root / "slurm.conf"))

    def call(self, *command):
        done = subprocess.run(
            command, cwd=self.home, env=self.env, capture_output=True, text=True, timeout=PATIENCE
        )
        assert done.returncode == 0, (command, done.stdout, done.stderr)
        return done.stdout.strip()

    def submit(self, *arguments):
        return self.call("sbatch", "--parsable", *arguments)

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S+)", self.call("scontrol", "show", "job", job))[1]

    def log(self, job):
        return (self.home / f"slurm-{job}.out").read_text()

    def wait_for(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, self.logs()
            time.sleep(0.2)

    def is_idle(self):
        return not self.call("squeue", "--noheader")

    def wait_for_file(self, name):
        """Wait for a job to write a file in `home`; fail at once if no job is left to."""
        self.wait_for(lambda: self.is_idle() or (self.home / name).exists())
        assert (self.home / name).exists(), self.logs()

    def wait_for_requeue(self, job):
        self.wait_for(lambda: self.is_idle() or self.field(job, "Restarts") != "0")
        assert self.field(job, "Restarts") == "1", self.logs()

    def finish(self, *jobs):
        """Wait until the queue is empty. Returns the states in which `jobs` ended."""
        self.wait_for(self.is_idle)
        return [self.field(job, "JobState") for job in jobs]

    def clear(self):
        self.call("scancel", "--user=root")
        self.finish()

    def logs(self):
        paths = [*self.root.glob("*.log"), *sorted(self.home.glob("slurm-*.out"))]
        return "\n".join(f"== {path.name}\n{path.read_text()[-4000:]}" for path in paths)


@contextmanager
def running():
    """Start the daemons and give their folder; afterwards end every job and daemon."""
    with ExitStack() as stack:
        # Not pytest's folder: a socket's path has at most 107 characters.
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        _configure(root)
        cluster = Cluster(root, root)

        def start(name, *command):
            with (root / f"{name}.log").open("w") as log:
                daemon = subprocess.Popen(command, env=cluster.env, stdout=log, stderr=log)
            stack.callback(_stop, daemon)

        cluster.call("mungekey", "--create", f"--keyfile={root}/munge.key")
        files = [f"--{kind}-file={root}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "munged", "-F", "--force", f"--socket={root}/munge.socket", *files)
        cluster.wait_for((root / "munge.socket").exists)
        start("slurmctld", "slurmctld", "-D")
        for node in ("n1", "n2"):
            start(node, "slurmd", "-D", "-N", node)
        cluster.wait_for(lambda: cluster.call("sinfo", "--noheader", "--format=%T") == "idle")
        stack.callback(cluster.clear)
        yield root


def _configure(root):
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        ports = [server.getsockname()[1] for server in servers]
    host = socket.gethostname().partition(".")[0]
    (root / "slurm.conf").write_text(CONF.format(root=root, host=host, ports=ports))
    (root / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (root / "gres.conf").write_text(f"Name=gpu File={root}/gpu[0-1]\n")
    for name in ("gpu0", "gpu1"):
        (root / name).touch()
    for name in ("state", "n1", "n2"):
        (root / name).mkdir()


def _stop(daemon):
    daemon.terminate()
    try:
        daemon.wait(60)
    except subprocess.TimeoutExpired:
        daemon.kill()
        daemon.wait()
