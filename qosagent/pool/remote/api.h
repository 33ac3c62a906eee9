/* What both ends need of OpenCL, so that they build without its headers. A test compares this with them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef void *handle;
typedef int32_t status;
typedef void (*context_callback)(const char *, const void *, size_t, void *);
typedef void (*object_callback)(handle, void *);
typedef void (*event_callback)(handle, status, void *);
typedef const size_t *triple;

#define ANSWER size_t room, void *value, size_t *size_out
#define QUERY (handle of, uint32_t what, ANSWER)
#define EVENTS uint32_t waits, const handle *wait_list, handle *event_out
#define PITCHES size_t, size_t, size_t, size_t

/* Each with its place in a driver's dispatch table. The client offers these, and the server calls them. */
#define API_CALLED(EACH) \
    EACH(0, status, clGetPlatformIDs, (uint32_t, handle *, uint32_t *)) \
    EACH(2, status, clGetDeviceIDs, (handle, uint64_t, uint32_t, handle *, uint32_t *)) \
    EACH(3, status, clGetDeviceInfo, QUERY) \
    EACH(4, handle, clCreateContext, (const intptr_t *, uint32_t, const handle *, context_callback, void *, status *)) \
    EACH(7, status, clReleaseContext, (handle)) \
    EACH(9, handle, clCreateCommandQueue, (handle, handle, uint64_t, status *)) \
    EACH(11, status, clReleaseCommandQueue, (handle)) \
    EACH(14, handle, clCreateBuffer, (handle, uint64_t, size_t, void *, status *)) \
    EACH(18, status, clReleaseMemObject, (handle)) \
    EACH(26, handle, clCreateProgramWithSource, (handle, uint32_t, const char **, const size_t *, status *)) \
    EACH(27, handle, clCreateProgramWithBinary, \
         (handle, uint32_t, const handle *, const size_t *, const char **, status *, status *)) \
    EACH(29, status, clReleaseProgram, (handle)) \
    EACH(30, status, clBuildProgram, (handle, uint32_t, const handle *, const char *, object_callback, void *)) \
    EACH(32, status, clGetProgramInfo, QUERY) \
    EACH(33, status, clGetProgramBuildInfo, (handle, handle, uint32_t, ANSWER)) \
    EACH(34, handle, clCreateKernel, (handle, const char *, status *)) \
    EACH(37, status, clReleaseKernel, (handle)) \
    EACH(38, status, clSetKernelArg, (handle, uint32_t, size_t, const void *)) \
    EACH(39, status, clGetKernelInfo, QUERY) \
    EACH(40, status, clGetKernelWorkGroupInfo, (handle, handle, uint32_t, ANSWER)) \
    EACH(42, status, clGetEventInfo, QUERY) \
    EACH(43, status, clRetainEvent, (handle)) \
    EACH(44, status, clReleaseEvent, (handle)) \
    EACH(45, status, clGetEventProfilingInfo, QUERY) \
    EACH(46, status, clFlush, (handle)) \
    EACH(48, status, clEnqueueReadBuffer, (handle, handle, uint32_t, size_t, size_t, void *, EVENTS)) \
    EACH(49, status, clEnqueueWriteBuffer, (handle, handle, uint32_t, size_t, size_t, const void *, EVENTS)) \
    EACH(50, status, clEnqueueCopyBuffer, (handle, handle, handle, size_t, size_t, size_t, EVENTS)) \
    EACH(59, status, clEnqueueNDRangeKernel, (handle, handle, uint32_t, triple, triple, triple, EVENTS)) \
    EACH(81, status, clSetEventCallback, (handle, status, event_callback, void *)) \
    EACH(82, handle, clCreateSubBuffer, (handle, uint64_t, uint32_t, const void *, status *)) \
    EACH(84, handle, clCreateUserEvent, (handle, status *)) \
    EACH(85, status, clSetUserEventStatus, (handle, status)) \
    EACH(86, status, clEnqueueReadBufferRect, \
         (handle, handle, uint32_t, triple, triple, triple, PITCHES, void *, EVENTS)) \
    EACH(87, status, clEnqueueWriteBufferRect, \
         (handle, handle, uint32_t, triple, triple, triple, PITCHES, const void *, EVENTS)) \
    EACH(88, status, clEnqueueCopyBufferRect, (handle, handle, handle, triple, triple, triple, PITCHES, EVENTS)) \
    EACH(98, status, clCompileProgram, \
         (handle, uint32_t, const handle *, const char *, uint32_t, const handle *, const char **, object_callback, \
          void *)) \
    EACH(99, handle, clLinkProgram, \
         (handle, uint32_t, const handle *, const char *, uint32_t, const handle *, object_callback, void *, \
          status *)) \
    EACH(101, status, clGetKernelArgInfo, (handle, uint32_t, uint32_t, ANSWER)) \
    EACH(102, status, clEnqueueFillBuffer, (handle, handle, const void *, size_t, size_t, size_t, EVENTS)) \
    EACH(104, status, clEnqueueMigrateMemObjects, (handle, uint32_t, const handle *, uint64_t, EVENTS)) \
    EACH(105, status, clEnqueueMarkerWithWaitList, (handle, EVENTS)) \
    EACH(106, status, clEnqueueBarrierWithWaitList, (handle, EVENTS))

