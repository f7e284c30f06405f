"""Install conda-forge packages, without their dependencies, where there is no conda client.

Usage: conda_install.py PREFIX NAME=VERSION...
CONDA_SUBDIR chooses another platform's packages, as it does for conda.
"""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def install(prefix: Path, specs: list[str]) -> None:
    names = {spec.partition("=")[0] for spec in specs}
    subdir = os.environ.get("CONDA_SUBDIR")
    platform = rattler.Platform(subdir) if subdir else rattler.Platform.current()  # type: ignore[arg-type, unused-ignore]
    virtual = [rattler.GenericVirtualPackage(rattler.PackageName("__win"), rattler.Version("10"), "0")]
    solved = await rattler.solve(
        ["conda-forge"],
        specs,
        platforms=[platform, "noarch"],
        virtual_packages=virtual if platform.is_windows else rattler.VirtualPackage.detect(),
    )
    wanted = [record for record in solved if record.name.normalized in names]
    # The prefix ends up with exactly the packages that are listed.
    present = [rattler.PrefixRecord.from_path(file) for file in prefix.glob("conda-meta/*.json")]
    kept = [record for record in present if record.name.normalized not in names]
    await rattler.install([*kept, *wanted], prefix, platform=platform, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(Path(sys.argv[1]), sys.argv[2:]))
    os._exit(0)  # the library's threads can crash an interpreter that is shutting down
