"""docs/train.sbatch under a real SLURM: a job that its time limit interrupts must end with the
weights of an unbroken one.

It needs munged, slurmctld, slurmd and SLURM's commands (Debian's slurm-wlm), and root. The daemons
are its own: they listen on the loopback address only, keep all state in a temporary folder, and
end with it.
"""

import argparse
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.kills import outcome
from rangeseg.dataset.simulate.streets import write_streets

CHECKOUT = Path(__file__).resolve().parent.parent
CONFIGURATION = """\
ClusterName=rangeseg
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=10
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=localhost Default=YES State=UP
"""
TWO_CPU_TASKS = ["--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1", "--gpus-per-node=0"]
SETTINGS = [
    "network.channels=8",
    "train.batch_size=4",
    "train.workers=1",
    "train.validate_epochs=10",
    "logging.report_steps=1",
    "dataset.sensor.img_prop={width: 256, height: 32}",
]


def output_of(*command: object) -> str:
    line = [str(word) for word in command]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def wait_until(condition: Callable[[], object], seconds: float, what: str) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"gave up waiting for {what}")
        time.sleep(1)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def cluster(logs: Path) -> Iterator[None]:
    """While this is open, SLURM's commands reach a cluster of this one machine."""
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        home.chmod(0o755)  # munged insists that all users can reach its socket

        def start(name: str, *flags: str) -> None:
            log = stack.enter_context((logs / f"{name}.log").open("w"))
            daemon = subprocess.Popen([name, *flags], stdout=log, stderr=log)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(128))
        places = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "-F", *(f"--{flag}={home}/munge.{end}" for flag, end in places.items()))
        wait_until((home / "munge.socket").exists, 20, "munged")

        host, ports = socket.gethostname().partition(".")[0], (free_port(), free_port())
        (home / "slurm.conf").write_text(CONFIGURATION.format(host=host, ports=ports, home=home))
        # The job must run this checkout with this Python, whatever is installed.
        (home / "rangeseg").write_text(
            f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m rangeseg "$@"\n'
        )
        (home / "rangeseg").chmod(0o755)
        os.environ.update(
            SLURM_CONF=str(home / "slurm.conf"),
            PATH=f"{home}:{os.environ['PATH']}",
            PYTHONPATH=str(CHECKOUT),
            GLOO_SOCKET_IFNAME="lo",
        )
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "localhost")
        stack.callback(subprocess.run, ["scancel", "--partition=all"])
        wait_until(lambda: output_of("sinfo", "-h", "-o", "%t") == "idle", 60, "the node")
        yield


def run_job(folder: Path, name: str, epochs: int, *resources: str) -> dict[str, str]:
    """Submit the script and wait for its end. Gives what SLURM says of the job."""
    scans = folder / "scans"
    submit = ["sbatch", "--parsable", f"--output={folder / name}.out", *TWO_CPU_TASKS, *resources]
    flags = ["-d", scans / "data.yaml", "-l", folder, "-n", name, "--device", "cpu"]
    settings = ["--set", *SETTINGS, f"train.max_epochs={epochs}"]
    job = output_of(*submit, CHECKOUT / "docs/train.sbatch", scans, *flags, *settings)
    wait_until(lambda: not output_of("squeue", "-h", "-j", job), 1800, f"the job {name}")
    pairs = (word.partition("=") for word in output_of("scontrol", "show", "job", job).split())
    facts = {key: value for key, _, value in pairs}
    print(f"{name}: {facts['JobState']}, requeued {facts['Restarts']} times", flush=True)
    return facts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the scans, the runs and logs")
    parser.add_argument("--epochs", type=int, default=60, help="enough for two minutes")
    flags = parser.parse_args()
    programs = ("munged", "slurmctld", "slurmd", "sbatch")
    if os.geteuid() or not all(map(shutil.which, programs)):
        parser.error(f"this needs root and {', '.join(programs)}: apt-get install slurm-wlm")
    folder = flags.folder.resolve()
    if folder.exists() and any(folder.iterdir()):
        parser.error(f"{folder} is not empty")
    write_streets(folder / "scans", 18, 4, columns=256)
    with cluster(folder):
        whole = run_job(folder, "whole", flags.epochs)
        # SLURM looks at time limits twice a minute, so the signal comes after 30 to 60 seconds.
        broken = run_job(folder, "interrupted", flags.epochs, "--time=2", "--signal=TERM@60")
    if {whole["JobState"], broken["JobState"]} != {"COMPLETED"}:
        sys.exit(f"a job has failed; see the .out files in {folder}")
    if broken["Restarts"] == "0":
        sys.exit("the job ended within its time limit. Raise --epochs.")
    same = outcome(folder / "whole") == outcome(folder / "interrupted")
    print(f"weights, scores and logged steps {'equal' if same else 'DIFFER'}")
    return int(not same)


if __name__ == "__main__":
    sys.exit(main())
