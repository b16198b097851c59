"""A fleet in one process, with function calls as its transport and a simulated clock."""

from dataclasses import replace

from denseloop_ros.decider import LoopDecider
from denseloop_ros.fleet.client import FleetClient
from denseloop_ros.fleet.messages import PeerUnreachableError
from denseloop_ros.fleet.settings import FleetSettings
from denseloop_ros.frame import Track
from denseloop_ros.presets import PRESETS
from denseloop_ros.settings import Settings
from denseloop_ros.store import KeyframeStore

FINGERPRINT = {"weights": "abc"}
PRESET, CELL_SHAPE = PRESETS["default"], (9, 12, 32)


class Robot:
    """A loop decider that takes extracted keyframes, its fleet client, and its transport."""

    def __init__(self, fleet, name, store=None, **fleet_settings):
        self.name, self.fleet = name, fleet
        self.online = True
        self.own_loops, self.loops, self.fetched_keyframes = [], [], []
        self.store = KeyframeStore(FINGERPRINT, cell_shape=CELL_SHAPE) if store is None else store
        settings = Settings(robot=name)
        self._decider = LoopDecider(self.store, settings, PRESET)
        self.client = FleetClient(
            self.store, settings, PRESET, FleetSettings(**fleet_settings), self, self._record_loop
        )
        fleet.robots[name] = self

    def process_keyframe(self, keyframe):
        track = Track(self.name, self.store.session, keyframe.origin.track.camera)
        keyframe = replace(keyframe, origin=replace(keyframe.origin, track=track))
        result = self._decider.decide_keyframe(keyframe)
        self.own_loops += result.loops
        if result.new_view:
            self.store.add_keyframe(result.keyframe)
        self.client.add_result(result)

    def get_hashes(self, robot, start):
        return self._get_provider(robot).get_hashes(start)

    def get_keyframes(self, robot, run, keys):
        response = self._get_provider(robot).get_keyframes(run, keys)
        self.fetched_keyframes += response
        return response

    def _get_provider(self, robot):
        if not (self.online and self.fleet.robots[robot].online):
            raise PeerUnreachableError
        return self.fleet.robots[robot].client.provider

    def _record_loop(self, result):
        self.loops += result.loops


class LocalFleet:
    def __init__(self):
        self.robots = {}
        self.now_s = 0.0

    def drive_routes(self, routes, on_step=lambda: None):
        """Give each robot one keyframe of its route per second. A None is a second without one."""
        for step in range(max(map(len, routes.values()))):
            for robot, route in routes.items():
                if step < len(route) and route[step]:
                    robot.process_keyframe(route[step])
            on_step()
            self.advance_clock(1)

    def advance_clock(self, duration_s):
        for _ in range(duration_s):
            self.now_s += 1
            for sender in self.robots.values():
                message = sender.client.provider.take_new_hashes()
                for receiver in self.robots.values():
                    if sender.online and receiver.online:
                        receiver.client.receive_hashes(message)
            for robot in self.robots.values():
                while robot.client.run_step(self.now_s):
                    pass
