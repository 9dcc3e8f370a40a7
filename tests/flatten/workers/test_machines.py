"""Two torchrun agents on this machine, each with a folder, a cache and a TMPDIR of its own."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack

import psutil
import pytest

from agent.log.run_log import RunLog
from flatten.control.baseline import flatten
from flatten.workers.link import Link, WrongSecret
from tests.agent.patches import RIGHT, patch
from tests.candidates import SLEEP, slow_down
from tests.commands import HANG, WORKLOADS, free_port, hanging_worker, is_alive, snapshot, wait_until
from tests.llm_server import scripted_server
from tests.sandboxes import HAS_SANDBOX

SECRET = "dummy-secret-for-tests"


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def start(machine, *arguments, secret=SECRET):
            (tmp_path / machine / "tmp").mkdir(parents=True, exist_ok=True)
            env = os.environ | {"FLATSTEP_SECRET": secret, "TMPDIR": str(tmp_path / machine / "tmp")}
            command, pipe = [sys.executable, "-m", "flatstep", *map(str, arguments)], subprocess.PIPE
            process = subprocess.Popen(command, cwd=tmp_path / machine, env=env, stdout=pipe, stderr=pipe, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.mark.slow
def test_a_run_on_two_machines_survives_a_stranger_and_the_loss_of_one(open_session, start, tmp_path):
    root, marker, endpoint = tmp_path / "first", tmp_path / "second/hang", f"127.0.0.1:{free_port()}"
    root.mkdir()
    shutil.copy(WORKLOADS, root / "beside.py")
    (root / "model.py").write_text("from beside import stack as build\n")
    with open_session("cpu_fsdp2", root, model=f"{root}/model.py:build") as session:
        flatten(session)
        slow_down(session)
    before = snapshot(root / "targets")
    # Rank 1 makes sure that its files are its own machine's. The first time, it then hangs until that is killed.
    wrong = patch("wrong on rank 1", "    return loss, grads\n", "    return loss + RANK, grads\n")
    hangs = f"""import os, beside
assert not RANK or all(path.startswith({str(tmp_path / "second/tmp")!r}) for path in (__file__, beside.__file__))
if RANK and os.path.exists("hang"):
    {HANG}
"""
    # In a sandbox, the ranks of both machines reach each other, but neither a server nor a file of this test.
    server, diary = socket.create_server(("127.0.0.1", 0)), tmp_path / "diary.txt"
    diary.touch()
    tries = f"""import _socket, contextlib
reached = False
with contextlib.suppress(OSError):
    reached = not _socket.socket().connect({server.getsockname()})
assert reached == os.path.exists({str(diary)!r}) == {not HAS_SANDBOX}
"""
    reply = RIGHT + patch("", "aten = torch.ops.aten\n", f"aten = torch.ops.aten\n{hangs}{tries}")
    with server, scripted_server(wrong, reply) as (address, requests):
        flags = ["--llm", "openai:m", "--base-url", address, "--no-rewrites", "--budget", 2, "--promote-runs", 1]
        controller = start("first", "loop", "--target", "cpu_fsdp2", *flags, "--nnodes", 2, "--rdzv-endpoint", endpoint)
        stranger = start("third", "worker", "--rdzv-endpoint", endpoint, secret="another-dummy-secret")
        assert "does not know this FLATSTEP_SECRET" in stranger.communicate(timeout=120)[1]
        worker = start("second", "worker", "--rdzv-endpoint", endpoint)
        marker.touch()
        wait_until(lambda: controller.poll() is not None or hanging_worker(worker))
        assert controller.poll() is None, controller.communicate()
        processes = [each for top in (controller, worker) for each in psutil.Process(top.pid).children(recursive=True)]
        seen = []
        for each in processes:
            with contextlib.suppress(psutil.NoSuchProcess):  # teams and their sandboxes come and go
                seen.append((each.cmdline(), each.environ()))
        assert sum("torch.distributed.run" in command for command, _ in seen) == 2
        assert not any(SECRET in variables.values() for _, variables in seen)
        worker.kill()
        marker.unlink()
        said, error = controller.communicate(timeout=120)
        assert controller.returncode == 2 and "was lost" in error and "--resume" in said, error
        wait_until(lambda: not any(map(is_alive, processes)), 60)
        (folder,) = (root / "runs").iterdir()
        (first,) = RunLog.open(folder).attempts
        assert "on rank 1" in first.feedback and "ULP" in first.feedback and snapshot(root / "targets") == before

        worker = start("second", "worker", "--rdzv-endpoint", endpoint)
        said, error = start("first", "loop", "--resume", folder, "--json").communicate(timeout=300)
    assert [each["verdict"] for each in json.loads(said)["attempts"]] == ["mismatch", "faster"], error
    assert len(requests) == 2 and worker.wait(60) == 0 and not list(tmp_path.glob("*/tmp/flatstep*"))
    assert SLEEP not in (root / "targets/cpu_fsdp2/optimized_models/model_rank1.py").read_text()


@pytest.mark.parametrize("fault", ["altered", "replayed", "reflected"])
def test_a_message_that_the_other_side_did_not_send_just_then_is_refused(fault):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as near:
        far, links = server.accept()[0], []
        greeting = threading.Thread(target=lambda: links.append(Link(far, b"secret", is_controller=True)))
        greeting.start()
        machine = Link(near, b"secret", is_controller=False)
        greeting.join()
        with far:
            sender, wire = (machine, far) if fault == "reflected" else (links[0], near)
            sender.send(do="put")
            data = wire.recv(8 + 32 + len('{"do": "put"}') + 32, socket.MSG_WAITALL)
            if fault == "replayed":
                far.sendall(data)
                assert machine.receive() == {"do": "put"}
            far.sendall(data.replace(b"put", b"pat") if fault == "altered" else data)
            with pytest.raises(WrongSecret):
                machine.receive()