/* The client answers these itself, or through the others. */
#define API_DERIVED(EACH) \
    EACH(1, status, clGetPlatformInfo, QUERY) \
    EACH(5, handle, clCreateContextFromType, (const intptr_t *, uint64_t, context_callback, void *, status *)) \
    EACH(6, status, clRetainContext, (handle)) \
    EACH(8, status, clGetContextInfo, QUERY) \
    EACH(10, status, clRetainCommandQueue, (handle)) \
    EACH(12, status, clGetCommandQueueInfo, QUERY) \
    EACH(17, status, clRetainMemObject, (handle)) \
    EACH(19, status, clGetSupportedImageFormats, (handle, uint64_t, uint32_t, uint32_t, void *, uint32_t *)) \
    EACH(20, status, clGetMemObjectInfo, QUERY) \
    EACH(28, status, clRetainProgram, (handle)) \
    EACH(35, status, clCreateKernelsInProgram, (handle, uint32_t, handle *, uint32_t *)) \
    EACH(36, status, clRetainKernel, (handle)) \
    EACH(41, status, clWaitForEvents, (uint32_t, const handle *)) \
    EACH(47, status, clFinish, (handle)) \
    EACH(56, void *, clEnqueueMapBuffer, (handle, handle, uint32_t, uint64_t, size_t, size_t, EVENTS, status *)) \
    EACH(58, status, clEnqueueUnmapMemObject, (handle, handle, void *, EVENTS)) \
    EACH(60, status, clEnqueueTask, (handle, handle, EVENTS)) \
    EACH(62, status, clEnqueueMarker, (handle, handle *)) \
    EACH(63, status, clEnqueueWaitForEvents, (handle, uint32_t, const handle *)) \
    EACH(64, status, clEnqueueBarrier, (handle)) \
    EACH(65, void *, clGetExtensionFunctionAddress, (const char *)) \
    EACH(83, status, clSetMemObjectDestructorCallback, (handle, object_callback, void *)) \
    EACH(94, status, clRetainDevice, (handle)) \
    EACH(95, status, clReleaseDevice, (handle)) \
    EACH(100, status, clUnloadPlatformCompiler, (handle)) \
    EACH(107, void *, clGetExtensionFunctionAddressForPlatform, (handle, const char *)) \
    EACH(123, handle, clCreateCommandQueueWithProperties, (handle, handle, const uint64_t *, status *))

/* Those of the rest that return a pointer, with how many parameters come before the one for the error. */
#define API_LACKING(EACH) \
    EACH(15, clCreateImage2D, 7) EACH(16, clCreateImage3D, 9) EACH(22, clCreateSampler, 4) \
    EACH(57, clEnqueueMapImage, 11) EACH(66, clCreateFromGLBuffer, 3) EACH(67, clCreateFromGLTexture2D, 5) \
    EACH(68, clCreateFromGLTexture3D, 5) EACH(69, clCreateFromGLRenderbuffer, 3) \
    EACH(92, clCreateEventFromGLsyncKHR, 2) EACH(96, clCreateImage, 5) \
    EACH(97, clCreateProgramWithBuiltInKernels, 4) EACH(108, clCreateFromGLTexture, 5) \
    EACH(119, clCreateFromEGLImageKHR, 5) EACH(122, clCreateEventFromEGLSyncKHR, 3) EACH(124, clCreatePipe, 5) \
    EACH(126, clSVMAlloc, 0) EACH(133, clCreateSamplerWithProperties, 2) EACH(137, clCloneKernel, 1) \
    EACH(138, clCreateProgramWithIL, 3) EACH(146, clCreateBufferWithProperties, 5) \
    EACH(147, clCreateImageWithProperties, 6)
#define API_TABLE_SIZE 149

