"""An expert eviction policy with which a test sends a signal to a prefill worker in the middle of a prompt."""

import os
import time
from pathlib import Path

from overspill.eviction.policies import LruPolicy

FAULT_FILE_ENV_VAR = "OVERSPILL_TEST_FAULT_FILE"
_STEPS_BEFORE_FAULT = 4


class FaultInjectionPolicy(LruPolicy):
    """In the fourth prefill step after the fault file appears, sends the signal number in that file to its process."""

    step_count = 0

    def hint(self, keys, shares):
        fault_path = Path(os.environ[FAULT_FILE_ENV_VAR])
        is_second_moe_layer = self.ledger.turn[keys[0]] == 1  # True once per step.
        if not fault_path.exists() or not is_second_moe_layer:
            return
        self.step_count += 1
        if self.step_count == _STEPS_BEFORE_FAULT:
            signal_number = int(fault_path.read_text())
            fault_path.unlink()
            time.sleep(1)  # Lets the decode worker fetch the pages of the earlier steps.
            self.step_count = 0
            os.kill(os.getpid(), signal_number)
