"""The built-in jobs. They use the public API alone, and read as examples."""

from importlib import import_module

from instep.jobs.common.options import Options


def train(options: Options) -> None:
    """Run the job that `options` names. Only that one is imported, as torchvision is slow to."""
    module = "images.job" if options.job == "images" else options.job
    import_module(f"instep.jobs.{module}").train(options)
