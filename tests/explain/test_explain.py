import gzip
import io
import json
import random
import textwrap
import tomllib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from provision.explain import explain_file, explain_stream, explain_text, reader
from provision.explain.findings import read_findings
from provision.explain.name_tables import load_name_table
from provision.explain.reader import BLOCK_SIZE
from provision.explain.signatures import load_catalogue
from provision.utils.errors import InputError

DATA = Path(__file__).parents[1] / "data"
LOGS = {
    "build-isolation": "build-isolation-hides-torch",
    "cannot-find-lcublas": "cuda-lib-not-found-at-link",
    "clang-20-linker-wrapper": "clang-tool-missing",
    "empty-arch-list": "empty-arch-list",
    "gcc-13-with-cuda-12.1": "gcc-too-new",
    "missing-curand-header": "missing-dev-headers",
    "no-rpath": "cuda-lib-not-found-at-runtime",
    "numpy2-with-torch-2.1": "numpy2-abi",
    "pybind11-nvcc-12.1-gcc-12": "nvcc-parse-bug",
    "pytorch3d-0.7.3-cub": "cub-thrust-api-change",
    "pytorch3d-0.7.3-cxx14": "cxx-standard-too-low",
    "setuptools-70-with-torch-2.1": "pkg-resources-removed",
    "stale-cuda-path-cmake": "mixed-toolkit-components",
    "system-nvcc-leaks-in": "cuda-home-wrong",
}


def log(name):
    return (DATA / "logs" / f"{name}.log").read_text("utf-8")


def load_reports(pattern):
    paths = sorted(DATA.glob(pattern))
    return [json.loads(line) for path in paths for line in path.read_text("utf-8").splitlines()]


# Only the thread tells the cause of these: the same lines come with another one.
UNDECIDABLE = {"pytorch/extension-cpp#38", "pytorch/vision#1566", "open-mmlab/mmdetection#7866"}
REPORTS = [*load_reports("failure-cases.jsonl"), *load_reports("*-reports.jsonl"), *load_reports("families.jsonl")]
CASES = [
    *((row["source"], row["kind"], row["log"]) for row in REPORTS if row["source"] not in UNDECIDABLE),
    *((name, kind, log(name)) for name, kind in LOGS.items()),
]
SUCCESS = log("successful-cmake") + log("successful-pip")
GCC_13 = log("gcc-13-with-cuda-12.1")


def list_kinds(text):
    return [cause.kind for cause in explain_text(text)]


def list_misread(save):
    """The cases whose likeliest cause is wrong once `save` has made a file of them."""
    results = ((source, kind, explain_stream(io.BytesIO(save(text)))) for source, kind, text in CASES)
    return [source for source, kind, causes in results if (causes[0].kind if causes else "not-environment") != kind]


def map_lines(template):
    return lambda text: "".join(template.format(line) for line in text.splitlines()).encode()


def truncate_lines(width):
    def save(text):
        return "\r\n".join(line[at : at + width] for line in text.splitlines() for at in range(0, len(line), width))

    return save


def wrap_like_uv(text):
    return "\n".join(f"      {part}" for line in text.splitlines() for part in textwrap.wrap(line, 74)).encode()


