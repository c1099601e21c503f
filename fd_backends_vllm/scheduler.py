"""vLLM's scheduler, taught to end one request that has failed, and to recover a lost cache."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass, field
from typing import Any

from vllm.outputs import RequestError
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput

from fd_backends_vllm.requests import Failure

logger = logging.getLogger("vllm.fd_backends")


@dataclass(slots=True)
class WorkerOutput(ModelRunnerOutput):
    """A step's output, with what vLLM's own has no field for."""

    failures: dict[str, Failure] = field(default_factory=dict)
    """By request id."""
    lost_cache: bool = False
    """New weights have emptied the cache since the last step, so this one computed nothing."""


class BackendScheduler(Scheduler):
    """Schedules exactly as vLLM does, and acts on the fields of `WorkerOutput`."""

    def add_request(self, request: Any) -> None:
        """Queue a request, with its parameters as they would come from another process.

        vLLM adds `generation_config.json`'s stop tokens after it has made the set that it looks
        them up in. Only decoding makes that anew, so an in-process engine would miss them.
        """
        request.sampling_params.__post_init__()
        super().add_request(request)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        """Apply a step's output, and end or recompute the requests that it says have failed."""
        recomputed = []
        for name, failure in model_runner_output.failures.items():
            if (request := self.requests.get(name)) is None:
                continue  # It has been aborted.
            # Its blocks entered the prefix cache when they were allocated, and may hold anything.
            tables = self.kv_cache_manager.get_block_ids(name)
            self.kv_cache_manager.evict_blocks({block for table in tables for block in table})
            if failure.may_recompute:
                recomputed.append(request)
                continue
            logger.warning("request %s has failed: %s", name, failure.message)
            code = "validation_error" if failure.is_bad_request else "generation_error"
            # vLLM ends the requests in this table with their errors, whatever the cause.
            self.grammar_compile_error_reqs[name] = RequestError(code, failure.message)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        for request in recomputed:
            request.prefix_cache_hit_limit = 0
            self.running.remove(request)
            self._preempt_request(request, time.monotonic())
        if model_runner_output.lost_cache:
            self._forget_cache(scheduler_output)
        return outputs

    def _forget_cache(self, wasted: Any) -> None:
        """Recompute every running request. One that had only just started was not preempted."""
        self.reset_prefix_cache(reset_running_requests=True)
        for new in wasted.scheduled_new_reqs:
            if request := self.requests.get(new.req_id):
                request.num_preemptions -= 1  # So its cached tokens are counted again.
