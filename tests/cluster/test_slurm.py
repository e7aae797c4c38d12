"""Under a real Slurm, on two hosts."""

import sys
from pathlib import Path

import pytest

from tests.processes import INSTEP, Running, outcome, run, summary, wait_until

pytestmark = pytest.mark.cluster
MODEL = f"{sys.executable} -m tests.exact_model"
EXAMPLE = Path(__file__).parents[2] / "examples" / "requeue.sbatch"


@pytest.mark.thinned(2)
def test_srun(slurm, unbroken):
    assert "of 3 on 2 hosts" in run(*slurm("srun", "-N2", "-n3", *MODEL.split(), "two"))
    assert "of 2 on 1 hosts" in run(*slurm("srun", "-N1", "-n2", *MODEL.split(), "one"))
    assert outcome("one") == outcome("two") == unbroken()


@pytest.mark.timeout(600)  # Four jobs in turn, whose processes each import torch.
@pytest.mark.long
def test_other_launchers_inside_an_allocation(slurm, unbroken):
    pytest.importorskip("mpi4py")
    module = "-m tests.exact_model"
    Path("job.sh").write_text(
        "#!/bin/sh\n"
        f"{MODEL} alone && exit 1\n"
        "set -e\n"
        f"srun -N2 -n2 sh -c 'torchrun --nnodes 2 --node-rank $SLURM_NODEID --nproc-per-node 1 "
        f"--master-addr {slurm.address} {module} torchrun'\n"
        f"mpirun.openmpi --allow-run-as-root --mca orte_tmpdir_base $PWD {MODEL} mpirun\n"
        f"srun -N2 -n2 {' '.join(INSTEP)} run -n 2 -w 2 {module} instep\n"
    )
    status = Running(*slurm("sbatch", "--wait", "-N2", "-n3", "-o", "log", "job.sh")).process.wait()
    log = Path("log").read_text()
    assert status == 0, log
    assert "Slurm allocated 3 tasks" in log and not Path("alone").exists()
    for folder, workers in (("torchrun", 2), ("mpirun", 3), ("instep", 4)):
        assert outcome(folder) == unbroken() and summary(folder)["workers"] == workers


@pytest.mark.long
def test_the_shell_that_salloc_opens_trains_only_through_srun(slurm, unbroken):
    shell = Path("shell").absolute()
    shell.write_text(f"#!/bin/sh\n{MODEL} alone && exit 1\nsrun {MODEL} srun\n")
    shell.chmod(0o755)
    output = run(*slurm("salloc", "-N2", "-n3"), env={"SHELL": str(shell)})
    assert "Slurm allocated 3 tasks" in output and not Path("alone").exists()
    assert "of 3 on 2 hosts" in output and outcome("srun") == unbroken()


@pytest.mark.timeout(300)
@pytest.mark.long
def test_the_example_saves_before_the_time_limit_and_requeues(slurm, unbroken):
    arguments = ["run", "--epochs", 100, "--pause", 0.3, "--hurry", "go"]
    job = slurm.run(
        "sbatch", "--parsable", "-o", "log", EXAMPLE, *MODEL.split(), *arguments
    ).strip()

    def log():
        return Path("log").read_text() if Path("log").exists() else ""

    def state():
        return slurm.run("squeue", "-h", "-t", "all", "-j", job, "-o", "%T").strip()

    wait_until(lambda: "step 1 on" in log(), explain=log)
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=2")
    wait_until(lambda: state() == "PENDING", 90, log)
    Path("go").touch()
    # Slurm would wait two minutes. It refuses a launch in the same second as the last one's end.
    slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now+3", "TimeLimit=60")
    wait_until(
        lambda: state() == "COMPLETED", 150, lambda: log() + slurm.run("scontrol", "show", "job")
    )
    assert "stopped by a signal" in log() and "resuming at step" in log()
    assert outcome("run") == unbroken(100)
