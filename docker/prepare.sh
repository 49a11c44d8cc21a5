#!/bin/sh
# prepare.sh [PACKAGE...]: give a base image Python, those packages, and the user and folders that we run with.
set -eu

apt-get update
apt-get install --yes --no-install-recommends ca-certificates python3 "$@"
rm -rf /var/lib/apt/lists/*

groupadd --gid 10001 calibrant
useradd --uid 10001 --gid 10001 --home-dir /scratch --no-create-home calibrant
install --directory --owner 10001 --group 10001 /scratch /store
ln -s /opt/calibrant/bin/calibrant /usr/local/bin/calibrant
