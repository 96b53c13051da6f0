"""tests/guest runs the same contract on the Linux backends."""

from contextlib import closing

import pytest

from support.contract_test import Contract
from support.stages import SimulatedStage, SolarisStage


class TestSimulated(Contract):
    @pytest.fixture
    def stage(self, tmp_path):
        with closing(SimulatedStage(tmp_path)) as stage:
            yield stage


class TestSolaris(Contract):
    @pytest.fixture
    def stage(self, tmp_path, monkeypatch):
        with closing(SolarisStage(tmp_path, monkeypatch)) as stage:
            yield stage
