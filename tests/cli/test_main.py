import re
import sys
from pathlib import Path

import pytest

from instep import UsageError
from instep.cli.launching import LaunchFlags, make_plan
from instep.comm import network
from instep.launcher.supervisor import Plan
from instep.topology.variables import Address
from tests.processes import INSTEP, run, slow
from tests.test_topology import variables


def test_help_imports_no_torch():
    output = run(sys.executable, "-X", "importtime", "-m", "instep", "train", "mnist", "--help")
    assert "--batch_size" in output and "instep.cli.train" in output
    assert not re.search(r"\| +torch", output)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("train toy --batch_size 0", "--batch_size"),
        ("train toy --lr nan", "not finite"),
        ("train toy --batch-size 2 --global-batch 4", "Give one"),
        ("train toy --sync-every day", 'steps or "epoch"'),
        ("train tyo", "No such command"),
        ("train toy -w 2 -g 3", "-w 2 contradicts -g 3"),
        ("train toy -g 1 --device cpu", "-g contradicts --device cpu"),
        ("train toy -n 2 -nr 0", "needs --master"),
        ("train toy -n 2 --master a:1", "needs -nr"),
        ("train toy -n 2 -nr 2 --master a:1", "counts from 0"),
        ("train toy -n 3:2 --out run", "MIN:MAX"),
        ("train toy --master nowhere", "HOST:PORT"),
        ("train toy -w 2 --world_size 3", "--world_size is 3, but the job has 2"),
        slow(
            "train inception -g 4 --batch_size 128", "4 GPU workers asked for, but this host has 0"
        ),
        slow("train mnist -w 2 --exact", "--sync allreduce"),
        ("train toy -w 100000", "more than the 2,048 that instep starts on one host"),
        ("run missing.py", "no file 'missing.py'"),
        ("run -m missing.part", "no module 'missing.part'"),
    ],
)
@pytest.mark.slow
def test_a_mistake_gets_one_message_and_no_traceback(command, words, tmp_path):
    output = run(*INSTEP, *command.split(), status=2)
    assert output.count(words) == 1 and "Traceback" not in output
    assert not (tmp_path / "runs").exists()


def plan(env, **flags):
    return make_plan(LaunchFlags(**flags), env, default=lambda: 8)


@pytest.mark.parametrize("launcher", ["torchrun", "openmpi", "mpich", "srun"])
def test_under_a_launcher_it_is_a_worker_and_flags_must_agree(launcher):
    env = variables(launcher, ([2, 2], 1, 0))[0]
    assert plan(env) is plan(env, workers=2, nodes="2") is None
    for flags in ({"workers": 3}, {"nodes": "3"}, {"master": "a:1"}, {"max_restarts": 1}):
        with pytest.raises(UsageError, match="already started 4 workers"):
            plan(env, **flags)


def test_in_a_slurm_allocation(monkeypatch):
    batch = {"SLURM_NTASKS": "2", "SLURM_PROCID": "0"}
    with pytest.raises(UsageError, match="without srun"):
        plan(batch)
    assert plan(batch, workers=2) == Plan(2)
    assert plan(variables("srun", ([1], 0, 0))[0]) == Plan(8)
    one_a_host = variables("srun", ([1, 1], 1, 0))[0]
    monkeypatch.setattr(network, "slurm_address", str)  # No name is looked up.
    assert plan(one_a_host, nodes="2", workers=4) == Plan(4, 2, 2, 1, Address("n1", 20707))
    assert plan(one_a_host | {"SLURM_STEP_NUM_NODES": "2"}) == Plan(
        8, 2, 2, 1, Address("n1", 20707)
    )


def test_workers_are_started_or_refused_beside_a_stray_local_rank():
    assert plan({"LOCAL_RANK": "0"}, workers=2) == Plan(2)
    with pytest.raises(UsageError, match="already started 1 worker,"):
        plan({"LOCAL_RANK": "0", "RANK": "0", "WORLD_SIZE": "1"}, workers=2)


@pytest.mark.slow
def test_a_variable_that_the_script_sets_before_it_imports_torch_takes_effect():
    Path("script.py").write_text(
        "import os\nos.environ['ATEN_CPU_CAPABILITY'] = 'default'\n"
        "import sys\nassert 'torch' not in sys.modules\n"
        "import torch\nprint('with', torch.backends.cpu.get_cpu_capability())"
    )
    assert run(*INSTEP, "run", "-w", 2, "script.py").count("with DEFAULT") == 2
