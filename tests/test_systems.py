"""What must hold on every system, in the ways in which Windows differs."""

import json
import mmap
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hipfire_cli.system import files, graphics, sockets
from tests.support.accuracy import TINY
from tests.support.servers import environment_of
from tests.support.systems import is_private

TEXT = "na\u00efve \u6d4b\u8bd5 \U0001f642"


def test_a_mapped_file_is_replaced_and_its_reader_keeps_the_old_one(tmp_path):
    (path := tmp_path / TEXT).write_bytes(b"old")
    with files.open_shared(path) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        with files.replacing(path) as partial:
            partial.write_bytes(b"newer")
        assert (mapped[:], path.read_bytes()) == (b"old", b"newer")
    files.remove_leftovers(path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_that_is_being_written_is_no_leftover(tmp_path):
    with files.replacing(path := tmp_path / "a") as partial:
        partial.write_bytes(b"whole")
        files.remove_leftovers(path)
    assert path.read_bytes() == b"whole"


def test_a_private_file_stays_so_when_it_is_replaced(tmp_path):
    for mode in files.PRIVATE, 0o666:
        with files.replacing(path := tmp_path / "a", mode) as partial:
            partial.write_bytes(b"text")
        assert is_private(path) and files.is_own(path)
    files.make_private_folder(tmp_path / "b")
    assert is_private(tmp_path / "b")


@pytest.mark.parametrize("opener", [files.open_for_random_reads, files.open_shared])
def test_threads_read_at_their_own_offsets_up_to_the_end(tmp_path, opener):
    (tmp_path / "a").write_bytes(data := os.urandom(100_000))

    def read(offset):
        target = bytearray(5000)
        return target[: files.read_at(file, target, offset)]

    with opener(tmp_path / "a") as file, ThreadPoolExecutor(8) as pool:
        offsets = range(0, 110_000, 997)
        assert list(pool.map(read, offsets)) == [data[at : at + 5000] for at in offsets]


def test_a_socket_names_its_listener_and_a_successor_takes_its_place(tmp_path):
    path = tmp_path / "a.sock"
    first, second = sockets.Listener(path), sockets.Listener(path)
    first.withdraw()
    threading.Thread(target=lambda: second.accept().send(TEXT * 50_000), daemon=True).start()
    connection, pid = sockets.connect(path)
    assert pid == os.getpid() and connection.recv() == TEXT * 50_000
    connection.close()
    second.withdraw()
    assert not path.exists() and sockets.connect(path) is None


def test_a_model_at_any_path_reads_a_powershell_pipe_and_writes_the_same_bytes(tmp_path):
    (folder := tmp_path / TEXT).mkdir()
    (model := folder / f"{TEXT}.gguf").write_bytes(TINY.read_bytes())
    command = sys.executable, "-m", "hipfire_cli", "run", "-m", model, "--raw", "-t", "0", "-n", "30"
    how = {"env": environment_of(folder), "capture_output": True, "check": True}
    plain = subprocess.run([*command, "--json"], input=f"def {TEXT}\n(".encode(), **how).stdout
    piped = subprocess.run(command, input=f"def {TEXT}\r\n(".encode("utf-8-sig"), **how).stdout
    assert piped.rstrip(b"\n") == (text := json.loads(plain)["text"]).encode().rstrip(b"\n") and "\n" in text


def test_the_list_of_adapters_is_sound():
    assert all(
        each.vendor < 1 << 32 and graphics.adapter(each.luid.to_bytes(8, "little"))
        for each in graphics.adapters()
    )
    assert graphics.adapter(bytes([255] * 8)) is None
