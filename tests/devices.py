"""Running tests on an accelerator: a real one, or the stand-in.

INSTEP_TEST_DEVICE is "standin", "standin:0" for one that the workers share, or as in "cuda".
Tests that are written for the CPU then run there too: a model is moved when instep first sees it.
"""

import os

import torch

import instep
from instep.engine import checks
from instep.trainer import evaluation
from tests import stand_in

VARIABLE = "INSTEP_TEST_DEVICE"
_check_model, _start_evaluation = checks.check_model, evaluation.Evaluation.__init__


def is_real():
    return not os.environ.get(VARIABLE, stand_in.NAME).startswith(stand_in.NAME)


def init(**options):
    if not (name := os.environ.get(VARIABLE)):
        return instep.init(**options)
    if name.startswith(stand_in.NAME):
        stand_in.install(shared=":" in name)
    elif int(os.environ["WORLD_SIZE"]) > torch.accelerator.device_count():
        name = f"{name.partition(':')[0]}:0"
    world = instep.init(**{"device": name} | options)

    def moved(model):
        tensors = model.state_dict().values() if isinstance(model, torch.nn.Module) else ()
        return model.to(world.device) if any(getattr(t, "is_cpu", 0) for t in tensors) else model

    def check_model(given, model):
        _check_model(given, moved(model))

    def start_evaluation(self, given, model, *rest):
        _start_evaluation(self, given, moved(model), *rest)

    checks.check_model, evaluation.Evaluation.__init__ = check_model, start_evaluation
    return world
