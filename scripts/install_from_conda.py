"""Installs packages from conda-forge into a folder, with no conda program.

Usage: install_from_conda.py PREFIX NAME=VERSION...
"""

import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def install_packages(prefix: str, specs: list[str]) -> None:
    packages = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(packages, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install_packages(sys.argv[1], sys.argv[2:]))
