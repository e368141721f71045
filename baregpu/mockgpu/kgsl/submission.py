"""The ioctls of contexts, commands and timestamps (kgsl.c, adreno_drawctxt.c, kgsl_drawobj.c)."""

from __future__ import annotations

import errno
import itertools
import math

from baregpu.autogen import kgsl
from baregpu.core.registers import WORD_BYTES
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.kgsl import addresses, memstore
from baregpu.mockgpu.kgsl.arguments import read_exactly, read_list, read_struct
from baregpu.mockgpu.kgsl.contexts import Command, Context, IndirectBuffer, SyncPoint, is_later
from baregpu.mockgpu.kgsl.dispatcher import Dispatcher
from baregpu.mockgpu.kgsl.objects import MemoryObject, Objects
from baregpu.mockgpu.user_memory import Caller

MAX_CONTEXTS = 201  # kgsl_context_init refuses once there are more than 200.
MAX_BUFFERS = 100_000
RING_WORDS, RING_WORDS_PER_BUFFER = 8192, 4
MAX_SYNC_POINTS = 32
MAX_BUFFER_WORDS = 0xFFFFF
MAX_TIMEOUT_MILLISECONDS = (1 << 31) - 1
DEFAULT_PRIORITY = 8
REQUIRED_FLAGS = kgsl.KGSL_CONTEXT_PREAMBLE | kgsl.KGSL_CONTEXT_NO_GMEM_ALLOC
KEPT_FLAGS = (
    REQUIRED_FLAGS
    | kgsl.KGSL_CONTEXT_USER_GENERATED_TS
    | kgsl.KGSL_CONTEXT_NO_FAULT_TOLERANCE
    | kgsl.KGSL_CONTEXT_INVALIDATE_ON_FAULT
    | kgsl.KGSL_CONTEXT_CTX_SWITCH
    | kgsl.KGSL_CONTEXT_PRIORITY_MASK
    | kgsl.KGSL_CONTEXT_TYPE_MASK
    | kgsl.KGSL_CONTEXT_PWR_CONSTRAINT
    | kgsl.KGSL_CONTEXT_IFH_NOP
    | kgsl.KGSL_CONTEXT_NO_SNAPSHOT
)
"""Without preemption, its style is dropped like any unknown flag."""
BUFFER_FLAGS = kgsl.KGSL_CMDLIST_IB | kgsl.KGSL_CMDLIST_CTXTSWITCH_PREAMBLE | kgsl.KGSL_CMDLIST_IB_PREAMBLE


