"""`DaskWorkerPool`, against a real scheduler and two worker processes on the loopback interface."""

import json
import os
import signal
import socket

import pytest

import cbirfw
from cbirfw import Descriptor, Index, User, WorkerError, load_plugin
from cbirfw.cli import main
from cbirfw.parallel import cluster
from tests.copies import make_photo
from tests.scenes import rank_all_images, write_patch_images

distributed = pytest.importorskip("distributed")

PLUGIN = """
import os
import numpy as np
from cbirfw import Descriptor, Matcher

CLIENT_PID = os.getpid()

class Tones(Descriptor):
    def vector(self, pixels):
        return pixels.mean(axis=(0, 1))

class Remote(Matcher):
    def distances(self, query, features):
        return np.abs(features - query).sum(axis=1) + 1000 * (os.getpid() != CLIENT_PID)
"""


@pytest.fixture(scope="module")
def client():
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as local_cluster,
        distributed.Client(local_cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.parametrize("method", ["classic", "hsiao", "tian"])
def test_cluster_indexing_and_search_equal_local_results(
    client, demo_directory, index, tmp_path, small_thresholds, method
):
    with distributed.get_task_stream(client) as stream:
        remote = Index.build(demo_directory, tmp_path, method, scheduler=client)
    assert len({task["worker"] for task in stream.data}) == 2
    for box in (None, (0.2, 0.2, 0.7, 0.8)):
        searches = [each.search("bus/bus-01.jpg", box=box, method=method) for each in (index, remote)]
        for search in searches:
            search.mark(["bus/bus-02.jpg", "bus/bus-05.jpg"], "tree/tree-01.jpg")
        assert searches[1].plan(5) == ("codes" if method == "classic" else "compiled")
        assert all(searches[0].top(k) == searches[1].top(k) for k in (5, 30))


def test_cluster_keypoint_search_equals_local_result(client, image_directory, tmp_path):
    for seed in range(8):
        make_photo(seed, (192, 128)).save(image_directory / f"{seed}.png")
    local, remote = (
        Index.build(image_directory, tmp_path / name, "detail", scheduler=scheduler)
        for name, scheduler in [("local", None), ("remote", client)]
    )
    hits = remote.search("3.png").top(8)
    assert hits[0].verified and hits == local.search("3.png").top(8)


def test_cluster_evaluation_equals_local_result(client, demo_directory):
    options = {"queries": 20, "user": User(rounds=1, page_size=5, wrong=0.1)}
    local, remote = (
        cbirfw.evaluate(demo_directory, ["hsiao", "tian"], scheduler=scheduler, **options)
        for scheduler in (None, client)
    )
    assert remote.to_csv() == local.to_csv()


def test_command_line_plugin_runs_on_cluster_workers(client, image_directory, tmp_path, capsys):
    (plugin := tmp_path / "plugin.py").write_text(PLUGIN)
    arguments = [
        str(write_patch_images(image_directory, range(9))),
        "--plugin",
        str(plugin),
        "--scheduler",
        client.scheduler.address,
    ]
    assert main(["index", *arguments, "--method", "whole | tones | remote"]) == 0
    capsys.readouterr()
    assert main(["search", *arguments, "--image", "4.png", "--json"]) == 0
    top_hit = json.loads(capsys.readouterr().out)[0]
    assert (top_hit["path"], top_hit["distance"]) == ("4.png", 1000)
    load_plugin(plugin)
    assert Index.open(image_directory).search("4.png").top(1)[0].distance == 0


def test_cluster_update_completes_after_worker_is_killed(client, image_directory, tmp_path, small_thresholds):
    def kill_one_worker(stage, done, total):
        if stage == "Reading images" and done and len(worker_pids) == 2:
            os.kill(worker_pids.pop(), signal.SIGKILL)

    worker_pids = list(client.run(os.getpid).values())
    remote = Index.build(
        write_patch_images(image_directory, range(300)),
        method="tian",
        scheduler=client,
        progress=kill_one_worker,
    )
    assert len(worker_pids) == 1 and len(remote) == 300
    assert rank_all_images(remote) == rank_all_images(
        Index.build(image_directory, tmp_path / "local", "tian")
    )
    client.wait_for_workers(2)


def test_cluster_update_reports_path_that_worker_cannot_access(client, image_directory):
    def hide_directory(prefix):
        """Simulate a worker on which `prefix` is not mounted."""
        stat = os.stat
        os.stat = lambda path, **options: stat("" if str(path).startswith(prefix) else path, **options)

    client.run(hide_directory, str(image_directory))
    with pytest.raises(WorkerError, match=r"the worker .* cannot access .*0\.png; mount it"):
        Index.build(write_patch_images(image_directory, [0]), scheduler=client)


def test_cluster_update_rejects_worker_with_different_features(client, image_directory):
    class PidCheck(Descriptor):
        def vector(self, pixels):
            return os.getpid() == client_pid

    client_pid = os.getpid()
    with pytest.raises(WorkerError, match="computes different features"):
        Index.build(write_patch_images(image_directory, [0]), method="whole | pid_check", scheduler=client)


def test_connect_cluster_reports_unreachable_scheduler(image_directory, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 1)
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        with pytest.raises(WorkerError, match=r"cannot reach the scheduler 127\.0\.0\.1:\d+"):
            Index.build(
                write_patch_images(image_directory, [0]),
                scheduler=f"127.0.0.1:{non_listening_socket.getsockname()[1]}",
            )


def test_map_low_latency_sends_each_item_to_the_same_worker(client):
    workers = cluster.connect_cluster(client)
    pids = [workers.map_low_latency(lambda _: os.getpid(), range(2)) for _ in range(4)]
    assert len(set(pids[0])) == 2 and pids == pids[:1] * 4
