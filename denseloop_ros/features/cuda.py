"""Finds NVIDIA's driver and libraries, and names what to install if they are incompatible."""

import contextlib
import ctypes
import io
import platform
import sys

import onnxruntime as ort

from denseloop_ros.errors import InferenceError
from denseloop_ros.features.runtime import PROVIDERS

# By CUDA version: the pip requirement for ONNX Runtime with its matching CUDA and cuDNN.
# cuDNN 9.11 dropped the GTX 10 series and the V100.
REQUIREMENTS = {
    12: "'onnxruntime-gpu[cuda,cudnn]>=1.21,<1.27' 'nvidia-cudnn-cu12<9.11'",
    13: "'onnxruntime-gpu[cuda,cudnn]>=1.28'",
}
TENSORRT_LIBRARIES = ("libnvinfer.so.10", "libnvonnxparser.so.10")  # No extra installs these.


def get_driver_cuda_version() -> int | None:
    """The newest major version of CUDA that the driver runs, or None if there is no driver."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def get_runtime_cuda_version() -> int | None:
    """The major version of CUDA that ONNX Runtime was built for, if it reports one."""
    major = getattr(ort, "cuda_version", "").partition(".")[0]
    return int(major) if major.isdigit() else None


def get_install_remedy(driver: int) -> str:
    """What to install for a working GPU, given the CUDA major version of the `driver`."""
    if "tegra" in platform.release():
        return "install NVIDIA's onnxruntime-gpu wheel for your JetPack"
    if driver < min(REQUIREMENTS):
        return f"install an NVIDIA driver for CUDA {min(REQUIREMENTS)} or later"
    # A driver also runs older CUDAs, and only those have wheels for Python 3.10.
    version = (
        13
        if driver >= 13 and sys.version_info >= (3, 11) and get_runtime_cuda_version() != 12
        else 12
    )
    return f"pip uninstall -y onnxruntime onnxruntime-gpu; pip install {REQUIREMENTS[version]}"


def check_tensorrt_libraries() -> None:
    """Raise `InferenceError` if a library that PyPI's TensorRT provider links to does not load.

    Call it only after the provider has failed, since another build may need another version.
    """
    if sys.platform != "linux" or "tegra" in platform.release():
        return
    for library in TENSORRT_LIBRARIES:
        try:
            ctypes.CDLL(library)
        except OSError as error:
            raise InferenceError(
                f"{library} did not load ({error}): install TensorRT 10 and add its lib "
                "directory to LD_LIBRARY_PATH, or set `device` to cuda"
            ) from error


def load_libraries(device: str) -> None:
    """Preload CUDA and cuDNN. Raises `InferenceError` if `device` evidently cannot work."""
    driver, required = get_driver_cuda_version(), get_runtime_cuda_version()
    if PROVIDERS[device] not in ort.get_available_providers():
        raise InferenceError(
            f"this ONNX Runtime has no {PROVIDERS[device]}: it is a CPU build, or the "
            "`onnxruntime` wheel has overwritten `onnxruntime-gpu`"
        )
    if driver is None:
        raise InferenceError("there is no NVIDIA driver")
    if required and required > driver:
        raise InferenceError(f"ONNX Runtime needs CUDA {required}, and the driver has {driver}")
    # It finds CUDA and cuDNN in pip's wheels, and prints a line for each that is elsewhere.
    with contextlib.redirect_stdout(io.StringIO()):
        ort.preload_dlls()
