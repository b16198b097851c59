"""A map holds the custom codebook that made it."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from denseloop_ros import DenseLoopError, LoopDetector
from denseloop_ros.features.backbone import Backbone
from denseloop_ros.features.codebook import load_codebook
from denseloop_ros.presets import DEFAULT
from denseloop_ros.sim import Drive
from denseloop_ros.store.reader import read_map
from denseloop_ros.store.reading import read_codebook_content


@pytest.fixture
def codebook_path(tmp_path):
    built_in = load_codebook(Backbone(DEFAULT))
    replace(built_in, signs=built_in.signs[::-1].copy()).save_file(tmp_path / "custom.codebook")
    return tmp_path / "custom.codebook"


def downgrade_to_format_1(path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(
            "DROP VIEW poses; DROP TABLE nodes; DROP TABLE edges; DROP TABLE calibrations;"
            "DROP TABLE codebook; DROP TABLE totals; ALTER TABLE sessions DROP checksum;"
            "ALTER TABLE fingerprint DROP checksum; PRAGMA user_version = 1"
        )


def test_map_opens_without_its_custom_codebook_file(tmp_path, codebook_path):
    path, frame = tmp_path / "a.map", Drive()[0]
    with LoopDetector(save_map=path, codebook=codebook_path, threads=1) as writer:
        expected_hash = writer.process(frame).keyframe.hash
    codebook_path.unlink()
    with LoopDetector(map=path, threads=1) as reader:
        assert reader.fingerprint == writer.fingerprint
        assert (reader.process(frame).keyframe.hash == expected_hash).all()
        assert str(path) in reader.codebook_name


def test_older_map_gains_its_custom_codebook_when_opened_for_writing(tmp_path, codebook_path):
    LoopDetector(save_map=(path := tmp_path / "a.map"), codebook=codebook_path, threads=1).close()
    downgrade_to_format_1(path)
    with pytest.raises(DenseLoopError, match="another model: its codebook is"):
        LoopDetector(map=path, threads=1)
    LoopDetector(save_map=path, codebook=codebook_path, threads=1).close()
    assert read_map(path, read_codebook_content) == codebook_path.read_bytes()


def test_map_does_not_hold_a_built_in_codebook(tmp_path):
    LoopDetector(save_map=tmp_path / "a.map", threads=1).close()
    assert read_map(tmp_path / "a.map", read_codebook_content) is None