FORMS = {
    "plain": str.encode,
    "buried": lambda text: f"{SUCCESS * 3}{text}\n{SUCCESS}".encode(),
    "crlf": map_lines("{}\r\n"),
    "carriage-returns": map_lines("{}\r"),
    "byte-order-mark": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: truncate_lines(119)(text).encode("utf-16"),
    "utf-16-big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-16-no-byte-order-mark": lambda text: text.encode("utf-16-le"),
    "utf-16-progress-bar": lambda text: ("\u2501\x1b[0m" * 600 + f"\n{text}").encode("utf-16"),
    "windows-1252": lambda text: text.encode("cp1252", "replace").replace(b"?", b""),
    "narrow-console": lambda text: truncate_lines(80)(text).encode(),
    "uv": wrap_like_uv,
    "pip": map_lines("      {}\n"),
    "colours": lambda text: text.replace("error", "\x1b[01;31m\x1b[Kerror\x1b[m\x1b[K").encode(),
    "github-actions": map_lines("2026-04-23T04:05:25.4057486Z {}\n"),
    "gh-run-view": map_lines("build (3.12)\tRun pip install\t2026-04-23T04:05:25.4057486Z {}\n"),
    "jenkins": map_lines("[15:14:54] {}\n"),
    "docker": map_lines("#7 392.3 {}\n"),
    "msbuild": map_lines("  12>{}\r\n"),
    "torchrun": map_lines("[rank0]: {}\n"),
    "rich-frame": map_lines("│ {} │\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_case_gets_its_cause_however_it_was_saved(form):
    # These excerpts hold nothing but a warning, and a build that then succeeds shows that it did no harm.
    only_warnings = ["pytorch/extension-cpp#55", "NVlabs/WarpConvNet#21", "lyulyul/shine-cluster#50", "cupy/cupy#987"]
    only_warnings.append("turboderp-org/exllamav2#786")
    # The host compilers of these really do not fit the CUDA of the log around them.
    conflicts = ["colmap/colmap#36", "pytorch/pytorch#166123"]
    # The surrounding log states CUDA 13, which turns a missing CCCL header into a moved one.
    moved_headers = ["opencv/opencv#25719", "deepseek-ai/DeepEP#568"]
    exceptions = {*only_warnings, *conflicts, *moved_headers} if form == "buried" else set()
    assert set(list_misread(FORMS[form])) <= exceptions


def test_the_fix_contains_the_remedy_that_the_report_found():
    fixes = [(row, explain_text(row["log"])[0].fix) for row in REPORTS if row.get("remedy")]
    assert [(row["source"], fix) for row, fix in fixes if row["remedy"] not in fix] == []


def test_inside_an_environment_the_fix_names_the_recipe_key():
    (cause,) = explain_text("/src/app/.provision/env/bin/ld: cannot find -lcurand")
    assert "`cuda-libraries`" in cause.fix
    assert "LIBRARY_PATH" not in cause.fix


def test_successful_builds_get_no_cause():
    assert list_kinds(log("successful-cmake")) == list_kinds(log("successful-pip")) == []


@pytest.mark.parametrize(
    "warning",
    [
        "UserWarning: The detected CUDA version (12.4) has a minor version mismatch with the version that was used"
        " to compile PyTorch (12.1). Most likely this shouldn't be a problem.",
        "A module that was compiled using NumPy 1.x cannot be run in\nNumPy 2.1.2 as it may crash.\n"
        "UserWarning: Failed to initialize NumPy: _ARRAY_API not found",
        "UserWarning: flash_attn was requested, but nvcc was not found.",
        "UserWarning: Failed to load image Python extension: undefined symbol: _ZN3c1017RegisterOperatorsD1Ev",
        "UserWarning: Error checking compiler version for cl: [WinError 2] The system cannot find the file specified",
        "UserWarning: Failed to initialize NumPy: No module named 'numpy'",
        "No CUDA runtime is found, using CUDA_HOME='/usr/local/cuda'",
    ],
)
def test_a_warning_explains_neither_a_success_nor_a_bug_in_the_source(warning):
    assert list_kinds(f"{warning}\n{log('successful-pip')}") == []
    assert list_kinds(f'{warning}\nops.cu(12): error: identifier "blockIdy" is undefined\n') == []


@pytest.mark.parametrize(
    "text",
    [
        "a.cpp(3): error C2039:\n'uint32_t': is not a member of 'std'",
        'a.cu(3): error #20-D:\n    identifier "uint32_t" is undefined',
        "a.cpp(3): error C2039:\n'find': is not a member of 'std'",
    ],
)
def test_a_symptom_wrapped_below_its_error_label_counts(text):
    assert list_kinds(text) == ["implicit-include-removed"]
    assert list_kinds(f"a.cu(1): error: expected a declaration\n{text}") == []


def test_a_generic_match_yields_to_a_specific_one_and_to_an_unrelated_compile_error():
    generic = "ModuleNotFoundError: No module named 'flash_attn'\n"
    assert list_kinds(generic) == ["package-missing"]
    assert list_kinds(f"{generic}/usr/bin/ld: cannot find -lcurand") == ["cuda-lib-not-found-at-link"]
    assert list_kinds(f"{generic}a.cu(1): error: expected a declaration") == []


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("AttributeError: module 'torch' has no attribute 'fx'\nDuring handling of the above", "`torch.fx`"),
        ("AttributeError: module 'torch' has no attribute 'flo\nat8_e8m0fnu'", "`torch.float8_e8m0fnu`"),
        ("ERROR: No matching distribution found for decord and so on", "`decord`"),
        ("/usr/bin/ld: cannot find -lnuma\ncollect2: error: ld returned 1 exit status", "libnuma"),
    ],
)
def test_a_name_ends_where_its_word_ends(text, name):
    (cause,) = explain_text(text)
    assert name in cause.message


