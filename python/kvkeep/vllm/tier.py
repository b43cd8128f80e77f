"""A secondary tier of vLLM's offloading connector, on a `Store`."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from vllm.logger import init_logger
from vllm.v1.kv_offload.base import (
    Locality,
    LookupResult,
    Medium,
    OffloadingSpec,
    OffloadPolicy,
    ReqContext,
    ScheduleEndContext,
)
from vllm.v1.kv_offload.tiering.base import (
    JobResult,
    ParentContext,
    SecondaryTierManager,
    SecondaryTierRequestContext,
    TransferJob,
)
from vllm.v1.request import Request

from kvkeep._plugins.options import StoreOptions
from kvkeep.store import Operation
from kvkeep.vllm import metrics
from kvkeep.vllm.call import OK, Call, Chunks
from kvkeep.vllm.engine import Engine
from kvkeep.vllm.identity import Identity
from kvkeep.vllm.owners import Owners, drop_malformed_params
from kvkeep.vllm.version import check_version

_log = init_logger("vllm.kvkeep")


@dataclass
class _RequestState:
    context: ReqContext  # The latest.
    request: Request | None
    read_token: Future[str | None]
    write_token: Future[str | None]
    # vLLM asks about each key at every step until the request runs. The store is asked once.
    answers: dict[bytes, LookupResult] = field(default_factory=dict)
    lookups: list[tuple[Call, list[bytes]]] = field(default_factory=list)  # And vLLM's keys in it.
    arrival: Call | None = None  # The look-up of its whole prompt.
    stored: list[bytes] = field(default_factory=list)  # In the prompt's order.


@dataclass
class _Job:
    id: int
    is_load: bool
    state: _RequestState
    call: Call


class KvkeepTier(SecondaryTierManager):
    """vLLM calls it under one lock. Only the constructor, `drain_jobs` and `shutdown` wait."""

    medium = Medium.STORAGE
    allows_deferred_primary = True  # vLLM's RAM tier is touched only for a job.

    def __init__(
        self,
        offloading_spec: OffloadingSpec,
        parent_ctx: ParentContext,
        tier_type: str,
        backpressure_detector: object = None,
        access_mode: str = "readwrite",
        locality: str | None = None,
        **options: object,
    ) -> None:
        check_version()
        super().__init__(offloading_spec, parent_ctx, tier_type, backpressure_detector, access_mode)
        engine = Engine.find()
        with contextlib.ExitStack() as on_failure:
            if engine:
                on_failure.callback(engine.stop_workers)
                engine.intercept("add_request", drop_malformed_params)
            self.locality = None if locality is None else Locality(locality)
            store_options = StoreOptions.parse(options)
            store_options.check_room_for(self.block_size_bytes)
            self._identity = Identity(
                engine, offloading_spec.config, self.block_size_bytes, store_options.weights_id
            )
            self._store = store_options.open()
            on_failure.pop_all()
        self._owners = Owners(self._store)
        self._chunks = Chunks(parent_ctx.kv_view, self.block_size_bytes)
        self._metrics = metrics.Metrics()
        self._requests: dict[str, _RequestState] = {}
        self._unasked: dict[str, list[bytes]] = {}  # This step's new keys, by request.
        self._jobs: list[_Job] = []
        self._finished: list[JobResult] = []
        self._notes: list[Call] = []  # Calls that tell eviction of requests, until they are done.
        _log.info(
            "kvkeep keeps chunks of %d bytes at %s, in the namespace %s",
            self.block_size_bytes,
            store_options.socket or store_options.disk_cache or "the remote cache",
            self.config_info()["kvkeep_namespace"],
        )

    def on_new_request(self, req_context: ReqContext) -> SecondaryTierRequestContext:
        self._state(req_context)
        # We are then offered vLLM's own hits too. Without them a popular prefix would look unused
        # and be evicted, and one that was computed while the store was down would never reach it.
        return SecondaryTierRequestContext(policy=OffloadPolicy.REQUEST_LEVEL)

    def on_request_finished(self, req_context: ReqContext) -> None:
        state = self._requests.pop(req_context.req_id, None)
        if state and state.arrival:
            self._renew(state, req_context.get_prefix_keys(None))
        self._unasked.pop(req_context.req_id, None)

    def lookup(self, key: bytes, req_context: ReqContext) -> LookupResult:
        state = self._state(req_context)
        if key not in state.answers:
            state.answers[key] = LookupResult.RETRY
            self._unasked.setdefault(req_context.req_id, []).append(key)
        elif state.lookups:
            self._collect_answers(state)
        return state.answers[key]

    def on_schedule_end(self, context: ScheduleEndContext) -> None:
        if context.new_req_ids:
            self._identity.on_compute()
        for request_id in context.preempted_req_ids:  # The answers may be long out of date.
            if state := self._requests.get(request_id):
                state.answers, state.lookups = {}, []
        for request_id, keys in self._unasked.items():
            state = self._requests[request_id]
            if state.arrival is None:
                call = self._arrive(state, keys)
            else:  # vLLM goes through one group of layers after another, and some backwards.
                keys.sort(key=functools.partial(_position, state.context))
                call = self._call(self._store.lookup, state, state.read_token, keys)
            state.lookups.append((call, keys))
        self._unasked.clear()
        for request_id in context.new_req_ids:  # vLLM may have all that it needs.
            if (state := self._requests.get(request_id)) and state.arrival is None:
                self._arrive(state)

    def submit_load(self, job_metadata: TransferJob) -> None:
        if job_metadata.materialize():
            self._submit(job_metadata, is_load=True)
        else:  # vLLM has no room for it, which it wants reported as a success.
            self._finished.append(JobResult(job_metadata.job_id, success=True, transfer_bytes=0))

    def submit_store(self, job_metadata: TransferJob) -> None:
        self._submit(job_metadata, is_load=False)

    def get_finished_jobs(self) -> list[JobResult]:
        self._collect_jobs()
        finished, self._finished = self._finished, []
        return finished

    def has_pending_work(self) -> bool:
        return bool(self._jobs or self._notes)

    def drain_jobs(self) -> None:
        self._collect_jobs()
        while self.has_pending_work():  # Each ends within seconds, whatever the store does.
            time.sleep(0.001)
            self._collect_jobs()

    def shutdown(self) -> None:
        self.drain_jobs()
        self._requests.clear()
        self._identity.close()
        self._owners.close()
        self._store.close()  # Tiers in this process write out what they have taken.
        self._chunks.release()

    @classmethod
    def build_metric_definitions(cls, extra_config: dict[str, Any]) -> dict[str, Any]:
        return dict(metrics.DEFINITIONS)

    def get_stats(self) -> object:
        return self._metrics.take()

    @classmethod
    def config_info_keys(cls, tier_config: dict[str, Any]) -> tuple[str, ...]:
        return ("kvkeep_namespace",)

    def config_info(self) -> dict[str, str]:
        return {"kvkeep_namespace": self._identity.namespace.hex()[:12]}

    def _state(self, context: ReqContext) -> _RequestState:
        if context.req_id not in self._requests:
            self._requests[context.req_id] = _RequestState(
                context,
                self._identity.request(context.req_id),
                *self._owners.tokens(context.kv_transfer_params),
            )
        state = self._requests[context.req_id]
        state.context = context
        return state

    def _call(
        self,
        method: Callable[..., Operation],
        state: _RequestState,
        token: Future[str | None],
        keys: Sequence[bytes],
        *buffers: list[memoryview],
    ) -> Call:
        begin = functools.partial(method, self._chunks.keys(keys), *buffers)
        namespace = self._identity.namespace_of(state.request)
        return Call(keys, self._chunks.parts, begin, namespace, token, after=state.arrival)

    def _arrive(self, state: _RequestState, asked: Sequence[bytes] = ()) -> Call:
        """vLLM asks only about what it lacks. The store must see the whole prompt, in order and
        before any other call, to know which conversation has come back."""
        keys = list(dict.fromkeys([*state.context.get_prefix_keys(None), *asked]))
        state.arrival = self._call(self._store.lookup, state, state.read_token, keys)
        self._notes.append(state.arrival)
        return state.arrival

    def _renew(self, state: _RequestState, keys: Sequence[bytes]) -> None:
        self._notes.append(self._call(self._store.renew, state, state.read_token, list(keys)))

    def _submit(self, job: TransferJob, is_load: bool) -> None:
        state = self._state(job.req_context)
        if state.arrival is None:
            self._arrive(state)
        method = self._store.read if is_load else self._store.write
        token = state.read_token if is_load else state.write_token
        buffers = self._chunks.buffers([int(row) for row in job.chunk_ids])
        call = self._call(method, state, token, list(job.keys), buffers)
        self._jobs.append(_Job(job.job_id, is_load, state, call))

    def _collect_answers(self, state: _RequestState) -> None:
        while state.lookups and (outcomes := state.lookups[0][0].poll()) is not None:
            call, asked = state.lookups.pop(0)
            by_key = dict(zip(call.keys, outcomes, strict=True))
            self._metrics.count_lookup(by_key[key] for key in asked)
            for key in asked:
                if state.answers[key] is LookupResult.RETRY:  # A job may have said since.
                    is_hit = by_key[key] == OK
                    state.answers[key] = LookupResult.HIT if is_hit else LookupResult.MISS

    def _collect_jobs(self) -> None:
        running = []
        for job in self._jobs:
            if (outcomes := job.call.poll()) is None:
                running.append(job)
            else:
                self._finished.append(self._result_of(job, outcomes))
        self._jobs = running
        self._notes = [call for call in self._notes if call.poll() is None]

    def _result_of(self, job: _Job, outcomes: list[str]) -> JobResult:
        by_key = dict(zip(job.call.keys, outcomes, strict=True))
        good = [key for key, outcome in by_key.items() if outcome == OK]
        if job.is_load:
            self._metrics.count_read(outcomes)
            # Or vLLM would ask for them again at every step, and the request would never run.
            job.state.answers |= dict.fromkeys(by_key.keys() - good, LookupResult.MISS)
        else:
            self._metrics.count_write(outcomes)
            job.state.answers |= dict.fromkeys(job.state.answers.keys() & good, LookupResult.HIT)
            # A long prompt comes in several jobs, which would leave its start the first to make
            # room in a quota, and the rest of no use.
            job.state.stored += good
            if 0 < len(good) < len(job.state.stored):
                self._renew(job.state, job.state.stored)
        return JobResult(
            job.id,
            success=len(good) == len(by_key),
            successful_keys=good if job.is_load else None,
            transfer_time=job.call.seconds,
            transfer_bytes=len(good) * self.block_size_bytes,
        )


def _position(context: ReqContext, key: bytes) -> float:
    return context.get_offload_key_position(key) or math.inf
