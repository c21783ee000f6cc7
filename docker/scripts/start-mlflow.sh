#!/bin/sh
# start-mlflow.sh [OPTION...]: MLflow in the foreground, on PostgreSQL and the object store. Options go to the server.
set -eu
: "${AWS_ACCESS_KEY_ID:?}" "${AWS_SECRET_ACCESS_KEY:?}"
# In the URI, the password would show in the list of processes.
export PGPASSWORD="${POSTGRES_PASSWORD:?}"
export AWS_DEFAULT_REGION="${AWS_REGION:-us-east-1}"
# The job runner serves features that tabjepa does not use, and costs several processes.
export MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false

exec "$(dirname "$0")/quiet.sh" mlflow server \
    --host "${LISTEN_HOST:-127.0.0.1}" --port "${MLFLOW_PORT:-5000}" --workers 1 \
    --allowed-hosts 'localhost:*,127.0.0.1:*,mlflow:*' \
    --backend-store-uri "postgresql+psycopg2://mlflow@${POSTGRES_HOST:-127.0.0.1}:${POSTGRES_PORT:-5432}/postgres" \
    --artifacts-destination s3://mlflow \
    "$@"
