"""Restoring onto templates that lie on several devices, and on several hosts."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def play(scenes, devices):
    flags = f"--xla_force_host_platform_device_count={devices}"
    environment = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.jax.sharded"]
    processes = [
        subprocess.Popen([*command, *map(str, scene)], cwd=ROOT, env=environment)
        for scene in scenes
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0] * len(scenes)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_run_resumes_on_another_mesh(tmp_path):
    play([("one_host", tmp_path)], devices=4)


def test_each_host_reads_only_its_own_slices(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    play([("one_of_two_hosts", tmp_path, port, rank) for rank in range(2)], devices=2)
