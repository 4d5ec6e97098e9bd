"""Shards on real Dask workers, on loopback, give the tables of one process."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing

import oracles
import psutil
import pytest

import interp
from interp import InterpError
from interp.edits import Apply, Mean
from interp.engine.cluster import Cluster, worker_environments

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")

STUDY = {
    "model": ["dat-tiny", "transformer-tiny"],
    "shots": 2,
    "prompts": 70,
    "pairs": 40,
    "controls": 1,
    "device": "cpu",
}


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    address = free_address()
    dask = [sys.executable, "-m", "dask"]
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": tmp_path_factory.mktemp("dask")}
    scheduler = subprocess.Popen([*dask, "scheduler", *local, "--port", address.rsplit(":")[-1]], **quiet)
    worker = [*dask, "worker", address, *local, "--nthreads", "1", "--no-nanny"]
    workers = [subprocess.Popen(worker, env=os.environ | {"OMP_NUM_THREADS": "1"}, **quiet) for _ in range(2)]
    try:
        with distributed.Client(address, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
            yield client, workers
    finally:
        for process in (*workers, scheduler):
            process.kill()
            process.wait()


def assert_same_tables(result, expected):
    oracles.assert_same_to_rounding(result.tables, expected.tables, 1e-3, 1e-3)


def test_a_grid_runs_every_cell_on_one_connection(cluster, monkeypatch):
    client, _ = cluster
    arguments = {"shots": 1, "prompts": 4, "device": "cpu", "vary": {"seed": [0, 1]}}
    expected = interp.evaluate("dat-tiny", **arguments)
    connections = []
    connect = Cluster.__init__

    def counted(self, *place):
        connections.append(self)
        connect(self, *place)

    monkeypatch.setattr(Cluster, "__init__", counted)
    monkeypatch.delattr("interp.engine.shards.LocalExecutor.map")  # so that no work can be done in this process
    result = interp.evaluate("dat-tiny", **arguments, scheduler=client.scheduler.address)
    assert len(connections) == 1
    assert_same_tables(result, expected)


def test_a_study_survives_a_killed_worker_and_loads_each_model_once(cluster):
    client, workers = cluster

    def count_loads():
        import interp.engine.cluster as module

        load = module.load
        module.loads = []
        module._Worker.models.clear()  # an earlier test may have left one

        def record_load(source, **options):
            module.loads.append(source)
            return load(source, **options)

        module.load = record_load

    def progress(dask_worker):
        import os

        import interp.engine.cluster as module

        return os.getpid(), dask_worker.state.executed_count, len(dask_worker.state.executing), module.loads

    def kill_one_while_it_runs_a_shard():
        while not finished.is_set():
            for pid, done, running, _ in client.run(progress).values():
                if done >= 3 and running:
                    busy_worker = next(worker for worker in workers if worker.pid == pid)
                    busy_worker.kill()
                    return
            time.sleep(0.01)

    client.run(count_loads)
    finished = threading.Event()
    killer = threading.Thread(target=kill_one_while_it_runs_a_shard)
    killer.start()
    try:
        on_workers = interp.study(**STUDY, scheduler=client.scheduler.address)
    finally:
        finished.set()
        killer.join()
    assert [loads for *_, loads in client.run(progress).values()] == [["dat-tiny", "transformer-tiny"]]
    assert_same_tables(on_workers, interp.study(**STUDY))


def test_a_sweep_takes_its_functions_to_the_workers(cluster):
    variants = {"own": [Apply("0.4", lambda x, rows: x * rows[:, None, None, None] / 40), Mean("1.1")]}
    options = {"metric": lambda logits, rows: logits[:, 0] + rows, "prompts": 40, "device": "cpu"}
    on_workers = interp.sweep("dat-tiny", variants, scheduler=cluster[0].scheduler.address, **options)
    assert_same_tables(on_workers, interp.sweep("dat-tiny", variants, **options))


def test_workers_refuse_to_stand_in_for_a_model_that_was_changed_here(cluster):
    model = interp.load("dat-tiny", device="cpu")
    address = cluster[0].scheduler.address
    with (
        model.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", lambda x, hook: x)]),
        pytest.raises(InterpError, match="your hooks"),
    ):
        interp.evaluate(model, scheduler=address)
    model.ln_final.weight.data[0] = 0
    with pytest.raises(InterpError, match="other weights"):
        interp.evaluate(model, scheduler=address)


@pytest.mark.slow
def test_a_local_cluster_gives_the_same_tables():
    options = {"stage": "induction", "pairs": 70, "method": "screen", "device": "cpu"}
    on_workers = interp.mediate("dat-tiny-early", workers=2, **options)
    assert_same_tables(on_workers, interp.mediate("dat-tiny-early", **options))


@pytest.mark.slow
def test_a_local_cluster_accepts_no_other_client_on_any_of_its_ports():
    def listening(process):
        return {port.laddr for port in process.net_connections() if port.status == psutil.CONN_LISTEN}

    here = psutil.Process()
    earlier_ports = listening(here)
    earlier_children = set(here.children(recursive=True))
    with closing(Cluster(None, 1, "cpu")) as local:
        assert list(local.run([lambda: 6 * 7])) == [42]
        ports = listening(here) - earlier_ports
        for child in set(here.children(recursive=True)) - earlier_children:
            ports |= listening(child)
        ((worker_address, worker),) = local._client.scheduler_info()["workers"].items()
        addresses = {local._client.scheduler.address, worker_address, worker["nanny"]}
        assert {f"tls://{host}:{port}" for host, port in ports} == addresses  # and so none for HTTP

        async def ask(address, security):
            connection_args = security.get_connection_args("client")
            async with distributed.rpc(address, connection_args=connection_args, timeout=1) as node:
                return await node.identity()

        keys = local._client.security
        stranger = distributed.Security.temporary()
        # The certificate is no secret, since every port shows it. With it a client has no reason of its own to hang up.
        stranger.tls_ca_file = keys.tls_ca_file
        for address in addresses:
            assert asyncio.run(ask(address, keys))["type"]
            with pytest.raises(OSError):  # noqa: PT011
                asyncio.run(ask(address, stranger))
            with pytest.raises(OSError):  # noqa: PT011
                asyncio.run(ask(address.replace("tls:", "tcp:"), distributed.Security()))
        with pytest.raises(OSError):  # noqa: PT011
            distributed.Client(local._client.scheduler.address, security=stranger, timeout=1, set_as_default=False)
        assert list(local.run([lambda: 6 * 7])) == [42]


def test_an_unreachable_scheduler_is_an_error(monkeypatch):
    monkeypatch.setattr("interp.engine.cluster.CONNECT_SECONDS", 1)
    with pytest.raises(InterpError, match="Cannot reach a Dask scheduler"):
        interp.evaluate("dat-tiny", scheduler=free_address())


def test_each_local_worker_gets_its_own_gpu_and_share_of_the_cores():
    environments = worker_environments(2, ["3", "5", "6"], cores=8)
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in environments] == ["3", "5"]
    assert [environment["OMP_NUM_THREADS"] for environment in environments] == ["4", "4"]
    with pytest.raises(InterpError, match="2 workers need 2 GPUs"):
        worker_environments(2, ["0"], cores=8)


def test_a_jobs_own_timeout_is_raised_and_so_is_work_that_cannot_be_sent(cluster, monkeypatch):
    def job():
        raise TimeoutError("the job's own")

    with closing(Cluster(cluster[0].scheduler.address, None, "cpu")) as connected:
        monkeypatch.setattr(connected._client, "nthreads", lambda: pytest.fail("It went on waiting."))
        monkeypatch.setattr("interp.engine.cluster.CONNECT_SECONDS", 300)
        with pytest.raises(TimeoutError, match="the job's own"):
            list(connected.run([job]))
        with pytest.raises(InterpError, match="cannot be sent to a worker"):
            list(connected.run([threading.Lock().locked]))


# It has no guard, picks its own GPUs, and reads them at its top as CUDA would.
SCRIPT = """
import os
import time
from contextlib import closing
import torch
from interp.engine.cluster import Cluster

os.environ["CUDA_VISIBLE_DEVICES"] = "3,5"
torch.visible_at_start = os.environ["CUDA_VISIBLE_DEVICES"]
torch.cuda.device_count = lambda: 2
torch.set_num_threads(2)
print("started")

def seen():
    time.sleep(1)
    return getattr(torch, "visible_at_start", os.environ["CUDA_VISIBLE_DEVICES"]), torch.get_num_threads()

with closing(Cluster(None, 2, "cuda")) as cluster:
    print(sorted(set(cluster.run([seen] * 4))))
print(__spec__)
"""


@pytest.mark.slow
def test_workers_keep_to_their_own_gpu_and_cores_whatever_the_script_does_at_its_top(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    printed = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == ["started", "[('3', 1), ('5', 1)]", "None"]
