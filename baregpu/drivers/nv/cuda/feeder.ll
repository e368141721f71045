; A thread that reads a ring of calls to command buffers, and feeds their packets to one stream of libcuda.
; It waits for signals itself, so the stream only ever holds work that can run. feeder.py names the fields.

%Time = type { i64, i64 }

@signal_poll_interval = internal constant %Time { i64 0, i64 20000 }
@fault_poll_interval = internal constant %Time { i64 0, i64 2000000 }

declare ptr @calloc(i64, i64)
declare i32 @clock_gettime(i32, ptr)
declare i32 @nanosleep(ptr, ptr)

declare i32 @cuCtxSetCurrent(i64)
declare i32 @cuLaunchKernel(i64, i32, i32, i32, i32, i32, i32, i32, i64, ptr, ptr)
declare i32 @cuMemcpyAsync(i64, i64, i64, i64)
declare i32 @cuMemsetD32Async(i64, i32, i64, i64)
declare i32 @cuStreamWriteValue32_v2(i64, i64, i32, i32)
declare i32 @cuStreamWriteValue64_v2(i64, i64, i64, i32)
declare i32 @cuStreamQuery(i64)

define internal i64 @get(ptr %words, i64 %number) {
  %field = getelementptr i64, ptr %words, i64 %number
  %value = load atomic i64, ptr %field seq_cst, align 8
  ret i64 %value
}

define internal i32 @get32(ptr %words, i64 %number) {
  %wide = call i64 @get(ptr %words, i64 %number)
  %value = trunc i64 %wide to i32
  ret i32 %value
}

define internal ptr @pointer(ptr %words, i64 %number) {
  %address = call i64 @get(ptr %words, i64 %number)
  %value = inttoptr i64 %address to ptr
  ret ptr %value
}

define internal void @set(ptr %words, i64 %number, i64 %value) {
  %field = getelementptr i64, ptr %words, i64 %number
  store atomic i64 %value, ptr %field seq_cst, align 8
  ret void
}

define internal i64 @now() {
  %time = alloca %Time
  call i32 @clock_gettime(i32 1, ptr %time)  ; CLOCK_MONOTONIC
  %seconds = call i64 @get(ptr %time, i64 0)
  %fraction = call i64 @get(ptr %time, i64 1)
  %whole = mul i64 %seconds, 1000000000
  %nanoseconds = add i64 %whole, %fraction
  ret i64 %nanoseconds
}

define internal i1 @halting(ptr %state) {
  %order = call i64 @get(ptr %state, i64 $ORDER)
  %failure = call i64 @get(ptr %state, i64 $FAILURE)
  %either = or i64 %order, %failure
  %halting = icmp ne i64 %either, 0
  ret i1 %halting
}

define internal void @check(ptr %state, i64 %opcode, i32 %status) {
entry:
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %note, label %done
note:
  %high = shl i64 %opcode, 32
  %low = zext i32 %status to i64
  %failure = or i64 %high, %low
  call void @set(ptr %state, i64 $FAILURE, i64 %failure)
  br label %done
done:
  ret void
}

; A kernel's fault shows only in the status of a later call, so ask while the stream has work.
define internal void @look_for_fault(ptr %state) {
entry:
  %flag = call i64 @get(ptr %state, i64 $BUSY)
  %busy = icmp ne i64 %flag, 0
  br i1 %busy, label %ask, label %done
ask:
  %stream = call i64 @get(ptr %state, i64 $STREAM)
  %status = call i32 @cuStreamQuery(i64 %stream)
  %running = icmp eq i32 %status, $NOT_READY
  br i1 %running, label %done, label %over
over:
  call void @set(ptr %state, i64 $BUSY, i64 0)
  call void @check(ptr %state, i64 $QUERY, i32 %status)
  br label %done
done:
  ret void
}

; Polls, since whoever stores to %word does not know of us. False if %nanoseconds passed with no reason to stop.
define internal i1 @await(ptr %state, ptr %word, i64 %value, i64 %nanoseconds, i64 %yields) {
entry:
  %start = call i64 @now()
  br label %look
look:
  %round = phi i64 [0, %entry], [%next, %yield], [%next, %nap]
  %current = call i64 @get(ptr %word, i64 0)
  %reached = icmp uge i64 %current, %value
  %halting = call i1 @halting(ptr %state)
  %over = or i1 %reached, %halting
  %time = call i64 @now()
  %elapsed = sub i64 %time, %start
  %late = icmp uge i64 %elapsed, %nanoseconds
  %leave = or i1 %over, %late
  br i1 %leave, label %done, label %pause
pause:
  %next = add i64 %round, 1
  %early = icmp ult i64 %round, %yields
  br i1 %early, label %yield, label %nap
yield:
  call i32 @sched_yield()
  br label %look
nap:
  call i32 @nanosleep(ptr @signal_poll_interval, ptr null)
  br label %look
done:
  ret i1 %over
}

