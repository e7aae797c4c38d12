import pytest

import instep
from instep.doctor.examine import examine, recommend
from tests.processes import INSTEP, Running, free_port, run, under


@pytest.mark.slow
def test_under_another_launcher():
    output = run(*under("openmpi", 2, "-m", "instep", "doctor"))
    assert "2 workers on 1 host, launcher: openmpi" in output
    assert "through shared memory: correct" in output and "Nothing needs setting" in output
    assert "off one CPU process after 10 steps" in output and "as fast as with DDP" in output


@pytest.mark.slow
def test_two_hosts_that_differ():
    flags = ["-n", 2, "--master", f"127.0.0.1:{free_port()}"]
    hosts = [
        Running(*INSTEP, "doctor", *flags, "-nr", index, env={"OMP_NUM_THREADS": str(index + 1)})
        for index in (0, 1)
    ]
    output = "".join(host.finish() for host in hosts)
    assert "threads differs: 1 on worker 0, 2 on worker 1" in output
    assert "through gloo: correct" in output and output.count("Mbit/s") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("index", "words"), [(0, "workers 1 and 2 of 3 did not arrive"), (1, "nothing listens at")]
)
def test_workers_that_cannot_meet_say_who_is_missing(index, words):
    flags = ["-n", 3, "-nr", index, "--master", f"127.0.0.1:{free_port()}", "--timeout", 1]
    output = run(*INSTEP, "doctor", *flags, status=1)
    assert "did not meet within 1 s" in output and words in output and "Traceback" not in output


def test_a_wrong_sum_is_found():
    def work():
        world = instep.init()
        channel = world.group.channel()
        if world.rank == 1:
            add = channel.sum
            channel.sum = lambda tensor: (
                add(tensor),
                tensor[7].add_(1),
            )
        examine(None, 60)

    with pytest.raises(instep.MismatchError, match="wrong sum on worker 1"):
        instep.launch(work)


def test_the_advice_follows_the_link():
    assert "--sync allreduce" in recommend(25e9)
    assert "--compress" in recommend(1e9)
    assert "3.2 s" in recommend(1e8) and "Use --sync diloco" in recommend(1e8)
