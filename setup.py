"""Installs the library and the `denseloop` command, with no ROS. colcon uses CMakeLists.txt."""

from pathlib import Path
from xml.etree import ElementTree

from setuptools import find_packages, setup

HERE = Path(__file__).parent
PACKAGE = ElementTree.parse(HERE / "package.xml")


def read_requirements(name):
    lines = (HERE / "requirements" / f"{name}.txt").read_text().splitlines()
    return [line for line in lines if not line.startswith("#")]


# The two ONNX Runtime wheels overwrite each other, so each platform names one. A Jetson names
# none: its wheel comes from NVIDIA, and must stay. 1.27.0 cannot be imported without CUDA.
PC = "(platform_machine == 'x86_64' and sys_platform == 'linux') or platform_machine == 'AMD64'"
OTHER = (
    "(platform_machine != 'x86_64' or sys_platform != 'linux') and platform_machine != 'AMD64'"
    " and 'tegra' not in platform_release"
)

setup(
    name="denseloop_ros",
    version=PACKAGE.findtext("version"),
    description=PACKAGE.findtext("description"),
    license=PACKAGE.findtext("license"),
    python_requires=">=3.10",
    packages=find_packages(include=["denseloop_ros*"]),
    package_data={
        "denseloop_ros": ["data/*", "py.typed"],
        "": ["*.html", "*.css", "*.js", "*.xml"],
    },
    install_requires=[
        *read_requirements("core"),
        "opencv-python-headless>=4.5.4",
        f"onnxruntime-gpu>=1.21,!=1.27.0; {PC}",
        f"onnxruntime>=1.21; {OTHER}",
    ],
    extras_require={
        "cuda": [f"onnxruntime-gpu[cuda,cudnn]; {PC}"],
        # cuDNN 9.11 dropped the GTX 10 series and the V100.
        "cuda12": [f"onnxruntime-gpu[cuda,cudnn]<1.27; {PC}", f"nvidia-cudnn-cu12<9.11; {PC}"],
        "torch": read_requirements("torch"),
    },
    entry_points={"console_scripts": ["denseloop = denseloop_ros.cli.main:main"]},
)
