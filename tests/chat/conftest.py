import json
import subprocess

import pytest


@pytest.fixture
def probe(build):
    def run(model, requests):
        done = subprocess.run(
            [build / "probe_chat", model], input=json.dumps(requests).encode(), capture_output=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run
