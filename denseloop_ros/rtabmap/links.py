"""Converts loops to links, queues them until RTAB-Map can add them, and confirms them."""

import logging
from collections import Counter, deque

import numpy as np

from denseloop_ros.metric.rigid import adjoint, compute_euler_angles, make_transform_from_angles
from denseloop_ros.result import Loop
from denseloop_ros.rtabmap.graph import (
    USER_CLOSURE,
    GraphState,
    Link,
    NodePair,
    RtabmapServices,
    get_link_types,
)

logger = logging.getLogger(__name__)

MAX_PENDING_LINKS = 1000
MAX_REMEMBERED_LINKS = 100_000
CONFIRMATION_TIMEOUT_UPDATES = 2  # One update may already be in transit when a link is sent.


def make_link(
    loop: Loop,
    T_base_query: np.ndarray | None,
    T_base_match: np.ndarray | None,
    is_planar: bool = False,
) -> Link | None:
    """Return `loop` as a link between base frames, or None if it could crash RTAB-Map.

    `T_base_query` and `T_base_match` are the 4×4 extrinsics of the two frames. It is also None if
    the pose or the extrinsics are unknown. If `is_planar`, the link has only x, y and yaw.
    """
    if loop.pose is None or T_base_query is None or T_base_match is None:
        return None
    # In localization mode, RTAB-Map throws unless `from_id` is the newer node.
    if not loop.query.id > loop.match.id > 0:
        return None
    if not (np.isfinite(loop.pose.transform).all() and np.isfinite(loop.pose.covariance).all()):
        return None
    T_query_match = np.linalg.inv(loop.pose.transform)
    transform = T_base_query @ T_query_match @ np.linalg.inv(T_base_match)
    if is_planar:
        # A planar optimizer cannot reduce a residual in z, roll or pitch, yet up to release 0.24.2
        # `add_link` tests those too against `RGBD/OptimizeMaxError`.
        yaw_rad = compute_euler_angles(transform)[2]
        transform = make_transform_from_angles((*transform[:2, 3], 0), 0, 0, yaw_rad)
    to_base = adjoint(T_base_match @ loop.pose.transform)
    covariance = to_base @ loop.pose.covariance @ to_base.T
    # RTAB-Map inverts a link without rotating its information matrix, so that is made isotropic.
    blocks = covariance[:3, :3], covariance[3:, 3:]
    variances = [np.linalg.eigvalsh(block)[-1] for block in blocks]
    if min(variances) < np.finfo(np.float32).tiny:  # RTAB-Map aborts on infinite information.
        return None
    return Link((loop.query.id, loop.match.id), transform, np.diag(1 / np.repeat(variances, 3)))


class LinkQueue:
    def __init__(self, rtabmap: RtabmapServices, counts: Counter[str]) -> None:
        self._rtabmap, self._counts = rtabmap, counts
        self._pending_links: dict[NodePair, Link] = {}
        self._unconfirmed_links: dict[NodePair, int] = {}  # The updates since each was sent.
        self._taken_pairs: deque[NodePair] = deque(maxlen=MAX_REMEMBERED_LINKS)

    def add_link(self, link: Link) -> None:
        self._pending_links[link.pair] = link
        if len(self._pending_links) > MAX_PENDING_LINKS:
            self.remove_link(next(iter(self._pending_links)), "links_expired")

    def select_sendable_link(self, graph: GraphState) -> Link | None:
        """Return the newest pending link that RTAB-Map can add in the state `graph`."""
        for pair in reversed(list(self._pending_links)):
            if pair in graph.links:  # On rejecting a link, RTAB-Map would delete the existing one.
                self.remove_link(pair, "already_linked")
            elif graph.can_link(pair):
                return self._pending_links[pair]
        return None

    def send_link(self, link: Link) -> None:
        # Recorded before the call, which may succeed although it times out.
        self.remove_link(link.pair, "links_sent")
        self._unconfirmed_links[link.pair] = 0
        self._rtabmap.add_link(link)

    def remove_link(self, pair: NodePair, outcome: str) -> None:
        del self._pending_links[pair]
        self._counts[outcome] += 1

    def retract_link(self, pair: NodePair) -> None:
        """Cancel a pending link. RTAB-Map has no service that removes one that it has added."""
        if pair in self._pending_links:
            self.remove_link(pair, "links_retracted")
        elif pair in self._unconfirmed_links or pair in self._taken_pairs:
            self._counts["links_retracted_too_late"] += 1
            logger.warning(
                "The link %d -> %d is false, but RTAB-Map has it already. Reject it in "
                "rtabmap-databaseViewer",
                *pair,
            )

    def expire_links(self, from_id: int) -> None:
        """Remove the pending links of the deleted node `from_id`."""
        for pair in [pair for pair in self._pending_links if pair[0] == from_id]:
            self.remove_link(pair, "links_expired")

    def clear_links(self) -> None:
        self._counts["links_expired"] += len(self._pending_links)
        self._counts["links_unconfirmed"] += len(self._unconfirmed_links)
        self._pending_links, self._unconfirmed_links = {}, {}

    def record_update(self, graph: GraphState) -> None:
        """`add_link` has an empty response, so a link is confirmed only when `graph` has it."""
        self._confirm_links(graph.links)
        self._unconfirmed_links = {
            pair: update_count + 1 for pair, update_count in self._unconfirmed_links.items()
        }

    def resolve_overdue_links(self) -> None:
        overdue = [
            pair
            for pair, update_count in self._unconfirmed_links.items()
            if update_count >= CONFIRMATION_TIMEOUT_UPDATES
        ]
        if overdue:  # A link that joins two maps is missing from the updates for a while.
            self._confirm_links(get_link_types(self._rtabmap.get_map_data(global_map=False).graph))
        for pair in overdue:
            if self._unconfirmed_links.pop(pair, None) is not None:
                self._counts["links_refused"] += 1
                logger.warning("RTAB-Map rejected the link %d -> %d; its log has the reason", *pair)

    def _confirm_links(self, links: dict[NodePair, int]) -> None:
        for pair in [pair for pair in self._unconfirmed_links if links.get(pair) == USER_CLOSURE]:
            del self._unconfirmed_links[pair]
            self._taken_pairs.append(pair)
            self._counts["links_taken"] += 1
            logger.info("RTAB-Map added the link %d -> %d", *pair)
