import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from tests.commands import free_port, wait_until
from tests.live.to_gguf import convert

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT_TOKENS = 1024
# Taken before any fixture turns downloads off and moves the cache.
_ENVIRONMENT = dict(os.environ)


def _is_up(address):
    try:
        return httpx2.get(f"{address}/health").status_code == 200
    except httpx2.TransportError:
        return False


@pytest.fixture(scope="session")
def llama_server(clean_environment, tmp_path_factory):
    """The address of a real server with a small model, which cannot write a patch."""
    program = shutil.which(os.environ.get("LLAMA_SERVER") or "llama-server")
    assert program, "Install llama.cpp, and put llama-server on PATH or name it in LLAMA_SERVER."
    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    download = f"import huggingface_hub as hub\nfor file in {files}: print(hub.hf_hub_download({MODEL!r}, file))"
    source = subprocess.run(
        [sys.executable, "-c", download], env=_ENVIRONMENT, stdout=subprocess.PIPE, text=True, check=True
    )
    folder = tmp_path_factory.mktemp("llama")
    convert(Path(source.stdout.splitlines()[-1]).parent, folder / "model.gguf")
    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --offline --no-webui --ctx-size {CONTEXT_TOKENS} --parallel 1 --temp 0"
    command, address = [program, "--model", folder / "model.gguf", *flags.split()], f"http://127.0.0.1:{port}"
    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            wait_until(lambda: server.poll() is not None or _is_up(address))
            assert server.poll() is None, (folder / "log").read_text()
            yield address
        finally:
            server.kill()
