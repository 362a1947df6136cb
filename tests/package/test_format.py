"""The file: its layout, how it is written, and what both loaders refuse."""

import os
import subprocess

import pytest

import latebind
from latebind._package import container


def test_version_1_is_laid_out_as_documented(tmp_path):
    blobs = container.Blobs()
    container.write(tmp_path / "tiny.lbp", {"a": blobs.add(b"abc")}, blobs)
    header = bytes.fromhex("894c42500d0a1a0a 01000000 041acb3d c000000000000000 1b00000000000000")
    golden = (header + b'{"a":{"offset":0,"size":3}}').ljust(64, b"\0") + b"abc".ljust(128, b"\0")
    assert (tmp_path / "tiny.lbp").read_bytes() == golden
    file = container.read(tmp_path / "tiny.lbp")
    assert file.blob(file.manifest["a"]) == b"abc"


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "model.lbp").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space left.*model\.lbp"):
        container.write(path, {}, container.Blobs())
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_a_link_is_followed_and_a_pipe_is_left_alone(tmp_path):
    (link := tmp_path / "link").symlink_to("model.lbp")
    container.write(link, {}, container.Blobs())
    assert link.is_symlink()
    assert container.read(tmp_path / "model.lbp").manifest == {}
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="Not a regular file"):
        container.write(pipe, {}, container.Blobs())


def rewrite(source, path, **changes):
    file, blobs = container.read(source), container.Blobs()
    blobs.add(file.memory[file.blobs_start :])
    container.write(path, file.manifest | changes, blobs)
    return path


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


def assert_both_refuse(path, example, message):
    with pytest.raises(latebind.PackageError, match=f"{path.name}: .*{message}"):
        latebind.load(path)
    result = subprocess.run([example, path], capture_output=True, text=True)
    assert result.returncode == 1
    assert message in result.stderr


DAMAGE = {
    "empty": (lambda data: b"", "not a latebind package"),
    "another kind": (lambda data: b"PK\3\4" + data, "not a latebind package"),
    "half a header": (lambda data: data[:20], "truncated"),
    "a byte short": (lambda data: data[:-1], "truncated"),
    "a byte more": (lambda data: data + b"\0", "damaged"),
    "manifest size": (lambda data: flipped(data, 27), "checksum"),
    "manifest": (lambda data: flipped(data, 50), "checksum"),
    "code": (lambda data: flipped(data, len(data) // 2), "checksum"),
    "older": (lambda data: flipped(data, 8), "damaged"),
    "newer": (lambda data: data[:8] + b"\3" + data[9:], "format version 3, newer"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_file_is_refused(name, detector, example, tmp_path):
    damage, message = DAMAGE[name]
    (path := tmp_path / "damaged.lbp").write_bytes(damage(detector.read_bytes()))
    assert_both_refuse(path, example, message)


def test_a_file_for_another_machine_is_refused(detector, example, tmp_path):
    assert_both_refuse(rewrite(detector, tmp_path / "a.lbp", architecture="riscv64"), example, "riscv64")
    assert_both_refuse(rewrite(detector, tmp_path / "b.lbp", code=[]), example, "no code that this processor")


def test_unknown_members_of_the_manifest_are_ignored(detector, example, tmp_path):
    path = rewrite(detector, tmp_path / "later.lbp", later={"a": [None, -1, 'é"\\\n\0}'], "b": {}})
    latebind.load(path)
    subprocess.run([example, path], check=True, capture_output=True)
