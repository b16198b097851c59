"""Converts an `rtabmap_msgs/Node` to one frame for each of its cameras."""

import struct
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import cv2
import numpy as np

from denseloop_ros.errors import BadFrame
from denseloop_ros.frame import Frame
from denseloop_ros.io.images.files import decode_image_file
from denseloop_ros.io.images.rvl import decode_rvl
from denseloop_ros.io.messages.camera_info import parse_camera_info
from denseloop_ros.io.messages.fields import convert_pose_to_matrix

RVL_HEADER = struct.Struct("<8sII")  # The magic bytes, the width and the height.


@dataclass(frozen=True)
class NodeMetadata:
    """What the bridge keeps of a node that the detector has processed."""

    stamp_s: float  # With the id, it identifies the node: a new database reuses ids.
    T_base_cameras: dict[str, np.ndarray | None]  # 4×4, by camera name.


def read_node(node: Any, has_raw_images: bool = False) -> tuple[list[Frame], NodeMetadata]:
    """Return the rectified frames of `node`, and its metadata.

    `has_raw_images` means that RTAB-Map stored RGB-D images without rectifying them. A frame whose
    image then cannot be rectified has no calibration.
    """
    data = node.data
    if not len(data.left_compressed):
        raise BadFrame("no_image", "left_compressed is empty; set Mem/BinDataKept=true in RTAB-Map")
    camera_count = max(len(data.left_camera_info), 1)
    is_stereo = len(data.right_camera_info) == camera_count
    images = _split_cameras(decode_image_file(bytes(data.left_compressed)), camera_count)
    auxiliary_images: list[Any] = [None] * camera_count
    if len(data.right_compressed):
        decode = decode_image_file if is_stereo else decode_depth
        auxiliary_images = _split_cameras(decode(bytes(data.right_compressed)), camera_count)

    frames, T_base_cameras = [], {}
    for index, (image, auxiliary_image) in enumerate(zip(images, auxiliary_images, strict=True)):
        frame = Frame(
            image,
            id=node.id,
            stamp_ns=round(node.stamp * 1e9),
            camera=str(index) if camera_count > 1 else "",
            odometry=convert_pose_to_matrix(node.pose),
        )
        if index < len(data.left_camera_info):
            right_info = data.right_camera_info[index] if is_stereo else None
            # RTAB-Map's geometry follows P, also where it passes on the raw K and D.
            info = data.left_camera_info[index]
            frame.calibration = parse_camera_info(info, right_info, rectified=True)
            if has_raw_images and not is_stereo:
                _rectify_frame(frame, info)
        if auxiliary_image is not None and is_stereo:
            frame.right = auxiliary_image
        elif auxiliary_image is not None:
            # RTAB-Map allows depth at a fraction of the image's size.
            size = image.shape[1], image.shape[0]
            frame.depth = cv2.resize(auxiliary_image, size, interpolation=cv2.INTER_NEAREST)
        if index < len(data.local_transform):
            frame.extrinsics = _convert_transform_to_matrix(data.local_transform[index])
        frames.append(frame)
        T_base_cameras[frame.camera] = frame.extrinsics
    return frames, NodeMetadata(node.stamp, T_base_cameras)


def decode_depth(data: bytes) -> np.ndarray:
    """Return depth in meters, from millimeters in RVL or PNG, or floats in a 4-channel PNG."""
    image: np.ndarray | None
    if data.startswith(b"DEPTHRVL") and len(data) >= RVL_HEADER.size:
        _, width, height = RVL_HEADER.unpack_from(data)
        image = decode_rvl(data[RVL_HEADER.size :], width, height)
    else:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if image is not None and image.dtype == np.uint16 and image.ndim == 2:
        return image.astype(np.float32) / 1000
    if image is not None and image.dtype == np.uint8 and image.shape[2:] == (4,):
        return image.view("<f4")[..., 0]
    raise BadFrame("damaged", "the depth image does not decode as RVL, 16-bit PNG or 4-channel PNG")


def _rectify_frame(frame: Frame, info: Any) -> None:
    """Resample the raw `frame.image` to `frame.calibration`, to which the depth is registered."""
    raw, rectified = parse_camera_info(info), frame.calibration
    if raw is None or rectified is None:
        frame.calibration = None
        return
    # From release 0.23.7, `rtabmap_ros` publishes P in place of K, and zeros in place of D.
    if not any(raw.distortion) and np.array_equal(raw.matrix, rectified.matrix):
        frame.calibration = None
        return
    rotation = np.reshape(info.r, (3, 3)) if np.any(info.r) else np.eye(3)
    size = frame.image.shape[1], frame.image.shape[0]
    model: Any = cv2.fisheye if raw.model == "equidistant" else cv2
    try:
        pixels, fractions = model.initUndistortRectifyMap(
            raw.matrix, np.array(raw.distortion), rotation, rectified.matrix, size, cv2.CV_16SC2
        )
    except cv2.error as error:
        raise BadFrame(
            "damaged",
            f"left_camera_info has {len(raw.distortion)} distortion coefficients, which the model "
            f"{raw.model!r} does not accept",
        ) from error
    frame.image = cv2.remap(frame.image, pixels, fractions, cv2.INTER_LINEAR)


def _split_cameras(image: np.ndarray, camera_count: int) -> list[np.ndarray]:
    if image.shape[1] % camera_count:
        raise BadFrame(
            "damaged",
            f"the image width is {image.shape[1]}, expected a multiple of {camera_count} cameras",
        )
    return [np.ascontiguousarray(part) for part in np.hsplit(image, camera_count)]


def _convert_transform_to_matrix(transform: Any) -> np.ndarray | None:
    pose = SimpleNamespace(position=transform.translation, orientation=transform.rotation)
    return convert_pose_to_matrix(pose)
