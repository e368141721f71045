; The paths that the mock shows lead into its tree, where a device node is a marked socket.

@tree = external hidden constant i8
; Strings, up to an empty one
@shown_prefixes = external hidden constant i8
@dev = private constant [5 x i8] c"/dev/"

declare i64 @strlen(ptr)
declare i32 @strncmp(ptr, ptr, i64)
declare ptr @strchr(ptr, i32)
declare ptr @memmove(ptr, ptr, i64)
declare ptr @fdopen(i32, ptr)

; Copies an absolute path without "//" and "/./". The result is its length, or zero if it is too long.
define internal i64 @tidy(ptr %path, ptr %copy) {
entry:
  br label %next
next:
  %from = phi ptr [%path, %entry], [%after, %drop], [%after, %keep]
  %length = phi i64 [0, %entry], [%length, %drop], [%longer, %keep]
  %last = phi i8 [0, %entry], [%last, %drop], [%byte, %keep]
  %byte = load i8, ptr %from
  %after = getelementptr i8, ptr %from, i64 1
  %starts_name = icmp eq i8 %last, 47
  br i1 %starts_name, label %name, label %keep_or_end
name:
  switch i8 %byte, label %keep_or_end [i8 47, label %drop  i8 46, label %dot]
dot:
  %following = load i8, ptr %after
  %alone = icmp eq i8 %following, 47
  br i1 %alone, label %drop, label %keep_or_end
drop:
  br label %next
keep_or_end:
  %to = getelementptr i8, ptr %copy, i64 %length
  store i8 %byte, ptr %to
  %ended = icmp eq i8 %byte, 0
  br i1 %ended, label %done, label %keep
keep:
  %longer = add i64 %length, 1
  %fits = icmp ult i64 %longer, $MAX_PATH_BYTES
  br i1 %fits, label %next, label %done
done:
  %result = phi i64 [%length, %keep_or_end], [0, %keep]
  ret i64 %result
}

; The path to hand to the kernel: the caller's own, or one in %buffer.
define internal i64 @redirect(i64 %address, ptr %buffer, i1 %lists) noinline {
entry:
  %path = inttoptr i64 %address to ptr
  %null = icmp eq i64 %address, 0
  br i1 %null, label %real, label %first
first:
  %byte = load i8, ptr %path
  %absolute = icmp eq i8 %byte, 47
  br i1 %absolute, label %copy, label %real
copy:
  %tree_bytes = call i64 @strlen(ptr @tree)
  %inner = getelementptr i8, ptr %buffer, i64 %tree_bytes
  %length = call i64 @tidy(ptr %path, ptr %inner)
  ; For now it ends in a slash, so that a prefix can ask for a whole name.
  %end = getelementptr i8, ptr %inner, i64 %length
  store [2 x i8] c"/\00", ptr %end
  br label %next
next:
  %prefix = phi ptr [@shown_prefixes, %copy], [%following, %compare]
  %prefix_bytes = call i64 @strlen(ptr %prefix)
  %no_more = icmp eq i64 %prefix_bytes, 0
  br i1 %no_more, label %folder, label %compare
folder:
  %short = icmp ule i64 %length, 5
  %difference = call i32 @strncmp(ptr %inner, ptr @dev, i64 5)
  %in_dev = icmp eq i32 %difference, 0
  %is_dev = and i1 %short, %in_dev
  %merged = and i1 %is_dev, %lists
  br i1 %merged, label %mock, label %real
compare:
  %step = add i64 %prefix_bytes, 1
  %following = getelementptr i8, ptr %prefix, i64 %step
  %order = call i32 @strncmp(ptr %inner, ptr %prefix, i64 %prefix_bytes)
  %shown = icmp eq i32 %order, 0
  br i1 %shown, label %mock, label %next
mock:
  store i8 0, ptr %end
  call ptr @memmove(ptr %buffer, ptr @tree, i64 %tree_bytes)
  %redirected = ptrtoint ptr %buffer to i64
  ret i64 %redirected
real:
  ret i64 %address
}

define internal i1 @is_marked(ptr %mode) {
  %bits = load i16, ptr %mode
  %kind = and i16 %bits, $MARKED_MASK
  %marked = icmp eq i16 %kind, $MARKED_SOCKET
  ret i1 %marked
}

; Each `after_` function gets a hooked call's result, its path before and after @redirect, and one more argument.

; Linux refuses to open a socket with ENXIO, and the server then opens what it stands for.
define internal i1 @met_node(i64 %asked, i64 %used) {
  %errno = call ptr @__errno_location()
  %code = load i32, ptr %errno
  %socket = icmp eq i32 %code, $ENXIO
  %redirected = icmp ne i64 %asked, %used
  %met = and i1 %socket, %redirected
  ret i1 %met
}

define internal i64 @open_node(i64 %address, i64 %flags) {
  %path = inttoptr i64 %address to ptr
  %length = call i64 @strlen(ptr %path)
  %fd = call i64 @ask(i64 $CALL_OPEN, i64 %address, i64 %length, i64 %flags, i64 0, i64 0, i64 0)
  ret i64 %fd
}

define internal i64 @after_open(i64 %result, i64 %asked, i64 %used, i64 %flags) noinline {
  %fd = trunc i64 %result to i32
  %failed = icmp slt i32 %fd, 0
  %met = call i1 @met_node(i64 %asked, i64 %used)
  %ours = and i1 %failed, %met
  br i1 %ours, label %node, label %done
node:
  %opened = call i64 @open_node(i64 %asked, i64 %flags)
  ret i64 %opened
done:
  ret i64 %result
}

