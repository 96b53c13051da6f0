from contextlib import closing

import pytest

from support.contract_test import Contract, SharingContract
from support.guest_stages import SystemdStage


class TestSystemd(Contract, SharingContract):
    @pytest.fixture
    def stage(self, tmp_path):
        with closing(SystemdStage(tmp_path)) as stage:
            yield stage
