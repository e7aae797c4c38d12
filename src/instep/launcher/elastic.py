"""Hosts that leave and join. Membership is torch's elastic agent and its rendezvous."""

import logging
import os
import pickle
import secrets
import signal
from contextlib import suppress
from datetime import timedelta
from typing import Any

from torch.distributed import DistError, TCPStore
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.agent.server import api
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    _NodeDesc,
    _RendezvousState,
    create_handler,
)

from instep.comm import network
from instep.comm.joining.master import Retry, serve, wait_for_master
from instep.comm.plain_data import load_plain_data
from instep.errors import JobFailed, UsageError, WorkerError, notice
from instep.launcher.server import Server
from instep.launcher.supervisor import Interrupted, Plan, Signals, listen_for, may_restart
from instep.launcher.worker_group import STOPPED, Outcome, Placement, WorkerGroup
from instep.topology.variables import Address

_JOIN_SECONDS = 600
# With torch's defaults a survivor waits about 49 s before it goes on alone.
_TIMING: dict[str, Any] = {"join_timeout": _JOIN_SECONDS, "last_call_timeout": 2}
_TIMING |= {"keep_alive_interval": 1, "keep_alive_max_attempt": 4}
# How long workers get to save when the job is about to change size.
_SAVE_SECONDS = 120


class _Backend(C10dRendezvousBackend):
    """torch unpickles the list of hosts, which anyone who reaches the store can write."""

    def get_state(self) -> Any:
        return _checked(super().get_state())

    def set_state(self, state: bytes, token: Any = None) -> Any:
        return _checked(super().set_state(state, token))


def _checked(found: Any) -> Any:
    try:
        if found:
            # torch unpickles it again with no such care, so it gets only what was accepted.
            state = load_plain_data(found[0], (_RendezvousState, _NodeDesc))
            found = pickle.dumps(state), *found[1:]
    except Exception:  # A pickle can raise anything.
        raise rendezvous.RendezvousStateError from None
    return found


class _Agent(api.SimpleElasticAgent):
    """torch's agent, with workers forked from the warm server."""

    def __init__(
        self, spec: api.WorkerSpec, server: Server, target: bytes, master: Address, signals: Signals
    ) -> None:
        super().__init__(spec, exit_barrier_timeout=30)
        self._server, self._target, self._master, self._signals = server, target, master, signals
        self.outcome = Outcome(0)

    def _start_workers(self, worker_group: Any) -> dict[int, Any]:
        workers = worker_group.workers
        # The rendezvous store is private to this round, so the first name that is set wins.
        round_name = worker_group.store.compare_set("instep", "", secrets.token_hex(8)).decode()
        ranks, size = [worker.global_rank for worker in workers], workers[0].world_size
        placement = Placement(ranks, size, worker_group.group_rank, self._master, round_name)
        hosts = worker_group.group_world_size
        notice(f"starting {size} worker{'s' * (size > 1)} on {hosts} host{'s' * (hosts > 1)}.")
        self._server.start_if_ended()
        self._signals.workers = WorkerGroup(self._server, self._target, placement)
        return {worker.local_rank: worker.global_rank for worker in workers}

    def _monitor_workers(self, worker_group: Any) -> api.RunResult:
        assert self._signals.workers is not None
        outcome = self._signals.workers.wait(0.4)
        if outcome is None:
            return api.RunResult(api.WorkerState.HEALTHY)
        self.outcome, self._signals.workers = outcome, None
        # The agent's own log wants an entry for each worker.
        results = {worker.global_rank: None for worker in worker_group.workers}
        if outcome.status == 0:
            return api.RunResult(api.WorkerState.SUCCEEDED, results)
        if self._signals.received:
            raise Interrupted
        lost = isinstance(outcome.error, JobFailed) and outcome.error.verdict.lost
        if outcome.status in STOPPED or lost:
            self._remaining_restarts += 1  # Another host's leaving is no failure of this job.
        elif not may_restart(outcome):
            self._remaining_restarts = 0
        if outcome.error and self._remaining_restarts:
            notice(str(outcome.error))
        return api.RunResult(api.WorkerState.FAILED, results)

    def _stop_workers(self, worker_group: Any, *_: Any, **__: Any) -> None:
        if (workers := self._signals.workers) is not None:
            notice("a host has come or gone, so the workers save and start again.")
            workers.stop(signal.SIGTERM)
            if workers.wait(_SAVE_SECONDS) is None:
                self._shutdown()
            self._signals.workers = None
        if self._signals.received:
            raise Interrupted

    def _shutdown(self, *_: Any, **__: Any) -> None:
        if (workers := self._signals.workers) is not None:
            workers.stop(signal.SIGKILL)
            workers.kill()
            workers.wait()


def supervise_elastic(server: Server, plan: Plan, target: bytes) -> Outcome:
    assert plan.master is not None
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    with Signals().caught() as signals:
        try:
            rendezvous_store, master = _open_store(plan, plan.master)
            return _run_agent(server, plan, target, rendezvous_store, master, signals)
        except Interrupted:
            return Outcome(signals.status)
        except rendezvous.RendezvousClosedError:
            notice("the job has ended.")
            return Outcome(0)
        except rendezvous.RendezvousTimeoutError:
            problem = f"Fewer than {plan.hosts} hosts came within {_JOIN_SECONDS} s."
        except rendezvous.RendezvousStateError:
            problem = "A stranger has written to the job's list of hosts. Start the hosts again."
        except (rendezvous.RendezvousError, DistError):
            problem = (
                f"The host at {plan.master}, which keeps the list of hosts, is gone, and the job "
                "cannot go on without it. Start the hosts again to resume."
            )
    return Outcome(1, WorkerError(problem))


def _open_store(plan: Plan, master: Address) -> tuple[TCPStore, Address]:
    """Served by host 0, or with no -nr, by the first launcher on the master's machine."""
    listener = listen_for(plan) if plan.host_index == 0 else None
    if plan.host_index is None and network.is_own(master.host):
        with suppress(UsageError):  # The port is taken: another launcher here came first.
            listener = listen_for(plan)
    if listener:
        served = serve(listener, plan.most_hosts * (plan.workers + 2))
        return served, Address(served.host, master.port)
    _, address = wait_for_master(master, Retry(_JOIN_SECONDS, prints=True))
    return TCPStore(address, master.port, timeout=timedelta(seconds=60)), master


def _run_agent(
    server: Server, plan: Plan, target: bytes, at: TCPStore, master: Address, signals: Signals
) -> Outcome:
    # Otherwise torch starts a second store, which a host that comes back cannot find.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    own_address = network.route_to(master.host)
    parameters = rendezvous.RendezvousParameters(
        "c10d", str(master), "instep", plan.hosts, plan.most_hosts, own_address, **_TIMING
    )
    handler = create_handler(at, _Backend(at, "instep"), parameters)
    options: dict[str, Any] = {"max_restarts": plan.max_restarts, "monitor_interval": 0.01}
    spec = api.WorkerSpec("worker", plan.workers, handler, entrypoint="instep", **options)
    agent = _Agent(spec, server, target, master, signals)
    agent.run()
    if agent.outcome.status == 0:
        handler.shutdown()
    return agent.outcome
