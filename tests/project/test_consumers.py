"""The library as other projects get it. Arguments: xxHash's header and library, then `Cmake`, `Conan` or `Vcpkg`."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CONSUMERS = ROOT / "tests/project/consumers"
CMAKE = os.environ.get("CMAKE", "cmake")
XXHASH_HEADER, XXHASH_LIBRARY = Path(sys.argv.pop(1)), Path(sys.argv.pop(1))

# To need no network, packages of this machine's libraries stand in for the registries'. OpenSSL's holds no file.
CONAN_STAND_IN = """
from conan import ConanFile
from conan.tools.files import copy

class StandIn(ConanFile):
    package_type = "shared-library"
    exports_sources = "include/*", "lib/*"

    def package(self):
        copy(self, "*", self.source_folder, self.package_folder)

    def package_info(self):
        if self.name == "openssl":
            self.cpp_info.set_property("cmake_file_name", "OpenSSL")
            self.cpp_info.components["crypto"].set_property("cmake_target_name", "OpenSSL::Crypto")
            self.cpp_info.components["crypto"].system_libs = ["crypto"]
            self.cpp_info.components["crypto"].includedirs = []
"""
VCPKG_STAND_IN = """
set(VCPKG_POLICY_EMPTY_PACKAGE enabled)
file(COPY "${CURRENT_PORT_DIR}/include" "${CURRENT_PORT_DIR}/lib" DESTINATION "${CURRENT_PACKAGES_DIR}")
"""


class Case(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)
        self.environment = dict(os.environ)
        self.source = self.folder / "source"
        for name in ("cmake", "include", "packaging"):
            shutil.copytree(ROOT / name, self.source / name)
        for name in ("CMakeLists.txt", "LICENSE"):
            shutil.copy(ROOT / name, self.source)

    def call(self, *command, fails=False):
        result = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, cwd=self.folder, env=self.environment, check=False
        )
        self.assertEqual(result.returncode != 0, fails, result.stdout + result.stderr)
        return result.stdout + result.stderr

    def consume(self, name, *options):
        build = self.folder / name
        unoptimised = ["-DCMAKE_CXX_FLAGS_RELEASE=", "-DCMAKE_CUDA_FLAGS_RELEASE="]  # a third of the time
        self.call(CMAKE, "-S", CONSUMERS / name, "-B", build, *unoptimised, *options)
        self.call(CMAKE, "--build", build)
        self.call(build / "consumer")
        return build

    def stand_in(self, name):
        """A folder with the files of that package."""
        folder = self.folder / "stand-ins" / name
        for part in ("include", "lib"):
            (folder / part).mkdir(parents=True)
        if name == "xxhash":
            shutil.copy(XXHASH_HEADER, folder / "include")
            for library in XXHASH_LIBRARY.parent.glob("libxxhash.*"):
                shutil.copy(library, folder / "lib")
        return folder

    def consume_tiers(self, *options):
        cache = (self.consume("tiers", *options) / "CMakeCache.txt").read_text(encoding="utf-8")
        self.assertIn(f"KVCACHE_xxhash_LIBRARY:FILEPATH={self.folder}", cache)

    def consume_cuda(self, *options):
        if shutil.which("nvcc") is None:
            self.skipTest("the CUDA consumer needs nvcc")
        self.consume("cuda", *options)


class Cmake(Case):
    def install(self, *options):
        self.call(CMAKE, "-S", self.source, "-B", "library", *options)
        self.call(CMAKE, "--install", "library", "--prefix", self.folder / "first")
        shutil.rmtree(self.source)
        return (self.folder / "first").rename(self.folder / "moved")

    def test_as_a_subproject_it_builds_and_installs_nothing(self):
        build = self.consume("cxx17", f"-DKVCACHE_SOURCE={self.source}")
        self.assertEqual(list((build / "kvcache").rglob("*.o")), [])
        self.call(CMAKE, "--install", build, "--prefix", "prefix")
        self.assertFalse((self.folder / "prefix").exists())

    def test_an_installed_tree_is_found_after_it_is_moved(self):
        self.consume("plain", f"-DCMAKE_PREFIX_PATH={self.install()}")

    def test_the_tiers_find_their_libraries(self):
        self.consume("remote", f"-DCMAKE_PREFIX_PATH={self.install()};{ROOT / 'build/deps'}")

    def test_a_component_that_was_left_out_is_named(self):
        prefix = self.install("-DKVCACHE_WITH_CUDA=OFF")
        self.assertEqual(list(prefix.rglob("*.cuh")), [])
        lines = ["cmake_minimum_required(VERSION 3.21)", "project(c CXX)", "find_package(kvcache REQUIRED cuda)"]
        (self.folder / "CMakeLists.txt").write_text("\n".join(lines))
        self.assertIn("no component 'cuda'", self.call(CMAKE, "-B", "c", f"-DCMAKE_PREFIX_PATH={prefix}", fails=True))

    @unittest.skipUnless(shutil.which("git"), "git is not installed")
    def test_fetch_content_gets_it_from_a_git_url(self):
        git = ["git", "-C", self.source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init", "-b", "main"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add everything"]):
            self.call(*git, *step)
        self.consume("cxx17", f"-DKVCACHE_URL={self.source.as_uri()}")


@unittest.skipUnless(shutil.which("conan"), "Conan is not installed")
class Conan(Case):
    def setUp(self):
        super().setUp()
        self.environment["CONAN_HOME"] = str(self.folder / "home")
        self.call("conan", "profile", "detect")

    def package(self, *options):
        test = ["--test-folder="] if options else []  # the recipe's own test is the same with any options
        self.call("conan", "create", self.source / "packaging/conan", "--no-remote", *test, *options)
        shutil.rmtree(self.source)
        generators = ["-g", "CMakeDeps", "-g", "CMakeToolchain"]
        self.call("conan", "install", "--requires=kvcache/[*]", *generators, "-of", "conan", "--no-remote", *options)
        return [f"-DCMAKE_TOOLCHAIN_FILE={self.folder / 'conan/conan_toolchain.cmake'}", "-DCMAKE_BUILD_TYPE=Release"]

    def test_a_cxx17_project(self):
        self.consume("cxx17", *self.package())

    def test_a_cuda_project(self):
        self.consume_cuda(*self.package("-o", "kvcache/*:with_cuda=True"))

    def test_the_tiers_option_brings_their_libraries(self):
        for name, version in (("openssl", "3.0.0"), ("xxhash", "0.8.0")):
            folder = self.stand_in(name)
            (folder / "conanfile.py").write_text(CONAN_STAND_IN, encoding="utf-8")
            self.call("conan", "create", folder, "--name", name, "--version", version, "--no-remote")
        self.consume_tiers(*self.package("-o", "kvcache/*:tiers=True"))
        self.assertTrue((self.folder / "conan/OpenSSLConfig.cmake").exists())


@unittest.skipUnless("VCPKG_ROOT" in os.environ, "VCPKG_ROOT is not set")
class Vcpkg(Case):
    def package(self, name, *options):
        self.environment["VCPKG_FORCE_SYSTEM_BINARIES"] = "1"
        folders = [f"--x-{kind}-root={self.folder / kind}" for kind in ("buildtrees", "install", "packages")]
        offline = ["--disable-metrics", "--binarysource=clear", "--x-asset-sources=clear;x-block-origin"]
        output = self.call(
            "vcpkg", "install", name, f"--overlay-ports={self.source}/packaging/vcpkg", *folders, *offline, *options
        )
        self.assertNotIn("post-build check problem", output)
        shutil.rmtree(self.source)
        (config,) = (self.folder / "install").glob("*/share/kvcache/kvcache-config.cmake")
        return [
            f"-DCMAKE_TOOLCHAIN_FILE={os.environ['VCPKG_ROOT']}/scripts/buildsystems/vcpkg.cmake",
            f"-DVCPKG_INSTALLED_DIR={self.folder / 'install'}",
            f"-DVCPKG_TARGET_TRIPLET={config.parents[2].name}",
        ]

    def test_a_cxx20_project(self):
        self.consume("plain", *self.package("kvcache"))

    def test_a_cuda_project(self):
        self.consume_cuda(*self.package("kvcache[cuda]"), "-DCMAKE_CUDA_ARCHITECTURES=80-virtual;90-real")

    def test_the_tiers_feature_brings_their_libraries(self):
        for name in ("openssl", "xxhash"):
            folder = self.stand_in(name)
            (folder / "portfile.cmake").write_text(VCPKG_STAND_IN, encoding="utf-8")
            (folder / "vcpkg.json").write_text(json.dumps({"name": name, "version": "1"}), encoding="utf-8")
        self.consume_tiers(*self.package("kvcache[tiers]", f"--overlay-ports={self.folder / 'stand-ins'}"))
        self.assertTrue(list((self.folder / "install/vcpkg/info").glob("openssl_*")))


if __name__ == "__main__":
    unittest.main(verbosity=2)