define internal i64 @after_fopen(i64 %result, i64 %asked, i64 %used, i64 %mode_address) noinline {
  %failed = icmp eq i64 %result, 0
  %met = call i1 @met_node(i64 %asked, i64 %used)
  %ours = and i1 %failed, %met
  br i1 %ours, label %node, label %done
node:
  %mode = inttoptr i64 %mode_address to ptr
  %letter = call ptr @strchr(ptr %mode, i32 101)  ; e
  %inherited = icmp eq ptr %letter, null
  %flags = select i1 %inherited, i64 0, i64 $O_CLOEXEC
  %opened = call i64 @open_node(i64 %asked, i64 %flags)
  %refused = icmp slt i64 %opened, 0
  br i1 %refused, label %done, label %wrap
wrap:
  %fd = trunc i64 %opened to i32
  %stream = call ptr @fdopen(i32 %fd, ptr %mode)
  %address = ptrtoint ptr %stream to i64
  ret i64 %address
done:
  ret i64 %result
}

; Turns a marked socket into a character device or, without a device number, a regular file. Gives the number.
define internal i64 @unmark(i64 %result, ptr %mode, ptr %modified) {
  %status = trunc i64 %result to i32
  %succeeded = icmp eq i32 %status, 0
  br i1 %succeeded, label %look, label %other
look:
  %marked = call i1 @is_marked(ptr %mode)
  br i1 %marked, label %ours, label %other
ours:
  %number = load i64, ptr %modified
  %text = icmp eq i64 %number, 0
  %kind = select i1 %text, i16 $S_IFREG, i16 $S_IFCHR
  %bits = load i16, ptr %mode
  %permissions = and i16 %bits, 511
  %new = or i16 %kind, %permissions
  store i16 %new, ptr %mode
  ret i64 %number
other:
  ret i64 0
}

define internal i64 @after_stat(i64 %result, i64 %asked, i64 %used, i64 %address) noinline {
  %status = inttoptr i64 %address to ptr
  %mode = getelementptr i8, ptr %status, i64 $STAT_MODE
  %modified = getelementptr i8, ptr %status, i64 $STAT_MODIFIED
  %number = call i64 @unmark(i64 %result, ptr %mode, ptr %modified)
  %is_device = icmp ne i64 %number, 0
  br i1 %is_device, label %device, label %done
device:
  %field = getelementptr i8, ptr %status, i64 $STAT_DEVICE
  store i64 %number, ptr %field
  br label %done
done:
  ret i64 %result
}

define internal i64 @after_statx(i64 %result, i64 %asked, i64 %used, i64 %address) noinline {
  %status = inttoptr i64 %address to ptr
  %mode = getelementptr i8, ptr %status, i64 $STATX_MODE
  %modified = getelementptr i8, ptr %status, i64 $STATX_MODIFIED
  %number = call i64 @unmark(i64 %result, ptr %mode, ptr %modified)
  %is_device = icmp ne i64 %number, 0
  br i1 %is_device, label %device, label %done
device:
  %narrow = trunc i64 %number to i32
  %major = lshr i32 %narrow, 8
  %minor = and i32 %narrow, 255
  %major_field = getelementptr i8, ptr %status, i64 $STATX_DEVICE
  %minor_field = getelementptr i32, ptr %major_field, i64 1
  store i32 %major, ptr %major_field
  store i32 %minor, ptr %minor_field
  br label %done
done:
  ret i64 %result
}

; A resolved path must not show where the tree lies.
define internal i64 @after_realpath(i64 %result, i64 %asked, i64 %used, i64 %unused) noinline {
  %path = inttoptr i64 %result to ptr
  %failed = icmp eq i64 %result, 0
  br i1 %failed, label %done, label %look
look:
  %tree_bytes = call i64 @strlen(ptr @tree)
  %order = call i32 @strncmp(ptr %path, ptr @tree, i64 %tree_bytes)
  %inside = icmp eq i32 %order, 0
  br i1 %inside, label %cut, label %done
cut:
  %inner = getelementptr i8, ptr %path, i64 %tree_bytes
  %length = call i64 @strlen(ptr %inner)
  %bytes = add i64 %length, 1
  call ptr @memmove(ptr %path, ptr %inner, i64 %bytes)
  br label %done
done:
  ret i64 %result
}

; A device's socket has a byte for each event, and an event wakes one poll. The "path" is the array.
define internal i64 @after_poll(i64 %result, i64 %array, i64 %unused, i64 %count) noinline {
entry:
  %bytes = alloca [256 x i8]
  %ready = trunc i64 %result to i32
  %any = icmp sgt i32 %ready, 0
  %entries = inttoptr i64 %array to ptr
  br i1 %any, label %look, label %done
look:
  %index = phi i64 [0, %entry], [%following, %next]
  %place = getelementptr { i32, i16, i16 }, ptr %entries, i64 %index
  %watched = load { i32, i16, i16 }, ptr %place
  %events = extractvalue { i32, i16, i16 } %watched, 2
  %quiet = icmp eq i16 %events, 0
  br i1 %quiet, label %next, label %identify
identify:
  %narrow = extractvalue { i32, i16, i16 } %watched, 0
  %fd = sext i32 %narrow to i64
  %inode = call i64 @identify(i64 %fd)
  %other = icmp eq i64 %inode, 0
  br i1 %other, label %next, label %drain
drain:
  %address = ptrtoint ptr %bytes to i64
  call i64 @kernel(i64 $SYS_recvfrom, i64 %fd, i64 %address, i64 256, i64 $MSG_DONTWAIT, i64 0, i64 0)
  br label %next
next:
  %following = add i64 %index, 1
  %more = icmp ult i64 %following, %count
  br i1 %more, label %look, label %done
done:
  ret i64 %result
}
