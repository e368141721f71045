; The client's memory: mappings of devices, and pages that move into the server's mirror and back (mirror.py).

%sigaction = type { ptr, [16 x i64], i32, ptr }

; Held while pages move, and across fork
@lock = internal global i32 0
@has_moved = internal global i1 false
@previous_action = internal global %sigaction zeroinitializer
@retries_left = internal global i32 0
@fork_pipe = internal global [2 x i32] zeroinitializer

declare i32 @sigaction(i32, ptr, ptr)
declare i32 @raise(i32)

define internal void @take_lock() {
entry:
  br label %try
try:
  %held = atomicrmw xchg ptr @lock, i32 1 acquire
  %free = icmp eq i32 %held, 0
  br i1 %free, label %done, label %wait
wait:
  call i64 @kernel3(i64 $SYS_sched_yield, i64 0, ptr null, i64 0)
  br label %try
done:
  ret void
}

define internal void @drop_lock() {
  store atomic i32 0, ptr @lock release, align 4
  ret void
}

; As with the real drivers, a forked child inherits no mapping of a device.
define internal i64 @map_device(i64 %address, i64 %size, i64 %protection, i64 %flags, i64 %fd, i64 %offset) {
  %mapped = call i64 @kernel(i64 $SYS_mmap, i64 %address, i64 %size, i64 %protection, i64 %flags, i64 %fd, i64 %offset)
  call i64 @kernel(i64 $SYS_madvise, i64 %mapped, i64 %size, i64 $MADV_DONTFORK, i64 0, i64 0, i64 0)
  ret i64 %mapped
}

; Another thread that writes to moving pages waits here, and tries again. A fault that is not ours comes back
; until the retries are spent, and the program's own handler then takes over.
define internal void @on_fault(i32 %signal, ptr %information, ptr %context) {
  %field = getelementptr i32, ptr %information, i64 2
  %code = load i32, ptr %field
  call void @take_lock()
  %left = atomicrmw sub ptr @retries_left, i32 1 monotonic
  %patient = icmp sgt i32 %left, 0
  %protected = icmp eq i32 %code, $SEGV_ACCERR
  %retry = and i1 %patient, %protected
  br i1 %retry, label %done, label %step_aside
step_aside:
  call i32 @sigaction(i32 $SIGSEGV, ptr @previous_action, ptr null)
  store ptr null, ptr @previous_action  ; SIG_DFL, should that handler pass the fault back
  %sent = icmp sle i32 %code, 0
  br i1 %sent, label %resend, label %done
resend:
  call i32 @raise(i32 $SIGSEGV)
  br label %done
done:
  call void @drop_lock()
  ret void
}

define internal void @catch_faults() {
  %ours = alloca %sigaction
  %current = alloca %sigaction
  store %sigaction { ptr @on_fault, [16 x i64] zeroinitializer, i32 $FAULT_FLAGS, ptr null }, ptr %ours
  %mask = getelementptr %sigaction, ptr %ours, i32 0, i32 1
  store i64 -1, ptr %mask
  store i32 $FAULT_RETRIES, ptr @retries_left
  call i32 @sigaction(i32 $SIGSEGV, ptr %ours, ptr %current)
  %handler = load ptr, ptr %current
  %installed = icmp eq ptr %handler, @on_fault
  br i1 %installed, label %done, label %remember
remember:
  call ptr @memmove(ptr @previous_action, ptr %current, i64 152)
  br label %done
done:
  ret void
}

; The copy starts as zeros, and pages that nobody has written stay free. AddressSanitizer would object to memcpy.
define internal void @copy_pages(i64 %to_address, i64 %from_address, i64 %size) {
entry:
  %to = inttoptr i64 %to_address to ptr
  %from = inttoptr i64 %from_address to ptr
  br label %look
look:
  %offset = phi i64 [0, %entry], [%following, %next]
  %source = getelementptr i8, ptr %from, i64 %offset
  %words = load volatile <8 x i64>, ptr %source
  %bits = call i64 @llvm.vector.reduce.or.v8i64(<8 x i64> %words)
  %blank = icmp eq i64 %bits, 0
  br i1 %blank, label %next, label %copy
copy:
  %destination = getelementptr i8, ptr %to, i64 %offset
  store <8 x i64> %words, ptr %destination
  br label %next
next:
  %following = add i64 %offset, 64
  %more = icmp ult i64 %following, %size
  br i1 %more, label %look, label %done
done:
  ret void
}