class Submission:
    """A context belongs to the open file that made it, so each file has one of these."""

    def __init__(self, file: object, dispatcher: Dispatcher, objects: Objects, user: Caller) -> None:
        self._file, self._dispatcher, self._objects, self._user = file, dispatcher, objects, user

    def context(self, context_id: int) -> Context:
        context = self._dispatcher.contexts.get(context_id)
        if not context or context.detached or context.file is not self._file:
            raise Refusal(errno.EINVAL, f"this file has no context {context_id} (kgsl_context_get_owner)")
        return context

    def create(self, args: kgsl.kgsl_drawctxt_create) -> None:
        contexts, flags = self._dispatcher.contexts, args.flags & KEPT_FLAGS | kgsl.KGSL_CONTEXT_PER_CONTEXT_TS
        if flags & REQUIRED_FLAGS != REQUIRED_FLAGS:
            raise Refusal(errno.EINVAL, "a context needs PREAMBLE and NO_GMEM_ALLOC (adreno_drawctxt_create)")
        if args.flags & (kgsl.KGSL_CONTEXT_SECURE | kgsl.KGSL_CONTEXT_SPARSE):
            raise Refusal(errno.EOPNOTSUPP, "the mock does not model secure or sparse contexts")
        if len(contexts) >= MAX_CONTEXTS:
            raise Refusal(errno.ENOSPC, f"a process may have {MAX_CONTEXTS} contexts (kgsl_context_init)")
        if not flags & kgsl.KGSL_CONTEXT_PRIORITY_MASK:
            flags |= DEFAULT_PRIORITY << kgsl.KGSL_CONTEXT_PRIORITY_SHIFT
        number = next(number for number in itertools.count(1) if number not in contexts)
        self._dispatcher.add(Context(number, flags, self._file, self._dispatcher.memstore.record(number)))
        args.drawctxt_id, args.flags = number, flags

    def destroy(self, args: kgsl.kgsl_drawctxt_destroy) -> None:
        self._dispatcher.detach(self.context(args.drawctxt_id))

    def destroy_all(self) -> None:
        for context in list(self._dispatcher.contexts.values()):
            if context.file is self._file and not context.detached:
                self._dispatcher.detach(context)

    def gpu_command(self, args: kgsl.kgsl_gpu_command) -> None:
        if max(args.numcmds, args.numobjs) > MAX_BUFFERS or args.numsyncs > MAX_SYNC_POINTS:
            reason = f"a command takes {MAX_BUFFERS} buffers and {MAX_SYNC_POINTS} sync points at most"
            raise Refusal(errno.EINVAL, f"{reason} (_process_command_input)")
        context = self.context(args.context_id)
        if args.flags & kgsl.KGSL_CMDBATCH_SPARSE:
            raise Refusal(errno.EINVAL, "sparse commands have an ioctl of their own (kgsl_ioctl_gpu_command)")
        points: list[SyncPoint] = []
        command: Command | None = Command(context, [], args.timestamp)
        if args.flags & kgsl.KGSL_CMDBATCH_MARKER:
            pass
        elif args.flags & kgsl.KGSL_CMDBATCH_SYNC or (args.numsyncs and not args.numcmds):
            points, command = self._sync_points(context, args), None
        elif args.numcmds:
            points = self._sync_points(context, args) if args.numsyncs else []
            command = Command(context, self._buffers(context, args), args.timestamp)
        self._dispatcher.submit(context, points, command)
        args.timestamp = command.timestamp if command else 0
        context.report_recovery("adreno_dispatcher_queue_cmds")

    def wait(self, args: kgsl.kgsl_device_waittimestamp_ctxtid) -> None:
        context = self.context(args.context_id)
        context.check_usable()
        context.check_awaitable(args.timestamp)
        seconds = args.timeout / 1e3 if 0 < args.timeout <= MAX_TIMEOUT_MILLISECONDS else math.inf
        if turns := self._dispatcher.host.fabric.turns:
            turns.client_waits()
        if not self._dispatcher.sleepers.wait(lambda: context.has_retired(args.timestamp), seconds, self._user):
            raise OSError(errno.ETIMEDOUT, "the timestamp has not retired")  # Too common for the log
        context.check_usable()
        self._cpu_has_seen(context)
        context.report_recovery("adreno_waittimestamp")

    def read_timestamp(self, args: kgsl.kgsl_cmdstream_readtimestamp_ctxtid) -> None:
        context = self.context(args.context_id)
        if args.type == kgsl.KGSL_TIMESTAMP_RETIRED:
            args.timestamp = context.record.eoptimestamp
            self._cpu_has_seen(context)
        elif args.type == kgsl.KGSL_TIMESTAMP_CONSUMED:
            args.timestamp = context.record.soptimestamp
        elif args.type == kgsl.KGSL_TIMESTAMP_QUEUED:
            args.timestamp = context.queued
        else:
            raise Refusal(errno.EINVAL, f"{args.type} is no type of timestamp (adreno_readtimestamp)")

    def gpuobj_free(self, args: kgsl.kgsl_gpuobj_free) -> None:
        found = self._objects.get(args.id)
        if not args.flags & kgsl.KGSL_GPUOBJ_FREE_ON_EVENT:
            return self._objects.free(found)
        if args.type != kgsl.KGSL_GPU_EVENT_TIMESTAMP:
            raise Refusal(
                errno.EINVAL, "the event is no timestamp, and the mock has no fences (kgsl_ioctl_gpuobj_free)"
            )
        event = read_struct(self._user, kgsl.kgsl_gpu_event_timestamp, args.priv, args.len)
        self._free_later(found, self.context(event.context_id), event.timestamp)

    def free_on_timestamp(self, args: kgsl.kgsl_cmdstream_freememontimestamp_ctxtid) -> None:
        if args.type != kgsl.KGSL_TIMESTAMP_RETIRED:
            raise Refusal(errno.EINVAL, "only a retired timestamp can free memory (kgsl.c)")
        self._free_later(self._objects.get(address=args.gpuaddr), self.context(args.context_id), args.timestamp)

    def _free_later(self, found: MemoryObject, context: Context, timestamp: int) -> None:
        context.check_awaitable(timestamp)
        found.freed = True
        context.events.append((timestamp, lambda: self._objects.put(found)))
        context.run_events()

    def _cpu_has_seen(self, context: Context) -> None:
        if sanitizer := self._dispatcher.host.fabric.sanitizer:
            sanitizer.order.cpu_awaited(memstore.retired_address(context.id))

    def _buffers(self, context: Context, args: kgsl.kgsl_gpu_command) -> list[IndirectBuffer]:
        """KGSL reads only their addresses and sizes, and does not look whether anything is mapped there."""
        buffers = read_list(self._user, kgsl.kgsl_command_object, args.cmdlist, args.cmdsize, args.numcmds)
        # KGSL takes such a command, but it needs that room in one piece, before or after the write pointer.
        if len(buffers) * RING_WORDS_PER_BUFFER >= RING_WORDS // 2:
            reason = f"{len(buffers)} IBs take half the ringbuffer, and may wait for room for ever"
            raise Refusal(errno.ENOSPC, f"{reason} (adreno_ringbuffer_allocspace)")
        for each in buffers:
            if not each.flags & BUFFER_FLAGS:
                raise Refusal(errno.EINVAL, f"flags {each.flags:#x} name no IB (kgsl_drawobj_cmd_add_cmdlist)")
            if not each.size or each.size // WORD_BYTES > MAX_BUFFER_WORDS:
                raise Refusal(errno.EINVAL, f"an IB cannot have {each.size} bytes (_verify_ib)")
            if not addresses.in_a_window(each.gpuaddr):
                raise Refusal(errno.EINVAL, f"the IB at {each.gpuaddr:#x} is in no range of addresses (_verify_ib)")
        for each in read_list(self._user, kgsl.kgsl_command_object, args.objlist, args.objsize, args.numobjs):
            if not each.flags & kgsl.KGSL_OBJLIST_MEMOBJ:
                raise Refusal(errno.EINVAL, f"flags {each.flags:#x} name no object (kgsl_drawobj_cmd_add_memlist)")
            if each.flags & kgsl.KGSL_OBJLIST_PROFILE and args.flags & kgsl.KGSL_CMDBATCH_PROFILING:
                raise Refusal(errno.EOPNOTSUPP, "the mock does not model profiling buffers")
        if context.flags & kgsl.KGSL_CONTEXT_IFH_NOP:
            return []
        return [IndirectBuffer(each.gpuaddr, each.size // WORD_BYTES) for each in buffers]

    def _sync_points(self, context: Context, args: kgsl.kgsl_gpu_command) -> list[SyncPoint]:
        items = read_list(self._user, kgsl.kgsl_command_syncpoint, args.synclist, args.syncsize, args.numsyncs)
        if not items:
            raise Refusal(errno.EINVAL, "a sync command needs a sync point (kgsl_drawobj_sync_add_synclist)")
        return [self._sync_point(context, item) for item in items]

    def _sync_point(self, context: Context, item: kgsl.kgsl_command_syncpoint) -> SyncPoint:
        source = "kgsl_drawobj_sync_add_sync"
        if item.type != kgsl.KGSL_CMD_SYNCPOINT_TYPE_TIMESTAMP:
            raise Refusal(errno.EINVAL, f"the sync point is no timestamp, and the mock has no fences ({source})")
        point = read_exactly(self._user, kgsl.kgsl_cmd_syncpoint_timestamp, item.priv, item.size, source)
        other = self._dispatcher.contexts.get(point.context_id)
        if not other or other.detached:
            raise Refusal(errno.EINVAL, f"there is no context {point.context_id} (drawobj_add_sync_timestamp)")
        if other is context and is_later(point.timestamp, context.queued):
            raise Refusal(errno.EINVAL, "a context cannot wait for its own future (drawobj_add_sync_timestamp)")
        other.check_awaitable(point.timestamp)
        return SyncPoint(other, point.timestamp)
