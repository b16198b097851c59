"""Serves a fake RTAB-Map on the ROS graph, with the types of `rtabmap_msgs`."""

import threading
from types import SimpleNamespace

import numpy as np
from geometry_msgs.msg import Transform
from rcl_interfaces.msg import ParameterType, ParameterValue
from rcl_interfaces.srv import GetParameters
from rtabmap_msgs import msg
from rtabmap_msgs.srv import AddLink, GetMap, GetNodeData
from sensor_msgs.msg import CameraInfo

from denseloop_ros.metric.rigid import make_transform_from_quaternion
from denseloop_ros.rtabmap.graph import USER_CLOSURE, Link

ITEM_TYPES = {"nodes": msg.Node, "data": msg.Node, "links": msg.Link, "local_transform": Transform}
ITEM_TYPES |= dict.fromkeys(["left_camera_info", "right_camera_info"], CameraInfo)


class RtabmapServer:
    def __init__(self, node, name, rtabmap):
        self.node, self.rtabmap, self._lock = node, rtabmap, threading.Lock()
        namespace = name.rpartition("/")[0]
        self.publishers = [
            node.create_publisher(msg.Info, f"{namespace}/info", 1),
            node.create_publisher(msg.MapData, f"{namespace}/mapData", 1),
        ]
        node.create_service(GetNodeData, f"{name}/get_node_data", self._get_node_data)
        node.create_service(GetMap, f"{name}/get_map_data", self._get_map_data)
        if rtabmap.parameters:  # Otherwise, it is a node whose parameter services are disabled.
            node.create_service(GetParameters, f"{name}/get_parameters", self._get_parameters)
        node.create_service(AddLink, f"{name}/add_link", self._add_link)

    def process_frame(self, frame):
        with self._lock:
            update = self.rtabmap.process_frame(frame)
        stamp = self.node.get_clock().now().to_msg()
        for publisher, content in zip(self.publishers, update, strict=True):
            message = _fill_message(publisher.msg_type(), content)
            message.header.stamp = stamp
            publisher.publish(message)

    def _get_node_data(self, request, response):
        with self._lock:
            nodes = self.rtabmap.get_node_data(list(request.ids), request.images)
        return _fill_message(response, SimpleNamespace(data=nodes))

    def _get_map_data(self, request, response):
        assert request.graph_only
        with self._lock:
            data = self.rtabmap.get_map_data(request.global_map)
        return _fill_message(response, SimpleNamespace(data=data))

    def _get_parameters(self, request, response):
        values = self.rtabmap.get_parameters(request.names)
        response.values = [
            ParameterValue(type=ParameterType.PARAMETER_STRING, string_value=values[name])
            if name in values
            else ParameterValue()
            for name in request.names
        ]
        return response

    def _add_link(self, request, response):
        link, translation, rotation = (
            request.link,
            request.link.transform.translation,
            request.link.transform.rotation,
        )
        assert link.type == USER_CLOSURE
        transform = make_transform_from_quaternion(
            (translation.x, translation.y, translation.z),
            (rotation.x, rotation.y, rotation.z, rotation.w),
        )
        information = np.reshape(link.information, (6, 6))
        with self._lock:
            self.rtabmap.add_link(Link((link.from_id, link.to_id), transform, information))
        return response


def _fill_message(message, content):
    for name, value in vars(content).items():
        if isinstance(value, SimpleNamespace):
            _fill_message(getattr(message, name), value)
        elif isinstance(value, list) and value and isinstance(value[0], SimpleNamespace):
            setattr(message, name, [_fill_message(ITEM_TYPES[name](), item) for item in value])
        else:
            setattr(message, name, value)
    return message
