; The shim's side of protocol.py. Results are the kernel's: a value, or an errno negated.

%message = type [7 x i64]
%iovec = type { ptr, i64 }
%msghdr = type { ptr, i32, ptr, i64, ptr, i64, i32 }
%rights = type { i64, i32, i32, i32 }
%sockaddr = type { i16, [108 x i8] }

@folder = external hidden constant i8
@own_name = private constant [10 x i8] c"%s/%x.%lx\00"
@spawner_name = private constant [$SPAWNER_FORMAT_BYTES x i8] c"%s/$SPAWNER\00"
; The process that last made a call, and a number that tells this program from the one before exec.
@client = internal global i64 0
@image = internal global i64 0

declare ptr @__errno_location()
declare i32 @snprintf(ptr, i64, ptr, ...)

define internal i64 @kernel(i64 %number, i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f) noinline {
  %syscall = call ptr @next(i64 $HOOK_syscall)
  %errno = call ptr @__errno_location()
  %before = load i32, ptr %errno
  %result = call i64 (i64, ...) %syscall(i64 %number, i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f)
  %failed = icmp eq i64 %result, -1
  br i1 %failed, label %failure, label %success
failure:
  %code = load i32, ptr %errno
  store i32 %before, ptr %errno
  %wide = sext i32 %code to i64
  %negated = sub i64 0, %wide
  ret i64 %negated
success:
  ret i64 %result
}

define internal i64 @kernel3(i64 %number, i64 %a, ptr %b, i64 %c) {
  %address = ptrtoint ptr %b to i64
  %result = call i64 @kernel(i64 %number, i64 %a, i64 %address, i64 %c, i64 0, i64 0, i64 0)
  ret i64 %result
}

; As kernel3, but a signal does not end it.
define internal i64 @patiently(i64 %number, i64 %a, ptr %b, i64 %c) {
entry:
  br label %try
try:
  %result = call i64 @kernel3(i64 %number, i64 %a, ptr %b, i64 %c)
  %interrupted = icmp eq i64 %result, -$EINTR
  br i1 %interrupted, label %try, label %done
done:
  ret i64 %result
}

define internal void @discard(i64 %fd) {
  call i64 @kernel3(i64 $SYS_close, i64 %fd, ptr null, i64 0)
  ret void
}

define internal i64 @as_libc(i64 %result) {
  %failed = icmp ugt i64 %result, -4096
  br i1 %failed, label %failure, label %success
failure:
  %errno = call ptr @__errno_location()
  %code = sub i64 0, %result
  %narrow = trunc i64 %code to i32
  store i32 %narrow, ptr %errno
  ret i64 -1
success:
  ret i64 %result
}

define internal i64 @connect_to(ptr %format, i64 %pid) {
  %address = alloca %sockaddr
  store i16 $AF_UNIX, ptr %address
  %path = getelementptr %sockaddr, ptr %address, i32 0, i32 1
  %image = load i64, ptr @image
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %path, i64 108, ptr %format, ptr @folder, i64 %pid, i64 %image)
  %socket = call i64 @kernel(i64 $SYS_socket, i64 $AF_UNIX, i64 $SOCKET_TYPE, i64 0, i64 0, i64 0, i64 0)
  %none = icmp slt i64 %socket, 0
  br i1 %none, label %done, label %connect
connect:
  %result = call i64 @patiently(i64 $SYS_connect, i64 %socket, ptr %address, i64 110)
  %refused = icmp slt i64 %result, 0
  br i1 %refused, label %failure, label %done
failure:
  call void @discard(i64 %socket)
  ret i64 -$ENODEV
done:
  ret i64 %socket
}

; Two pieces as one message. A dead server must not raise SIGPIPE.
define internal i64 @transmit(i64 %socket, ptr %head, i64 %head_bytes, ptr %data, i64 %data_bytes) {
  %pieces = alloca [2 x %iovec]
  %header = alloca %msghdr
  %part0 = insertvalue [2 x %iovec] poison, ptr %head, 0, 0
  %part1 = insertvalue [2 x %iovec] %part0, i64 %head_bytes, 0, 1
  %part2 = insertvalue [2 x %iovec] %part1, ptr %data, 1, 0
  %part3 = insertvalue [2 x %iovec] %part2, i64 %data_bytes, 1, 1
  store [2 x %iovec] %part3, ptr %pieces
  %part4 = insertvalue %msghdr { ptr null, i32 0, ptr null, i64 2, ptr null, i64 0, i32 0 }, ptr %pieces, 2
  store %msghdr %part4, ptr %header
  %result = call i64 @patiently(i64 $SYS_sendmsg, i64 %socket, ptr %header, i64 $MSG_NOSIGNAL)
  ret i64 %result
}

