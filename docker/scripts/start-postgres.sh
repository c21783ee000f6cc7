#!/bin/sh
# start-postgres.sh DIR: MLflow's database in the foreground, created in DIR if that is new or empty. Not as root.
set -eu
data=${1:?usage: start-postgres.sh DIR}
: "${POSTGRES_PASSWORD:?}"

if [ ! -e "$data/PG_VERSION" ]; then
    password=$(mktemp)
    trap 'rm -f "$password"' EXIT
    printf '%s\n' "$POSTGRES_PASSWORD" > "$password"
    initdb --pgdata="$data" --username=mlflow --pwfile="$password" --auth=scram-sha-256 --encoding=UTF8 --no-instructions
    rm "$password"
    # initdb allows only local connections, and under compose MLflow is on another host.
    echo 'host all mlflow samenet scram-sha-256' >> "$data/pg_hba.conf"
fi

exec postgres -D "$data" -h "${LISTEN_HOST:-127.0.0.1}" -p "${POSTGRES_PORT:-5432}" -c unix_socket_directories=
