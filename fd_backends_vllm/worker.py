"""`BackendWorker`: vLLM's worker interface, on a `ModelRunner`."""

from __future__ import annotations

import logging
from array import array
from collections.abc import Collection
from typing import Any

from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from fd_backends.contract import InvalidRequestError, ModelError, UnsupportedError
from fd_backends.engine.lifecycle.cache_sizing import describe_cache
from fd_backends.engine.lifecycle.staging import StagedUpdate
from fd_backends.engine.lifecycle.startup import Started, start
from fd_backends.sampling.hook_calls import HookError
from fd_backends_vllm.cache import describe_groups
from fd_backends_vllm.options import engine_options
from fd_backends_vllm.outputs import worker_output
from fd_backends_vllm.requests import Failure, Request
from fd_backends_vllm.scheduler import WorkerOutput
from fd_backends_vllm.steps import Chunk, Step, Stepper
from fd_backends_vllm.weights import WeightReloader

logger = logging.getLogger("vllm.fd_backends")


class BackendWorker(WorkerBase):
    """Answers vLLM's calls, which are grouped here in the order in which they come.

    It shares its process, and so its config, with vLLM's scheduler.
    """

    _started: Started
    _step: Step
    model_runner: WeightReloader

    # Start-up

    def init_device(self) -> None:
        """Start with no requests. `load_model` opens the device."""
        self._requests: dict[str, Request] = {}
        self._update: StagedUpdate | None = None
        self._num_drafts = 0

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        """Load the model, and size and warm up its cache, exactly as our own engine does."""
        name = self.model_config.model
        self._started = started = start(name, engine_options(self.vllm_config), None, None)
        size = started.cache.size
        self._stepper = Stepper(started)
        self.model_runner = WeightReloader(name, started)
        self.cache_config.num_gpu_blocks_override = None  # The cache's size has it already.
        self.scheduler_config.max_num_seqs = started.options.max_num_seqs
        if size.num_states and self.cache_config.enable_prefix_caching:
            logger.warning("prefix caching is off, since vLLM keeps no snapshots of this state")
            self.cache_config.enable_prefix_caching = False
        logger.info(
            "%s runs on the backend %s (%s) in %s, with %s",
            *(name, started.backend.name, started.device, started.options.dtype),
            describe_cache(size, [started.info]),
        )

    def get_supported_tasks(self) -> tuple[str, ...]:
        """A runner generates, and does no pooling."""
        return ("generate",)

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        """Describe the cache groups, for each of which vLLM then keeps block tables."""
        return describe_groups(self._started.cache.size, self._started.info.block_bytes)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        """Name any one of vLLM's, since only the runner reads the cache."""
        return ["LBNHC"]

    def determine_available_memory(self) -> int:
        """The bytes from which vLLM arrives at the number of blocks that have been allocated."""
        layer = next(iter(self.get_kv_cache_layer_configs().values()))
        return int(self._started.cache.size.num_blocks * layer.spec.page_size_bytes)

    def update_max_model_len(self, max_model_len: int) -> None:
        """vLLM has shortened the context to fit the cache. The runner takes any shorter one."""

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        """The cache exists already, so only check that vLLM's blocks are in it."""
        assert kv_cache_config.num_blocks <= self._started.cache.size.num_blocks

    def compile_or_warm_up_model(self) -> Any:
        """The runner has been warmed up, and vLLM has compiled nothing."""
        return CompilationTimes(language_model=0.0, encoder=0.0)

    # Steps

    def execute_model(self, scheduler_output: Any) -> WorkerOutput | None:
        """Start a step. If it has any rows, `sample_tokens` follows."""
        failures = self._follow(scheduler_output)
        self._step = Step([], failures)
        self._num_drafts = scheduler_output.num_spec_tokens_to_schedule
        names = [*scheduler_output.num_scheduled_tokens]
        if missing := self.model_runner.missing:
            failures.update(dict.fromkeys(names, Failure(missing)))
        lost_cache, self.model_runner.has_lost_cache = self.model_runner.has_lost_cache, False
        if lost_cache or len(failures) == len(names):
            return WorkerOutput(req_ids=names, failures=failures, lost_cache=lost_cache)
        self._step.chunks = self._chunks(scheduler_output, failures)
        self._stepper.forward(self._step)
        return None

    def _follow(self, scheduled: Any) -> dict[str, Failure]:
        """Bring the table of requests up to date. Return the new ones that cannot start."""
        for name in scheduled.finished_req_ids:
            self._requests.pop(name, None)
        for name in (*scheduled.finished_req_ids, *(scheduled.preempted_req_ids or ())):
            self._stepper.release(name)
        failures = {}
        for new in scheduled.scheduled_new_reqs:
            try:
                request = self._requests[new.req_id] = self._new_or_resumed(new)
                request.tables = [array("i", table) for table in new.block_ids]
            except (InvalidRequestError, HookError) as error:
                failures[new.req_id] = Failure(str(error), is_bad_request=True)
        running = scheduled.scheduled_cached_reqs
        for name, added in zip(running.req_ids, running.new_block_ids, strict=True):
            if added:
                for table, blocks in zip(self._requests[name].tables, added, strict=True):
                    table.extend(blocks)
        return failures

    def _new_or_resumed(self, new: Any) -> Request:
        """A request also comes as new after preemption, and when a stream adds to its prompt."""
        known = self._requests.get(new.req_id)
        lengths = new.prompt_len, len(new.prefill_token_ids)
        if known and (len(known.prompt), known.length) == lengths:
            return known
        return Request(
            new.req_id,
            new.prompt_token_ids,
            new.sampling_params,
            self._started,
            with_sampling_mask=self.model_config.return_sampling_mask,
        )

    def _chunks(self, scheduled: Any, failures: Collection[str]) -> list[Chunk]:
        running = scheduled.scheduled_cached_reqs
        starts = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        starts |= {new.req_id: new.num_computed_tokens for new in scheduled.scheduled_new_reqs}
        chunks = []
        for name, count in scheduled.num_scheduled_tokens.items():
            if name not in failures:
                drafts = scheduled.scheduled_spec_decode_tokens.get(name, ())
                end = starts[name] + count - len(drafts)
                chunks.append(Chunk(self._requests[name], starts[name], end, drafts))
        return chunks

    def sample_tokens(self, grammar_output: Any) -> WorkerOutput:
        """Finish the step, under the masks that vLLM's grammars have filled meanwhile."""
        masks = {}
        if grammar_output:
            names = grammar_output.structured_output_request_ids
            words = grammar_output.grammar_bitmask
            masks = dict(zip(names, words.reshape(len(names), -1, words.shape[1]), strict=True))
        return worker_output(self._step, self._stepper.finish(self._step, masks))

    def take_draft_token_ids(self) -> Any:
        """Guess the next tokens of each request that the last step has sampled."""
        requests = [chunk.request for chunk in self._step.chunks if chunk.tokens]
        drafts = [request.propose(self._num_drafts) for request in requests]
        return DraftTokenIds([request.name for request in requests], drafts)

    def synchronize_device(self) -> None:
        """No step is in flight between vLLM's calls."""

    def probe_forward(self) -> str | None:
        """Tell a health check why no step can run, if none can."""
        return self.model_runner.missing

    def reset_encoder_cache(self) -> None:
        """A text model has none."""

    # Weights

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        """Do `WeightReloader.reload_weights`, for `collective_rpc`."""
        self.model_runner.reload_weights(*args, **kwargs)

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        """The transfer backend "inproc" needs no setting up."""

    def shutdown_weight_transfer_engine(self) -> None:
        """Drop an unfinished update."""
        self._update = None

    def start_weight_update(self) -> None:
        """Begin an update in pieces. The old weights serve until it is finished."""
        self._update = StagedUpdate(self.model_runner.update, None, None)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """Copy some of its tensors."""
        if set(update_info) != {"weights"}:
            raise UnsupportedError('update_info must be {"weights": pairs}, as "inproc" sends it')
        self._open_update().add(update_info["weights"])

    def finish_weight_update(self) -> None:
        """Replace every weight. A bad update changes nothing."""
        update, self._update = self._open_update(), None
        update.commit()

    def _open_update(self) -> StagedUpdate:
        if self._update is None:
            raise ModelError("no weight update is under way; call start_weight_update")
        return self._update

    def sleep(self, level: int = 1) -> None:
        """Free the cache, and move the weights to the host or, at level 2, discard them."""
        self.model_runner.sleep(level)

    def discard(self, tags: Collection[str]) -> None:
        """vLLM discards only the cache in this way."""
        self.model_runner.sleep(0)

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Undo `sleep`, for some of its tags or for all."""
        self.model_runner.wake_up(tags)

    def shutdown(self) -> None:
        """Release the device, even if start-up has failed."""
        if "_started" in vars(self):
            self._started.runner.close()