; This process's server, which the spawner starts when it is first needed.
define internal i64 @reach_server() {
  %request = alloca [2 x i64]
  %pid = call i64 @kernel3(i64 $SYS_getpid, i64 0, ptr null, i64 0)
  call void @name_image()
  store i64 %pid, ptr @client
  %socket = call i64 @connect_to(ptr @own_name, i64 %pid)
  %absent = icmp eq i64 %socket, -$ENODEV
  br i1 %absent, label %start, label %done
start:
  %spawner = call i64 @connect_to(ptr @spawner_name, i64 0)
  %image = load i64, ptr @image
  %part0 = insertvalue [2 x i64] poison, i64 %pid, 0
  %part1 = insertvalue [2 x i64] %part0, i64 %image, 1
  store [2 x i64] %part1, ptr %request
  call i64 @transmit(i64 %spawner, ptr %request, i64 16, ptr null, i64 0)
  call i64 @patiently(i64 $SYS_read, i64 %spawner, ptr %request, i64 1)
  call void @discard(i64 %spawner)
  %started = call i64 @connect_to(ptr @own_name, i64 %pid)
  ret i64 %started
done:
  ret i64 %socket
}

define internal void @name_image() {
  %time = alloca { i64, i64 }
  call i64 @kernel3(i64 $SYS_clock_gettime, i64 $CLOCK_MONOTONIC, ptr %time, i64 0)
  %now = load { i64, i64 }, ptr %time
  %seconds = extractvalue { i64, i64 } %now, 0
  %nanoseconds = extractvalue { i64, i64 } %now, 1
  %high = shl i64 %seconds, 30
  %name = or i64 %high, %nanoseconds
  cmpxchg ptr @image, i64 0, i64 %name seq_cst seq_cst
  ret void
}

; The next order, and the descriptor that came with it or -1. A server that has gone orders ENODEV.
define internal i64 @receive(i64 %socket, ptr %order) {
entry:
  %piece = alloca %iovec
  %header = alloca %msghdr
  %rights = alloca %rights
  %part0 = insertvalue %iovec { ptr null, i64 56 }, ptr %order, 0
  store %iovec %part0, ptr %piece
  store %rights { i64 0, i32 0, i32 0, i32 -1 }, ptr %rights
  %part1 = insertvalue %msghdr { ptr null, i32 0, ptr null, i64 1, ptr null, i64 24, i32 0 }, ptr %piece, 2
  %part2 = insertvalue %msghdr %part1, ptr %rights, 4
  br label %try
try:
  store %msghdr %part2, ptr %header
  %length = call i64 @kernel3(i64 $SYS_recvmsg, i64 %socket, ptr %header, i64 $MSG_CMSG_CLOEXEC)
  switch i64 %length, label %gone [i64 56, label %done  i64 -$EINTR, label %interrupted]
interrupted:
  call i64 @transmit(i64 %socket, ptr %piece, i64 1, ptr null, i64 0)
  br label %try
gone:
  store [2 x i64] [i64 $ORDER_RETURN, i64 -$ENODEV], ptr %order
  ret i64 -1
done:
  %field = getelementptr %rights, ptr %rights, i32 0, i32 3
  %fd = load i32, ptr %field
  %wide = sext i32 %fd to i64
  ret i64 %wide
}

define internal void @set_signal_mask(ptr %new, ptr %old) {
  %new_address = ptrtoint ptr %new to i64
  %old_address = ptrtoint ptr %old to i64
  call i64 @kernel(i64 $SYS_rt_sigprocmask, i64 $SIG_SETMASK, i64 %new_address, i64 %old_address, i64 8, i64 0, i64 0)
  ret void
}

; Puts the program's mask back. ppoll tells whether a handler was waiting for that.
define internal void @admit_signals(i64 %socket, ptr %mask) {
  %no_time = alloca { i64, i64 }
  store { i64, i64 } zeroinitializer, ptr %no_time
  %time_address = ptrtoint ptr %no_time to i64
  %mask_address = ptrtoint ptr %mask to i64
  %result = call i64 @kernel(i64 $SYS_ppoll, i64 0, i64 0, i64 %time_address, i64 %mask_address, i64 8, i64 0)
  call void @set_signal_mask(ptr %mask, ptr null)
  %interrupted = icmp eq i64 %result, -$EINTR
  br i1 %interrupted, label %report, label %done
report:
  call i64 @transmit(i64 %socket, ptr %mask, i64 1, ptr null, i64 0)
  br label %done
done:
  ret void
}

