"""Khronos's validation layer, on every Vulkan instance of a test run, those of child processes included.

`LOWERDECK_VULKAN_LAYERS` names the prefix in which the layer is installed. A message fails the test.
"""

import ctypes
import fcntl
import json
import os
import tempfile
from pathlib import Path

import pytest

VARIABLE = "LOWERDECK_VULKAN_LAYERS"
_MANIFEST = "share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json"
_SETTINGS = """
khronos_validation.debug_action = VK_DBG_LAYER_ACTION_LOG_MSG
khronos_validation.report_flags = error,warn,perf
khronos_validation.validate_sync = true
khronos_validation.check_shaders_caching = false
khronos_validation.log_filename = {log}
"""
_BANNER = b"Validation Layer Info - Logging validation error to "
# The most that Linux allows by default. The layer gives each message ten times at most, so this never fills.
_PIPE_BYTES = 1 << 20


def _private_copy(libraries, name, folder):
    """No setting stops the layer naming its log on stdout, amid a command's JSON. The copy does not."""
    (folder / name).write_bytes((libraries / name).read_bytes().replace(_BANNER, bytes(len(_BANNER))))
    for library in (*libraries.glob("libstdc++.so.6"), *libraries.glob("libgcc_s.so.1")):
        (folder / library.name).symlink_to(library)
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(
        filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
    )
    # It needs its own C++ library, which must be loaded before numpy brings the system's. Vulkan would go
    # on silently without a layer that it cannot load; this raises.
    ctypes.CDLL(folder / name)
    return folder / name


class Validation:
    """A pytest plugin. The log is a named pipe, since each new instance would empty a file."""

    def __init__(self, prefix):
        self._folder = tempfile.TemporaryDirectory(prefix="lowerdeck-layers-")
        folder = Path(self._folder.name)
        os.mkfifo(folder / "log")
        self._log = os.open(folder / "log", os.O_RDWR | os.O_NONBLOCK)
        fcntl.fcntl(self._log, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        manifest = json.loads((prefix / _MANIFEST).read_text())
        manifest["layer"]["library_path"] = str(
            _private_copy(prefix / "lib", manifest["layer"]["library_path"], folder)
        )
        (folder / "layer.json").write_text(json.dumps(manifest))
        (folder / "vk_layer_settings.txt").write_text(_SETTINGS.format(log=folder / "log"))
        os.environ["VK_INSTANCE_LAYERS"] = manifest["layer"]["name"]
        os.environ["VK_LAYER_PATH"] = os.environ["VK_LAYER_SETTINGS_PATH"] = str(folder)

    def _check(self):
        try:
            log = os.read(self._log, _PIPE_BYTES).decode(errors="replace")
        except BlockingIOError:
            return
        pytest.fail(f"Vulkan's validation layer says:\n{log[:4000]}", pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        try:
            return (yield)
        finally:
            self._check()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self):
        result = yield
        self._check()
        return result

    def pytest_unconfigure(self):
        os.close(self._log)
        self._folder.cleanup()


def install(config):
    if prefix := os.environ.get(VARIABLE):
        config.pluginmanager.register(Validation(Path(prefix).resolve()))
