import os

import torch

import instep


def stock(function, *arguments):
    """Its result in a process that no launcher seems to have started."""

    def alone():
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
        torch.set_num_threads(1)
        return function(*arguments)

    return instep.launch(alone, workers=1)


def assert_agree(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_dtype=False)
