"""Which compatibility rules apply. `test_torch_extension.py` compiles through them."""

import pytest

from provision.build.compatibility import list_stack_rules, select_rules
from provision.compat.stack import Compiler, Stack

OLD_STACK = Stack(platform="linux-64", cuda="11.3", torch="1.10.2", compiler=Compiler(family="gcc", version="9"))
NEW_STACK = Stack(platform="linux-64", cuda="13.0", torch="2.11.0", compiler=Compiler(family="gcc", version="14"))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('AT_DISPATCH_FLOATING_TYPES(\n  input.type(), "name", [&] {});', ["`.type()` in `AT_DISPATCH_*`"]),
        ('AT_DISPATCH_FLOATING_TYPES(input.scalar_type(), "name", [&] { f(x.type(), 1); });', []),
        ("#include <THC/THC.h>", ["`THC/THC.h`"]),
        ("#include <THC/THCAtomics.cuh>", []),
        ("CHECK_EQ(rows, 3);", ["`CHECK_EQ` and its relatives"]),
        ("#define CHECK_EQ(a, b)\nCHECK_EQ(rows, 3);", []),
        ("uint32_t count;", ["`<cstdint>`"]),
        ("#include <cstdint>\nuint32_t count;", []),
        ("float best = FLT_MAX;", ["`<cfloat>`"]),
        ("#include <thrust/sort.h>", ["CCCL's include directory"]),
        ("template <class T>\n__global__ void kernel(T* values);", ["the linkage of `__global__` templates"]),
    ],
)
def test_a_rule_applies_only_where_source_and_stack_need_it(tmp_path, source, expected):
    (path := tmp_path / "kernel.cu").write_text(source)
    assert [rule.name for rule in select_rules(list_stack_rules(NEW_STACK), [path])] == expected
    assert select_rules(list_stack_rules(OLD_STACK), [path]) == []
