from functools import cache

import pytest

from tests.parallel.jobs import Job


@pytest.fixture(scope="session")
def plain_loop_job(tmp_path_factory):
    @cache
    def job(device):
        modules = "tests.parallel.test_plain_loop,tests.parallel.test_meshes"
        return Job(modules, 4 if device == "cpu" else 2, device, tmp_path_factory.mktemp("ranks"))

    return job