define internal i64 @replace_pages(i64 %address, i64 %size, i64 %protection, i64 %fd) noinline {
entry:
  %private = icmp slt i64 %fd, 0
  %flags = select i1 %private, i64 $MAP_PRIVATE_ANONYMOUS, i64 $MAP_SHARED
  %copy = call i64 @kernel(i64 $SYS_mmap, i64 0, i64 %size, i64 $PROT_READ_WRITE, i64 %flags, i64 %fd, i64 %address)
  %no_room = icmp slt i64 %copy, 0
  br i1 %no_room, label %done, label %freeze
freeze:
  %frozen = call i64 @kernel(i64 $SYS_mprotect, i64 %address, i64 %size, i64 $PROT_READ, i64 0, i64 0, i64 0)
  %unmapped = icmp slt i64 %frozen, 0
  br i1 %unmapped, label %tidy, label %move
move:
  call void @copy_pages(i64 %copy, i64 %address, i64 %size)
  %moved = call i64 @kernel(i64 $SYS_mremap, i64 %copy, i64 %size, i64 %size, i64 $MREMAP_TO, i64 %address, i64 0)
  %stuck = icmp slt i64 %moved, 0
  br i1 %stuck, label %tidy, label %thaw
tidy:
  %failure = phi i64 [%frozen, %freeze], [%moved, %move]
  call i64 @kernel(i64 $SYS_munmap, i64 %copy, i64 %size, i64 0, i64 0, i64 0, i64 0)
  br label %thaw
thaw:
  %outcome = phi i64 [%failure, %tidy], [0, %move]
  call i64 @kernel(i64 $SYS_mprotect, i64 %address, i64 %size, i64 %protection, i64 0, i64 0, i64 0)
  br label %done
done:
  %result = phi i64 [%copy, %entry], [%outcome, %thaw]
  ret i64 %result
}

; LLVM would drop a part of the stack that nothing uses.
define internal void @keep(ptr %gap) noinline optnone {
  store volatile i8 0, ptr %gap
  ret void
}

; Puts a copy in place of the pages: the mirror's at the offset %address or, without %fd, a private one.
define internal i64 @move_pages(i64 %address, i64 %size, i64 %protection, i64 %fd) noinline {
  ; The pages may be of this very stack, so the work is done further down, where nothing is pinned.
  %gap = alloca [$STACK_GAP_BYTES x i8], align 8
  call void @keep(ptr %gap)
  call void @take_lock()
  store i1 true, ptr @has_moved
  call void @catch_faults()
  %result = notail call i64 @replace_pages(i64 %address, i64 %size, i64 %protection, i64 %fd)
  call void @drop_lock()
  ret i64 %result
}

; Until the child has its own pages, both processes must keep below any pinned page of this stack.
define i64 @hook.fork() {
  %gap = alloca [$STACK_GAP_BYTES x i8], align 8
  call void @keep(ptr %gap)
  %fork = call ptr @next(i64 $HOOK_fork)
  %pid = notail call i64 %fork()
  ret i64 %pid
}

; Mirrored pages are shared, but a forked child must have its own. The parent waits until it has copied them.
define internal void @before_fork() {
  call void @take_lock()
  store [2 x i32] [i32 -1, i32 -1], ptr @fork_pipe
  %moved = load i1, ptr @has_moved
  br i1 %moved, label %pipe, label %done
pipe:
  %ends = ptrtoint ptr @fork_pipe to i64
  call i64 @kernel(i64 $SYS_pipe2, i64 %ends, i64 $O_CLOEXEC, i64 0, i64 0, i64 0, i64 0)
  br label %done
done:
  ret void
}

define internal void @after_fork(i1 %in_child) {
  %byte = alloca i8
  %ends = load [2 x i32], ptr @fork_pipe
  %part0 = extractvalue [2 x i32] %ends, 0
  %part1 = extractvalue [2 x i32] %ends, 1
  %reader = sext i32 %part0 to i64
  %writer = sext i32 %part1 to i64
  %moved = load i1, ptr @has_moved
  br i1 %moved, label %which, label %done
which:
  br i1 %in_child, label %child, label %parent
parent:
  call void @discard(i64 %writer)
  call i64 @patiently(i64 $SYS_read, i64 %reader, ptr %byte, i64 1)
  call void @discard(i64 %reader)
  br label %done
child:
  call void @drop_lock()
  %pid = load i64, ptr @client
  %socket = call i64 @connect_to(ptr @own_name, i64 %pid)
  call i64 @converse(i64 %socket, %message [i64 $CALL_FORKED, i64 0, i64 0, i64 0, i64 0, i64 0, i64 0])
  store i1 false, ptr @has_moved
  call void @discard(i64 %reader)
  call void @discard(i64 %writer)
  br label %done
done:
  call void @drop_lock()
  ret void
}

define internal void @in_parent() {
  call void @after_fork(i1 false)
  ret void
}

define internal void @in_child() {
  call void @after_fork(i1 true)
  ret void
}
