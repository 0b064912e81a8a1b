"""The parts of torch's headers that a source may do without, and the words that make it need each."""

from __future__ import annotations

from collections.abc import Mapping

API = "torch/csrc/api/include"
FUNCTIONS, NATIVE_FUNCTIONS = "ATen/Functions.h", "ATen/NativeFunctions.h"
TENSOR_BODY, METHOD_OPERATORS = "ATen/core/TensorBody.h", "ATen/MethodOperators.h"
FACTORIES = "torch/csrc/autograd/generated/variable_factories.h"
ALL, PYTHON = f"{API}/torch/all.h", f"{API}/torch/python.h"
ENTRY_POINTS = (ALL, "torch/script.h", "ATen/ATen.h")

_NAMESPACE = r"\b{0}\s*::|namespace\b[^;{{]*\b{0}\b"
_NAMESPACES = ("fft", "linalg", "special", "nested", "sparse", "mps", "xpu")
_JIT_USERS = ("library", "jit", "autograd", "nn", "data", "optim", "serialize")
_IVALUE_USERS = ("ivalue", "profiler", *_JIT_USERS, *_NAMESPACES)
_MATH_LIBRARIES = dict.fromkeys(
    ("cublas_v2.h", "cublasLt.h", "cusparse.h", "cusolverDn.h", "cusolver_common.h"), ("math_libraries",)
)

# Component -> the pattern that makes a source need it.
TRIGGERS = {
    "nn": _NAMESPACE.format("nn") + "|bind_module|TORCH_MODULE|TORCH_ARG|OrderedDict|ExpandingArray",
    "data": r"\b(datasets|samplers|make_data_loader)\b|torch::data\b",
    "optim": _NAMESPACE.format("optim"),
    "jit": _NAMESPACE.format("jit"),
    "serialize": _NAMESPACE.format("serialize") + r"|torch::(save|load)\b|\bpickle",
    "autograd": _NAMESPACE.format("autograd"),
    "library": r"TORCH_(LIBRARY|FN|SELECTIVE)|RegisterOperators|\b(Library|Dispatcher)\b|CustomClass|torch::class_",
    "profiler": _NAMESPACE.format("profiler") + "|RecordFunction|RECORD_",
    "python": r"(?<!= )pybind11|pybind11\s*::|PYBIND11|\bpy\s*::|\bTHP"
    r"|HANDLE_TH_ERRORS|python_error|torch::(python|utils)",
    **{name: _NAMESPACE.format(name) for name in _NAMESPACES},
    "ivalue": r"(?i:ivalue)|\b(List|Dict|indexing|TensorIndex|THP\w*)\b|ListRef|TensorIterator|::tensor\b"
    r"|\b(cat|tensor|index(_put_?)?)\s*\(\s*[^\s)]"
    r"|[<\"]torch/(?!(extension|torch|all|types|script|python)\.h)",
    "math_libraries": r"(?i:cublas|cusparse|cusolver|CUDA(Blas|Sparse|Solver))|cu(Float|Double)?Complex|CUDA_[RC]_\d",
    "methods": r"(?!)",  # the `Tensor` methods that nothing names
}
# Torch's other headers use these without including them, so a compile that fails without them is retried with them.
INNER_COMPONENTS = ("ivalue", "math_libraries", "methods")
# Each entry adds seconds to a compile, even from a precompiled header.
COSTLY_COMPONENTS = (_IVALUE_USERS, ("python",), ("jit", "serialize"), ("nn", "data", "optim"))

