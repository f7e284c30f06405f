"""Packages the checkout that it is in: `conan create packaging/conan`."""

import re
from pathlib import Path

from conan import ConanFile
from conan.tools.cmake import CMake, CMakeToolchain, cmake_layout
from conan.tools.files import copy


class Kvcache(ConanFile):  # type: ignore[misc]
    name = "kvcache"
    description = "A header-only KV cache for LLM inference"
    license = "Apache-2.0"
    topics = ("llm", "inference", "attention", "cuda", "header-only")
    package_type = "header-library"
    settings = "os", "arch", "compiler", "build_type"
    options = {"with_cuda": [True, False], "tiers": [True, False]}
    default_options = {"with_cuda": False, "tiers": False}

    def set_version(self) -> None:
        header = Path(self.recipe_folder).parents[1] / "include/kvcache/core/version.hpp"
        self.version = re.findall(r'version = "(.+)"', header.read_text(encoding="utf-8"))[0]

    def export_sources(self) -> None:
        for pattern in ("CMakeLists.txt", "LICENSE", "cmake/*", "include/*"):
            copy(self, pattern, Path(self.recipe_folder).parents[1], self.export_sources_folder, excludes="build")

    def layout(self) -> None:
        cmake_layout(self)

    def requirements(self) -> None:
        if self.options.tiers:  # type: ignore[attr-defined]
            self.requires("openssl/[>=3 <4]")
            self.requires("xxhash/[>=0.8 <1]")

    def package_id(self) -> None:
        self.info.settings.clear()
        self.info.requires.clear()

    def generate(self) -> None:
        toolchain = CMakeToolchain(self)
        toolchain.cache_variables["KVCACHE_WITH_CUDA"] = bool(self.options.with_cuda)  # type: ignore[attr-defined]
        toolchain.generate()

    def build(self) -> None:
        CMake(self).configure()

    def package(self) -> None:
        CMake(self).install()
        copy(self, "LICENSE", self.source_folder, Path(self.package_folder) / "licenses")

    def package_info(self) -> None:
        self.cpp_info.bindirs = []
        self.cpp_info.libdirs = []
        # The library's own CMake files, which ask for C++20 only in the targets that link it.
        self.cpp_info.set_property("cmake_find_mode", "none")
        self.cpp_info.builddirs = ["share/cmake/kvcache"]
