#!/bin/sh
# make-env.sh [FILE]: writes the stack's secrets, readable only by you, to FILE or to the .env that compose reads.
set -eu
file=${1:-$(dirname "$0")/.env}
if [ -e "$file" ]; then
    echo "$file exists and is kept: the database still expects the password in it" >&2
    exit 1
fi

umask 077
set -o noclobber
# Not the AWS_ names: compose prefers the shell's variables, which may hold a real account's keys.
for name in RAY_AUTH_TOKEN POSTGRES_PASSWORD S3_ACCESS_KEY S3_SECRET_KEY; do
    echo "$name=$(od -An -v -N20 -tx1 /dev/urandom | tr -d ' \n')"
done > "$file"
echo "wrote $file"
