; Finding libc's own functions, and the hooks that shim.py's table does not describe.

%hook = type { ptr, ptr, ptr }  ; name, ours, libc's

@dlsym_name = private constant [6 x i8] c"dlsym\00"
@dlsym_version = private constant [$BASE_VERSION_BYTES x i8] c"$BASE_VERSION\00"
@libc_dlsym = internal global ptr null

declare ptr @dlvsym(ptr, ptr, ptr)
declare ptr @dlerror()
declare i32 @strcmp(ptr, ptr)
declare i32 @__register_atfork(ptr, ptr, ptr, ptr)

define internal ptr @real_dlsym() {
  %known = load ptr, ptr @libc_dlsym
  %missing = icmp eq ptr %known, null
  br i1 %missing, label %find, label %done
find:
  %found = notail call ptr @dlvsym(ptr inttoptr (i64 -1 to ptr), ptr @dlsym_name, ptr @dlsym_version)  ; RTLD_NEXT
  store ptr %found, ptr @libc_dlsym
  ret ptr %found
done:
  ret ptr %known
}

define internal i64 @not_implemented() {
  %result = call i64 @as_libc(i64 -$ENOSYS)
  ret i64 %result
}

; The function behind a hook. Other libraries' constructors may call a hook before ours has run.
define internal ptr @next(i64 %index) noinline {
  %slot = getelementptr %hook, ptr @hooks, i64 %index, i32 2
  %known = load ptr, ptr %slot
  %missing = icmp eq ptr %known, null
  br i1 %missing, label %find, label %done
find:
  %field = getelementptr %hook, ptr @hooks, i64 %index, i32 0
  %name = load ptr, ptr %field
  %dlsym = call ptr @real_dlsym()
  %found = notail call ptr %dlsym(ptr inttoptr (i64 -1 to ptr), ptr %name)
  %absent = icmp eq ptr %found, null
  %function = select i1 %absent, ptr @not_implemented, ptr %found
  store ptr %function, ptr %slot
  ret ptr %function
done:
  ret ptr %known
}

; Looks everything up now, because dlsym takes a lock that a hook's caller may be unable to get.
define hidden void @initialise() {
entry:
  br label %find
find:
  %index = phi i64 [0, %entry], [%following, %find]
  call ptr @next(i64 %index)
  %following = add i64 %index, 1
  %more = icmp ult i64 %following, $HOOK_COUNT
  br i1 %more, label %find, label %done
done:
  call ptr @dlerror()
  call i32 @__register_atfork(ptr @before_fork, ptr @in_parent, ptr @in_child, ptr null)
  ret void
}

; A program that asks its own handle on libc gets the hooks too. Other lookups must see their real caller.
define ptr @hook.dlsym(ptr %handle, ptr %name) {
entry:
  %dlsym = call ptr @real_dlsym()
  %number = ptrtoint ptr %handle to i64
  switch i64 %number, label %compare [i64 0, label %pass  i64 -1, label %pass]
compare:
  %index = phi i64 [0, %entry], [%following, %next]
  %place = getelementptr %hook, ptr @hooks, i64 %index
  %hook = load %hook, ptr %place
  %hooked = extractvalue %hook %hook, 0
  %order = call i32 @strcmp(ptr %name, ptr %hooked)
  %same = icmp eq i32 %order, 0
  br i1 %same, label %look, label %next
next:
  %following = add i64 %index, 1
  %more = icmp ult i64 %following, $HOOK_COUNT
  br i1 %more, label %compare, label %pass
look:
  %real = call ptr @next(i64 %index)
  %found = call ptr %dlsym(ptr %handle, ptr %name)
  %is_libcs = icmp eq ptr %found, %real
  %ours = extractvalue %hook %hook, 1
  %chosen = select i1 %is_libcs, ptr %ours, ptr %found
  ret ptr %chosen
pass:
  %result = musttail call ptr %dlsym(ptr %handle, ptr %name)
  ret ptr %result
}

define i64 @hook.ioctl(i64 %fd, i64 %request, i64 %argument, i64 %a3, i64 %a4, i64 %a5) {
  %family = and i64 %request, 4294967040
  %generic = icmp eq i64 %family, $GENERIC_IOCTLS
  br i1 %generic, label %pass, label %look
look:
  %inode = call i64 @identify(i64 %fd)
  %other = icmp eq i64 %inode, 0
  br i1 %other, label %pass, label %ours
ours:
  %answer = call i64 @ask(i64 $CALL_IOCTL, i64 %inode, i64 %request, i64 %argument, i64 0, i64 0, i64 0)
  ret i64 %answer
pass:
  %ioctl = call ptr @next(i64 $HOOK_ioctl)
  %result = call i32 (i64, i64, ...) %ioctl(i64 %fd, i64 %request, i64 %argument)
  %wide = sext i32 %result to i64
  ret i64 %wide
}

define i64 @hook.mmap(i64 %address, i64 %size, i64 %protection, i64 %flags, i64 %fd, i64 %offset) {
  %anonymous = and i64 %flags, $MAP_ANONYMOUS
  %has_file = icmp eq i64 %anonymous, 0
  br i1 %has_file, label %look, label %pass
look:
  %inode = call i64 @identify(i64 %fd)
  %other = icmp eq i64 %inode, 0
  br i1 %other, label %pass, label %ours
ours:
  %answer = call i64 @ask(i64 $CALL_MMAP, i64 %inode, i64 %address, i64 %size, i64 %protection, i64 %flags, i64 %offset)
  ret i64 %answer
pass:
  %mmap = call ptr @next(i64 $HOOK_mmap)
  %result = call i64 %mmap(i64 %address, i64 %size, i64 %protection, i64 %flags, i64 %fd, i64 %offset)
  ret i64 %result
}

define i64 @hook.mmap64(i64 %a0, i64 %a1, i64 %a2, i64 %a3, i64 %a4, i64 %a5) {
  %result = call i64 @hook.mmap(i64 %a0, i64 %a1, i64 %a2, i64 %a3, i64 %a4, i64 %a5)
  ret i64 %result
}

; Before glibc 2.36, RTLD_NEXT finds the oldest realpath, which cannot allocate its result.
define internal i64 @any_realpath(i64 %path, i64 %buffer) {
  %allocates = icmp eq i64 %buffer, 0
  %index = select i1 %allocates, i64 $HOOK_canonicalize_file_name, i64 $HOOK_realpath
  %function = call ptr @next(i64 %index)
  %result = call i64 %function(i64 %path, i64 %buffer)
  ret i64 %result
}
