"""Damaged and odd input gives a result or an InputError. FUZZ_ROUNDS=1000 searches further."""

import json
import os
import random
import re
from contextlib import closing

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from scenarios import formats
from sim2real_calib.arm.lerobot_calibration import ArmCalibration
from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.cli.logs import describe
from sim2real_calib.errors import InputError
from sim2real_calib.excitation.simulate import SimulatedRun
from sim2real_calib.logs.options import ReadOptions
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.rosbag import topics
from sim2real_calib.logs.rosbag.reader import read_topics
from sim2real_calib.logs.rosbag.topics import ARRAY, JOINT_STATE, TRAJECTORY
from sim2real_calib.logs.rosbag.writer import BagWriter

pytestmark = pytest.mark.filterwarnings("error")

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "20"))
ODD_VALUES = (
    None,
    True,
    -1,
    0,
    1.5,
    1e300,
    10**400,
    np.nan,
    np.inf,
    "",
    "x",
    [],
    [[]],
    {},
    {"a": 1},
)
ODD_WORDS = (b"", b"nan", b"inf", b"1e308", b"-1e308", b"9" * 5000, b'"', b"[" * 5000, b"\n", b"\0")


def spoil_bytes(rng, data):
    """Flip a bit, cut the end off, or overwrite, drop or repeat a stretch."""
    start = rng.randrange(min(len(data), rng.choice([200, len(data)])))
    size = rng.choice([1, 4, 8, 100])
    head, part, tail = data[:start], data[start : start + size], data[start + size :]
    flipped = bytes([part[0] ^ 1 << rng.randrange(8)]) + part[1:]
    parts = (flipped, rng.randbytes(size), bytes(size), b"\xff" * size, b"", 2 * part)
    return rng.choice([head, *(head + part + tail for part in parts)])


def spoil_text(rng, data):
    if rng.random() < 0.3:
        return spoil_bytes(rng, data)
    word = rng.choice(list(re.finditer(rb"[\w.-]+", data))[: rng.choice([30, None])])
    return data[: word.start()] + rng.choice(ODD_WORDS) + data[word.end() :]


def spoil_value(rng, value):
    """Replace or remove one value, at any depth."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.15:
        return rng.choice(ODD_VALUES)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = spoil_value(rng, value[key])
    return value


def spoil_json(rng, data):
    if rng.random() < 0.2:
        return spoil_text(rng, data)
    return json.dumps(spoil_value(rng, json.loads(data))).encode()


def spoil_table(rng, data):
    if rng.random() < 0.3:
        return spoil_bytes(rng, data)
    columns = parquet.read_table(pa.BufferReader(data)).to_pydict()
    name, sink = rng.choice(list(columns)), pa.BufferOutputStream()
    odd = rng.choice([None, -1, 2**62, 0.5, np.nan, "x", [], [None] * 6, [1e30] * 6, ["x"] * 6])
    columns[name][rng.randrange(len(columns[name]))] = odd
    try:
        table = pa.table(columns)
    except pa.ArrowException:  # A column has one type.
        table = pa.table(columns | {name: [odd] * len(columns[name])})
    parquet.write_table(table, sink)
    return sink.getvalue().to_pybytes()


def fuzz(attempt, rounds=ROUNDS):
    """Run ``attempt`` with each seed. Some input must be refused, and some get through."""
    refused = 0
    for seed in range(rounds):
        try:
            attempt(random.Random(seed))
        except InputError:
            refused += 1
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    assert 0 < refused < rounds


def inspect(path, **options):
    recording = read_log(path, ReadOptions(**options))
    for channel in recording.channels.values():
        assert np.isfinite(channel.values).all()
        assert (np.diff(channel.time_s) > 0).all()
    assert describe(recording)


@pytest.fixture(scope="module")
def brief(motion):
    return formats.on_ticks(motion.between(0, 4), 2)


@pytest.fixture(scope="module")
def logs(brief, tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    formats.every_format(folder, brief)
    formats.write_mcap(folder / "plain.mcap", formats.driver(brief))
    formats.write_sqlite(folder / "plain", formats.driver(brief))
    return folder


@pytest.mark.parametrize(
    ("log", "file", "spoil"),
    [
        ("degrees.csv", "", spoil_text),
        ("sage", "joint_list.txt", spoil_text),
        ("sage", "state_motor.csv", spoil_text),
        ("v3.0", "meta/info.json", spoil_json),
        ("v3.0", "data/chunk-000/file-000.parquet", spoil_table),
        ("plain.mcap", "", spoil_bytes),
        ("a.mcap", "", spoil_bytes),
        ("b.mcap", "", spoil_bytes),
        ("plain", "plain.db3", spoil_bytes),
        ("c", "c.db3.zstd", spoil_bytes),
        ("d", "d.db3", spoil_bytes),
    ],
)
def test_files(logs, log, file, spoil):
    clean = (path := logs / log / file).read_bytes()

    def attempt(rng):
        path.write_bytes(spoil(rng, clean))
        inspect(logs / log)

    try:
        fuzz(attempt)
    finally:
        path.write_bytes(clean)


@pytest.mark.parametrize("kind", [JOINT_STATE, ARRAY, TRAJECTORY])
def test_a_drivers_messages(brief, tmp_path, kind):
    clean = formats.driver(brief, kind)

    def attempt(rng):
        messages, row = list(clean), rng.choice([0, 1, -1, -2, rng.randrange(len(clean))])
        messages[row] = (*clean[row][:3], spoil_bytes(rng, clean[row][3]))
        inspect(formats.write_mcap(tmp_path / "a.mcap", messages))

    fuzz(attempt)


def test_our_own_messages(tmp_path):
    run = SimulatedRun(VirtualArm(HiddenArm.from_seed(0)), "short")
    for _ in run:
        if run.bus.now() > 0.3:
            run.bridge.run.interrupt(insisted=True)
    run.write_bag(tmp_path / "bag")
    found, _ = read_topics(tmp_path / "bag")

    def attempt(rng):
        messages = {topic: list(found[f"/{topic.name}"].messages) for topic in topics.RECORDED}
        spoilt = messages[topic := rng.choice(topics.RECORDED)]
        if topic.latched:
            document = json.dumps(topics.decode_document(spoilt[-1])).encode()
            spoilt[-1] = topics.encode_text(spoil_json(rng, document).decode(errors="replace"))
        else:
            spoilt[row] = spoil_bytes(rng, spoilt[row := rng.randrange(len(spoilt))])
        with closing(BagWriter(tmp_path / str(rng.random()))) as writer:
            for topic, each in messages.items():
                for data in each:
                    writer.write(topic, data, 1)
        inspect(writer.folder)
        for joint, registers in read_log(writer.folder).registers.items():
            assert registers.keys() >= run.bridge.arm.servos.settings["registers"][joint].keys()
            assert all(isinstance(value, int) for value in registers.values())

    fuzz(attempt)


def test_a_bags_metadata_is_never_needed(logs):
    expected = describe(read_log(logs / "plain"))
    (logs / "plain" / "metadata.yaml").write_bytes(random.Random(0).randbytes(100))
    assert describe(read_log(logs / "plain")) == expected


def test_lerobot_calibrations():
    clean = formats.ARM.to_json().encode()
    fuzz(lambda rng: ArmCalibration.from_json(spoil_json(rng, clean), "a").zero_ticks, 10 * ROUNDS)


def test_episode_lists(logs):
    words = ["0", "0", "1", "-", ",", " ", "[", "]", "٠", "²", "9" * 5000, "999999999"]
    fuzz(lambda rng: inspect(logs / "v3.0", episodes="".join(rng.choices(words, k=3))))
