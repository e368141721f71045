// One spelling for OpenCL C, HIP and the host's C, none with a header or a device library.
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long u64;
typedef signed char i8; typedef short i16; typedef int i32; typedef long i64;
typedef _Float16 f16; typedef float f32; typedef double f64;
#define VECTOR(type, count) typedef type type##x##count __attribute__((ext_vector_type(count)));
VECTOR(u8, 4) VECTOR(i8, 4) VECTOR(u16, 2) VECTOR(i16, 2) VECTOR(u32, 2) VECTOR(u32, 3) VECTOR(u32, 4) VECTOR(i32, 4)
VECTOR(f16, 2) VECTOR(f16, 4) VECTOR(f32, 2) VECTOR(f32, 4) VECTOR(f32, 16)

#if defined(__HIP__)
#define KERNEL extern "C" __attribute__((global)) void
#define FUNCTION static __attribute__((device))
#define SHARED __attribute__((shared))
#define CONSTANT __attribute__((constant)) const
#define GLOBAL
#define ATOMIC(name, pointer, ...) __hip_atomic_##name(pointer, __VA_ARGS__, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT)
#elif defined(__OPENCL_C_VERSION__)
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define KERNEL kernel void
#define FUNCTION static
#define SHARED local
#define CONSTANT constant
#define GLOBAL global
#define ATOMIC(name, pointer, ...) __scoped_atomic_##name(pointer, __VA_ARGS__, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE)
#endif

#define CALLED FUNCTION __attribute__((noinline))
#define THREAD __builtin_amdgcn_workitem_id_x()
#define GROUP __builtin_amdgcn_workgroup_id_x()
#define INDEX (GROUP * __builtin_amdgcn_workgroup_size_x() + THREAD)
#define BARRIER do { __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"); __builtin_amdgcn_s_barrier(); \
                     __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup"); } while (0)
