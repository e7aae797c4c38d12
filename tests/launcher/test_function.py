import threading

import nbclient
import nbformat
import pytest
import torch

import instep

CELLS = [
    """
import torch, instep
from torch.utils.data import TensorDataset

class Net(torch.nn.Linear):
    pass

Net(2, 1)(torch.ones(2)).backward()  # After this, a fork of the kernel would hang.

def train(rate):
    world, model = instep.init(), Net(2, 1)
    loader = instep.Loader(TensorDataset(torch.ones(8, 2)), 4)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    trainer = instep.Trainer(world, model, optimizer, lambda m, b: m(b[0]).square(), loader)
    for epoch in trainer.epochs(3):
        for batch in epoch:
            trainer.step(batch)
    world.print("trained on", world.size, "at", rate)
    return model
""",
    "first = instep.launch(train, 0.1, workers=2)",
    "second = instep.launch(train, 0.01, workers=2)",
    "assert type(first) is Net and first(torch.ones(2)).abs() < second(torch.ones(2)).abs()",
    """
def failing():
    return instep.init().rank / 0

try:
    instep.launch(failing)
except instep.WorkerError as error:
    print(error)
""",
]


@pytest.mark.slow
def test_a_notebook_trains_on_two_workers_twice():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in CELLS])
    nbclient.NotebookClient(notebook, timeout=120).execute()
    shown = ["".join(output.get("text", "") for output in cell.outputs) for cell in notebook.cells]
    assert "trained on 2 at 0.1\n" in shown[1] and "trained on 2 at 0.01\n" in shown[2]
    assert "return instep.init().rank / 0" in shown[4]


def test_an_argument_that_cannot_be_copied_is_explained():
    with pytest.raises(instep.UsageError, match="inside the function"):
        instep.launch(print, threading.Lock())


def test_a_function_may_name_one_of_torchs_backends():
    def tuned():
        torch.backends.cudnn.benchmark = True
        return torch.backends.cudnn.benchmark

    assert instep.launch(tuned, workers=1)


def test_a_worker_cannot_launch_a_job_of_its_own():
    with pytest.raises(instep.UsageError, match="already one of 2 workers"):
        instep.launch(lambda: instep.launch(print))


def test_a_failure_before_init_is_told_once():
    with pytest.raises(instep.WorkerError, match="ModuleNotFoundError") as caught:
        instep.launch(__import__, "no_such_module", workers=3)
    assert str(caught.value).count("ModuleNotFoundError") == 1
