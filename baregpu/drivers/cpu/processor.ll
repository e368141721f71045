; The cpu device's command processor: a thread that reads a ring of calls to command buffers.
; queue.py writes the packets.

%Event = type { i32, i32 }
%Time = type { i64, i64 }
%State = type {
  %Event,    ; 0: the doorbell
  i64,       ; 1: bytes written to the ring
  i32,       ; 2: asked to halt
  i32,       ; 3: halted
  ptr, i64,  ; 4, 5: the ring and its size
  ptr,       ; 6: the timeline
  ptr, ptr,  ; 7, 8: the thread pool and its run function
  %Event     ; 9: the timeline moved
}
%Job = type { ptr, ptr }  ; the state, and a dispatch packet

@signal_poll_interval = internal constant %Time { i64 0, i64 100000 }

declare ptr @calloc(i64, i64)
declare ptr @memcpy(ptr, ptr, i64)
declare ptr @wmemset(ptr, i32, i64)
declare i32 @clock_gettime(i32, ptr)

define internal i1 @halting(ptr %state) {
  %field = getelementptr %State, ptr %state, i32 0, i32 2
  %flag = load atomic i32, ptr %field seq_cst, align 4
  %set = icmp ne i32 %flag, 0
  ret i1 %set
}

define internal i64 @word(ptr %words, i64 %number) {
  %field = getelementptr i64, ptr %words, i64 %number
  %value = load i64, ptr %field
  ret i64 %value
}

define internal ptr @pointer(ptr %words, i64 %number) {
  %field = getelementptr ptr, ptr %words, i64 %number
  %value = load ptr, ptr %field
  ret ptr %value
}

define internal i64 @run_workgroup(ptr %job, i64 %index, i64 %worker) {
  %state = call ptr @pointer(ptr %job, i64 0)
  %packet = call ptr @pointer(ptr %job, i64 1)
  %kernel = call ptr @pointer(ptr %packet, i64 1)
  %arguments = call ptr @pointer(ptr %packet, i64 2)
  %width = call i64 @word(ptr %packet, i64 3)
  %height = call i64 @word(ptr %packet, i64 4)
  %row = udiv i64 %index, %width
  %x = urem i64 %index, %width
  %y = urem i64 %row, %height
  %z = udiv i64 %row, %height
  %x32 = trunc i64 %x to i32
  %y32 = trunc i64 %y to i32
  %z32 = trunc i64 %z to i32
  call void %kernel(ptr %arguments, i32 %x32, i32 %y32, i32 %z32)
  %halting = call i1 @halting(ptr %state)
  %stop = zext i1 %halting to i64
  ret i64 %stop
}

define internal void @run_packet(ptr %state, ptr %packet) {
entry:
  %job = alloca %Job
  %time = alloca %Time
  %opcode = call i64 @word(ptr %packet, i64 0)
  %target = call ptr @pointer(ptr %packet, i64 1)
  %value = call i64 @word(ptr %packet, i64 2)
  %count = call i64 @word(ptr %packet, i64 3)
  switch i64 %opcode, label %done [
    i64 $DISPATCH, label %dispatch
    i64 $COPY, label %copy
    i64 $FILL, label %fill
    i64 $WAIT, label %wait
    i64 $SIGNAL, label %signal
    i64 $TIMESTAMP, label %timestamp
  ]
dispatch:
  %height = call i64 @word(ptr %packet, i64 4)
  %depth = call i64 @word(ptr %packet, i64 5)
  %plane = mul i64 %count, %height
  %groups = mul i64 %plane, %depth
  %job.packet = getelementptr %Job, ptr %job, i32 0, i32 1
  store ptr %state, ptr %job
  store ptr %packet, ptr %job.packet
  %pool.field = getelementptr %State, ptr %state, i32 0, i32 7
  %run.field = getelementptr %State, ptr %state, i32 0, i32 8
  %pool = load ptr, ptr %pool.field
  %run = load ptr, ptr %run.field
  call i64 %run(ptr %pool, ptr @run_workgroup, ptr %job, i64 %groups)
  br label %done
copy:
  %source = call ptr @pointer(ptr %packet, i64 2)
  call ptr @memcpy(ptr %target, ptr %source, i64 %count)
  br label %done
fill:
  %pattern = trunc i64 %value to i32
  call ptr @wmemset(ptr %target, i32 %pattern, i64 %count)
  br label %done
wait:
  %seen = load atomic i32, ptr %state seq_cst, align 4
  %current = load atomic i64, ptr %target acquire, align 8
  %reached = icmp uge i64 %current, %value
  %halting = call i1 @halting(ptr %state)
  %over = or i1 %reached, %halting
  br i1 %over, label %done, label %pause
pause:
  ; Whoever stores to a signal does not know of us, so this is a poll.
  call void @event_sleep(ptr %state, i32 %seen, ptr @signal_poll_interval)
  br label %wait
signal:
  store atomic i64 %value, ptr %target release, align 8
  br label %done
timestamp:
  call i32 @clock_gettime(i32 1, ptr %time)  ; CLOCK_MONOTONIC
  %seconds = call i64 @word(ptr %time, i64 0)
  %fraction = call i64 @word(ptr %time, i64 1)
  %whole = mul i64 %seconds, 1000000000
  %nanoseconds = add i64 %whole, %fraction
  store atomic i64 %nanoseconds, ptr %target release, align 8
  br label %done
done:
  ret void
}

