import subprocess
from pathlib import Path

TEST_DIRECTORY = Path(__file__).parent
COMPILER_FLAGS = [
    "-std=c++11",
    "-Wall",
    "-Wextra",
    "-Wpedantic",
    "-Werror",
    "-D_GLIBCXX_ASSERTIONS",
]


def test_header_compiles_and_passes_cpp_cases(tmp_path):
    program, include = tmp_path / "cases", TEST_DIRECTORY.parents[1] / "include"
    build = [
        "c++",
        *COMPILER_FLAGS,
        "-pthread",
        "-I",
        include,
        TEST_DIRECTORY / "orb_slam_cases.cpp",
        "-o",
        program,
    ]
    for command in (build, [program]):
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