#define API_CONSTANTS(EACH) \
    EACH(CL_COMPLETE, 0) EACH(CL_SUCCESS, 0) EACH(CL_DEVICE_NOT_FOUND, -1) EACH(CL_OUT_OF_RESOURCES, -5) \
    EACH(CL_OUT_OF_HOST_MEMORY, -6) EACH(CL_PROFILING_INFO_NOT_AVAILABLE, -7) EACH(CL_MAP_FAILURE, -12) \
    EACH(CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST, -14) EACH(CL_LINK_PROGRAM_FAILURE, -17) \
    EACH(CL_INVALID_VALUE, -30) EACH(CL_INVALID_DEVICE_TYPE, -31) EACH(CL_INVALID_PLATFORM, -32) \
    EACH(CL_INVALID_DEVICE, -33) EACH(CL_INVALID_CONTEXT, -34) EACH(CL_INVALID_QUEUE_PROPERTIES, -35) \
    EACH(CL_INVALID_COMMAND_QUEUE, -36) EACH(CL_INVALID_HOST_PTR, -37) EACH(CL_INVALID_MEM_OBJECT, -38) \
    EACH(CL_INVALID_PROGRAM, -44) EACH(CL_INVALID_KERNEL, -48) EACH(CL_INVALID_ARG_INDEX, -49) \
    EACH(CL_INVALID_ARG_SIZE, -51) EACH(CL_INVALID_WORK_DIMENSION, -53) EACH(CL_INVALID_EVENT_WAIT_LIST, -57) \
    EACH(CL_INVALID_EVENT, -58) EACH(CL_INVALID_OPERATION, -59) EACH(CL_INVALID_BUFFER_SIZE, -61) \
    EACH(CL_INVALID_GLOBAL_WORK_SIZE, -63) EACH(CL_INVALID_PROPERTY, -64) EACH(CL_DEVICE_TYPE_DEFAULT, 1) \
    EACH(CL_EXEC_KERNEL, 1) EACH(CL_MAP_READ, 1) EACH(CL_MAP_WRITE_INVALIDATE_REGION, 4) \
    EACH(CL_MEM_ALLOC_HOST_PTR, 16) EACH(CL_MEM_COPY_HOST_PTR, 32) EACH(CL_MEM_HOST_NO_ACCESS, 0x200) \
    EACH(CL_MEM_HOST_READ_ONLY, 0x100) EACH(CL_MEM_HOST_WRITE_ONLY, 128) EACH(CL_MEM_READ_ONLY, 4) \
    EACH(CL_MEM_READ_WRITE, 1) EACH(CL_MEM_USE_HOST_PTR, 8) EACH(CL_MEM_WRITE_ONLY, 2) \
    EACH(CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED, 2) EACH(CL_MIGRATE_MEM_OBJECT_HOST, 1) \
    EACH(CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, 1) \
    EACH(CL_QUEUE_PROFILING_ENABLE, 2) EACH(CL_SUBMITTED, 2) EACH(CL_PLATFORM_PROFILE, 0x900) \
    EACH(CL_PLATFORM_VERSION, 0x901) EACH(CL_PLATFORM_NAME, 0x902) EACH(CL_PLATFORM_VENDOR, 0x903) \
    EACH(CL_PLATFORM_EXTENSIONS, 0x904) EACH(CL_PLATFORM_ICD_SUFFIX_KHR, 0x920) EACH(CL_DEVICE_TYPE, 0x1000) \
    EACH(CL_DEVICE_MAX_MEM_ALLOC_SIZE, 0x1010) EACH(CL_DEVICE_IMAGE_SUPPORT, 0x1016) \
    EACH(CL_DEVICE_GLOBAL_MEM_SIZE, 0x101F) EACH(CL_DEVICE_EXECUTION_CAPABILITIES, 0x1029) \
    EACH(CL_DEVICE_NAME, 0x102B) EACH(CL_DEVICE_VERSION, 0x102F) EACH(CL_DEVICE_EXTENSIONS, 0x1030) \
    EACH(CL_DEVICE_PLATFORM, 0x1031) EACH(CL_DEVICE_HOST_UNIFIED_MEMORY, 0x1035) \
    EACH(CL_DEVICE_BUILT_IN_KERNELS, 0x103F) EACH(CL_DEVICE_PARENT_DEVICE, 0x1042) \
    EACH(CL_DEVICE_PARTITION_MAX_SUB_DEVICES, 0x1043) EACH(CL_DEVICE_PARTITION_PROPERTIES, 0x1044) \
    EACH(CL_DEVICE_PARTITION_AFFINITY_DOMAIN, 0x1045) EACH(CL_DEVICE_PARTITION_TYPE, 0x1046) \
    EACH(CL_DEVICE_REFERENCE_COUNT, 0x1047) EACH(CL_DEVICE_PRINTF_BUFFER_SIZE, 0x1049) \
    EACH(CL_DEVICE_UUID_KHR, 0x106A) EACH(CL_CONTEXT_REFERENCE_COUNT, 0x1080) EACH(CL_CONTEXT_DEVICES, 0x1081) \
    EACH(CL_CONTEXT_PROPERTIES, 0x1082) EACH(CL_CONTEXT_NUM_DEVICES, 0x1083) EACH(CL_CONTEXT_PLATFORM, 0x1084) \
    EACH(CL_CONTEXT_INTEROP_USER_SYNC, 0x1085) EACH(CL_QUEUE_CONTEXT, 0x1090) EACH(CL_QUEUE_DEVICE, 0x1091) \
    EACH(CL_QUEUE_REFERENCE_COUNT, 0x1092) EACH(CL_QUEUE_PROPERTIES, 0x1093) EACH(CL_MEM_OBJECT_BUFFER, 0x10F0) \
    EACH(CL_MEM_TYPE, 0x1100) EACH(CL_MEM_FLAGS, 0x1101) EACH(CL_MEM_SIZE, 0x1102) EACH(CL_MEM_HOST_PTR, 0x1103) \
    EACH(CL_MEM_MAP_COUNT, 0x1104) EACH(CL_MEM_REFERENCE_COUNT, 0x1105) EACH(CL_MEM_CONTEXT, 0x1106) \
    EACH(CL_MEM_ASSOCIATED_MEMOBJECT, 0x1107) EACH(CL_MEM_OFFSET, 0x1108) EACH(CL_PROGRAM_REFERENCE_COUNT, 0x1160) \
    EACH(CL_PROGRAM_CONTEXT, 0x1161) EACH(CL_PROGRAM_NUM_DEVICES, 0x1162) EACH(CL_PROGRAM_DEVICES, 0x1163) \
    EACH(CL_PROGRAM_SOURCE, 0x1164) EACH(CL_PROGRAM_BINARY_SIZES, 0x1165) EACH(CL_PROGRAM_BINARIES, 0x1166) \
    EACH(CL_PROGRAM_KERNEL_NAMES, 0x1168) EACH(CL_KERNEL_NUM_ARGS, 0x1191) EACH(CL_KERNEL_REFERENCE_COUNT, 0x1192) \
    EACH(CL_KERNEL_CONTEXT, 0x1193) EACH(CL_KERNEL_PROGRAM, 0x1194) EACH(CL_EVENT_COMMAND_QUEUE, 0x11D0) \
    EACH(CL_EVENT_COMMAND_TYPE, 0x11D1) EACH(CL_EVENT_REFERENCE_COUNT, 0x11D2) \
    EACH(CL_EVENT_COMMAND_EXECUTION_STATUS, 0x11D3) EACH(CL_EVENT_CONTEXT, 0x11D4) \
    EACH(CL_COMMAND_NDRANGE_KERNEL, 0x11F0) EACH(CL_COMMAND_TASK, 0x11F1) EACH(CL_COMMAND_READ_BUFFER, 0x11F3) \
    EACH(CL_COMMAND_WRITE_BUFFER, 0x11F4) EACH(CL_COMMAND_COPY_BUFFER, 0x11F5) EACH(CL_COMMAND_MAP_BUFFER, 0x11FB) \
    EACH(CL_COMMAND_UNMAP_MEM_OBJECT, 0x11FD) EACH(CL_COMMAND_MARKER, 0x11FE) \
    EACH(CL_COMMAND_READ_BUFFER_RECT, 0x1201) EACH(CL_COMMAND_WRITE_BUFFER_RECT, 0x1202) \
    EACH(CL_COMMAND_COPY_BUFFER_RECT, 0x1203) EACH(CL_COMMAND_USER, 0x1204) EACH(CL_COMMAND_BARRIER, 0x1205) \
    EACH(CL_COMMAND_MIGRATE_MEM_OBJECTS, 0x1206) EACH(CL_COMMAND_FILL_BUFFER, 0x1207) \
    EACH(CL_BUFFER_CREATE_TYPE_REGION, 0x1220) EACH(CL_PROFILING_COMMAND_QUEUED, 0x1280)

#ifndef CL_SUCCESS
#define CONSTANT(name, value) name = value,
enum { API_CONSTANTS(CONSTANT) };
#endif