; Makes the call on a connection, carries out the orders, and closes the connection. As in a system call, signals
; wait unless it sleeps: the server holds locks, and a handler may call it too or never return.
define internal i64 @converse(i64 %socket, %message %call) noinline {
entry:
  %order = alloca %message
  %answer = alloca i64
  %mask = alloca i64
  store i64 -1, ptr %answer
  call void @set_signal_mask(ptr %answer, ptr %mask)
  store %message %call, ptr %order
  call i64 @transmit(i64 %socket, ptr %order, i64 56, ptr null, i64 0)
  br label %listen
listen:
  %fd = call i64 @receive(i64 %socket, ptr %order)
  %words = load %message, ptr %order
  %kind = extractvalue %message %words, 0
  %a = extractvalue %message %words, 1
  %b = extractvalue %message %words, 2
  %c = extractvalue %message %words, 3
  %d = extractvalue %message %words, 4
  %e = extractvalue %message %words, 5
  %memory = inttoptr i64 %a to ptr
  switch i64 %kind, label %done [
    i64 $ORDER_RETURN_FILE, label %file
    i64 $ORDER_READ, label %read
    i64 $ORDER_WRITE, label %write
    i64 $ORDER_IDENTIFY, label %identify
    i64 $ORDER_MAP, label %map
    i64 $ORDER_MOVE, label %move
    i64 $ORDER_SLEEP, label %sleep
  ]
sleep:
  call void @admit_signals(i64 %socket, ptr %mask)
  br label %listen
read:
  store i64 0, ptr %answer
  %sent = call i64 @transmit(i64 %socket, ptr %answer, i64 8, ptr %memory, i64 %b)
  %unreadable = icmp slt i64 %sent, 0
  br i1 %unreadable, label %reply, label %listen
write:
  %written = call i64 @patiently(i64 $SYS_read, i64 %socket, ptr %memory, i64 %b)
  br label %reply
identify:
  %inode = call i64 @identify(i64 %a)
  br label %reply
map:
  %mapped = call i64 @map_device(i64 %a, i64 %b, i64 %c, i64 %d, i64 %fd, i64 %e)
  call void @discard(i64 %fd)
  br label %reply
move:
  %moved = call i64 @move_pages(i64 %a, i64 %b, i64 %c, i64 %fd)
  call void @discard(i64 %fd)
  br label %reply
reply:
  %value = phi i64 [%sent, %read], [%written, %write], [%inode, %identify], [%mapped, %map], [%moved, %move]
  store i64 %value, ptr %answer
  call i64 @transmit(i64 %socket, ptr %answer, i64 8, ptr null, i64 0)
  br label %listen
file:
  call i64 @kernel(i64 $SYS_fcntl, i64 %fd, i64 $F_SETFD, i64 %a, i64 0, i64 0, i64 0)
  %lost = icmp slt i64 %fd, 0
  %opened = select i1 %lost, i64 -$EMFILE, i64 %fd
  br label %done
done:
  %result = phi i64 [%a, %listen], [%opened, %file]
  call void @discard(i64 %socket)
  call void @set_signal_mask(ptr %mask, ptr null)
  ret i64 %result
}

; A call on this process's server. The result is libc's.
define internal i64 @ask(i64 %kind, i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f) noinline {
entry:
  %socket = call i64 @reach_server()
  %none = icmp slt i64 %socket, 0
  br i1 %none, label %done, label %talk
talk:
  %part0 = insertvalue %message poison, i64 %kind, 0
  %part1 = insertvalue %message %part0, i64 %a, 1
  %part2 = insertvalue %message %part1, i64 %b, 2
  %part3 = insertvalue %message %part2, i64 %c, 3
  %part4 = insertvalue %message %part3, i64 %d, 4
  %part5 = insertvalue %message %part4, i64 %e, 5
  %part6 = insertvalue %message %part5, i64 %f, 6
  %answer = call i64 @converse(i64 %socket, %message %part6)
  br label %done
done:
  %result = phi i64 [%socket, %entry], [%answer, %talk]
  %converted = call i64 @as_libc(i64 %result)
  ret i64 %converted
}

; The inode of one of the mock's descriptors, or zero. A program that has opened none pays nothing.
define internal i64 @identify(i64 %fd) noinline {
  %status = alloca [$STAT_BYTES x i8], align 8
  %client = load i64, ptr @client
  %idle = icmp eq i64 %client, 0
  br i1 %idle, label %other, label %look
look:
  %mode = getelementptr i8, ptr %status, i64 $STAT_MODE
  store i32 0, ptr %mode
  call i64 @kernel3(i64 $SYS_fstat, i64 %fd, ptr %status, i64 0)
  %marked = call i1 @is_marked(ptr %mode)
  br i1 %marked, label %ours, label %other
ours:
  %field = getelementptr i8, ptr %status, i64 $STAT_INODE
  %inode = load i64, ptr %field
  ret i64 %inode
other:
  ret i64 0
}
