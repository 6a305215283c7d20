"""Writes a model so that it loads wherever its folder is moved."""

import shutil
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import mujoco

from sim2real_calib.errors import InputError

ASSETS_NAME = "assets"


def write_mjcf(spec: mujoco.MjSpec, path: Path) -> None:
    """Write the MJCF, and copy the files that it names to a folder beside it."""
    spec, copies = spec.copy(), dict[Path, Path]()
    assets = path.absolute().parent / ASSETS_NAME

    def copy(source: Path) -> str:
        if source not in copies:
            name = source.name
            while name.casefold() in {taken.name.casefold() for taken in copies.values()}:
                name = f"{len(copies)}_{name}"
            assets.mkdir(exist_ok=True)
            copies[source] = shutil.copyfile(source, assets / name)
        return str(copies[source])

    # Included and attached files have folders of their own, so ask MuJoCo where it found each file.
    model = spec.compile()
    for elements, addresses in (
        (spec.meshes, model.mesh_pathadr),
        (spec.hfields, model.hfield_pathadr),
        (spec.skins, model.skin_pathadr),
        (spec.textures, model.tex_pathadr),
    ):
        for element, address in zip(elements, addresses, strict=True):
            if element.file:
                element.file = copy(Path(model.paths[address:].partition(b"\0")[0].decode()))
    for texture in spec.textures:
        folder = Path(spec.modelfiledir, texture.compiler.texturedir)
        texture.cubefiles = [file and copy(folder / file) for file in texture.cubefiles]
    spec.meshdir = spec.texturedir = ASSETS_NAME if copies else ""
    spec.strippath = spec.compiler.savecompiled = spec.compiler.savecanonical = False
    text = spec.to_xml()
    path.write_text(_with_relative_files(text) if copies else text, encoding="utf-8")


def check_writable(spec: mujoco.MjSpec, name: object) -> None:
    """Refuse a model of which no working copy can be written, by trying it."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            write_mjcf(spec, path := Path(folder) / "model.xml")
            mujoco.MjModel.from_xml_path(str(path))
        except (OSError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"cannot write a copy of the model {name}: {cause}") from error


def _with_relative_files(text: str) -> str:
    """Shorten the copies' paths, which had to be absolute while MuJoCo wrote the text."""
    builder = ElementTree.TreeBuilder(insert_comments=True)
    root = ElementTree.fromstring(text, ElementTree.XMLParser(target=builder))
    for element in root.iterfind("asset/*"):
        element.attrib |= {k: Path(v).name for k, v in element.items() if k.startswith("file")}
    return ElementTree.tostring(root, encoding="unicode") + "\n"
