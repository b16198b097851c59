"""The base class of this package's nodes."""

from typing import Any

from rclpy.node import Node


class BaseNode(Node):
    """A node for `declare_parameters` and `run_node`."""

    def __init__(self, name: str) -> None:
        # Otherwise rclpy hides each override that is never declared, and with it a misspelled name.
        super().__init__(name, automatically_declare_parameters_from_overrides=True)

    def declare_parameters(
        self, namespace: str, parameters: Any, ignore_override: bool = False
    ) -> Any:
        """Declare a value of None as "", which the settings models read as empty.

        An override of `[]` has no type and arrives as None, on which rclpy's constructor raises.
        """
        typed: Any = [
            (name, *("" if each is None else each for each in rest)) for name, *rest in parameters
        ]
        return super().declare_parameters(namespace, typed, ignore_override)

    def close(self) -> None:
        """Finish the pending work and write the outputs. `run_node` calls it once, at shutdown.

        Do not override `destroy_node` for this. Since Kilted, shutting the context down calls that
        method on every node, including one whose constructor has raised.
        """