define internal ptr @processor_main(ptr %state) {
entry:
  %written.field = getelementptr %State, ptr %state, i32 0, i32 1
  %halted.field = getelementptr %State, ptr %state, i32 0, i32 3
  %ring.field = getelementptr %State, ptr %state, i32 0, i32 4
  %size.field = getelementptr %State, ptr %state, i32 0, i32 5
  %timeline.field = getelementptr %State, ptr %state, i32 0, i32 6
  %moved = getelementptr %State, ptr %state, i32 0, i32 9
  %ring = load ptr, ptr %ring.field
  %size = load i64, ptr %size.field
  %timeline = load ptr, ptr %timeline.field
  br label %look
look:
  %read = phi i64 [0, %entry], [%read, %idle], [%read.next, %complete]
  %seen = load atomic i32, ptr %state seq_cst, align 4
  %halting = call i1 @halting(ptr %state)
  br i1 %halting, label %halt, label %compare
compare:
  %written = load atomic i64, ptr %written.field seq_cst, align 8
  %empty = icmp eq i64 %read, %written
  br i1 %empty, label %idle, label %call
idle:
  call void @event_wait(ptr %state, i32 %seen, ptr null)
  br label %look
call:
  %position = urem i64 %read, %size
  %slot = getelementptr i8, ptr %ring, i64 %position
  %commands = call ptr @pointer(ptr %slot, i64 0)
  %length = call i64 @word(ptr %slot, i64 1)
  %value = call i64 @word(ptr %slot, i64 2)
  br label %next
next:
  %offset = phi i64 [0, %call], [%offset.next, %run]
  %more = icmp ult i64 %offset, %length
  br i1 %more, label %run, label %complete
run:
  %packet = getelementptr i8, ptr %commands, i64 %offset
  call void @run_packet(ptr %state, ptr %packet)
  %offset.next = add i64 %offset, $PACKET_BYTES
  %interrupted = call i1 @halting(ptr %state)
  br i1 %interrupted, label %halt, label %next
complete:
  store atomic i64 %value, ptr %timeline seq_cst, align 8
  call void @event_notify(ptr %moved)
  %read.next = add i64 %read, $ENTRY_BYTES
  br label %look
halt:
  store atomic i32 1, ptr %halted.field seq_cst, align 4
  ret ptr null
}

; Never freed: other threads may be asleep on it when the queue restarts.
define ptr @processor_create(ptr %ring, i64 %size, ptr %timeline, ptr %pool, ptr %run) {
  %end = getelementptr %State, ptr null, i32 1
  %bytes = ptrtoint ptr %end to i64
  %state = call ptr @calloc(i64 1, i64 %bytes)
  %with.ring = insertvalue %State zeroinitializer, ptr %ring, 4
  %with.size = insertvalue %State %with.ring, i64 %size, 5
  %with.timeline = insertvalue %State %with.size, ptr %timeline, 6
  %with.pool = insertvalue %State %with.timeline, ptr %pool, 7
  %whole = insertvalue %State %with.pool, ptr %run, 8
  store %State %whole, ptr %state
  ret ptr %state
}

define i64 @processor_start(ptr %state) {
  %status = call i64 @start_thread(ptr @processor_main, ptr %state)
  ret i64 %status
}

define i64 @processor_kick(ptr %state, i64 %written) {
  %written.field = getelementptr %State, ptr %state, i32 0, i32 1
  store atomic i64 %written, ptr %written.field seq_cst, align 8
  call void @event_notify(ptr %state)
  ret i64 0
}

; %nanoseconds is below one second.
define i64 @processor_sleep(ptr %state, i64 %value, i64 %nanoseconds) {
entry:
  %timeout = alloca %Time
  %timeline.field = getelementptr %State, ptr %state, i32 0, i32 6
  %moved = getelementptr %State, ptr %state, i32 0, i32 9
  %timeline = load ptr, ptr %timeline.field
  %seen = load atomic i32, ptr %moved seq_cst, align 4
  %current = load atomic i64, ptr %timeline seq_cst, align 8
  %reached = icmp uge i64 %current, %value
  br i1 %reached, label %done, label %wait
wait:
  %time = insertvalue %Time zeroinitializer, i64 %nanoseconds, 1
  store %Time %time, ptr %timeout
  call void @event_wait(ptr %moved, i32 %seen, ptr %timeout)
  br label %done
done:
  ret i64 0
}

; Asks the thread to end, and returns whether it has.
define i64 @processor_halt(ptr %state) {
  %halting.field = getelementptr %State, ptr %state, i32 0, i32 2
  %halted.field = getelementptr %State, ptr %state, i32 0, i32 3
  store atomic i32 1, ptr %halting.field seq_cst, align 4
  call void @event_notify(ptr %state)
  %halted = load atomic i32, ptr %halted.field seq_cst, align 4
  %result = zext i32 %halted to i64
  ret i64 %result
}
