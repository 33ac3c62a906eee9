"""Both ends' parsers are fuzzed, `#include` is read as a compiler reads it, and the declarations are the real ones."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qosagent.pool.remote.build import SOURCES

GCC = ["gcc", "-std=gnu11", "-D_GNU_SOURCE", "-I", SOURCES]
ONLY_WHAT_IS_USED = ["-fvisibility=hidden", "-ffunction-sections", "-Wl,--gc-sections"]
NAMES = ["a.h", "b.h", "sub/a.h", "sub/c.h", "far.h"]


@pytest.mark.parametrize("end", ["server", "client"])
@pytest.mark.parametrize("count", [4000, pytest.param(200_000, marks=pytest.mark.slow)])
def test_no_input_breaks_a_parser_and_every_kind_of_message_gets_through_it(tmp_path, end, count):
    flags = ["-g", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", *ONLY_WHAT_IS_USED]
    source, program = Path(__file__).with_name(f"fuzz_{end}.c"), tmp_path / "fuzz"
    subprocess.run([*GCC, *flags, "-Wl,--unresolved-symbols=ignore-all", "-o", program, source], check=True)
    done = subprocess.run(["setarch", "-R", program, "1", str(count)], stdout=subprocess.PIPE, check=True)
    taken = list(map(int, done.stdout.rpartition(b"coverage:")[2].split()))
    assert len(taken) >= 5 and min(taken) > 10, taken


@pytest.fixture(scope="module")
def with_includes(tmp_path_factory):
    library = tmp_path_factory.mktemp("includes") / "includes.so"
    subprocess.run(
        [*GCC, "-shared", "-fPIC", "-o", library, SOURCES / "link.c", *SOURCES.glob("client/*.c")], check=True
    )
    function = ctypes.CDLL(library).with_includes
    function.restype = ctypes.c_char_p
    return lambda source, options: function(source, options, None, ctypes.c_size_t(0), ctypes.byref(ctypes.c_int()))


def preprocessed(text, *flags):
    return subprocess.check_output(["gcc", "-E", "-P", "-w", *flags, "-xc", "-"], input=text, cwd="/").split()


lines = st.lists(
    st.sampled_from(["word __LINE__", '"/*"', "'\"' /* */", "// /*", "", "#define ON", "#undef ON"])
    | st.builds(
        str.format,
        st.sampled_from(
            [
                '#include "{}"',
                '  #\tinclude"{}" // more',
                '#include "{}" /* and\nmore */',
                '/*\n#include "{}"\n*/',
                '// #include "{}"',
                '#ifdef ON\n#include "{}"\n#else\nother\n#endif',
                '#if 0\n#include "missing/{}"\n#endif',
                "#include <far.h>",
            ]
        ),
        st.sampled_from(NAMES),
    ),
    max_size=5,
)
headers = st.tuples(lines, st.booleans(), st.sampled_from(["", "\ufeff"]), st.sampled_from(["\n", "\r\n"]))


@settings(max_examples=60)
@given(lines, st.lists(headers, min_size=len(NAMES), max_size=len(NAMES)))
def test_a_source_with_its_includes_written_in_preprocesses_as_it_did(with_includes, source, files):
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, (body, is_once, mark, ending)) in enumerate(zip(NAMES, files, strict=True)):
            path = Path(folder, "with space" if name == "far.h" else "near", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            body = [f"file{number}", *body]
            body = ["#pragma once", *body] if is_once else [f"#ifndef G{number}", f"#define G{number}", *body, "#endif"]
            path.write_bytes((mark + "\n".join(body)).replace("\n", ending).encode())
        text = "\n".join(source).encode()
        whole = with_includes(text, f'-DX -I{folder}/near -I "{folder}/with space"'.encode()) or text
        assert preprocessed(whole) == preprocessed(text, f"-I{folder}/near", f"-I{folder}/with space")


@pytest.mark.parametrize("shape", ["#pragma once\n{1}", "/* why */\n#ifndef G{0}\n#define G{0}\n{1}\n#endif\n"])
def test_guarded_headers_that_each_include_all_before_them_stay_small(with_includes, tmp_path, shape):
    for number in range(40):
        others = "".join(f'#include "{other}.h"\n' for other in range(number))
        (tmp_path / f"{number}.h").write_text(shape.format(number, f"{others}#if 1\nword{number}\n#endif"))
    whole = with_includes(b'#include "39.h"', f"-I{tmp_path}".encode())
    assert len(whole) < 2 << 20 and preprocessed(whole) == [b"word%d" % number for number in range(40)]


def test_what_is_declared_of_opencl_and_openssl_is_what_their_headers_say():
    source = """
        #define CL_TARGET_OPENCL_VERSION 300
        #include <CL/cl_icd.h>
        #include <openssl/err.h>
        #include <openssl/ssl.h>
        #include "api.h"
        #include "tls.h"
        #define PLACED(place, name, ...) _Static_assert(offsetof(cl_icd_dispatch, name) == place * 8, #name);
        #define TYPED(place, type, name, parameters) PLACED(place, name)
        #define EQUAL(name, value) _Static_assert(name == value, #name);
        #define SAME(type, name, parameters) \\
            _Static_assert(__builtin_types_compatible_p(typeof(name), type parameters), #name);
        API_CALLED(TYPED) API_DERIVED(TYPED) API_LACKING(PLACED) API_CONSTANTS(EQUAL)
        TLS_FUNCTIONS(SAME) TLS_CONSTANTS(EQUAL)
        _Static_assert(sizeof(cl_icd_dispatch) == API_TABLE_SIZE * sizeof(void *), "size");
    """
    assert subprocess.run([*GCC, "-fsyntax-only", "-xc", "-"], input=source.encode()).returncode == 0
