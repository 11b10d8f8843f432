#!/bin/sh
# Adds to an image's root folder the least that the binary needs around it.
set -eu
cd "$1"
mkdir -p etc home/cyborgy tmp work
# Writable by any user, as a container is often run as the owner of its volume.
chmod 1777 home/cyborgy tmp work
echo 'cyborgy:x:65532:65532::/home/cyborgy:' >etc/passwd
echo 'cyborgy:x:65532:' >etc/group
