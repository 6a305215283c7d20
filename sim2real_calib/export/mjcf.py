"""Writes a model so that it loads wherever its folder is moved."""

import shutil
from pathlib import Path

import mujoco

ASSETS_NAME = "assets"


def write_mjcf(spec: mujoco.MjSpec, path: Path) -> None:
    """Write the MJCF, and copy the files that it names to a folder beside it."""
    spec, copies = spec.copy(), dict[Path, str]()
    origin, assets = Path(spec.modelfiledir), path.parent / ASSETS_NAME

    def copy(folder: str, file: str) -> str:
        source = origin / folder / file
        if source not in copies:
            taken = source.name in copies.values()
            copies[source] = f"{len(copies)}_{source.name}" if taken else source.name
            assets.mkdir(exist_ok=True)
            shutil.copyfile(source, assets / copies[source])
        return copies[source]

    for asset in (*spec.meshes, *spec.hfields, *spec.skins):
        asset.file = asset.file and copy(spec.meshdir, asset.file)
    for texture in spec.textures:
        texture.file = texture.file and copy(spec.texturedir, texture.file)
        texture.cubefiles = [file and copy(spec.texturedir, file) for file in texture.cubefiles]
    spec.meshdir = spec.texturedir = ASSETS_NAME if copies else ""
    spec.compiler.savecompiled = spec.compiler.savecanonical = False
    path.write_text(spec.to_xml(), encoding="utf-8")