define internal i32 @launch(i64 %stream, ptr %packet) {
  %function = call i64 @get(ptr %packet, i64 1)
  %arguments = call ptr @pointer(ptr %packet, i64 2)
  %grid.x = call i32 @get32(ptr %packet, i64 3)
  %grid.y = call i32 @get32(ptr %packet, i64 4)
  %grid.z = call i32 @get32(ptr %packet, i64 5)
  %block.x = call i32 @get32(ptr %packet, i64 6)
  %block.y = call i32 @get32(ptr %packet, i64 7)
  %block.z = call i32 @get32(ptr %packet, i64 8)
  %shared = call i32 @get32(ptr %packet, i64 9)
  %status = call i32 @cuLaunchKernel(i64 %function, i32 %grid.x, i32 %grid.y, i32 %grid.z,
    i32 %block.x, i32 %block.y, i32 %block.z, i32 %shared, i64 %stream, ptr %arguments, ptr null)
  ret i32 %status
}

define internal void @feed(ptr %state, ptr %packet) {
entry:
  %stream = call i64 @get(ptr %state, i64 $STREAM)
  %opcode = call i64 @get(ptr %packet, i64 0)
  %target = call i64 @get(ptr %packet, i64 1)
  %value = call i64 @get(ptr %packet, i64 2)
  %count = call i64 @get(ptr %packet, i64 3)
  %narrow = trunc i64 %value to i32
  switch i64 %opcode, label %done [
    i64 $LAUNCH, label %launch
    i64 $COPY, label %copy
    i64 $FILL, label %fill
    i64 $SIGNAL, label %signal
    i64 $MARK, label %compare.mark
    i64 $WAIT, label %wait
  ]
launch:
  %launched = call i32 @launch(i64 %stream, ptr %packet)
  br label %fed
copy:
  %copied = call i32 @cuMemcpyAsync(i64 %target, i64 %value, i64 %count, i64 %stream)
  br label %fed
fill:
  %filled = call i32 @cuMemsetD32Async(i64 %target, i32 %narrow, i64 %count, i64 %stream)
  br label %fed
signal:
  %signalled = call i32 @cuStreamWriteValue64_v2(i64 %stream, i64 %target, i64 %value, i32 0)
  br label %fed
compare.mark:
  ; A queue has one word for its marks, so submissions of a single kernel need none after the first.
  %last = call i64 @get(ptr %state, i64 $LAST_MARK)
  %this = add i64 %value, 1
  %same = icmp eq i64 %last, %this
  br i1 %same, label %done, label %mark
mark:
  call void @set(ptr %state, i64 $LAST_MARK, i64 %this)
  %marked = call i32 @cuStreamWriteValue32_v2(i64 %stream, i64 %target, i32 %narrow, i32 0)
  br label %fed
wait:
  %yields = phi i64 [$YIELDS_BEFORE_SLEEP, %entry], [0, %still]
  %word = inttoptr i64 %target to ptr
  %interval = call i64 @get(ptr @fault_poll_interval, i64 1)
  %over = call i1 @await(ptr %state, ptr %word, i64 %value, i64 %interval, i64 %yields)
  br i1 %over, label %done, label %still
still:
  call void @look_for_fault(ptr %state)
  br label %wait
fed:
  %status = phi i32 [%launched, %launch], [%copied, %copy], [%filled, %fill], [%signalled, %signal], [%marked, %mark]
  call void @set(ptr %state, i64 $BUSY, i64 1)
  call void @check(ptr %state, i64 %opcode, i32 %status)
  br label %done
done:
  ret void
}

; Feeds a ring entry's packets, and then a signal of the timeline.
define internal void @feed_submission(ptr %state, ptr %slot) {
entry:
  %signal = alloca [4 x i64]
  %commands = call ptr @pointer(ptr %slot, i64 0)
  %length = call i64 @get(ptr %slot, i64 1)
  %value = call i64 @get(ptr %slot, i64 2)
  %timeline = call i64 @get(ptr %state, i64 $TIMELINE)
  store [4 x i64] [i64 $SIGNAL, i64 0, i64 0, i64 0], ptr %signal
  call void @set(ptr %signal, i64 1, i64 %timeline)
  call void @set(ptr %signal, i64 2, i64 %value)
  br label %next
next:
  %offset = phi i64 [0, %entry], [%offset.next, %run]
  %halting = call i1 @halting(ptr %state)
  br i1 %halting, label %done, label %run
run:
  %more = icmp ult i64 %offset, %length
  %recorded = getelementptr i8, ptr %commands, i64 %offset
  %packet = select i1 %more, ptr %recorded, ptr %signal
  call void @feed(ptr %state, ptr %packet)
  %offset.next = add i64 %offset, $PACKET_BYTES
  br i1 %more, label %next, label %done
done:
  ret void
}

