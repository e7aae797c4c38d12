import os
import subprocess

import pytest

from tests.cluster.hosts import two_hosts
from tests.processes import Running, wait_until

SLURM_CONF = """
ClusterName=test
SlurmctldHost=alpha({alpha.address})
AuthType=auth/none
CredType=cred/none
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
LaunchParameters=use_interactive_step
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/%n.pid
NodeName=alpha NodeAddr={alpha.address} CPUs=2
NodeName=beta NodeAddr={beta.address} CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture
def hosts(tmp_path):
    if os.geteuid() and not os.environ.get("CI"):
        pytest.skip("network namespaces need root")
    with two_hosts(tmp_path) as pair:
        yield pair


@pytest.fixture
def slurm(hosts, tmp_path, monkeypatch):
    """A real Slurm. It has no authentication, so its daemons run inside the namespaces only."""
    alpha, beta = hosts
    (tmp_path / "slurm.conf").write_text(SLURM_CONF.format(alpha=alpha, beta=beta, folder=tmp_path))
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    for name in ("state", "spool-alpha", "spool-beta"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    daemons = [Running(*alpha("slurmctld", "-D", "-c"))]
    daemons += [Running(*host("slurmd", "-D", "-N", host.name)) for host in hosts]

    def ready():
        shown = subprocess.run(alpha("sinfo", "-h", "-o", "%D %t"), capture_output=True, text=True)
        return shown.stdout.strip() == "2 idle"

    wait_until(ready, 60, lambda: "".join(daemon.output for daemon in daemons))
    yield alpha
    for daemon in daemons:
        daemon.process.kill()
        daemon.process.wait()