def test_a_version_check_counts_only_in_a_failure_or_on_the_first_line():
    check = "these kernels require CUDA 12.8 or later"
    assert list_kinds(check) == list_kinds(f"{SUCCESS}RuntimeError:\n{check}") == ["version-check-failed"]
    assert list_kinds(f"{SUCCESS}{check}") == []
    assert "CUDA 12.8 or later" in explain_text(check)[0].fix


def test_pips_conflict_notice_counts_only_without_a_later_success():
    notice = "torchvision 0.22.0 requires torch==2.7.0, but you have torch 2.8.0 which is incompatible.\n"
    assert list_kinds(notice) == ["companion-version-mismatch"]
    assert list_kinds(f"{notice}Successfully installed torch-2.8.0") == []


@pytest.mark.parametrize(
    ("name", "release"),
    [("cudaLibraryLoadData", "CUDA 12.8 or later"), ("cudaMemAdvise_v2", "build with CUDA 12.9")],
)
def test_a_name_from_the_compared_headers_gets_its_release(name, release):
    (cause,) = explain_text(f'a.cu(3): error: identifier "{name}" is undefined')
    assert release in cause.fix


def test_every_generic_or_table_variant_has_a_case():
    matched = {match.signature for _, _, text in CASES for match in read_findings(iter([text])).signature_matches}
    variants = {
        signature.variant
        for signature in load_catalogue().signatures
        if signature.variant.generic or signature.variant.name_table
    }
    assert [variant.message for variant in variants - {signature.variant for signature in matched}] == []


def test_an_error_counts_although_a_warning_matched_first():
    symbol = "undefined symbol: _ZN3c1017RegisterOperatorsD1Ev"
    (cause,) = explain_text(f"UserWarning: Failed to load image.so: {symbol}\n{SUCCESS}ImportError: _C.so: {symbol}")
    assert cause.evidence == f"ImportError: _C.so: {symbol}"


@pytest.mark.parametrize(
    "text",
    [
        'a.cu(3): error: namespace "thrust" has no member "sorted"',
        'a.cu(2): error: class "cub::BlockReduce<int, 32>" has no member "Summ"',
        'a.cu(2): error: namespace "at" has no member "Tensor"',
        "a.cpp:2:15: error: 'getCurrentCUDAStream' is not a member of 'at::cuda'",
        "/usr/bin/ld: cannot find -lcudamine",
        "ModuleNotFoundError: No module named 'torch_helpers'",
        "a.cu:1:10: fatal error: my_cuda.h: No such file or directory",
        "a.cu:1:10: fatal error: cuda_helpers.h: No such file or directory",
        'a.cu(1): error: expected a ";"\n/usr/include/c++/12/type_traits(9): error: type name is not allowed',
    ],
)
def test_a_near_miss_is_not_a_cause(text):
    assert list_kinds(text) == []


def test_the_compatibility_check_makes_the_fix_specific():
    (cause,) = explain_text(
        f"-- The CXX compiler identification is GNU 13.2.0\n/usr/local/cuda-12.1/bin/nvcc\n{GCC_13}"
    )
    assert cause.fix.startswith("CUDA 12.1 cannot use gcc 13.2.0: nvcc accepts up to 12, so use gcc 12")
    assert "CUDAHOSTCXX=g++-12" in cause.fix
    assert cause.line == 6
    assert cause.evidence.startswith("f121/bin/../include/crt/host_config.h:132:2: error:")


def test_the_stated_versions_tell_a_parser_bug_from_too_new_a_gcc():
    error = "/usr/include/c++/13/bits/std_function.h:435:145: error: parameter packs not expanded with '...':"
    assert list_kinds(f"/usr/local/cuda-12.1/bin/nvcc\n{error}") == ["gcc-too-new"]
    assert list_kinds(f"/usr/local/cuda-12.8/bin/nvcc\n{error}") == ["nvcc-parse-bug"]


def test_an_unknown_error_is_put_down_to_versions_only_in_the_toolchains_own_headers():
    versions = "The CUDA compiler identification is NVIDIA 11.8.89 with host compiler GNU 13.2.0\n"
    assert list_kinds(f"{versions}/usr/include/c++/13/ratio(9): error: something unheard of") == ["gcc-too-new"]
    assert list_kinds(f"{versions}mine.cu(9): error: something unheard of") == []


def test_errors_that_follow_from_the_first_are_left_out_and_others_come_after_it():
    follows = '/usr/include/stdlib.h(141): error: identifier "_Float32" is undefined\n'
    other = "/usr/bin/ld: cannot find -lcurand\n"
    assert list_kinds(GCC_13 + follows + other) == ["gcc-too-new", "cuda-lib-not-found-at-link"]


