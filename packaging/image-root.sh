#!/bin/sh
# Adds the few files and directories that the binary needs to the root directory of a container
# image. The first argument is the path of that directory.
set -eu
cd "$1"
mkdir -p etc home/cyborgy tmp work
# Any user may write to these, because a container is often run as the owner of its volume.
chmod 1777 home/cyborgy tmp work
echo 'cyborgy:x:65532:65532::/home/cyborgy:' >etc/passwd
echo 'cyborgy:x:65532:' >etc/group
