import os
import shutil
import tempfile

from support import vulkan_validation

# Tests run in parallel already; threads inside numpy would only fight them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_configure(config):
    vulkan_validation.install(config)
    # One compile cache for all workers, apart from the user's own.
    if "LOWERDECK_CACHE" not in os.environ:
        folder = os.environ["LOWERDECK_CACHE"] = tempfile.mkdtemp(prefix="lowerdeck-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