@pytest.mark.parametrize(
    "error",
    [
        "a.cpp:3:5: error: '{}' was not declared in this scope",
        'a.cu(3): error: identifier "{}" is undefined',
        "a.cu:3:5: error: use of undeclared identifier '{}'",
        "a.cpp(3): error C3861: '{}': identifier not found",
    ],
)
def test_a_missing_name_is_recognized_for_every_compiler(error):
    names = ["cudaThreadSynchronize", "cusparseScsrmm", "cudaMallocAsync", "AT_CHECK", "CUB_MAX"]
    expected = ["cuda-api-removed", "cuda-api-removed", "toolkit-too-old", "torch-api-removed", "cub-thrust-api-change"]
    assert [list_kinds(error.format(name))[0] for name in names] == expected
    for identifier in ["CUBLAS_CHECK", "cudnnHandle_t", "cudaCheckErrors", "my_AT_CHECK", "cublas_handle"]:
        assert list_kinds(error.format(identifier)) == []


@pytest.mark.parametrize(
    "error",
    [
        "a.cpp:3:5: error: '{1}' is not a member of '{0}'",
        'a.cu(3): error: namespace "{0}" has no member "{1}"',
        "a.cu:3:5: error: no member named '{1}' in namespace '{0}'",
        "a.cpp(3): error C2039: '{1}': is not a member of '{0}'",
    ],
)
@pytest.mark.parametrize(
    ("namespace", "member", "fix"),
    [
        ("cub", "Max", "cuda::maximum"),
        ("cub", "TransformInputIterator", "thrust::transform_iterator"),
        ("thrust", "stable_sort_by_key", "<thrust/sort.h>"),
        ("thrust", "make_zip_iterator", "<thrust/iterator/zip_iterator.h>"),
    ],
)
def test_a_missing_cccl_member_gets_its_replacement_for_every_compiler(error, namespace, member, fix):
    (cause,) = explain_text(error.format(namespace, member))
    assert fix in cause.fix


def test_the_command_reads_a_file_or_a_pipe(provision):
    shown = provision("explain", DATA / "logs/gcc-13-with-cuda-12.1.log")
    assert shown.stdout.startswith("gcc-too-new: nvcc accepts gcc up to 12")
    (cause,) = json.loads(provision("explain", "-", "--json", input=GCC_13).stdout)["causes"]
    assert (cause["kind"], cause["evidence"] in GCC_13, "gcc-12" in cause["fix"]) == ("gcc-too-new", True, True)
    assert json.loads(provision("explain", "-", "--json", input=SUCCESS).stdout) == {"causes": []}
    empty = provision("explain", "-", input="")
    assert (empty.returncode, empty.stderr.splitlines()[0]) == (2, "error: standard input is empty")


def test_the_driver_s_cuda_is_reported():
    (cause,) = explain_text("UserWarning: The NVIDIA driver on your system is too old (found version 12080).")
    assert "up to 12.8" in cause.message


@pytest.mark.parametrize("before", range(BLOCK_SIZE - 60, BLOCK_SIZE + 20, 20))
def test_a_message_across_two_blocks_is_found_on_its_line(before):
    (cause,) = explain_text("x\n" * (before // 2) + "The detected CUDA version (12.2) mismatches the\nversion that was"
                            " used to compile PyTorch (11.3).\n" + "y\n" * BLOCK_SIZE)  # fmt: skip
    assert (cause.kind, cause.line) == ("nvcc-torch-mismatch", before // 2 + 1)


def test_evidence_from_a_huge_line_is_cut_down_to_the_message():
    (cause,) = explain_text("x " * BLOCK_SIZE + "ld: cannot find -lcudart " + "y " * BLOCK_SIZE)
    assert "cannot find -lcudart" in cause.evidence
    assert len(cause.evidence) < 500


def test_evidence_holds_no_credential():
    (cause,) = explain_text("https://me:secret@example.org/x: error: No space left on device")
    assert "secret" not in cause.evidence


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xff\xfe", "is empty"),
        (b" \r\n\r\n", "is empty"),
        (gzip.compress(SUCCESS.encode()), "is binary"),
        (b"\x7fELF\x02\x01\x01" + bytes(999), "is binary"),
        (bytes(4096), "is binary"),
    ],
    ids=range(6),
)
def test_what_is_not_a_log_is_refused(tmp_path, content, message):
    (tmp_path / "build.log").write_bytes(content)
    with pytest.raises(InputError, match=message):
        explain_file(tmp_path / "build.log")


