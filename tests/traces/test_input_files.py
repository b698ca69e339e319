import gzip
import random

import pytest
import zstandard

from laggard import limits
from laggard.errors import InputError
from laggard.readers.files import InputFile, TruncatedError

CONTENT = random.Random(0).randbytes(150_000).hex().encode()
each_codec = pytest.mark.parametrize(
    "pack",
    [gzip.compress, zstandard.ZstdCompressor(write_checksum=True).compress],
    ids=["gz", "zst"],
)


def saved(folder, data):
    (folder / "input").write_bytes(data)
    return InputFile(folder / "input")


@each_codec
def test_compressed_files_joined_end_to_end_read_as_one(tmp_path, pack):
    file = saved(tmp_path, pack(CONTENT) + pack(b"") + pack(b"end"))
    assert file.read_bytes() == file.open().read() == CONTENT + b"end"
    assert file.head == CONTENT[:65_536]


def test_a_member_after_long_padding_is_not_lost(tmp_path):
    data = gzip.compress(b"first") + bytes(10**6) + gzip.compress(b" second") + bytes(9)
    assert saved(tmp_path, data).read_bytes() == b"first second"


@each_codec
def test_a_cut_delivers_what_came_before_it(tmp_path, pack):
    delivered = bytearray()
    with pytest.raises(TruncatedError):
        for block in saved(tmp_path, pack(CONTENT)[:-5000]).blocks():
            delivered += block
    assert len(delivered) > len(CONTENT) // 2
    assert CONTENT.startswith(delivered)


@each_codec
def test_a_changed_byte_is_noticed(tmp_path, pack):
    data = bytearray(pack(CONTENT))
    data[len(data) // 2] ^= 0x55
    with pytest.raises(InputError, match=r"damaged|cut off"):
        saved(tmp_path, data).read_bytes()


@each_codec
def test_a_bomb_is_refused(tmp_path, pack, monkeypatch):
    monkeypatch.setattr(limits, "COMPRESSION_RATIO_FLOOR_BYTES", 2**20)
    with pytest.raises(InputError, match="expands over"):
        saved(tmp_path, pack(bytes(2**24))).read_bytes()


def test_an_unreadable_file_is_named(tmp_path):
    with pytest.raises(InputError, match="absent: No such file"):
        InputFile(tmp_path / "absent").read_bytes()