# Header -> its include -> the components that need it. Any other include stays.
OPTIONAL_INCLUDES: dict[str, Mapping[str, tuple[str, ...]]] = {
    ALL: {f"torch/{name}.h": (name,) for name in ("nn", "data", "optim", "jit", "serialize", "autograd", *_NAMESPACES)},
    f"{API}/torch/types.h": {"torch/library.h": _JIT_USERS},
    f"{API}/torch/utils.h": {"torch/csrc/autograd/profiler.h": ("profiler",), "ATen/record_function.h": _IVALUE_USERS},
    "torch/extension.h": {"torch/python.h": ("python",)},
    "torch/script.h": {
        "torch/csrc/autograd/custom_function.h": ("autograd",),
        "torch/csrc/jit/runtime/custom_operator.h": ("jit", "library"),
        "torch/csrc/jit/serialization/import.h": ("jit",),
        "torch/csrc/jit/serialization/pickle.h": ("jit", "serialize"),
        "torch/custom_class.h": ("library", "jit"),
    },
    PYTHON: {
        **dict.fromkeys(("torch/nn/module.h", "torch/ordered_dict.h"), ("nn",)),
        **dict.fromkeys(
            (
                "torch/detail/static.h",
                "torch/csrc/autograd/python_variable.h",
                "torch/csrc/utils/python_numbers.h",
                "torch/csrc/utils/python_tuples.h",
            ),
            _IVALUE_USERS,
        ),
    },
    "ATen/ATen.h": dict.fromkeys(
        ("ATen/core/ivalue.h", "ATen/core/jit_type.h", "ATen/TensorIndexing.h"), _IVALUE_USERS
    ),
    "ATen/DeviceGuard.h": {"ATen/core/IListRef.h": _IVALUE_USERS},
    "torch/csrc/autograd/variable.h": {"ATen/NamedTensorUtils.h": _IVALUE_USERS},
    FACTORIES: {f"{API}/torch/detail/TensorDataContainer.h": _IVALUE_USERS},
    "ATen/cuda/CUDAContext.h": _MATH_LIBRARIES,
    "ATen/cuda/CUDAContextLight.h": _MATH_LIBRARIES,
    "ATen/cuda/Exceptions.h": _MATH_LIBRARIES,
}
# Include -> what takes its line.
REPLACEMENTS = {
    # Python.h includes <math.h> and <stdlib.h>, which decide what an unqualified `abs` or `sqrt` calls.
    "torch/python.h": "#include <torch/csrc/python_headers.h>",
    "cublas_v2.h": "typedef struct cublasContext* cublasHandle_t;",
    "cublasLt.h": "typedef struct cublasLtContext* cublasLtHandle_t;",
    "cusparse.h": "typedef struct cusparseContext* cusparseHandle_t;",
    "cusolverDn.h": "typedef struct cusolverDnContext* cusolverDnHandle_t;",
}
# Header -> a pattern of its declarations, the components that need them, and what takes their lines.
OPTIONAL_DECLARATIONS = {
    PYTHON: (r"^namespace torch\b.*^\} // namespace torch[^\n]*$", ("nn",), ""),
    f"{API}/torch/utils.h": (r"^using at::\w*(Callback|RecordFunction)\w*;", _IVALUE_USERS, ""),
    "ATen/DeviceGuard.h": (r"^inline [^\n]* device_of\(ITensorListRef .*?^\}", _IVALUE_USERS, ""),
    # Without a declaration, `torch::tensor` would silently find `at::tensor`.
    FACTORIES: (r"^inline at::Tensor tensor\(detail::.*?^\}", _IVALUE_USERS, "void tensor(struct PrunedFactory*);"),
    "ATen/cuda/Exceptions.h": (r"^\w[^\n;{]*\(cu(blas|sparse|solver)Status_t \w+\);", ("math_libraries",), ""),
}
# Appended to each entry point, for `namespace py = pybind11;` in a file that uses nothing of it.
FORWARD_DECLARATIONS = "namespace pybind11 {}\n"
# Standard headers that sources often get only through a dropped component.
STANDARD_HEADERS = {
    "iostream": "cout|cerr|cin|clog",
    "fstream": "[io]?fstream",
    "iomanip": "setw|setprecision|setfill",
    "random": r"mt19937\w*|random_device|\w+_distribution|default_random_engine",
    "chrono": "chrono",
    "deque": "deque",
    "list": "list",
    "numeric": "accumulate|iota|inner_product|partial_sum",
    "queue": "(priority_)?queue",
    "set": "(multi)?set",
    "stack": "stack",
    "thread": "(this_)?thread",
    "future": "future|async|promise",
    "unordered_set": "unordered_(multi)?set",
}
