import shutil
import struct
import zlib

import mujoco
import numpy as np
import pytest

from sim2real_calib.model.base import load_mjcf, write_mjcf

CORNERS = "v 0 0 0\nv {0} 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
GEOM = '<geom type="mesh" mesh="m"/>'
MESH = '<asset><mesh name="m" file="{}"/></asset><worldbody>' + GEOM + "</worldbody>"
TEXTURE = '<asset><texture name="t" type="2d" file="{}"/></asset>'
SIDES = " ".join(f'file{side}="t.png"' for side in ["right", "left", "up", "down", "front", "back"])
ATTACHED = (
    '<asset><model name="part" file="part/part.xml"/></asset>'
    '<worldbody><attach model="part" body="b" prefix="p_"/></worldbody>'
)
MODELS = {
    "no folder": MESH.format("m.obj"),
    "meshdir": '<compiler meshdir="a &amp; b"/>' + MESH.format("m.obj"),
    "absolute meshdir": '<compiler meshdir="ROOT/a &amp; b"/>' + MESH.format("m.obj"),
    "assetdir": '<compiler assetdir="pictures"/>' + MESH.format("m.obj") + TEXTURE.format("t.png"),
    "two folders": '<compiler meshdir="part" texturedir="pictures"/>'
    + MESH.format("m.obj")
    + TEXTURE.format("t.png"),
    "absolute files": MESH.format("ROOT/part/m.obj") + TEXTURE.format("ROOT/pictures/t.png"),
    "a folder above": '<compiler meshdir="part"/>' + MESH.format("../pictures/m.obj"),
    "stripped paths": '<compiler meshdir="part" strippath="true"/>' + MESH.format("gone/m.obj"),
    "an include": '<include file="part/included.xml"/>',
    "an attached model": ATTACHED + MESH.format("m.obj"),
    "a cube's sides": f'<compiler texturedir="part"/><asset><texture name="t" {SIDES}/></asset>',
    "a height field": '<compiler meshdir="part"/><asset><hfield name="h" file="h.bin" '
    'size="1 1 1 1"/></asset>',
    "a discarded mesh": '<compiler meshdir="part" discardvisual="true"/>'
    + MESH.format("m.obj").replace("<geom", '<geom contype="0" conaffinity="0"'),
    "a flex from a file": '<compiler meshdir="part"/><worldbody><flexcomp name="f" type="mesh" '
    'file="m.obj" dim="2"><edge equality="true"/></flexcomp></worldbody>',
}


def grey_pixel(level):
    chunks = (
        b"IHDR" + struct.pack(">2I5B", 1, 1, 8, 0, 0, 0, 0),
        b"IDAT" + zlib.compress(bytes([0, level])),
        b"IEND",
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


@pytest.fixture
def root(tmp_path):
    """A user's folders, in each of which a file of one name holds other data."""
    root = tmp_path / "private"
    for size, name in enumerate(("", "a & b", "pictures", "part", "part/meshes"), start=1):
        (folder := root / name).mkdir()
        (folder / "m.obj").write_text(CORNERS.format(size))
        (folder / "t.png").write_bytes(grey_pixel(size))
        heights = np.float32([0, 1, size, 9])
        (folder / "h.bin").write_bytes(np.int32([2, 2]).tobytes() + heights.tobytes())
    (root / "part/only.obj").write_text(CORNERS.format(7))
    (root / "part/included.xml").write_text(f"<mujoco>{MESH.format('only.obj')}</mujoco>")
    body = MESH.format("m.obj").replace(GEOM, f'<body name="b">{GEOM}</body>')
    (root / "part/part.xml").write_text(f'<mujoco><compiler meshdir="meshes"/>{body}</mujoco>')
    return root


@pytest.mark.parametrize("case", MODELS)
def test_a_written_model_loads_without_the_folders_that_it_came_from(root, tmp_path, case):
    (root / "own.xml").write_text(f"<mujoco>{MODELS[case]}</mujoco>".replace("ROOT", str(root)))
    spec, before = load_mjcf(root / "own.xml")
    (out := tmp_path / "out").mkdir()
    write_mjcf(spec, out / "model.xml")
    shutil.rmtree(root)

    written = out.rename(tmp_path / "moved") / "model.xml"
    assert tmp_path.name not in written.read_text()
    after = mujoco.MjModel.from_xml_path(str(written))
    assert after.names == before.names
    for field in ("mesh_vert", "tex_data", "hfield_data", "body_pos"):
        np.testing.assert_allclose(getattr(after, field), getattr(before, field), atol=1e-5)
