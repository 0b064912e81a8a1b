// The parts of THC, removed in torch 1.11, that have an exact equivalent.
#pragma once
#include <ATen/ceil_div.h>
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>

// The functions below ignored their state argument. The macros do not evaluate it, since torch no longer defines one.
struct THCState;
#define THCState_getCurrentStream(state) at::cuda::getCurrentCUDAStream().stream()
#define THCudaMalloc(state, size) c10::cuda::CUDACachingAllocator::raw_alloc(size)
#define THCudaFree(state, pointer) c10::cuda::CUDACachingAllocator::raw_delete(pointer)
#define THCudaCheck(error) C10_CUDA_CHECK(error)
#define THCudaCheckWarn(error) C10_CUDA_CHECK_WARN(error)
#define THCCeilDiv at::ceil_div
#define THCRoundUp at::round_up
// For `THCState* state = at::globalContext().lazyInitCUDA();`. Allocating a tensor initializes CUDA.
#include <ATen/ATen.h>
#define lazyInitCUDA() hasCUDA() ? (at::empty({0}, at::kCUDA), static_cast<THCState*>(nullptr)) : nullptr