def test_a_missing_log_or_a_directory_is_refused(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        explain_file(tmp_path / "build.log")
    with pytest.raises(InputError, match="is a directory"):
        explain_file(tmp_path)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(CASES), min_size=1, max_size=4), st.text("0123456789.", max_size=8))
def test_any_mix_of_logs_and_odd_versions_gives_whole_causes(cases, number):
    stated = f"The CUDA compiler identification is NVIDIA {number} with host compiler GNU {number}\n"
    for cause in explain_text(stated + "\n".join(text for _, _, text in cases)):
        assert cause.evidence
        assert cause.message
        assert "{" not in cause.fix


def test_the_signatures_are_consistent():
    known = load_catalogue()
    patterns = [*known.facts, *(signature.pattern for signature in known.signatures)]
    fields = {name for pattern in patterns for name in pattern.regex.groupindex} | {"driver_cuda"}
    for table_name in {signature.variant.name_table for signature in known.signatures} - {None}:
        fields.update(*load_name_table(table_name).entries)
    assert {kind for _, kind, _ in CASES} - {"not-environment"} <= known.kinds.keys()
    assert [pattern.source for pattern in patterns if len(pattern.anchor) < 4] == []  # each would run on every line
    for kind in known.kinds.values():
        assert {*kind.hides, *kind.follows} <= known.kinds.keys()
        for variant in (kind, *kind.variants):
            assert {variant.needs, variant.unless} - {None} <= fields
            for templates in filter(None, (variant.message, variant.fix)):
                assert templates[-1].format()
                assert all(text.format_map(dict.fromkeys(fields)) for text in templates)


def test_what_plan_refuses_and_build_prevents_is_a_kind_that_explain_names():
    package = Path(__file__).parents[2] / "provision"
    files = ("compat/data/known_bad.toml", "build/compatibility_headers/rules.toml")
    tables = [tomllib.loads((package / name).read_text("utf-8")) for name in files]
    kinds = {entry["kind"] for table in tables for entries in table.values() for entry in entries if "kind" in entry}
    assert kinds - load_catalogue().kinds.keys() == set()


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("ld: main.o: undefined reference to symbol '__cxa_guard_acquire@@CXXABI_1.3'", None),
        ("a.cpp:1:10: fatal error: thrust/count.h: No such file or directory", "include/cccl"),
        (r"catastrophic error: cannot open source file \"cuda/std/tuple\"", "include/cccl"),
        (r"a.cu(3): error: identifier \"cudaThreadExit\" is undefined", "cudaDeviceReset"),
        ("fatal error: cuda/std/tuple", "include/cccl"),
        ("fatal error: cuda.hpp", None),
        ("a.cpp:1:10: fatal error: nvToolsExt.h: No such file or directory", "nvtx3/nvToolsExt.h"),
        ("/usr/bin/ld: cannot find -lnvToolsExt", "CUDA::nvtx3"),
        ("a.cpp:3:5: error: 'nppGetStreamContext' was not declared in this scope", "NppStreamContext"),
        ("a.cpp:3:5: error: 'torch::linalg' has not been declared", "at::linalg_vector_norm"),
        ("/bin/sh: 1: :/usr/local/cuda-12.8/bin/nvcc: not found", "without a colon"),
        ("a.cpp(7): error C2660: 'cuCtxCreate_v4': function does not take 3 arguments", "ctxCreateParams"),
        ("RuntimeError: Triton only supports CUDA 10.0 or higher, but got CUDA version: 12.8", "upgrade Triton"),
        ("ImportError: cannot import name 'triton_key' from 'triton.compiler.compiler'", "3.4 for 2.8"),
        ("ImportError: DLL load failed while importing cuda_utils", ".triton/cache"),
        ('OSError: [WinError 1114] Error loading "C:\\torch\\lib\\c10.dll"', "Redistributable"),
        ("ERROR: Failed building wheel for nvidia-cublas-cu13", "without `-cu13`"),
        ("AttributeError: module 'ast' has no attribute 'Str'", "Python 3.13"),
        ("RuntimeError: operator torchvision::nms does not exist", "one index"),
    ],
)
def test_a_recent_breakage_gets_its_fix(text, fix):
    assert [fix in cause.fix for cause in explain_text(text)] == [True] * bool(fix)


def test_columns_agree_with_normalization():
    generator = random.Random(0)
    for _ in range(500):
        line = "".join(generator.choices("ab \\\"'`é\t/", k=12))
        kept = "".join(line[column] for column in reader._list_columns(line))
        assert kept.replace("\\", "/").encode() == reader.normalize_text(line), line
