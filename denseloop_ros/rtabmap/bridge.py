"""Feeds RTAB-Map's nodes to the detector, and its loops back to RTAB-Map."""

import logging
from collections import Counter, deque
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from denseloop_ros.detector import LoopDetector
from denseloop_ros.errors import BadFrame, InferenceError
from denseloop_ros.result import Loop
from denseloop_ros.rtabmap.frames import NodeMetadata, read_node
from denseloop_ros.rtabmap.graph import GraphState, Link, RtabmapServices
from denseloop_ros.rtabmap.links import LinkQueue, make_link
from denseloop_ros.rtabmap.parameters import RtabmapParameters, fetch_parameters

logger = logging.getLogger(__name__)

MAX_BUFFERED_UPDATES = 20  # Also limits the nodes kept with images. Older ones are fetched.
FETCH_BATCH_SIZE = 4


class Bridge:
    """Any thread may call `receive_update`. Only one thread may call `run_step`."""

    def __init__(
        self,
        detector: LoopDetector,
        rtabmap: RtabmapServices,
        on_loop: Callable[[Loop], None] = lambda loop: None,
        on_retraction: Callable[[Loop], None] = lambda loop: None,
    ) -> None:
        self._on_retraction = on_retraction
        self.counts: Counter[str] = Counter()
        self.backlog: set[int] = set()  # The ids of the nodes that are not yet processed.
        self._detector, self._rtabmap, self._on_loop = detector, rtabmap, on_loop
        self._link_queue = LinkQueue(rtabmap, self.counts)
        self._updates: deque[tuple[GraphState, Any]] = deque(maxlen=MAX_BUFFERED_UPDATES)
        self._graph: GraphState | None = None
        self._buffered_nodes: dict[int, Any] = {}
        self._metadata: dict[int, NodeMetadata] = {}
        self._transient_ids: set[int] = set()  # Nodes of localization mode, which are not stored.
        self._last_id = 0
        self._session: tuple[int, bool] | None = None
        self._has_listed_nodes = self._needs_database_check = False
        self._parameters = RtabmapParameters()
        self._needs_parameters = True
        self._map_id: int | None = None  # Of the newest node. Each run of RTAB-Map has its own.

    def receive_update(self, info: Any, map_data: Any) -> None:
        """Queue the `info` and `mapData` of one update."""
        newest_node = next((node for node in map_data.nodes if node.id == info.ref_id), None)
        self._updates.append((GraphState.from_messages(info, map_data), newest_node))

    def run_step(self) -> bool:
        """Do one unit of work, or return False. It can be called again after a `TimeoutError`."""
        while self._updates:
            self._apply_update(*self._updates.popleft())
        if self._graph is None:
            return False
        if self._needs_database_check:
            self._check_database(self._graph)
        if self._needs_parameters:
            self._parameters, self._needs_parameters = fetch_parameters(self._rtabmap), False
        if not self._has_listed_nodes:
            nodes = self._rtabmap.get_map_data(global_map=True).nodes
            self.backlog |= {node.id for node in nodes if node.weight >= 0}
            self._has_listed_nodes = True
        self._link_queue.resolve_overdue_links()
        link = self._link_queue.select_sendable_link(self._graph)
        if link:
            self._send_link(link)
        elif self.backlog:
            self._process_next_nodes()
        else:
            return False
        return True

    def _apply_update(self, graph: GraphState, node: Any) -> None:
        previous, self._graph = self._graph, graph
        self.counts["updates"] += 1
        if previous and graph.newest_id <= previous.newest_id:
            self._handle_restart(graph)
        elif previous and graph.newest_id > previous.newest_id + 1:
            self._needs_database_check = True  # A lost message, or another database.
        if node and node.map_id != self._map_id:
            self._map_id, self._needs_parameters = node.map_id, True
        self._link_queue.record_update(graph)

        for node_id in self._transient_ids - graph.cached_ids:
            self._transient_ids.remove(node_id)
            self._metadata.pop(node_id, None)
            self.backlog.discard(node_id)
            self._link_queue.expire_links(node_id)
        if (
            graph.newest_id in graph.cached_ids
            and graph.newest_id not in graph.working_ids
            and node
        ):
            self._transient_ids.add(graph.newest_id)
        self.backlog |= {i for i in graph.working_ids | self._transient_ids if i > self._last_id}
        if node and graph.newest_id in self.backlog and len(node.data.left_compressed):
            self._buffered_nodes[graph.newest_id] = node
        self._buffered_nodes = {
            i: self._buffered_nodes[i]
            for i in sorted(self._buffered_nodes)[-MAX_BUFFERED_UPDATES:]
            if i in self.backlog
        }

    def _handle_restart(self, graph: GraphState) -> None:
        """Handle a decrease in node ids: RTAB-Map was reset, or restarted after localizing."""
        for node_id in self._transient_ids:
            self._metadata.pop(node_id, None)
        self._last_id = max(self._metadata, default=0)
        if self._last_id >= graph.newest_id:
            self._reset_state()
        else:
            self._clear_pending_work()
            self._needs_database_check = True

    def _check_database(self, graph: GraphState) -> None:
        persistent_ids = self._metadata.keys() - self._transient_ids
        known_ids = sorted(persistent_ids & graph.working_ids or persistent_ids)
        if not self._has_same_stamps(self._fetch_headers(known_ids[-1:])):
            self._reset_state()
        self._needs_database_check = False

    def _reset_state(self) -> None:
        if self._metadata:
            logger.warning("RTAB-Map has another database now, so the bridge resets its detector")
            self.counts["resets"] += 1
        self._detector.reset()
        self._clear_pending_work()
        self._metadata, self._last_id, self._session = {}, 0, None

    def _clear_pending_work(self) -> None:
        self._link_queue.clear_links()
        self.backlog, self._transient_ids, self._buffered_nodes = set(), set(), {}
        self._has_listed_nodes, self._needs_parameters = False, True

    def _fetch_headers(self, ids: list[int]) -> list[Any]:
        return self._rtabmap.get_node_data(ids, images=False) if ids else []

    def _has_same_stamps(self, nodes: list[Any]) -> bool:
        return all(abs(node.stamp - self._metadata[node.id].stamp_s) < 1e-3 for node in nodes)

    def _send_link(self, link: Link) -> None:
        # Fetched again, because a link to an intermediate node (weight −1) aborts RTAB-Map.
        nodes = self._fetch_headers([i for i in link.pair if i not in self._transient_ids])
        if any(node.weight < 0 for node in nodes):
            self._link_queue.remove_link(link.pair, "links_expired")
        elif not self._has_same_stamps(nodes):
            self._reset_state()
        else:
            self._link_queue.send_link(link)

    def _process_next_nodes(self) -> None:
        self.backlog = {i for i in self.backlog if i > self._last_id}
        ids = sorted(self.backlog)[:FETCH_BATCH_SIZE]
        if ids and ids[0] in self._buffered_nodes:
            ids, nodes = ids[:1], [self._buffered_nodes.pop(ids[0])]
        else:
            ids = list(takewhile(lambda i: i not in self._buffered_nodes, ids))
            nodes = self._rtabmap.get_node_data(ids, images=True) if ids else []
        for node in nodes:
            try:
                if node.weight >= 0:
                    self._process_node(node)
            except (BadFrame, InferenceError) as error:
                self.counts["nodes_unusable"] += 1
                self._warn_with_backoff("nodes_unusable", f"node {node.id} is skipped: {error}")
        self.backlog.difference_update(ids)
        self._last_id = max([self._last_id, *ids])

    def _process_node(self, node: Any) -> None:
        frames, metadata = read_node(node, self._parameters.stores_raw_images)
        if self._parameters.stores_raw_images and not all(frame.calibration for frame in frames):
            self.counts["nodes_unrectified"] += 1
            self._warn_with_backoff(
                "nodes_unrectified",
                f"node {node.id} has a raw image but no distortion coefficients, so it gives no "
                "link; set Rtabmap/RectifyOnlyFeatures=false in RTAB-Map",
            )
        session = node.map_id, node.id in self._transient_ids
        for frame in frames:
            frame.starts_session = self._session not in (None, session)
        self._detector.mapping = node.id not in self._transient_ids
        results = self._detector.process_batch(frames)
        self._metadata[node.id], self._session = metadata, session
        self.counts["nodes"] += 1
        for result in results:
            for loop in result.loops:
                self.counts["loops"] += 1
                self._on_loop(loop)
                self._queue_link(loop)
            for loop in result.retracted:
                self.counts["loops_retracted"] += 1
                self._on_retraction(loop)
                self._link_queue.retract_link((loop.query.id, loop.match.id))

    def _queue_link(self, loop: Loop) -> None:
        if loop.query.id not in self._metadata:  # A late loop whose node has left the cache.
            self.counts["links_expired"] += 1
            return
        T_base_query, T_base_match = (
            self._metadata[origin.id].T_base_cameras[origin.track.camera]
            if origin.id in self._metadata
            else None
            for origin in (loop.query, loop.match)
        )
        if link := make_link(loop, T_base_query, T_base_match, self._parameters.is_planar):
            self._link_queue.add_link(link)
        else:
            self.counts["loops_without_pose"] += 1
            self._warn_with_backoff(
                "loops_without_pose", "a loop has no usable pose, so it gives no link"
            )

    def _warn_with_backoff(self, counter_name: str, message: str) -> None:
        if self.counts[counter_name].bit_count() == 1:  # The 1st, 2nd, 4th, 8th...
            logger.warning("%s (%d so far)", message, self.counts[counter_name])
