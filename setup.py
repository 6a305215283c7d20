"""Package metadata, for pip and for colcon."""

import re
import sys
from pathlib import Path
from xml.etree import ElementTree

from setuptools import find_packages, setup

NAME = "sim2real_calib"
ROOT = Path(__file__).resolve().parent  # `colcon build --symlink-install` runs a link to this file.
manifest = ElementTree.parse(ROOT / "package.xml")

lerobot = ["lerobot[serial-motors]>=0.7", "rustypot>=1.16"]
ros_wheels = re.findall(r"^ros-.*", (ROOT / "requirements" / "ros.in").read_text(), re.MULTILINE)

scripts = [f"sim2real-calib = {NAME}.cli.main:main"]
# colcon runs this file itself, and puts scripts in lib/, where ros2 looks (see setup.cfg).
# pip runs it through the build backend, and would put names like "bridge" on the user's PATH.
if "setuptools.build_meta" not in sys.modules:
    nodes = ("bridge", "excitation", "recorder", "calibration")
    scripts += [f"{node} = {NAME}.nodes.__main__:{node}" for node in nodes]

setup(
    name=NAME,
    version=manifest.findtext("version"),
    description=manifest.findtext("description"),
    license=manifest.findtext("license"),
    python_requires=">=3.12",
    packages=find_packages(include=[NAME, f"{NAME}.*"]),
    package_data={"": ["**/*.xml", "**/*.html", "**/*.css", "**/*.js", "py.typed"]},
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{NAME}"]),
        (f"share/{NAME}", ["package.xml"]),
        (f"share/{NAME}/config", [str(path) for path in Path("config").glob("*.yaml")]),
        (f"share/{NAME}/launch", [str(path) for path in Path("launch").glob("*.py")]),
    ],
    install_requires=[
        "cmaes>=0.11",
        "coverage>=7.6.1",  # numba cannot be imported beside Ubuntu 24.04's, which colcon brings.
        "filelock>=3.13",
        "huggingface-hub>=0.30",
        "jinja2>=3.1",
        "lz4>=4",
        "mcap>=1.5",
        "msgspec>=0.19",
        "mujoco>=4.2",
        "numba>=0.61,<0.69",  # model/lanes.py rests on its internals.
        "numpy>=2",
        "pyarrow>=16",
        "pyyaml>=6",
        "rich>=13",
        "rosbags>=0.11.11",
        "scipy>=1.14",
        "threadpoolctl>=3",
        "zstandard>=0.22",
    ],
    extras_require={
        "lerobot": lerobot,
        "demo": lerobot + ros_wheels,  # Only where no ROS is installed.
        "test": ["gymnasium", "hypothesis", "pytest"],  # colcon picks pytest on finding it here.
    },
    entry_points={"console_scripts": scripts},
)
