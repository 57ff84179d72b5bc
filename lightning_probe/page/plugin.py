"""The Probe tab of TensorBoard."""

from typing import Any

from tensorboard.plugins import base_plugin


class ProbePlugin(base_plugin.TBPlugin):
    """Found by TensorBoard through the ``tensorboard_plugins`` entry point."""

    plugin_name = "probe"

    def get_plugin_apps(self) -> dict[str, Any]:
        return {}

    def is_active(self) -> bool:
        return False
