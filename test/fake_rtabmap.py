"""A fake of RTAB-Map's interface. It has the real one's assertions, but no optimizer."""

import struct
from types import SimpleNamespace as Message

import cv2
import numpy as np

from denseloop_ros.metric.rigid import compute_euler_angles, compute_quaternion


def encode_rvl(depth):
    """Encode `depth` in RTAB-Map's RVL format, one pixel at a time."""
    numbers, pixels, index, previous = [], depth.ravel().tolist(), 0, 0
    while index < len(pixels):
        for is_valid in (False, True):
            start = index
            while index < len(pixels) and bool(pixels[index]) == is_valid:
                index += 1
            numbers.append(index - start)
        for pixel in pixels[start:index]:
            numbers.append(2 * abs(pixel - previous) - (pixel < previous))
            previous = pixel
    digits = []
    for number in numbers:
        while number > 7:
            digits.append(f"{number % 8 + 8:x}")
            number //= 8
        digits.append(str(number))
    text = "".join(digits)
    words = [int(text[i : i + 8].ljust(8, "0"), 16) for i in range(0, len(text), 8)]
    return b"DEPTHRVL" + struct.pack(f"<II{len(words)}I", *depth.shape[::-1], *words)


def encode_image(image, kind=".png"):
    return cv2.imencode(kind, image)[1].tobytes()


def make_transform_message(matrix, names=("translation", "rotation")):
    position = Message(**dict(zip("xyz", matrix[:3, 3].tolist(), strict=True)))
    rotation = Message(**dict(zip("xyzw", compute_quaternion(matrix).tolist(), strict=True)))
    return Message(**dict(zip(names, (position, rotation), strict=True)))


def make_camera_info(calibration, baseline=0.0):
    matrix, size = calibration.matrix, {"width": calibration.width, "height": calibration.height}
    projection = np.column_stack([matrix, [-matrix[0, 0] * baseline, 0, 0]])
    return Message(
        k=matrix.ravel().tolist(),
        p=projection.ravel().tolist(),
        d=[0.0] * 5,
        r=np.eye(3).ravel().tolist(),
        distortion_model="plumb_bob",
        binning_x=1,
        binning_y=1,
        roi=Message(x_offset=0, y_offset=0, **size),
        **size,
    )


def make_node_message(node_id, frames, T_base_cameras, map_id=0, weight=0):
    """Return the node of simultaneous `frames`, with their images concatenated horizontally."""
    stereo = frames[0].right is not None
    auxiliary_images = [
        frame.right if stereo else (frame.depth * 1000).round().astype(np.uint16)
        for frame in frames
    ]
    data = Message(
        left_compressed=encode_image(np.hstack([frame.image for frame in frames]), ".jpg"),
        right_compressed=encode_image(np.hstack(auxiliary_images)),
        left_camera_info=[make_camera_info(frame.calibration) for frame in frames],
        right_camera_info=[
            make_camera_info(frame.calibration, frame.calibration.baseline)
            for frame in frames
            if stereo
        ],
        local_transform=[make_transform_message(T_base_camera) for T_base_camera in T_base_cameras],
    )
    pose = make_transform_message(frames[0].odometry, ("position", "orientation"))
    stamp = frames[0].stamp_ns / 1e9
    return Message(id=node_id, map_id=map_id, weight=weight, stamp=stamp, pose=pose, data=data)


def make_graph_message(ids, links):
    link_messages = [Message(from_id=a, to_id=b, type=kind) for (a, b), kind in links.items()]
    return Message(poses_id=sorted(ids), links=link_messages)


def is_off_plane(link):
    """Return whether z, roll or pitch exceeds three sigmas, the default `RGBD/OptimizeMaxError`."""
    residuals = np.abs([link.transform[2, 3], *compute_euler_angles(link.transform)[:2]])
    return (residuals * np.sqrt(link.information.diagonal()[2:5]) > 3).any()


class FakeRtabmap:
    def __init__(self, T_base_camera):
        self.T_base_camera = T_base_camera
        self.received_links = []
        self.rejects_links = False
        self.parameters = {}
        self.reset()

    def reset(self):
        self.nodes, self.links, self.long_term_ids, self.map_id = {}, {}, set(), -1
        self.restart_node()

    def restart_node(self, localize=False):
        self.is_localizing, self.cached_ids, self.cache_links = localize, [], {}
        self.newest_id, self.map_id = max(self.nodes, default=0), self.map_id + 1
        self.optimized_ids = self.working_ids if localize else set()
        self.previous_id = None

    @property
    def working_ids(self):
        return {i for i, node in self.nodes.items() if node.weight >= -1} - self.long_term_ids

    def process_frame(self, frame, weight=0):
        """Return `info` and `mapData`. A weight of −9 is a node dropped for too little motion."""
        self.newest_id += 1
        node = make_node_message(
            self.newest_id, [frame], [self.T_base_camera], self.map_id, max(weight, -1)
        )
        if self.is_localizing:
            self.cached_ids = [*self.cached_ids, node.id][-10:]
        else:
            self.nodes[node.id] = Message(**vars(node) | {"weight": weight})
        if node.id in self.working_ids:
            self.links |= {(node.id, self.previous_id): 0} if self.previous_id else {}
            self.optimized_ids.add(node.id)
            self.previous_id = node.id
        cached_links = {
            pair: kind for pair, kind in self.cache_links.items() if pair[0] in self.cached_ids
        }
        info = Message(
            ref_id=node.id,
            wm_state=sorted(self.working_ids),
            odom_cache=make_graph_message(self.cached_ids, cached_links),
        )
        published_links = {
            pair: kind for pair, kind in self.links.items() if set(pair) <= self.optimized_ids
        }
        return info, Message(
            graph=make_graph_message(self.optimized_ids, published_links), nodes=[node]
        )

    def get_node_data(self, ids, images):
        assert ids, "with no ids, RTAB-Map returns its latest node"
        return [self.nodes.get(i, Message(id=i, weight=-1, stamp=0.0)) for i in ids]

    def get_map_data(self, global_map):
        ids = self.working_ids | (self.long_term_ids if global_map else set())
        nodes = [Message(id=i, weight=self.nodes[i].weight) for i in ids]
        return Message(graph=make_graph_message(ids, self.links), nodes=nodes)

    def get_parameters(self, names):
        return {name: self.parameters[name] for name in names if name in self.parameters}

    def add_link(self, link):
        self.received_links.append(link)
        from_id, to_id = link.pair
        assert from_id > to_id
        assert np.isfinite(link.information).all() and (link.information.diagonal() > 0).all()
        assert all(self.nodes[i].weight >= 0 for i in link.pair if i in self.nodes)
        assert link.pair not in self.links
        if self.rejects_links or to_id not in self.working_ids:
            return
        if self.parameters.get("Reg/Force3DoF") == "true" and is_off_plane(link):
            return
        if self.is_localizing and from_id in self.cached_ids:
            self.cache_links[link.pair] = 4
        elif (
            not self.is_localizing
            and from_id in self.working_ids
            and self.optimized_ids & {from_id, to_id}
        ):
            self.links[link.pair] = 4
