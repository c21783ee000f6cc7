#!/usr/bin/env bash
# start-ray.sh head|worker [OPTION...]: a Ray node in the foreground. Options go to `ray start`.
set -euo pipefail
role=${1:-}
port=${RAY_PORT:-6379}
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=${RAY_AUTH_TOKEN:?must be set, to the same secret on every node}
# Ray's default of 3 s is too short for a stopped driver to release its lease and update MLflow.
export RAY_JOB_STOP_WAIT_TIME_S=${RAY_JOB_STOP_WAIT_TIME_S:-20}

case $role in
    head)
        options=(
            --head --port="$port" --include-dashboard=true
            --dashboard-host="${LISTEN_HOST:-127.0.0.1}" --dashboard-port="${RAY_DASHBOARD_PORT:-8265}"
        )
        ;;
    worker)
        head=${RAY_HEAD_HOST:-127.0.0.1}
        until (: < "/dev/tcp/$head/$port") 2> /dev/null; do
            if ((SECONDS >= ${RAY_WAIT_SECONDS:-300})); then
                echo "no Ray head answers at $head:$port" >&2
                exit 1
            fi
            sleep 1
        done
        options=(--address="$head:$port")
        ;;
    *)
        echo "usage: start-ray.sh head|worker [OPTION...]" >&2
        exit 2
        ;;
esac

exec "$(dirname "$0")/quiet.sh" ray start --block --disable-usage-stats "${options[@]}" "${@:2}"