; libcuda cannot take work back, so a feeder ends only once its stream is empty or broken.
define internal void @drain(ptr %state) {
entry:
  %stream = call i64 @get(ptr %state, i64 $STREAM)
  br label %look
look:
  %order = call i64 @get(ptr %state, i64 $ORDER)
  %abandoned = icmp eq i64 %order, $ABANDON
  br i1 %abandoned, label %done, label %ask
ask:
  %status = call i32 @cuStreamQuery(i64 %stream)
  %wide = zext i32 %status to i64
  call void @set(ptr %state, i64 $LAST_STATUS, i64 %wide)
  %running = icmp eq i32 %status, $NOT_READY
  br i1 %running, label %nap, label %done
nap:
  call i32 @nanosleep(ptr @fault_poll_interval, ptr null)
  br label %look
done:
  ret void
}

define internal ptr @feeder_main(ptr %state) {
entry:
  %ring = call ptr @pointer(ptr %state, i64 $RING)
  %size = call i64 @get(ptr %state, i64 $RING_BYTES)
  %context = call i64 @get(ptr %state, i64 $CONTEXT)
  %entered = call i32 @cuCtxSetCurrent(i64 %context)
  call void @check(ptr %state, i64 $ENTER, i32 %entered)
  br label %look
look:
  %read = phi i64 [0, %entry], [%read, %idle], [%read, %quiet], [%read.next, %run]
  %seen = load atomic i32, ptr %state seq_cst, align 4
  %halting = call i1 @halting(ptr %state)
  br i1 %halting, label %halt, label %compare
compare:
  %written = call i64 @get(ptr %state, i64 $WRITTEN)
  %empty = icmp eq i64 %read, %written
  br i1 %empty, label %idle, label %run
idle:
  %flag = call i64 @get(ptr %state, i64 $BUSY)
  %busy = icmp ne i64 %flag, 0
  %timeout = select i1 %busy, ptr @fault_poll_interval, ptr null
  call void @event_wait(ptr %state, i32 %seen, ptr %timeout)
  %rings = load atomic i32, ptr %state seq_cst, align 4
  %rung = icmp ne i32 %rings, %seen
  br i1 %rung, label %look, label %quiet
quiet:
  call void @look_for_fault(ptr %state)
  br label %look
run:
  %position = urem i64 %read, %size
  %slot = getelementptr i8, ptr %ring, i64 %position
  call void @feed_submission(ptr %state, ptr %slot)
  %read.next = add i64 %read, $ENTRY_BYTES
  br label %look
halt:
  call void @drain(ptr %state)
  call void @set(ptr %state, i64 $ENDED, i64 1)
  ret ptr null
}

; Never freed: other threads may be asleep on it when the queue restarts.
define ptr @feeder_create() {
  %state = call ptr @calloc(i64 $FIELDS, i64 8)
  ret ptr %state
}

define i64 @feeder_start(ptr %state) {
  %status = call i64 @start_thread(ptr @feeder_main, ptr %state)
  ret i64 %status
}

define i64 @feeder_kick(ptr %state, i64 %field, i64 %value) {
  call void @set(ptr %state, i64 %field, i64 %value)
  call void @event_notify(ptr %state)
  ret i64 0
}

define i64 @feeder_sleep(ptr %state, i64 %value, i64 %nanoseconds) {
  %timeline = call ptr @pointer(ptr %state, i64 $TIMELINE)
  call i1 @await(ptr %state, ptr %timeline, i64 %value, i64 %nanoseconds, i64 $YIELDS_BEFORE_SLEEP)
  ret i64 0
}

; The nanoseconds that %count launches of one packet take on this thread, or minus the status of one that fails.
define i64 @feeder_time_launches(i64 %stream, ptr %packet, i64 %count) {
entry:
  %start = call i64 @now()
  br label %launch
launch:
  %number = phi i64 [1, %entry], [%next, %count.down]
  %status = call i32 @launch(i64 %stream, ptr %packet)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %fail, label %count.down
count.down:
  %next = add i64 %number, 1
  %more = icmp ult i64 %number, %count
  br i1 %more, label %launch, label %done
fail:
  %wide = zext i32 %status to i64
  %negative = sub i64 0, %wide
  ret i64 %negative
done:
  %end = call i64 @now()
  %elapsed = sub i64 %end, %start
  ret i64 %elapsed
}
